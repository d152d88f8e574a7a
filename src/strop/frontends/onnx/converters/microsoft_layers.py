"""What ONNX Runtime's optimisers fuse, taken apart again so that Strop's own fusion sees plain operators."""

from strop.frontends.onnx.converters.indexing import checked_indices
from strop.frontends.onnx.converters.matrices import convert_gemm, times_attribute
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.converters.windows import convert_conv
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, AxisRange, GraphBuilder, require_dtype
from strop.graph.composites.arithmetic import add_bias
from strop.graph.composites.normalization import scale_and_shift, statistics
from strop.graph.graph import Value
from strop.ir.dtypes import INT32
from strop.ops import Gather, Normalize, Reduce
from strop.ops.base import require

# Each one's function, and how many parameters it takes.
_ACTIVATIONS = {
    "": ("identity", 0),
    "Clip": ("clip", 2),
    "Elu": ("elu", 1),
    "HardSigmoid": ("hard_sigmoid", 2),
    "HardSwish": ("hard_swish", 0),
    "LeakyRelu": ("leaky_relu", 1),
    "Relu": ("relu", 0),
    "Sigmoid": ("sigmoid", 0),
    "Softplus": ("softplus", 0),
    "Softsign": ("softsign", 0),
    "Tanh": ("tanh", 0),
    "ThresholdedRelu": ("thresholded_relu", 1),
}


def _activated(g: GraphBuilder, node: OnnxNode, x: Value, parameters: tuple[float, ...]) -> Value:
    name = node.choice("activation", tuple(_ACTIVATIONS))
    function, count = _ACTIVATIONS[name]
    if len(parameters) < count:
        raise invalid(f"the activation {name} needs {count} parameters")
    return g.apply(function, x, *parameters[:count]) if name else x


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def convert_gelu(g: GraphBuilder, node: OnnxNode) -> Value:
    x = add_bias(g, require_dtype(node.input(0), FLOATS), node.optional(1))
    return g.apply("gelu_tanh" if node.op_type == "FastGelu" else "gelu", x)


@converts("com.microsoft.FusedMatMul")
def convert_fused_matmul(g: GraphBuilder, node: OnnxNode) -> Value:
    def operand(position: int, letter: str) -> Value:
        x = require_dtype(node.input(position), FLOATS)
        if node.flag(f"transBatch{letter}"):
            rank = len(x.shape)
            require(rank >= 3, f"{x.type} has no batch axes to transpose")
            x = g.transpose(x, (*range(1, rank - 1), 0, rank - 1))
        return g.transpose_matrices(x) if node.flag(f"trans{letter}") else x

    return times_attribute(g, node, g.matmul(operand(0, "A"), operand(1, "B")), "alpha")


@converts("com.microsoft.FusedGemm")
def convert_fused_gemm(g: GraphBuilder, node: OnnxNode) -> Value:
    if node.has("activation_beta") and not node.has("activation_alpha"):
        raise invalid("it has activation_beta but no activation_alpha")
    parameters = tuple(node.real(name) for name in ("activation_alpha", "activation_beta") if node.has(name))
    return _activated(g, node, convert_gemm(g, node), parameters)


@converts("com.microsoft.FusedConv")
def convert_fused_conv(g: GraphBuilder, node: OnnxNode) -> Value:
    return _activated(
        g, node, add_bias(g, convert_conv(g, node), node.optional(3)), node.reals("activation_params", ())
    )


def _last_axis(node: OnnxNode, x: Value, centred: bool = True) -> Normalize:
    return Normalize((len(require_dtype(x, FLOATS).shape) - 1,), node.real("epsilon", 1e-12), centred)


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def convert_skip_layer_normalization(g: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    centred = node.op_type == "SkipLayerNormalization"
    biased = add_bias(g, node.input(0), node.optional(4 if centred else 3))
    total = add_bias(g, biased, node.optional(1))
    op = _last_axis(node, total, centred)
    y = scale_and_shift(g, g.emit(op, total), node.input(2), node.optional(3) if centred else None)
    mean, inverse = statistics(g, total, op) if {1, 2} & {*node.wanted} else (None, None)
    return [y, mean if centred else None, inverse, total]


@converts("com.microsoft.EmbedLayerNormalization")
def convert_embed_layer_normalization(g: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    def rows(table: int, indices: int) -> Value:
        return g.emit(Gather(0), node.input(table), checked_indices(g, node, indices, node.input(table).shape[0]))

    require(len(node.input(0).shape) == 2, f"the ids {node.input(0).type} must be (batch, sequence)")
    batch, sequence = node.input(0).shape
    if node.optional(8) is None:
        require(sequence <= node.input(3).shape[0], f"{node.input(3).type} has fewer than {sequence} positions")
        places = g.slice(node.input(3), {0: AxisRange(0, sequence)})
    else:
        places = rows(3, 8)
    total = g.apply("add", rows(2, 0), places)
    if node.optional(1) is not None:
        total = g.apply("add", total, rows(4, 1))
    y = scale_and_shift(g, g.emit(_last_axis(node, total), total), node.input(5), node.input(6))

    lengths = g.broadcast(g.scalar(0, INT32), (batch,))
    mask = node.optional(7)
    if mask is not None:
        ones = g.cast(g.apply("equal", mask, 1), INT32)
        lengths = g.reshape(g.emit(Reduce("sum", (1,)), ones), (batch,))
    return [y, lengths if node.integer("mask_index_type", 1) else None, total]
