"""A pass with its name and place, and the checks after one that a user wrote."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

from strop.errors import InputError, PluginError, blaming
from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.open_sizes import OpenSizes, Requirement
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Condition
from strop.ir.tensor import TensorType
from strop.ops import Op
from strop.ops.control import Control


@dataclass(frozen=True)
class Pass:
    """A function from graph to graph, with the name that users know it by and its place among the others."""

    name: str
    function: Callable[[Graph], Graph]
    level: int | None = None  # the optimisation level from which it runs by default
    before: str | None = None
    after: str | None = None
    handles_open_sizes: bool = False  # whether it can take open sizes, as every built-in pass can

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]*", self.name):
            raise PluginError(f"{self.name!r} cannot name a pass. Use letters, digits and underscores.")
        if self.level not in (None, 0, 1, 2, 3):
            raise PluginError(f"the pass {self.name!r} has level {self.level!r}. Give 0, 1, 2, 3 or None.")
        if self.before and self.after:
            raise PluginError(f"the pass {self.name!r} has both `before` and `after`. Keep one.")

    @classmethod
    def of(cls, function: Any, name: str | None = None, **place: Any) -> "Pass":
        if not callable(function):
            raise InputError(f"{function!r} is not a pass. Give a function from Graph to Graph, or a pass's name.")
        return cls(name or getattr(function, "__name__", type(function).__name__).strip("<>"), function, **place)

    def __call__(self, graph: Graph) -> Graph:
        return self.function(graph)

    def checked(self, graph: Graph) -> Graph:
        """Run a pass that a user wrote, and raise `PluginError` if it fails or returns a broken graph."""
        # The pass gets mappings of its own, so that changing them in place cannot hide a fault.
        given = Graph(graph.inputs, graph.nodes, dict(graph.outputs), dict(graph.checks), graph.sizes)
        with blaming(f"the pass {self.name!r}"):
            result = self.function(given)
            fault = _fault(graph, result)
        if fault:
            raise PluginError(f"the pass {self.name!r} broke the graph: {fault}. Correct it, or disable it.")
        outputs = {name: result.outputs[name] for name in graph.outputs}
        return Graph(graph.inputs, tuple(result.nodes), outputs, result.checks, _sizes_after(graph, result))


@dataclass(frozen=True)
class ModelPass(Pass):
    """A pass that is given only the model's own graph, and goes into the sub-graphs by itself."""


def _sizes_after(before: Graph, after: Graph) -> OpenSizes:
    """Add what a pass's own nodes need of open sizes to the requirements, so that none of them reads out of bounds."""

    def needs(graph: Graph) -> dict[Condition, Node]:
        return {need: node for node in graph.nodes for need in node.op.conditions(*(x.type for x in node.inputs))}

    known = needs(before)
    added = [
        Requirement(condition, f"node {node.origins[0]!r} ({node.op.kind})")
        for condition, node in needs(after).items()
        if condition not in known
    ]
    return before.sizes.requiring(added)


@overload
def graph_pass(function: Callable[[Graph], Graph], /) -> Pass: ...
@overload
def graph_pass(
    *,
    name: str | None = None,
    before: str | None = None,
    after: str | None = None,
    level: int | None = None,
    handles_open_sizes: bool = False,
) -> Callable[[Callable[[Graph], Graph]], Pass]: ...
def graph_pass(
    function: Callable[[Graph], Graph] | None = None,
    /,
    *,
    name: str | None = None,
    before: str | None = None,
    after: str | None = None,
    level: int | None = None,
    handles_open_sizes: bool = False,
) -> Pass | Callable[[Callable[[Graph], Graph]], Pass]:
    """Turn a function from `Graph` to `Graph` into a pass. Use it as a decorator. See docs/extending/passes.md.

    name: The name of the pass. By default it is the function's.
    before, after: The name of another pass. With neither, the pass runs last, just before fusion.
    level: When the pass is given as a plugin, it runs at this optimisation level and above. With `None`, it runs only
        when a pipeline names it.
    handles_open_sizes: Whether it can take sizes that are known only when the model runs. If not, a model with open
        dimensions is compiled for each shape, and the pass sees only numbers.
    """

    def make(function: Callable[[Graph], Graph]) -> Pass:
        return Pass.of(function, name, level=level, before=before, after=after, handles_open_sizes=handles_open_sizes)

    return make if function is None else make(function)


def _fault(before: Graph, after: object) -> str | None:
    if not isinstance(after, Graph):
        return f"it returned {type(after).__name__}, not a Graph"
    if tuple(after.inputs) != before.inputs:
        return "it changed the model's inputs"
    if after.outputs.keys() != before.outputs.keys():
        return f"the outputs were {list(before.outputs)}, and are now {list(after.outputs)}"
    known: set[Value] = set(before.inputs)
    for node in after.nodes:
        if not isinstance(node, Node) or not isinstance(node.op, Op):
            return f"its nodes include a {type(node).__name__} that is not a Node with an operator"
        if not node.origins or not all(isinstance(name, str) for name in node.origins):
            return f"a {node.op.kind} node has no origins, which are the names of the nodes that it replaces"
        fault = "is listed twice" if node in known else _node_fault(node, known)
        if fault:
            return f"node {node.origins[0]!r} ({node.op.kind}) {fault}"
        known.add(node)
    if _controls(after) != _controls(before):
        return "it dropped, changed or reordered a branch, a loop or a node that reads sizes"
    for name, value in after.outputs.items():
        if fault := _value_fault(value, known):
            return f"output {name!r} is {fault}"
        if value.type != before.outputs[name].type:
            return f"output {name!r} was {before.outputs[name].type}, and is now {value.type}"
    if any(_value_fault(x, known) or x.dtype != BOOL or x.type.size != 1 for x in after.checks.values()):
        return "a check is not one bool of the graph"
    return None


def _controls(graph: Graph) -> list[tuple[Op, list[TensorType]]]:
    return [(node.op, [x.type for x in node.inputs]) for node in graph.nodes if isinstance(node.op, Control)]


def _node_fault(node: Node, known: set[Value]) -> str | None:
    for value in node.inputs:
        if fault := _value_fault(value, known):
            return f"reads {fault}"
    try:
        computed = node.op.output_type(*(value.type for value in node.inputs))
    except (InputError, LookupError, TypeError, ValueError) as error:
        return f"does not fit its inputs ({error})"
    return None if computed == node.type else f"is marked as {node.type}, but computes {computed}"


def _value_fault(value: object, known: set[Value]) -> str | None:
    if isinstance(value, Constant):
        return None if Constant.of(value.array).type == value.type else f"a constant that is not {value.type}"
    if not isinstance(value, Node | Input):
        return f"a {type(value).__name__}, which is not a Node, an Input or a Constant"
    return None if value in known else "a value that no earlier node computes"
