"""Recognise layer, instance and RMS normalisation that is written out in arithmetic.

d = x - mean(x);  d / sqrt(mean(d * d) + epsilon)                    ->  normalize(x)
s = gain / sqrt(mean(d * d) + epsilon);  x * s + (bias - mean(x) * s)  ->  normalize(x) * gain + bias
"""

from math import isfinite, prod

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import Match, Pattern, matches, scalar
from strop.ir.dtypes import FLOAT32
from strop.ops import Elementwise, Normalize, Reduce

_SQUARE: Pattern = ("mul", "deviation", "deviation")
_VARIANCE: Pattern = [("mean", _SQUARE), ("div", ("sum", _SQUARE), "count")]
_SPREAD: Pattern = ("sqrt", ("add", _VARIANCE, "epsilon"))


def _over_spread(value: Pattern) -> Pattern:
    return [("div", value, _SPREAD), ("mul", value, [("reciprocal", _SPREAD), ("div", 1, _SPREAD)])]


_PLAIN = _over_spread("deviation")
_AS_BATCH_NORM: Pattern = ("add", ("mul", "x", "scale"), ("sub", "bias", ("mul", "mean", "scale")))


def recognise_normalization(graph: Graph) -> Graph:
    def recognise(node: Node, _: Node) -> Value:
        if node.dtype != FLOAT32:
            return node
        return _plain(node) or _as_batch_norm(node) or node

    return graph.rewrite(recognise)


def _plain(node: Node) -> Node | None:
    for match in matches(_PLAIN, node):
        centred = matches(("sub", "x", ("mean", "x")), match.values["deviation"], match)
        for form in (*centred, match):
            if (result := _normalized(form)) and result.shape == node.shape:
                return result
    return None


def _as_batch_norm(node: Node) -> Node | None:
    for outer in matches(_AS_BATCH_NORM, node):
        for scaled in matches(_over_spread("gain"), outer.values["scale"], outer):
            for centred in matches(("sub", "x", "mean"), scaled.values["deviation"], scaled):
                for match in matches(("mean", "x"), centred.values["mean"], centred):
                    if (result := _normalized(match)) and result.shape == node.shape:
                        gained = Node.of(Elementwise("mul"), (result, match.values["gain"]), node.origins)
                        return Node.of(Elementwise("add"), (gained, match.values["bias"]), node.origins)
    return None


def _normalized(match: Match) -> Node | None:
    x: Value = match.values.get("x", match.values["deviation"])
    reductions = [node for node in match.nodes if isinstance(node.op, Reduce)]
    if any(node.inputs[0].shape != x.shape for node in reductions) or len({node.shape for node in reductions}) > 1:
        return None
    axes = tuple(axis for axis, size in enumerate(reductions[0].shape) if size != x.shape[axis])
    epsilon = scalar(match.values["epsilon"])
    count = prod(x.shape[axis] for axis in axes)
    if epsilon is None or not isfinite(epsilon) or ("count" in match.values and scalar(match.values["count"]) != count):
        return None
    return Node.of(Normalize(axes, epsilon, centred="x" in match.values), [x], match.origins) if axes else None
