"""The exact remainder of floats, however large the quotient.

With x = a * 2**(n + gap) and y = b * 2**n for whole a and b, it is (a * 2**gap mod b) * 2**n. The power is
taken by repeated squaring, modulo b.
"""

from math import inf, nan

from strop.codegen.elementary.floats import decompose, magnitude, power_of_two, scaled, times_sign
from strop.ir.dtypes import FLOAT64, INT64
from strop.ir.expr import Expr, apply, cast, equal, fma, where

_FIRST_BITS = 5  # of the gap; a power of two that small needs no squaring


def _product_modulo(a: Expr, b: Expr, modulus: Expr) -> Expr:
    """Return a * b mod `modulus`, for doubles that hold whole numbers. It lies within about half the modulus of 0."""
    whole_modulus = cast(modulus, INT64)
    # The estimated quotient is off by little, so the difference fits although both products wrap.
    rest = cast(a, INT64) * cast(b, INT64) - cast(a * b / modulus, INT64) * whole_modulus
    return cast(rest - cast(apply("round", cast(rest, FLOAT64) / modulus), INT64) * whole_modulus, FLOAT64)


def fmod(x: Expr, y: Expr) -> Expr:
    fraction_bits = x.dtype.fraction_bits
    a, high = decompose(cast(magnitude(x), FLOAT64), 1)
    b, low = decompose(cast(magnitude(y), FLOAT64), 1)
    a *= 2.0**fraction_bits
    b *= 2.0**fraction_bits
    gap = high - low
    steps = (2 * x.dtype.exponent_bias + fraction_bits).bit_length() - _FIRST_BITS
    done = apply("floor", gap * 0.5**steps)
    power = power_of_two(done)
    for step in reversed(range(steps)):
        following = apply("floor", gap * 0.5**step)
        factor = fma(done, -2, following + 1)  # 2 if this bit of the gap is set, else 1
        power = _product_modulo(power, power * factor, b)
        done = following
    rest = _product_modulo(a, power, b)
    result = times_sign(cast(scaled(where(rest < 0, rest + b, rest), low - fraction_bits), x.dtype), x)
    is_defined = (magnitude(x) < inf) & equal(y, y) & ~equal(y, 0)
    return where(is_defined, where(magnitude(x) < magnitude(y), x, result), nan)
