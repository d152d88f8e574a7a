"""Powers, sums with a bias, norms, and other formulas of elementwise functions and reductions."""

from math import prod
from typing import Literal

from strop.graph.builder import FLOATS, INTEGERS, GraphBuilder, ModelValue, computed_dtype
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64, INT32, DType
from strop.ir.sizes import Dim, Real, is_open, least
from strop.ir.tensor import Reducer, Shape
from strop.ops import Pad, Reduce
from strop.ops.base import broadcast_shapes, require
from strop.ops.reduction import ArgExtreme, LogPartition


def add_bias(g: GraphBuilder, x: Value, bias: Value | None) -> Value:
    """Add a bias, if there is one. It may broadcast, but must not make `x` larger."""
    if bias is None:
        return x
    return g.apply("add", x, g.fitted(bias, x.shape, f"the bias {bias.type} cannot be broadcast to {x.type}"))


def add_channel_bias(g: GraphBuilder, x: Value, bias: Value | None) -> Value:
    """Add a vector with one value for each channel, if there is one."""
    return x if bias is None else g.apply("add", x, g.per_channel(bias, x, "bias"))


def scaled(g: GraphBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.apply("mul", x, factor)


def to_nibbles(g: GraphBuilder, x: Value, dtype: DType) -> ModelValue:
    """Cast to an integer type of 4 bits. As in other casts to a narrower integer, the high bits are dropped."""
    held = g.cast(g.cast(x, INT32) if x.dtype.is_float else x, computed_dtype(dtype))
    spare_bits = held.dtype.bits - dtype.bits
    return ModelValue(g.apply("shift_right", g.apply("shift_left", held, spare_bits), spare_bits), dtype)


def inverse_root(size: Dim) -> float | Real:
    """Return `size ** -0.5`, the usual scale of attention's scores."""
    return Real.of("div", 1.0, Real.of("sqrt", size)) if is_open(size) else float(size**-0.5)


def swish(g: GraphBuilder, x: Value, slope: float = 1) -> Value:
    """Return `x * sigmoid(slope * x)`."""
    return g.apply("mul", x, g.apply("sigmoid", scaled(g, x, slope)))


def _simple_power(g: GraphBuilder, x: Value, exponent: float) -> Value | None:
    """Return a power that is cheaper as other operations. Passes look for normalisations and GELU in these forms."""
    if exponent == 1:
        return x
    if exponent in (2, 3):
        square = g.apply("mul", x, x)
        return square if exponent == 2 else g.apply("mul", square, x)
    if x.dtype not in FLOATS:
        return None
    if exponent == 0.5:
        return g.apply("sqrt", x)
    if exponent == -0.5:
        return g.apply("reciprocal", g.apply("sqrt", x))
    if exponent == -1:
        return g.apply("reciprocal", x)
    return None


def raised(g: GraphBuilder, x: Value, exponent: float) -> Value:
    """Return `x ** exponent`, for an exponent that is a Python number."""
    return _simple_power(g, x, exponent) or g.apply("pow", x, exponent)


def power(g: GraphBuilder, x: Value, exponent: Value) -> Value:
    """Return `x ** exponent` in the dtype of `x`. The exponent may have another dtype."""
    known = g.contents(exponent) if exponent.type.size == 1 else None
    simple = None if known is None else _simple_power(g, x, known.item())
    if simple:
        return g.reshape(simple, broadcast_shapes(x.shape, exponent.shape))
    if x.dtype == exponent.dtype or (x.dtype in INTEGERS and exponent.dtype in INTEGERS):
        return g.apply("pow", x, exponent)
    return g.cast(g.apply("pow", g.cast(x, FLOAT64), g.cast(exponent, FLOAT64)), x.dtype)


def reduced(g: GraphBuilder, x: Value, axes: Shape, reducer: Reducer | Literal["mean"] = "sum") -> Value:
    """Reduce ascending axes, and keep each with size 1. So do the other reductions below."""
    return g.emit(Reduce(reducer, axes), x) if axes else x


def sum_of_squares(g: GraphBuilder, x: Value, axes: Shape) -> Value:
    return reduced(g, raised(g, x, 2), axes)


def norm(g: GraphBuilder, x: Value, axes: Shape, order: int) -> Value:
    """Return `sum(abs(x) ** order) ** (1 / order)`."""
    require(order > 0, f"p must be positive, not {order}")
    is_even = order % 2 == 0
    powers = raised(g, x if is_even else g.apply("abs", x), order)
    return raised(g, reduced(g, powers, axes), 1 / order)


def log_sum(g: GraphBuilder, x: Value, axes: Shape) -> Value:
    return g.apply("log", reduced(g, x, axes))


def log_sum_exp(g: GraphBuilder, x: Value, axes: Shape) -> Value:
    largest = x.dtype.max
    peak = g.apply("clip", reduced(g, x, axes, "max"), -largest, largest)  # infinity less itself is NaN
    return g.apply("add", log_sum(g, g.apply("exp", g.apply("sub", x, peak)), axes), peak)


def log_softmax(g: GraphBuilder, x: Value, axes: Shape) -> Value:
    shifted = g.apply("sub", x, reduced(g, x, axes, "max"))
    return g.apply("sub", shifted, g.emit(LogPartition(axes), shifted))


def hardmax(g: GraphBuilder, x: Value, axes: Shape) -> Value:
    """Return 1 at the first maximum over some neighbouring axes, and 0 elsewhere."""
    if x.type.size == 0:
        return x
    before = x.shape[: axes[0]]
    count = prod(x.shape[axis] for axis in axes)
    after = x.shape[axes[-1] + 1 :]
    rows = g.reshape(x, (*before, count, *after))
    if g.facts.maybe(count < 1):  # an empty row has no maximum, so it gets one element
        pads = [0] * (2 * len(rows.shape))
        pads[len(before)] = 1 - least(count, 1)
        rows = g.emit(Pad(tuple(pads)), rows, g.scalar(0, x.dtype))
    winners = g.emit(ArgExtreme("max", len(before)), rows)
    positions = g.reshape(g.positions(count), (count, *[1] * len(after)))
    return g.reshape(g.cast(g.apply("equal", winners, positions), x.dtype), x.shape)
