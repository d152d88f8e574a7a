"""What the elementary functions are built from: a float's bits, polynomials, and arithmetic that loses nothing."""

from collections.abc import Callable, Sequence

import numpy as np

from strop.ir.dtypes import FLOAT64, DType
from strop.ir.expr import Expr, Value, apply, bitcast, constant, fma, where


def bits(x: Expr) -> Expr:
    return bitcast(x, DType.integer(x.dtype.bits))


def magnitude(x: Expr) -> Expr:
    return apply("abs", x)


def times_sign(value: Expr, x: Expr) -> Expr:
    """`value`, negated where the sign bit of `x` is set."""
    sign = apply("and", bits(x), bits(x).dtype.min)
    return bitcast(apply("xor", bits(value), sign), x.dtype)


def choose(condition: Expr, yes: Value, no: Value, dtype: DType) -> Expr:
    """`where` for two numbers."""
    return where(condition, constant(yes, dtype), no)


def power_of_two(n: Expr) -> Expr:
    """Return 2**n. `n` is a float that holds a whole number, within the exponents of normal numbers."""
    fraction_bits = n.dtype.fraction_bits
    # The sum's last place is worth 1, so its low bits hold the biased exponent.
    return bitcast(apply("shl", bits(n + (2.0**fraction_bits + n.dtype.exponent_bias)), fraction_bits), n.dtype)


def scaled(x: Expr, n: Expr) -> Expr:
    """x * 2**n in two steps, which reach both infinity and the subnormal numbers."""
    half = apply("floor", n * 0.5)
    return x * power_of_two(half) * power_of_two(n - half)


def decompose(x: Expr, least: float) -> tuple[Expr, Expr]:
    """Write a positive finite x as m * 2**n, with least <= m < 2 * least. `least` is from 0.5 to 1."""
    fraction_bits = x.dtype.fraction_bits
    is_subnormal = x < x.dtype.smallest_normal
    raw = bits(where(is_subnormal, x * 2.0**fraction_bits, x))
    start, one, whole = (int(np.array(value, x.dtype).view(raw.dtype)) for value in (least, 1, 2.0**fraction_bits))
    moved = raw + (one - start)
    m = bitcast(apply("and", moved, (1 << fraction_bits) - 1) + start, x.dtype)
    biased = bitcast(apply("shr", moved, fraction_bits) + whole, x.dtype)
    offset = 2.0**fraction_bits + x.dtype.exponent_bias
    return m, biased - choose(is_subnormal, offset + fraction_bits, offset, x.dtype)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule, from the highest power down."""
    total = constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def series(x: Expr, coefficient: Callable[[int], float], reach: float) -> Expr:
    """The sum of coefficient(k) * x**k, with as many terms as the type can tell for |x| <= reach."""
    negligible = abs(coefficient(0)) * x.dtype.epsilon / 2
    count = 1
    while abs(coefficient(count)) * reach**count > negligible:
        count += 1
    return polynomial(x, [coefficient(k) for k in reversed(range(count))])


def halves(x: Expr) -> tuple[Expr, Expr]:
    """Split a double into its first 26 bits and the other 27, whose sum it is."""
    high = bitcast(apply("and", bits(x), -(1 << 27)), FLOAT64)
    return high, x - high


def exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded product of doubles, and what rounding lost."""
    a_high, a_low = halves(a)
    b_high, b_low = halves(b)
    product = a * b
    return product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, fma(a_high, b_high, -product))))
