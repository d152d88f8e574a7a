"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import NIBBLES
from strop.graph.builder import GraphBuilder, ModelValue, normalize_axis, require_dtype
from strop.graph.composites.arithmetic import add_bias
from strop.graph.composites.packed import (
    BlockTable,
    FieldMatrix,
    field_product,
    gather_blocks,
    matrix_of_levels,
    packed_product,
    transposed_product,
)
from strop.graph.deferred import as_constant
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, UINT8
from strop.ops.base import require
from strop.ops.packed import Encoding

_INT8_ACCURACY = 4  # the `accuracy_level` that allows activations of 8 bits

# What the 16 codes of MatMulBnb4 stand for, by its `quant_type`: a float of 4 bits, and quantiles of a normal curve.
_FP4_MAGNITUDES = tuple(twelfths / 12 for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_LEVELS = {
    0: (*_FP4_MAGNITUDES, *(0 - level for level in _FP4_MAGNITUDES)),
    1: (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}


def _bits(node: OnnxNode) -> int:
    bits = node.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise unsupported(f"bits={bits}", "Quantise the model to 2, 4 or 8 bits")
    return bits


def _sizes(node: OnnxNode) -> tuple[int, int, int]:
    """Return the columns, the depth and the block size of a product's weights."""
    sizes = node.integer("N"), node.integer("K"), node.integer("block_size")
    require(min(sizes) > 0, "K, N and block_size must be positive")
    return sizes


@converts("com.microsoft.MatMulNBits", limit="2, 4 or 8 bits; no prepacked weights")
def convert_matmul_n_bits(g: GraphBuilder, node: OnnxNode) -> Value:
    columns, depth, block = _sizes(node)
    bits = _bits(node)
    if block * bits % UINT8.bits:
        feature = f"block_size={block} with bits={bits}, as such a block ends inside a byte"
        raise unsupported(feature, "Quantise the model with a block size of 16, 32, 64, 128 or 256")
    if node.flag("weight_prepacked"):
        raise unsupported("weight_prepacked=1")
    x = require_dtype(node.input(0), (FLOAT32,))
    rounds = node.integer("accuracy_level", 0) == _INT8_ACCURACY
    fields = node.input(1)
    scales = node.input(2)
    zeros = node.optional(3)
    blocks = node.optional(4) and node.indices(4)
    if fields.type.size == 0:  # a product that the model leaves out
        y = g.broadcast(g.scalar(0, FLOAT32), (*x.shape[:-1], columns))
    else:
        matrix = FieldMatrix(Encoding(bits, block, depth, columns, 2 ** (bits - 1)), fields, scales, zeros)
        y = field_product(g, x, matrix, rounds, blocks)
    return add_bias(g, y, node.optional(5))


@converts("com.microsoft.MatMulBnb4", limit="constant weights")
def convert_matmul_bnb4(g: GraphBuilder, node: OnnxNode) -> Value:
    node.ignore("training_mode")
    kind = node.integer("quant_type")
    if kind not in _LEVELS:
        raise invalid(f"its quant_type is {kind}, which is neither 0 (FP4) nor 1 (NF4)")
    x = require_dtype(node.input(0), (FLOAT32,))
    fields = as_constant(require_dtype(node.input(1), (UINT8,)))
    scales = as_constant(require_dtype(node.input(2), (FLOAT32,)))
    if fields is None or scales is None:
        raise unsupported("weights that are not constant here", "Store them as initializers")
    matrix = matrix_of_levels(fields, scales, _LEVELS[kind], *_sizes(node))
    return packed_product(g, x, matrix) if node.flag("transB", True) else transposed_product(g, x, matrix)


@converts("com.microsoft.GatherBlockQuantized", limit="integers of 2, 4 or 8 bits")
def convert_gather_block_quantized(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    data, scales, zeros = node.input(0), require_dtype(node.input(2), (FLOAT32,)), node.optional(3)
    dtype = node.declared_type(0)
    if dtype not in (UINT8, *NIBBLES):
        raise invalid(f"its data is {dtype}, and not int4, uint4 or uint8")
    if zeros and node.declared_type(3) != dtype:
        raise invalid(f"its data is {dtype}, but its zero points are {node.declared_type(3)}")
    rank = len(data.shape)
    axis = normalize_axis(node.integer("gather_axis", 0), rank)
    block_axis = normalize_axis(node.integer("quantize_axis", 1), rank)
    block = node.integer("block_size", 128)
    require(block > 0, "block_size must be positive")
    bits = _bits(node)
    # The graph holds int4 and uint4 in a byte each.
    field_bits, zero = (bits, 2 ** (bits - 1)) if dtype == UINT8 else (UINT8.bits, 0)
    table = BlockTable(data, scales, zeros or g.scalar(zero, data.dtype), field_bits, block_axis, block)
    return [ModelValue(gather_blocks(g, table, node.indices(1), axis), node.declared_type(2))]
