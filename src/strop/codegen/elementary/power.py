"""pow(x, y) = exp(y * log|x|), with the signs and special cases of IEEE 754.

exp turns the product's absolute error into a relative one, so the product is taken in more precision than the result.
"""

from math import inf, nan

from strop.codegen.elementary.exponential import exp, exp_of_sum
from strop.codegen.elementary.floats import exact_product, magnitude, times_sign
from strop.codegen.elementary.logarithm import log, log_with_tail
from strop.ir.dtypes import FLOAT32, FLOAT64
from strop.ir.expr import Expr, apply, cast, equal, fma, where


def _of_positive(x: Expr, y: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return cast(exp(cast(y, FLOAT64) * log(cast(x, FLOAT64))), FLOAT32)
    head, tail = log_with_tail(x)
    product, lost = exact_product(y, head)
    return exp_of_sum(product, where(magnitude(product) < 750, fma(y, tail, lost), 0))


def power(x: Expr, y: Expr) -> Expr:
    size = magnitude(x)
    result = where(equal(size, 1), 1, _of_positive(size, y))
    is_whole = equal(apply("floor", y), y)
    is_odd = is_whole & ~equal(apply("floor", y * 0.5), y * 0.5)
    result = where((x < 0) & (x > -inf) & ~is_whole, nan, where(is_odd, times_sign(result, x), result))
    return where(equal(y, 0), 1, result)
