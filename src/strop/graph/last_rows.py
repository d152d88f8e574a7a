"""Let a caller ask for only the last rows of the outputs that have one for each new position, such as logits.

    logits = matmul(normalize(x), head)  ->  logits = matmul(normalize(copy(x[:, -last_rows:])), head)

The slice moves up through every node that works row by row and that nothing else needs in full: in a decoder, the head
and the last layer after its attention. It is copied, so that those nodes keep the kernels of the other layers.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from strop.graph.graph import Graph, Node, Value
from strop.graph.row_axes import input_row_axes
from strop.graph.subgraphs import Body, Branch
from strop.ir.sizes import Dim, is_open, least, symbol
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import TensorType
from strop.ops import Elementwise, Expand, Op, Reshape, Slice
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.control import Result
from strop.ops.movement import Movement, slice_along


def with_last_rows(graph: Graph, presents: Container[str], new_rows: set[Dim], most: Dim) -> Graph | None:
    """Cut the outputs other than the `presents` to their last `most` rows. Return None if none would be cheaper.

    `new_rows` are the dims that count a run's new positions.
    """
    counts = set(filter(is_open, new_rows))
    for node in graph.nodes:
        if isinstance(node.op, Branch):
            merged = [size for size in node.op.sizes if all(x == 1 or x in counts for x in size.by_branch)]
            counts.update(symbol(size.symbol) for size in merged)
    wanted = {}
    for number, (name, value) in enumerate(graph.outputs.items()):
        axes = [axis for axis, size in enumerate(value.shape) if size in counts]
        if name not in presents and len(axes) == 1:
            wanted[number] = axes[0]
    cut, done = _cut_outputs(graph, wanted, most)
    return cut if done else None


class _Cut(NamedTuple):
    """How a node computes only its last rows."""

    axis: int
    input_axes: tuple[int | None, ...]  # along which it then needs only the last rows of each input


def _cut_outputs(graph: Graph, wanted: Mapping[int, int], most: Dim) -> tuple[Graph, dict[int, int]]:
    """`wanted` has an axis for some outputs' numbers. Also return the part of it that is done."""
    cuts, branches = _plan(graph, wanted, most)

    @cache
    def last_rows(value: Value, axis: int, origin: str) -> Value:
        kept = least(value.shape[axis], most)
        view = Node.of(slice_along(value.shape, axis, value.shape[axis] - kept, kept), [value], [origin])
        return Node.of(Elementwise("identity"), [view], [f"{origin}:last_rows"])

    def cut(node: Node, original: Node) -> Value:
        if original in branches:
            return Node(node.type, branches[original], node.inputs, node.origins)
        if original not in cuts:
            return node
        axis, input_axes = cuts[original]
        inputs = [
            x if own is None or before in cuts else last_rows(x, own, node.origins[0])
            for x, before, own in zip(node.inputs, original.inputs, input_axes)
        ]
        return Node.of(_giving(node.op, _shortened(node.type, axis, most)), inputs, node.origins)

    outputs = list(graph.outputs.values())
    done = {at: axis for at, axis in wanted.items() if outputs[at] in cuts or outputs[at].shape[axis] == 1}
    return graph.rewrite(cut), done


def _plan(graph: Graph, wanted: Mapping[int, int], most: Dim) -> tuple[dict[Value, _Cut], dict[Node, Branch]]:
    """Return the nodes to cut, and the branches with their bodies cut."""
    needs: dict[Value, set[int | None]] = defaultdict(set)  # None stands for the whole value
    for number, value in enumerate(graph.results):
        needs[value].add(wanted.get(number))
    consumers = graph.consumers()
    cuts: dict[Value, _Cut] = {}
    branches: dict[Node, Branch] = {}
    for node in reversed(graph.nodes):
        axis = next(iter(needs[node])) if len(needs[node]) == 1 else None
        if axis is not None and is_open(node.shape[axis]) and (cut := _cut_of(node, axis)):
            cuts[node] = cut
        if isinstance(node.op, Branch):
            results = {x.op.number: x for x in consumers[node] if isinstance(x.op, Result) and x in cuts}
            branches[node], done = _cut_branch(node.op, {n: cuts[x].axis for n, x in results.items()}, most)
            for number in results.keys() - done:
                del cuts[results[number]]
        for position, value in enumerate(node.inputs):
            needs[value].add(cuts[node].input_axes[position] if node in cuts else None)

    # Cheap nodes at the start stay whole, since they are fused with the kernel before them.
    for node in graph.nodes:
        if isinstance(node.op, Elementwise | Movement) and not any(x in cuts for x in node.inputs):
            cuts.pop(node, None)
    return cuts, branches


def _cut_branch(op: Branch, wanted: dict[int, int], most: Dim) -> tuple[Branch, dict[int, int]]:
    """Cut the results that both bodies can."""
    while wanted:
        bodies = [_cut_outputs(body.graph, wanted, most) for body in op.bodies]
        done = {number: axis for number, axis in wanted.items() if all(number in own for _, own in bodies)}
        if done == wanted:
            return replace(op, bodies=tuple(Body(graph) for graph, _ in bodies)), done
        wanted = done
    return op, {}


def _shortened(tensor: TensorType, axis: int, most: Dim) -> TensorType:
    shape = tensor.shape
    return TensorType((*shape[:axis], least(shape[axis], most), *shape[axis + 1 :]), tensor.dtype)


def _giving(op: Op, tensor: TensorType) -> Op:
    """Return an operator for fewer rows. Only those that name their output's shape change."""
    if isinstance(op, Result):
        return replace(op, type=tensor)
    if isinstance(op, Slice):
        return replace(op, sizes=tensor.shape)
    return replace(op, shape=tensor.shape) if isinstance(op, Reshape | Expand) else op


def _cut_of(node: Node, axis: int) -> _Cut | None:
    """Return None unless each row of a node follows from the same row of its inputs, whatever its number."""
    op = node.op
    if isinstance(op, Result):
        (owner,) = node.inputs
        return _Cut(axis, (None,)) if isinstance(owner, Node) and isinstance(owner.op, Branch) else None
    if _is_attention(node) or (has_open_sizes(op) and not isinstance(op, Movement)):
        return None
    input_axes = input_row_axes(node, axis)
    return None if input_axes is None else _Cut(axis, input_axes)


def _is_attention(node: Node) -> bool:
    """Attention stays whole. Cutting it would take kernels of its own, and gain little."""
    weights = (x for x in (node, *node.inputs) if isinstance(x, Node) and isinstance(x.op, AttentionWeights))
    return isinstance(node.op, Attention) or any(weights)
