"""How each precision chooses its scales and makes its codes. Every function here works lane by lane.

A row or a column that is not finite has its scale say so. With one infinity, that element's code is its sign, the other
codes are 0, and the scale is infinite. So each result is the infinity that float32 gives, or NaN where the other
operand's code is 0. With a NaN, or with several infinities (which float32 mostly turns into NaN too), the scale is NaN.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT32, DType
from strop.ir.expr import (
    Expr,
    apply,
    bitcast,
    cast,
    constant,
    equal,
    fma,
    lane,
    maximum,
    minimum,
    regrouped,
    shuffle,
    where,
    with_lanes,
)
from strop.ir.loops import Array
from strop.ir.narrow_numbers import narrow
from strop.ir.tensor import Reducer
from strop.targets.dots import Dot
from strop.templates.vectors import across_lanes

ROUNDED_PRECISIONS = frozenset({"int16", "bfloat16", "float16", "int8"})  # those that `rounding_of` has a rule for
MOST_DEPTH = 1 << 16  # steps that may share their scales. A deeper sum must be cut into parts, each with its own

_WHOLE = 1.5 * 2**FLOAT32.fraction_bits  # adding it rounds a float, and leaves the whole number in the lowest bits
_LEAST_USUAL = 2.0**-80  # of a row's measure. Above it, squares that underflow are too small to matter
_MOST_USUAL = 2.0**120
_LEAST_FLOAT = FLOAT32.smallest_normal * FLOAT32.epsilon
_LENGTH_ERROR = 1.0025  # a length that is summed in float32 is short by at most MOST_DEPTH * 2**-25 of it


class Scale(NamedTuple):
    """A value `x` has the code `round(x * factor) + zero`, and one step between codes is worth `step`."""

    factor: Expr
    step: Expr
    zero: Expr | None = None  # a whole number, as a float32


class Rounding(ABC):
    """One precision. A row is measured, the measures give its `Scale`, and that gives its codes."""

    left: ClassVar[DType]  # the codes of rows
    right: ClassVar[DType]  # and of columns
    reducers: ClassVar[tuple[Reducer, ...]] = ()  # one for each measure of a row: what joins those of its parts
    has_zero: ClassVar[bool] = False
    zero_dtype: ClassVar[DType] = INT32  # in which it is kept

    @property
    def is_scaled(self) -> bool:
        return bool(self.reducers)

    def no_measures(self, lanes: int) -> list[Expr]:
        """Return the measures of no elements."""
        return []

    def measured(self, measures: Sequence[Expr], x: Expr) -> list[Expr]:
        """Return the measures with one more element in each lane. Zeros leave them as they are."""
        return []

    def is_usual(self, measures: Sequence[Expr]) -> Expr:
        """Whether `scale` can be used. It cannot for a row that is zero, tiny, huge or not finite."""
        raise NotImplementedError

    def scale(self, measures: Sequence[Expr]) -> Scale:
        raise NotImplementedError

    def codes(self, x: Expr, scale: Scale | None) -> Expr:
        """Round elements of a row. They must be among those that the scale was found for."""
        return rounded(x, scale, self.left)

    @property
    @abstractmethod
    def column_limits(self) -> tuple[float, float]:
        """The largest code of a column, and the greatest length of its codes before they are rounded."""


def rounded(x: Expr, scale: Scale | None, dtype: DType) -> Expr:
    """Return codes that are known to fit their type. An integer then takes one instruction, and part of a shuffle."""
    if scale is None:
        return narrow(x, dtype)
    if dtype.is_float:
        return narrow(x * scale.factor, dtype)
    addend = _WHOLE if scale.zero is None else scale.zero + _WHOLE
    whole = bitcast(fma(x, scale.factor, addend), INT32)
    if whole.lanes == 1 or dtype != INT16:
        return cast(whole, dtype)
    halves = regrouped(whole, dtype)  # for two registers, LLVM makes one instruction of this, and three of a cast
    return shuffle(halves, halves, range(0, halves.lanes, 2))


@dataclass(frozen=True)
class Unscaled(Rounding):
    """bfloat16 has the range of float32, so it needs no scale."""

    left = BFLOAT16
    right = BFLOAT16
    column_limits = (math.inf, math.inf)


@dataclass(frozen=True)
class ByLength(Rounding):
    """int16. Rows and columns are scaled to Euclidean lengths whose product fits int32.

    By the Cauchy-Schwarz inequality, no sum of their products, whole or partial, is then larger. Two things make codes
    longer than intended, and `column_limits` leaves room for both: a length is measured in float32, and rounding moves
    each of at most `MOST_DEPTH` codes, by up to 1/2 in a row and by up to 1 in a column.

    No element exceeds its row's length. So with the usual `row_length`, all codes fit without a search for the largest.
    """

    row_length: float = 32500  # whoever makes it greater must know that no code passes 32,767

    left: ClassVar[DType] = INT16
    right: ClassVar[DType] = INT16
    reducers: ClassVar[tuple[Reducer, ...]] = ("sum",)

    def no_measures(self, lanes: int) -> list[Expr]:
        return [with_lanes(constant(0, FLOAT32), lanes)]

    def measured(self, measures: Sequence[Expr], x: Expr) -> list[Expr]:
        return [fma(x, x, measures[0])]

    def is_usual(self, measures: Sequence[Expr]) -> Expr:
        return (measures[0] > _LEAST_USUAL) & (measures[0] < _MOST_USUAL)

    def scale(self, measures: Sequence[Expr]) -> Scale:
        step = apply("sqrt", measures[0]) * (1 / self.row_length)
        return Scale(1 / step, step)

    @property
    def column_limits(self) -> tuple[float, float]:
        moved = math.sqrt(MOST_DEPTH)
        longest_row = self.row_length * _LENGTH_ERROR + moved / 2
        return INT16.max, (INT32.max / longest_row - moved) / _LENGTH_ERROR


@dataclass(frozen=True)
class HalfByLength(ByLength):
    """float16, whose range is too small for many rows as they are. With these lengths, even the sums fit it."""

    row_length: float = 240

    left = FLOAT16
    right = FLOAT16

    @property
    def column_limits(self) -> tuple[float, float]:
        return FLOAT16.max, self.row_length


@dataclass(frozen=True)
class ByRange(Rounding):
    """int8. A row's codes span its range and 0, so a row that is mostly positive gains a bit.

    No sum overflows, since 255 * 127 * `MOST_DEPTH` fits int32.

    The measures are the greatest bits of the floats, read once as signed and once as unsigned integers. Those are the
    greatest float and, if there is a negative one, the least. Unlike the floats' own maximum, they keep a NaN.
    """

    left = UINT8
    right = INT8
    reducers = ("max", "max")
    has_zero = True
    column_limits = (INT8.max, math.inf)

    def no_measures(self, lanes: int) -> list[Expr]:
        return [with_lanes(constant(0, dtype), lanes) for dtype in (INT32, UINT32)]

    def measured(self, measures: Sequence[Expr], x: Expr) -> list[Expr]:
        return [maximum(measure, bitcast(x, measure.dtype)) for measure in measures]

    def is_usual(self, measures: Sequence[Expr]) -> Expr:
        low, high = self._range(measures)
        return (high - low > _LEAST_USUAL) & (high - low < _MOST_USUAL)

    def scale(self, measures: Sequence[Expr]) -> Scale:
        """One step is spare, since the zero point is rounded up."""
        low, high = self._range(measures)
        step = (high - low) * (1 / (UINT8.max - 1))
        factor = 1 / step
        return Scale(factor, step, apply("ceil", -low * factor))

    def _range(self, measures: Sequence[Expr]) -> tuple[Expr, Expr]:
        high, low = (bitcast(measure, FLOAT32) for measure in measures)
        return minimum(low, 0), high


def rounding_of(dot: Dot) -> Rounding:
    """Return the rounding that makes the operands of a narrow dot instruction."""
    return next(rule for rule in (ByLength(), ByRange(), Unscaled(), HalfByLength()) if rule.left == dot.left)


# Rows and columns of any size


class Peak(NamedTuple):
    """The largest magnitude of a row or a column. Divided by it, any of them has measures that are usual, or is 0."""

    reciprocal: Expr
    worth: Expr  # what 1 stands for after `divided`

    def divided(self, x: Expr) -> Expr:
        """Return elements between -1 and 1. Beside an infinity, all else is too small to have a code."""
        return minimum(1, maximum(-1, x * self.reciprocal))


class RunningPeak:
    """Finds a `Peak` in a loop."""

    def __init__(self, k: KernelBuilder, lanes: int) -> None:
        self._k = k
        zeros = with_lanes(constant(0, INT32), lanes)
        self._bits = k.register(zeros, "peak")  # as an integer, NaN is greater than infinity
        self._infinities = k.register(zeros, "infinities")

    def include(self, x: Expr) -> None:
        size = apply("abs", x)
        self._k.assign(self._bits, maximum(self._bits, bitcast(size, INT32)))
        self._k.assign(self._infinities, self._infinities + cast(equal(size, math.inf), INT32))

    @property
    def is_not_zero(self) -> Expr:
        """Whether any lane has met anything but 0."""
        return lane(across_lanes("max", self._bits), 0) > 0

    def by_lane(self) -> Peak:
        return self._peak(self._bits, self._infinities)

    def of_all_lanes(self) -> Peak:
        """Return scalars."""
        return self._peak(lane(across_lanes("max", self._bits), 0), lane(across_lanes("sum", self._infinities), 0))

    def _peak(self, bits: Expr, infinities: Expr) -> Peak:
        size = self._k.let(maximum(bitcast(bits, FLOAT32), FLOAT32.smallest_normal))
        reciprocal = maximum(1 / size, _LEAST_FLOAT)  # with 0, an infinity would lose its sign
        worth = where(infinities > 1, math.nan, where(bits > 0, size, 0))
        return Peak(self._k.let(reciprocal), self._k.let(worth))


def divided_by_peaks(matrices: Array) -> tuple[Array, Array]:
    """Do what `Peak` does, to the columns of [matrix, step, column]. Return them, and the `worth` of each."""
    peaks = np.maximum(matrices.max(1, keepdims=True), -matrices.min(1, keepdims=True))
    with np.errstate(invalid="ignore"):
        divided = matrices / np.where(peaks == 0, np.float32(1), peaks)
    if not np.isfinite(peaks).all():
        is_infinite = np.isinf(matrices)
        divided = np.where(is_infinite, np.sign(matrices), np.nan_to_num(divided))
        peaks[is_infinite.sum(1, keepdims=True) > 1] = np.nan
    return divided, peaks
