"""Arithmetic, comparisons, activations, casts and operators on bits."""

import math
from functools import reduce

from strop.frontends.onnx.converters.registry import converts, with_own_dtype
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import NIBBLES
from strop.graph.builder import (
    BOOLS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    GraphBuilder,
    ModelValue,
    normalize_axis,
    require_dtype,
)
from strop.graph.composites.arithmetic import power, swish, to_nibbles
from strop.graph.composites.items import Item
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, TENSOR_DTYPES, DType
from strop.ops.base import require

_UNARY = {
    "Abs": ("abs", NUMBERS),
    "Ceil": ("ceil", FLOATS),
    "Erf": ("erf", FLOATS),
    "Exp": ("exp", FLOATS),
    "Expm1": ("expm1", FLOATS),
    "Floor": ("floor", FLOATS),
    "HardSwish": ("hard_swish", FLOATS),
    "IsNaN": ("is_nan", FLOATS),
    "Log": ("log", FLOATS),
    "Log1p": ("log1p", FLOATS),
    "Mish": ("mish", FLOATS),
    "Neg": ("neg", NUMBERS),
    "Not": ("not", BOOLS),
    "Reciprocal": ("reciprocal", FLOATS),
    "Relu": ("relu", NUMBERS),
    "Round": ("round", FLOATS),
    "Sigmoid": ("sigmoid", FLOATS),
    "Sign": ("sign", NUMBERS),
    "Softplus": ("softplus", FLOATS),
    "Softsign": ("softsign", FLOATS),
    "Sqrt": ("sqrt", FLOATS),
    **{name: (name.lower(), FLOATS) for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: (name.lower(), FLOATS) for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
}
_BINARY = {
    "Add": ("add", NUMBERS),
    "And": ("and", BOOLS),
    "Div": ("div", NUMBERS),
    "Equal": ("equal", TENSOR_DTYPES),
    "Less": ("less", NUMBERS),
    "LessOrEqual": ("less_or_equal", NUMBERS),
    "Mul": ("mul", NUMBERS),
    "Or": ("or", BOOLS),
    "Sub": ("sub", NUMBERS),
}
_WITH_ALPHA = {
    "Celu": ("celu", 1.0),
    "Elu": ("elu", 1.0),
    "LeakyRelu": ("leaky_relu", 0.01),
    "ThresholdedRelu": ("thresholded_relu", 1.0),
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_or_equal"}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add"}


@converts(*_UNARY)
def convert_unary(g: GraphBuilder, node: OnnxNode) -> Value:
    function, dtypes = _UNARY[node.op_type]
    return g.apply(function, require_dtype(node.input(), dtypes))


def _operands(g: GraphBuilder, node: OnnxNode, dtypes: tuple[DType, ...]) -> tuple[Value, Value]:
    a = require_dtype(node.input(0), dtypes)
    b = node.input(1)
    if node.opset >= 7:
        return a, b
    # Before opset 7, the second operand may line up with the first from `axis` on.
    if node.flag("broadcast") and node.has("axis") and b.type.size != 1:
        trailing = len(a.shape) - normalize_axis(node.integer("axis"), len(a.shape)) - len(b.shape)
        require(trailing >= 0, f"{b.type} does not fit {a.type} from axis {node.integer('axis')}")
        b = g.reshape(b, (*b.shape, *[1] * trailing))
    node.ignore("axis")
    return a, b


@converts(*_BINARY)
def convert_binary(g: GraphBuilder, node: OnnxNode) -> Value:
    function, dtypes = _BINARY[node.op_type]
    return g.apply(function, *_operands(g, node, dtypes))


@converts(*_MIRRORED)
def convert_mirrored_comparison(g: GraphBuilder, node: OnnxNode) -> Value:
    a, b = _operands(g, node, NUMBERS)
    return g.apply(_MIRRORED[node.op_type], b, a)


@converts("Pow")
def convert_power(g: GraphBuilder, node: OnnxNode) -> Value:
    x, exponent = _operands(g, node, NUMBERS)
    return power(g, x, require_dtype(exponent, NUMBERS))


@converts("Mod")
def convert_mod(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.apply("remainder" if node.flag("fmod") else "modulo", *_operands(g, node, NUMBERS))


@converts("IsInf")
def convert_is_inf(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    positive = node.flag("detect_positive", True)
    negative = node.flag("detect_negative", True)
    if positive and negative:
        return g.apply("equal", g.apply("abs", x), math.inf)
    if positive or negative:
        return g.apply("equal", x, math.inf if positive else -math.inf)
    return g.apply("equal", x, math.nan)  # false everywhere


@converts("Xor")
def convert_xor(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.apply("not", g.apply("equal", *_operands(g, node, BOOLS)))


@converts(*_VARIADIC)
def convert_variadic(g: GraphBuilder, node: OnnxNode) -> Value:
    operands = [require_dtype(value, NUMBERS) for value in node.all_inputs()]
    return reduce(lambda a, b: g.apply(_VARIADIC[node.op_type], a, b), operands)


@converts("Mean")
def convert_mean(g: GraphBuilder, node: OnnxNode) -> Value:
    operands = [require_dtype(value, FLOATS) for value in node.all_inputs()]
    return g.apply("div", reduce(lambda a, b: g.apply("add", a, b), operands), len(operands))


@converts("Where")
def convert_where(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.apply("where", require_dtype(node.input(0), BOOLS), node.input(1), node.input(2))


@converts(*_WITH_ALPHA)
def convert_activation_with_alpha(g: GraphBuilder, node: OnnxNode) -> Value:
    function, default = _WITH_ALPHA[node.op_type]
    return g.apply(function, require_dtype(node.input(), FLOATS), node.real("alpha", default))


@converts("Selu")
def convert_selu(g: GraphBuilder, node: OnnxNode) -> Value:
    elu = g.apply("elu", require_dtype(node.input(), FLOATS), node.real("alpha", 1.67326319217681884765625))
    return g.apply("mul", elu, node.real("gamma", 1.05070102214813232421875))


@converts("Gelu")
def convert_gelu(g: GraphBuilder, node: OnnxNode) -> Value:
    is_exact = node.choice("approximate", ("none", "tanh")) == "none"
    return g.apply("gelu" if is_exact else "gelu_tanh", require_dtype(node.input(), FLOATS))


@converts("Swish", "com.microsoft.QuickGelu")
def convert_swish(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    alpha = node.real("alpha", 1 if node.op_type == "Swish" else 1.702)
    return swish(g, x, alpha)


@converts("Shrink")
def convert_shrink(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), NUMBERS)
    real = x if x.dtype in FLOATS else g.cast(x, FLOAT64)
    return g.cast(g.apply("shrink", real, node.real("lambd", 0.5), node.real("bias", 0)), x.dtype)


@converts("PRelu")
def convert_prelu(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), NUMBERS)
    slope = node.input(1)
    if node.opset < 7 and len(slope.shape) == 1 and slope.shape == x.shape[1:2]:
        slope = g.per_channel(slope, x, "slope")
    slope = g.fitted(slope, x.shape, f"the slope {slope.type} is larger than the input {x.type}, or does not fit it")
    return g.apply("leaky_relu", x, slope)


@converts("HardSigmoid")
def convert_hard_sigmoid(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    return g.apply("hard_sigmoid", x, node.real("alpha", 0.2), node.real("beta", 0.5))


@converts("Clip")
def convert_clip(g: GraphBuilder, node: OnnxNode) -> Value:
    """A bound that is left out is the most extreme finite value, so infinity never gets through it."""
    x = require_dtype(node.input(), FLOATS if node.opset < 11 else NUMBERS)
    if node.opset < 11:
        largest = FLOAT32.max  # attributes are float32, whatever the input's type
        return g.apply("clip", x, node.real("min", -largest), node.real("max", largest))
    dtype = node.declared_type(0)
    limits = (dtype.min, dtype.max)
    given = (node.optional(1), node.optional(2))
    bounds = [limit if bound is None else g.reshape(bound, ()) for bound, limit in zip(given, limits)]
    return g.apply("clip", x, *bounds)


@converts("Cast", "CastLike")
def convert_cast(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    node.ignore("saturate", "round_mode")  # these apply only to 8-bit floats
    dtype = node.declared_type(1) if node.op_type == "CastLike" else node.dtype("to", "the result", also=NIBBLES)
    if dtype in NIBBLES:
        return [to_nibbles(g, node.input(), dtype)]
    return [with_own_dtype(g.cast(node.input(), dtype))]


@converts("Identity")
def convert_identity(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    return [node.item()]


@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def convert_bitwise(g: GraphBuilder, node: OnnxNode) -> Value:
    function = node.op_type.removeprefix("Bitwise").lower()
    x = require_dtype(node.input(), INTEGERS)
    return g.apply(function, x) if function == "not" else g.apply(function, x, node.input(1))


@converts("BitShift")
def convert_bit_shift(g: GraphBuilder, node: OnnxNode) -> Value:
    direction = node.text("direction")
    if direction not in ("LEFT", "RIGHT"):
        raise invalid(f"the direction must be LEFT or RIGHT, not {direction!r}")
    return g.apply(f"shift_{direction.lower()}", require_dtype(node.input(0), INTEGERS), node.input(1))


@converts("BitCast")
def convert_bit_cast(g: GraphBuilder, node: OnnxNode) -> Value:
    source = node.declared_type(0)
    dtype = node.dtype("to", "the result")
    if source.bits != dtype.bits:
        raise invalid(f"{source} and {dtype} differ in width")
    if BOOL in (source, dtype):
        return g.cast(node.input(), dtype)
    return g.apply(f"bits_as_{dtype}", g.cast(node.input(), source))
