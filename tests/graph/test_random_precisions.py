"""Random models with a precision forced at every site, against ONNX Runtime's float32."""

from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest
from codegen.harness import run_built
from devices.on_agent import emulated_arm
from draws import draws
from frontends.support import run_onnxruntime
from graph.models import random_net
from graph.open_models import check_answers, kernel_by_kernel, random_open_net
from templates import reference

import strop
from strop.compiler.driver import compile_prepared
from strop.compiler.options import Options
from strop.compiler.prepare import prepare_open
from strop.graph.pipeline import ResolvedPipeline
from strop.ops.precision import PRECISIONS
from strop.targets import TARGETS, can_run, resolve_target

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:no kernel that was named")]

MAGNIFICATION = 20  # of one layer's usual error, by the layers that follow
HERE = [name for name in TARGETS if can_run(resolve_target(name))]
ARM = ("neon-dotprod", "neon-i8mm", "neon-fp16", "neon-bf16")


def resolved(pipeline, **options):
    return replace(Options.of(**options), pipeline=ResolvedPipeline.of(pipeline, None, ()))


def narrowed_net(draw, random_model, targets=HERE):
    """Draw until a model has a narrow kernel. Return it, the options that narrow it, and the error that it may have."""
    while True:
        net, model, outputs = random_model(draw)
        precision = draw.choice(("int16", "int8", "bfloat16", "float16"))
        target = draw.choice(targets)
        options = {"target": target, "threads": draw.randint(1, 5), "pipeline": strop.Pipeline(precisions=precision)}
        if prepare_open(model, resolved(**options)).precisions:
            return net, model, outputs, options, MAGNIFICATION * PRECISIONS[precision].error(1000)


def fixed_model(draw):
    net, outputs = random_net(draw)
    return net, net.model(*outputs), outputs


@draws(2)
def test_a_random_graph_is_within_its_precision_and_the_same_on_any_threads(seed, tmp_path):
    draw = Random(seed)
    net, model, _, options, limit = narrowed_net(draw, fixed_model)
    compiled = strop.compile(model, **options)
    compiled.run(None, {name: x * np.float32("nan") for name, x in net.feeds.items()})  # poisons the arena
    results = compiled.run(None, net.feeds)
    for got, want in zip(results, run_onnxruntime(model, net.feeds), strict=True):
        assert reference.error(got.astype(float), want.astype(float)) < limit
    compiled.save(tmp_path / "model.strop")
    loaded = strop.load(tmp_path / "model.strop", threads=draw.randint(1, 5))
    for got, want in zip(loaded.run(None, net.feeds), results, strict=True):
        np.testing.assert_array_equal(got, want)


@draws(1)
def test_a_random_graph_is_within_its_precision_at_every_size(seed, tmp_path):
    net, model, outputs, options, limit = narrowed_net(Random(seed), random_open_net)
    strop.compile(model, **options).save(tmp_path / "model.strop")
    chosen = resolved(**options)
    guarded = kernel_by_kernel(prepare_open(model, chosen), chosen, partial(run_built, threads=chosen.threads))
    check_answers(net, model, outputs, [guarded, partial(strop.load(tmp_path / "model.strop").run, None)], limit)


@draws(1)
def test_a_random_graph_is_within_its_precision_on_arm(seed):
    net, model, outputs, options, limit = narrowed_net(Random(f"arm {seed}"), random_open_net, ARM)
    chosen = resolved(**options)
    program, _ = compile_prepared(prepare_open(model, chosen), chosen, None, strict=False)
    with emulated_arm() as arm:
        runs = [lambda feeds: arm.load_model(program, chosen.threads, feeds).run(True)]
        check_answers(net, model, outputs, runs, limit)
