"""Rounding floats to narrow integers."""

from strop.ir.expr import Expr, apply, cast, maximum


def round_to(x: Expr, zero: Expr) -> Expr:
    shifted = apply("round", x) + cast(zero, x.dtype)
    return cast(maximum(zero.dtype.min, shifted), zero.dtype)
