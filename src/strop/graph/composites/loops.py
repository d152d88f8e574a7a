"""Build loops. As in `control.py`, a body is a function that gets a builder of its own, and may be called again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from strop.errors import ShapeError, UnsupportedError
from strop.graph.builder import GraphBuilder
from strop.graph.composites.control import as_dims, finished_graph, from_dims, implies, size_role, without_unread
from strop.graph.flow import CarriedSize
from strop.graph.graph import Node, Value
from strop.graph.subgraphs import Repeat
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Dim, equals, greatest, is_open, least, symbol
from strop.ir.tensor import TensorType
from strop.ops import Expand
from strop.ops.base import require
from strop.ops.control import Result

_USUAL_TURNS = 16  # of a loop that may stop early
_LARGEST_COUNTER = 1 << 16  # of its first value and its step; larger ones may be meant to wrap


class RankChanges(UnsupportedError):
    """A turn of a loop changes the number of axes of a carried value."""


class FirstTurnError(ShapeError):
    """The body of a loop does not fit the values that it starts with. The loop is still valid if it has no turn."""


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    goes_on: Dim = 1  # a `flag`


LoopBody: TypeAlias = Callable[[GraphBuilder, Dim, list[Value]], Turn]  # gets the turn's number and the carried values


@dataclass
class Changes:
    """What the turns of a loop are known to do to the carried values, which go by their numbers. It only grows."""

    steps: dict[int, int] = field(default_factory=dict)  # of counters, which are formulas in the turn's number
    values: set[int] = field(default_factory=set)  # that change in any other way
    axes: set[tuple[int, int]] = field(default_factory=set)  # of those values, where the size changes


@dataclass
class _Attempt:
    """A loop's body, built on the assumption that nothing changes beyond some `Changes`."""

    changes: Changes
    turn_symbol: int
    given: list[Value]
    size_symbols: dict[tuple[int, int], int]  # by the number of a carried value and an axis
    result: Turn


def loop(
    g: GraphBuilder, limit: Dim, initial: Sequence[Value], body: LoopBody, changes: Changes | None = None
) -> tuple[list[Value], list[Value]]:
    """Run a body up to `limit` times. Return the carried values as the last turn leaves them, and the stacks.

    A carried value may change its sizes, but not its rank. All parts of a stack must have one shape. After no turns,
    a stack's other sizes are 0 where only a turn could have told them.

    The body is first built as if nothing changed, and then again for each thing that proves to. A caller that builds
    the same loop again can pass the same `changes`, so that the attempts of nested loops do not multiply.
    """
    inner, attempt = _settled_body(g, limit, initial, body, changes or Changes())
    changes = attempt.changes
    result = attempt.result
    if limit == 0:
        g.discard(inner)
        return list(initial), [_empty_stack(g, inner, part) for part in result.stacked]

    turn = symbol(attempt.turn_symbol)
    stack_sizes = _sizes_decided_inside(inner, result.stacked, turn)
    # Exporters often repeat the limit in the condition.
    goes_on = 1 if implies(inner, turn + 1 < limit, result.goes_on >= 1) else result.goes_on
    turns_symbol = g.new_symbol("number of turns", usual=limit if goes_on == 1 else least(limit, _USUAL_TURNS))
    turns = limit if goes_on == 1 else g.facts.simplified(symbol(turns_symbol))

    sizes: list[CarriedSize] = []

    def after_the_loop(inner_symbol: int, first: Dim, next: Dim, place: str) -> Dim:
        last = g.new_symbol("output size", next, place)
        sizes.append(CarriedSize(inner_symbol, first, next, last))
        return g.facts.simplified(symbol(last))

    order = sorted(changes.values)
    shapes = {number: list(initial[number].shape) for number in order}
    for (number, axis), inner_symbol in attempt.size_symbols.items():
        first_size = initial[number].shape[axis]
        next_size = result.carried[number].shape[axis]
        shapes[number][axis] = after_the_loop(inner_symbol, first_size, next_size, size_role(number, axis))
    outer_sizes: dict[Dim, Dim] = {}
    for number, part in enumerate(result.stacked, len(initial)):
        for axis, size in enumerate(part.shape):
            if size in stack_sizes and size not in outer_sizes:
                outer_sizes[size] = after_the_loop(stack_sizes[size], 0, size, size_role(number, axis))
    types = [TensorType(tuple(shapes[number]), initial[number].dtype) for number in order]
    for part in result.stacked:
        shape = [outer_sizes[size] if size in outer_sizes else _never_negative(g, size) for size in part.shape]
        types.append(TensorType((turns, *shape), part.dtype))

    given = [attempt.given[number] for number in order]
    graph = finished_graph(g, inner, [*(result.carried[number] for number in order), *result.stacked])
    finished, operands = without_unread(graph, inner, kept=given)
    inputs: Sequence[Value] = finished.graph.inputs
    carried = tuple(map(inputs.index, given))
    node = g.emit(
        Repeat((finished,), limit, goes_on, attempt.turn_symbol, turns_symbol, carried, tuple(sizes)), *operands
    )
    results = [g.emit(Result(number, type), node) for number, type in enumerate(types)]
    last_values = dict(zip(order, results))
    last_values |= {number: _counted(g, initial[number], step * turns) for number, step in changes.steps.items()}
    return [last_values.get(number, value) for number, value in enumerate(initial)], results[len(order) :]


def with_empty_stack_sizes(g: GraphBuilder, x: Value) -> Value:
    """If a value is a loop's stack, return it with 0 for each open size in the runs that take no turn.

    ONNX Runtime returns such shapes. Inside a model they would only make the formulas long.
    """
    if not isinstance(x, Node) or not isinstance(x.op, Result):
        return x
    (owner,) = x.inputs
    if not isinstance(owner, Node) or not isinstance(owner.op, Repeat) or x.op.number < len(owner.op.carried):
        return x
    turns, *sizes = x.shape
    has_turns = g.facts.simplified(least(turns, 1))
    return g.reshape(x, (turns, *(size * has_turns if is_open(size) else size for size in sizes)))


def _settled_body(
    g: GraphBuilder, limit: Dim, initial: Sequence[Value], body: LoopBody, changes: Changes
) -> tuple[GraphBuilder, _Attempt]:
    for number in list(changes.steps):  # what was a counter in an earlier build may now start from data
        if _counter_value(g, initial[number]) is None:
            del changes.steps[number]
            changes.values.add(number)
    is_first = True
    while True:
        try:
            inner, attempt = g.nested(lambda inner: _attempt(inner, limit, initial, body, changes))
        except ShapeError as error:
            if len(changes.values) == len(initial) or changes.axes:
                raise (FirstTurnError(error.args[0]) if is_first else error) from None
            # No constant of the first turn is held against it now. Later builds of the loop do not inherit that.
            changes = Changes(values=set(range(len(initial))))
            continue
        try:
            if not _note_changes(inner, attempt, changes) or limit == 0:
                return inner, attempt
        except RankChanges:
            g.discard(inner)
            raise
        g.discard(inner)
        is_first = False


def _attempt(inner: GraphBuilder, limit: Dim, initial: Sequence[Value], body: LoopBody, changes: Changes) -> _Attempt:
    turn_symbol = inner.new_symbol("turn", usual=least(limit, _USUAL_TURNS) // 2)
    inner.facts.turns.add(turn_symbol)
    size_symbols = {}
    for number, axis in sorted(changes.axes):
        usual = initial[number].shape[axis] + symbol(turn_symbol)
        size_symbols[number, axis] = inner.new_symbol("carried size", usual, size_role(number, axis))
    if limit != 0:  # the body of a loop that never runs still tells the shapes of its stacks
        inner.require(symbol(turn_symbol) < limit, "the loop has no turn")
    turn = inner.facts.simplified(symbol(turn_symbol))
    given = []
    for number, value in enumerate(initial):
        if number in changes.values:
            own = {axis: symbol(found) for (owner, axis), found in size_symbols.items() if owner == number}
            given.append(inner.carried(value, [own.get(axis, size) for axis, size in enumerate(value.shape)]))
        elif number in changes.steps:
            given.append(_counted(inner, inner.capture(value), changes.steps[number] * turn))
        else:
            given.append(inner.capture(value))
    result = body(inner, turn, given)
    carried = list(map(inner.capture, result.carried))
    stacked = list(map(inner.capture, result.stacked))
    return _Attempt(changes, turn_symbol, given, size_symbols, Turn(carried, stacked, result.goes_on))


def _note_changes(inner: GraphBuilder, attempt: _Attempt, changes: Changes) -> bool:
    """Add what a turn may do to the carried values, and return whether any of that is new."""
    require(len(attempt.result.carried) == len(attempt.given), "its body must give each carried value again")
    pairs = list(enumerate(zip(attempt.given, attempt.result.carried)))
    for _, (before, after) in pairs:
        require(before.dtype == after.dtype, f"a carried value changes from {before.dtype} to {after.dtype}")
        if len(before.shape) != len(after.shape):
            raise RankChanges(
                f"a carried value changes from {before.type} to {after.type}, and Strop needs it to keep its rank "
                "after the first turn. Export the model with one rank there"
            )

    known = (dict(changes.steps), set(changes.values), set(changes.axes))
    for number, (before, after) in pairs:
        step = 0 if after is before else _step(inner, before, after)
        if number not in changes.values and step != changes.steps.get(number, 0):
            if step is None or number in changes.steps:
                changes.steps.pop(number, None)
                changes.values.add(number)
            else:
                changes.steps[number] = step
        for axis, (old, new) in enumerate(zip(before.shape, after.shape)):
            if not inner.facts.surely(equals(old, new)):
                changes.axes.add((number, axis))
    return known != (changes.steps, changes.values, changes.axes)


def _counter_value(g: GraphBuilder, value: Value) -> Dim | None:
    dims = as_dims(g, value) if value.type.size == 1 and value.dtype != BOOL else None
    return dims[0] if dims and (is_open(dims[0]) or abs(dims[0]) <= _LARGEST_COUNTER) else None


def _step(inner: GraphBuilder, before: Value, after: Value) -> int | None:
    """Return the number that a turn adds to a counter, or None if the value is no counter."""
    old = _counter_value(inner, before)
    new = None if old is None else _counter_value(inner, after)
    if old is None or new is None:
        return None
    step = inner.facts.simplified(new - old)
    return None if is_open(step) or abs(step) > _LARGEST_COUNTER else step


def _counted(g: GraphBuilder, counter: Value, added: Dim) -> Value:
    first = _counter_value(g, counter)
    assert first is not None
    return from_dims(g, [first + added], counter)


def _never_negative(g: GraphBuilder, size: Dim) -> Dim:
    """What a body requires of a size need not hold if the loop has no turn."""
    return g.facts.simplified(greatest(size, 0))


def _empty_stack(g: GraphBuilder, inner: GraphBuilder, part: Value) -> Value:
    shape = [0 if inner.decides(size) else _never_negative(g, size) for size in part.shape]
    return g.emit(Expand((0, *shape)), g.scalar(0, part.dtype))


def _sizes_decided_inside(inner: GraphBuilder, stacked: Sequence[Value], turn: Dim) -> dict[Dim, int]:
    """Return the sizes of stacked parts that a turn decides, each with a symbol for its value in the turn before."""
    sizes = dict.fromkeys(size for part in stacked for size in part.shape if inner.decides(size))
    earlier = {size: inner.new_symbol("stacked size", usual=size) for size in sizes}
    is_later_turn = least(turn, 1)
    for size, number in earlier.items():
        inner.check_sizes(equals(is_later_turn * size, is_later_turn * symbol(number)))
    return earlier
