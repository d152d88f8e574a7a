"""Automatic schedules that move bytes between axes: in interleaved strands, and in transposed squares."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built, run_kernel
from draws import draws
from templates import cases

from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops import Elementwise
from strop.ops.resize import RepeatElements
from strop.targets import TARGETS
from strop.templates import Workload
from strop.templates.auto import Auto


def upsampling(shape, factor):
    task = Task(RepeatElements((2, factor)), (TensorType(shape, "uint8"),))
    return Variant(task, (Operand.dense(task.inputs[0]),), Operand.dense(task.output))


def random_bytes(shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def along_second_axis(draw, variant, target):
    return replace(cases.schedule(draw, Auto, variant, target), vector=1)


@draws(3)
def test_planes_are_interleaved(seed):
    draw, target = Random(f"strands {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    x = random_bytes((draw.choice((1, 3)), draw.choice((5, 17, 58, 64, 129)), 2 + seed % 3))
    task = Task(Elementwise("identity"), (TensorType(x.shape, "uint8"),))
    variant = Variant(task, (Operand.dense(task.inputs[0], (0, 2, 1)),), Operand.dense(task.output))
    np.testing.assert_array_equal(run_kernel(variant, along_second_axis(draw, variant, target), target, [x], 2), x)


@pytest.mark.system
@draws(3)
def test_rows_of_any_length_are_upsampled(seed):
    draw, target = Random(f"open strands {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    factor = 2 + seed % 3
    variant = upsampling((symbol(0), symbol(1)), factor)
    built = build(variant, along_second_axis(draw, variant.at((9, 100)), target), target)
    for sizes in [(1, 1), (3, 15), (2, 16), (5, 77), (2, 5000)]:
        x = random_bytes(sizes)
        got = run_built(variant.at(sizes), built.at(sizes), target, [x], 2)
        np.testing.assert_array_equal(got, x.repeat(2, 0).repeat(factor, 1))


def test_upsampling_takes_whole_registers_of_bytes_by_default():
    schedule = default_schedule(Workload(upsampling((128, 128), 2), TARGETS["avx512"]))
    assert (schedule.vector, schedule.tile.vectors) == (1, 4)


def test_quantising_into_another_layout_goes_in_squares():
    x = np.random.default_rng(0).standard_normal((21, 50), np.float32)
    task = Task(Elementwise("quantize"), (TensorType(x.shape), TensorType(()), TensorType((), "uint8")))
    inputs = (Operand.dense(task.inputs[0], (1, 0)), *map(Operand.dense, task.inputs[1:]))
    variant = Variant(task, inputs, Operand.dense(task.output))
    schedule = default_schedule(Workload(variant, RUNNABLE[0]))
    assert schedule.tile.rows > 1
    got = run_kernel(variant, schedule, RUNNABLE[0], [x, np.float32(0.02), np.uint8(100)])
    np.testing.assert_array_equal(got, np.clip(np.rint(x / np.float32(0.02)) + 100, 0, 255))
