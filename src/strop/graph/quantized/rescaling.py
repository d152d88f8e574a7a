"""Fold the constants between integer sums and their next quantisation into one factor.

quantize(relu(float(sums) * scale + bias), step, 0)  ->  round_to(float(sums + bias / scale) * (scale / step), 0)

So no kernel divides, and a ReLU or a clip is often the rounding's own saturation.
"""

from collections.abc import Container

import numpy as np

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import function_of, matches
from strop.graph.quantized.nodes import NodeMaker, is_usual_scale, number, quantized, rewrite_with_readers
from strop.graph.quantized.products import LONGEST_SUM, depth_of
from strop.ir.dtypes import FLOAT32, INT32
from strop.ir.loops import Array
from strop.ir.sizes import nominal, surely
from strop.ops import Elementwise, Normalize, Softmax
from strop.ops.integer_products import IntegerProduct

_LARGEST_BIAS = 1 << 20  # a larger one has lost digits as a float32
_WHOLE = 4  # roundings of float32 by which a quantised bias may miss a whole number
_LARGEST_QUOTIENT = FLOAT32.max / 2**INT32.bits  # times any int32, it is finite
_DEEPEST = 8  # nodes through which a division moves

# Functions of which `f(x) / c` is `f(x / c)` for a positive `c`, with how many of their first inputs are divided.
_SCALING = {"add": 2, "sub": 2, "max": 2, "min": 2, "clip": 3, "neg": 1, "abs": 1, "relu": 1, "leaky_relu": 1, "div": 1}


def fold_scales(graph: Graph) -> Graph:
    def rule(node: Node, shared: Container[Value]) -> Value:
        if function_of(node) == "add":
            return _with_integer_bias(node, shared) or node
        if function_of(node) == "quantize":
            node = _without_division(node, shared) or node
        if function_of(node) in ("quantize", "round_to"):
            node = _without_clamp(node)
        return _by_reciprocal(node) if function_of(node) == "quantize" else node

    return rewrite_with_readers(graph, rule)


def _with_integer_bias(node: Node, shared: Container[Value]) -> Node | None:
    """Add a bias to the sums, if it is a whole number of their steps, as quantisers make it."""
    for match in matches(("add", ("mul", ("to_float32", "sums"), "scale"), "bias"), node):
        sums, scale, bias = (match.values[name] for name in ("sums", "scale", "bias"))
        if not _has_room(sums) or any(part in shared for part in match.nodes[1:]):
            continue
        if not isinstance(scale, Constant) or not isinstance(bias, Constant) or not is_usual_scale(scale):
            continue
        steps = bias.array.astype(np.float64) / scale.array
        if not np.all(np.abs(steps) <= _LARGEST_BIAS):
            continue
        whole = np.rint(steps)
        if np.allclose(steps, whole, rtol=_WHOLE * bias.dtype.epsilon / 2, atol=0):
            make = NodeMaker(match.origins)
            biased = make.apply("add", sums, Constant.of(np.asarray(whole, INT32)))
            return make.apply("mul", make.cast(biased, node.dtype), scale)
    return None


def _has_room(sums: Value) -> bool:
    """Whether it is a product so short that a bias cannot make its int32 sums wrap."""
    if not isinstance(sums, Node):
        return False
    if function_of(sums) == "multiply_add":  # the correction for a zero point
        return _has_room(sums.inputs[-1])
    return isinstance(sums.op, IntegerProduct) and surely(depth_of(sums) <= LONGEST_SUM)


def _without_division(node: Node, shared: Container[Value]) -> Node | None:
    x, scale, zero = node.inputs
    if not isinstance(scale, Constant) or not is_usual_scale(scale):
        return None
    if not _comes_from_integers(x, _DEEPEST) and not is_normalised(x):
        return None
    divided = _divided(x, scale.array, shared, _DEEPEST)
    return NodeMaker(node.origins).apply("round_to", divided, zero) if divided else None


def _by_reciprocal(node: Node) -> Node:
    """Multiply in the place of dividing, where a normalised value has no constant to take the scale."""
    x, scale, zero = node.inputs
    if not isinstance(scale, Constant) or not is_usual_scale(scale) or not is_normalised(x):
        return node
    make = NodeMaker(node.origins)
    return make.apply("round_to", make.apply("mul", x, Constant.of(np.asarray(1 / scale.array))), zero)


def is_normalised(value: Value, depth: int = _DEEPEST) -> bool:
    """Whether each element depends on a sum of floats along its row. No two engines agree on its last bits."""
    if not isinstance(value, Node) or not depth:
        return False
    if not isinstance(value.op, Elementwise) or not value.dtype.is_float:
        return isinstance(value.op, Normalize | Softmax)
    has_statistic = any(function_of(x) in ("sum", "mean") and x.shape != value.shape for x in value.inputs)
    return has_statistic or any(is_normalised(x, depth - 1) for x in value.inputs)


def _comes_from_integers(value: Value, depth: int) -> bool:
    """Other values keep their division, which decides how they round where they lie half way between two steps."""
    if not isinstance(value, Node) or not isinstance(value.op, Elementwise) or not depth:
        return False
    if function_of(value) in ("dequantize", "to_float32"):
        return value.inputs[0].dtype.is_integer
    return any(_comes_from_integers(x, depth - 1) for x in value.inputs)


def _divided(value: Value, divisor: Array, shared: Container[Value], depth: int) -> Value | None:
    """Return `value / divisor` with only constants changed, if that is possible."""
    if isinstance(value, Constant):
        with np.errstate(all="ignore"):
            quotient = np.asarray(value.array / divisor)
        may_overflow = np.any(np.isfinite(value.array) & (np.abs(quotient) > _LARGEST_QUOTIENT))
        return None if may_overflow else Constant.of(quotient)
    if not isinstance(value, Node) or not depth:
        return None
    for positions in _ways_to_divide(value, shared):
        operands = [
            _divided(x, divisor, shared, depth - 1) if position in positions else x
            for position, x in enumerate(value.inputs)
        ]
        if all(operands):
            return Node.of(value.op, filter(None, operands), value.origins)
    return None


def _ways_to_divide(node: Node, shared: Container[Value]) -> list[Container[int]]:
    """Return each set of inputs whose division divides the node, the cheapest first."""
    if quantized(node):  # by its scale, even if it is shared, since each of its readers computes it anyway
        return [{1}]
    if node in shared or not isinstance(node.op, Elementwise):
        return []
    if node.op.function == "mul":
        left, right = (-1 if isinstance(x, Constant) else nominal(x.type.size) for x in node.inputs)
        return [{0}, {1}] if left <= right else [{1}, {0}]
    return [range(_SCALING[node.op.function])] if node.op.function in _SCALING else []


def _without_clamp(node: Node) -> Node:
    """Drop a ReLU or a clip whose bounds round to the ends of the integers' range."""
    clamp, *parameters = node.inputs
    if not isinstance(clamp, Node) or function_of(clamp) not in ("relu", "clip"):
        return node
    x, *bounds = clamp.inputs
    if function_of(clamp) == "relu":
        bounds = [number(0, x.dtype), number(np.inf, x.dtype)]
    if x.shape != clamp.shape or (function_of(node) == "quantize" and not is_usual_scale(parameters[0])):
        return node

    def rounds_to(bound: Value, end: float) -> bool:
        operands = (bound, *parameters)
        arrays = [value.array for value in operands if isinstance(value, Constant)]
        return len(arrays) == len(operands) and bool(np.all(node.op.evaluate(*arrays) == end))

    low, high = bounds
    if rounds_to(low, node.dtype.min) and rounds_to(high, node.dtype.max):
        return Node.of(node.op, (x, *parameters), (*clamp.origins, *node.origins))
    return node
