"""Indices have 32 bits on a GPU. Arithmetic whose bounds exceed that is done in int64, until a result fits again."""

from functools import reduce
from operator import add

from strop.codegen.gpu.lowering import LARGEST_INDEX
from strop.ir.dtypes import INDEX, INT32, INT64
from strop.ir.expr import UNBOUNDED, Call, Const, Expr, Linear, apply, bounds, cast, constant, where

TOO_LARGE = "it has an index beyond 2**31, and a GPU's have 32 bits. Use smaller shapes"

_WIDE = INT64


def _size(index: Expr) -> int:
    return max(map(abs, bounds(index)))


def is_large(index: Expr) -> bool:
    """Return whether an index may need more than 32 bits.

    One with no bounds is a register or comes from data, and is held within 32 bits when it is made.
    """
    return index.dtype == INDEX and 1 << 31 <= _size(index) < UNBOUNDED // 4


def on_wide_operands(call: Call) -> Expr:
    """Rewrite a call that has a large operand, so that no large value is ever held in an index."""
    if call.name == "cast":
        return cast(_widened(call.args[0]), call.dtype)
    if call.name in ("min", "max") and _size(call) < LARGEST_INDEX:
        clamped = _saturated(call)
        if clamped is not None:
            return clamped
    value = _in_64_bits(call)
    return Call(INDEX, call.lanes, "bitcast", (cast(value, INT32),)) if call.dtype == INDEX else value


def _saturated(index: Expr) -> Expr | None:
    """Return the index with its constants cut to 32 bits, if it consists only of clamps. Most indices from data do."""
    if isinstance(index, Const):
        return constant(max(min(index.value, LARGEST_INDEX), -LARGEST_INDEX))
    if isinstance(index, Call) and index.name in ("min", "max"):
        first, second = map(_saturated, index.args)
        return None if first is None or second is None else apply(index.name, first, second)
    return None if is_large(index) or isinstance(index, Linear) else index


def _widened(index: Expr) -> Expr:
    if isinstance(index, Const):
        return constant(index.value, _WIDE)
    if _size(index) < 1 << 31 or not isinstance(index, Linear | Call):
        return cast(index, _WIDE)
    if isinstance(index, Linear):
        return reduce(add, (_widened(atom) * factor for atom, factor in index.terms)) + index.offset
    return cast(index.args[0], _WIDE) if index.name == "cast" else _in_64_bits(index)


def _in_64_bits(call: Call) -> Expr:
    args = tuple(_widened(arg) if arg.dtype == INDEX else arg for arg in call.args)
    match call.name, args:
        case "floordiv" | "mod", [a, b]:
            quotient = where(a < 0, a - b + 1, a) / b
            return quotient if call.name == "floordiv" else a - quotient * b
        case "select", [condition, yes, no]:
            return where(condition, yes, no)
        case "within", [a, b]:
            return apply("le", 0, a) & (a < b)
    return Call(_WIDE if call.dtype == INDEX else call.dtype, call.lanes, call.name, args)
