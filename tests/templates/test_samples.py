"""No schedule lets one sample of a batch change the bits of another's answer."""

import json
from functools import partial
from random import Random

import numpy as np
import onnx
import pytest
from codegen.harness import RUNNABLE, plain_variant, run_built
from draws import draws
from gpu import harness as gpu
from graph.models import Net, to_kernels
from networks import QUICK
from templates import cases, reference

import strop
from strop import ops
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.compiler.link import link
from strop.frontends.onnx import read_model
from strop.runtime import Model
from strop.templates import Workload
from strop.templates.cpu.range_scan import RangeScan
from strop.templates.cpu.strassen import Strassen
from strop.templates.cpu.strips import Strips

CHANGES = (np.nan, np.inf, 1e6)


def with_sample_scaled(x, sample, factor):
    changed = x.copy()
    changed[sample] = (changed[sample] + 1) * factor
    return changed


def draw_batch(draw, draw_variant):
    """A variant, its inputs, one sample of the first, and a mask of the outputs that belong to the other samples."""
    while True:
        variant = draw_variant()
        x, op = variant.inputs[0], variant.task.op
        if not x.shape or x.shape[0] < 2 or not x.strides[0]:
            continue
        inputs, sample = cases.arrays(draw, variant), draw.randrange(x.shape[0])
        operands = [with_sample_scaled(inputs[0], sample, np.nan), *inputs[1 : len(variant.task.inputs)]]
        others = ~np.isnan(reference.apply(op, *operands))
        if isinstance(op, ops.Conv | ops.ConvTranspose):  # Winograd spreads a value within its own image
            others[sample] = False
        if others.any() and not others.all():
            return variant, inputs, sample, others


def runner(variant, schedule, target):
    return partial(run_built, variant, build(variant, schedule, target), target)


def disturbs_others(run, inputs, sample, others):
    before = run(inputs)[others].tobytes()
    changed = ([with_sample_scaled(inputs[0], sample, factor), *inputs[1:]] for factor in CHANGES)
    return any(run(arrays)[others].tobytes() != before for arrays in changed)


@draws(4)
@pytest.mark.parametrize("template", [t for t in cases.TASKS if t is not RangeScan], ids=lambda t: t.template)
def test_a_template_keeps_samples_apart_or_is_refused_for_batches(template, seed):
    draw, target = Random(f"samples {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, inputs, sample, others = draw_batch(draw, lambda: cases.variant(draw, template))
    schedule = cases.schedule(draw, template, variant, target)
    is_allowed = Space(Workload(variant, target, batched=True)).allows(schedule)
    assert is_allowed == (template is not Strassen)
    if is_allowed:
        assert not disturbs_others(runner(variant, schedule, target), inputs, sample, others)


def test_the_property_notices_strassen():
    draw, target = Random(0), RUNNABLE[0]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(16, 96), (96, 64)]]
    variant = plain_variant(ops.MatMul(), *inputs, constants=[1])
    schedule = cases.schedule(draw, Strassen, variant, target)
    assert disturbs_others(runner(variant, schedule, target), inputs, 0, np.arange(16) > 0)


@draws(4)
def test_strips_keep_samples_apart(seed):
    draw, net, target = Random(seed), Net(seed), RUNNABLE[seed % len(RUNNABLE)]
    x = net.input(3, 8, draw.randint(29, 35), 33)
    wide = net.Relu(net.conv(net.conv(x, 8, 8), 8, 48, 1))
    y = net.conv(net.conv(wide, 1, 48, 3, group=48), 48, 8, 1)
    graph = to_kernels(read_model(net.model(net.MaxPool(y, kernel_shape=[1, 1]))))
    assert graph.joints
    graph = graph.joined(graph.joint_variants())
    strips = Strips(draw.choice((1, 4, 64)), draw.choice((1, 2, 8)))
    plan = {v: strips if Strips.applies(v) else default_schedule(Workload(v, target)) for v in graph.variants()}
    model = Model(link(graph, plan, {v: build(v, s, target) for v, s in plan.items()}, target, 2), 2)
    ((name, images),) = net.feeds.items()
    sample = draw.randrange(3)
    assert not disturbs_others(
        lambda arrays: model.run(None, {name: arrays[0]})[0], [images], sample, np.arange(3) != sample
    )


@draws(2)
@pytest.mark.parametrize("template", GpuBackEnd.templates, ids=lambda t: t.template)
@pytest.mark.system
def test_a_gpu_template_keeps_samples_apart(template, seed):
    draw, target = Random(f"samples {template.template} {seed}"), gpu.target_for("vulkan")
    variant, inputs, sample, others = draw_batch(draw, lambda: gpu.drawn_variant(draw, template))
    workload = Workload(variant, target, batched=True)
    schedule = Space(workload, choices={template: template.choices(workload)}).draw(draw)
    assert not disturbs_others(lambda arrays: gpu.run_kernel(variant, schedule, target, arrays), inputs, sample, others)


def product_of(shape):
    """The same 1x66x96 product, whichever way its input is cut into samples."""
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 20]>
        g (float{list(shape)} x) => (float[1,66,64] y) <int64[3] rows = {{1, 66, 96}}> {{
            flat = Reshape(x, rows) y = MatMul(flat, w) }}""")
    weights = np.random.default_rng(0).standard_normal((96, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def test_records_of_strassen_serve_one_sample_and_never_a_batch(db, tmp_path):
    single, batch = product_of((1, 66, 96)), product_of((2, 33, 96))
    strop.tune(strop.tasks(single), template="strassen", trials=2, db=db, **QUICK)
    (line,) = [line for line in strop.Database(db).lines() if json.loads(line)["schedule"]["template"] == "strassen"]
    records = tmp_path / "strassen.jsonl"
    records.write_text(line)
    assert strop.explain(single, "y", db=records, threads=1).schedule.startswith("strassen")
    assert strop.explain(batch, "y", db=records, threads=1).schedule.startswith("matmul")

    x = np.random.default_rng(1).standard_normal((2, 33, 96), np.float32)
    compiled = strop.compile(batch, db=records, threads=1)
    second = np.arange(66)[None] >= 33
    assert not disturbs_others(lambda arrays: compiled.run(None, {"x": arrays[0]})[0], [x], 0, second)
    with pytest.raises(strop.InputError, match="'strassen' applies to none of these tasks"):
        strop.tune(batch, template="strassen", db=db, **QUICK)
