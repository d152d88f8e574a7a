"""Arithmetic, comparisons, activations and casts."""

import math
from functools import reduce

import numpy as np

from strop.frontend.context import NodeContext, normalize_axis
from strop.frontend.converters.registry import BOOLS, FLOAT32, FLOATS, NUMBERS, converts, typed
from strop.frontend.refusals import unsupported
from strop.frontend.tensors import read_dtype
from strop.graph.graph import Value
from strop.ops.base import require
from strop.ops.elementwise import DTYPES

_UNARY = {
    "Abs": ("abs", NUMBERS),
    "Ceil": ("ceil", FLOATS),
    "Erf": ("erf", FLOAT32),
    "Exp": ("exp", FLOAT32),
    "Floor": ("floor", FLOATS),
    "HardSwish": ("hard_swish", FLOATS),
    "Neg": ("neg", NUMBERS),
    "Not": ("not", BOOLS),
    "Reciprocal": ("reciprocal", FLOATS),
    "Relu": ("relu", NUMBERS),
    "Round": ("round", FLOATS),
    "Sigmoid": ("sigmoid", FLOAT32),
    "Sqrt": ("sqrt", FLOATS),
    "Tanh": ("tanh", FLOAT32),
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


@converts("LeakyRelu")
def leaky_relu(node: NodeContext) -> Value:
    return node.apply("leaky_relu", typed(node.input(), FLOATS), node.real("alpha", 0.01))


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
    x = typed(node.input(), FLOATS if node.opset < 11 else NUMBERS)
    if node.opset < 11:
        return node.apply("clip", x, node.real("min", -math.inf), node.real("max", math.inf))
    limits = (-math.inf, math.inf) if x.dtype in FLOATS else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    given = (node.optional(1), node.optional(2))
    bounds = [limit if bound is None else node.reshape(bound, ()) for bound, limit in zip(given, limits)]
    return node.apply("clip", x, *bounds)


@converts("Cast", "CastLike")
def cast(node: NodeContext) -> Value:
    node.ignore("saturate", "round_mode")  # these apply only to 8-bit floats
    if node.op_type == "CastLike":
        return node.cast(node.input(0), node.input(1).dtype)
    return node.cast(node.input(), read_dtype(node.integer("to"), "the result"))


@converts("Identity")
def identity(node: NodeContext) -> Value:
    return node.input()


@converts("Dropout")
def dropout(node: NodeContext) -> Value:
    if node.opset < 7 and not node.flag("is_test"):
        raise unsupported("training (is_test=0)", "Export the model in inference mode")
    if node.optional(2) is not None and node.known(2, "training_mode").any():
        raise unsupported("training (training_mode=1)", "Export the model in inference mode")
    # The ratio, an attribute or an input, matters only in training.
    node.ignore("ratio", "seed")
    node.optional(1)
    return node.input()
