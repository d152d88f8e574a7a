"""Match small subgraphs.

A pattern is a name, which stands for one value wherever it recurs; a number, for a scalar constant;
`(function or reducer, *operand patterns)`; or a list of alternatives. For example,
`("mul", "x", ("sigmoid", "x"))` matches SiLU, with the factors in either order.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import TypeAlias

from strop.graph.graph import Constant, Graph, Node, Value
from strop.ops import Elementwise, Op, Reduce

Pattern: TypeAlias = "str | float | tuple[Pattern, ...] | list[Pattern]"

_COMMUTATIVE = ("add", "mul")


@dataclass(frozen=True)
class Match:
    """The value that each name of a pattern stands for, and the nodes that the pattern covers."""

    values: Mapping[str, Value] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()  # each comes before the nodes that it reads

    @property
    def origins(self) -> list[str]:
        return [name for node in reversed(self.nodes) for name in node.origins]


def function_of(value: Value) -> str | None:
    """Return the name by which patterns know a node, such as "add" or "mean"."""
    op = value.op if isinstance(value, Node) else None
    if isinstance(op, Elementwise):
        return op.function
    return op.reducer if isinstance(op, Reduce) else None


def scalar(value: Value) -> float | None:
    """Return the number in a constant of one element, and None for any other value."""
    return value.array.item() if isinstance(value, Constant) and value.type.size == 1 else None


def with_one_reader(graph: Graph) -> set[Value]:
    """Return the values that only one node reads, and that are no results. A pass may change these for that node."""
    return {value for value, readers in graph.consumers().items() if len(readers) == 1} - set(graph.results)


def before_views(value: Value, kinds: type[Op] | UnionType) -> Value:
    """Go back over the views of some kinds, such as `Reshape | Transpose`, and return the first other value."""
    while isinstance(value, Node) and isinstance(value.op, kinds):
        value = value.inputs[0]
    return value


def matches(pattern: Pattern, value: Value, so_far: Match | None = None) -> Iterator[Match]:
    """Yield each way in which `value` fits the pattern. Names keep the values that they have in `so_far`."""
    so_far = so_far or Match()
    if isinstance(pattern, str):
        if so_far.values.get(pattern, value) is value:
            yield Match({**so_far.values, pattern: value}, so_far.nodes)
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(alternative, value, so_far)
    elif not isinstance(pattern, tuple):
        if scalar(value) == pattern:
            yield so_far
    elif isinstance(value, Node) and function_of(value) == pattern[0] and len(value.inputs) == len(pattern) - 1:
        orders = [value.inputs, value.inputs[::-1]] if pattern[0] in _COMMUTATIVE else [value.inputs]
        for operands in orders:
            yield from _all(pattern[1:], operands, Match(so_far.values, (*so_far.nodes, value)))


def _all(patterns: Sequence[Pattern], values: Sequence[Value], so_far: Match) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in matches(patterns[0], values[0], so_far):
        yield from _all(patterns[1:], values[1:], match)
