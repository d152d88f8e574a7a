"""Random numbers from a counter-based generator.

An element is a hash of a key and of the element's row-major position. So it does not depend on the layout, on the
threads or on the order of the work, and a loop over elements vectorises like any other.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from strop.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from strop.ir.expr import Expr, apply, cast, ravel
from strop.ir.tensor import Indices, Shape, Tensor, TensorType, compute, reduce
from strop.ops.base import Op, require

KEY_TYPE = TensorType((2,), INT64)

# The constants of the SplitMix64 generator.
_STEP = 0x9E3779B97F4A7C15
_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_SHIFTS = (30, 27, 31)


def hashed(state: Expr, counter: Expr) -> Expr:
    """Return word number `counter` of the SplitMix64 sequence that follows a `uint64` state."""
    bits = state + (cast(counter, UINT64) + 1) * _STEP
    for shift, factor in zip(_SHIFTS, _FACTORS):
        bits = _folded(bits, shift) * factor
    return _folded(bits, _SHIFTS[-1])


def _folded(bits: Expr, shift: int) -> Expr:
    return apply("xor", bits, apply("shr", bits, shift))


def _leading_bits(word: Expr, count: int, dtype: DType) -> Expr:
    """Return the first bits of a word as a whole number in a float type."""
    narrowest = INT32 if count < INT32.bits else INT64  # few vector units convert any other integers to floats
    return cast(cast(apply("shr", word, UINT64.bits - count), narrowest), dtype)


def _uniform(word: Expr, dtype: DType, bits: int) -> Expr:
    return _leading_bits(word, bits, dtype) * 2.0**-bits


def _normal(word: Expr, dtype: DType) -> Expr:
    """The Box-Muller transform, on the two halves of a word."""
    bits = INT32.bits - 1
    above_zero = (_leading_bits(word, bits, dtype) + 0.5) * 2.0**-bits
    radius = apply("sqrt", apply("log", above_zero) * -2)
    angle = _uniform(apply("shl", word, INT32.bits), dtype, bits) * math.pi
    return radius * apply("cos", angle)


@dataclass(frozen=True)
class Random(Op):
    """Numbers that are uniform from 0 up to but without 1, or standard normal. The input is the key."""

    kind: ClassVar[str] = "random"

    distribution: Literal["uniform", "normal"]
    shape: Shape
    dtype: DType

    def define(self, *inputs: Tensor) -> Tensor:
        (key,) = inputs
        require(key.type == KEY_TYPE, f"a key is {KEY_TYPE}, not {key.type}")
        require(self.dtype in (FLOAT32, FLOAT64), f"random numbers cannot be {self.dtype}")

        def element(i: Indices) -> Expr:
            # After one hash alone, the numbers of two keys would be one sequence, read from two places.
            first = hashed(cast(key[0], UINT64), ravel(i, self.shape))
            word = hashed(first, key[1])
            if self.distribution == "normal":
                return _normal(word, self.dtype)
            return _uniform(word, self.dtype, self.dtype.fraction_bits + 1)

        return compute(self.shape, element, self.kind)


@dataclass(frozen=True)
class CountAtMost(Op):
    """For each of a row's thresholds, how many elements of that row of the first input do not exceed it."""

    kind: ClassVar[str] = "count_at_most"

    def define(self, *inputs: Tensor) -> Tensor:
        x, thresholds = inputs
        fits = x.rank == thresholds.rank == 2 and x.shape[0] == thresholds.shape[0]
        require(fits, f"{x.type} and {thresholds.type} must be matrices with the same rows")
        return reduce("sum", thresholds.shape, x.shape[1:], lambda i, r: cast(x[i[0], r[0]] <= thresholds[i], INT64))
