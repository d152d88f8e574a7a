"""Store large float weights once, and in 16 bits where those hold them.

matmul(x, w)           ->  packed_matmul(x, codes)
gather(w.T, indices)   ->  packed_gather(indices, the same codes)
gather(table, indices) ->  to_float32(gather(table in 16 bits, indices))

A matrix becomes a packed one if a lookup reads it too, or if the model has a cache. Such a model mostly multiplies one
row, and gains from the fewer kernels that `fuse_packed_products` then makes. Other products stay a `MatMul`, whose
templates are a little faster on many rows, and which pack narrow weights by themselves.
"""

from functools import cache

import numpy as np

from strop.graph.deferred import before_widening
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.layout.caches import find_caches
from strop.graph.narrow import LEAST_ELEMENTS, in_narrow_dtype, narrow_dtype
from strop.graph.packed_weights import PackedMatrix, pack_floats
from strop.graph.passes.half_caches import append_before_widening
from strop.graph.subgraphs import all_nodes, on_every_graph
from strop.ir.dtypes import FLOAT32, DType
from strop.ops import Elementwise, Gather, MatMul
from strop.ops.packed import PackedGather, PackedMatMul
from strop.system.memory import release_pages

_COMPARED_ROWS = 256  # at once


def pack_float_weights(model: Graph) -> Graph:
    """It takes the whole model, since branches share weights and caches."""
    nodes = list(all_nodes(model))
    matrices = list(dict.fromkeys(filter(None, map(_matrix_of, nodes))))
    tables = list(dict.fromkeys(filter(None, map(_table_of, nodes))))
    if not matrices and not tables:
        return model
    packer = _Packer(model, matrices, tables)
    return on_every_graph(lambda graph: graph.rewrite(packer.rule).without_dead_nodes(), model)


def _matrix_of(node: Node) -> Constant | None:
    weights = _large_floats(node.inputs[1]) if node.op == MatMul() else None
    return weights if weights and len(weights.shape) == 2 else None


def _table_of(node: Node) -> Constant | None:
    return _large_floats(node.inputs[0]) if isinstance(node.op, Gather) else None


def _large_floats(value: Value) -> Constant | None:
    """Return a large constant of float32 in the type in which the model stores it."""
    if isinstance(value, Constant) and value.dtype == FLOAT32 and value.type.size >= LEAST_ELEMENTS:
        return before_widening(value)
    return None


class _Packer:
    def __init__(self, model: Graph, matrices: list[Constant], tables: list[Constant]) -> None:
        self._is_open = bool(model.sizes.axes)
        has_cache = self._is_open and _has_cache(model)
        self._narrow_table = cache(self._narrowed)
        self._tied: dict[Constant, PackedMatrix] = {}  # by table
        self._packed: dict[Constant, PackedMatrix] = {}
        for matrix in matrices:
            may_change = self._is_open or matrix.dtype != FLOAT32  # see `narrow_dtype`
            twins = [table for table in tables if may_change and _is_transposed(table, matrix)]
            if twins or has_cache:
                known = (self._tied[table] for table in twins if table in self._tied)
                self._packed[matrix] = next(known, None) or pack_floats(matrix, self._dtype(matrix))
                self._tied.update(dict.fromkeys(twins, self._packed[matrix]))

    def _dtype(self, weights: Constant) -> DType:
        return narrow_dtype(weights, self._is_open) or weights.dtype

    def _narrowed(self, table: Constant) -> Constant:
        dtype = self._dtype(table)
        return table if dtype == table.dtype else in_narrow_dtype(table, dtype)

    def rule(self, node: Node, _: Node) -> Value:
        matrix = _matrix_of(node)
        if matrix in self._packed:
            encoding, tensors = self._packed[matrix]
            return Node.of(PackedMatMul(encoding), (node.inputs[0], *tensors), node.origins)
        table = _table_of(node)
        if table is None:
            return node
        indices = node.inputs[1]
        if table in self._tied and node.op == Gather(0):
            encoding, tensors = self._tied[table]
            return Node.of(PackedGather(encoding), (indices, *tensors), node.origins)
        narrow = self._narrow_table(table)
        if narrow.dtype == FLOAT32:
            return node
        rows = Node.of(node.op, (narrow, indices), node.origins)
        return Node.of(Elementwise(f"to_{FLOAT32}"), [rows], node.origins)


def _has_cache(model: Graph) -> bool:
    room = model.sizes.with_setting("room").setting("room")
    return bool(find_caches(append_before_widening(model), room).caches)


def _is_transposed(table: Constant, matrix: Constant) -> bool:
    if table.shape != matrix.shape[::-1]:
        return False
    rows = table.array
    columns = matrix.array
    parts = (slice(first, first + _COMPARED_ROWS) for first in range(0, len(rows), _COMPARED_ROWS))
    is_equal = all(np.array_equal(rows[part], columns[:, part].T) for part in parts)
    release_pages(rows)
    release_pages(columns)
    return is_equal
