"""Quantised operators. Their arithmetic is done in float32, where the fast templates are."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from strop.frontends.onnx.context import HALF, Held, NodeContext, normalize_axis
from strop.frontends.onnx.converters.constants import scalar
from strop.frontends.onnx.converters.layers import product
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOAT32, INTEGERS, converts, typed
from strop.frontends.onnx.converters.windows import filter_window
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.graph import Constant, Value
from strop.ir.expr import FLOAT
from strop.ir.loops import Array, ceil_div
from strop.ops import Conv, Gather, Reduce
from strop.ops.base import require

_NOTE = "Strop runs this quantised model in float32, so it is no faster or smaller than the float model"
_LIMIT = "computed in float32; integers of 8 bits or more"
_BYTES = ("uint8", "int8")
_EXACT = 2**24  # float32 holds every whole number up to this
_WIDEST = 255  # the distance of a byte from its zero point


def _along(node: NodeContext, parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point, for all of `x`, for each index of an axis or for each block, made to broadcast."""
    if parameter.type.size == 1 and len(parameter.shape) <= 1:
        return node.reshape(parameter, ())
    axis = normalize_axis(axis, len(x.shape))
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wanted = (*before, ceil_div(extent, block), *after) if block > 0 else (extent,)
    require(
        parameter.shape == wanted, f"a scale or zero point of {x.type} must be {list(wanted)}, not {parameter.type}"
    )
    if block > 0:
        return node.emit(Gather(axis), parameter, Constant.of(np.arange(extent) // block))
    return node.reshape(parameter, (*[1] * len(before), extent, *[1] * len(after)))


def _scale_and_zero(node: NodeContext) -> tuple[Value, Value | None]:
    x, axis, block, zero = node.input(0), node.integer("axis", 1), node.integer("block_size", 0), node.optional(2)
    require(block >= 0, f"the block size {block} is negative")
    return _along(node, node.input(1), x, axis, block), zero and _along(node, zero, x, axis, block)


def _type_attribute(node: NodeContext, name: str, default: str) -> str:
    code = node.integer(name, 0)
    return read_dtype(code, f"its {name}") if code else default


def centred(node: NodeContext, x: Value, zero: Value | None) -> Value:
    """Quantised values less their zero point, in float32."""
    node.note(_NOTE)
    if zero is None:
        return node.cast(x, FLOAT)
    require(zero.dtype == x.dtype, f"the zero point of {x.type} has type {zero.dtype}")
    result = node.apply("sub", node.cast(x, FLOAT), node.cast(zero, FLOAT))
    require(result.shape == x.shape, f"the zero point {zero.type} does not fit {x.type}")
    return result


def _quantized(node: NodeContext, steps: Value, zero: Value | None, dtype: str) -> Value:
    """Ties round to even, and the cast saturates."""
    node.note(_NOTE)
    if dtype not in INTEGERS:
        raise unsupported(f"quantising to {dtype}")
    rounded = node.apply("round", steps)
    return node.cast(rounded if zero is None else node.apply("add", rounded, node.cast(zero, steps.dtype)), dtype)


@converts("QuantizeLinear", limit=_LIMIT)
def quantize_linear(node: NodeContext) -> Value:
    node.ignore("saturate")  # it applies only to 8-bit floats
    scale, zero = _scale_and_zero(node)
    dtype = _type_attribute(node, "output_dtype", zero.dtype if zero else "uint8")
    if zero and zero.dtype != dtype:
        raise invalid(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    precision = _type_attribute(node, "precision", node.declared_type(1))
    precision = "float64" if precision in INTEGERS else precision

    def rounded(value: Value) -> Value:
        return node.cast(node.cast(value, precision), FLOAT if precision == HALF else precision)

    return _quantized(node, rounded(node.apply("div", rounded(node.input(0)), rounded(scale))), zero, dtype)


@converts("DequantizeLinear", limit=_LIMIT)
def dequantize_linear(node: NodeContext) -> list[Held]:
    scale, zero = _scale_and_zero(node)
    dtype = _type_attribute(node, "output_dtype", node.declared_type(1))
    if dtype not in (FLOAT, HALF):
        raise unsupported(f"dequantising to {dtype}")
    return [Held(node.apply("mul", centred(node, typed(node.input(0), INTEGERS), zero), scale), dtype)]


@converts("DynamicQuantizeLinear", limit="computed in float32")
def dynamic_quantize_linear(node: NodeContext) -> list[Value]:
    x = typed(node.input(), FLOAT32)
    flat = node.reshape(x, (x.type.size,))
    low = node.reshape(node.apply("min", node.emit(Reduce("min", (0,)), flat), 0), ())
    high = node.reshape(node.apply("max", node.emit(Reduce("max", (0,)), flat), 0), ())
    spread = node.apply("div", node.apply("sub", high, low), _WIDEST)
    scale = node.apply("where", node.apply("equal", high, low), scalar(1, FLOAT), spread)
    zero = _quantized(node, node.apply("div", node.apply("neg", low), scale), None, "uint8")
    return [_quantized(node, node.apply("div", x, scale), zero, "uint8"), scale, zero]


def _per_row(node: NodeContext, parameter: Value) -> Value:
    """Of a product's left side, where a vector has one value for each row."""
    if len(parameter.shape) != 1:
        return parameter
    return node.reshape(parameter, () if parameter.type.size == 1 else (*parameter.shape, 1))


def _sizes(node: NodeContext, weights: Value) -> Array:
    """Upper bounds on the magnitudes of centred weights."""
    known = node.contents(weights)
    return np.broadcast_to(_WIDEST, weights.shape) if known is None else np.abs(known)


def _exact_depth(node: NodeContext, b: Value, axis: int) -> int:
    """How many terms of a product with `b` can be summed before float32 might round."""
    sizes, depth = _sizes(node, b), b.shape[axis]
    while np.add.reduceat(sizes, range(0, b.shape[axis], depth), axis).max() > _EXACT // _WIDEST:
        depth = ceil_div(depth, 2)
    return depth


@converts("MatMulInteger", limit="computed in float32, exactly")
def matmul_integer(node: NodeContext) -> Value:
    a_zero = node.optional(2)
    a = centred(node, typed(node.input(0), _BYTES), a_zero and _per_row(node, a_zero))
    b = centred(node, typed(node.input(1), _BYTES), node.optional(3))
    axis = max(len(b.shape) - 2, 0)
    require(a.shape[-1:] == b.shape[axis : axis + 1] != (), f"{a.type} cannot be multiplied by {b.type}")
    sides = [(a, b)]
    if b.type.size and (depth := _exact_depth(node, b, axis)) < b.shape[axis]:
        cuts = [range(b.shape[axis])[start : start + depth] for start in range(0, b.shape[axis], depth)]
        sides = [(take_ranges(node, a, {len(a.shape) - 1: cut}), take_ranges(node, b, {axis: cut})) for cut in cuts]
    parts = (node.cast(product(node, *pair, whole_numbers=True), "int32") for pair in sides)
    return reduce(partial(node.apply, "add"), parts)


def _requantized(node: NodeContext, sums: Value, x_scale: Value, weight_scale: Value) -> Value:
    scale, zero = (_per_row(node, node.input(position)) for position in (6, 7))
    steps = node.apply("mul", sums, node.apply("div", node.apply("mul", x_scale, weight_scale), scale))
    result = _quantized(node, steps, zero, zero.dtype)
    require(result.shape == sums.shape, f"the scales do not fit the result {sums.type}")
    return result


@converts("QLinearMatMul", limit=_LIMIT)
def qlinear_matmul(node: NodeContext) -> Value:
    a = centred(node, typed(node.input(0), _BYTES), _per_row(node, node.input(2)))
    b = centred(node, typed(node.input(3), _BYTES), node.input(5))
    return _requantized(node, product(node, a, b), _per_row(node, node.input(1)), node.input(4))


def _convolution(node: NodeContext, *positions: int) -> tuple[Conv, Value, Value]:
    """The operator and its centred inputs, given where the input, its zero point, the weights and theirs are."""
    x, weights = (typed(node.input(position), _BYTES) for position in positions[::2])
    x_zero, weight_zero = map(node.optional, positions[1::2])
    window = filter_window(node, x, weights)
    return (
        Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1)),
        centred(node, x, x_zero and node.reshape(x_zero, ())),
        centred(node, weights, weight_zero and _along(node, weight_zero, weights, 0)),
    )


@converts("ConvInteger", limit="exact; slow if its sums could pass 2**24")
def conv_integer(node: NodeContext) -> Value:
    op, x, weights = _convolution(node, 0, 2, 1, 3)
    largest = _sizes(node, weights).sum(tuple(range(1, len(weights.shape)))).max(initial=0)
    dtype = FLOAT if largest <= _EXACT // _WIDEST else "int32"
    return node.cast(
        node.emit(replace(op, whole_numbers=True), node.cast(x, dtype), node.cast(weights, dtype)), "int32"
    )


@converts("QLinearConv", limit=_LIMIT)
def qlinear_conv(node: NodeContext) -> Value:
    sums = node.emit(*_convolution(node, 0, 2, 3, 5))
    if (bias := node.optional(8)) is not None:
        sums = node.apply("add", sums, node.per_channel(node.cast(bias, FLOAT), sums, "bias"))
    require(node.input(6).type.size == node.input(7).type.size == 1, "the output takes one scale and one zero point")
    return _requantized(node, sums, node.reshape(node.input(1), ()), _along(node, node.input(4), sums, 1))
