"""The hyperbolic functions and their inverses."""

import math

from strop.codegen.elementary.exponential import exp, expm1
from strop.codegen.elementary.floats import choose, magnitude, polynomial, series, times_sign
from strop.codegen.elementary.logarithm import log1p
from strop.ir.dtypes import FLOAT64
from strop.ir.expr import Expr, apply, fma, minimum, where

# A least-squares fit at Chebyshev nodes, highest power first.
_TANH_OVER_X = (0.00103352681, -0.00618063721, 0.0202640385, -0.0534433402, 0.133248758, -0.333328101, 0.999999946)


def _half_exp(size: Expr) -> Expr:
    """exp(size) / 2, also where exp(size) itself overflows."""
    is_large = size > 64
    return exp(where(is_large, size - 32, size)) * choose(is_large, math.exp(32) / 2, 0.5, size.dtype)


def sinh(x: Expr) -> Expr:
    half = _half_exp(magnitude(x))
    near = x * series(x * x, lambda k: 1 / math.factorial(2 * k + 1), 1)
    return where(magnitude(x) < 1, near, times_sign(half - 0.25 / half, x))


def cosh(x: Expr) -> Expr:
    half = _half_exp(magnitude(x))
    return half + 0.25 / half


def tanh(x: Expr) -> Expr:
    size = magnitude(x)
    if x.dtype == FLOAT64:
        grown = expm1(minimum(size, 20) * 2)
        return times_sign(grown / (grown + 2), x)
    return where(size < 1, x * polynomial(x * x, _TANH_OVER_X), times_sign(1 - 2 / (exp(size + size) + 1), x))


def _log_of_sum(size: Expr, sum_less_one: Expr) -> Expr:
    """log(size + sqrt(size**2 +- 1)). Long before the square overflows, that is log(2 * size)."""
    is_large = size > 2.0**60
    return log1p(where(is_large, size, sum_less_one)) + choose(is_large, math.log(2), 0, size.dtype)


def asinh(x: Expr) -> Expr:
    size = magnitude(x)
    return times_sign(_log_of_sum(size, size + x * x / (1 + apply("sqrt", fma(x, x, 1)))), x)


def acosh(x: Expr) -> Expr:
    return where(x < 1, math.nan, _log_of_sum(x, x - 1 + apply("sqrt", (x - 1) * (x + 1))))


def atanh(x: Expr) -> Expr:
    size = magnitude(x)
    return times_sign(log1p(2 * size / (1 - size)) * 0.5, x)
