"""Quantised operators, those of ONNX Runtime included."""

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.converters.windows import filter_window
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid, require_supported
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.builder import INTEGERS, GraphBuilder, ModelValue, require_dtype
from strop.graph.composites.arithmetic import add_bias, add_channel_bias
from strop.graph.composites.quantization import (
    along_axis,
    centred,
    dequantize,
    dequantize_blocks,
    per_row,
    quantize,
    quantize_dynamically,
    requantize,
    scaled_matmul,
)
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from strop.ir.sizes import equals
from strop.ops import Conv
from strop.ops.base import require

_IN_FLOAT32 = "computed in float32"
_LIMIT = "computed in float32; integers of 8 bits or more"
_BYTES = (UINT8, INT8)


def _scale_and_zero(g: GraphBuilder, node: OnnxNode) -> tuple[Value, Value | None]:
    x = node.input(0)
    axis = node.integer("axis", 1)
    block = node.integer("block_size", 0)
    zero = node.optional(2)
    require(block >= 0, f"the block size {block} is negative")
    return along_axis(g, node.input(1), x, axis, block), zero and along_axis(g, zero, x, axis, block)


def _type_attribute(node: OnnxNode, name: str, default: DType) -> DType:
    code = node.integer(name, 0)
    return read_dtype(code, f"its {name}") if code else default


@converts("QuantizeLinear", limit=_LIMIT)
def convert_quantize_linear(g: GraphBuilder, node: OnnxNode) -> Value:
    node.ignore("saturate")  # it applies only to 8-bit floats
    scale, zero = _scale_and_zero(g, node)
    dtype = _type_attribute(node, "output_dtype", zero.dtype if zero else UINT8)
    if zero and zero.dtype != dtype:
        raise invalid(f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
    precision = _type_attribute(node, "precision", node.declared_type(1))
    precision = FLOAT64 if precision in INTEGERS else precision
    return quantize(g, node.input(0), scale, zero, dtype, precision)


@converts("DequantizeLinear", limit=_LIMIT)
def convert_dequantize_linear(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    scale, zero = _scale_and_zero(g, node)
    dtype = _type_attribute(node, "output_dtype", node.declared_type(1))
    if dtype not in (FLOAT32, FLOAT16):
        raise unsupported(f"dequantising to {dtype}")
    return [ModelValue(dequantize(g, require_dtype(node.input(0), INTEGERS), scale, zero), dtype)]


@converts("DynamicQuantizeLinear", limit=_IN_FLOAT32)
def convert_dynamic_quantize_linear(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    return list(quantize_dynamically(g, require_dtype(node.input(), (FLOAT32,))))


@converts("MatMulInteger", limit="computed in float32, exactly")
def convert_matmul_integer(g: GraphBuilder, node: OnnxNode) -> Value:
    a_zero = node.optional(2)
    a = centred(g, require_dtype(node.input(0), _BYTES), a_zero and per_row(g, a_zero))
    b = centred(g, require_dtype(node.input(1), _BYTES), node.optional(3))
    return g.matmul(a, b)


@converts("QLinearMatMul", limit=_LIMIT)
def convert_qlinear_matmul(g: GraphBuilder, node: OnnxNode) -> Value:
    a = centred(g, require_dtype(node.input(0), _BYTES), per_row(g, node.input(2)))
    b = centred(g, require_dtype(node.input(3), _BYTES), node.input(5))
    return requantize(g, g.matmul(a, b), per_row(g, node.input(1)), node.input(4), node.input(6), node.input(7))


def _convolution(g: GraphBuilder, node: OnnxNode, *positions: int) -> tuple[Conv, Value, Value]:
    """Return the operator and its centred operands.

    `positions` are those of the input, its zero point, the weights and their zero point.
    """
    x, weights = (require_dtype(node.input(position), _BYTES) for position in positions[::2])
    x_zero, weight_zero = map(node.optional, positions[1::2])
    window = filter_window(g, node, x, weights)
    return (
        Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1)),
        centred(g, x, x_zero and g.reshape(x_zero, ())),
        centred(g, weights, weight_zero and along_axis(g, weight_zero, weights, 0)),
    )


@converts("ConvInteger", limit="exact; slow if its sums could pass 2**24")
def convert_conv_integer(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.emit(*_convolution(g, node, 0, 2, 1, 3))


@converts("QLinearConv", limit=_LIMIT)
def convert_qlinear_conv(g: GraphBuilder, node: OnnxNode) -> Value:
    sums = g.emit(*_convolution(g, node, 0, 2, 3, 5))
    bias = node.optional(8)
    if bias is not None:
        sums = add_channel_bias(g, sums, require_dtype(bias, (INT32,)))
    for position in (6, 7):
        require(equals(node.input(position).type.size, 1), "the output takes one scale and one zero point")
    x_scale = g.reshape(node.input(1), ())
    weight_scale = along_axis(g, node.input(4), sums, 1)
    return requantize(g, sums, x_scale, weight_scale, node.input(6), node.input(7))


@converts("com.microsoft.DynamicQuantizeMatMul", limit=_IN_FLOAT32)
def convert_dynamic_quantize_matmul(g: GraphBuilder, node: OnnxNode) -> Value:
    a, scale, zero = quantize_dynamically(g, require_dtype(node.input(), (FLOAT32,)))
    b = centred(g, node.input(1), node.optional(3))
    return add_bias(g, scaled_matmul(g, centred(g, a, zero), scale, b, node.input(2)), node.optional(4))


@converts("com.microsoft.MatMulIntegerToFloat", limit=f"{_IN_FLOAT32}; one zero point for the first input")
def convert_matmul_integer_to_float(g: GraphBuilder, node: OnnxNode) -> Value:
    zero = node.optional(4)
    if zero is not None:
        require_supported(equals(zero.type.size, 1), "more than one zero point for the first input")
    a = centred(g, node.input(0), zero)
    b = centred(g, node.input(1), node.optional(5))
    return add_bias(g, scaled_matmul(g, a, node.input(2), b, node.input(3)), node.optional(6))


@converts("com.microsoft.MatMulNBits", limit=f"{_IN_FLOAT32}; 2, 4 or 8 bits; no prepacked weights")
def convert_matmul_n_bits(g: GraphBuilder, node: OnnxNode) -> Value:
    depth = node.integer("K")
    columns = node.integer("N")
    block = node.integer("block_size")
    bits = node.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise unsupported(f"bits={bits}")
    if node.flag("weight_prepacked"):
        raise unsupported("weight_prepacked=1")
    node.ignore("accuracy_level")  # the least precision that will do
    require(min(depth, columns, block) > 0, "K, N and block_size must be positive")
    weights = dequantize_blocks(g, node.input(1), node.input(2), node.optional(3), (columns, depth), bits, block)
    return add_bias(
        g, g.matmul(require_dtype(node.input(0), (FLOAT32,)), g.transpose(weights, (1, 0))), node.optional(5)
    )
