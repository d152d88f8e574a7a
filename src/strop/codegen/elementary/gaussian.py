"""erf, and the activations that weigh x by the normal distribution."""

from math import factorial, pi, sqrt

from strop.codegen.elementary.exponential import exp, sigmoid
from strop.codegen.elementary.floats import magnitude, polynomial, series, times_sign
from strop.ir.dtypes import FLOAT64
from strop.ir.expr import Expr, clamp, fma, maximum, minimum, where

# Least-squares fits at Chebyshev nodes, highest power first.
_ERF_OVER_X = (-0.000562539597, 0.00491602339, -0.0267099495, 0.112801303, -0.376123197, 1.12837912)
_LOG_ERFC = (0.000153278281, -0.0026282423, 0.0205831704, -0.100535049, -0.641047368, -1.12537669, -0.000754628174)
# erfc(x) * exp(x**2) from 1 to 6, in powers of (x - 2.5) / (x + 2.5).
_SCALED_ERFC = (
    *(-5.113045036073851e-05, -0.00013679531690661534, 0.00022651902106243937, 0.0008758147616830418),
    *(-0.0026423126354987066, -0.0039936887526423, 0.039922539829556326, -0.12503305243371665),
    *(0.2517131932095516, -0.37173673394915, 0.21080636406114672),
)
# A minimax fit of (the normal distribution function - 1 / 2) / x, as a ratio of polynomials in x**2.
_CDF_REACH = 5.25
_CDF_ABOVE = (1.5536777e-10, -2.1365633e-08, 1.2063355e-06, -1.6539252e-05, 0.0033246179, 0.017932605, 0.39894295)
_CDF_BELOW = (0.00075281673, 0.018590176, 0.21162628, 1)


def erf(x: Expr) -> Expr:
    """A polynomial below 1, where 1 - erfc would lose relative accuracy."""
    size = magnitude(x)
    if x.dtype == FLOAT64:
        near = series(x * x, lambda k: (-1) ** k * 2 / sqrt(pi) / (factorial(k) * (2 * k + 1)), 1)
        size = minimum(size, 6)
        erfc = exp(-size * size) * polynomial((size - 2.5) / (size + 2.5), _SCALED_ERFC)
    else:
        near = polynomial(x * x, _ERF_OVER_X)
        erfc = exp(polynomial(minimum(size, 4), _LOG_ERFC))
    return where(size < 1, x * near, times_sign(1 - erfc, x))


def gelu(x: Expr) -> Expr:
    """In float32 the weight is off by at most 3e-7, and is exactly 0 or 1 beyond the clamp."""
    if x.dtype == FLOAT64:
        return x * fma(erf(x * sqrt(0.5)), 0.5, 0.5)
    near = clamp(x, -_CDF_REACH, _CDF_REACH)
    ratio = polynomial(near * near, _CDF_ABOVE) / polynomial(near * near, _CDF_BELOW)
    return x * maximum(fma(near, ratio, 0.5), 0)


def gelu_tanh(x: Expr) -> Expr:
    """(1 + tanh(u)) / 2 is sigmoid(2 * u)."""
    slope = 2 * sqrt(2 / pi)
    return x * sigmoid(x * fma(x * x, slope * 0.044715, slope))
