"""Recognise GELU and hard swish, however their arithmetic is arranged.

(x * 0.5) * (erf(x / 1.41421) + 1)  ->  gelu(x)
(x * clip(x + 3, 0, 6)) / 6         ->  hard_swish(x)

Exporters order and group the factors in many ways. So any sums and products of one tensor, scalars and
an erf, tanh or clip are tried on sample points, and replaced if they give what the activation gives.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import function_of, scalar
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import Array
from strop.ops import Elementwise

_ARITHMETIC = ("add", "mul", "div")
_MOST_NODES = 12
_POINTS = np.concatenate([np.linspace(-6, 6, 61), [-1e4, -50, 50, 1e4]])


@dataclass(frozen=True)
class _Formula:
    """Nodes that compute a function of one tensor."""

    x: Value
    nodes: tuple[Node, ...]  # producers first


def recognise_gelu(graph: Graph) -> Graph:
    return _recognise(graph, {"erf": "gelu", "tanh": "gelu_tanh"}, last_functions=("mul",))


def recognise_hard_swish(graph: Graph) -> Graph:
    """A model with fixed shapes keeps the written-out form, since stored plans name its kernels by their steps."""
    return _recognise(graph, {"clip": "hard_swish"}, last_functions=("mul", "div")) if graph.sizes.axes else graph


def _recognise(graph: Graph, activations: Mapping[str, str], last_functions: Container[str]) -> Graph:
    """`activations` are keyed by the one function in their formula that is not arithmetic."""

    def recognise(node: Node, _: Node) -> Value:
        if function_of(node) in last_functions and node.dtype == FLOAT32:
            for formula in _formulas(node, (*_ARITHMETIC, *activations)):
                functions = {function_of(inner) for inner in formula.nodes}
                for op in (Elementwise(name) for function, name in activations.items() if function in functions):
                    if np.allclose(_values(formula), op.evaluate(_POINTS), rtol=1e-6, atol=1e-6):
                        return Node.of(op, [formula.x], [name for inner in formula.nodes for name in inner.origins])
        return node

    return graph.rewrite(recognise)


def _formulas(last: Node, functions: Container[str]) -> list[_Formula]:
    """Take in one producer after another, and note each time that a single tensor is left as the input."""
    inside = [last]
    found = []
    while len(inside) <= _MOST_NODES:
        operands = dict.fromkeys(x for node in inside for x in node.inputs)
        outside = [x for x in operands if x not in inside and scalar(x) is None]
        if len(outside) == 1 and outside[0].shape == last.shape:
            found.append(_Formula(outside[0], tuple(reversed(inside))))
        growable = [x for x in outside if isinstance(x, Node) and function_of(x) in functions]
        # One that another of them is computed from has to wait, since it may be the tensor.
        following = [x for x in growable if not any(_reaches(other, x, _MOST_NODES) for other in growable)]
        if not following:
            break
        inside.append(following[0])
    return found


def _reaches(node: Node, ancestor: Node, depth: int) -> bool:
    level = {node}
    for _ in range(depth):
        level = {x for n in level if isinstance(n.op, Elementwise) for x in n.inputs if isinstance(x, Node)}
        if ancestor in level:
            return True
    return False


def _values(formula: _Formula) -> Array:
    known: dict[Value, Array] = {formula.x: _POINTS}

    def value(x: Value) -> Array:
        if x not in known:
            known[x] = x.op.evaluate(*map(value, x.inputs)) if isinstance(x, Node) else np.array(scalar(x), float)
        return known[x]

    return value(formula.nodes[-1])
