"""Pack the quantised weights that a model dequantises before a product or a lookup, and store equal ones once.

matmul(x, dequantize(w, scales))       ->  packed_matmul(x, codes, scales)
gather(dequantize(w, scales), indices)  ->  packed_gather(indices, codes, scales)

The activations stay in float32, as the specification of `DequantizeLinear` says.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from strop.graph.deferred import as_constant, deferred
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.packed_weights import PackedMatrix, pack_integers
from strop.graph.patterns import before_views, matches, scalar
from strop.graph.quantized.blocks import is_worth_splitting
from strop.graph.quantized.nodes import NodeMaker, is_decoding, quantized
from strop.ir.dtypes import FLOAT32, UINT8
from strop.ir.loops import ceil_div, round_up
from strop.ir.tensor import TensorType
from strop.ops import Gather, MatMul, Transpose
from strop.ops.movement import Movement
from strop.ops.packed import PackedGather, PackedMatMul

_LEAST_BLOCK = 8  # weights; with fewer, their scales and the unused bits of their lines take as much room as floats
_LONGEST_BLOCK = 256
_WHOLE_LINES = 16  # weights that fill lines at any number of bits


class _Weights(NamedTuple):
    """A quantised matrix, column by column."""

    integers: Constant
    scales: Constant
    zeros: Constant
    block: int  # 0 if a column has one scale and one zero point

    def packed(self) -> PackedMatrix:
        """Kernels keep whole blocks in the cache, so a long column is cut into blocks even if it has one scale."""
        depth = self.integers.shape[1]
        even_block = round_up(ceil_div(depth, ceil_div(depth, _LONGEST_BLOCK)), _WHOLE_LINES)
        return pack_integers(self.integers, self.scales, self.zeros, self.block or even_block)


def pack_weights(graph: Graph) -> Graph:
    """Run before constants are folded, which would repeat a block's scale for each of its weights.

    Where a model has integer activations, `use_integers` gets the first look at the products that it may take.
    """
    decoded = (node.inputs[0] for node in graph.nodes if is_decoding(node))
    has_integer_activations = not all(map(as_constant, decoded))
    tables = {lookup.table.shape for lookup in map(_lookup, graph.nodes) if lookup}

    def is_wanted(x: Value, weights: _Weights) -> bool:
        if not has_integer_activations:
            return True
        activations = quantized(before_views(x, Movement))
        if not weights.block:
            return activations is None and weights.integers.shape in tables
        return activations is None or not is_worth_splitting(activations, weights.block, weights.integers.shape[1])

    graph = _pack_lookups(pack_products(graph, is_wanted))
    return _share_equal_weights(graph.without_dead_nodes())


def pack_products(graph: Graph, is_wanted: Callable[[Value, _Weights], bool] = lambda *_: True) -> Graph:
    read = cache(_weights)
    pack = cache(_Weights.packed)

    def rule(node: Node, _: Node) -> Value:
        weights = read(node.inputs[1], 0) if isinstance(node.op, MatMul) and node.dtype == FLOAT32 else None
        if weights is None or not is_wanted(node.inputs[0], weights):
            return node
        matrix = pack(weights)
        return Node.of(PackedMatMul(matrix.encoding), (node.inputs[0], *matrix.tensors), node.origins)

    return graph.rewrite(rule)


class _Lookup(NamedTuple):
    table: Value  # dequantised
    indices: Value


def _lookup(node: Node) -> _Lookup | None:
    """Find a lookup of rows in a table that is dequantised before it or, with one scale, after it."""
    if node.op == Gather(0):
        return _Lookup(*node.inputs) if quantized(node.inputs[0]) else None
    rows = quantized(node)
    if rows and rows.is_per_tensor and isinstance(rows.integers, Node) and rows.integers.op == Gather(0):
        table, indices = rows.integers.inputs
        return _Lookup(NodeMaker(node.origins).decode(rows._replace(integers=table)), indices)
    return None


def _pack_lookups(graph: Graph) -> Graph:
    """A table of whole bytes with no blocks stays as it is, unless it may be tied to a product."""
    products = (node.op.encoding for node in graph.nodes if isinstance(node.op, PackedMatMul))
    shapes = {(encoding.columns, encoding.depth) for encoding in products}

    def rule(node: Node, _: Node) -> Value:
        lookup = _lookup(node)
        weights = _weights(lookup.table, 1) if lookup else None
        if lookup is None or weights is None or not (weights.block or weights.integers.shape in shapes):
            return node
        matrix = weights.packed()
        return Node.of(PackedGather(matrix.encoding), (lookup.indices, *matrix.tensors), node.origins)

    return graph.rewrite(rule)


def _weights(value: Value, depth_axis: int) -> _Weights | None:
    """Return None unless it is a matrix of constant bytes, whose parameters change only between blocks of the depth."""
    if isinstance(value, Node) and value.op == Transpose((1, 0)):
        return _weights(value.inputs[0], 1 - depth_axis)
    parts = quantized(value)
    if parts is None or parts.scale is None or len(value.shape) != 2 or parts.integers.dtype.bits != UINT8.bits:
        return None
    integers = as_constant(parts.integers)
    scale = _by_block(parts.scale, depth_axis)
    zero = _by_block(parts.zero, depth_axis)
    if not (integers and scale and zero and integers.type.size):
        return None
    block = scale.block or zero.block
    if zero.block not in (0, block) or 0 < block < _LEAST_BLOCK:
        return None
    columns, scales, zeros = (_with_depth_last(x, depth_axis) for x in (integers, scale.values, zero.values))
    return _Weights(columns, scales, zeros, block)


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
