"""exp(x) = 2**n * exp(r), with |r| <= ln(2) / 2."""

from collections.abc import Sequence
from math import factorial, log

from strop.codegen.elementary.floats import magnitude, polynomial, scaled, series
from strop.ir.dtypes import FLOAT32, FLOAT64, INT32
from strop.ir.expr import Expr, apply, bitcast, clamp, fma, maximum, where

# ln(2) in two parts. The first is so short that its product with any exponent is exact.
LN2 = {FLOAT32: (0.693359375, -2.1219444005471377e-4), FLOAT64: (0.6931471805592082, 7.371002565167799e-13)}
_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
# A least-squares fit at Chebyshev nodes, highest power first.
_TWICE_EXP = (0.016523062, 0.0837974641, 0.333362285, 0.999982821, 1.99999906, 2)
_TWICE_POWER_OF_2 = tuple(factor * log(2) ** power for factor, power in zip(_TWICE_EXP, range(5, -1, -1)))
_ROUGH_TWICE_POWER_OF_2 = (0.11034334, 0.48522228, 1.38652197, 1.99985615)  # a minimax fit, off by 7.5e-5 at most
_RATIO_EVEN, _RATIO_ODD = 25.039108, 8.677839  # a minimax fit of 2**r, off by 4.4e-7 at most


def _as_exponent(shifted: Expr) -> Expr:
    """Return the power of two whose exponent field is the integer that `_ROUNDER` has left in the low bits."""
    return bitcast(apply("shl", bitcast(shifted, INT32), FLOAT32.fraction_bits), FLOAT32)


def exp(x: Expr) -> Expr:
    """In float32, results under 2e-38 become 0."""
    if x.dtype == FLOAT64:
        return exp_of_sum(x)
    ln2_high, ln2_low = LN2[FLOAT32]
    x = clamp(x, -87.6, 89.0)
    # The exponent field holds n - 1 and the polynomial is doubled, so that n = 128 fits.
    shifted = fma(x, _LOG2_E, _ROUNDER + 126)
    n = shifted - (_ROUNDER + 126)
    r = fma(n, -ln2_low, fma(n, -ln2_high, x))
    return polynomial(r, _TWICE_EXP) * _as_exponent(shifted)


def exp_of_negative(x: Expr) -> Expr:
    """exp(x) for x <= 0, in fewer steps. It suits a softmax, whose x is a difference and so has been rounded.

    In float32 it adds an error like that of one more rounding of x.
    """
    if x.dtype == FLOAT64:
        return exp_of_sum(x)
    return _exp_by_polynomial(x, _TWICE_POWER_OF_2)


def rough_exp_of_negative(x: Expr) -> Expr:
    """The same with a relative error of 7.5e-5, for a float32 that is about to be rounded to 16 bits."""
    return _exp_by_polynomial(x, _ROUGH_TWICE_POWER_OF_2)


def _exp_by_polynomial(x: Expr, twice_power_of_2: Sequence[float]) -> Expr:
    x = maximum(x, -87.6)
    shifted = fma(x, _LOG2_E, _ROUNDER + 126)
    fraction = fma(x, _LOG2_E, (_ROUNDER + 126) - shifted)
    return polynomial(fraction, twice_power_of_2) * _as_exponent(shifted)


def sigmoid(x: Expr) -> Expr:
    """In float32, 2**r is a ratio of quadratics, so that the one division serves twice."""
    if x.dtype == FLOAT64:
        return 1 / (1 + exp(-x))
    x = clamp(x, -88, 88)
    shifted = fma(x, -_LOG2_E, _ROUNDER + 127)
    r = fma(x, -_LOG2_E, (_ROUNDER + 127) - shifted)
    even = fma(r, r, _RATIO_EVEN)
    scale = _as_exponent(shifted)
    above = fma(r, _RATIO_ODD, even)
    below = fma(r, -_RATIO_ODD, even)
    return below / fma(above, scale, below)


def exp_of_sum(x: Expr, tail: Expr | None = None) -> Expr:
    """exp(x + tail) in doubles, where `tail` is too small to be added to `x`."""
    ln2_high, ln2_low = LN2[FLOAT64]
    x = clamp(x, -750, 710)
    n = apply("round", x * _LOG2_E)
    head = fma(n, -ln2_high, x)
    rest = n * -ln2_low
    if tail is not None:
        rest += tail
    r = head + rest
    rest = fma(r * r, series(r, lambda k: 1 / factorial(k + 2), 0.35), rest)
    leading = 1 + head
    return scaled(leading + ((head - (leading - 1)) + rest), n)


def expm1(x: Expr) -> Expr:
    return where(magnitude(x) < 1, x * series(x, lambda k: 1 / factorial(k + 1), 1), exp(x) - 1)
