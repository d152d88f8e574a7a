"""Every template, on random variants and schedules, against the reference."""

import json
import math
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np
import onnx
import pytest
from codegen.harness import NATIVE, RUNNABLE, plain_variant, run_kernel
from draws import draws
from templates import cases, reference

import strop
from strop.codegen.space import Space, default_schedule, schedule_from_json
from strop.compiler.build import Rendered, build
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import AveragePool, Conv, MaxPool, Reduce
from strop.targets import TARGETS
from strop.templates import Workload
from strop.templates.cpu import direct, direct_images
from strop.templates.register_tile import RegisterTile

each_template = pytest.mark.parametrize("template", cases.TASKS, ids=lambda t: t.template)


@draws(15)
@pytest.mark.parametrize("template", cases.QUICK_TO_BUILD, ids=lambda t: t.template)
def test_any_schedule_computes_its_variant(template, seed):
    draw, target = Random(f"{template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, template)
    check(draw, variant, cases.schedule(draw, template, variant, target), target)


@draws(20)
def test_fetching_images_ahead_changes_no_answer(seed, monkeypatch):
    monkeypatch.setattr(direct_images, "_LARGE_IMAGES", 0)
    draw, target = Random(f"ahead {seed}"), replace(RUNNABLE[seed % len(RUNNABLE)], has_far_cache=True)
    variant = cases.variant(draw, direct.DirectConv)
    schedule = cases.schedule(draw, direct.DirectConv, variant, target)
    check(draw, variant, replace(schedule, prefetch=True, block=schedule.tile.rows), target)


@draws(4)
def test_halves_compute_any_convolution_of_pairs_of_channels(seed):
    draw, target = Random(f"halves {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, direct.DirectConv)
    while not direct._can_halve(variant):
        variant = cases.variant(draw, direct.DirectConv)
    check(draw, variant, replace(cases.schedule(draw, direct.DirectConv, variant, target), halves=True), target)


@pytest.mark.parametrize(("filters", "is_halved"), [(24, True), (32, False)])
def test_halves_are_the_default_if_half_a_vector_would_be_empty(filters, is_halved):
    x, weights = TensorType((1, 96, 56, 56)), TensorType((filters, 96, 1, 1))
    task = Task(Conv((1, 1), (1, 1), (0,) * 4), (x, weights))
    inputs = Operand.dense(x, (0, 2, 3, 1)), Operand.dense(weights, constant=True)
    variant = Variant(task, inputs, Operand.dense(task.output, (0, 2, 3, 1)))
    assert default_schedule(Workload(variant, TARGETS["avx512"])).halves == is_halved


def test_two_threads_keep_their_own_rows_through_a_depthwise_layer_and_its_mean():
    x, weights = TensorType((1, 120, 28, 28)), TensorType((120, 1, 3, 3))
    image, target = Operand.dense(x, (0, 2, 3, 1)), RUNNABLE[0]
    task = Task(Conv((1, 1), (1, 1), (1,) * 4, 120), (x, weights))
    sliding = Workload(Variant(task, (image, Operand.dense(weights, constant=True)), image), target, threads=2)
    assert default_schedule(sliding).band <= 14

    task = Task(Reduce("mean", (2, 3)), (x,))
    mean = Variant(task, (image,), Operand.dense(task.output))
    schedule = default_schedule(Workload(mean, target, threads=2))
    assert schedule.block < schedule.split
    check(Random(0), mean, schedule, target)


def test_a_reduction_of_open_size_compiles_for_two_threads():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        largest (float[batch, 512, 128] x) => (float[batch, 1, 128] y) { y = ReduceMax<axes = [1]>(x) }"""
    )
    x = np.random.default_rng(0).standard_normal((2, 512, 128), np.float32)
    (y,) = strop.compile(model, threads=2).run(None, {"x": x})
    np.testing.assert_array_equal(y, x.max(axis=1, keepdims=True))


@pytest.mark.parametrize(("size", "is_fetched"), [(7, True), (56, False)])
def test_a_small_depthwise_layer_fetches_its_weights_ahead(size, is_fetched):
    x, weights = TensorType((1, 960, size, size)), TensorType((960, 1, 5, 5))
    task, image = Task(Conv((1, 1), (1, 1), (2,) * 4, 960), (x, weights)), Operand.dense(x, (0, 2, 3, 1))
    variant = Variant(task, (image, Operand.dense(weights, constant=True)), image)
    assert default_schedule(Workload(variant, TARGETS["avx512"], cold=True)).next_weights == is_fetched


@pytest.mark.parametrize(("size", "is_fetched"), [(14, False), (112, True)])
def test_a_server_fetches_large_images_ahead(size, is_fetched):
    x, weights = TensorType((1, 32, size, size)), TensorType((32, 32, 1, 1))
    task, image = Task(Conv((1, 1), (1, 1), (0,) * 4), (x, weights)), Operand.dense(x, (0, 2, 3, 1))
    variant = Variant(task, (image, Operand((32, 32, 1, 1), "float32", (32, 1, 0, 0), constant=True)), image)
    schedule = direct.DirectConv(RegisterTile(7, 2), 98, "check", 4, True)
    server = Rendered(schedule.lower(variant, TARGETS["avx512"]), TARGETS["avx512"])
    desktop = Rendered(schedule.lower(variant, replace(TARGETS["avx512"], has_far_cache=False)), TARGETS["avx512"])
    assert (server.digest != desktop.digest) == is_fetched
    assert not is_fetched or default_schedule(Workload(variant, TARGETS["avx512"])).prefetch


def test_a_first_layer_fetches_its_planes_ahead():
    x, weights = TensorType((2, 3, 12, 20)), TensorType((24, 3, 4, 4))
    task = Task(Conv((4, 4), (1, 1), (0,) * 4), (x, weights))
    variant = Variant(task, (Operand.dense(x), Operand.dense(weights, constant=True)), Operand.dense(task.output))
    schedule = Space(Workload(variant, NATIVE)).of_template("direct").promising[0]
    with_and_without = (Rendered(s.lower(variant, NATIVE), NATIVE) for s in (schedule, replace(schedule, planes=False)))
    assert len({rendered.digest for rendered in with_and_without}) == 2
    check(Random(0), variant, schedule, NATIVE)


def check(draw, variant, schedule, target):
    inputs = cases.arrays(draw, variant)
    print(variant, schedule, target, sep="\n")
    results = cases.expected(variant, inputs)
    got = run_kernel(variant, schedule, target, inputs, threads=draw.randint(1, 3))
    # A step may shrink the values, but not the error that they already carry.
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    allowed = max(10 * schedule.error(Workload(variant, target)), 1e-5) * max(largest) / largest[-1]
    assert reference.error(got, results[-1]) < allowed


@draws(25)
@each_template
def test_the_definition_agrees_with_the_reference(template, seed):
    draw = Random(f"definition {template.template} {seed}")
    variant = cases.variant(draw, template)
    inputs = cases.arrays(draw, variant)[: len(variant.task.inputs)]
    got = variant.task.op.evaluate(*inputs)
    assert (got.shape, got.dtype) == (variant.task.output.shape, variant.task.output.dtype)
    assert reference.error(got, reference.apply(variant.task.op, *inputs)) < 1e-6


@draws(5)
@each_template
def test_a_space_is_ranked_and_survives_json(template, seed):
    draw = Random(f"space {template.template} {seed}")
    variant = cases.variant(draw, template)
    workload = Workload(variant, draw.choice(RUNNABLE), draw.randint(1, 3), cold=draw.random() < 0.5)
    space, foreign = Space(workload), cases.schedule(draw, template, variant, workload.target)
    schedules = set(islice(space, 3000))
    assert len(schedules) == min(len(space), 3000)
    assert all(0 < schedule.estimate(workload) < math.inf for schedule in [*schedules, foreign])
    default = default_schedule(workload)
    assert all(value in space.choices[type(default)][name] for name, value in default.knobs.items())
    assert default_schedule(workload, exact=True).is_exact

    def stored(value):
        return json.loads(json.dumps(value.to_json()))

    assert schedule_from_json(stored(foreign)) == foreign
    restored = Variant.from_json(Task.from_json(stored(variant.task)), stored(variant))
    assert (restored, restored.id) == (variant, variant.id)


@pytest.mark.parametrize(("kind", "want"), [(MaxPool, [2, 3]), (AveragePool, [1.5, 3])])
def test_a_last_window_does_not_read_what_a_negative_pad_cropped(kind, want):
    x = np.float32([[[1, 2, 3, 100]]])
    variant = plain_variant(kind((2,), (1,), (0, -1), (2,), ceil_mode=True), x)
    assert variant.task.op.evaluate(x).tolist() == [[want]]
    assert run_kernel(variant, default_schedule(Workload(variant, NATIVE)), NATIVE, [x]).tolist() == [[want]]


def test_code_does_not_grow_with_a_depthwise_dilation():
    noise, sizes = np.random.default_rng(0), []
    x, weights = (noise.standard_normal(shape, "float32") for shape in [(1, 8, 2000), (8, 1, 3)])
    for dilation in (50, 800):
        op = Conv((1,), (dilation,), (dilation, dilation), groups=8)
        variant = plain_variant(op, x, weights, constants=[1])
        variant = replace(variant, inputs=(Operand.dense(variant.task.inputs[0], (0, 2, 1)), variant.inputs[1]))
        schedule = default_schedule(Workload(variant, NATIVE))
        sizes.append(len(build(variant, schedule, NATIVE).code))
    assert sizes[1] < 2 * sizes[0]
    got = run_kernel(variant, schedule, NATIVE, [x, weights])
    assert reference.error(got, reference.apply(op, x, weights)) < 1e-6
