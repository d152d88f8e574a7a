"""Whole models with open sizes, each compiled once and run at several sizes."""

from functools import partial
from random import Random

from codegen.harness import run_built
from draws import draws
from graph.open_models import check_answers, kernel_by_kernel, random_open_net

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare_open


@draws(10)
def test_a_random_graph_is_right_at_every_size(seed, tmp_path):
    draw = Random(seed)
    net, model, outputs = random_open_net(draw)
    threads = draw.randint(1, 3)
    strop.compile(model, threads=threads).save(tmp_path / "model.strop")
    options = Options.of(threads=threads)
    guarded = kernel_by_kernel(prepare_open(model, options), options, partial(run_built, threads=threads))
    check_answers(net, model, outputs, [guarded, partial(strop.load(tmp_path / "model.strop").run, None)])
