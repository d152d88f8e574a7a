"""What ONNX Runtime's optimisers fuse, taken apart again so that Strop's own fusion sees plain operators."""

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.layers import gemm, product, scaled, transposed
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.normalization import scale_and_shift, statistics
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.converters.windows import conv
from strop.frontends.onnx.refusals import invalid
from strop.graph.graph import Constant, Value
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


def plus_optional(node: NodeContext, x: Value, position: int) -> Value:
    if (other := node.optional(position)) is None:
        return x
    total = node.apply("add", x, other)
    require(total.shape == x.shape, f"{other.type} is too large to be added to {x.type}")
    return total


def _activated(node: NodeContext, x: Value, parameters: tuple[float, ...]) -> Value:
    name = node.choice("activation", tuple(_ACTIVATIONS))
    function, count = _ACTIVATIONS[name]
    if len(parameters) < count:
        raise invalid(f"the activation {name} needs {count} parameters")
    return node.apply(function, x, *parameters[:count]) if name else x


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(node: NodeContext) -> Value:
    x = plus_optional(node, typed(node.input(0), FLOATS), 1)
    return node.apply("gelu_tanh" if node.op_type == "FastGelu" else "gelu", x)


@converts("com.microsoft.FusedMatMul")
def fused_matmul(node: NodeContext) -> Value:
    def operand(position: int, letter: str) -> Value:
        x = typed(node.input(position), FLOATS)
        if node.flag(f"transBatch{letter}"):
            rank = len(x.shape)
            require(rank >= 3, f"{x.type} has no batch axes to transpose")
            x = node.transpose(x, (*range(1, rank - 1), 0, rank - 1))
        return transposed(node, x) if node.flag(f"trans{letter}") else x

    return scaled(node, product(node, operand(0, "A"), operand(1, "B")), "alpha")


@converts("com.microsoft.FusedGemm")
def fused_gemm(node: NodeContext) -> Value:
    if node.has("activation_beta") and not node.has("activation_alpha"):
        raise invalid("it has activation_beta but no activation_alpha")
    parameters = tuple(node.real(name) for name in ("activation_alpha", "activation_beta") if node.has(name))
    return _activated(node, gemm(node), parameters)


@converts("com.microsoft.FusedConv")
def fused_conv(node: NodeContext) -> Value:
    return _activated(node, plus_optional(node, conv(node), 3), node.reals("activation_params", ()))


def _last_axis(node: NodeContext, x: Value, centred: bool = True) -> Normalize:
    return Normalize((len(typed(x, FLOATS).shape) - 1,), node.real("epsilon", 1e-12), centred)


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_normalization(node: NodeContext) -> list[Value | None]:
    centred = node.op_type == "SkipLayerNormalization"
    total = plus_optional(node, plus_optional(node, node.input(0), 4 if centred else 3), 1)
    op = _last_axis(node, total, centred)
    y = scale_and_shift(node, node.emit(op, total), node.input(2), node.optional(3) if centred else None)
    mean, inverse = statistics(node, total, op) if {1, 2} & {*node.wanted} else (None, None)
    return [y, mean if centred else None, inverse, total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(node: NodeContext) -> list[Value | None]:
    def rows(table: int, indices: int) -> Value:
        return node.emit(Gather(0), node.input(table), node.indices(indices, node.input(table).shape[0]))

    require(len(node.input(0).shape) == 2, f"the ids {node.input(0).type} must be (batch, sequence)")
    batch, sequence = node.input(0).shape
    if node.optional(8) is None:
        require(sequence <= node.input(3).shape[0], f"{node.input(3).type} has fewer than {sequence} positions")
        places = take_ranges(node, node.input(3), {0: range(sequence)})
    else:
        places = rows(3, 8)
    total = node.apply("add", rows(2, 0), places)
    if node.optional(1) is not None:
        total = node.apply("add", total, rows(4, 1))
    y = scale_and_shift(node, node.emit(_last_axis(node, total), total), node.input(5), node.input(6))

    lengths: Value = Constant.of(np.zeros(batch, np.int32))
    if (mask := node.optional(7)) is not None:
        ones = node.cast(node.apply("equal", mask, 1), "int32")
        lengths = node.reshape(node.emit(Reduce("sum", (1,)), ones), (batch,))
    return [y, lengths if node.integer("mask_index_type", 1) else None, total]
