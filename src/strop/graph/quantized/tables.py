"""Replace elementwise arithmetic from one tensor of bytes to another by a table of its 256 results.

y = dequantize(x);  quantize(y * dequantize(quantize(sigmoid(y))))  ->  look_up(x, table)

The table comes from the model's own arithmetic, with every rounding that it has.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import function_of
from strop.graph.quantized.nodes import NodeMaker, number
from strop.ir.dtypes import BYTE_TABLE, INT8, UINT8
from strop.ir.loops import Array
from strop.ops import Elementwise

_LONGEST_CHAIN = 64  # nodes
_EVERY_BYTE = np.arange(BYTE_TABLE.bytes, dtype=UINT8)


class _Chain(NamedTuple):
    """Nodes whose values depend on nothing but the same element of `source`, and on scalar constants."""

    source: Value
    nodes: tuple[Node, ...]  # producers first


def use_tables(graph: Graph) -> Graph:
    chains = _chains(graph)
    replaced: dict[Value, Value] = {}

    def rule(node: Node, original: Node) -> Value:
        chain = chains.get(original)
        replaced[original] = _tabulated(chain, replaced.get(chain.source, chain.source)) if chain else node
        return replaced[original]

    return graph.rewrite(rule)


def _chains(graph: Graph) -> dict[Node, _Chain]:
    """Return the chain that ends in each rounding to bytes, unless it is only a part of a later one."""
    consumers = graph.consumers()
    results = set(graph.results)
    position: dict[Value, int] = {node: index for index, node in enumerate(graph.nodes)}
    chains = {}
    covered: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.dtype != UINT8 or function_of(node) not in ("quantize", "round_to"):
            continue
        if node in covered and node not in results and len(consumers[node]) == 1:
            continue
        chain = _longest_chain(node, position, consumers, results)
        if chain:
            chains[node] = chain
            covered.update(chain.nodes)
    return chains


def _longest_chain(
    last: Node, position: Mapping[Value, int], consumers: Mapping[Value, list[Node]], results: Container[Value]
) -> _Chain | None:
    """Go back from `last`, but not beyond bytes that others read too. Those are stored anyway."""
    chain = None
    members: list[Node] = []
    needed: set[Value] = {last}
    while needed and len(members) < _LONGEST_CHAIN:
        node = max(needed, key=lambda value: position.get(value, -1))
        if not isinstance(node, Node) or not isinstance(node.op, Elementwise) or node.shape != last.shape:
            break
        members.append(node)
        needed.remove(node)
        needed.update(x for x in node.inputs if not (isinstance(x, Constant) and x.type.size == 1))
        if len(needed) > 1:
            continue
        for source in needed:
            if source.dtype in (UINT8, INT8) and source.shape == last.shape:
                chain = _Chain(source, tuple(reversed(members)))
                if any(x in results or not set(consumers[x]) <= set(members) for x in (source, *members[1:])):
                    return chain
    return chain


def _results(chain: _Chain) -> Array:
    """Return the chain's result for each pattern of 8 bits."""
    values: dict[Value, Array] = {chain.source: _EVERY_BYTE.view(chain.source.dtype)}
    for node in chain.nodes:
        values |= {x: x.array.reshape(1) for x in node.inputs if isinstance(x, Constant)}
        values[node] = node.op.evaluate(*(values[x] for x in node.inputs))
    return np.ascontiguousarray(values[chain.nodes[-1]])


def _tabulated(chain: _Chain, source: Value) -> Value:
    make = NodeMaker([name for node in chain.nodes for name in node.origins])
    results = _results(chain)
    if source.dtype != UINT8:
        source = make.apply(f"bits_as_{UINT8}", source)
    if np.array_equal(results, _EVERY_BYTE):
        return source
    low, high = results.min(), results.max()
    if np.array_equal(results, _EVERY_BYTE.clip(low, high)):  # such as a ReLU that keeps its input's scale
        return make.apply("clip", source, number(low, UINT8), number(high, UINT8))
    return make.apply("look_up", source, Constant.of(results.view(BYTE_TABLE).reshape(())))
