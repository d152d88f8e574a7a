"""Products and attention for many threads have work items enough, and compute what the others do."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_backwards, run_built
from draws import draws
from msgspec import structs
from templates import reference

from strop import ops
from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.graph.narrow import NARROW_DTYPES, rounded_to
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol, value_of
from strop.ir.tensor import TensorType
from strop.ops.attention import Attention
from strop.targets import TARGETS
from strop.templates import Workload
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.single_query import SingleQuery
from strop.templates.register_tile import RegisterTile

OPEN = symbol(0)


def variant_of(op, *shapes, constants=()):
    task = Task(op, tuple(map(TensorType, shapes)))
    inputs = (Operand.dense(x, constant=number in constants) for number, x in enumerate(task.inputs))
    return Variant(task, tuple(inputs), Operand.dense(task.output))


def most_items(schedule, variant, target, sizes):
    return max(value_of(stage.items, sizes) for stage in schedule.lower(variant, target).stages)


@draws(3)
def test_single_tiles_share_their_threads_copy_of_a_panel(seed):
    draw, target = Random(seed), RUNNABLE[seed % len(RUNNABLE)]
    narrow = draw.choice(NARROW_DTYPES) if seed % 2 else None
    variant = variant_of(ops.MatMul(), (2, OPEN, 9), (2, 9, 70), constants=[1] if narrow else [])
    a, b = variant.inputs
    variant = replace(variant, inputs=(a, structs.replace(b, narrow=narrow)))
    schedule = TiledMatMul(RegisterTile(3, 2), draw.choice((7, 100)), 2, True, by_tile=True, parts=1 + seed % 3)
    built = build(variant, schedule, target)
    noise = np.random.default_rng(seed)
    for rows in (1, 3, 20, 53):
        fixed = variant.at((rows,))
        a, b = (noise.standard_normal(x.shape, "float32") for x in fixed.inputs)
        b = rounded_to(narrow, b) if narrow else b
        assert reference.error(run_built(fixed, built.at((rows,)), target, [a, b], threads=5), a @ b) < 1e-5


@pytest.mark.parametrize("narrow", [None, NARROW_DTYPES[0]], ids=["copied", "narrow"])
def test_a_thread_whose_first_tile_needs_no_copy_holds_none(narrow):
    variant = variant_of(ops.MatMul(), (OPEN, 5), (5, 4), constants=[1] if narrow else [])
    a, b = variant.inputs
    variant = replace(variant, inputs=(a, structs.replace(b, narrow=narrow)))
    built = build(variant, TiledMatMul(RegisterTile(2, 1), 2, 2, False, by_tile=True), NATIVE)
    a, b = np.arange(15, dtype="float32").reshape(3, 5), np.arange(20, dtype="float32").reshape(5, 4)
    np.testing.assert_array_equal(run_backwards(variant.at((3,)), built.at((3,)), [a, b]), a @ b)


def test_the_parts_of_keys_follow_the_batch_and_the_length():
    keys = symbol(1)
    variant = variant_of(Attention(()), (OPEN, 3, 2, 1, 8), (OPEN, 3, 1, 8, keys), (OPEN, 3, 1, keys, 8))
    schedule = SingleQuery(key_items=16)
    built = build(variant, schedule, NATIVE)
    noise = np.random.default_rng(0)
    for sizes, items in {(1, 1): 3, (1, 130): 9, (1, 400): 15, (2, 400): 12, (8, 400): 24, (1, 3000): 30}.items():
        assert most_items(schedule, variant, NATIVE, sizes) == items
        fixed = variant.at(sizes)
        arrays = [noise.standard_normal(x.shape, "float32") for x in fixed.inputs]
        got = run_built(fixed, built.at(sizes), NATIVE, arrays, threads=3)
        assert reference.error(got, variant.task.op.evaluate(*arrays)) < 1e-5


@pytest.mark.parametrize("threads", [12, 32])
def test_an_open_product_has_even_work_at_sizes_that_were_not_expected(threads):
    target = TARGETS["avx512"]
    variant = variant_of(ops.MatMul(), (OPEN, 1024), (1024, 320), constants=[1])
    schedule = default_schedule(Workload(variant, target, threads, expected=(((600,), 1.0),)))
    for rows in (150, 600, 1001):
        assert most_items(schedule, variant, target, (rows,)) >= 4 * threads


@pytest.mark.parametrize("length", [40_000, pytest.param(OPEN, marks=pytest.mark.system)])
def test_two_long_rows_are_split_in_both_passes(length):
    variant = variant_of(ops.Softmax((1,)), (2, length))
    sizes = (40_000,) if variant.is_open else ()
    schedule = default_schedule(Workload(variant, NATIVE, threads=32, expected=((sizes, 1.0),) if sizes else ()))
    stages = schedule.lower(variant, NATIVE).stages
    assert sum(value_of(stage.items, sizes) > 2 for stage in stages) == 3  # the maxima, the sums and the results
    built = build(variant, schedule, NATIVE)
    for request in [sizes, (1,), (77,)] if sizes else [()]:
        fixed = variant.at(request)
        x = np.random.default_rng(0).standard_normal(fixed.output.shape, "float32")
        got = run_built(fixed, built.at(request), NATIVE, [x], threads=3)
        assert reference.error(got, fixed.task.op.evaluate(x)) < 1e-5


def test_one_row_has_columns_for_every_thread():
    variant = variant_of(ops.MatMul(), (1, 8192), (8192, 256), constants=[1])
    workload = Workload(variant, TARGETS["avx512"], threads=16)
    assert most_items(default_schedule(workload), variant, workload.target, ()) >= 8
    assert TiledMatMul.choices(replace(workload, threads=2))["by_tile"] == [False]
