"""Recognise a softmax that is written out in arithmetic.

p = exp(x - max(x));  p / sum(p)  ->  softmax(x)
"""

from math import inf

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import Pattern, matches
from strop.ir.dtypes import FLOAT32
from strop.ops import Reduce, Softmax

_TOTAL: Pattern = ("sum", "powers")
_SHARES: Pattern = [("div", "powers", _TOTAL), ("mul", "powers", [("reciprocal", _TOTAL), ("div", 1, _TOTAL)])]
_PEAK: Pattern = ("max", "x")
_POWERS: Pattern = ("exp", ("sub", "x", [_PEAK, ("max", -inf, _PEAK), ("max", _PEAK, -inf)]))  # JAX starts at -inf


def recognise_softmax(graph: Graph) -> Graph:
    def recognise(node: Node, _: Node) -> Value:
        if node.dtype != FLOAT32:
            return node
        for shares in matches(_SHARES, node):
            for match in matches(_POWERS, shares.values["powers"], shares):
                x = match.values["x"]
                total, peak = (inner.op for inner in match.nodes if isinstance(inner.op, Reduce))
                if total.axes == peak.axes and x.shape == node.shape:
                    return Node.of(Softmax(total.axes), [x], match.origins)
        return node

    return graph.rewrite(recognise)
