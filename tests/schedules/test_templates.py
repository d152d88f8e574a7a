"""Every template, on random variants and schedules, against the reference."""

import json
import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, plain_variant, run_kernel
from draws import draws
from schedules import cases, reference

from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ops import AveragePool, Conv, MaxPool
from strop.schedules import Space, Workload, default_schedule, schedule_from_json
from strop.schedules.generic import Generic
from strop.schedules.space import TEMPLATES
from strop.schedules.strips import Strips

each_template = pytest.mark.parametrize(
    "template", [t for t in (*TEMPLATES, Generic) if t is not Strips], ids=lambda t: t.template
)


@draws(30)
@each_template
def test_any_schedule_computes_its_variant(template, seed):
    draw, target = Random(f"{template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, template)
    schedule, inputs = cases.schedule(draw, template, variant, target), cases.arrays(draw, variant)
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


@draws(8)
@each_template
def test_a_space_is_ranked_and_survives_json(template, seed):
    draw = Random(f"space {template.template} {seed}")
    variant = cases.variant(draw, template)
    workload = Workload(variant, draw.choice(RUNNABLE), draw.randint(1, 3), cold=draw.random() < 0.5)
    space, foreign = Space(workload), cases.schedule(draw, template, variant, workload.target)
    schedules = set(space)
    assert len(schedules) == len(space)
    assert all(0 < schedule.estimate(workload) < math.inf for schedule in [*schedules, foreign])
    assert default_schedule(workload) in schedules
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
