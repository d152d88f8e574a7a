"""How large a value can be, as far as types and constants tell."""

import math

import numpy as np

from strop.graph.graph import Constant, Node, Value
from strop.graph.patterns import function_of
from strop.ir.dtypes import INT32

_DEEPEST = 8  # nodes that are followed back
MARGIN = 0.99  # for the rounding of each operation on the way
_NO_LARGER = frozenset({"to_float32", "neg", "abs", "relu", "min", "max", "clip"})  # than their largest operand


def fits_int32(value: Value) -> bool:
    """Whether a float is sure to be a number in the range of int32, as sums are after a scale below 1."""
    return _magnitude(value, _DEEPEST) < MARGIN * INT32.max


def _magnitude(value: Value, depth: int) -> float:
    """Return a bound, or infinity if the value may be NaN or is not known."""
    if value.dtype.is_integer:
        return max(value.dtype.max, -value.dtype.min)
    if isinstance(value, Constant):
        largest = float(np.abs(value.array).max(initial=0))
        return math.inf if math.isnan(largest) else largest
    function = function_of(value)
    if not isinstance(value, Node) or not depth or function not in (*_NO_LARGER, "add", "sub", "mul", "dequantize"):
        return math.inf
    sizes = [_magnitude(x, depth - 1) for x in value.inputs]
    if function == "dequantize":
        integers, scale, zero = sizes
        size = (integers + zero) * scale
    elif function == "mul":
        size = math.prod(sizes)
    else:
        size = max(sizes) if function in _NO_LARGER else sum(sizes)
    return size if size < value.dtype.max else math.inf  # also for NaN, which 0 times infinity gives
