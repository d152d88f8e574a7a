"""How large the sum of a quantised row can be. That tells whether a product of open length fits in int32."""

import math

from strop.graph.graph import Constant, Node, Value
from strop.graph.magnitudes import MARGIN
from strop.graph.patterns import function_of
from strop.graph.quantized.nodes import Quantized, is_same, is_usual_scale
from strop.ops import Reshape, Softmax


def greatest_row_total(x: Quantized) -> float:
    """Return a bound for the sum of `abs(integers - zero)` along the last axis that holds for any length, or infinity.

    A softmax has one: its values add up to 1, and rounding at most doubles each. So attention's second product fits.
    """
    rounding = _before_row_views(x.integers)
    if not isinstance(rounding, Node) or function_of(rounding) != "quantize":
        return math.inf
    values, scale, zero = rounding.inputs
    softmax = _before_row_views(values)
    if not isinstance(softmax, Node) or softmax.op != Softmax((len(softmax.shape) - 1,)):
        return math.inf
    if not isinstance(scale, Constant) or not is_usual_scale(scale) or not is_same(zero, x.zero):
        return math.inf
    return 2 / float(scale.array.min()) / MARGIN


def _before_row_views(value: Value) -> Value:
    """Go back over the reshapes that keep the last axis."""
    while isinstance(value, Node) and isinstance(value.op, Reshape) and value.inputs[0].shape[-1:] == value.shape[-1:]:
        (value,) = value.inputs
    return value
