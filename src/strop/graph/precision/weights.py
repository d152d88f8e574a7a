"""Round weights, where reading them from memory is what takes the time.

weights_float16:  matmul(x, w)             ->  matmul(x, w in float16)
                  packed_matmul(x, floats) ->  packed_matmul(x, float16)
weights_int8:     either of those          ->  packed_matmul(x, bytes, a scale for each block)
int8:             packed_matmul(x, floats) ->  the same, and it rounds each block of x too

A packed product in another precision rounds its operands only for many rows. So that a few rows gain too, its weights
are stored in 16 bits. A lookup that shares a product's weights goes on sharing them.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from math import prod
from weakref import WeakValueDictionary

from strop.graph.deferred import widened
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.narrow import LEAST_ELEMENTS, in_narrow_dtype, is_finite, narrow_dtype, suits_float16
from strop.graph.packed_weights import PackedMatrix, pack_floats, rounded_to_bytes
from strop.graph.precision.sites import Narrowing
from strop.graph.subgraphs import all_nodes, on_every_graph
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from strop.ir.sizes import is_open
from strop.ops import MatMul
from strop.ops.packed import Encoding, PackedGather, PackedMatMul
from strop.ops.precision import precision_of

_FEW_ROWS = 8  # of one sample; with more, a product's arithmetic takes longer than reading its weights

# Each constant is rounded once. So nodes that share weights go on sharing them, as do the models that tuning compares.
_rounded_before: WeakValueDictionary[tuple[Constant, DType], Constant] = WeakValueDictionary()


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
    by_matrix: dict[Value, set[DType | None]] = defaultdict(set)
    for node in all_nodes(model):
        if isinstance(node.op, PackedMatMul):
            by_matrix[node.inputs[1]].add(_stored_dtype(node))

    def rule(node: Node, _: Node) -> Value:
        if isinstance(node.op, PackedGather):
            return _lookup(node, node.op, by_matrix[node.inputs[1]])
        dtype = _stored_dtype(node)
        return _product(node, dtype) if dtype else node

    return on_every_graph(lambda graph: graph.rewrite(rule), model)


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


def _product(node: Node, dtype: DType) -> Node:
    x, weights, *gains = node.inputs
    assert isinstance(weights, Constant)
    op = node.op
    if isinstance(op, PackedMatMul):
        encoding, tensors = _rounded(PackedMatrix.of(op.encoding, node.inputs), weights, dtype)
        precision = precision_of(op)
        if precision and (precision.narrows_only_weights or dtype == INT8):
            op = replace(op, precision=None, rounds=not precision.narrows_only_weights)
        return Node.of(replace(op, encoding=encoding), (x, *tensors, *gains), node.origins)
    if dtype == FLOAT16:
        halves = _rounded_before.setdefault((weights, dtype), widened(in_narrow_dtype(weights, dtype), FLOAT32))
        return Node.of(MatMul(), (x, halves), node.origins)
    encoding, tensors = _rounded(pack_floats(weights, FLOAT32), weights, dtype)
    return Node.of(PackedMatMul(encoding), (x, *tensors), node.origins)


def _lookup(node: Node, op: PackedGather, of_products: Collection[DType | None]) -> Node:
    """It reads the most accurate weights that any product with the same matrix has."""
    dtype = next((dtype for dtype in (None, FLOAT16, BFLOAT16, INT8) if dtype in of_products), None)
    if dtype is None:
        return node
    matrix = PackedMatrix.of(op.encoding, node.inputs)
    encoding, tensors = _rounded(matrix, matrix.tensors[0], dtype)
    return Node.of(PackedGather(encoding), (node.inputs[0], *tensors), node.origins)


def _rounded(matrix: PackedMatrix, source: Constant, dtype: DType) -> PackedMatrix:
    """Round packed floats, which are the constant `source` or were made from it."""
    if dtype == INT8:
        encoding, (codes, *scales) = rounded_to_bytes(matrix, source)
    else:
        encoding = Encoding.of_floats(dtype, matrix.encoding.depth, matrix.encoding.columns)
        codes, scales = in_narrow_dtype(matrix.tensors[0], dtype), []
    return PackedMatrix(encoding, (_rounded_before.setdefault((source, dtype), codes), *scales))
