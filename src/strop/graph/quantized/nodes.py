"""How quantised values appear in a graph, and small tools to read and write them."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from strop.graph.deferred import deferred
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import function_of
from strop.ir.dtypes import INT16, DType
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.ops import Elementwise, Op, Reshape


class Quantized(NamedTuple):
    """`(integers - zero) * scale` in float32. With no scale, it is `integers - zero` in int32."""

    integers: Value
    scale: Value | None
    zero: Value

    @property
    def is_per_tensor(self) -> bool:
        return not self.zero.shape and not (self.scale and self.scale.shape)


def quantized(value: Value) -> Quantized | None:
    """Return the parts of a value that is decoded from integers of at most 16 bits."""
    if not isinstance(value, Node) or function_of(value) not in ("dequantize", "centre"):
        return None
    integers, *scale, zero = value.inputs
    if integers.dtype.bits > INT16.bits or integers.shape != value.shape:
        return None
    return Quantized(integers, scale[0] if scale else None, zero)


def is_decoding(node: Node) -> bool:
    return quantized(node) is not None


def is_quantised(graph: Graph) -> bool:
    return any(function_of(node) in ("quantize", "dequantize", "round_to", "centre") for node in graph.nodes)


@dataclass(frozen=True)
class NodeMaker:
    """Makes nodes that do the work of these nodes of the user's model."""

    origins: Sequence[str]

    def emit(self, op: Op, *inputs: Value) -> Node:
        return Node.of(op, inputs, self.origins)

    def apply(self, function: str, *inputs: Value) -> Node:
        return self.emit(Elementwise(function), *inputs)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.apply(f"to_{dtype}", x)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.emit(Reshape(tuple(shape)), x)

    def decode(self, x: Quantized) -> Node:
        """The reverse of `quantized`."""
        if x.scale is None:
            return self.apply("centre", x.integers, x.zero)
        return self.apply("dequantize", x.integers, x.scale, x.zero)

    def flip_sign(self, x: Value) -> Value:
        """Return signed integers as unsigned ones in the same order, or the reverse."""
        if isinstance(x, Node) and function_of(x) == "flip_sign":
            return x.inputs[0]
        if isinstance(x, Constant) and not x.shape:
            return Constant.of(Elementwise("flip_sign").evaluate(x.array))
        return self.apply("flip_sign", x)


def number(value: float, dtype: DType) -> Constant:
    return Constant.of(np.array(value, dtype))


def is_same(a: Value | None, b: Value | None) -> bool:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return a.type == b.type and np.array_equal(a.array, b.array)
    return a is b


def is_usual_scale(scale: Value | None) -> bool:
    """Whether it is a positive constant, with which no integer of 16 bits overflows or loses digits."""
    if not isinstance(scale, Constant):
        return False
    dtype = scale.dtype
    return bool(np.all((scale.array >= dtype.smallest_normal) & (scale.array <= dtype.max / 2**INT16.bits)))


def centred_constant(weights: Quantized, dtypes: Sequence[DType]) -> Constant | None:
    """Return constant bytes less their zero point, in the first of these types that holds them all, if any does."""
    integers, _, zero = weights
    if not isinstance(integers, Constant) or not isinstance(zero, Constant) or not integers.type.size:
        return None
    if integers.dtype == dtypes[0] and not zero.array.any():
        return integers
    array = integers.array
    zeros = np.array(zero.array, INT16, ndmin=array.ndim)
    shared_axes = tuple(axis for axis, size in enumerate(zeros.shape) if size == 1)
    least = np.min(array.min(shared_axes, keepdims=True) - zeros)
    most = np.max(array.max(shared_axes, keepdims=True) - zeros)
    for dtype in dtypes:
        if dtype.min <= least and most <= dtype.max:  # then a difference that wraps is right too
            subtract = partial(np.subtract, dtype=dtype.numpy, casting="unsafe")
            return deferred(TensorType(integers.shape, dtype), subtract, (integers, zero))
    return None


def compacted(parameter: Array) -> Constant:
    """Shrink each axis along which a scale or a zero point stays the same to 1. One value becomes a scalar."""
    for axis in range(parameter.ndim):
        if parameter.size and np.all(parameter == (first := parameter.take([0], axis))):
            parameter = first
    return Constant.of(parameter.reshape(()) if parameter.size == 1 else np.ascontiguousarray(parameter))


def with_plain_parameters(graph: Graph) -> Graph:
    """Compact constant scales and zero points, so that their shapes tell along which axes they vary."""

    def compact(node: Node, _: Node) -> Value:
        has_parameters = is_decoding(node) or function_of(node) in ("quantize", "round_to")
        if not has_parameters or node.inputs[0].shape != node.shape:
            return node
        x, *parameters = node.inputs
        plain = [compacted(value.array) if isinstance(value, Constant) else value for value in parameters]
        return Node.of(node.op, (x, *plain), node.origins)

    return graph.rewrite(compact)


def rewrite_with_readers(graph: Graph, rule: Callable[[Node, Container[Value]], Value]) -> Graph:
    """Replace each node by `rule(node, shared)`. The values in `shared` have other readers too, or are results."""
    consumers = graph.consumers()
    results = set(graph.results)
    shared: set[Value] = set()

    def replace(node: Node, original: Node) -> Value:
        result = rule(node, shared)
        if len(consumers[original]) > 1 or original in results:
            shared.add(result)
        return result

    return graph.rewrite(replace)
