"""Winograd's transforms, and the error that they cost."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, plain_variant, run_kernel
from draws import draws
from msgspec import structs
from templates import cases, reference
from templates.test_templates import check

from strop.graph.task import Operand
from strop.ops import Conv
from strop.templates import Workload
from strop.templates.correlation import Axis
from strop.templates.cpu.cook_toom import MOST_POINTS, transform
from strop.templates.cpu.small_winograd import SmallWinograd
from strop.templates.cpu.small_winograd.axis import axis_plan, largest_size
from strop.templates.cpu.winograd import Winograd
from strop.templates.cpu.winograd_copied import can_copy
from strop.templates.register_tile import RegisterTile


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def winograd(size):
    choices = Winograd.choices(Workload(convolution(noise(1, 8, 8, 8), noise(8, 8, 3, 3)), NATIVE))
    return replace(Winograd(*(values[0] for values in choices.values())), size=size)


def convolution(x, weights):
    rank = x.ndim - 2
    return plain_variant(Conv((1,) * rank, (1,) * rank, (1,) * 2 * rank), x, weights, constants=[1])


def measured_error(variant, schedule, x, weights):
    want = reference.apply(variant.task.op, x, weights)
    return reference.error(run_kernel(variant, schedule, NATIVE, [x, weights]), want)


@pytest.mark.parametrize("taps", range(2, MOST_POINTS))
def test_every_transform_is_exact_in_double_precision(taps):
    for outputs in range(2, MOST_POINTS + 2 - taps):
        t, samples, weights = (transform(outputs, taps), noise(outputs + taps - 1).tolist(), noise(taps).tolist())
        got = np.dot(t.output, np.dot(t.filter, weights) * np.dot(t.input, samples))
        np.testing.assert_allclose(got, np.correlate(samples, weights), atol=1e-11)


@pytest.mark.parametrize("channels", [4, 64, 512])
@pytest.mark.parametrize(
    ("taps", "size"), [(3, (2, 2)), (3, (4, 4)), (3, (6, 6)), (5, (4, 4)), (3, (6,)), (3, (4, 4, 4))]
)
def test_the_predicted_error_is_fair(taps, size, channels):
    extent = (0, 500, 24, 8)[len(size)]
    x, weights = noise(1, channels, *[extent] * len(size)), noise(16, channels, *[taps] * len(size))
    variant, schedule = convolution(x, weights), winograd(size)
    ratio = measured_error(variant, schedule, x, weights) / schedule.error(Workload(variant, NATIVE))
    assert 1 / 3 < ratio < 2


@pytest.mark.parametrize("size", [(7, 7), (1, 1), (4,), (2, 3, 4)])
def test_a_size_from_another_task_is_made_to_fit(size):
    x, weights = noise(1, 5, 9, 9), noise(3, 5, 5, 1)
    assert measured_error(convolution(x, weights), winograd(size), x, weights) < 1e-5


def test_an_input_that_repeats_along_its_channels():
    x, weights = np.broadcast_to(noise(1, 1, 6, 6), (1, 12, 6, 6)), noise(3, 12, 3, 3)
    variant = convolution(x, weights)
    repeating = structs.replace(variant.inputs[0], strides=(0, 0, 6, 1))
    variant = replace(variant, inputs=(repeating, variant.inputs[1]))
    assert measured_error(variant, winograd((2, 2)), x, weights) < 1e-5


@pytest.mark.parametrize(("taps", "stride"), [(2, 1), (3, 1), (5, 1), (7, 1), (3, 2), (4, 2), (7, 2), (4, 3)])
def test_a_whole_axis_is_exact_whatever_its_last_tile(taps, stride):
    weights = noise(taps).astype(float)
    for outputs in range(1, 15):
        samples = noise((outputs - 1) * stride + taps).astype(float)
        axis = Axis(len(samples), outputs, stride, 1, (0,), (tuple(range(taps)),))
        for size in range(1, largest_size(axis) + 1):
            plan = axis_plan(axis, size)
            at_positions = np.dot(plan.by_position, weights)
            got = np.zeros(outputs)
            for tile in plan.tiles:
                for phase in tile.phases:
                    transformed = np.dot(phase.to_positions, samples[phase.inputs]) * phase.scales
                    got[tile.outputs] += np.dot(phase.to_outputs, transformed * at_positions[phase.positions])
            np.testing.assert_allclose(got, np.correlate(samples, weights)[::stride], atol=1e-10)


@pytest.mark.parametrize(("stride", "size", "multiplications"), [(1, 2, 15), (1, 4, 11), (2, 4, 16), (2, 7, 15)])
def test_seven_outputs_waste_no_multiplication(stride, size, multiplications):
    assert axis_plan(Axis(7 * stride, 7, stride, 1, (-1,), ((0, 1, 2),)), size).positions == multiplications


@pytest.mark.system
@pytest.mark.parametrize(("stride", "size"), [(1, (2, 4)), (1, (5, 5)), (2, (3, 7))])
def test_the_predicted_error_on_a_small_image_is_fair(stride, size):
    x, weights = noise(1, 128, 14, 14), noise(16, 128, 3, 3)
    variant = plain_variant(Conv((stride, stride), (1, 1), (1,) * 4), x, weights, constants=[1])
    schedule = SmallWinograd(size, RegisterTile(10, 1), shared=False)
    ratio = measured_error(variant, schedule, x, weights) / schedule.error(Workload(variant, NATIVE))
    assert 1 / 3 < ratio < 2


@pytest.mark.system
@draws(12)
def test_a_copy_of_few_channels_gives_the_same_answers(seed):
    draw, target = Random(f"copy {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    while not can_copy(variant := cases.variant(draw, Winograd)):
        pass
    schedule = replace(cases.schedule(draw, Winograd, variant, target), border="copy", by_point=False)
    check(draw, variant, schedule, target)


def test_a_first_layer_copies_its_input_and_fetches_its_output_ahead():
    target = replace(NATIVE, l2_bytes=1 << 18)
    x, weights = noise(1, 3, 75, 80), noise(64, 3, 7, 7)
    x[0, 1, 40, 40] = np.nan  # spare lanes must not carry it beyond the tiles that read it
    variant = plain_variant(Conv((2, 2), (1, 1), (3,) * 4), x, weights, constants=[1])
    variant = replace(variant, output=Operand.dense(variant.task.output, (0, 2, 3, 1)))
    schedule = Winograd((2, 2), RegisterTile(3, 2), 12, False, True, border="copy", images=True)
    assert schedule.code_key(Workload(variant, target)) == schedule
    got = run_kernel(variant, schedule, target, [x, weights])
    checked = run_kernel(variant, replace(schedule, border="check", images=False), target, [x, weights])
    np.testing.assert_allclose(got, checked, atol=1e-4)
    assert 0 < np.isnan(got).mean() < 0.05
