"""Follow a product's input back through the nodes that only pick elements, to its *roots*, where it is computed.

    conv(concat(max_pool(a), transpose(b)))      the roots are a and b

Each root has one grid, with a step for each channel. Integers can then take the whole route in the place of floats,
and products that share a root share its integers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from strop.graph.graph import Constant, Node, Value
from strop.graph.patterns import scalar
from strop.graph.quantized.moving import moved_inputs
from strop.ir.loops import Array
from strop.ir.sizes import Dim, is_open
from strop.ir.substitution import has_open_sizes
from strop.ops import Concat, MaxPool, Pad, Reshape, Slice, Transpose
from strop.ops.resize import RepeatElements


@dataclass(frozen=True)
class Channels:
    """A tensor, and the axis along which its steps vary."""

    value: Value
    axis: int

    @property
    def count(self) -> Dim:
        return self.value.shape[self.axis]

    def constant(self, by_channel: Array) -> Constant:
        """Return one number for each channel as a constant that broadcasts to the tensor."""
        return Constant.of(by_channel.reshape(-1, *[1] * (len(self.value.shape) - self.axis - 1)))


def sources(x: Channels) -> list[Channels]:
    """Return the tensors that `x` picks its elements from, one node back. A root has none."""
    node = x.value
    axis = _source_axis(node, x.axis) if isinstance(node, Node) and moved_inputs(node) else None
    if axis is None:
        return []
    assert isinstance(node, Node)
    picked = [Channels(value, axis) for value in (node.inputs if isinstance(node.op, Concat) else node.inputs[:1])]
    is_unfit = any(isinstance(part.value, Constant) or is_open(part.count) or not part.count for part in picked)
    return [] if is_unfit else picked


def _source_axis(node: Node, axis: int) -> int | None:
    """Return the axis of a node's input that has the channels, if the node keeps them apart."""
    op = node.op
    shape = node.inputs[0].shape
    if isinstance(op, Transpose):
        return op.order[axis]
    if isinstance(op, Reshape):
        wanted = (node.shape[axis], prod(node.shape[axis + 1 :]))
        return next((at for at, size in enumerate(shape) if (size, prod(shape[at + 1 :])) == wanted), None)
    if isinstance(op, MaxPool):
        passes = axis < 2
    elif isinstance(op, Concat):
        passes = op.axis == axis
    elif isinstance(op, RepeatElements):
        passes = op.factors[axis] == 1
    elif isinstance(op, Pad):
        passes = op.pads[axis :: len(shape)] == (0, 0) and all(scalar(fill) == 0 for fill in node.inputs[1:])
    elif isinstance(op, Slice):  # along another axis, it would be cheaper to round only what it takes
        is_along_channels = all(size == shape[at] for at, size in enumerate(op.sizes) if at != axis)
        passes = is_along_channels and not has_open_sizes((op.starts[axis], op.steps[axis]))
    else:
        passes = False
    return axis if passes else None


def route(x: Channels) -> list[Channels]:
    """Return `x` and all the tensors between it and its roots, each once."""
    found = [x]
    for each in found:
        found += [source for source in dict.fromkeys(sources(each)) if source not in found]
    return found


def roots(x: Channels) -> list[Channels]:
    return [each for each in route(x) if not sources(each)]


def by_channel(x: Channels, at_roots: Mapping[Channels, Array]) -> Array:
    """Return for each channel of `x` the entry of the root's channel that it comes from."""
    parts = sources(x)
    if not parts:
        return at_roots[x]
    joined = np.concatenate([by_channel(part, at_roots) for part in parts])
    assert isinstance(x.value, Node)
    op = x.value.op
    if isinstance(op, Slice):
        return np.asarray(joined[op.starts[x.axis] + op.steps[x.axis] * np.arange(x.count)])
    return joined
