"""The arena, and reproducible programs."""

import os
import subprocess
import sys
from itertools import combinations
from random import Random

from draws import draws
from graph.models import random_net
from networks import fingerprint

import strop
from strop.compiler.arena import Lifetime, Maxima, allocate_arena, allocate_open_arena
from strop.ir.sizes import symbol, value_of


@draws(50)
def test_blocks_that_are_live_together_never_overlap(seed):
    draw, lives = Random(seed), {}
    for key in range(draw.randint(1, 40)):
        first = draw.randrange(20)
        lives[key] = Lifetime(first, first + draw.choice((0, 1, 1, 2, 9)), draw.choice((0, 1, 64, 65, 1000, 5000)))
    assert_apart(lives, *allocate_arena(lives))


@draws(30)
def test_open_blocks_never_overlap_at_any_sizes(seed):
    draw = Random(seed)
    rows, columns = symbol(0), symbol(1)
    sizes = (0, 100, 5000, rows, 64 * rows, 64 * columns, rows * columns, 900 - 70 * rows)
    firsts = [draw.randrange(20) for _ in range(draw.randint(1, 40))]
    lives = {key: Lifetime(x, x + draw.choice((0, 1, 1, 2, 9)), draw.choice(sizes)) for key, x in enumerate(firsts)}
    maxima = Maxima((draw.choice((0, 7, 90)), 20))
    offsets, size = allocate_open_arena(lives, maxima)
    entries = maxima.end_segment()
    for values in ([0, 0], [1, 300], [300, 1], [7, 20], [99, 99]):
        for _, entry in entries:
            values.append(max(0, *(value_of(dim, values) for dim in entry)))
        in_run = {key: life._replace(nbytes=max(value_of(life.nbytes, values), 0)) for key, life in lives.items()}
        assert_apart(in_run, {key: value_of(dim, values) for key, dim in offsets.items()}, value_of(size, values))


def assert_apart(lives, offsets, size):
    assert all(offsets[key] % 64 == 0 and offsets[key] + life.nbytes <= size for key, life in lives.items())
    for (a, one), (b, other) in combinations(lives.items(), 2):
        if max(one.first, other.first) <= min(one.last, other.last):
            assert max(offsets[a], offsets[b]) >= min(offsets[a] + one.nbytes, offsets[b] + other.nbytes)


def test_a_chain_needs_only_two_blocks():
    assert allocate_arena({step: Lifetime(step, step + 1, 640) for step in range(10)})[1] == 1280


@draws(4)
def test_the_same_model_gives_the_same_bytes(seed, tmp_path):
    for name in "ab":
        net, outputs = random_net(Random(seed))
        strop.compile(net.model(*outputs), threads=2).save(tmp_path / name)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b")


def test_another_process_gives_the_same_bytes(tmp_path):
    script = "import sys, strop; strop.compile('zoo:tiny', threads=2).save(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "a"], env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    strop.compile("zoo:tiny", threads=2).save(tmp_path / "b")
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b")
