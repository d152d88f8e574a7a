"""Build branches and loops. Each body is a function that gets a builder of its own:

    def doubled(inner):
        return [inner.apply("mul", inner.capture(x), 2)]

    (y,) = branch(g, flag(g, is_large), doubled, lambda inner: [inner.capture(x)])

A body is called more than once if that makes its sizes simpler, so it must change nothing outside its builder.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from strop.errors import UnsupportedError, unsupported
from strop.graph.builder import GraphBuilder
from strop.graph.flow import CarriedSize, MergedSize
from strop.graph.graph import Value
from strop.graph.subgraphs import Body, Branch, Repeat
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Dim, equals, is_open, least, symbol, symbols_in
from strop.ir.tensor import TensorType
from strop.ops.base import require
from strop.ops.control import Result

BranchBody: TypeAlias = Callable[[GraphBuilder], Sequence[Value]]

_USUAL_TURNS = 16  # of a loop that may stop early


class RanksDiffer(UnsupportedError):
    """The branches give some results with different numbers of axes."""

    def __init__(self, numbers: Sequence[int]) -> None:
        super().__init__(f"its branches give output {numbers[0]} with different ranks. Give it one rank in both")
        self.numbers = numbers


def flag(g: GraphBuilder, condition: Value) -> Dim:
    """Return one bool as a dim that is 0 or 1."""
    require(condition.type.size == 1, f"the condition must be one value, not {condition.type}")
    (number,) = g.read_sizes(g.cast(condition, BOOL), "condition", usual=1)
    return number


def branch(g: GraphBuilder, condition: Dim, then: BranchBody, otherwise: BranchBody) -> list[Value]:
    """Return the values of `then` in the runs in which a `flag` is 1, and else those of `otherwise`.

    If the flag is the same in every run, only one of them is built, straight into `g`.
    """
    if g.facts.surely(condition >= 1):
        return list(then(g))
    if g.facts.surely(condition <= 0):
        return list(otherwise(g))

    def knowing(fact: bool, body: BranchBody) -> BranchBody:
        def build(inner: GraphBuilder) -> Sequence[Value]:
            if not g.is_read_from_data(condition):  # such a flag tells nothing of other sizes
                inner.require(fact, "this branch is never taken")
            return list(map(inner.capture, body(inner)))

        return build

    yes, yes_values = g.nested(knowing(condition >= 1, then))
    no, no_values = g.nested(knowing(condition <= 0, otherwise))
    require(len(yes_values) == len(no_values), "its branches have different numbers of outputs")
    pairs = list(zip(yes_values, no_values))
    for a, b in pairs:
        require(a.dtype == b.dtype, f"one branch gives {a.dtype} where the other gives {b.dtype}")
    unequal = [number for number, (a, b) in enumerate(pairs) if len(a.shape) != len(b.shape)]
    if unequal:
        raise RanksDiffer(unequal)

    merged: dict[tuple[Dim, Dim], int] = {}  # the symbol for each pair of sizes that has no common formula

    def common_size(a: Dim, b: Dim) -> Dim:
        for size in (a, b):
            is_outer = all(number < yes.first_own_symbol for number in symbols_in(size))
            if is_outer and yes.facts.surely(equals(size, a)) and no.facts.surely(equals(size, b)):
                return size
        if (a, b) not in merged:
            merged[a, b] = g.new_symbol("output size", usual=b + condition * (a - b))
        return g.facts.simplified(symbol(merged[a, b]))

    types = [TensorType(tuple(map(common_size, a.shape, b.shape)), a.dtype) for a, b in pairs]
    sizes = tuple(MergedSize(number, pair) for pair, number in merged.items())
    bodies = (_finished(g, yes, yes_values), _finished(g, no, no_values))
    node = g.emit(Branch(bodies, condition, sizes), *yes.operands, *no.operands)
    return [g.emit(Result(number, type), node) for number, type in enumerate(types)]


def _finished(g: GraphBuilder, inner: GraphBuilder, outputs: Sequence[Value]) -> Body:
    for number, value in enumerate(outputs):
        inner.output(f"{g.origin_name}:output{number}", value)
    return Body(inner.finish())


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    carried: Sequence[Value]
    stacked: Sequence[Value] = ()
    goes_on: Dim = 1  # a `flag`


LoopBody: TypeAlias = Callable[[GraphBuilder, Dim, list[Value]], Turn]  # gets the turn's number and the carried values


@dataclass
class _Attempt:
    """A loop's body, built on some assumptions of what stays the same from turn to turn."""

    turn_symbol: int
    given: list[Value]
    size_symbols: dict[tuple[int, int], int]  # by the number of a carried value and an axis
    result: Turn


def loop(g: GraphBuilder, limit: Dim, initial: Sequence[Value], body: LoopBody) -> tuple[list[Value], list[Value]]:
    """Run a body up to `limit` times. Return the carried values as the last turn leaves them, and the stacks.

    A carried value may change its sizes, but not its rank. All parts of a stack must have one shape. After no turns,
    a stack's other sizes are 0 where only a turn could have told them.
    """
    # The body is first built as if nothing changed, and then again for each thing that proves to.
    changing: set[int] = set()
    resized: set[tuple[int, int]] = set()
    while True:
        inner, attempt = g.nested(lambda inner: _attempt(inner, limit, initial, body, changing, resized))
        new_values, new_axes = _changes(inner, attempt)
        if new_values <= changing and new_axes <= resized:
            break
        changing |= new_values
        resized |= new_axes
        g.discard(inner)

    result = attempt.result
    turn = symbol(attempt.turn_symbol)
    stack_sizes = _sizes_decided_inside(inner, result.stacked, turn)
    may_stop = not inner.facts.surely(result.goes_on >= 1)
    turns_symbol = g.new_symbol("number of turns", usual=least(limit, _USUAL_TURNS) if may_stop else limit)
    turns = g.facts.simplified(symbol(turns_symbol)) if may_stop else limit

    sizes: list[CarriedSize] = []

    def after_the_loop(inner_symbol: int, first: Dim, next: Dim) -> Dim:
        last = g.new_symbol("output size", usual=next)
        sizes.append(CarriedSize(inner_symbol, first, next, last))
        return g.facts.simplified(symbol(last))

    order = sorted(changing)
    shapes = {number: list(initial[number].shape) for number in order}
    for (number, axis), inner_symbol in attempt.size_symbols.items():
        next_size = result.carried[number].shape[axis]
        shapes[number][axis] = after_the_loop(inner_symbol, initial[number].shape[axis], next_size)
    outer_sizes = {size: after_the_loop(inner_symbol, 0, size) for size, inner_symbol in stack_sizes.items()}
    types = [TensorType(tuple(shapes[number]), initial[number].dtype) for number in order]
    types += [TensorType((turns, *(outer_sizes.get(n, n) for n in x.shape)), x.dtype) for x in result.stacked]

    finished = _finished(g, inner, [*(result.carried[number] for number in order), *result.stacked])
    inputs: Sequence[Value] = finished.graph.inputs
    carried = tuple(inputs.index(attempt.given[number]) for number in order)
    op = Repeat((finished,), limit, result.goes_on, attempt.turn_symbol, turns_symbol, carried, tuple(sizes))
    node = g.emit(op, *inner.operands)
    results = [g.emit(Result(number, type), node) for number, type in enumerate(types)]
    last_values = dict(zip(order, results))
    return [last_values.get(number, value) for number, value in enumerate(initial)], results[len(order) :]


def _attempt(
    inner: GraphBuilder,
    limit: Dim,
    initial: Sequence[Value],
    body: LoopBody,
    changing: set[int],
    resized: set[tuple[int, int]],
) -> _Attempt:
    turn_symbol = inner.new_symbol("turn", usual=least(limit, _USUAL_TURNS) // 2)
    size_symbols = {
        (number, axis): inner.new_symbol("carried size", usual=initial[number].shape[axis] + symbol(turn_symbol))
        for number, axis in sorted(resized)
    }
    if is_open(limit) or limit > 0:  # the body of a loop that never runs still tells the shapes of its stacks
        inner.require(symbol(turn_symbol) < limit, "the loop has no turn")
    given = []
    for number, value in enumerate(initial):
        if number in changing:
            own = {axis: symbol(found) for (owner, axis), found in size_symbols.items() if owner == number}
            given.append(inner.carried(value, [own.get(axis, size) for axis, size in enumerate(value.shape)]))
        else:
            given.append(inner.capture(value))
    return _Attempt(turn_symbol, given, size_symbols, body(inner, inner.facts.simplified(symbol(turn_symbol)), given))


def _changes(inner: GraphBuilder, attempt: _Attempt) -> tuple[set[int], set[tuple[int, int]]]:
    """Return the carried values that a turn may change, and those of their axes whose size it may change."""
    require(len(attempt.result.carried) == len(attempt.given), "its body must give each carried value again")
    values = set()
    axes = set()
    for number, (before, after) in enumerate(zip(attempt.given, attempt.result.carried)):
        require(before.dtype == after.dtype, f"a carried value changes from {before.dtype} to {after.dtype}")
        if len(before.shape) != len(after.shape):
            raise unsupported("a carried value whose rank changes", "Give it the same rank before the first turn")
        if after is not before:
            values.add(number)
        for axis, (old, new) in enumerate(zip(before.shape, after.shape)):
            if not inner.facts.surely(equals(old, new)):
                axes.add((number, axis))
    return values, axes


def _sizes_decided_inside(inner: GraphBuilder, stacked: Sequence[Value], turn: Dim) -> dict[Dim, int]:
    """Return the sizes of stacked parts that a turn decides, each with a symbol for its value in the turn before."""
    sizes = dict.fromkeys(size for part in stacked for size in part.shape)
    inside = [size for size in sizes if any(number >= inner.first_own_symbol for number in symbols_in(size))]
    earlier = {size: inner.new_symbol("stacked size", usual=size) for size in inside}
    is_later_turn = least(turn, 1)
    for size, number in earlier.items():
        inner.check_sizes(equals(is_later_turn * size, is_later_turn * symbol(number)))
    return earlier
