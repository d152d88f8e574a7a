"""Casts to and from float16, which is only ever stored, as 16 bits.

They work on the bits, because LLVM calls a library for its own conversions on some targets.
"""

from strop.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, UINT16, DType
from strop.ir.expr import Expr, apply, bitcast, cast, equal, where

_DROPPED = 13  # bits of float32's fraction that float16 lacks
_REBIAS = 127 - 15 << 23  # the difference between their exponent fields
_SIGN = 0x8000
_INFINITY = 0x7C00
_LEAST_NORMAL = 0x0400
_ONE_HALF = 0x3F000000  # as float32, whose last place is then worth that of a subnormal float16


def cast_half(x: Expr, dtype: DType) -> Expr:
    if x.dtype == FLOAT16:
        return cast(_widen(x), dtype)
    return _narrow(_round_to_odd(x) if x.dtype == FLOAT64 else cast(x, FLOAT32))


def _widen(x: Expr) -> Expr:
    bits = cast(bitcast(x, UINT16), INT32)
    size = apply("and", bits, _SIGN - 1)
    normal = apply("shl", size, _DROPPED) + _REBIAS
    subnormal = bitcast(cast(size, FLOAT32) * 2.0**-24, INT32)
    wide = where(size < _LEAST_NORMAL, subnormal, where(size < _INFINITY, normal, normal + _REBIAS))
    return bitcast(wide | apply("shl", bits - size, 16), FLOAT32)


def _narrow(x: Expr) -> Expr:
    size = apply("abs", x)
    bits = bitcast(size, INT32)
    # Adding just under half a place, and one more to an odd number, rounds ties to even.
    nudge = apply("and", apply("shr", bits, _DROPPED), 1) + ((1 << _DROPPED - 1) - 1 - _REBIAS)
    normal = apply("min", apply("shr", bits + nudge, _DROPPED), _INFINITY)
    subnormal = bitcast(size + 0.5, INT32) - _ONE_HALF
    nan = apply("max", apply("and", apply("shr", bits, _DROPPED), _SIGN - 1), _INFINITY + 1)  # keeps its payload
    narrow = where(size < 2.0**-14, subnormal, where(equal(x, x), normal, nan))
    sign = apply("and", apply("shr", bitcast(x, INT32), 16), _SIGN)
    return bitcast(cast(narrow | sign, UINT16), FLOAT16)


def _round_to_odd(x: Expr) -> Expr:
    """A float32 whose last bit records that it is inexact, so that rounding it again is like rounding once."""
    near = cast(x, FLOAT32)
    back = cast(near, x.dtype)
    toward_zero = bitcast(near, INT32) - cast(apply("abs", back) > apply("abs", x), INT32)
    return bitcast(toward_zero | cast(~equal(back, x), INT32), FLOAT32)
