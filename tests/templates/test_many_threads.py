"""The forms of convolutions that only many threads are offered."""

from dataclasses import replace
from math import inf
from random import Random

import pytest
from codegen.harness import RUNNABLE
from draws import draws
from msgspec import structs
from templates import cases, open_cases
from templates import test_open_sizes as open_sizes
from templates import test_templates as fixed_sizes

from strop.codegen.space import Space, default_schedule
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import Conv
from strop.targets import TARGETS
from strop.templates import Workload
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.cpu.small_winograd import SmallWinograd
from strop.templates.cpu.winograd import Winograd

FORMS = {DirectConv: {"by_tile": True, "results": True, "ahead": True}, Winograd: {"by_point": True}}
each_template = pytest.mark.parametrize("template", FORMS, ids=lambda t: t.template)


@pytest.mark.system
@draws(6)
@each_template
def test_it_computes_its_variant(template, seed):
    draw, target = Random(f"many {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, template)
    schedule = replace(cases.schedule(draw, template, variant, target), **FORMS[template])
    fixed_sizes.check(draw, variant, schedule, target)


@pytest.mark.system
@draws(2)
def test_a_small_image_that_is_fetched_ahead_is_right(seed):
    draw, target = Random(f"many ahead {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, SmallWinograd)
    schedule = replace(cases.schedule(draw, SmallWinograd, variant, target), shared=True, ahead=True)
    fixed_sizes.check(draw, variant, schedule, target)


@pytest.mark.system
@draws(3)
@each_template
def test_it_is_right_at_every_size(template, seed):
    draw, target = Random(f"many open {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, template, blocked=seed % 3 == 2)
    schedule = replace(open_sizes.any_schedule(draw, template, variant, target, requests), **FORMS[template])
    open_sizes.check(draw, variant, schedule, target, requests)


@draws(2)
@pytest.mark.parametrize("template", [DirectConv, Winograd, DepthwiseConv, Pooling], ids=lambda t: t.template)
def test_every_estimate_is_a_positive_time(template, seed):
    draw, target = Random(f"many estimates {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, template)
    for sizes in requests:
        if all(x.size for x in (*variant.at(sizes).task.inputs, variant.at(sizes).task.output)):
            schedule = cases.schedule(draw, template, variant.at(sizes), target)
            for threads in (3, 16, 200):
                workload = Workload(variant, target, threads)
                assert all(0 < schedule.estimate(x) < inf for x in (workload.at(sizes), workload.point(sizes)))


def layer(channels, filters, size, taps):
    x, weights = TensorType((1, channels, size, size)), TensorType((filters, channels, taps, taps))
    task = Task(Conv((1, 1), (1, 1), (taps // 2,) * 4), (x, weights))
    inputs = (Operand.dense(x, (0, 2, 3, 1)), structs.replace(Operand.dense(weights), constant=True))
    return Variant(task, inputs, Operand.dense(task.output, (0, 2, 3, 1)))


@pytest.mark.parametrize("threads", [12, 64])
@pytest.mark.parametrize("shape", [(960, 160, 7, 1), (200, 200, 13, 3)])
def test_a_small_image_has_work_for_most_threads(shape, threads):
    variant, target = layer(*shape), TARGETS["avx512"]
    kernel = default_schedule(Workload(variant, target, threads, cold=True)).lower(variant, target)
    assert max(stage.items for stage in kernel.stages) >= threads / 2


def test_weights_that_memory_cannot_deliver_are_not_enlarged():
    variant, target = layer(512, 512, 7, 3), TARGETS["avx512"]
    assert isinstance(default_schedule(Workload(variant, target, 1, cold=True)), SmallWinograd)
    assert isinstance(default_schedule(Workload(variant, target, 16, cold=True)), DirectConv)


def test_two_threads_search_none_of_these_forms():
    choices = Space(Workload(layer(64, 64, 14, 3), TARGETS["avx512"], threads=2)).choices
    assert all(choices[template][knob] == [False] for template, knobs in FORMS.items() for knob in knobs)
    assert choices[SmallWinograd]["ahead"] == [False]


@pytest.mark.parametrize("shape", [(96, 64, 21, 1), (160, 256, 12, 3)])
def test_many_threads_fetch_ahead_what_others_wrote(shape):
    assert default_schedule(Workload(layer(*shape), TARGETS["avx512"], 16, cold=True)).ahead
