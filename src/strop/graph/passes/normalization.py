"""Recognise layer, instance and RMS normalisation that is written out in arithmetic.

d = x - mean(x);  d / sqrt(mean(d * d) + epsilon)                    ->  normalize(x)
s = gain / sqrt(mean(d * d) + epsilon);  x * s + (bias - mean(x) * s)  ->  normalize(x) * gain + bias

A mean may be a sum that is scaled, and the variance may be `mean(x * x) - mean(x) ** 2`, as in Flax and Keras.
"""

from collections.abc import Iterator
from math import isclose, isfinite, prod

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import Match, Pattern, matches, scalar
from strop.ir.dtypes import FLOAT32
from strop.ir.sizes import Dim, is_open
from strop.ops import Elementwise, Normalize, Reduce


def _mean(value: Pattern, of: str) -> Pattern:
    """`of` tells apart the scalars of different means, which are checked against the number of elements later."""
    total = ("sum", value)
    return [("mean", value), ("div", total, f"count of {of}"), ("mul", total, f"share of {of}")]


_BY_SQUARES: Pattern = ("sub", _mean(("mul", "x", "x"), "squares"), ("mul", "mean", "mean"))
_VARIANCE: Pattern = [
    _mean(("mul", "deviation", "deviation"), "squares"),
    _BY_SQUARES,
    ("max", 0, _BY_SQUARES),  # since rounding may make the difference negative
    ("max", _BY_SQUARES, 0),
]
_SPREAD: Pattern = ("sqrt", ("add", _VARIANCE, "epsilon"))


def _over_spread(value: Pattern) -> Pattern:
    return [("div", value, _SPREAD), ("mul", value, [("reciprocal", _SPREAD), ("div", 1, _SPREAD)])]


_PLAIN = _over_spread("deviation")
_WITH_GAIN: Pattern = ("mul", "deviation", _over_spread("gain"))
_AS_BATCH_NORM: Pattern = ("add", ("mul", "x", "scale"), ("sub", "bias", ("mul", "mean", "scale")))


def recognise_normalization(graph: Graph) -> Graph:
    def recognise(node: Node, _: Node) -> Value:
        if node.dtype != FLOAT32:
            return node
        return _plain(node) or _with_gain(node) or _as_batch_norm(node) or node

    return graph.rewrite(recognise)


def _plain(node: Node) -> Node | None:
    for result, _ in _normalizations(_PLAIN, node):
        return result
    return None


def _with_gain(node: Node) -> Node | None:
    for result, match in _normalizations(_WITH_GAIN, node):
        return Node.of(Elementwise("mul"), (result, match.values["gain"]), node.origins)
    return None


def _as_batch_norm(node: Node) -> Node | None:
    for outer in matches(_AS_BATCH_NORM, node):
        for scaled in matches(_over_spread("gain"), outer.values["scale"], outer):
            for match in _centred(scaled):
                result = _normalized(match)
                if result and result.shape == node.shape:
                    gained = Node.of(Elementwise("mul"), (result, match.values["gain"]), node.origins)
                    return Node.of(Elementwise("add"), (gained, match.values["bias"]), node.origins)
    return None


def _normalizations(pattern: Pattern, node: Node) -> Iterator[tuple[Node, Match]]:
    """Yield a `Normalize` for each way in which the node fits the pattern. Those that subtract the mean come first."""
    for match in matches(pattern, node):
        uncentred = [] if "mean" in match.values else [match]
        for form in (*_centred(match), *uncentred):
            result = _normalized(form)
            if result and result.shape == node.shape:
                yield result, form


def _centred(match: Match) -> Iterator[Match]:
    """Yield the match again, if its `mean` is that of `x`, and its `deviation` is their difference."""
    deviation = match.values.get("deviation")
    for form in [match] if deviation is None else matches(("sub", "x", "mean"), deviation, match):
        yield from matches(_mean("x", "x"), form.values["mean"], form)


def _normalized(match: Match) -> Node | None:
    x: Value = match.values.get("x") or match.values["deviation"]
    reductions = [node for node in match.nodes if isinstance(node.op, Reduce)]
    if any(node.inputs[0].shape != x.shape for node in reductions) or len({node.shape for node in reductions}) > 1:
        return None
    axes = tuple(axis for axis, size in enumerate(reductions[0].shape) if size != x.shape[axis])
    epsilon = scalar(match.values["epsilon"])
    count = prod(x.shape[axis] for axis in axes)
    if epsilon is None or not isfinite(epsilon) or not _divides_by(match, count):
        return None
    return Node.of(Normalize(axes, epsilon, centred="x" in match.values), [x], match.origins) if axes else None


def _divides_by(match: Match, count: Dim) -> bool:
    """Whether each sum that stands for a mean is divided by `count`, or multiplied by its reciprocal."""
    for name, value in match.values.items():
        number = scalar(value)
        if name.startswith("count of") and number != count:
            return False
        if name.startswith("share of") and not _is_reciprocal(number, count):
            return False
    return True


def _is_reciprocal(number: float | None, count: Dim) -> bool:
    return number is not None and not is_open(count) and isclose(number * count, 1, rel_tol=FLOAT32.epsilon)
