"""Elementary functions for WGSL, which has only some of them, and promises too few digits of most.

Unlike a processor's, these need no float64, and none counts on the order of additions, which shader compilers change.
"""

import math
from collections.abc import Callable
from functools import reduce

from strop.codegen.elementary import EXPANSIONS
from strop.codegen.elementary.floats import magnitude, polynomial, series, times_sign
from strop.ir.dtypes import FLOAT32, INT32, INT64, UINT32, UINT64
from strop.ir.expr import Expr, apply, bitcast, cast, constant, equal, maximum, minimum, where

# 1 / (2 * pi) in words of 32 bits, from the one before the point.
_TURNS_A_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
_WHOLE_POWER_BITS = 6


def _expm1(x: Expr) -> Expr:
    return where(magnitude(x) < 0.5, x * series(x, lambda k: 1 / math.factorial(k + 1), 0.5), apply("exp", x) - 1)


def _log1p(x: Expr) -> Expr:
    ratio = x / (2 + x)
    return where(
        magnitude(x) < 0.5, ratio * series(ratio * ratio, lambda k: 2 / (2 * k + 1), 1 / 9), apply("log", 1 + x)
    )


def _tanh(x: Expr) -> Expr:
    grown = _expm1(2 * minimum(magnitude(x), 10))
    return times_sign(where(magnitude(x) > 9, 1, grown / (grown + 2)), x)


def _half_exp(x: Expr) -> Expr:
    """Return exp(x) / 2, also a little beyond where exp(x) itself overflows."""
    return where(x < 88, apply("exp", x) / 2, apply("exp", x - 1) * (math.e / 2))


def _sinh(x: Expr) -> Expr:
    size = magnitude(x)
    near = x * series(x * x, lambda k: 1 / math.factorial(2 * k + 1), 1)
    return where(size < 1, near, times_sign(_half_exp(size) - _half_exp(-size), x))


def _asinh(x: Expr) -> Expr:
    size = magnitude(x)
    small = _log1p(size + x * x / (1 + apply("sqrt", 1 + x * x)))
    return times_sign(where(size < 1e6, small, apply("log", size) + math.log(2)), x)


def _acosh(x: Expr) -> Expr:
    small = _log1p(x - 1 + apply("sqrt", (x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x < 1e6, small, apply("log", x) + math.log(2)))


def _erf(x: Expr) -> Expr:
    """Near 0 its series; elsewhere formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    near = x * series(x * x, lambda k: 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)), 0.5)
    size = minimum(magnitude(x), 6)
    t = 1 / (1 + 0.3275911 * size)
    tail = t * polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
    return where(size < 0.7, near, times_sign(1 - tail * apply("exp", -size * size), x))


def _power(x: Expr, y: Expr) -> Expr:
    """Small whole powers are products, so that those of whole numbers are exact."""
    size = magnitude(x)
    count = cast(y, INT32)
    is_whole = equal(apply("floor", y), y)
    product = constant(1, FLOAT32)
    square = size
    for bit in range(_WHOLE_POWER_BITS):
        product = where(equal(apply("and", count, 1 << bit), 0), product, product * square)
        square = square * square
    is_small = is_whole & (y >= 0) & (y < 1 << _WHOLE_POWER_BITS)
    result = where(is_small, product, where(equal(size, 1), 1, apply("exp", y * apply("log", size))))
    is_odd = is_whole & ~equal(apply("floor", y * 0.5), y * 0.5)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, where(is_odd, times_sign(result, x), result))


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """Return n and r, with |x| = n * pi / 2 + r give or take whole turns, and |r| <= pi / 4.

    The share of a turn is a 64-bit integer: x's digits times those of 1 / (2 * pi) that its exponent picks.
    """
    size = magnitude(x)
    bits = bitcast(size, UINT32)
    digits = cast(apply("and", bits, (1 << 23) - 1) | constant(1 << 23, UINT32), UINT64)
    place = maximum(apply("shr", bits, 23), 118) - 118  # of the first bit that is worth less than a turn

    def word(after: int) -> Expr:
        words = [constant(value, UINT32) for value in _TURNS_A_RADIAN[after : after + 5]]
        return cast(reduce(lambda chosen, at: where(place < 32 * at, chosen, words[at]), range(1, 5), words[0]), UINT64)

    shift = cast(apply("and", place, 31), UINT64)
    picked = apply("shl", apply("shl", word(0), 32) | word(1), shift) | apply("shr", word(2), 32 - shift)
    share = digits * picked
    n = apply("shr", share + (1 << 61), 62)
    rest = cast(cast(share - apply("shl", n, 62), INT64), FLOAT32) * (2 * math.pi / 2**64)
    is_near = size < 0.75
    is_finite = bits < 0x7F800000
    return where(is_near, 0, cast(n, INT32)), where(is_near, size, where(is_finite, rest, math.nan))


def _sine(x: Expr, quarters: int) -> Expr:
    """Return sin(|x| + quarters * pi / 2)."""
    n, r = _quarter_turns(x)
    sine = r * series(r * r, lambda k: (-1) ** k / math.factorial(2 * k + 1), (math.pi / 4) ** 2)
    cosine = series(r * r, lambda k: (-1) ** k / math.factorial(2 * k), (math.pi / 4) ** 2)
    value = where(equal(apply("and", n + quarters, 1), 0), sine, cosine)
    return where(equal(apply("and", n + quarters, 2), 0), value, -value)


WGSL_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "pow": _power,
    "sin": lambda x: times_sign(_sine(x, 0), x),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    **{name: EXPANSIONS[name] for name in ("log", "asin", "acos", "atan")},
}
