"""log(m * 2**n) = n * ln(2) + 2 * atanh(s), with s = (m - 1) / (m + 1) and m within a factor of sqrt(2) of 1."""

from math import inf, nan, sqrt

from strop.codegen.elementary.exponential import LN2
from strop.codegen.elementary.floats import choose, decompose, exact_product, exact_sum, series
from strop.ir.expr import Expr, equal, fma, where


def _beyond_first_term(s: Expr) -> Expr:
    """2 * atanh(s) / s - 2."""
    return s * s * series(s * s, lambda k: 2 / (2 * k + 3), 0.03)


def _is_ordinary(x: Expr) -> Expr:
    return (x > 0) & (x < inf)


def _at_the_edges(x: Expr) -> Expr:
    """Return the logarithm of infinity, of 0, of a negative number or of NaN."""
    return where(x > 0, x, choose(equal(x, 0), -inf, nan, x.dtype))


def log(x: Expr) -> Expr:
    ln2_high, ln2_low = LN2[x.dtype]
    m, n = decompose(x, sqrt(0.5))
    f = m - 1
    s = f / (m + 1)
    # 2 * s is f - s * f, and f is exact, so the division's error touches only the smaller term.
    result = fma(n, ln2_high, f + fma(s, _beyond_first_term(s) - f, n * ln2_low))
    return where(_is_ordinary(x), result, _at_the_edges(x))


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    return log(rounded) - where(_is_ordinary(rounded), (rounded - 1 - x) / rounded, 0)


def log_with_tail(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a double, and a few more of its bits."""
    ln2_high, ln2_low = LN2[x.dtype]
    m, n = decompose(x, sqrt(0.5))
    f = m - 1
    s = f / (m + 1)
    product, lost = exact_product(s, f)
    s_tail = (f - 2 * s - product - lost) / (m + 1)
    head, tail = exact_sum(n * ln2_high, 2 * s)
    tail += fma(s_tail, fma(s * s, 2, 2), n * ln2_low)
    head, lost = exact_sum(head, s * _beyond_first_term(s))
    head, tail = exact_sum(head, tail + lost)
    return where(_is_ordinary(x), head, _at_the_edges(x)), tail
