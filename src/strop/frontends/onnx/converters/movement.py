"""Operators that reshape, reorder, cut and join tensors."""

from collections.abc import Sequence
from functools import partial
from math import prod

from strop.errors import OpenSizeError
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.forks import MOST_OPEN_FORKS, Fork, Sequel, followed, join
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import GraphBuilder, ModelValue, normalize_axis
from strop.graph.composites.axes import by_axis, for_axes, known_axes
from strop.graph.composites.items import Item
from strop.graph.composites.movement import depth_to_space, space_to_depth, split, tile
from strop.graph.composites.reshaping import reshape_to
from strop.graph.composites.slicing import slice_between
from strop.graph.graph import Value
from strop.ir.dtypes import INT64
from strop.ir.loops import ceil_div
from strop.ir.sizes import Dim, equals, indicator, is_open, least
from strop.ir.tensor import Shape
from strop.ops import Transpose
from strop.ops.base import require

_USUAL_COPIES = 8  # that `Expand` makes along an axis, if data decides it


@converts("Reshape")
def convert_reshape(g: GraphBuilder, node: OnnxNode) -> Value:
    target = node.moved_integers("shape", 1, since=5)
    return reshape_to(g, node.input(), target, copies_zeros=not node.flag("allowzero"))


@converts("Flatten")
def convert_flatten(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axis = node.integer("axis", 1)
    require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for rank {len(x.shape)}")
    return g.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@converts("Squeeze")
def convert_squeeze(g: GraphBuilder, node: OnnxNode) -> Value | Fork:
    x = node.input()
    is_listed = node.has("axes") or (node.opset >= 13 and node.optional(1) is not None)
    uncertain = [axis for axis, size in enumerate(x.shape) if is_open(size) and g.facts.maybe(equals(size, 1))]
    if not is_listed and len(uncertain) > MOST_OPEN_FORKS:
        raise OpenSizeError(f"it drops the axes of {x.type} that have size 1. Export the model with those axes listed")
    if not is_listed and uncertain:
        return _squeeze_fork(g, node.tensor(0), uncertain, dropped=())
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = node.moved_integers("axes", 1, since=13, default=ones)

    def squeeze(inner: GraphBuilder, axes: Shape) -> Value:
        for axis in axes:
            inner.require(equals(x.shape[axis], 1), f"axes {list(axes)} of {x.type} must have size 1")
        return inner.reshape(inner.capture(x), [size for axis, size in enumerate(x.shape) if axis not in axes])

    possible = [axis for axis, size in enumerate(x.shape) if g.facts.maybe(equals(size, 1))]
    return for_axes(g, axes, len(x.shape), squeeze, among=possible)


def _squeeze_fork(g: GraphBuilder, x: ModelValue, uncertain: Sequence[int], dropped: Sequence[int]) -> Fork:
    """Go one way if the first of the `uncertain` axes has size 1, and another if not. Each way asks about the next."""
    shape = x.value.shape
    axis, *others = uncertain

    def way(ones: Sequence[int], inner: GraphBuilder, sequel: Sequel | None) -> list[Item]:
        if others:
            return join(inner, _squeeze_fork(inner, x, others, ones), sequel)
        value = inner.capture(x.value)
        kept = [size for axis, size in enumerate(value.shape) if axis not in ones and shape[axis] != 1]
        return followed(inner, [ModelValue(inner.reshape(value, kept), x.dtype)], sequel)

    is_one = indicator(g.facts.decided(equals(shape[axis], 1)))
    return Fork(is_one, partial(way, [*dropped, axis]), partial(way, dropped))


@converts("Unsqueeze")
def convert_unsqueeze(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axes = node.moved_integers("axes", 1, since=13)

    def unsqueeze(inner: GraphBuilder, axes: Shape) -> Value:
        shape = list(x.shape)
        for axis in axes:
            shape.insert(axis, 1)
        return inner.reshape(inner.capture(x), shape)

    return for_axes(g, axes, len(x.shape) + axes.type.size, unsqueeze)


@converts("Transpose")
def convert_transpose(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    return g.emit(Transpose(node.ints("perm", range(len(x.shape))[::-1])), x)


@converts("Expand")
def convert_expand(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    rank = node.integers(1, "shape").type.size
    own = ((1,) * rank + x.shape)[len(x.shape) :]
    return g.broadcast(x, node.dims(1, "shape", usual=[_USUAL_COPIES if size == 1 else size for size in own]))


@converts("Tile")
def convert_tile(g: GraphBuilder, node: OnnxNode) -> Value:
    return tile(g, node.input(), node.dims(1, "repeats", usual=2))


def _blocks(node: OnnxNode) -> tuple[Value, int, bool]:
    """Return the input, the side of a block, and whether the depth is ordered with channels first."""
    x = node.input()
    side = node.integer("blocksize")
    require(len(x.shape) == 4 and side > 0, f"{x.type} is not a batch of images with blocks of {side}")
    return x, side, node.choice("mode", ("DCR", "CRD")) == "CRD"


@converts("DepthToSpace")
def convert_depth_to_space(g: GraphBuilder, node: OnnxNode) -> Value:
    return depth_to_space(g, *_blocks(node))


@converts("SpaceToDepth")
def convert_space_to_depth(g: GraphBuilder, node: OnnxNode) -> Value:
    return space_to_depth(g, *_blocks(node))


@converts("Concat")
def convert_concat(g: GraphBuilder, node: OnnxNode) -> Value:
    parts = node.all_inputs()
    # Empty parts add nothing, and exporters give them ranks and shapes that need not fit.
    rank = len(next((part for part in parts if part.type.size != 0), parts[0]).shape)
    axis = normalize_axis(node.integer("axis"), rank)
    ranked = [part for part in parts if len(part.shape) == rank or part.type.size != 0]
    filled = [part for part in ranked if part.shape[axis : axis + 1] != (0,)] or ranked
    return g.concat(filled, axis)


@converts("Slice")
def convert_slice(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    starts = node.moved_integers("starts", 1, since=10)
    ends = node.moved_integers("ends", 2, since=10)
    count = starts.type.size
    axes = node.moved_integers("axes", 3, since=10, default=range(count))
    steps = node.integers(4, "steps", [1] * count)
    same_length = count == ends.type.size == axes.type.size == steps.type.size
    require(same_length, "starts, ends, axes and steps must have the same length")
    rank = len(x.shape)
    known = known_axes(g, axes, rank)
    if known is not None:
        return slice_between(g, x, known, starts, ends, steps)
    starts = by_axis(g, starts, axes, rank, default=0)
    ends = by_axis(g, ends, axes, rank, default=int(INT64.max))
    steps = by_axis(g, steps, axes, rank, default=1)
    return slice_between(g, x, range(rank), starts, ends, steps)


def _even_parts(total: Dim, count: int) -> Shape:
    """Return the sizes of parts that are all alike, until too little is left: 7 in 3 parts is (3, 3, 1)."""
    chunk = ceil_div(total, count)
    sizes: list[Dim] = []
    for _ in range(count - 1):
        sizes.append(least(chunk, total - sum(sizes)))
    return (*sizes, total - sum(sizes))


@converts("Split")
def convert_split(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = node.input()
    count = len(node.outputs)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    total = x.shape[axis]
    require(node.integer("num_outputs", count) == count, f"num_outputs contradicts its {count} outputs")
    sizes = g.read_sizes(node.moved_integers("split", 1, since=13, default=()), "split", _even_parts(total, count))
    if not sizes:
        sizes = _even_parts(total, count) if node.opset >= 18 else (total // count,) * count
    problem = f"axis {axis} of {x.type} cannot be split into {count} parts of {list(sizes)}"
    require(len(sizes) == count, problem)
    g.require_sizes(sizes, problem)
    g.require(equals(sum(sizes), total), problem)
    return split(g, x, axis, sizes)
