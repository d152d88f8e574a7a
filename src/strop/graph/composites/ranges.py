"""Evenly spaced numbers, as `numpy.arange` gives them."""

import math

from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.graph.size_arithmetic import truncated
from strop.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from strop.ir.loops import ceil_div
from strop.ir.sizes import Dim, Real, Size, greatest
from strop.ops.base import require
from strop.ops.sizes import Formula

_USUAL_COUNT = 128


def arithmetic_range(g: GraphBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """Return the numbers from `start` up or down to `limit`, without it. The three are scalars of one dtype."""
    dtype = start.dtype
    known = [g.known_elements(x)[0] for x in (start, limit, delta)]
    first, end, step = known
    problem = "there is no range from {} to {} by {}".format(*("a run-time value" if x is None else x for x in known))
    require(step != 0 and all(math.isfinite(x) for x in known if isinstance(x, float)), problem)

    if not dtype.is_float:
        count = _integer_count(g, g.cast(start, INT64), g.cast(limit, INT64), g.cast(delta, INT64), problem)
    elif first is None or end is None or step is None:
        count = _count_from_data(g, g.apply("sub", limit, start), delta)
    else:
        count = _float_count(g, first, end, step, dtype)

    if not dtype.is_float and isinstance(first, int | Size) and isinstance(step, int | Size):
        return g.cast(g.positions(count, first, step), dtype)
    if first == 0 and step == 1:
        return g.cast(g.positions(count), dtype)
    wide = FLOAT64 if dtype.is_float else INT64
    offsets = g.apply("mul", g.cast(g.positions(count), wide), g.cast(delta, wide))
    return g.cast(g.apply("add", offsets, g.cast(start, wide)), dtype)


def _integer_count(g: GraphBuilder, start: Value, limit: Value, delta: Value, problem: str) -> Dim:
    first, end, step = (g.known_elements(x)[0] for x in (start, limit, delta))
    if isinstance(first, int | Size) and isinstance(end, int | Size):
        span: Dim | None = end - first
    else:
        span = None
    distance = limit if first == 0 else g.apply("sub", limit, start)
    if not isinstance(step, int | Size) or not (g.facts.surely(step >= 0) or g.facts.surely(step <= 0)):
        return _count_from_data(g, distance, delta)
    sign = 1 if g.facts.surely(step >= 0) else -1
    if span is None:
        if step != sign and g.known_elements(distance)[0] is None:  # a huge span may then have few steps
            return _count_from_data(g, distance, delta)
        (span,) = g.read_integers(distance, "length", sign * _USUAL_COUNT, clamps=True)
    g.require(sign * step > 0, problem)
    (count,) = g.shortened([greatest(ceil_div(sign * span, sign * step), 0)], "length")
    return count


def _float_count(g: GraphBuilder, start: Formula, limit: Formula, delta: Formula, dtype: DType) -> Dim:
    # The span is rounded to the type, and the quotient is not, as in ONNX's shape inference.
    span = Real.of("sub", limit, start)
    if dtype == FLOAT32:
        span = Real.of("float32", span)
    return greatest(truncated(Real.of("ceil", Real.of("div", span, delta)), g.facts), 0)


def _count_from_data(g: GraphBuilder, span: Value, delta: Value) -> Dim:
    steps = g.apply("ceil", g.apply("div", g.cast(span, FLOAT64), g.cast(delta, FLOAT64)))
    has_no_end = g.apply("or", g.apply("equal", delta, 0), g.apply("is_nan", steps))
    g.check(has_no_end, "there is no range by a step of 0, or with NaN. Check the inputs that decide it")
    steps = g.apply("where", has_no_end, g.scalar(0, FLOAT64), steps)
    (count,) = g.read_sizes(g.apply("max", g.cast(steps, INT64), 0), "length", _USUAL_COUNT)
    return count
