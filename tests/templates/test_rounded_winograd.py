"""Winograd convolution in narrow precisions, against the reference in double precision."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_built, run_kernel
from devices.on_agent import emulated_arm, on_linux, run_on_agent
from draws import draws
from templates import cases, open_cases, reference

from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.offers import with_precision
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import Conv
from strop.targets import resolve_target
from strop.templates import Workload
from strop.templates.by_size import BySize
from strop.templates.cpu.cook_toom import transform
from strop.templates.cpu.winograd import Winograd
from strop.templates.register_tile import RegisterTile

PRECISIONS = ("int16", "int8", "int16", "bfloat16", "float16")


def narrowed(draw, variant, precision):
    """The variant with a precision, and often with channels side by side, or None if Winograd cannot compute it."""
    x, *others = variant.inputs
    if not x.block and draw.random() < 0.6:
        x = Operand.dense(x.type, (0, *range(2, len(x.shape)), 1))
    variant = with_precision(replace(variant, inputs=(x, *others)), precision)
    return variant if Winograd.applies(variant) else None


def any_target(seed):
    """With so small a cache, many of the images are prefetched."""
    return replace(RUNNABLE[seed % len(RUNNABLE)], l2_bytes=8192)


def any_schedule(draw, variant, target):
    workload = Workload(variant, target, threads=16)
    choices = Winograd.choices(workload)
    schedule = Winograd(**{name: draw.choice(values) for name, values in choices.items()})
    # A large tile of bytes has so much error that it would hide a fault.
    return schedule if schedule.error(workload) < 0.03 else replace(schedule, size=choices["size"][0])


def check(variant, schedule, target, inputs, got):
    results = cases.expected(variant, inputs)
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    allowed = 4 * schedule.error(Workload(variant, target))
    assert reference.error(got, results[-1]) < allowed * max(largest) / largest[-1]


@draws(3)
def test_any_schedule_is_within_its_error(seed):
    draw, target = Random(f"rounded winograd {seed}"), any_target(seed)
    variant = None
    while not variant:
        variant = (cases.blocked_variant if seed % 4 == 3 else cases.variant)(draw, Winograd)
        variant = narrowed(draw, variant, PRECISIONS[seed % 5])
    schedule = any_schedule(draw, variant, target)
    print(variant, schedule, target.name, sep="\n")
    inputs = cases.arrays(draw, variant)
    check(variant, schedule, target, inputs, run_kernel(variant, schedule, target, inputs, threads=draw.randint(1, 3)))


@pytest.mark.system
@draws(4)
def test_one_kernel_is_right_at_every_size(seed):
    draw, target = Random(f"open rounded winograd {seed}"), any_target(seed)
    variant = None
    while not variant:
        variant, requests = open_cases.variant(draw, Winograd, blocked=seed % 4 == 3)
        variant = narrowed(draw, variant, PRECISIONS[seed % 5])
    full = [fixed for fixed in map(variant.at, requests) if fixed.task.output.size]
    schedule = any_schedule(draw, draw.choice(full), target)
    built = build(variant, schedule, target)
    for sizes in requests:
        print(variant, schedule, target.name, sizes, sep="\n")
        fixed = variant.at(sizes)
        inputs = cases.arrays(draw, fixed)
        got = run_built(fixed, built.at(sizes), target, inputs, threads=draw.randint(1, 3))
        check(fixed, schedule, target, inputs, got)


@pytest.mark.system
@on_linux
@pytest.mark.parametrize("precision", dict.fromkeys(PRECISIONS))
def test_each_precision_is_right_on_arm(precision):
    draw, target = Random(precision), resolve_target("neon-bf16")
    variant = convolution((2, 70, 7, 9), (21, 70, 3, 3), precision)
    schedule = any_schedule(draw, variant, target)
    inputs = cases.arrays(draw, variant)
    with emulated_arm() as machine:
        got = run_on_agent(machine, variant, build(variant, schedule, target), target, inputs)
    check(variant, schedule, target, inputs, got)


def convolution(x_shape, weights_shape, precision):
    task = Task(Conv((1, 1), (1, 1), (1,) * 4, precision=precision), (TensorType(x_shape), TensorType(weights_shape)))
    operands = (Operand.dense(task.inputs[0], (0, 2, 3, 1)), Operand.dense(task.inputs[1], constant=True))
    return Variant(task, operands, Operand.dense(task.output, (0, 2, 3, 1)))


def convolve(x, weights, precision, size):
    """Return the results of a kernel and of the reference, and the error that the schedule predicts."""
    variant = convolution(x.shape, weights.shape, precision)
    schedule = Winograd(size, RegisterTile(3, 1), block=6, shared=False, prefetch=True)
    inputs = [np.float32(x), np.float32(weights)]
    got = run_kernel(variant, schedule, NATIVE, inputs, threads=2)
    return got, reference.apply(variant.task.op, *inputs), schedule.error(Workload(variant, NATIVE))


@pytest.mark.system
@pytest.mark.parametrize(
    ("precision", "channels", "size"),
    [
        ("int16", 16, (2, 2)),
        ("int16", 300, (3, 3)),
        ("int16", 64, (4, 4)),
        ("int16", 64, (5, 6)),
        ("bfloat16", 64, (2, 2)),
        ("int8", 64, (2, 3)),
    ],
)
def test_the_predicted_error_is_fair(precision, channels, size):
    noise = np.random.default_rng(0)
    x, weights = noise.standard_normal((1, channels, 12, 12)), noise.standard_normal((16, channels, 3, 3))
    got, want, predicted = convolve(x, weights, precision, size)
    assert predicted / 3 < reference.error(got, want) < 2 * predicted


def test_each_sample_keeps_its_own_size_and_its_own_nan():
    noise = np.random.default_rng(0)
    sizes = np.array([1, 1e30, 1e-30, 0, 1, 1])
    x = noise.standard_normal((len(sizes), 21, 8, 8)) * sizes[:, None, None, None]
    x[4:, -1, 1, 1] = np.nan, np.inf
    got, want, predicted = convolve(x, noise.standard_normal((16, 21, 3, 3)), "int16", (4, 4))
    for sample, size in enumerate(sizes[:3]):
        assert reference.error(got[sample] / size, want[sample] / size) < 2 * predicted
    assert not got[3].any()
    assert not np.isfinite(got[~np.isfinite(want)]).any()
    assert reference.error(got[4:, :, 4:], want[4:, :, 4:]) < 2 * predicted  # the tiles that do not read that pixel


def test_no_sum_overflows_where_inputs_and_filters_agree():
    x = np.ones((3, 40, 8, 8))
    x[1] *= -1
    x[2, 1:] = 0  # one channel has all of each point's length
    weights = np.ones((16, 40, 3, 3))
    weights[1, 1:] = 0
    got, want, predicted = convolve(x, weights, "int16", (4, 4))
    assert reference.error(got, want) < 2 * predicted


@pytest.mark.parametrize("precision", ["int16", "bfloat16", "int8"])
def test_a_default_stays_near_the_error_of_its_precision(precision):
    target = resolve_target("avx512-bf16")
    workload = Workload(convolution((1, 128, 56, 56), (128, 128, 3, 3), precision), target)
    schedule = default_schedule(workload)
    assert isinstance(schedule, Winograd)
    assert schedule.error(workload) <= 3 * workload.task.precision_error
    large = replace(schedule, size=(6, 6))
    assert not large.is_within(workload, 1e-4)
    assert BySize((schedule, replace(schedule, block=6)), (100,)).is_within(workload, 0)
    assert not BySize((schedule, large), (100,)).is_within(workload, 1e-4)


@pytest.mark.parametrize("outputs", range(2, 7))
def test_narrow_transforms_are_exact_and_magnify_no_more(outputs):
    noise = np.random.default_rng(0)
    t, samples, weights = transform(outputs, 3, is_narrow=True), noise.random(outputs + 2), noise.random(3)
    got = np.dot(t.output, np.dot(t.filter, weights) * np.dot(t.input, samples))
    np.testing.assert_allclose(got, np.correlate(samples, weights), atol=1e-11)
    assert t.amplification <= transform(outputs, 3).amplification
