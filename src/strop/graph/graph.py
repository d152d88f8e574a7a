"""A model as a graph of operators on values whose shapes are known, as numbers or as formulas.

Values are compared by identity, so names are labels only and may collide.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from strop.graph.open_sizes import OpenSizes
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.ir.tensor import Shape, TensorType
from strop.ops import Op
from strop.ops.control import Control


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph: an `Input`, a `Constant` or the result of a `Node`."""

    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@dataclass(frozen=True, eq=False)
class Input(Value):
    """A tensor that the caller gives to each run."""

    name: str


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """A tensor that is known while compiling, such as a weight."""

    array: Array = field(repr=False)

    @classmethod
    def of(cls, array: Array) -> Constant:
        return cls(TensorType(array.shape, DType.of(array.dtype)), array)


@dataclass(frozen=True, eq=False)
class Node(Value):
    """An operator and the one value that it yields."""

    op: Op
    inputs: tuple[Value, ...] = field(repr=False)
    origins: tuple[str, ...]  # the nodes of the user's model that this one does the work of

    @classmethod
    def of(cls, op: Op, inputs: Iterable[Value], origins: Iterable[str]) -> Node:
        """Return a node whose type follows from its inputs. Raise `ShapeError` if they do not fit the operator."""
        inputs = tuple(inputs)
        return cls(op.output_type(*(value.type for value in inputs)), op, inputs, tuple(dict.fromkeys(origins)))


@dataclass(frozen=True)
class Graph:
    """A whole model, or the body of a branch or a loop. It is never changed: a pass returns a new one."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]  # each comes after the nodes that it reads
    outputs: Mapping[str, Value]
    checks: Mapping[str, Value] = field(default_factory=dict)  # by error message; a run fails if one of them is true
    sizes: OpenSizes = OpenSizes()

    @property
    def results(self) -> list[Value]:
        """The values that a run must compute: the outputs, and then the checks."""
        return [*self.outputs.values(), *self.checks.values()]

    def consumers(self) -> Mapping[Value, list[Node]]:
        """Return the nodes that read each value, in order. A value that none reads has an empty list."""
        readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    def without_dead_nodes(self) -> Graph:
        """Return the graph without the nodes that no output, check or size depends on."""
        live = {*self.results, *(node for node in self.nodes if isinstance(node.op, Control))}
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.inputs)
        return replace(self, nodes=tuple(node for node in self.nodes if node in live))

    def rewrite(self, rule: Callable[[Node, Node], Value]) -> Graph:
        """Replace each node by `rule(node with its inputs replaced, original node)`.

        Nodes that the rule makes join the graph; those left unused stay until dead nodes are removed.
        This rule drops every negation of a negation:

            def rule(node, original):
                for match in matches(("neg", ("neg", "x")), node):
                    return match.values["x"]
                return node
        """
        replaced: dict[Value, Value] = {}
        nodes: dict[Node, None] = {}

        def add(value: Value) -> None:
            if isinstance(value, Node) and value not in nodes:
                for operand in value.inputs:
                    add(operand)
                nodes[value] = None

        for node in self.nodes:
            inputs = tuple(replaced.get(value, value) for value in node.inputs)
            current = node if inputs == node.inputs else Node(node.type, node.op, inputs, node.origins)
            replaced[node] = rule(current, node)
            add(replaced[node])
        outputs = {name: replaced.get(x, x) for name, x in self.outputs.items()}
        checks = {message: replaced.get(x, x) for message, x in self.checks.items()}
        return Graph(self.inputs, tuple(nodes), outputs, checks, self.sizes)
