"""The circular functions and their inverses."""

from math import factorial, pi, sqrt

from strop.codegen.elementary.angles import quarter_turns
from strop.codegen.elementary.floats import choose, magnitude, series, times_sign
from strop.ir.expr import Expr, Value, apply, constant, equal, fma, where

_TAN_EIGHTH = sqrt(2) - 1  # tan(pi / 8)


def _sine_and_cosine(r: Expr) -> tuple[Expr, Expr]:
    square = r * r
    reach = (pi / 4) ** 2
    sine = r * series(square, lambda k: (-1) ** k / factorial(2 * k + 1), reach)
    return sine, series(square, lambda k: (-1) ** k / factorial(2 * k), reach)


def _lacks_bit(n: Expr, bit: int) -> Expr:
    return equal(apply("and", n, bit), 0)


def _sine_after(n: Expr, r: Expr) -> Expr:
    """sin(n * pi / 2 + r)."""
    value = where(_lacks_bit(n, 1), *_sine_and_cosine(r))
    return where(_lacks_bit(n, 2), value, -value)


def sin(x: Expr) -> Expr:
    return _sine_after(*quarter_turns(x))


def cos(x: Expr) -> Expr:
    n, r = quarter_turns(x)
    return _sine_after(n + 1, r)


def tan(x: Expr) -> Expr:
    n, r = quarter_turns(x)
    sine, cosine = _sine_and_cosine(r)
    is_even = _lacks_bit(n, 1)
    return where(is_even, sine, -cosine) / where(is_even, cosine, sine)


def _angle(y: Expr, x: Expr) -> Expr:
    """Return the angle of a point in the first quadrant. The series starts at the nearest axis, or the diagonal."""
    is_flat = y < x * _TAN_EIGHTH
    is_steep = x < y * _TAN_EIGHTH

    def by_sector(flat: Value, diagonal: Value, steep: Value) -> Expr:
        return where(is_flat, flat, choose(is_steep, steep, diagonal, y.dtype))

    t = by_sector(y, y - x, -x) / by_sector(x, y + x, y)
    return fma(t, series(t * t, lambda k: (-1) ** k / (2 * k + 1), _TAN_EIGHTH**2), by_sector(0, pi / 4, pi / 2))


def _other_side(x: Expr) -> Expr:
    return apply("sqrt", (1 - x) * (1 + x))


def asin(x: Expr) -> Expr:
    return times_sign(_angle(magnitude(x), _other_side(x)), x)


def acos(x: Expr) -> Expr:
    angle = _angle(_other_side(x), magnitude(x))
    return where(x < 0, pi - angle, angle)


def atan(x: Expr) -> Expr:
    return times_sign(_angle(magnitude(x), constant(1, x.dtype)), x)
