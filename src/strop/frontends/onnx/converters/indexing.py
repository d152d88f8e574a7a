"""Operators that read by indices, and Pad."""

import numpy as np

from strop.frontends.onnx.context import NodeContext, normalize_axes, normalize_axis
from strop.frontends.onnx.converters.constants import scalar
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import converts
from strop.graph.graph import Constant, Value
from strop.ops import Gather, Pad, Reduce
from strop.ops.base import require
from strop.ops.indexing import AnyOutside, GatherElements, GatherPoints, PadMode

_PAD_MODES: tuple[PadMode, ...] = ("constant", "reflect", "edge", "wrap")


def indices_from_zero(node: NodeContext, position: int, extent: int) -> Value:
    """An input of indices that, unlike those of `node.indices`, cannot count from the end."""
    indices = node.input(position)
    require("int" in indices.dtype, f"input {position} must hold integers, not {indices.dtype}")
    if indices.type.size:
        problem = f"a value of input {position} is out of range. Keep it within 0 to {extent - 1}"
        node.check(node.emit(AnyOutside((extent,), wraps=False), indices), problem)
    return indices


def check_between(node: NodeContext, x: Value, least: int, most: int, role: str) -> None:
    outside = node.apply("or", node.apply("less", x, least), node.apply("not", node.apply("less_or_equal", x, most)))
    failed = node.emit(Reduce("max", tuple(range(len(x.shape)))), outside)
    node.check(failed, f"a {role} is out of range. Keep it within {least} to {most}")


@converts("Gather")
def gather(node: NodeContext) -> Value:
    x = node.input()
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    indices = node.indices(1, x.shape[axis])
    if indices.type.size != 1 or (known := node.contents(indices)) is None:
        return node.emit(Gather(axis), x, indices)
    # One position is a slice, which can be a view.
    picked = take_ranges(node, x, {axis: range(x.shape[axis])[known.item() :][:1]})
    return node.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("GatherElements")
def gather_elements(node: NodeContext) -> Value:
    x = node.input()
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    return node.emit(GatherElements(axis), x, node.indices(1, x.shape[axis]))


@converts("GatherND")
def gather_nd(node: NodeContext) -> Value:
    x, indices, batch = node.input(0), node.input(1), node.integer("batch_dims", 0)
    picked = node.emit(GatherPoints(batch), x, indices)
    node.indices(1, *x.shape[batch : batch + indices.shape[-1]])
    return picked


@converts("ReverseSequence")
def reverse_sequence(node: NodeContext) -> Value:
    x, axes = node.input(), (node.integer("batch_axis", 1), node.integer("time_axis", 0))
    require(len(x.shape) >= 2 and sorted(axes) == [0, 1], "the batch and time axes must be the input's first two")
    order = (*axes, *range(2, len(x.shape)))
    x = node.transpose(x, order)
    batch, steps = x.shape[:2]
    lengths = indices_from_zero(node, 1, steps + 1)
    require(lengths.shape == (batch,), f"the lengths {lengths.type} must be one for each of {batch} sequences")
    times = Constant.of(np.arange(steps, dtype=lengths.dtype)[:, None])
    mirrored = node.apply("sub", node.apply("sub", node.reshape(lengths, (batch, 1, 1)), 1), times)
    sources = node.apply("where", node.apply("less", mirrored, 0), times, mirrored)
    return node.transpose(node.emit(GatherPoints(1), x, sources), order)


def _fill(node: NodeContext, dtype: str) -> Value:
    if node.opset < 11:
        return Constant.of(np.array(node.real("value", 0), dtype))
    given = node.optional(2)
    if given is None or given.type.size == 0:
        return scalar(0, dtype)
    return node.reshape(given, ())


@converts("Pad", limit="constant pads and axes")
def pad(node: NodeContext) -> Value:
    x, amounts = node.input(), node.moved_ints("pads", 1, since=11)
    mode, fill, rank = node.choice("mode", _PAD_MODES), _fill(node, x.dtype), len(x.shape)
    axes = normalize_axes(node.known_ints(3, "axes", range(rank)), rank)
    require(len(amounts) == 2 * len(axes), f"pads {list(amounts)} must be two for each of {len(axes)} axes")
    pads, kept = [0] * (2 * rank), {}
    for axis, start, end in zip(axes, amounts, amounts[len(axes) :]):
        # Negative pads crop first. A crop that goes past the data eats into the other end's padding.
        size = x.shape[axis]
        require(size + start + end >= 0, f"pads {list(amounts)} remove more than all of {x.type}")
        kept[axis] = range(max(-start, 0), size - max(-end, 0))
        added = size + start + end - len(kept[axis])
        pads[axis] = min(max(start, 0), added)
        pads[rank + axis] = added - pads[axis]
    x = take_ranges(node, x, kept)
    if not any(pads):
        return x
    return node.emit(Pad(tuple(pads), mode), *((x, fill) if mode == "constant" else (x,)))
