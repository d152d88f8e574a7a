"""Every template that takes open sizes is built once, and run at several."""

import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built
from draws import draws
from templates import cases, open_cases, reference

from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.graph.task import Task, Variant
from strop.ir.substitution import has_open_sizes
from strop.templates import Workload
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.cpu.winograd import Winograd

each_template = pytest.mark.parametrize(
    "template", [t for t in cases.TASKS if t.handles_open_sizes], ids=lambda t: t.template
)


def check(draw, variant, schedule, target, requests, allowance=None):
    """`allowance` gives the error that a fixed variant may have, if the schedule's own does not decide it."""
    built = build(variant, schedule, target)
    for sizes in requests:
        print(variant, schedule, target.name, sizes, sep="\n")
        fixed = variant.at(sizes)
        inputs = cases.arrays(draw, fixed)
        results = cases.expected(fixed, inputs)
        got = run_built(fixed, built.at(sizes), target, inputs, threads=draw.randint(1, 3))
        largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
        allowed = allowance(fixed) if allowance else max(10 * schedule.error(Workload(fixed, target)), 1e-5)
        assert reference.error(got, results[-1]) < allowed * max(largest) / largest[-1]


def any_schedule(draw, template, variant, target, requests):
    """One whose knobs suit any of the sizes at which no input is empty."""
    full = [fixed for fixed in map(variant.at, requests) if all(x.size for x in fixed.task.inputs)]
    return cases.schedule(draw, template, draw.choice(full or [variant.at(requests[0])]), target)


@draws(5)
@pytest.mark.parametrize(
    "template", [t for t in cases.QUICK_TO_BUILD if t.handles_open_sizes], ids=lambda t: t.template
)
def test_one_kernel_is_right_at_every_size(template, seed):
    draw, target = Random(f"open {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, template)
    check(draw, variant, any_schedule(draw, template, variant, target, requests), target, requests)


@draws(5)
@pytest.mark.parametrize("template", [DirectConv, Winograd, DepthwiseConv, Pooling], ids=lambda t: t.template)
def test_a_window_over_blocks_of_channels_is_right_at_every_size(template, seed):
    draw, target = Random(f"open blocks {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, template, blocked=True)
    check(draw, variant, any_schedule(draw, template, variant, target, requests), target, requests)


@draws(10)
def test_tiles_that_stay_inside_rows_are_right_at_every_size(seed):
    draw, target = Random(f"open rows {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, DirectConv, blocked=seed % 3 == 0)
    schedule = replace(any_schedule(draw, DirectConv, variant, target, requests), in_rows=True)
    check(draw, variant, schedule, target, requests)


@draws(2)
@pytest.mark.parametrize("template", [DirectConv, Winograd, DepthwiseConv], ids=lambda t: t.template)
def test_packed_filters_do_not_depend_on_the_image(template, seed):
    draw = Random(f"open packing {template.template} {seed}")
    variant, requests = open_cases.variant(draw, template)
    schedule = any_schedule(draw, template, variant, RUNNABLE[0], requests)
    assert not has_open_sizes(tuple(schedule.lower(variant, RUNNABLE[0]).packings.values()))


@draws(2)
@each_template
def test_an_open_variant_has_a_default_and_survives_json(template, seed):
    draw = Random(f"open space {template.template} {seed}")
    variant, requests = open_cases.variant(draw, template)
    workload = Workload(variant, draw.choice(RUNNABLE), expected=((requests[0], 1.0),))
    assert Space(workload).allows(default_schedule(workload))
    task = Task.from_json(json.loads(json.dumps(variant.task.to_json())))
    restored = Variant.from_json(task, json.loads(json.dumps(variant.to_json())))
    assert (restored, restored.id) == (variant, variant.id)
