"""Slices whose ends may lie anywhere, or count from the back, as in Python."""

from collections.abc import Sequence

from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import INT32
from strop.ir.loops import ceil_div
from strop.ir.sizes import LARGEST_SYMBOL, Dim, greatest, indicator, is_open, least
from strop.ops import Gather
from strop.ops.base import require

_NO_LIMITS = (INT32.max, -INT32.min)  # beside larger numbers, these are how models write a slice without an end


def slice_between(g: GraphBuilder, x: Value, axes: Sequence[int], starts: Value, ends: Value, steps: Value) -> Value:
    """Return `x[start:end:step]` along some axes. The three vectors have one integer for each of them."""
    sizes = [x.shape[axis] for axis in axes]
    cuts = zip(
        g.read_integers(starts, "start", usual=0, clamps=True),
        g.read_integers(ends, "end", usual=sizes, clamps=True),
        g.read_integers(steps, "step", usual=1, clamps=True),
    )
    spans = [_span(g, axis, size, *cut) for axis, size, cut in zip(axes, sizes, cuts)]
    counts = g.shortened([span.count for span in spans], "length")
    kept = {axis: span._replace(count=count) for axis, span, count in zip(axes, spans, counts)}
    x = g.slice(x, {axis: span for axis, span in kept.items() if not is_open(span.step)})
    for axis, span in kept.items():
        if is_open(span.step):
            x = g.emit(Gather(axis), x, g.positions(span.count, span.start, span.step))
    return x


def _span(g: GraphBuilder, axis: int, size: Dim, start: Dim, end: Dim, step: Dim) -> AxisRange:
    if not is_open(step):
        return clamped_span(g, size, start, end, max(-LARGEST_SYMBOL, min(step, LARGEST_SYMBOL)))
    g.check(g.apply("equal", g.sizes(step), 0), "a step cannot be 0. Check the inputs that decide it")
    forward = clamped_span(g, size, start, end, 1)
    backward = clamped_span(g, size, start, end, -1)
    is_forward = indicator(g.facts.decided(step >= 0))
    first = is_forward * forward.start + (1 - is_forward) * backward.start
    length = is_forward * forward.count + (1 - is_forward) * backward.count
    first, length = g.shortened([greatest(first, 0), length], f"extent along axis {axis}")
    return AxisRange(first, ceil_div(length, greatest(abs(step), 1)), step)


def clamped_span(g: GraphBuilder, size: Dim, start: Dim, end: Dim, step: int) -> AxisRange:
    """Return the positions `start:end:step` of an axis, as Python slices it.

    Unlike in Python, a backward slice that starts before the first element includes it.
    """
    require(step != 0, "a step cannot be 0")

    def from_front(index: Dim) -> Dim:
        if is_open(size) and not is_open(index) and (abs(index) in _NO_LIMITS or abs(index) > LARGEST_SYMBOL):
            return size if index > 0 else -1
        return index + size * indicator(g.facts.decided(index < 0))

    start = from_front(start)
    end = from_front(end)
    if step > 0:
        end = least(end, size)
        first = greatest(start, 0)
        length = least(end - start, end)  # this is `end - first`, in a form that stays short for `x[-1:]`
    else:
        first = least(greatest(start, 0), size - 1)
        length = first - greatest(end, -1)
    if g.depends_on_data(first):  # an empty slice may start far outside, where its address would overflow
        first = least(first, size)
    return AxisRange(first, greatest(ceil_div(length, abs(step)), 0), step)
