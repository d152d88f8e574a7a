"""Arithmetic, comparisons, activations and casts."""

import math
from functools import reduce

import numpy as np

from strop.frontends.onnx.context import Held, NodeContext, normalize_axis
from strop.frontends.onnx.converters.registry import BOOLS, FLOATS, INTEGERS, NUMBERS, converts, exactly, typed
from strop.frontends.onnx.refusals import unsupported
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.graph import Constant, Value
from strop.ops import Expand
from strop.ops.base import broadcast_shapes, require
from strop.ops.elementwise import DTYPES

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
    "Equal": ("equal", DTYPES),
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
def unary(node: NodeContext) -> Value:
    function, dtypes = _UNARY[node.op_type]
    return node.apply(function, typed(node.input(), dtypes))


def _operands(node: NodeContext, dtypes: tuple[str, ...]) -> tuple[Value, Value]:
    a, b = typed(node.input(0), dtypes), node.input(1)
    if node.opset >= 7:
        return a, b
    # Before opset 7, the second operand may line up with the first from `axis` on.
    if node.flag("broadcast") and node.has("axis") and b.type.size != 1:
        trailing = len(a.shape) - normalize_axis(node.integer("axis"), len(a.shape)) - len(b.shape)
        require(trailing >= 0, f"{b.type} does not fit {a.type} from axis {node.integer('axis')}")
        b = node.reshape(b, (*b.shape, *[1] * trailing))
    node.ignore("axis")
    return a, b


@converts(*_BINARY)
def binary(node: NodeContext) -> Value:
    function, dtypes = _BINARY[node.op_type]
    return node.apply(function, *_operands(node, dtypes))


@converts(*_MIRRORED)
def mirrored_comparison(node: NodeContext) -> Value:
    a, b = _operands(node, NUMBERS)
    return node.apply(_MIRRORED[node.op_type], b, a)


def _simple_power(node: NodeContext, x: Value, exponent: float) -> Value | None:
    """Powers that are cheaper as other operations. Passes look for normalisations and GELU in these forms."""
    if exponent == 1:
        return x
    if exponent in (2, 3):
        square = node.apply("mul", x, x)
        return square if exponent == 2 else node.apply("mul", square, x)
    if x.dtype not in FLOATS:
        return None
    if exponent == 0.5:
        return node.apply("sqrt", x)
    positive = _simple_power(node, x, -exponent) if exponent in (-0.5, -1) else None
    return positive and node.apply("reciprocal", positive)


def raised(node: NodeContext, x: Value, exponent: float) -> Value:
    return _simple_power(node, x, exponent) or node.apply("pow", x, exponent)


@converts("Pow")
def power(node: NodeContext) -> Value:
    x, exponent = _operands(node, NUMBERS)
    known = node.contents(exponent) if typed(exponent, NUMBERS).type.size == 1 else None
    if known is not None and (simple := _simple_power(node, x, known.item())):
        return node.reshape(simple, broadcast_shapes(x.shape, exponent.shape))
    if x.dtype == exponent.dtype or (x.dtype in INTEGERS and exponent.dtype in INTEGERS):
        return node.apply("pow", x, exponent)
    return node.cast(node.apply("pow", node.cast(x, "float64"), node.cast(exponent, "float64")), x.dtype)


@converts("Mod")
def mod(node: NodeContext) -> Value:
    return node.apply("remainder" if node.flag("fmod") else "modulo", *_operands(node, NUMBERS))


@converts("IsInf")
def is_inf(node: NodeContext) -> Value:
    x, positive, negative = (
        typed(node.input(), FLOATS),
        node.flag("detect_positive", True),
        node.flag("detect_negative", True),
    )
    if positive and negative:
        return node.apply("equal", node.apply("abs", x), math.inf)
    return node.apply("equal", x, math.inf if positive else -math.inf if negative else math.nan)


@converts("Xor")
def xor(node: NodeContext) -> Value:
    return node.apply("not", node.apply("equal", *_operands(node, BOOLS)))


@converts(*_VARIADIC)
def variadic(node: NodeContext) -> Value:
    operands = [typed(value, NUMBERS) for value in node.all_inputs()]
    return reduce(lambda a, b: node.apply(_VARIADIC[node.op_type], a, b), operands)


@converts("Mean")
def mean(node: NodeContext) -> Value:
    operands = [typed(value, FLOATS) for value in node.all_inputs()]
    return node.apply("div", reduce(lambda a, b: node.apply("add", a, b), operands), len(operands))


@converts("Where")
def where(node: NodeContext) -> Value:
    return node.apply("where", typed(node.input(0), BOOLS), node.input(1), node.input(2))


@converts(*_WITH_ALPHA)
def activation_with_alpha(node: NodeContext) -> Value:
    function, default = _WITH_ALPHA[node.op_type]
    return node.apply(function, typed(node.input(), FLOATS), node.real("alpha", default))


@converts("Selu")
def selu(node: NodeContext) -> Value:
    elu = node.apply("elu", typed(node.input(), FLOATS), node.real("alpha", 1.67326319217681884765625))
    return node.apply("mul", elu, node.real("gamma", 1.05070102214813232421875))


@converts("Gelu")
def gelu(node: NodeContext) -> Value:
    is_exact = node.choice("approximate", ("none", "tanh")) == "none"
    return node.apply("gelu" if is_exact else "gelu_tanh", typed(node.input(), FLOATS))


@converts("Swish", "com.microsoft.QuickGelu")
def swish(node: NodeContext) -> Value:
    x, alpha = typed(node.input(), FLOATS), node.real("alpha", 1 if node.op_type == "Swish" else 1.702)
    return node.apply("mul", x, node.apply("sigmoid", x if alpha == 1 else node.apply("mul", x, alpha)))


@converts("Shrink")
def shrink(node: NodeContext) -> Value:
    x = typed(node.input(), NUMBERS)
    real = x if x.dtype in FLOATS else node.cast(x, "float64")
    return node.cast(node.apply("shrink", real, node.real("lambd", 0.5), node.real("bias", 0)), x.dtype)


@converts("PRelu")
def prelu(node: NodeContext) -> Value:
    x, slope = typed(node.input(0), NUMBERS), node.input(1)
    if node.opset < 7 and len(slope.shape) == 1 and slope.shape == x.shape[1:2]:
        slope = node.per_channel(slope, x, "slope")
    result = node.apply("leaky_relu", x, slope)
    require(result.shape == x.shape, f"the slope {slope.type} is larger than the input {x.type}")
    return result


@converts("HardSigmoid")
def hard_sigmoid(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    return node.apply("hard_sigmoid", x, node.real("alpha", 0.2), node.real("beta", 0.5))


@converts("Clip")
def clip(node: NodeContext) -> Value:
    """A bound that is left out is the most extreme finite value, so infinity never gets through it."""
    x = typed(node.input(), FLOATS if node.opset < 11 else NUMBERS)
    if node.opset < 11:
        largest = float(np.finfo("float32").max)  # attributes are float32, whatever the input's type
        return node.apply("clip", x, node.real("min", -largest), node.real("max", largest))
    dtype = node.declared_type(0)
    extremes = np.finfo(dtype) if x.dtype in FLOATS else np.iinfo(dtype)
    limits = np.array([extremes.min, extremes.max], dtype).tolist()
    given = (node.optional(1), node.optional(2))
    bounds = [limit if bound is None else node.reshape(bound, ()) for bound, limit in zip(given, limits)]
    return node.apply("clip", x, *bounds)


@converts("Cast", "CastLike")
def cast(node: NodeContext) -> list[Value | Held]:
    node.ignore("saturate", "round_mode")  # these apply only to 8-bit floats
    dtype = node.declared_type(1) if node.op_type == "CastLike" else read_dtype(node.integer("to"), "the result")
    return [exactly(node.cast(node.input(), dtype))]


@converts("Identity")
def identity(node: NodeContext) -> Value:
    return node.input()


@converts("Dropout", limit="inference only, or a constant ratio of 0")
def dropout(node: NodeContext) -> list[Value | None]:
    if node.opset < 7 and not node.flag("is_test"):
        raise unsupported("training (is_test=0)", "Export the model in inference mode")
    is_training = node.optional(2) is not None and node.known(2, "training_mode").any()
    if is_training and (node.optional(1) is None or node.known(1, "ratio").any()):
        raise unsupported("training (training_mode=1)", "Export the model in inference mode")
    # The ratio, an attribute or an input, matters only in training.
    node.ignore("ratio", "seed")
    node.optional(1)
    x = node.input()
    kept = Constant.of(np.ones((), "bool" if node.opset >= 10 else x.dtype))
    return [x, node.emit(Expand(x.shape), kept) if 1 in node.wanted else None]
