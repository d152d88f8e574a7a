"""Turn a graph with branches and loops into a straight line of nodes with fixed shapes, as a GPU needs.

    for turn in range(2): x = f(x, turn)    ->    x = f(f(x, 0), 1)
    y = a(x) if flag else b(x)              ->    y = where(flag, a(x), b(x))

The graph is built again node by node, with a number for each symbol. Where both sides of a branch are computed, the
checks of a side count only in the runs that take it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from strop.errors import Listing, ShapeError, UnsupportedError
from strop.graph.builder import GraphBuilder
from strop.graph.graph import Graph, Node, Value
from strop.graph.open_sizes import DecidedSize, Requirement
from strop.graph.sizes_from_data import sizes_from_data
from strop.graph.subgraphs import Branch, Repeat, operands_by_body
from strop.ir.dtypes import BOOL
from strop.ir.formulas import symbols_in
from strop.ir.sizes import value_of
from strop.ir.substitution import at_sizes, has_open_sizes
from strop.ops import Op
from strop.ops.control import Control, ReadSizes, Result
from strop.ops.sizes import FromSizes, Progression

MOST_UNROLLED_NODES = 20_000  # in all the turns of all loops

_Truth: TypeAlias = bool | Value  # known now, or one bool of the graph


def require_no_sizes_from_data(graph: Graph, reason: str) -> None:
    """Refuse what no shapes can cure. `reason` says why sizes must be fixed."""
    sizes = sizes_from_data(graph)
    if sizes:
        raise _refusal(sizes, reason)


def straightened(graph: Graph, reason: str) -> Graph:
    """Return a graph that decides no sizes, given one whose inputs have fixed shapes."""
    require_no_sizes_from_data(graph, reason)
    g = GraphBuilder()
    inputs = [g.input(value.name, value.type) for value in graph.inputs]
    outputs = _Straightener(g, graph, reason).replay(graph, inputs, _Scope([0] * graph.sizes.count))
    for name, value in zip(graph.outputs, outputs):
        g.output(name, value)
    return g.finish()


def _refusal(sizes: Sequence[DecidedSize], reason: str) -> UnsupportedError:
    listing = Listing(dict.fromkeys(f"  {size}" for size in sizes), "\n", shown=8)
    return UnsupportedError(
        f"{reason}, but only a run decides:\n{listing}\n"
        "Compile the model where sizes may stay open, as for a processor. Or export it with constants for such sizes "
        "and inputs for such numbers, or cut it before those nodes with --outputs."
    ).quoting(listing)


@dataclass
class _Scope:
    """What is known at one place in a graph."""

    values: list[int]  # of the symbols
    known: set[int] = field(default_factory=set)  # the symbols that have been decided, flags included
    flags: dict[int, Value] = field(default_factory=dict)  # the symbols that stand for a bool of the graph
    is_taken: _Truth = True  # whether a run comes here
    loop: str | None = None  # the name of the outermost one around this place

    def inner(self) -> "_Scope":
        return replace(self, values=list(self.values), known=set(self.known), flags=dict(self.flags))

    def bind(self, symbol: int, value: int) -> None:
        self.values[symbol] = value
        self.known.add(symbol)


class _Straightener:
    def __init__(self, g: GraphBuilder, model: Graph, reason: str) -> None:
        self._g = g
        self._sizes = model.sizes
        self._reason = reason
        self._unrolled_nodes = 0
        self._constants: dict[tuple[Op, tuple[Value, ...]], Value] = {}  # so that all turns share their weights

    def replay(self, graph: Graph, inputs: Sequence[Value], scope: _Scope) -> list[Value]:
        """Add a graph's nodes and checks, and return its outputs. Raise `ShapeError` if no run can get through it."""
        new: dict[Value, Value] = dict(zip(graph.inputs, inputs))
        results: dict[Value, list[Value | None]] = {}  # of each branch and loop; None is a stack with no parts
        waiting = self._check_requirements(graph.sizes.all_requirements, scope)
        self._count_unrolled(1 + len(graph.nodes), scope)
        for node in graph.nodes:
            op = node.op
            operands = tuple(new.get(value, value) for value in node.inputs)
            if isinstance(op, Control):
                results[node] = self._control(replace(node, inputs=operands), scope)
                waiting = self._check_requirements(waiting, scope)
            elif isinstance(op, Result):
                result = results[node.inputs[0]][op.number]
                new[node] = result or self._g.constant(np.zeros(at_sizes(node.shape, scope.values), node.dtype))
            else:
                new[node] = self._emit(at_sizes(op, scope.values), operands, node)
        for message, failed in graph.checks.items():
            self._check(new.get(failed, failed), message, scope)
        return [new.get(value, value) for value in graph.outputs.values()]

    def _emit(self, op: Op, operands: tuple[Value, ...], original: Node) -> Value:
        g = self._g
        if isinstance(op, FromSizes | Progression) and has_open_sizes(original.op):
            return g.constant(op.evaluate())
        if (op, operands) in self._constants:
            return self._constants[op, operands]
        try:
            with g.origin(original.origins[0], op.kind):
                value = g.emit(op, *operands)
        except ShapeError as error:
            raise ShapeError(f"node {original.origins[0]!r}: {error}") from None
        if not g.source(value):
            self._constants[op, operands] = value
        return value

    def _count_unrolled(self, count: int, scope: _Scope) -> None:
        if scope.loop is None:
            return
        self._unrolled_nodes += count
        if self._unrolled_nodes > MOST_UNROLLED_NODES:
            raise UnsupportedError(
                f"{self._reason}, so loops are unrolled, and with node {scope.loop!r} that takes more than "
                f"{MOST_UNROLLED_NODES:,} operators. Give it fewer turns, or compile the model for a processor."
            )

    # Checks

    def _check_requirements(self, requirements: Sequence[Requirement], scope: _Scope) -> list[Requirement]:
        """Check those whose symbols have been decided, and return the others."""
        waiting = []
        for requirement in requirements:
            if not requirement.symbols <= scope.known:
                waiting.append(requirement)
                continue
            holds = self._truth(requirement.condition.holds, requirement.symbols, scope)
            if holds is not True:
                problem = f"{requirement.origin} needs {self._sizes.in_words(str(requirement.condition))}"
                if holds is False:
                    raise ShapeError(problem)
                self._check(self._g.apply("not", holds), problem, scope)
        return waiting

    def _check(self, failed: Value, problem: str, scope: _Scope) -> None:
        known = self._g.contents(failed)
        if known is None or known.any():
            self._g.check(self._and(scope.is_taken, failed), problem)

    def _and(self, first: _Truth, second: Value) -> Value:
        return self._g.apply("and", first, second) if isinstance(first, Value) else second

    def _truth(self, holds: Callable[[Sequence[int]], bool], symbols: set[int], scope: _Scope) -> _Truth:
        """Return a condition on some symbols. It is worked out for each value of the flags among them."""
        flags = symbols & scope.flags.keys()
        if not flags:
            return holds(scope.values)
        flag = min(flags)
        cases = []
        for value in (1, 0):
            scope.values[flag] = value
            cases.append(self._truth(holds, symbols - {flag}, scope))
        if cases[0] is cases[1]:
            return cases[0]
        if cases == [True, False]:
            return scope.flags[flag]
        sides = [case if isinstance(case, Value) else self._g.scalar(case, BOOL) for case in cases]
        return self._g.apply("where", scope.flags[flag], *sides)

    # Control

    def _control(self, node: Node, scope: _Scope) -> list[Value | None]:
        op = node.op
        if isinstance(op, ReadSizes):
            self._read(node, op, scope)
            return []
        if isinstance(op, Branch):
            return list(self._branch(node, op, scope))
        assert isinstance(op, Repeat)
        return self._loop(node, op, scope)

    def _read(self, node: Node, op: ReadSizes, scope: _Scope) -> None:
        g = self._g
        (source,) = node.inputs
        contents = g.contents(source)
        for position, symbol in enumerate(op.symbols):
            if contents is not None:
                scope.bind(symbol, int(contents.flat[position]))
                if scope.values[symbol] < 0:
                    size = self._sizes.decided[symbol]
                    raise ShapeError(f"{size} is {scope.values[symbol]:,}, but a size cannot be negative")
                continue
            assert source.dtype == BOOL, "other sizes from data have been refused"
            with g.origin(node.origins[0], op.kind):
                scope.flags[symbol] = g.pick(g.reshape(source, (source.type.size,)), 0, position)
            scope.known.add(symbol)

    def _branch(self, node: Node, op: Branch, scope: _Scope) -> list[Value]:
        g = self._g
        bodies = list(operands_by_body(node))

        def side(number: int, is_taken: _Truth) -> tuple[list[Value], list[int]]:
            """Return the outputs of a body, and what it makes of the merged sizes."""
            inner = replace(scope.inner(), is_taken=is_taken)
            outputs = self.replay(*bodies[number], inner)
            return outputs, [value_of(size.by_branch[number], inner.values) for size in op.sizes]

        is_first = self._truth(lambda values: value_of(op.condition, values) != 0, symbols_in(op.condition), scope)
        if isinstance(is_first, bool):
            sides = [side(0 if is_first else 1, scope.is_taken)]
        else:
            with g.origin(node.origins[0], op.kind):
                conditions = [self._and(scope.is_taken, x) for x in (is_first, g.apply("not", is_first))]
            sides = []
            for number, is_taken in enumerate(conditions):
                try:
                    sides.append(side(number, is_taken))
                except ShapeError as error:  # as in the side that was written for other shapes
                    if number and not sides:
                        raise
                    g.check(is_taken, str(error).rstrip("."))

        (outputs, values), (other_outputs, other_values) = sides[0], sides[-1]
        unequal = [size.symbol for size, a, b in zip(op.sizes, values, other_values) if a != b]
        if unequal:
            raise _refusal([self._sizes.decided[symbol] for symbol in unequal], self._reason)
        for size, value in zip(op.sizes, values):
            scope.bind(size.symbol, value)
        if len(sides) == 1:
            return outputs
        assert isinstance(is_first, Value)
        with g.origin(node.origins[0], op.kind):
            return [a if a is b else g.apply("where", is_first, a, b) for a, b in zip(outputs, other_outputs)]

    def _loop(self, node: Node, op: Repeat, scope: _Scope) -> list[Value | None]:
        g = self._g
        ((body, operands),) = operands_by_body(node)
        inputs = list(operands)
        values = [value_of(size.first, scope.values) for size in op.sizes]
        stacks: list[list[Value]] = [[] for _ in range(len(body.outputs) - len(op.carried))]
        limit = value_of(op.limit, scope.values)
        turn = 0
        while turn < limit:
            inner = replace(scope.inner(), loop=scope.loop or node.origins[0])
            inner.bind(op.turn, turn)
            for size, value in zip(op.sizes, values):
                inner.bind(size.symbol, value)
            outputs = self.replay(body, inputs, inner)
            for position, output in zip(op.carried, outputs):
                inputs[position] = output
            for parts, output in zip(stacks, outputs[len(op.carried) :]):
                parts.append(output)
            values = [value_of(size.next, inner.values) for size in op.sizes]
            turn += 1
            if value_of(op.goes_on, inner.values) == 0:
                break

        scope.bind(op.turns, turn)
        for size, value in zip(op.sizes, values):
            scope.bind(size.last, value)
        with g.origin(node.origins[0], op.kind):
            stacked = [g.concat([g.reshape(x, (1, *x.shape)) for x in parts], 0) if turn else None for parts in stacks]
        return [*(inputs[position] for position in op.carried), *stacked]
