"""Normalisations."""

from dataclasses import replace

from onnx import TensorProto

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, GraphBuilder, ModelValue, normalize_axes, normalize_axis, require_dtype
from strop.graph.composites.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    mean_variance_norm,
    statistics,
    unit_norm,
)
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, FLOAT64, HALF_DTYPES, DType
from strop.ops import Normalize


def _stash_type(node: OnnxNode) -> DType:
    dtype = node.dtype("stash_type", "stash_type", TensorProto.FLOAT)
    if dtype not in (*HALF_DTYPES, *FLOATS):
        raise invalid(f"stash_type must be a floating-point type, not {dtype}")
    return dtype


def _from_axis(node: OnnxNode, x: Value) -> Normalize:
    first = normalize_axis(node.integer("axis", -1), len(x.shape))
    return Normalize(tuple(range(first, len(x.shape))), node.real("epsilon", 1e-5))


def _stashed_statistics(g: GraphBuilder, node: OnnxNode, x: Value, op: Normalize) -> list[ModelValue]:
    if all(position == 0 for position in node.wanted):
        return []
    dtype = _stash_type(node)
    return [
        ModelValue(g.cast(value, FLOAT32 if dtype in HALF_DTYPES else dtype), dtype) for value in statistics(g, x, op)
    ]


@converts("LayerNormalization")
def convert_layer_normalization(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    x = require_dtype(node.input(0), FLOATS)
    op = _from_axis(node, x)
    scale = node.input(1)
    y = layer_norm(g, x, op, scale, node.optional(2), in_double=_stash_type(node) == FLOAT64)
    return [ModelValue(y, node.declared_type(1)), *_stashed_statistics(g, node, x, op)]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def convert_rms_normalization(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    x = require_dtype(node.input(0), FLOATS)
    op = replace(_from_axis(node, x), centred=False)
    scale = node.input(1)
    y = layer_norm(g, x, op, scale, None, in_double=_stash_type(node) == FLOAT64)
    return [ModelValue(y, node.declared_type(1)), *_stashed_statistics(g, node, x, op)[1:]]


@converts("InstanceNormalization")
def convert_instance_normalization(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), FLOATS)
    return instance_norm(g, x, node.input(1), node.input(2), node.real("epsilon", 1e-5))


@converts("GroupNormalization")
def convert_group_normalization(g: GraphBuilder, node: OnnxNode) -> Value:
    return group_norm(
        g,
        require_dtype(node.input(0), FLOATS),
        groups=node.integer("num_groups"),
        scale=node.input(1),
        bias=node.input(2),
        epsilon=node.real("epsilon", 1e-5),
        each="group" if node.opset < 21 else "channel",
        in_double=_stash_type(node) == FLOAT64,
    )


@converts("MeanVarianceNormalization")
def convert_mean_variance_normalization(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    axes = tuple(sorted(normalize_axes(node.ints("axes", (0, 2, 3)) or range(len(x.shape)), len(x.shape))))
    return mean_variance_norm(g, x, axes, node.real("epsilon", 1e-9))


@converts("BatchNormalization", limit="inference only")
def convert_batch_normalization(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    inference = "Export the model in inference mode"
    if node.opset < 7 and not node.flag("is_test"):
        raise unsupported("training (is_test=0)", inference)
    if node.flag("training_mode"):
        raise unsupported("training (training_mode=1)", inference)
    if any(node.outputs[1:]):
        raise unsupported("training (the outputs of running statistics)", inference)
    node.ignore("momentum")
    per_element = not node.flag("spatial", True)
    scale, bias, mean, variance = map(node.input, (1, 2, 3, 4))
    return batch_norm(g, x, scale, bias, mean, variance, node.real("epsilon", 1e-5), per_element)


@converts("LpNormalization")
def convert_lp_normalization(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    order = node.integer("p", 2)
    if order not in (1, 2):
        raise invalid(f"p must be 1 or 2, not {order}")
    return unit_norm(g, x, normalize_axis(node.integer("axis", -1), len(x.shape)), order)


@converts("LRN")
def convert_local_response_norm(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    size = node.integer("size")
    return local_response_norm(g, x, size, node.real("alpha", 1e-4), node.real("beta", 0.75), node.real("bias", 1))
