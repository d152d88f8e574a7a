"""ONNX Runtime's own quantised operators. Most are a float operator between `dequantize` and `quantize`.

QLinearAdd(a, b)  ->  quantize(Add(dequantize(a), dequantize(b)))

So they become the same graph as a model in the QDQ format, and reach the same kernels.
"""

from collections.abc import Callable, Sequence

from strop.frontends.onnx.converters.microsoft_attention import convert_attention
from strop.frontends.onnx.converters.microsoft_layers import convert_embed_layer_normalization
from strop.frontends.onnx.converters.quantization import BYTES, convert_qlinear_conv
from strop.frontends.onnx.converters.registry import CONVERTERS, converts
from strop.frontends.onnx.converters.windows import convert_max_pool
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid, require_supported
from strop.graph.builder import GraphBuilder, require_dtype
from strop.graph.composites.arithmetic import add_bias, scaled
from strop.graph.composites.quantization import (
    along_axis,
    centred,
    dequantize,
    quantize,
    quantize_dynamically,
    requantize,
    scaled_matmul,
)
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, INT32, DType
from strop.ir.sizes import equals
from strop.ops.base import require

_OPSET = 17  # of the float operators; in this one, ReduceMean has its axes as an attribute


def _scalar(g: GraphBuilder, value: Value) -> Value:
    require(equals(value.type.size, 1), f"a scale or zero point here must be one value, not {value.type}")
    return g.reshape(value, ())


def _real(g: GraphBuilder, node: OnnxNode, position: int, scale: int | None = None, zero: int | None = None) -> Value:
    """Dequantise an input. Its one scale and its zero point are by default the next two inputs."""
    x = require_dtype(node.input(position), BYTES)
    zero_point = node.optional(zero or position + 2)
    return dequantize(g, x, _scalar(g, node.input(scale or position + 1)), zero_point and _scalar(g, zero_point))


def _quantized(g: GraphBuilder, node: OnnxNode, y: Value, scale: int, dtype: DType) -> Value:
    """Quantise a result, with the scale at that position and the zero point after it."""
    zero = node.optional(scale + 1)
    if zero and zero.dtype != dtype:
        raise invalid(f"its result is {dtype}, but that has a zero point of {zero.dtype}")
    return quantize(g, y, _scalar(g, require_dtype(node.input(scale), (FLOAT32,))), zero and _scalar(g, zero), dtype)


def _in_floats(g: GraphBuilder, node: OnnxNode, inputs: Sequence[Value], opset: int = _OPSET) -> Value:
    """Return the result of the float operator whose name follows "QLinear"."""
    op_type = node.op_type.removeprefix("QLinear")
    result = CONVERTERS[op_type](g, node.standing_for(op_type, inputs, opset))
    assert isinstance(result, Value)
    return result


def _with_channels_first(g: GraphBuilder, x: Value, is_last: bool, operator: Callable[[Value], Value]) -> Value:
    """Apply an operator that has channels on axis 1, where its input and its result may have them last."""
    if not is_last:
        return operator(x)
    rank = len(x.shape)
    require(rank > 2, f"the input {x.type} has no spatial axes")
    y = operator(g.transpose(x, (0, rank - 1, *range(1, rank - 1))))
    return g.transpose(y, (0, *range(2, rank), 1))


@converts("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu", "com.microsoft.QLinearReduceMean")
def convert_qlinear_unary(g: GraphBuilder, node: OnnxNode) -> Value:
    return _quantized(g, node, _in_floats(g, node, [_real(g, node, 0)]), 3, node.input(0).dtype)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def convert_qlinear_binary(g: GraphBuilder, node: OnnxNode) -> Value:
    y = _in_floats(g, node, [_real(g, node, 0), _real(g, node, 3)])
    return _quantized(g, node, y, 6, node.input(0).dtype)


@converts("com.microsoft.QLinearSoftmax")
def convert_qlinear_softmax(g: GraphBuilder, node: OnnxNode) -> Value:
    opset = node.integer("opset")
    y = _in_floats(g, node, [_real(g, node, 0)], opset if node.has("axis") else _OPSET)  # the default is always -1
    return _quantized(g, node, y, 3, node.input(0).dtype)


@converts("com.microsoft.QLinearWhere")
def convert_qlinear_where(g: GraphBuilder, node: OnnxNode) -> Value:
    y = _in_floats(g, node, [node.input(0), _real(g, node, 1), _real(g, node, 4)])
    return _quantized(g, node, y, 7, node.input(1).dtype)


@converts("com.microsoft.QLinearConcat")
def convert_qlinear_concat(g: GraphBuilder, node: OnnxNode) -> Value:
    if node.input_count < 5 or node.input_count % 3 != 2:
        raise invalid("each of its parts needs a scale and a zero point")
    parts = [_real(g, node, position) for position in range(2, node.input_count, 3)]
    return _quantized(g, node, _in_floats(g, node, parts), 0, node.input(2).dtype)


@converts("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def convert_qlinear_pool(g: GraphBuilder, node: OnnxNode) -> Value:
    def pool(x: Value) -> Value:
        return _quantized(g, node, _in_floats(g, node, [x]), 3, node.input(0).dtype)

    return _with_channels_first(g, _real(g, node, 0), node.flag("channels_last"), pool)


@converts("com.microsoft.NhwcMaxPool")
def convert_nhwc_max_pool(g: GraphBuilder, node: OnnxNode) -> Value:
    def pool(x: Value) -> Value:
        return convert_max_pool(g, node.standing_for("MaxPool", [x], _OPSET))[0]

    return _with_channels_first(g, node.input(), True, pool)


@converts("com.microsoft.QLinearConv")
def convert_microsoft_qlinear_conv(g: GraphBuilder, node: OnnxNode) -> Value:
    def convolve(x: Value) -> Value:
        return convert_qlinear_conv(g, node.standing_for("QLinearConv", [x, *node.listed_inputs()[1:]], _OPSET))

    return _with_channels_first(g, node.input(0), node.flag("channels_last"), convolve)


@converts("com.microsoft.QGemm")
def convert_qgemm(g: GraphBuilder, node: OnnxNode) -> Value:
    def matrix(position: int, transposed: str) -> Value:
        x = require_dtype(node.input(position), BYTES)
        require(len(x.shape) == 2, f"input {position} must be a matrix, not {x.type}")
        return g.transpose_matrices(x) if node.flag(transposed) else x

    a = matrix(0, "transA")
    b = matrix(3, "transB")
    sums = g.matmul(centred(g, a, _scalar(g, node.input(2))), centred(g, b, along_axis(g, node.input(5), b, 1)))
    bias = node.optional(6)
    sums = add_bias(g, sums, bias and require_dtype(bias, (INT32,)))
    a_scale = scaled(g, _scalar(g, require_dtype(node.input(1), (FLOAT32,))), node.real("alpha", 1))
    b_scale = along_axis(g, node.input(4), b, 1)
    if node.input_count <= 7:
        return g.apply("mul", g.cast(sums, FLOAT32), g.apply("mul", a_scale, b_scale))
    zero = require_dtype(node.input(8), BYTES)
    return requantize(g, sums, a_scale, b_scale, _scalar(g, node.input(7)), _scalar(g, zero))


@converts("com.microsoft.QAttention", limit="those of Attention")
def convert_quantized_attention(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    integers = require_dtype(node.input(1), BYTES)
    zero = node.optional(7)
    scale = along_axis(g, node.input(4), integers, 1)
    weights = dequantize(g, integers, scale, zero and along_axis(g, zero, integers, 1))
    inputs = [_real(g, node, 0, scale=3, zero=6), weights, node.input(2), node.optional(5), node.optional(8)]
    return convert_attention(g, node.standing_for("Attention", inputs, _OPSET))


@converts("com.microsoft.QEmbedLayerNormalization")
def convert_quantized_embed_layer_normalization(g: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    def weights(position: int) -> Value | None:
        scale, zero = position + 6, position + 11
        if node.optional(position):
            return _real(g, node, position, scale, zero)
        node.optional(scale)  # a model with no segments may still list these two
        node.optional(zero)
        return None

    inputs = [node.input(0), node.optional(1), *map(weights, range(2, 7)), node.optional(7)]
    return convert_embed_layer_normalization(g, node.standing_for("EmbedLayerNormalization", inputs, _OPSET))[:2]


@converts("com.microsoft.DynamicQuantizeMatMul")
def convert_dynamic_quantize_matmul(g: GraphBuilder, node: OnnxNode) -> Value:
    a, scale, zero = quantize_dynamically(g, require_dtype(node.input(), (FLOAT32,)))
    b = centred(g, require_dtype(node.input(1), BYTES), node.optional(3))
    return add_bias(g, scaled_matmul(g, centred(g, a, zero), scale, b, node.input(2)), node.optional(4))


@converts("com.microsoft.MatMulIntegerToFloat", limit="one zero point for the first input")
def convert_matmul_integer_to_float(g: GraphBuilder, node: OnnxNode) -> Value:
    zero = node.optional(4)
    if zero is not None:
        require_supported(equals(zero.type.size, 1), "more than one zero point for the first input")
    a = centred(g, require_dtype(node.input(0), BYTES), zero)
    b = centred(g, require_dtype(node.input(1), BYTES), node.optional(5))
    return add_bias(g, scaled_matmul(g, a, node.input(2), b, node.input(3)), node.optional(6))
