"""Round weights, where reading them from memory is what takes the time.

weights_float16:  matmul(x, w)             ->  matmul(x, w in float16)
                  packed_matmul(x, floats) ->  packed_matmul(x, float16)
weights_int8:     either of those          ->  packed_matmul(x, bytes, a scale for each block)
int8:             packed_matmul(x, floats) ->  the same, and it rounds each block of x too

A packed product in another precision rounds its operands only for many rows. So that a few rows gain too, its weights
are stored in 16 bits. A lookup that shares a product's weights goes on sharing them.
"""

from dataclasses import replace
from functools import cache
from math import prod

from strop.graph.deferred import widened
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.narrow import LEAST_ELEMENTS, in_narrow_dtype, is_finite, narrow_dtype, suits_float16
from strop.graph.packed_weights import PackedMatrix, pack_floats, rounded_to_bytes
from strop.graph.precision.sites import Narrowing
from strop.graph.subgraphs import all_nodes, on_every_graph
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from strop.ir.sizes import is_open
from strop.ops import MatMul
from strop.ops.packed import PackedGather, PackedMatMul
from strop.ops.precision import precision_of

_FEW_ROWS = 8  # of one sample; with more, a product's arithmetic takes longer than reading its weights


def can_have_float16_weights(site: Node) -> bool:
    weights = _weights_from_memory(site)
    if weights is None or weights.dtype != FLOAT32:
        return False
    is_narrow_already = isinstance(site.op, MatMul) and narrow_dtype(weights, searches=is_open(site.type.size))
    return not is_narrow_already and suits_float16(weights)


def can_have_int8_weights(site: Node) -> bool:
    weights = _weights_from_memory(site)
    return weights is not None and is_finite(weights)


def can_round_blocks(site: Node) -> bool:
    """Whether `int8` is a rewrite here. At other sites it is left to a template."""
    return isinstance(site.op, PackedMatMul) and can_have_int8_weights(site)


def _weights_from_memory(site: Node) -> Constant | None:
    """Return the weights of a product that, in some runs, reads each of them for only a few rows."""
    x, weights, *_ = site.inputs
    if not isinstance(weights, Constant):
        return None
    if isinstance(site.op, PackedMatMul):
        return weights
    if not isinstance(site.op, MatMul) or len(weights.shape) != 2 or weights.type.size < LEAST_ELEMENTS:
        return None
    rows = prod(x.shape[1:-1] if is_open(x.shape[0]) else x.shape[:-1])  # an open batch may be 1
    return weights if len(x.shape) >= 2 and not is_open(rows) and rows <= _FEW_ROWS else None


def narrow_weights(model: Graph, _: Narrowing) -> Graph:
    if not any(map(_stored_dtype, all_nodes(model))):
        return model
    rewriter = _Rewriter(model)
    return on_every_graph(lambda graph: graph.rewrite(rewriter.rule), model)


def _stored_dtype(node: Node) -> DType | None:
    """Return the type to which this step rounds a node's weights, if it does."""
    precision = precision_of(node.op)
    if precision is None or precision.needs_calibration:
        return None
    if precision.narrows_only_weights:
        return precision.weights
    if not isinstance(node.op, PackedMatMul):
        return None
    if precision.weights == INT8:
        return INT8
    weights = node.inputs[1]
    if not isinstance(weights, Constant) or weights.dtype != FLOAT32:
        return None
    if precision.weights == BFLOAT16:
        return BFLOAT16
    return FLOAT16 if suits_float16(weights) else None


def _rounded(matrix: PackedMatrix, dtype: DType) -> PackedMatrix:
    (floats,) = matrix.tensors
    if dtype == INT8:
        return rounded_to_bytes(matrix, floats)
    encoding = matrix.encoding
    return PackedMatrix(encoding.of_floats(dtype, encoding.depth, encoding.columns), (in_narrow_dtype(floats, dtype),))


def _as_bytes(weights: Constant) -> PackedMatrix:
    return rounded_to_bytes(pack_floats(weights, FLOAT32), weights)


def _as_float16(weights: Constant) -> Constant:
    return widened(in_narrow_dtype(weights, FLOAT16), FLOAT32)


class _Rewriter:
    """Nodes that shared their weights get the same rounded ones."""

    def __init__(self, model: Graph) -> None:
        self._rounded = cache(_rounded)
        self._as_bytes = cache(_as_bytes)
        self._as_float16 = cache(_as_float16)
        self._stored: dict[Value, set[DType | None]] = {}  # for each packed matrix, how its products will have it
        for node in all_nodes(model):
            if isinstance(node.op, PackedMatMul):
                self._stored.setdefault(node.inputs[1], set()).add(_stored_dtype(node))

    def rule(self, node: Node, _: Node) -> Value:
        if isinstance(node.op, PackedGather):
            return self._lookup(node, node.op)
        dtype = _stored_dtype(node)
        if dtype is None:
            return node
        if isinstance(node.op, PackedMatMul):
            return self._packed_product(node, node.op, dtype)
        x, weights = node.inputs
        if dtype == FLOAT16:
            return Node.of(MatMul(), (x, self._as_float16(weights)), node.origins)
        encoding, tensors = self._as_bytes(weights)
        return Node.of(PackedMatMul(encoding), (x, *tensors), node.origins)

    def _packed_product(self, node: Node, op: PackedMatMul, dtype: DType) -> Node:
        encoding, tensors = self._rounded(PackedMatrix.of(op.encoding, node.inputs), dtype)
        precision = precision_of(op)
        assert precision
        if precision.narrows_only_weights or dtype == INT8:
            op = replace(op, precision=None, rounds=not precision.narrows_only_weights)
        x, _, *gains = node.inputs
        return Node.of(replace(op, encoding=encoding), (x, *tensors, *gains), node.origins)

    def _lookup(self, node: Node, op: PackedGather) -> Node:
        """It reads the most accurate weights that any of its products has."""
        stored = self._stored.get(node.inputs[1], {None})
        dtype = next(dtype for dtype in (None, FLOAT16, BFLOAT16, INT8) if dtype in stored)
        if dtype is None:
            return node
        encoding, tensors = self._rounded(PackedMatrix.of(op.encoding, node.inputs), dtype)
        return Node.of(PackedGather(encoding), (node.inputs[0], *tensors), node.origins)
