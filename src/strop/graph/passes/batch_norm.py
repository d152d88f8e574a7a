"""Fold per-channel scales and shifts, which is what batch norm is, into the product before them.

(conv(x, W) + b) * s + t  ->  conv(x, W * s) + (b * s + t)
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from strop.graph.deferred import computed, deferred
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.narrow import narrow_dtype
from strop.graph.patterns import with_one_reader
from strop.ir.loops import Array
from strop.ops import Conv, ConvTranspose, Elementwise, MatMul

_ADD = Elementwise("add")
_MUL = Elementwise("mul")
_CANCELLING = 1 << 12  # a bias this many times larger than its sum with a shift has lost that sum's digits


def fold_batch_norm(graph: Graph) -> Graph:
    has_one_reader = with_one_reader(graph)
    read_once: set[Value] = set()  # values with one reader, which may therefore be changed

    def fold(node: Node, original: Node) -> Value:
        result = node
        with suppress(FloatingPointError), np.errstate(over="raise"):  # then the weights stay as they are
            result = _fold(node, read_once) or node
        if original in has_one_reader:
            read_once.add(result)
        return result

    return graph.rewrite(fold)


def _fold(node: Node, read_once: set[Value]) -> Node | None:
    """Return the node folded into the product before it, or None if it cannot be."""
    found = _with_constant(node, (_ADD, _MUL), read_once)
    if not found:
        return None
    product, amount = found
    bias = None
    origins = product.origins + node.origins
    biased = _with_constant(product, (_ADD,), read_once)
    if biased:
        product, bias = biased
    if not _has_constant_weights(product) or not _is_per_channel(amount, product):
        return None
    if node.op == _ADD:
        if bias is None or _would_cancel(bias, amount):
            return None
        bias = bias + amount
    elif _keeps_narrow_weights(product):
        return None
    else:
        product = _scaled(product, amount, origins if bias is None else ())
        if bias is None:
            return product
        bias = bias * amount
    read_once.add(product)
    return Node.of(_ADD, (product, Constant.of(np.asarray(bias))), origins)


def _would_cancel(bias: Array, amount: Array) -> bool:
    """Return whether the two nearly cancel, as when a model rounds by adding a huge number and taking it away."""
    return bool(np.any(np.abs(bias) > _CANCELLING * np.maximum(np.abs(bias + amount), 1)))


def _with_constant(node: Node, ops: tuple[Elementwise, ...], read_once: set[Value]) -> tuple[Node, Array] | None:
    """Match `op(value, finite constant)` in either order, where nothing else reads the value."""
    if node.op in ops and node.dtype.is_float:
        for value, other in (node.inputs, node.inputs[::-1]):
            if not isinstance(value, Node) or value not in read_once or value.shape != node.shape:
                continue
            if isinstance(other, Constant) and np.isfinite(other.array).all():
                return value, other.array
    return None


def _has_constant_weights(node: Node) -> bool:
    return (
        isinstance(node.op, Conv | ConvTranspose | MatMul)
        and isinstance(node.inputs[1], Constant)
        and not node.op.is_exact
    )


def _keeps_narrow_weights(product: Node) -> bool:
    """Whether the weights will be stored in 16 bits, which would not hold them after a multiplication."""
    weights = product.inputs[1]
    assert isinstance(weights, Constant)
    return isinstance(product.op, MatMul) and narrow_dtype(weights, searches=False) is not None


def _channel_axis(product: Node) -> int:
    return len(product.shape) - 1 if isinstance(product.op, MatMul) else 1


def _is_per_channel(array: Array, product: Node) -> bool:
    first_axis = len(product.shape) - array.ndim
    return all(size == 1 or axis == _channel_axis(product) for axis, size in enumerate(array.shape, first_axis))


def _scaled(product: Node, scale: Array, origins: Iterable[str]) -> Node:
    x, weights = product.inputs
    assert isinstance(weights, Constant)
    factors = np.broadcast_to(scale.reshape(-1), product.shape[_channel_axis(product)])
    if isinstance(product.op, ConvTranspose):
        groups = product.op.groups
        factors = np.repeat(factors.reshape(groups, -1), weights.shape[0] // groups, axis=0)
    if not isinstance(product.op, MatMul):
        factors = factors.reshape(factors.shape + (1,) * (len(weights.shape) - factors.ndim))
    operands = (weights, Constant.of(factors))
    scaled_type = computed(np.multiply, operands).type  # raises now if a weight overflows
    return Node.of(product.op, (x, deferred(scaled_type, np.multiply, operands)), (*product.origins, *origins))
