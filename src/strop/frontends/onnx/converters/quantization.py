"""The standard quantised operators."""

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.converters.windows import filter_window
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import NIBBLES, read_dtype
from strop.graph.builder import INTEGERS, GraphBuilder, ModelValue, computed_dtype, require_dtype
from strop.graph.composites.arithmetic import add_channel_bias
from strop.graph.composites.quantization import (
    along_axis,
    centred,
    dequantize,
    per_row,
    quantize,
    quantize_dynamically,
    requantize,
)
from strop.graph.graph import Node, Value
from strop.graph.patterns import function_of
from strop.ir.dtypes import FLOAT32, FLOAT64, HALF_DTYPES, INT8, INT32, UINT8, DType
from strop.ir.sizes import equals
from strop.ops import Conv
from strop.ops.base import require

_LIMIT = "integers of 4 bits or more"
BYTES = (UINT8, INT8)


def _scale_and_zero(g: GraphBuilder, node: OnnxNode) -> tuple[Value, Value | None]:
    x = node.input(0)
    axis = node.integer("axis", 1)
    block = node.integer("block_size", 0)
    zero = node.optional(2)
    if zero and node.op_type == "DequantizeLinear" and node.declared_type(2) != node.declared_type(0):
        raise invalid(f"its input is {node.declared_type(0)}, but its zero point is {node.declared_type(2)}")
    require(block >= 0, f"the block size {block} is negative")
    return along_axis(g, node.input(1), x, axis, block), zero and along_axis(g, zero, x, axis, block)


def _type_attribute(node: OnnxNode, name: str, default: DType) -> DType:
    code = node.integer(name, 0)
    return read_dtype(code, f"its {name}", NIBBLES) if code else default


def _usual_precision(node: OnnxNode) -> DType:
    """A division has the type of its scale. But a float16 value that Strop has computed in float32 is not rounded."""
    dtype = node.declared_type(1)
    x = node.input(0)
    if dtype in HALF_DTYPES and isinstance(x, Node) and function_of(x) != f"to_{FLOAT32}":
        return FLOAT32
    return FLOAT64 if dtype.is_integer else dtype


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", limit=_LIMIT)
def convert_quantize_linear(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    node.ignore("saturate")  # it applies only to 8-bit floats
    scale, zero = _scale_and_zero(g, node)
    dtype = _type_attribute(node, "output_dtype", node.declared_type(2) if zero else UINT8)
    if zero and node.declared_type(2) != dtype:
        raise invalid(f"its output_dtype is {dtype}, but its zero point is {node.declared_type(2)}")
    precision = _type_attribute(node, "precision", _usual_precision(node))
    if not precision.is_float:
        raise invalid(f"its precision is {precision}, which is not a float")
    y = quantize(g, node.input(0), scale, zero, computed_dtype(dtype) if dtype in NIBBLES else dtype, precision)
    return [ModelValue(g.apply("clip", y, dtype.min, dtype.max) if dtype in NIBBLES else y, dtype)]


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", limit=_LIMIT)
def convert_dequantize_linear(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    dtype = _type_attribute(node, "output_dtype", node.declared_type(1))
    if dtype not in (FLOAT32, *HALF_DTYPES):
        raise unsupported(f"dequantising to {dtype}")
    with g.decoding():
        scale, zero = _scale_and_zero(g, node)
        return [ModelValue(dequantize(g, require_dtype(node.input(0), INTEGERS), scale, zero), dtype)]


@converts("DynamicQuantizeLinear")
def convert_dynamic_quantize_linear(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    return list(quantize_dynamically(g, require_dtype(node.input(), (FLOAT32,))))


@converts("MatMulInteger")
def convert_matmul_integer(g: GraphBuilder, node: OnnxNode) -> Value:
    a_zero = node.optional(2)
    a = centred(g, require_dtype(node.input(0), BYTES), a_zero and per_row(g, a_zero))
    b = centred(g, require_dtype(node.input(1), BYTES), node.optional(3))
    return g.matmul(a, b)


@converts("QLinearMatMul", limit="integers of 8 bits")
def convert_qlinear_matmul(g: GraphBuilder, node: OnnxNode) -> Value:
    a = centred(g, require_dtype(node.input(0), BYTES), per_row(g, node.input(2)))
    b = centred(g, require_dtype(node.input(3), BYTES), node.input(5))
    return requantize(g, g.matmul(a, b), per_row(g, node.input(1)), node.input(4), node.input(6), node.input(7))


def _convolution(g: GraphBuilder, node: OnnxNode, *positions: int) -> tuple[Conv, Value, Value]:
    """Return the operator and its centred operands.

    `positions` are those of the input, its zero point, the weights and their zero point.
    """
    x, weights = (require_dtype(node.input(position), BYTES) for position in positions[::2])
    x_zero, weight_zero = map(node.optional, positions[1::2])
    window = filter_window(g, node, x, weights)
    return (
        Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1)),
        centred(g, x, x_zero and g.reshape(x_zero, ())),
        centred(g, weights, weight_zero and along_axis(g, weight_zero, weights, 0)),
    )


@converts("ConvInteger")
def convert_conv_integer(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.emit(*_convolution(g, node, 0, 2, 1, 3))


@converts("QLinearConv")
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
