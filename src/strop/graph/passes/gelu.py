"""Recognise GELU, however its arithmetic is arranged.

(x * 0.5) * (erf(x / 1.41421) + 1)  ->  gelu(x)

Exporters order and group the factors in many ways. So any sums and products of one tensor, scalars and
an erf or tanh are tried on sample points, and replaced if they give what GELU gives.
"""

from dataclasses import dataclass

import numpy as np

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import function_of, scalar
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import Array
from strop.ops import Elementwise

_FORMS = {"erf": "gelu", "tanh": "gelu_tanh"}
_ARITHMETIC = ("add", "mul", "div")
_MOST_NODES = 12
_POINTS = np.concatenate([np.linspace(-6, 6, 61), [-1e4, -50, 50, 1e4]])


@dataclass(frozen=True)
class _Formula:
    """Nodes that compute a function of one tensor."""

    x: Value
    nodes: tuple[Node, ...]  # producers first


def recognise_gelu(graph: Graph) -> Graph:
    def recognise(node: Node, _: Node) -> Value:
        if function_of(node) == "mul" and node.dtype == FLOAT32:
            for formula in _formulas(node):
                functions = {function_of(inner) for inner in formula.nodes}
                for op in (Elementwise(gelu) for function, gelu in _FORMS.items() if function in functions):
                    if np.allclose(_values(formula), op.evaluate(_POINTS), rtol=1e-6, atol=1e-6):
                        return Node.of(op, [formula.x], [name for inner in formula.nodes for name in inner.origins])
        return node

    return graph.rewrite(recognise)


def _formulas(last: Node) -> list[_Formula]:
    """Take in one producer after another, and note each time that a single tensor is left as the input."""
    inside = [last]
    found = []
    while len(inside) <= _MOST_NODES:
        outside = [x for x in dict.fromkeys(x for n in inside for x in n.inputs) if x not in inside and not scalar(x)]
        if len(outside) == 1 and outside[0].shape == last.shape:
            found.append(_Formula(outside[0], tuple(reversed(inside))))
        growable = [x for x in outside if isinstance(x, Node) and function_of(x) in (*_ARITHMETIC, *_FORMS)]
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
