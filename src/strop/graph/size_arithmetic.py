"""Compute small tensors that hold open sizes, as formulas.

A model computes a shape with ordinary operators: it takes sizes apart, multiplies them and joins them again. Here those
operators work on arrays of formulas. An integer is a dim, a bool is a dim that is 0 or 1, and a float is a `Real`.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from strop.errors import OpenSizeError
from strop.graph.facts import SizeFacts
from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from strop.ir.formulas import atoms_in, replace_atoms, symbols_in, whole
from strop.ir.loops import Array
from strop.ir.sizes import (
    LARGEST_SIZE,
    LARGEST_SYMBOL,
    Atom,
    Dim,
    Real,
    Size,
    equals,
    exact_quotient,
    from_atom,
    greatest,
    indicator,
    is_open,
    least,
    range_of,
    surely,
)
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import TensorType
from strop.ops import Concat, Elementwise, Gather, Op, Pad, Reduce
from strop.ops.indexing import GatherElements, GatherPoints
from strop.ops.movement import Movement
from strop.ops.scatter import Scatter
from strop.ops.sizes import Formula

MOST_ELEMENTS = 64  # of a tensor of formulas; the pads of a tensor of the highest rank are 32

_DTYPES = (BOOL, INT32, INT64, FLOAT32, FLOAT64)  # narrower integers wrap at sizes that do occur
_MANY_TURNS = 1 << 24
_MODEST_SIZE = 1 << 8  # small enough for the product of several to be a size too
_LONGEST_REAL = 1000  # characters
_HUGE_NUMBER = re.compile(r"(?<![.\d])\d{19}")  # beyond LARGEST_SIZE, so that every run would be refused
_REAL_NAMES = {"min": "lesser", "max": "greater"} | {
    name: name for name in ("add", "sub", "mul", "div", "sqrt", "floor", "ceil", "round")
}
_COMPARISONS: dict[str, Callable[[Dim, Dim], bool]] = {
    "equal": equals,
    "less": operator.lt,
    "less_or_equal": operator.le,
}
_REDUCERS = {"sum": "add", "product": "mul", "min": "min", "max": "max"}
_LARGEST_EXACT_NUMERATOR = 15  # of a fraction such as 1.5, whose products with sizes float32 holds exactly


class _NoFormulaError(Exception):
    """A kernel has to compute this."""


def formula_array(formulas: Sequence[Formula], shape: Sequence[int]) -> Array:
    return np.fromiter(formulas, object, len(formulas)).reshape(shape)


def is_small(tensor: TensorType) -> bool:
    """Whether a tensor can have a formula for each element."""
    return not has_open_sizes(tensor) and tensor.size <= MOST_ELEMENTS


def is_number(formula: Formula) -> bool:
    return not isinstance(formula, Size | Real)


def fold(
    op: Op, operands: Sequence[Array], types: Sequence[TensorType], result: TensorType, facts: SizeFacts
) -> Array | None:
    """Return the formulas of an operator's output, given those of its inputs, or None if it has none."""
    if any(tensor.dtype not in _DTYPES for tensor in (*types, result)):
        return None
    try:
        formulas = _folded(op, operands, [tensor.dtype for tensor in types], _Arithmetic(facts))
    except (_NoFormulaError, OpenSizeError):  # the second, if a formula grows too long
        return None
    if not all(map(_can_be_stored, formulas)) or any(_is_no_size(x, result.dtype, facts) for x in formulas):
        return None
    return formula_array(formulas, result.shape)


def _folded(op: Op, operands: Sequence[Array], dtypes: Sequence[DType], arithmetic: "_Arithmetic") -> list[Formula]:
    match op:
        case _ if only_moves(op):
            if not all(map(is_number, operands[1].flat if takes_indices(op) else ())):
                raise _NoFormulaError
            return moved(op, operands)
        case Elementwise():
            elements = zip(*(array.flat for array in np.broadcast_arrays(*operands)))
            return [arithmetic.apply(op.function, element, dtypes) for element in elements]
        case Reduce() if op.reducer in _REDUCERS and not dtypes[0].is_float:
            function = _REDUCERS[op.reducer]
            lines = np.moveaxis(operands[0], op.axes, range(-len(op.axes), 0))
            lines = lines.reshape(-1, math.prod(operands[0].shape[axis] for axis in op.axes))
            return [reduce(lambda a, b: arithmetic.apply(function, (a, b), [dtypes[0]] * 2), line) for line in lines]
    raise _NoFormulaError


def only_moves(op: Op) -> bool:
    """Whether each element of the output is an element of some input."""
    return isinstance(op, Movement | Concat | Pad) or takes_indices(op)


def takes_indices(op: Op) -> bool:
    """Whether an operator only moves elements, to or from the positions in its second input."""
    is_scatter = isinstance(op, Scatter) and op.reduction == "none"
    return is_scatter or isinstance(op, Gather | GatherElements | GatherPoints)


def moved(op: Op, operands: Sequence[Array]) -> list[Any]:
    """Apply an operator that `only_moves` to arrays of any objects. It moves their numbers, which are looked up."""
    elements: list[Any] = []
    arrays = []
    for position, operand in enumerate(operands):
        if position == 1 and takes_indices(op):
            arrays.append(operand.astype(INT64))
        else:
            arrays.append(len(elements) + np.arange(operand.size).reshape(operand.shape))
            elements += operand.flat
    return [elements[number] for number in op.evaluate(*arrays).flat]


def _can_be_stored(formula: Formula) -> bool:
    if isinstance(formula, Real):
        return len(formula.text) <= _LONGEST_REAL and all(map(_can_be_stored, formula.args))
    return not _HUGE_NUMBER.search(formula.formula) if isinstance(formula, Size) else math.isfinite(formula)


def _is_no_size(formula: Formula, dtype: DType, facts: SizeFacts) -> bool:
    """Whether an integer that a run decides soon outgrows its dtype or any size, as a hash of a loop's turn does.

    A kernel computes such a number as the model means it. A formula would not wrap, or would have the run refused.
    """
    if not isinstance(formula, Size) or not dtype.is_integer or max(symbols_in(formula)) < facts.first_decided:
        return False
    usual: dict[Atom, Dim] = {}
    for atom in atoms_in(formula):
        if atom.name == "symbol":
            usual[atom] = least(from_atom(atom), _MANY_TURNS if atom.args[0] in facts.turns else _MODEST_SIZE)
        elif atom.name == "whole":  # a rounded float, whose range is not known
            usual[atom] = _MODEST_SIZE
    low, high = range_of(replace_atoms(formula, usual))
    return max(-low, high) > min(dtype.max, LARGEST_SYMBOL)


class _Arithmetic:
    """The functions of `Elementwise`, on one formula from each operand."""

    def __init__(self, facts: SizeFacts) -> None:
        self._facts = facts

    def apply(self, function: str, operands: Sequence[Formula], dtypes: Sequence[DType]) -> Formula:
        result: Formula
        if all(map(is_number, operands)):
            number = Elementwise(function).evaluate(*map(np.array, operands, dtypes)).item()
            return number if isinstance(number, float) else int(number)
        if function == "where" and is_number(operands[0]):
            return operands[1] if operands[0] else operands[2]
        if function.startswith("to_"):
            result = self._cast(operands[0], dtypes[0], DType.of(function.removeprefix("to_")))
        elif dtypes[-1].is_float:
            result = self._of_floats(function, operands, dtypes[-1])
        else:
            result = self._of_dims(function, [_dim(operand) for operand in operands], dtypes[0])
        return self._facts.simplified(result) if isinstance(result, Size) else result

    def _cast(self, x: Formula, source: DType, dtype: DType) -> Formula:
        if dtype.is_float:
            return Real.of("float32", x) if dtype == FLOAT32 else x
        if dtype == BOOL:
            return 1 - _dim(self.apply("equal", (x, 0), (source, source)))
        return truncated(x, self._facts)

    def _of_floats(self, function: str, operands: Sequence[Formula], dtype: DType) -> Formula:
        if function in _COMPARISONS:
            gap = _exact(Real.of("sub", *operands))
            if gap is None:
                raise _NoFormulaError
            return self._indicator(_COMPARISONS[function](gap[0], 0))
        if function == "neg":
            return Real.of("mul", operands[0], -1.0)
        if function == "reciprocal":
            return self._of_floats("div", (1.0, operands[0]), dtype)
        if function == "clip":
            return Real.of("lesser", Real.of("greater", *operands[:2]), operands[2])
        if function not in _REAL_NAMES:  # floats that hold whole numbers can do whatever dims can
            fractions = [fraction for fraction in map(_exact, operands) if fraction and fraction[1] == 1]
            if len(fractions) < len(operands):
                raise _NoFormulaError
            dim = self._of_dims(function, [numerator for numerator, _ in fractions], INT64)
            return dim if is_open(dim) else float(dim)
        real = Real.of(_REAL_NAMES[function], *operands)
        return Real.of("float32", real) if dtype == FLOAT32 else real

    def _indicator(self, condition: bool) -> Dim:
        return indicator(self._facts.decided(condition))

    def _of_dims(self, function: str, operands: Sequence[Dim], dtype: DType) -> Dim:
        a = operands[0]
        b = operands[-1]
        if function in _COMPARISONS:
            return self._indicator(_COMPARISONS[function](a, b))
        match function:
            case "add" | "sub" | "mul":
                return _dim(getattr(operator, function)(a, b))
            case "div":
                return toward_zero(a, b, self._facts)
            case "remainder" if self._facts.surely(b >= 0):
                return (a - toward_zero(a, b, self._facts) * b) * self._indicator(b > 0)
            case "modulo" if self._facts.surely(b >= 0):
                return a % greatest(b, 1)
            case "min":
                return _least(a, b)
            case "max":
                return _greatest(a, b)
            case "clip":
                x, low, high = operands
                return _least(_greatest(x, low), high)
            case "relu":
                return greatest(a, 0)
            case "neg":
                return -a
            case "abs":
                return abs(a)
            case "sign":
                return least(greatest(a, -1), 1)
            case "where":
                condition, yes, no = operands
                return no + condition * (yes - no)
            case "not" if dtype == BOOL:
                return 1 - a
            case "and" if dtype == BOOL:
                return least(a, b)
            case "or" if dtype == BOOL:
                return greatest(a, b)
        raise _NoFormulaError


def _dim(formula: Formula) -> Dim:
    assert isinstance(formula, int | Size)
    return formula


def _least(first: Dim, second: Dim) -> Dim:
    """As `least`. Models write "no limit" as the largest integer, which no size reaches."""
    for limit, other in ((first, second), (second, first)):
        if not is_open(limit) and limit >= LARGEST_SIZE:
            return other
    return least(first, second)


def _greatest(first: Dim, second: Dim) -> Dim:
    for limit, other in ((first, second), (second, first)):
        if not is_open(limit) and limit <= -LARGEST_SIZE:
            return other
    return greatest(first, second)


def toward_zero(dividend: Dim, divisor: Dim, facts: SizeFacts) -> Dim:
    """Divide as C and ONNX do. Python's `//` rounds down instead."""
    if divisor == 0:
        return 0
    if not facts.surely(divisor >= 0):
        return toward_zero(dividend, abs(divisor), facts) * (1 - 2 * indicator(facts.decided(divisor < 0)))
    if facts.surely(dividend >= 0):
        return dividend // divisor
    if dividend % divisor == 0:
        return dividend // divisor
    return facts.simplified(greatest(dividend, 0) // divisor - greatest(-dividend, 0) // divisor)


def truncated(number: Formula, facts: SizeFacts) -> Dim:
    """Cut the fraction off a float, in integer arithmetic where that is the same: `ceil(h / 32.0)` is `(h + 31) // 32`.

    Sizes are taken to be small enough for float32 to hold them, which it does up to 16 million.
    """
    fraction = _fraction(number)
    if fraction:
        return toward_zero(*fraction, facts)
    return whole(number) if isinstance(number, Real) else int(number)


def _fraction(number: Formula) -> tuple[Dim, Dim] | None:
    """Return a numerator and a denominator whose quotient rounds up and down to the same integers as a float does.

    The rounding error of one division is too small to reach an integer.
    """
    if isinstance(number, Real) and number.name == "float32":
        return _fraction(number.args[0])
    if isinstance(number, Real) and number.name == "div":
        dividend, divisor = map(_exact, number.args)
        if dividend and divisor and divisor[0] != 0 and surely(divisor[0] >= 0):
            return dividend[0] * divisor[1], dividend[1] * divisor[0]
    if isinstance(number, Real) and number.name in ("add", "sub") and not _exact(number):
        fraction = _fraction(number.args[0])
        addend = _exact(number.args[1])
        if fraction and addend and addend[1] == 1:  # as in `(n - 400) / 160 + 1`
            top, bottom = fraction
            return top + bottom * (addend[0] if number.name == "add" else -addend[0]), bottom
    return _exact(number)


def _exact(number: Formula) -> tuple[Dim, int] | None:
    """Return the numerator and the denominator of a float that is computed without any rounding error."""
    if isinstance(number, float):
        if not math.isfinite(number):
            return None
        numerator, denominator = number.as_integer_ratio()
        is_short = abs(numerator) <= (_LARGEST_EXACT_NUMERATOR if denominator > 1 else 1 << 24)
        return (numerator, denominator) if is_short and denominator <= 1 << 16 else None
    if not isinstance(number, Real):
        return number, 1
    if number.name in ("floor", "ceil"):
        fraction = _fraction(number.args[0])
        if fraction is None:
            return None
        top, bottom = fraction
        return top // bottom if number.name == "floor" else -(-top // bottom), 1

    parts = list(filter(None, map(_exact, number.args)))
    if len(parts) < len(number.args):
        return None
    if len(parts) == 1:
        return parts[0] if number.name == "float32" else None
    (a, a_unit), (b, b_unit) = parts
    if number.name == "div":
        quotient = exact_quotient(a * b_unit, b)
        if quotient is not None:
            return quotient, a_unit
        is_power_of_two = not is_open(b) and b > 0 and b.bit_count() == 1
        return (a * b_unit, a_unit * b) if is_power_of_two else None
    if number.name == "mul":
        return a * b, a_unit * b_unit
    functions = {"add": operator.add, "sub": operator.sub, "lesser": least, "greater": greatest}
    return functions[number.name](a * b_unit, b * a_unit), a_unit * b_unit
