"""ONNX Runtime's quantised matrix products. Like the standard ones, they are computed in float32."""

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.layers import product
from strop.frontends.onnx.converters.microsoft_layers import plus_optional
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.quantization import centred, dynamic_quantize_linear
from strop.frontends.onnx.converters.registry import FLOAT32, converts, typed
from strop.frontends.onnx.refusals import unsupported
from strop.graph.graph import Constant, Value
from strop.ir.expr import FLOAT
from strop.ir.loops import ceil_div
from strop.ops.base import require

_LIMIT = "computed in float32"


def _scaled_product(node: NodeContext, a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    sums = product(node, a, b)
    y = node.apply("mul", node.apply("mul", sums, a_scale), b_scale)
    require(y.shape == sums.shape, f"the scales do not fit the product {sums.type}")
    return y


@converts("com.microsoft.DynamicQuantizeMatMul", limit=_LIMIT)
def dynamic_quantize_matmul(node: NodeContext) -> Value:
    a, scale, zero = dynamic_quantize_linear(node)
    b = centred(node, node.input(1), node.optional(3))
    return plus_optional(node, _scaled_product(node, centred(node, a, zero), scale, b, node.input(2)), 4)


@converts("com.microsoft.MatMulIntegerToFloat", limit=f"{_LIMIT}; one zero point for the first input")
def matmul_integer_to_float(node: NodeContext) -> Value:
    if (zero := node.optional(4)) is not None and zero.type.size != 1:
        raise unsupported("more than one zero point for the first input")
    a, b = centred(node, node.input(0), zero), centred(node, node.input(1), node.optional(5))
    return plus_optional(node, _scaled_product(node, a, node.input(2), b, node.input(3)), 6)


def _unpacked(node: NodeContext, packed: Value, bits: int, rows: int, count: int) -> Value:
    """The first `count` fields of each row of bytes. A byte's low bits come first."""
    width = typed(packed, ("uint8",)).type.size // rows
    require(width * 8 >= count * bits, f"{packed.type} is too small for {rows} rows of {count} values")
    shifts = Constant.of(np.arange(0, 8, bits, dtype=np.uint8))
    fields = node.apply("and", node.apply("shift_right", node.reshape(packed, (rows, width, 1)), shifts), 2**bits - 1)
    return take_ranges(node, node.reshape(fields, (rows, width * 8 // bits)), {1: range(count)})


@converts("com.microsoft.MatMulNBits", limit=f"{_LIMIT}; 2, 4 or 8 bits; no prepacked weights")
def matmul_n_bits(node: NodeContext) -> Value:
    depth, columns, block, bits = (
        node.integer("K"),
        node.integer("N"),
        node.integer("block_size"),
        node.integer("bits", 4),
    )
    if bits not in (2, 4, 8):
        raise unsupported(f"bits={bits}")
    if node.flag("weight_prepacked"):
        raise unsupported("weight_prepacked=1")
    node.ignore("accuracy_level")  # the least precision that will do
    require(min(depth, columns, block) > 0, "K, N and block_size must be positive")
    blocks = ceil_div(depth, block)
    each_block = (columns, blocks, 1)

    zero = node.optional(3) or Constant.of(np.array(2 ** (bits - 1), FLOAT))
    if zero.dtype == "uint8":
        zero = _unpacked(node, zero, bits, columns, blocks)
    fields = node.reshape(_unpacked(node, node.input(1), bits, columns, blocks * block), (columns, blocks, block))
    zero = node.cast(node.reshape(zero, each_block if zero.shape else ()), FLOAT)
    weights = node.apply("sub", centred(node, fields, None), zero)
    weights = node.apply("mul", weights, node.reshape(node.input(2), each_block))
    weights = take_ranges(node, node.reshape(weights, (columns, blocks * block)), {1: range(depth)})
    return plus_optional(node, product(node, typed(node.input(0), FLOAT32), node.transpose(weights, (1, 0))), 5)
