"""Rounding to whole numbers on processors with no instruction for it, where LLVM would call a library."""

from collections.abc import Callable

from strop.ir.dtypes import DType
from strop.ir.expr import Expr, apply, bitcast, where


def _with_sign_of(x: Expr, whole: Expr) -> Expr:
    """Rounding never changes the sign, not even on the way to zero."""
    bits = DType.integer(x.dtype.bits)
    sign = apply("and", bitcast(x, bits), bits.min)
    return bitcast(bitcast(apply("abs", whole), bits) | sign, x.dtype)


def _round(x: Expr) -> Expr:
    """Floats from `large` up have no fraction, so adding it rounds one away, ties to even."""
    size = apply("abs", x)
    large = 2.0**x.dtype.fraction_bits
    return _with_sign_of(x, where(size < large, size + large - large, size))


def _floor(x: Expr) -> Expr:
    near = _round(x)
    return where(x < near, near - 1, near)


def _ceil(x: Expr) -> Expr:
    near = _round(x)
    return _with_sign_of(x, where(near < x, near + 1, near))


ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {"round": _round, "floor": _floor, "ceil": _ceil}
