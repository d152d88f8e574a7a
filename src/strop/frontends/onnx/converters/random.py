"""Operators that draw random numbers."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts, with_own_dtype
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, GraphBuilder, ModelValue, computed_dtype, require_dtype
from strop.graph.composites.control import branch, flag
from strop.graph.composites.random import bernoulli, dropout, multinomial, normal, uniform
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from strop.ops import Expand


def _seed(node: OnnxNode) -> int | None:
    """ONNX stores the seeds of these operators as floats. Their bits tell any two apart."""
    return int(np.float32(node.real("seed")).view(np.uint32)) if node.has("seed") else None


def _dtype_like_input(node: OnnxNode) -> DType:
    return node.dtype("dtype", "its output") if node.has("dtype") else node.declared_type(0)


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def convert_random(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    if node.op_type.endswith("Like"):
        shape = node.input().shape
        dtype = _dtype_like_input(node)
    else:
        shape = node.ints("shape")
        dtype = node.dtype("dtype", "its output", TensorProto.FLOAT)
        g.require_sizes(shape, f"shape {list(shape)} has a negative size")
    if not dtype.is_float:
        raise invalid(f"its output must hold floats, not {dtype}")

    if node.op_type.startswith("RandomNormal"):
        standard = normal(g, shape, computed_dtype(dtype), _seed(node))
        result = g.apply("add", g.apply("mul", standard, node.real("scale", 1.0)), node.real("mean", 0.0))
        return [ModelValue(result, dtype)]
    low = node.real("low", 0.0)
    high = node.real("high", 1.0)
    share = uniform(g, shape, computed_dtype(dtype), _seed(node))
    result = g.apply("add", g.apply("mul", share, high - low), low)
    if low < high <= dtype.max:  # rounding could reach the end, which is not in the range
        number = dtype.numpy.type
        result = g.apply("min", result, float(np.nextafter(number(high), number(-np.inf))))
    return [ModelValue(result, dtype)]


@converts("Bernoulli")
def convert_bernoulli(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    dtype = _dtype_like_input(node)
    drawn = bernoulli(g, require_dtype(node.input(), FLOATS), _seed(node))
    return [ModelValue(g.cast(drawn, computed_dtype(dtype)), dtype)]


@converts("Multinomial")
def convert_multinomial(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    logits = require_dtype(node.input(), FLOATS)
    samples = node.integer("sample_size", 1)
    dtype = node.dtype("dtype", "its output", TensorProto.INT32)
    if len(logits.shape) != 2:
        raise invalid(f"its input must be a matrix, not {logits.type}")
    if samples < 0:
        raise invalid(f"its sample_size is {samples}")
    if dtype not in (INT32, INT64):
        raise invalid(f"its output must be int32 or int64, not {dtype}")
    return [with_own_dtype(g.cast(multinomial(g, logits, samples, _seed(node)), dtype))]


@converts("Dropout")
def convert_dropout(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    if node.opset < 7 and not node.flag("is_test"):
        raise unsupported("training (is_test=0)", "Export the model in inference mode")
    node.ignore("ratio")  # an attribute only before there was a training mode
    seed = node.integer("seed") if node.has("seed") else None
    x = node.input()
    ratio = _dropped_share(g, node)
    count = 2 if 1 in node.wanted else 1

    def keep_all(inner: GraphBuilder) -> list[Value]:
        kept = inner.constant(np.ones((), BOOL if node.opset >= 10 else x.dtype))
        return [x, inner.emit(Expand(x.shape), kept)] if 1 in node.wanted else [x]

    if ratio is None:
        return keep_all(g)

    def drop_some(inner: GraphBuilder) -> Sequence[Value]:
        return dropout(inner, inner.capture(require_dtype(x, FLOATS)), inner.capture(ratio), seed)[:count]

    # A run in inference mode draws nothing.
    return branch(g, flag(g, g.apply("equal", ratio, 0)), keep_all, drop_some)


def _dropped_share(g: GraphBuilder, node: OnnxNode) -> Value | None:
    """Return the ratio as a scalar, which is 0 outside training, or None if it is 0 in every run."""
    ratio = node.optional(1) or g.scalar(0.5, FLOAT32)
    is_training = node.optional(2) or g.scalar(False, BOOL)
    for factor in map(g.contents, (is_training, ratio)):
        if factor is not None and not factor.any():
            return None
    ratio = g.reshape(require_dtype(ratio, FLOATS), ())
    return g.apply("where", g.reshape(g.cast(is_training, BOOL), ()), ratio, g.scalar(0, ratio.dtype))
