"""Give products with packed weights the work around them, so that a layer of a language model has few kernels.

product(normalize(x) * gains)            ->  product(x, gains)
silu(product(x, a)) * product(x, b)      ->  product(x, a and b in alternate panels), with a gate
silu(a) * b, for two halves of a product ->  the same
product(x, q), product(x, k) + bias      ->  two views of product(x, q and k side by side) + biases

While such a model decodes, a kernel takes microseconds, and all threads wait for each other after each.
Biases and residuals need nothing here, since they are epilogues.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, combinations, permutations
from typing import NamedTuple

import numpy as np

from strop.graph.fusion import epilogue_of
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.packed_weights import PackedMatrix, joined, with_alternating_halves
from strop.graph.patterns import matches, scalar
from strop.graph.quantized.nodes import NodeMaker, number
from strop.ir.dtypes import FLOAT32
from strop.ir.sizes import is_open
from strop.ops import Elementwise, Normalize
from strop.ops.epilogue import Argument, EpilogueStep
from strop.ops.movement import slice_along
from strop.ops.packed import PANEL, PackedGather, PackedMatMul

_LONGEST_GATE = 12  # steps


def fuse_packed_products(graph: Graph) -> Graph:
    if not any(isinstance(node.op, PackedMatMul) for node in graph.nodes):
        return graph
    for step in (_take_normalizations, _take_gates, _join_siblings):
        graph = step(graph).without_dead_nodes()
    return graph


# Normalisations


def _take_normalizations(graph: Graph) -> Graph:
    results = set(graph.results)
    products: dict[Node, Value] = {}
    for value, readers in graph.consumers().items():
        only_products = all(isinstance(node.op, PackedMatMul) and node.op.epsilon is None for node in readers)
        found = _rms_normalization(value) if only_products and value not in results else None
        if found:
            for node in readers:
                assert isinstance(node.op, PackedMatMul)
                inputs = (found.x, *node.inputs[1:], found.gains)
                op = replace(node.op, epsilon=found.epsilon)
                products[node] = Node.of(op, inputs, (*node.origins, *found.origins))
    return _replaced(graph, products)


class _Normalization(NamedTuple):
    x: Value
    gains: Constant
    epsilon: float
    origins: Sequence[str]


def _rms_normalization(value: Value) -> _Normalization | None:
    """Return the parts of an RMS normalisation of the last axis, whose gains, if it has any, are constant."""
    for match in matches([("mul", "plain", "gains"), "plain"], value):
        plain = match.values["plain"]
        if isinstance(plain, Node) and isinstance(plain.op, Normalize) and plain.shape == value.shape:
            gains = _as_vector(match.values.get("gains", number(1, FLOAT32)), value)
            if gains and not plain.op.centred and plain.op.axes == (len(value.shape) - 1,):
                return _Normalization(plain.inputs[0], gains, plain.op.epsilon, (*plain.origins, *match.origins))
    return None


def _as_vector(operand: Value, x: Value) -> Constant | None:
    """Return a constant that is the same for all rows of `x`, as one row."""
    if not isinstance(operand, Constant) or len(operand.shape) > len(x.shape) or set(operand.shape[:-1]) - {1}:
        return None
    if is_open(x.shape[-1]):
        return None
    row = operand.array.reshape(-1)
    return Constant.of(np.broadcast_to(row, x.shape[-1:]).copy()) if row.size in (1, x.shape[-1]) else None


# Products of one input


def _plain_products(graph: Graph) -> list[Node]:
    """Return the products whose weights may be rearranged. Those that a lookup reads too must stay as they are."""
    tables = {node.inputs[1] for node in graph.nodes if isinstance(node.op, PackedGather)}
    products = (node for node in graph.nodes if isinstance(node.op, PackedMatMul) and not node.op.gate)
    return [node for node in products if node.inputs[1] not in tables]


def _siblings(graph: Graph) -> list[list[Node]]:
    """Return the sets of products that could be one."""
    sets: dict[Hashable, list[Node]] = defaultdict(list)
    for node in _plain_products(graph):
        op = node.op
        assert isinstance(op, PackedMatMul)
        inputs = op.named(node.inputs)
        form = (inputs.codes.dtype, op.encoding.bits, op.encoding.block, op.encoding.levels)
        sets[inputs.x, inputs.gains, op.rounds, op.epsilon, form].append(node)
    return [nodes for nodes in sets.values() if len(nodes) > 1]


class _Joiner:
    """Makes one product of several. Layers that share their weights get the same joined ones."""

    def __init__(self) -> None:
        self._joined = cache(joined)
        self._with_alternating_halves = cache(with_alternating_halves)

    def product(self, parts: Sequence[Node], origins: Sequence[str], gate: tuple[EpilogueStep, ...] = ()) -> Node:
        """A gate takes two parts, or the halves of one."""
        op = parts[0].op
        assert isinstance(op, PackedMatMul)
        matrices = tuple(map(_matrix, parts))
        matrix = self._joined(matrices, bool(gate)) if len(parts) > 1 else self._with_alternating_halves(*matrices)
        inputs = op.named(parts[0].inputs)
        operands = filter(None, (inputs.x, *matrix.tensors, inputs.gains))
        return Node.of(replace(op, encoding=matrix.encoding, gate=gate), operands, origins)


def _matrix(product: Node) -> PackedMatrix:
    assert isinstance(product.op, PackedMatMul)
    return PackedMatrix.of(product.op.encoding, product.inputs)


def _take_gates(graph: Graph) -> Graph:
    consumers = graph.consumers()
    results = set(graph.results)
    position = {node: place for place, node in enumerate(graph.nodes)}
    joiner = _Joiner()
    gated: dict[Node, Node] = {}  # by the last node of the gate

    def take(products: Sequence[Node], first: Node, second: Node) -> None:
        if first.shape == second.shape and first.shape[-1] % PANEL == 0:
            nodes = _gate_nodes((first, second), consumers, results, position)
            if steps := _gate_steps(first, second, nodes):
                origins = [name for node in (*products, first, second, *nodes) for name in node.origins]
                gated[nodes[-1]] = joiner.product(products, origins, steps)

    for siblings in _siblings(graph):
        for pair in combinations(siblings, 2):
            take(pair, *pair)
    for product in _plain_products(graph):
        if product not in results and (halves := _halves(product, consumers[product])):
            take([product], *halves)
    return _replaced(graph, gated)


def _halves(product: Node, readers: Sequence[Node]) -> tuple[Node, Node] | None:
    """Return the views of its left and of its right half, if it has no other readers."""
    half, rest = divmod(product.shape[-1], 2)
    views = slice_along(product.shape, -1, 0, half), slice_along(product.shape, -1, half, half)
    if len(readers) == 2 and not rest:
        for left, right in permutations(readers):
            if (left.op, right.op) == views:
                return left, right
    return None


def _gate_nodes(
    pair: Sequence[Node], consumers: Mapping[Value, list[Node]], results: Container[Value], position: Mapping[Node, int]
) -> list[Node]:
    """Return the elementwise nodes that make one value of the pair and of scalars, if nothing else reads any."""
    inside = list(pair)
    readers = {reader for product in pair for reader in consumers[product]}
    while readers and len(inside) < len(pair) + _LONGEST_GATE and not any(node in results for node in inside):
        node = min(readers, key=position.__getitem__)
        has_other_inputs = any(x not in inside and scalar(x) is None for x in node.inputs)
        if not isinstance(node.op, Elementwise) or has_other_inputs or node.type != pair[0].type:
            break
        readers.remove(node)
        inside.append(node)
        if not readers:
            return inside[len(pair) :]
        readers.update(consumers[node])
    return []


def _gate_steps(first: Node, second: Node, nodes: Sequence[Node]) -> tuple[EpilogueStep, ...]:
    """Return nothing if there are no nodes, or if one of their scalars cannot be a literal."""
    values, steps = epilogue_of((first, *nodes))
    if values[len(first.inputs) :] != [second]:
        return ()
    return tuple(
        EpilogueStep(step.function, tuple(Argument(0) if isinstance(x, Argument) else x for x in step.args))
        for step in steps
    )


def _join_siblings(graph: Graph) -> Graph:
    consumers = graph.consumers()
    results = set(graph.results)
    joiner = _Joiner()

    def with_bias(product: Node) -> tuple[Node, Constant | None]:
        """Return the node that adds a bias to a product, and that bias; or else the product."""
        if len(consumers[product]) == 1 and product not in results:
            (reader,) = consumers[product]
            for match in matches(("add", "product", "bias"), reader):
                if match.values["product"] is product and (bias := _as_vector(match.values["bias"], product)):
                    return reader, bias
        return product, None

    views: dict[Node, Value] = {}
    for products in _siblings(graph):
        ends = {product: with_bias(product) for product in products}
        parts = [product for product in products if ends[product][0] not in results]  # a view would be copied there
        if len(parts) < 2:
            continue
        make = NodeMaker([name for part in parts for name in (*part.origins, *ends[part][0].origins)])
        whole = joiner.product(parts, make.origins)
        starts = list(accumulate((_matrix(part).encoding.panels * PANEL for part in parts), initial=0))
        biases = np.zeros(whole.shape[-1], FLOAT32)
        for part, start in zip(parts, starts):
            if bias := ends[part][1]:
                biases[start : start + part.shape[-1]] = bias.array
        if biases.any():
            whole = make.apply("add", whole, Constant.of(biases))
        for part, start in zip(parts, starts):
            last_node, _ = ends[part]
            views[last_node] = Node.of(slice_along(part.shape, -1, start, part.shape[-1]), [whole], part.origins)
    return _replaced(graph, views)


def _replaced(graph: Graph, new: Mapping[Node, Value]) -> Graph:
    """Replace some nodes by new ones, which were made on the values of this graph."""
    current: dict[Value, Value] = {}  # what has become of each node, old or new

    def brought_up_to_date(value: Value) -> Value:
        if isinstance(value, Node) and value not in current:
            current[value] = replace(value, inputs=tuple(map(brought_up_to_date, value.inputs)))
        return current.get(value, value)

    def rule(node: Node, original: Node) -> Value:
        current[original] = brought_up_to_date(new[original]) if original in new else node
        return current[original]

    return graph.rewrite(rule)
