"""Operators that reshape, reorder, cut and join tensors."""

from collections.abc import Mapping
from itertools import accumulate
from math import prod

from strop.frontends.onnx.context import NodeContext, normalize_axes, normalize_axis
from strop.frontends.onnx.converters.registry import converts
from strop.graph.graph import Value
from strop.ir.loops import ceil_div
from strop.ops import Concat, Expand, Slice, Transpose
from strop.ops.base import broadcast_shapes, require


def take_ranges(node: NodeContext, x: Value, ranges: Mapping[int, range]) -> Value:
    """Keep the given positions along some axes, and everything along the others."""
    whole = [range(size) for size in x.shape]
    kept = [ranges.get(axis, positions) for axis, positions in enumerate(whole)]
    if kept == whole:
        return x
    starts = tuple(positions.start if positions else 0 for positions in kept)
    steps = tuple(positions.step if len(positions) > 1 else 1 for positions in kept)
    return node.emit(Slice(starts, steps, tuple(map(len, kept))), x)


@converts("Reshape", limit="constant shape")
def reshape(node: NodeContext) -> Value:
    x, target = node.input(), node.moved_ints("shape", 1, since=5)
    problem = f"shape {list(x.shape)} cannot be reshaped to {list(target)}"
    shape = list(target)
    if not node.flag("allowzero"):
        require(0 not in target[len(x.shape) :], problem)
        shape = [size or x.shape[axis] for axis, size in enumerate(target)]
    if shape.count(-1) == 1 and (rest := -prod(shape)) > 0:
        shape[shape.index(-1)] = x.type.size // rest
    require(prod(shape) == x.type.size and min(shape, default=0) >= 0, problem)
    return node.reshape(x, shape)


@converts("Flatten")
def flatten(node: NodeContext) -> Value:
    x, axis = node.input(), node.integer("axis", 1)
    require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for rank {len(x.shape)}")
    return node.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@converts("Squeeze", limit="constant axes")
def squeeze(node: NodeContext) -> Value:
    x = node.input()
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = normalize_axes(node.moved_ints("axes", 1, since=13, default=ones), len(x.shape))
    require(set(axes) <= set(ones), f"axes {list(axes)} of {x.type} must have size 1")
    return node.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze", limit="constant axes")
def unsqueeze(node: NodeContext) -> Value:
    x, axes = node.input(), node.moved_ints("axes", 1, since=13)
    shape = list(x.shape)
    for axis in sorted(normalize_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return node.reshape(x, shape)


@converts("Transpose")
def transpose(node: NodeContext) -> Value:
    x = node.input()
    return node.emit(Transpose(node.ints("perm", range(len(x.shape))[::-1])), x)


@converts("Expand", limit="constant shape")
def expand(node: NodeContext) -> Value:
    x = node.input()
    shape = broadcast_shapes(x.shape, node.known_ints(1, "shape"))
    return x if shape == x.shape else node.emit(Expand(shape), x)


@converts("Tile", limit="constant repeats")
def tile(node: NodeContext) -> Value:
    x, repeats = node.input(), node.known_ints(1, "repeats")
    fits = len(repeats) == len(x.shape) and min(repeats, default=0) >= 0
    require(fits, f"repeats {list(repeats)} must be a count for each axis of {x.type}")
    shape = [size * count for size, count in zip(x.shape, repeats)]
    single, repeated = [], []
    for size, count in zip(x.shape, repeats):
        single += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    return node.reshape(node.emit(Expand(tuple(repeated)), node.reshape(x, single)), shape)


def _blocks(node: NodeContext) -> tuple[Value, int, bool]:
    """The input, the side of a block, and whether a pixel's place in its block is the outer part of the depth."""
    x, side = node.input(), node.integer("blocksize")
    require(len(x.shape) == 4 and side > 0, f"{x.type} is not a batch of images with blocks of {side}")
    return x, side, node.choice("mode", ("DCR", "CRD")) == "DCR"


@converts("DepthToSpace")
def depth_to_space(node: NodeContext) -> Value:
    x, side, is_place_outer = _blocks(node)
    images, depth, height, width = x.shape
    channels, rest = divmod(depth, side * side)
    require(not rest, f"the channels of {x.type} do not fill blocks of {side}")
    split = (side, side, channels) if is_place_outer else (channels, side, side)
    order = (0, 3, 4, 1, 5, 2) if is_place_outer else (0, 1, 4, 2, 5, 3)
    x = node.transpose(node.reshape(x, (images, *split, height, width)), order)
    return node.reshape(x, (images, channels, height * side, width * side))


@converts("SpaceToDepth")
def space_to_depth(node: NodeContext) -> Value:
    x, side, is_place_outer = _blocks(node)
    images, channels, height, width = x.shape
    require(height % side == width % side == 0, f"{x.type} cannot be cut into blocks of {side}")
    x = node.reshape(x, (images, channels, height // side, side, width // side, side))
    x = node.transpose(x, (0, 3, 5, 1, 2, 4) if is_place_outer else (0, 1, 3, 5, 2, 4))
    return node.reshape(x, (images, channels * side * side, height // side, width // side))


@converts("Concat")
def concat(node: NodeContext) -> Value:
    parts = node.all_inputs()
    op = Concat(normalize_axis(node.integer("axis"), len(parts[0].shape)))
    # Empty parts add nothing, and exporters give them shapes that need not fit.
    filled = [part for part in parts if part.shape[op.axis : op.axis + 1] != (0,)] or parts
    return filled[0] if len(filled) == 1 else node.emit(op, *filled)


def _slice_range(size: int, start: int, end: int, step: int) -> range:
    """Unlike in Python, a backward slice that starts before the first element includes it."""
    require(step != 0, "a step cannot be 0")
    return range(size)[max(start, -size) : end : step]


@converts("Slice", limit="constant starts, ends, axes and steps")
def slice_(node: NodeContext) -> Value:
    x = node.input()
    starts, ends = node.moved_ints("starts", 1, since=10), node.moved_ints("ends", 2, since=10)
    axes = normalize_axes(node.moved_ints("axes", 3, since=10, default=range(len(starts))), len(x.shape))
    steps = node.known_ints(4, "steps", [1] * len(starts))
    same_length = len(starts) == len(ends) == len(axes) == len(steps)
    require(same_length, "starts, ends, axes and steps must have the same length")
    ranges = {axis: _slice_range(x.shape[axis], *cut) for axis, *cut in zip(axes, starts, ends, steps)}
    return take_ranges(node, x, ranges)


@converts("Split", limit="constant split")
def split(node: NodeContext) -> list[Value]:
    x, count = node.input(), len(node.outputs)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    total = x.shape[axis]
    require(node.integer("num_outputs", count) == count, f"num_outputs contradicts its {count} outputs")
    sizes = node.moved_ints("split", 1, since=13, default=())
    if not sizes:
        chunk = ceil_div(total, count) if node.opset >= 18 else total // count
        sizes = tuple(len(range(total)[part * chunk : (part + 1) * chunk]) for part in range(count))
    fits = len(sizes) == count and sum(sizes) == total and min(sizes) >= 0
    require(fits, f"axis {axis} of {x.type} cannot be split into {count} parts of {list(sizes)}")
    ends = accumulate(sizes)
    return [take_ranges(node, x, {axis: range(end - size, end)}) for size, end in zip(sizes, ends)]
