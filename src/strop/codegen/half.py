"""Casts to and from float16 and bfloat16, which are only ever stored, as 16 bits.

They work on the bits, because LLVM calls a library for its own conversions on some targets.
"""

from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, UINT16, UINT32, DType
from strop.ir.expr import Expr, apply, bitcast, cast, equal, where

_DROPPED = 13  # bits of float32's fraction that float16 lacks
_REBIAS = 127 - 15 << 23  # the difference between their exponent fields
_SIGN = 0x8000
_INFINITY = 0x7C00
_QUIET = 0x0040  # the first bit of bfloat16's fraction
_LEAST_NORMAL = 0x0400
_ONE_HALF = 0x3F000000  # as float32, whose last place is then worth that of a subnormal float16


def cast_half(x: Expr, dtype: DType) -> Expr:
    if x.dtype == FLOAT16:
        return cast(_widen(x), dtype)
    if x.dtype == BFLOAT16:  # the upper half of a float32
        return cast(bitcast(apply("shl", cast(bitcast(x, UINT16), INT32), BFLOAT16.bits), FLOAT32), dtype)
    if dtype == BFLOAT16:
        return _upper_half(cast(x, FLOAT32))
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


def _upper_half(x: Expr) -> Expr:
    """Round a float32 to bfloat16, as `_narrow` does. A NaN must not be carried over into another number."""
    bits = bitcast(x, UINT32)
    upper = apply("shr", bits, BFLOAT16.bits)
    rounded = apply("shr", bits + (apply("and", upper, 1) + (_SIGN - 1)), BFLOAT16.bits)
    return bitcast(cast(where(equal(x, x), rounded, apply("or", upper, _QUIET)), UINT16), BFLOAT16)


def _round_to_odd(x: Expr) -> Expr:
    """A float32 whose last bit records that it is inexact, so that rounding it again is like rounding once."""
    near = cast(x, FLOAT32)
    back = cast(near, x.dtype)
    toward_zero = bitcast(near, INT32) - cast(apply("abs", back) > apply("abs", x), INT32)
    return bitcast(toward_zero | cast(~equal(back, x), INT32), FLOAT32)
