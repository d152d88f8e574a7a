"""Gather and Pad."""

import numpy as np

from strop.errors import ShapeError
from strop.frontend.context import NodeContext, normalize_axes, normalize_axis
from strop.frontend.converters.movement import take_ranges
from strop.frontend.converters.registry import converts
from strop.frontend.refusals import invalid
from strop.graph.graph import Constant, Value
from strop.ops import Gather, Pad
from strop.ops.base import require
from strop.ops.indexing import PadMode

_PAD_MODES: tuple[PadMode, ...] = ("constant", "reflect", "edge", "wrap")


@converts("Gather")
def gather(node: NodeContext) -> Value:
    x, indices = node.input(), node.known(1, "indices")
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    size = x.shape[axis]
    if indices.dtype.kind != "i":
        raise invalid(f"its indices must be signed integers, not {indices.dtype}")
    indices = indices.astype("int64")
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise ShapeError(f"index {outside[0]} is out of range for axis {axis} of {x.type}")
    indices = np.where(indices < 0, indices + size, indices)
    if indices.size != 1:
        return node.emit(Gather(axis), x, Constant.of(indices))
    # One position is a slice, which can be a view.
    picked = take_ranges(node, x, {axis: range(indices.item(), indices.item() + 1)})
    return node.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _fill(node: NodeContext, dtype: str) -> Value:
    if node.opset < 11:
        return Constant.of(np.array(node.real("value", 0), dtype))
    given = node.optional(2)
    if given is None or given.type.size == 0:
        return Constant.of(np.zeros((), dtype))
    return node.reshape(given, ())


@converts("Pad")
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
