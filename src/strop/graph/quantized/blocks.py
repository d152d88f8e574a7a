"""Cut a matrix product whose weights have a scale for each block of the sum into one product for each block.

x @ dequantize(w, scales)  ->  x[..., :64] @ dequantize(w[:64], scales[0]) + x[..., 64:] @ dequantize(w[64:], scales[1])

Each part has one scale for each column, so `products.py` can run it on integers. Its epilogue adds the parts before it.
"""

from functools import reduce
from itertools import pairwise

import numpy as np

from strop.graph.deferred import deferred
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.quantized.nodes import NodeMaker, Quantized, compacted, quantized
from strop.ir.dtypes import UINT8
from strop.ir.loops import Array
from strop.ops import MatMul
from strop.ops.movement import slice_along

_SHORTEST_BLOCK = 32  # terms; with fewer, reading and writing the partial sums costs more than integers save
_MOST_BLOCKS = 256  # each is a kernel


def is_worth_splitting(x: Quantized, block: int, depth: int) -> bool:
    """Whether `split_blocks` will take the product of `x` with weights in blocks of this size."""
    has_one_scale = all(parameter.type.size == 1 for parameter in filter(None, (x.scale, x.zero)))
    has_bytes = x.integers.dtype.bits <= UINT8.bits
    return has_one_scale and has_bytes and block >= _SHORTEST_BLOCK and depth <= _MOST_BLOCKS * block


def split_blocks(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Value:
        if not isinstance(node.op, MatMul):
            return node
        x, weights = map(quantized, node.inputs)
        if x is None or weights is None or not x.is_per_tensor or len(weights.integers.shape) != 2:
            return node
        if x.integers.dtype.bits > UINT8.bits or weights.integers.dtype.bits > UINT8.bits:
            return node
        blocks = _blocks(weights)
        if not 1 < len(blocks) <= _MOST_BLOCKS or any(len(block) < _SHORTEST_BLOCK for block in blocks[:-1]):
            return node
        make = NodeMaker(node.origins)
        parts = [make.emit(node.op, _columns(make, x, block), _rows(make, weights, block)) for block in blocks]
        # Fusion gives a sum to the kernel of its first operand. The other way round, one kernel would take all sums.
        return reduce(lambda total, part: make.apply("add", part, total), parts)

    return graph.rewrite(rule)


def _blocks(weights: Quantized) -> list[range]:
    """Return the runs of rows that have the same parameters, or nothing unless the weights are constants."""
    if not all(isinstance(value, Constant) for value in weights):
        return []
    depth = weights.integers.shape[0]
    starts = {0}
    for parameter in map(_matrix, weights[1:]):
        starts.update((np.flatnonzero((parameter[1:] != parameter[:-1]).any(axis=1)) + 1).tolist())
    return [range(start, end) for start, end in pairwise([*sorted(starts), depth])]


def _matrix(parameter: Value | None) -> Array:
    assert isinstance(parameter, Constant)
    return np.atleast_2d(parameter.array)


def _columns(make: NodeMaker, x: Quantized, block: range) -> Value:
    view = slice_along(x.integers.shape, -1, block.start, len(block))
    return make.decode(x._replace(integers=make.emit(view, x.integers)))


def _rows(make: NodeMaker, weights: Quantized, block: range) -> Value:
    integers = weights.integers
    assert isinstance(integers, Constant)
    view = slice_along(integers.shape, 0, block.start, len(block))
    rows = deferred(view.output_type(integers.type), view.evaluate, [integers])
    scale, zero = (compacted(x.take([block.start], axis=0, mode="clip")) for x in map(_matrix, weights[1:]))
    return make.decode(Quantized(rows, scale, zero))
