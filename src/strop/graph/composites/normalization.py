"""Normalisations. Most are the operator `Normalize`, followed by a scale and a bias."""

import math
from typing import Literal

from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.composites.arithmetic import norm, raised
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64
from strop.ir.sizes import equals, range_of
from strop.ir.tensor import Shape
from strop.ops import Normalize, Pad, Reduce
from strop.ops.base import require, require_equal


def scale_and_shift(g: GraphBuilder, x: Value, scale: Value, bias: Value | None) -> Value:
    problem = f"the scale or the bias cannot be broadcast to the input {x.type}"
    y = g.apply("mul", x, g.fitted(scale, x.shape, problem))
    return y if bias is None else g.apply("add", y, g.fitted(bias, x.shape, problem))


def layer_norm(
    g: GraphBuilder, x: Value, op: Normalize, scale: Value, bias: Value | None, in_double: bool = False
) -> Value:
    """Normalise, scale and shift. An `op` that is not `centred` makes it RMS normalisation.

    The result has the dtype of `scale`. With `in_double`, the statistics are computed in float64.
    """
    precise = g.cast(x, FLOAT64) if in_double else x
    return scale_and_shift(g, g.cast(g.emit(op, precise), scale.dtype), scale, bias)


def statistics(g: GraphBuilder, x: Value, op: Normalize) -> tuple[Value, Value]:
    """Return the mean and the inverse standard deviation that `op` uses."""
    mean = g.emit(Reduce("mean", op.axes), x)
    variance = _mean_square(g, g.apply("sub", x, mean) if op.centred else x, op.axes)
    return mean, g.apply("reciprocal", g.apply("sqrt", g.apply("add", variance, op.epsilon)))


def _mean_square(g: GraphBuilder, x: Value, axes: Shape) -> Value:
    return g.emit(Reduce("mean", axes), g.apply("mul", x, x))


def instance_norm(g: GraphBuilder, x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    """Normalise each channel of each sample of (batch, channels, *spatial)."""
    require(len(x.shape) > 2, f"the input {x.type} has no spatial axes")
    y = g.emit(Normalize(tuple(range(2, len(x.shape))), epsilon), x)
    return scale_and_shift(g, y, g.per_channel(scale, x, "scale"), g.per_channel(bias, x, "bias"))


def group_norm(
    g: GraphBuilder,
    x: Value,
    groups: int,
    scale: Value,
    bias: Value,
    epsilon: float,
    each: Literal["channel", "group"] = "channel",
    in_double: bool = False,
) -> Value:
    """Normalise groups of channels of (batch, channels, *spatial). The scale and bias have a value for `each`."""
    fits = len(x.shape) >= 2 and groups > 0 and equals(x.shape[1] % groups, 0)
    require(fits, f"the channels of {x.type} cannot be divided into {groups} groups")
    batch, channels, *spatial = x.shape
    count = groups if each == "group" else channels

    def by_group(values: Value, role: str) -> Value:
        require_equal(values.shape, (count,), f"the {role} {values.type} needs one value for each {each} of {x.type}")
        return g.reshape(values, (1, groups, count // groups, *[1] * len(spatial)))

    grouped = g.reshape(x, (batch, groups, channels // groups, *spatial))
    op = Normalize(tuple(range(2, len(grouped.shape))), epsilon)
    precise = g.cast(grouped, FLOAT64) if in_double else grouped
    y = g.cast(g.emit(op, precise), x.dtype)
    return g.reshape(scale_and_shift(g, y, by_group(scale, "scale"), by_group(bias, "bias")), x.shape)


def batch_norm(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float,
    per_element: bool = False,
) -> Value:
    """Normalise by stored statistics, as one product and one sum, which a pass can fold into a layer's weights.

    The four parameters have a value for each channel. With `per_element`, they may have the shape of a whole sample.
    """

    def shaped(values: Value, role: str) -> Value:
        values = g.cast(values, x.dtype)
        if per_element and len(values.shape) == len(x.shape) - 1:
            require_equal(values.shape, x.shape[1:], f"the {role} {values.type} does not fit a sample of {x.type}")
            return g.reshape(values, (1, *values.shape))
        return g.per_channel(values, x, role)

    deviation = g.apply("sqrt", g.apply("add", shaped(variance, "variance"), epsilon))
    factor = g.apply("div", shaped(scale, "scale"), deviation)
    shift = g.apply("sub", shaped(bias, "bias"), g.apply("mul", shaped(mean, "mean"), factor))
    return g.apply("add", g.apply("mul", x, factor), shift)


def mean_variance_norm(g: GraphBuilder, x: Value, axes: Shape, epsilon: float) -> Value:
    """Return `(x - mean) / (deviation + epsilon)`. `Normalize` differs: it adds epsilon under the root."""
    centred = g.apply("sub", x, g.emit(Reduce("mean", axes), x))
    deviation = g.apply("sqrt", _mean_square(g, centred, axes))
    return g.apply("div", centred, g.apply("add", deviation, epsilon))


def unit_norm(g: GraphBuilder, x: Value, axis: int, order: int) -> Value:
    """Divide each vector along an axis by its norm. A vector of zeros stays so."""
    length = norm(g, x, (axis,), order)
    divisor = g.apply("where", g.apply("equal", length, 0), g.scalar(math.inf, x.dtype), length)
    return g.apply("div", x, divisor)


def local_response_norm(g: GraphBuilder, x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Return `x / (bias + alpha * mean(x ** 2)) ** beta`, where the mean is over a window of `size` channels."""
    rank = len(x.shape)
    require(rank >= 2 and size > 0, f"a window of {size} channels does not fit {x.type}")
    channels = x.shape[1]
    _, most_channels = range_of(channels)
    before = min((size - 1) // 2, most_channels)
    after = min(size // 2, most_channels)
    pads = (0, before, *[0] * (rank - 1), after, *[0] * (rank - 2))
    squares = g.emit(Pad(pads), g.apply("mul", x, x), g.scalar(0, x.dtype))
    total, *others = (g.slice(squares, {1: AxisRange(at, channels)}) for at in range(before + after + 1))
    for other in others:
        total = g.apply("add", total, other)
    base = g.apply("add", g.apply("mul", total, alpha / size), bias)
    if beta == 0.75:  # the usual value, for which two roots are far quicker than a power
        root = g.apply("sqrt", base)
        return g.apply("div", x, g.apply("mul", root, g.apply("sqrt", root)))
    return g.apply("div", x, raised(g, base, beta))
