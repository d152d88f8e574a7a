"""Operators that reshape, reorder, cut and join tensors."""

from math import prod

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import GraphBuilder, normalize_axes, normalize_axis
from strop.graph.composites.movement import depth_to_space, space_to_depth, split, tile
from strop.graph.graph import Value
from strop.ir.loops import ceil_div
from strop.ops import Transpose
from strop.ops.base import require


@converts("Reshape", limit="constant shape")
def convert_reshape(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    target = node.moved_ints("shape", 1, since=5)
    problem = f"shape {list(x.shape)} cannot be reshaped to {list(target)}"
    shape = list(target)
    if not node.flag("allowzero"):
        require(0 not in target[len(x.shape) :], problem)
        shape = [size or x.shape[axis] for axis, size in enumerate(target)]
    rest = -prod(shape)  # the product of the other sizes, if one is -1
    if shape.count(-1) == 1 and rest > 0:
        shape[shape.index(-1)] = x.type.size // rest
    require(prod(shape) == x.type.size and min(shape, default=0) >= 0, problem)
    return g.reshape(x, shape)


@converts("Flatten")
def convert_flatten(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axis = node.integer("axis", 1)
    require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for rank {len(x.shape)}")
    return g.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@converts("Squeeze", limit="constant axes")
def convert_squeeze(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = normalize_axes(node.moved_ints("axes", 1, since=13, default=ones), len(x.shape))
    require(set(axes) <= set(ones), f"axes {list(axes)} of {x.type} must have size 1")
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze", limit="constant axes")
def convert_unsqueeze(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axes = node.moved_ints("axes", 1, since=13)
    shape = list(x.shape)
    for axis in sorted(normalize_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@converts("Transpose")
def convert_transpose(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    return g.emit(Transpose(node.ints("perm", range(len(x.shape))[::-1])), x)


@converts("Expand", limit="constant shape")
def convert_expand(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.broadcast(node.input(), node.known_ints(1, "shape"))


@converts("Tile", limit="constant repeats")
def convert_tile(g: GraphBuilder, node: OnnxNode) -> Value:
    return tile(g, node.input(), node.known_ints(1, "repeats"))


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
    axis = normalize_axis(node.integer("axis"), len(parts[0].shape))
    # Empty parts add nothing, and exporters give them shapes that need not fit.
    filled = [part for part in parts if part.shape[axis : axis + 1] != (0,)] or parts
    return g.concat(filled, axis)


def _slice_range(size: int, start: int, end: int, step: int) -> range:
    """Unlike in Python, a backward slice that starts before the first element includes it."""
    require(step != 0, "a step cannot be 0")
    return range(size)[max(start, -size) : end : step]


@converts("Slice", limit="constant starts, ends, axes and steps")
def convert_slice(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    starts = node.moved_ints("starts", 1, since=10)
    ends = node.moved_ints("ends", 2, since=10)
    axes = normalize_axes(node.moved_ints("axes", 3, since=10, default=range(len(starts))), len(x.shape))
    steps = node.known_ints(4, "steps", [1] * len(starts))
    same_length = len(starts) == len(ends) == len(axes) == len(steps)
    require(same_length, "starts, ends, axes and steps must have the same length")
    ranges = {axis: _slice_range(x.shape[axis], *cut) for axis, *cut in zip(axes, starts, ends, steps)}
    return g.slice(x, ranges)


@converts("Split", limit="constant split")
def convert_split(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = node.input()
    count = len(node.outputs)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    total = x.shape[axis]
    require(node.integer("num_outputs", count) == count, f"num_outputs contradicts its {count} outputs")
    sizes = node.moved_ints("split", 1, since=13, default=())
    if not sizes:
        chunk = ceil_div(total, count) if node.opset >= 18 else total // count
        sizes = tuple(len(range(total)[part * chunk : (part + 1) * chunk]) for part in range(count))
    fits = len(sizes) == count and sum(sizes) == total and min(sizes) >= 0
    require(fits, f"axis {axis} of {x.type} cannot be split into {count} parts of {list(sizes)}")
    return split(g, x, axis, sizes)
