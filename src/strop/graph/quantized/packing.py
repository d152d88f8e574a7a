"""Pack the quantised weights that a model dequantises before a product or a lookup, and store equal ones once.

matmul(x, dequantize(w, scales))       ->  packed_matmul(x, codes, scales)
gather(dequantize(w, scales), indices)  ->  packed_gather(indices, codes, scales)

The activations stay in float32, as the specification of `DequantizeLinear` says.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from strop.graph.deferred import as_constant, deferred
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.packed_weights import PackedMatrix, pack_integers
from strop.graph.patterns import matches, scalar
from strop.graph.quantized.nodes import is_decoding, quantized
from strop.ir.dtypes import FLOAT32, UINT8
from strop.ir.loops import ceil_div, round_up
from strop.ir.tensor import TensorType
from strop.ops import Gather, MatMul, Transpose
from strop.ops.movement import Movement
from strop.ops.packed import PackedGather, PackedMatMul

_LEAST_BLOCK = 8  # weights; with fewer, their scales and the unused bits of their lines take as much room as floats
_LONGEST_BLOCK = 256
_WHOLE_LINES = 16  # weights that fill lines at any number of bits


def pack_weights(graph: Graph) -> Graph:
    return _share_equal_weights(_pack_dequantized(graph).without_dead_nodes())


def _pack_dequantized(graph: Graph) -> Graph:
    """In a model that quantises its activations too, `use_integers` does better with weights that have no blocks."""
    decoded = (node.inputs[0] for node in graph.nodes if is_decoding(node))
    needs_blocks = any(not as_constant(integers) for integers in decoded)

    @cache
    def packed(weights: Value, depth_axis: int) -> PackedMatrix | None:
        if isinstance(weights, Node) and weights.op == Transpose((1, 0)):
            return packed(weights.inputs[0], 1 - depth_axis)
        return _packed(weights, depth_axis, needs_blocks)

    def rule(node: Node, _: Node) -> Value:
        if isinstance(node.op, MatMul) and node.dtype == FLOAT32 and not _is_decoded(node.inputs[0]):
            x, weights = node.inputs
            if matrix := packed(weights, 0):
                return Node.of(PackedMatMul(matrix.encoding), (x, *matrix.tensors), node.origins)
        if node.op == Gather(0) and (matrix := packed(node.inputs[0], 1)):
            return Node.of(PackedGather(matrix.encoding), (node.inputs[1], *matrix.tensors), node.origins)
        return node

    return graph.rewrite(rule)


def _is_decoded(x: Value) -> bool:
    while isinstance(x, Node) and isinstance(x.op, Movement):
        x = x.inputs[0]
    return quantized(x) is not None


def _packed(weights: Value, depth_axis: int, needs_blocks: bool) -> PackedMatrix | None:
    """Return None unless it is a matrix of constant bytes, whose parameters change only between blocks of the depth."""
    parts = quantized(weights)
    if parts is None or parts.scale is None or len(weights.shape) != 2 or parts.integers.dtype.bits != UINT8.bits:
        return None
    integers = as_constant(parts.integers)
    scale = _by_block(parts.scale, depth_axis)
    zero = _by_block(parts.zero, depth_axis)
    if not (integers and scale and zero and integers.type.size):
        return None
    blocks = {scale.block, zero.block} - {0}
    if len(blocks) > 1 or any(block < _LEAST_BLOCK for block in blocks) or (needs_blocks and not blocks):
        return None
    depth = weights.shape[depth_axis]
    block = min(*blocks, depth) if blocks else _even_block(depth)
    columns, scales, zeros = (_with_depth_last(x, depth_axis) for x in (integers, scale.values, zero.values))
    return pack_integers(columns, scales, zeros, block)


def _even_block(depth: int) -> int:
    """Return the block for weights with one scale a column. Kernels keep whole blocks in the cache, so it is short."""
    return round_up(ceil_div(depth, ceil_div(depth, _LONGEST_BLOCK)), _WHOLE_LINES)


class _Parameter(NamedTuple):
    """A matrix's scales or zero points."""

    values: Constant
    block: int  # 0 if they do not change along the depth


def _by_block(parameter: Value, depth_axis: int) -> _Parameter | None:
    """Find a parameter as it was before `along_axis` repeated it for each position of a block."""
    if isinstance(parameter, Node) and parameter.op == Gather(depth_axis) and len(parameter.shape) == 2:
        values = as_constant(parameter.inputs[0])
        for match in matches(("div", "positions", "block"), parameter.inputs[1]):
            positions = match.values["positions"]
            block = int(scalar(match.values["block"]) or 0)
            depth = parameter.shape[depth_axis]
            counts_up = isinstance(positions, Constant) and np.array_equal(positions.array, np.arange(depth))
            if values and counts_up and block > 0 and values.shape[depth_axis] == ceil_div(depth, block):
                return _Parameter(values, block)
        return None
    values = as_constant(parameter)
    return _Parameter(values, 0) if values and (1, 1, *values.shape)[depth_axis - 2] == 1 else None


def _with_depth_last(x: Constant, depth_axis: int) -> Constant:
    if depth_axis == 1:
        return x
    rows, columns = (1, 1, *x.shape)[-2:]
    return deferred(TensorType((columns, rows), x.dtype), lambda array: array.reshape(rows, columns).T, [x])


def _share_equal_weights(graph: Graph) -> Graph:
    """Give all readers of equal matrices the same constants. A file may hold a tied embedding twice."""
    known: dict[Hashable, list[PackedMatrix]] = defaultdict(list)

    @cache
    def first_like(matrix: PackedMatrix) -> PackedMatrix:
        codes, *parameters = matrix.tensors
        # Scales are small, and tell nearly all matrices apart, so codes are seldom compared.
        key = matrix.encoding, *((x.dtype, hashlib.sha256(x.array.tobytes()).digest()) for x in parameters)
        for other in known[key]:
            if np.array_equal(other.tensors[0].array, codes.array):
                return other
        known[key].append(matrix)
        return matrix

    def rule(node: Node, _: Node) -> Value:
        if not isinstance(node.op, PackedMatMul | PackedGather):
            return node
        tensors = first_like(PackedMatrix.of(node.op.encoding, node.inputs)).tensors
        return replace(node, inputs=(node.inputs[0], *tensors, *node.inputs[1 + len(tensors) :]))

    return graph.rewrite(rule)
