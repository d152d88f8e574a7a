"""Normalisation by statistics of the input itself: `Normalize`, then a scale and a bias."""

from dataclasses import replace

from strop.frontends.onnx.context import HALF, Held, NodeContext, normalize_axes, normalize_axis
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.graph import Value
from strop.ir.expr import FLOAT
from strop.ir.tensor import Shape
from strop.ops import Normalize, Reduce
from strop.ops.base import require


def scale_and_shift(node: NodeContext, x: Value, scale: Value, bias: Value | None) -> Value:
    y = node.apply("mul", x, scale)
    y = y if bias is None else node.apply("add", y, bias)
    require(y.shape == x.shape, f"the scale or the bias is larger than the input {x.type}")
    return y


def statistics(node: NodeContext, x: Value, op: Normalize) -> tuple[Value, Value]:
    """The mean and the inverse standard deviation that `op` uses."""
    mean = node.emit(Reduce("mean", op.axes), x)
    variance = _mean_square(node, node.apply("sub", x, mean) if op.centred else x, op.axes)
    return mean, node.apply("reciprocal", node.apply("sqrt", node.apply("add", variance, op.epsilon)))


def _mean_square(node: NodeContext, x: Value, axes: Shape) -> Value:
    return node.emit(Reduce("mean", axes), node.apply("mul", x, x))


def _stash_type(node: NodeContext) -> str:
    dtype = read_dtype(node.integer("stash_type", 1), "stash_type")
    if dtype not in (HALF, *FLOATS):
        raise invalid(f"stash_type must be a floating-point type, not {dtype}")
    return dtype


def _normalized(node: NodeContext, x: Value, op: Normalize, dtype: str) -> Value:
    """Computed in the stash type or the input's, whichever is more precise."""
    precise = node.cast(x, "float64") if _stash_type(node) == "float64" else x
    return node.cast(node.emit(op, precise), dtype)


def _from_axis(node: NodeContext, x: Value) -> Normalize:
    first = normalize_axis(node.integer("axis", -1), len(x.shape))
    return Normalize(tuple(range(first, len(x.shape))), node.real("epsilon", 1e-5))


def _stashed_statistics(node: NodeContext, x: Value, op: Normalize) -> list[Held]:
    if not any(node.wanted):
        return []
    dtype = _stash_type(node)
    return [Held(node.cast(value, FLOAT if dtype == HALF else dtype), dtype) for value in statistics(node, x, op)]


@converts("LayerNormalization")
def layer_normalization(node: NodeContext) -> list[Value | Held]:
    x = typed(node.input(0), FLOATS)
    op, scale = _from_axis(node, x), node.input(1)
    y = scale_and_shift(node, _normalized(node, x, op, scale.dtype), scale, node.optional(2))
    return [Held(y, node.declared_type(1)), *_stashed_statistics(node, x, op)]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: NodeContext) -> list[Value | Held]:
    x = typed(node.input(0), FLOATS)
    op, scale = replace(_from_axis(node, x), centred=False), node.input(1)
    y = scale_and_shift(node, _normalized(node, x, op, scale.dtype), scale, None)
    return [Held(y, node.declared_type(1)), *_stashed_statistics(node, x, op)[1:]]


@converts("InstanceNormalization")
def instance_normalization(node: NodeContext) -> Value:
    x = typed(node.input(0), FLOATS)
    require(len(x.shape) > 2, f"the input {x.type} has no spatial axes")
    y = node.emit(Normalize(tuple(range(2, len(x.shape))), node.real("epsilon", 1e-5)), x)
    scale, bias = node.per_channel(node.input(1), x, "scale"), node.per_channel(node.input(2), x, "bias")
    return scale_and_shift(node, y, scale, bias)


@converts("GroupNormalization")
def group_normalization(node: NodeContext) -> Value:
    x, groups = typed(node.input(0), FLOATS), node.integer("num_groups")
    fits = len(x.shape) >= 2 and groups > 0 and x.shape[1] % groups == 0
    require(fits, f"the channels of {x.type} cannot be divided into {groups} groups")
    batch, channels, *spatial = x.shape
    grouped = node.reshape(x, (batch, groups, channels // groups, *spatial))

    def parameter(position: int, role: str) -> Value:
        values, (count, each) = node.input(position), (groups, "group") if node.opset < 21 else (channels, "channel")
        require(values.shape == (count,), f"the {role} {values.type} needs one value for each {each} of {x.type}")
        return node.reshape(values, (1, groups, count // groups, *[1] * len(spatial)))

    op = Normalize(tuple(range(2, len(grouped.shape))), node.real("epsilon", 1e-5))
    y = scale_and_shift(node, _normalized(node, grouped, op, x.dtype), parameter(1, "scale"), parameter(2, "bias"))
    return node.reshape(y, x.shape)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    axes = tuple(sorted(normalize_axes(node.ints("axes", (0, 2, 3)) or range(len(x.shape)), len(x.shape))))
    centred = node.apply("sub", x, node.emit(Reduce("mean", axes), x))
    deviation = node.apply("sqrt", _mean_square(node, centred, axes))
    # Epsilon is added after the root here, so this is not `Normalize`.
    return node.apply("div", centred, node.apply("add", deviation, node.real("epsilon", 1e-9)))
