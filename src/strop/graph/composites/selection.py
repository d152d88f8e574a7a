"""Selections whose size data decides. Each counts first, reads the count as a size, and then fills its result."""

from math import prod
from typing import NamedTuple

from strop.graph.builder import AxisRange, GraphBuilder, require_dtype
from strop.graph.graph import Node, Value
from strop.ir.dtypes import BOOL, INT64
from strop.ir.loops import ceil_div
from strop.ir.sizes import LARGEST_SYMBOL, Dim, least
from strop.ops import Expand, Gather, Reduce
from strop.ops.base import require
from strop.ops.cumulative import Cumulative
from strop.ops.indexing import GatherPoints
from strop.ops.non_zero import CountTrue, TrueIndices
from strop.ops.scatter import Scatter
from strop.ops.sorting import NewRows, SortRows
from strop.ops.suppression import KeptBoxes

_USUAL_BOXES = 100  # that suppression keeps of one image
_LITTLE_ROOM = 512  # boxes a class; to fill more takes longer than to count the candidates first


class UniqueSlices(NamedTuple):
    values: Value
    firsts: Value  # where each first occurs in the input
    inverse: Value  # for each slice of the input, its position among the values
    counts: Value


def non_zero(g: GraphBuilder, x: Value, usual: Dim | None = None) -> Value:
    """Return `numpy.argwhere(x).T`. `usual` is a guess at how many elements are not 0; by default, half of them."""
    if isinstance(x, Node) and isinstance(x.op, Expand) and len(x.shape) == 1 and g.is_all_true(x.inputs[0]):
        return g.reshape(g.positions(x.shape[0]), (1, *x.shape))  # how older exporters write `arange(n)`
    size = x.type.size
    mask = g.reshape(g.cast(x, BOOL), (size,))
    count: Dim = 0
    if size != 0:
        guess = ceil_div(size, 2) if usual is None else least(usual, size)
        (count,) = g.read_sizes(g.emit(CountTrue(), mask), "count", guess)
        g.require(count <= size, f"{x.type} does not have {count} elements")
    return g.emit(TrueIndices(x.shape, g.facts.simplified(count)), mask)


def _true_positions(g: GraphBuilder, vector: Value) -> Value:
    return g.pick(non_zero(g, vector), 0, 0)


def compress(g: GraphBuilder, x: Value, condition: Value, axis: int) -> Value:
    """Keep the slices along `axis` for which a vector is true. The longer of it and the axis is cut short."""
    condition = g.reshape(condition, (condition.type.size,))
    condition = g.slice(condition, {0: AxisRange(0, least(condition.shape[0], x.shape[axis]))})
    return g.emit(Gather(axis), x, _true_positions(g, condition))


def unique(g: GraphBuilder, x: Value, axis: int, is_sorted: bool) -> UniqueSlices:
    """Find the distinct slices along `axis`: in ascending order, or else in the order in which they first occur.

    The two zeros are equal. So are all NaNs, which sort last.
    """
    length = x.shape[axis]
    others = [other for other in range(len(x.shape)) if other != axis]
    rows = g.reshape(g.transpose(x, [axis, *others]), (length, prod(x.shape[other] for other in others)))
    order = g.emit(SortRows(), rows)
    is_new = g.emit(NewRows(), rows, order)
    starts = _true_positions(g, is_new)  # of the runs of equal rows, in `order`
    (count,) = starts.shape
    g.require(least(length, 1) <= count, f"{x.type} has at least one distinct slice")
    ends = g.slice(g.concat([starts, g.sizes([length])], 0), {0: AxisRange(1, count)})

    firsts = g.emit(Gather(0), order, starts)
    counts = g.apply("sub", ends, starts)
    runs = g.apply("sub", g.emit(Cumulative("sum", 0), g.cast(is_new, INT64)), 1)
    if not is_sorted:
        by_occurrence = g.emit(SortRows(), g.reshape(firsts, (count, 1)))
        firsts = g.emit(Gather(0), firsts, by_occurrence)
        counts = g.emit(Gather(0), counts, by_occurrence)
        runs = g.emit(Gather(0), _undo(g, by_occurrence, g.positions(count)), runs)
    return UniqueSlices(g.emit(Gather(axis), x, firsts), firsts, _undo(g, order, runs), counts)


def _undo(g: GraphBuilder, order: Value, values: Value) -> Value:
    """Return the vector that gives `values` when it is read in `order`."""
    return g.emit(Scatter(order.shape, 0), g.scalar(0, INT64), order, values)


def suppress_non_maxima(
    g: GraphBuilder, boxes: Value, scores: Value, most: Value, overlap: Value, threshold: Value | None, centered: bool
) -> Value:
    """Return a row of image, class and box for each box that is kept. `KeptBoxes` describes the arguments."""
    require(len(scores.shape) == 3, f"boxes {boxes.type} do not fit scores {scores.type}")
    require_dtype(most, [INT64])
    is_share = g.apply("and", g.apply("less_or_equal", overlap, 1), g.apply("not", g.apply("less", overlap, 0)))
    g.check(g.apply("not", is_share), "the limit for intersection over union must lie between 0 and 1")

    limits = [most, overlap] if threshold is None else [most, overlap, threshold]
    kept = g.emit(KeptBoxes(_most_kept(g, scores, most, threshold), centered), boxes, scores, *limits)
    slots = g.transpose_matrices(non_zero(g, g.apply("add", kept, 1), scores.shape[0] * _USUAL_BOXES))
    numbers = g.reshape(g.emit(GatherPoints(), kept, slots), (slots.shape[0], 1))
    return g.concat([g.slice(slots, {1: range(2)}), numbers], 1)


def _most_kept(g: GraphBuilder, scores: Value, most: Value, threshold: Value | None) -> Dim:
    """Return a limit for the boxes that one class keeps. Each class gets that much room, which has to be filled."""
    _, classes, boxes = scores.shape
    known = g.contents(most)
    room = boxes if known is None else least(boxes, int(known.clip(0, LARGEST_SYMBOL)))
    if scores.type.size == 0 or classes == 1 or g.facts.surely(room <= _LITTLE_ROOM):
        return g.facts.simplified(room)
    if threshold is not None:
        candidates = g.emit(CountTrue(batch_axes=2), g.apply("less", threshold, scores))
        most = g.apply("min", most, g.emit(Reduce("max", (0, 1)), candidates))
    (room,) = g.read_sizes(g.apply("clip", most, 0, boxes), "limit", least(boxes, _USUAL_BOXES))
    return room
