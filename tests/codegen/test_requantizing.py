"""Rounding to narrow integers, and back, gives exactly the definition's values on every target."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from codegen.harness import RUNNABLE, automatic, plain_variant, run_built, run_kernel

from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.dtypes import BYTE_TABLE
from strop.ir.tensor import TensorType
from strop.ops import Elementwise
from strop.ops.epilogue import Argument, EpilogueStep, StepResult
from strop.templates import Template

TIES = np.arange(-300, 300, 7.5, dtype=np.float32)
EXTREMES = np.array([np.nan, np.inf, 3e38, 2.0**31, 2.0**23 + 1, 65535.5, 32767.5, 32768, 0.49999997, 0], np.float32)
SIGNALLING_NAN = np.array([0x7FA00000], np.uint32).view(np.float32)
FLOATS = np.concatenate([TIES, np.nextafter(TIES[:20], 0), EXTREMES, -EXTREMES, SIGNALLING_NAN])


@dataclass(frozen=True)
class OneTile(Template):
    """Hands all of a matrix to one call of `finish`, in vectors of `registers`."""

    template: ClassVar[str] = "one_tile"
    registers: int = 1

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        rows, columns = io.output.shape
        lanes = io.target.lanes * self.registers
        for _ in k.parallel():
            places = [(row, column) for row in range(rows) for column in range(0, columns, lanes)]
            io.finish([(io.inputs[0].load(at, 1, min(lanes, columns - at[1])), at) for at in places], 1)


def finished(steps, arrays, dtype, target, registers=1):
    types = [TensorType(array.shape, array.dtype.name) for array in arrays]
    inputs = tuple(map(Operand.dense, types))
    output = Operand.dense(TensorType(arrays[0].shape, dtype))
    variant = Variant(Task(Elementwise("identity"), (types[0],)), inputs, output, tuple(steps))
    return run_kernel(variant, OneTile(registers), target, arrays)


def rounded(x, zero):
    limits = np.iinfo(zero.dtype)
    with np.errstate(invalid="ignore"):
        return np.clip(np.nan_to_num(np.rint(x.astype(np.float64)) + zero, nan=limits.min), limits.min, limits.max)


def by_target(*values):
    """Each case runs on this processor's own target in the quick tests, and on the others in the system tests."""
    return [
        pytest.param(target, *case, marks=[] if target is RUNNABLE[0] else pytest.mark.system)
        for target in RUNNABLE
        for case in values
    ]


@pytest.mark.parametrize(
    ("target", "zero", "shape"),
    by_target(
        (np.uint8(131), (1, 128)),
        (np.int8(-7), (3, 41)),
        (np.uint8(255), (41, 3)),
        (np.uint8(0), (7, 1)),
        (np.int16(-32767), (2, 64)),
        (np.arange(1, 256, 4, np.uint8), (2, 64)),
    ),
)
def test_rounding_is_exact_for_ties_extremes_and_nan(target, zero, shape):
    x = np.resize(FLOATS, shape)
    zero = np.asarray(zero)
    got = finished([EpilogueStep("round_to", (StepResult(0), Argument(1)))], [x, zero], zero.dtype.name, target)
    np.testing.assert_array_equal(got, rounded(x, zero))


@pytest.mark.parametrize(("target", "dtype", "registers"), by_target(("uint8", 1), ("int8", 4)))
def test_a_residual_sum_is_exact(target, dtype, registers):
    x = np.resize(FLOATS, (2, 72))
    skip = np.random.default_rng(0).integers(0, 256, x.shape).astype(dtype)
    first_zero, second_zero, skip_zero, last_zero = (np.array(zero, dtype) for zero in (101, 98, 3, 77))
    scale, skip_scale = np.array(0.7, np.float32), np.array(0.3, np.float32)
    steps = [
        EpilogueStep("round_to", (StepResult(0), Argument(1))),
        EpilogueStep("dequantize", (StepResult(1), Argument(2), Argument(3))),
        EpilogueStep("dequantize", (Argument(4), Argument(5), Argument(6))),
        EpilogueStep("add", (StepResult(2), StepResult(3))),
        EpilogueStep("round_to", (StepResult(4), Argument(7))),
    ]
    arrays = [x, first_zero, scale, second_zero, skip, skip_scale, skip_zero, last_zero]
    first = (rounded(x, first_zero) - second_zero).astype(np.float32) * scale
    total = first + (skip.astype(np.float32) - skip_zero) * skip_scale
    np.testing.assert_array_equal(finished(steps, arrays, dtype, target, registers), rounded(total, last_zero))


@pytest.mark.parametrize(("target", "shape"), by_target(((2, 128),), ((5, 23),), ((1, 3),)))
def test_every_byte_finds_its_entry_of_a_table(target, shape):
    random = np.random.default_rng(0)
    x, entries = (random.permutation(256).astype(np.uint8) for _ in range(2))
    x = np.resize(x, shape)
    table = entries.view(BYTE_TABLE).reshape(())
    got = finished([EpilogueStep("look_up", (StepResult(0), Argument(1)))], [x, table], "uint8", target)
    np.testing.assert_array_equal(got, entries[x])


@pytest.mark.parametrize(("target", "zero"), by_target((np.uint8(1),), (np.int8(0),)))
def test_quantize_rounds_as_true_division_does(target, zero):
    """Each scale gets the floats around its ties, where a product with the reciprocal would round some otherwise."""
    unusual = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3e-41, -2e-38, 2.0**-60, 2.0**60, 3e38, -0.3]
    scales = np.array([*unusual, *np.random.default_rng(0).lognormal(0, 20, 8)], np.float32)
    built = None
    for scale in scales:
        with np.errstate(all="ignore"):
            ties = (np.arange(-130, 260, dtype=np.float32) + 0.5) * scale
            x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), FLOATS])
            wanted = rounded(x / scale, zero)
        arrays = [x, np.asarray(scale), np.asarray(zero)]
        variant = plain_variant(Elementwise("quantize"), *arrays)
        built = built or build(variant, automatic(variant, target), target)
        np.testing.assert_array_equal(run_built(variant, built, target, arrays), wanted, f"with a scale of {scale}")


@pytest.mark.parametrize(("target", "shape"), by_target(((37, 21),), ((9, 70),), ((5, 4),)))
def test_bytes_are_transposed(target, shape):
    x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    task = Task(Elementwise("identity"), (TensorType(shape, "uint8"),))
    variant = Variant(task, (Operand.dense(task.output),), Operand.dense(task.output, order=(1, 0)))
    np.testing.assert_array_equal(run_kernel(variant, automatic(variant, target), target, [x]), x)
