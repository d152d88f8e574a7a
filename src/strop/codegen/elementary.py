"""exp, tanh and erf for float32, in primitives that every vector unit has. Kernels call no library."""

from collections.abc import Callable, Sequence

from strop.ir.expr import FLOAT, Expr, apply, bitcast, clamp, constant, fma, minimum, where

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005471377e-4  # n * _LN2_HIGH is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

# Least-squares fits at Chebyshev nodes, highest power first.
_TWICE_EXP = (0.016523062, 0.0837974641, 0.333362285, 0.999982821, 1.99999906, 2)
_TANH_OVER_X = (0.00103352681, -0.00618063721, 0.0202640385, -0.0534433402, 0.133248758, -0.333328101, 0.999999946)
_ERF_OVER_X = (-0.000562539597, 0.00491602339, -0.0267099495, 0.112801303, -0.376123197, 1.12837912)
_LOG_ERFC = (0.000153278281, -0.0026282423, 0.0205831704, -0.100535049, -0.641047368, -1.12537669, -0.000754628174)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule, from the highest power down."""
    total = constant(coefficients[0], FLOAT)
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exp(x: Expr) -> Expr:
    """2**n * exp(r), with |r| <= ln(2) / 2. Results under 2e-38 become 0."""
    x = clamp(x, -87.6, 89.0)
    # The exponent field holds n - 1 and the polynomial is doubled, so that n = 128 fits.
    shifted = fma(x, _LOG2_E, _ROUNDER + 126)
    n = shifted - (_ROUNDER + 126)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    half_scale = bitcast(apply("shl", bitcast(shifted, "int32"), 23), FLOAT)
    return _polynomial(r, _TWICE_EXP) * half_scale


def _odd(x: Expr, small: Sequence[float], large: Callable[[Expr], Expr]) -> Expr:
    """An odd function: a polynomial below 1, where `large(|x|)` would lose relative accuracy."""
    size = apply("abs", x)
    far = large(size)
    return where(size < 1, x * _polynomial(x * x, small), where(x < 0, -far, far))


def tanh(x: Expr) -> Expr:
    return _odd(x, _TANH_OVER_X, lambda size: 1 - 2 / (exp(size + size) + 1))


def erf(x: Expr) -> Expr:
    return _odd(x, _ERF_OVER_X, lambda size: 1 - exp(_polynomial(minimum(size, 4), _LOG_ERFC)))


EXPANSIONS: dict[str, Callable[[Expr], Expr]] = {"exp": exp, "tanh": tanh, "erf": erf}
