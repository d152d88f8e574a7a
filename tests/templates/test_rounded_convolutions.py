"""Convolutions in narrow precisions, against the reference in double precision."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_built, run_kernel
from devices.on_agent import emulated_arm, run_on_agent
from draws import draws
from templates import cases, open_cases, reference

from strop.compiler.build import build
from strop.compiler.offers import with_precision
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import Conv
from strop.targets import resolve_target
from strop.templates import Workload
from strop.templates.cpu import direct_images
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.rounded_direct import RoundedConv
from strop.templates.register_tile import RegisterTile

PRECISIONS = ("int16", "int8", "bfloat16", "int16", "float16")


def narrowed(draw, variant, precision):
    """The variant with constant weights, and often with channels side by side, or None if that is not its kind."""
    x, _, *others = variant.inputs
    if not x.block and draw.random() < 0.5:
        x = Operand.dense(x.type, (0, *range(2, len(x.shape)), 1))
    weights = Operand.dense(variant.task.inputs[1], constant=True)
    variant = with_precision(replace(variant, inputs=(x, weights, *others)), precision)
    return variant if RoundedConv.applies(variant) else None


def any_schedule(draw, variant, target):
    choices = RoundedConv.choices(Workload(variant, target, threads=16))
    schedule = RoundedConv(**{name: draw.choice(values) for name, values in choices.items()})
    return replace(schedule, block=draw.choice((schedule.block, 1, 20)), in_rows=draw.random() < 0.5)


def check(variant, inputs, got):
    results = cases.expected(variant, inputs)
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    assert reference.error(got, results[-1]) < 4 * variant.task.precision_error * max(largest) / largest[-1]


def one_tap(draw, variant):
    """The same convolution with a window of one tap."""
    x, weights = variant.task.inputs
    op = replace(variant.task.op, pads=(0,) * len(variant.task.op.pads))
    window = (1,) * len(op.strides) if isinstance(op, Conv) else op.strides
    task = Task(op, (x, TensorType((*weights.shape[:2], *window))))
    return Variant(task, variant.inputs[:2], cases.operand(draw, task.output, broadcasts=False))


def any_variant(draw, precision, has_one_tap, is_blocked=False):
    while True:
        variant = (cases.blocked_variant if is_blocked else cases.variant)(draw, DirectConv)
        if variant := narrowed(draw, one_tap(draw, variant) if has_one_tap else variant, precision):
            return variant


@pytest.mark.parametrize("has_one_tap", [False, True])
@draws(3)
def test_any_schedule_is_within_its_precision(seed, has_one_tap, monkeypatch):
    monkeypatch.setattr(direct_images, "_LARGE_IMAGES", 0)  # so that small images are prefetched too
    draw = Random(f"rounded {seed} {has_one_tap}")
    target = draw.choice(RUNNABLE)
    variant = any_variant(draw, PRECISIONS[seed % 5], has_one_tap, is_blocked=seed % 4 == 3)
    schedule = any_schedule(draw, variant, target)
    print(variant, schedule, target.name, sep="\n")
    inputs = cases.arrays(draw, variant)
    check(variant, inputs, run_kernel(variant, schedule, target, inputs, threads=draw.randint(1, 3)))


@pytest.mark.system
@pytest.mark.parametrize(
    ("precision", "name"),
    [("int8", "neon-dotprod"), ("int8", "neon-i8mm"), ("float16", "neon-fp16"), ("bfloat16", "neon-bf16")],
)
@draws(1)
def test_arm_is_within_its_precision(precision, name, seed):
    draw, target = Random(f"arm {name} {seed}"), resolve_target(name)
    variant = any_variant(draw, precision, has_one_tap=seed % 3 == 2)
    inputs = cases.arrays(draw, variant)
    built = build(variant, any_schedule(draw, variant, target), target)
    with emulated_arm() as arm:
        check(variant, inputs, run_on_agent(arm, variant, built, target, inputs))


@pytest.mark.system
@draws(5)
def test_one_kernel_is_right_at_every_size(seed):
    draw, target = Random(f"open rounded {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = None
    while not variant:
        variant, requests = open_cases.variant(draw, DirectConv, blocked=seed % 4 == 3)
        is_wanted = seed % 3 or set(variant.task.inputs[1].shape[2:]) == {1}
        variant = is_wanted and narrowed(draw, variant, PRECISIONS[seed % 5])
    full = [fixed for fixed in map(variant.at, requests) if fixed.task.output.size]
    schedule = any_schedule(draw, draw.choice(full), target)
    built = build(variant, schedule, target)
    for sizes in requests:
        print(variant, schedule, target.name, sizes, sep="\n")
        fixed = variant.at(sizes)
        inputs = cases.arrays(draw, fixed)
        check(fixed, inputs, run_built(fixed, built.at(sizes), target, inputs, threads=draw.randint(1, 3)))


@pytest.mark.system
@draws(4)
def test_an_input_that_is_not_finite_reaches_only_the_results_that_read_it(seed):
    draw = Random(f"not finite {seed}")
    target, precision = draw.choice(RUNNABLE), PRECISIONS[seed % 5]
    drawn = any_variant(draw, precision, has_one_tap=seed % 3 == 2)
    image = Operand.dense(drawn.task.inputs[0], (0, *range(2, len(drawn.output.shape)), 1))
    variant = Variant(drawn.task, (image, drawn.inputs[1]), drawn.output)
    x, weights = map(np.array, cases.arrays(draw, variant))
    x.flat[draw.randrange(x.size)] = draw.choice((np.nan, np.inf, -np.inf)) if precision == "int16" else np.nan
    schedule = any_schedule(draw, variant, target)
    print(variant, schedule, target.name, sep="\n")
    check(variant, [x, weights], run_kernel(variant, schedule, target, [x, weights], threads=2))


def convolve(x, weights, precision):
    """Return the results of a kernel and of the reference, for a padded convolution of channels-last images."""
    op = Conv((1, 1), (1, 1), (weights.shape[-1] // 2,) * 4, precision=precision)
    task = Task(op, (TensorType(x.shape), TensorType(weights.shape)))
    operands = (Operand.dense(task.inputs[0], (0, 2, 3, 1)), Operand.dense(task.inputs[1], constant=True))
    variant = Variant(task, operands, Operand.dense(task.output, (0, 2, 3, 1)))
    schedule = RoundedConv(RegisterTile(3, 1), block=18, unroll=2, prefetch=False, in_rows=False)
    got = run_kernel(variant, schedule, NATIVE, [np.float32(x), np.float32(weights)], threads=2)
    return got, reference.apply(op, np.float32(x), np.float32(weights)), 4 * task.precision_error


SHAPES = [(3, 3), (21, 3), (21, 1)]  # channels, and the window's width: each has its own way to a scale


@pytest.mark.parametrize(("channels", "window"), SHAPES)
@pytest.mark.parametrize("precision", ["int16", *(pytest.param(x, marks=pytest.mark.system) for x in PRECISIONS[1:3])])
def test_each_sample_keeps_its_own_size_and_its_own_nan(precision, channels, window):
    noise = np.random.default_rng(0)
    sizes = np.array([1, 1e30, 1e-30, 0, 1, 1, 1])
    x = noise.standard_normal((len(sizes), channels, 6, 6)) * sizes[:, None, None, None]
    x[4:, -1, 2, 3] = np.nan, np.inf, -np.inf
    shape = (16, channels, window, window)
    got, want, allowed = convolve(x, noise.uniform(0.5, 1, shape) * noise.choice((-1, 1), shape), precision)
    for sample, size in enumerate(sizes):
        assert reference.error(got[sample] / (size or 1e-30), want[sample] / (size or 1e-30)) < allowed


@pytest.mark.parametrize(("channels", "window"), SHAPES)
def test_no_sum_overflows_where_inputs_and_filters_agree(channels, window):
    x = np.ones((7, channels, 6, 6))
    x[1] *= -1
    x[2, 1:] = 0  # one channel has all of each pixel's length
    weights = np.ones((16, channels, window, window))
    weights[1, 1:] = 0
    got, want, _ = convolve(x, weights, "int16")
    assert reference.error(got, want) < 1e-3
