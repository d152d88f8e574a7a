"""Primitives that a GPU language lacks, or defines otherwise, in terms of those that it has.

Two are new here: `quotient`, of integers whose divisor is neither 0 nor -1, and `truncate`, of a float that fits its
integer type.
"""

import math
from collections.abc import Sequence

from strop.codegen.elementary import quantizing
from strop.codegen.half import cast_half
from strop.ir.dtypes import BOOL, HALF_DTYPES, INDEX, INT32, INT64, UINT32, UINT64, DType
from strop.ir.expr import Call, Expr, apply, cast, clamp, constant, equal, maximum, where

LARGEST_INDEX = 1 << 30  # indices have 32 bits; data that is cast to one stops here, which is outside any tensor

_ON_BOOLS = frozenset({"and", "or", "xor", "not", "select", "eq", "ne", "cast"})


def lowered(name: str, dtype: DType, args: Sequence[Expr]) -> Expr | None:
    """Return a primitive in terms of simpler ones, or None if every language has it. `dtype` is the result's."""
    x = args[-1]
    is_float = x.dtype.is_float
    if x.dtype == BOOL and name not in _ON_BOOLS:
        return cast(apply(name, *(cast(arg, INT32) for arg in args)), dtype)
    match name, args:
        case "cast", _:
            return _cast(x, dtype)
        case "round_to", [value, zero]:
            return quantizing.round_to(value, zero)
        case "min", [a, b]:
            return where(apply("lt", b, a), b, a)
        case "max", [a, b]:
            return where(apply("lt", a, b), b, a)
        case "within", [a, b]:
            return apply("le", 0, a) & apply("lt", a, b)
        case "dot", [a, b, c]:  # the table of dot instructions has only float32 for GPUs
            return apply("fma", a, b, c)
        case "fma", [a, b, c] if not is_float:
            return a * b + c
        case "neg", _ if not is_float:
            return apply("sub", 0, x)
        case "abs", _ if not is_float:
            return where(apply("lt", x, 0), apply("neg", x), x)
        case "floor" | "ceil" | "round", _ if not is_float:
            return x
        case "div", [a, b] if not is_float:
            negates = equal(b, -1) if dtype.kind != "unsigned" else constant(0, BOOL)
            quotient = apply("quotient", a, where(equal(b, 0) | negates, 1, b))
            return where(equal(b, 0), 0, where(negates, apply("neg", a), quotient))
        case "sigmoid", _:
            return where(x < math.log(dtype.smallest_normal), 0, 1 / (1 + apply("exp", -x)))  # exp may not overflow
        case "gelu", _:
            return x * (0.5 + 0.5 * apply("erf", x * math.sqrt(0.5)))
        case "gelu_tanh", _:
            return x * apply("sigmoid", x * (1 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)))
    return None


def _cast(x: Expr, dtype: DType) -> Expr | None:
    if x.dtype in HALF_DTYPES or dtype in HALF_DTYPES:
        return cast_half(x, dtype)
    if dtype == BOOL:
        return apply("ne", x, 0)
    if dtype == INDEX and x.dtype != INT32:
        if x.dtype.is_float:
            return cast(cast(x, INT32), INDEX)
        if x.dtype in (INT64, UINT64, UINT32):
            x = clamp(x, -LARGEST_INDEX if x.dtype.is_signed else 0, LARGEST_INDEX)
        return cast(cast(x, INT32), INDEX)
    if dtype == INDEX:
        return Call(INDEX, 1, "bitcast", (clamp(x, -LARGEST_INDEX, LARGEST_INDEX),))
    if x.dtype.is_float and dtype.is_integer:
        fits = equal(x, x) & (x < float(dtype.max + 1))
        whole = Call(dtype, 1, "truncate", (where(fits, maximum(x, float(dtype.min)), 0),))
        return where(x >= float(dtype.max + 1), dtype.max, whole)
    return None
