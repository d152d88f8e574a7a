"""Build branches, as `loops.py` does loops. Each body is a function that gets a builder of its own:

    def doubled(inner):
        return [inner.apply("mul", inner.capture(x), 2)]

    (y,) = branch(g, flag(g, is_large), doubled, lambda inner: [inner.capture(x)])

A body is called more than once if that makes its sizes simpler, so it must change nothing outside its builder.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from strop.errors import OpenSizeError, ShapeError, UnsupportedError
from strop.graph.builder import GraphBuilder
from strop.graph.flow import MergedSize
from strop.graph.graph import Constant, Graph, Value
from strop.graph.open_sizes import Requirement
from strop.graph.size_arithmetic import MOST_ELEMENTS
from strop.graph.subgraphs import Body, Branch
from strop.ir.dtypes import BOOL, INT32, INT64
from strop.ir.formulas import symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Condition, Dim, equals, is_open, symbol
from strop.ir.tensor import Shape, TensorType
from strop.ops.base import require
from strop.ops.control import Result

BranchBody: TypeAlias = Callable[[GraphBuilder], Sequence[Value]]


class RanksDiffer(UnsupportedError):
    """The branches give some results with different numbers of axes."""

    def __init__(self, numbers: Sequence[int], is_decided_by_data: bool) -> None:
        super().__init__("the rank of its result differs from run to run. Export the model with one rank there")
        self.numbers = numbers
        self._is_decided_by_data = is_decided_by_data

    def refusal(self) -> UnsupportedError:
        """Return the error for ranks that nothing joins. If shapes alone decide them, each shape can be compiled."""
        return (UnsupportedError if self._is_decided_by_data else OpenSizeError)(self.args[0])


def flag(g: GraphBuilder, condition: Value) -> Dim:
    """Return one bool as a dim that is 0 or 1."""
    (number,) = g.read_sizes(g.cast(one_value(g, condition, "condition"), BOOL), "condition", usual=1)
    return number


def one_value(g: GraphBuilder, x: Value, role: str) -> Value:
    """Return a tensor of one element as a scalar."""
    g.require(equals(x.type.size, 1), f"the {role} must be one value, not {x.type}")
    return g.reshape(x, ())


def rule_out(g: GraphBuilder, condition: Dim, part: str, error: ShapeError) -> None:
    """Refuse the runs in which a dim is not 0, since they would come to a `part` of the node that cannot be built."""
    is_avoided = g.facts.decided(condition <= 0)
    if isinstance(is_avoided, Condition):
        g.facts.add(Requirement(is_avoided, f"node {g.origin_name!r}, whose {part} cannot run ({error}),"))
    elif not is_avoided:
        raise error


def implies(g: GraphBuilder, premise: bool, conclusion: bool) -> bool:
    """Whether one comparison of dims is sure to hold wherever another does."""
    premise = g.facts.decided(premise)
    if not isinstance(premise, Condition):
        return not premise or g.facts.surely(conclusion)
    facts = g.facts.before(LARGEST_SYMBOL)
    try:
        facts.add(Requirement(premise, "the premise"))
    except ShapeError:
        return True
    return facts.surely(conclusion)


def as_dims(g: GraphBuilder, value: Value) -> Shape | None:
    """Return the elements of a small tensor of integers that follows from sizes, or None for any other."""
    is_small = not is_open(value.type.size) and value.type.size <= MOST_ELEMENTS
    formulas = g.formulas(value) if is_small and value.dtype in (BOOL, INT32, INT64) else None
    return None if formulas is None else tuple(formulas.ravel().tolist())


def from_dims(g: GraphBuilder, dims: Sequence[Dim], like: Value) -> Value:
    return g.reshape(g.sizes([g.facts.simplified(dim) for dim in dims], like.dtype), like.shape)


def size_role(number: int, axis: int) -> str:
    """Name a size for `new_symbol`, so that the facts about it never pass to another in a later build."""
    return f"axis {axis} of value {number}"


def finished_graph(g: GraphBuilder, inner: GraphBuilder, outputs: Sequence[Value]) -> Graph:
    for number, value in enumerate(outputs):
        inner.output(f"{g.origin_name}:output{number}", value)
    return inner.finish()


def without_unread(graph: Graph, inner: GraphBuilder, kept: Collection[Value] = ()) -> tuple[Body, list[Value]]:
    """Drop the inputs of which a sub-graph needs at most the shape. Also return the operands of the others."""
    read = {*kept, *graph.results, *(value for node in graph.nodes for value in node.inputs)}
    operands = {value: operand for value, operand in zip(graph.inputs, inner.operands) if value in read}
    return Body(replace(graph, inputs=tuple(operands))), list(operands.values())


class _Side:
    """One branch, built."""

    def __init__(self, g: GraphBuilder, condition: Dim, is_taken: bool, body: BranchBody) -> None:
        def build(inner: GraphBuilder) -> list[Value]:
            if not g.is_read_from_data(condition):  # such a flag tells nothing of other sizes
                inner.require(is_taken, "it is never taken")
            return list(map(inner.capture, body(inner)))

        self.inner, self.values = g.nested(build)
        self.dims = [as_dims(self.inner, value) for value in self.values]
        self._operands: dict[Value, Value] = dict(zip(self.inner.finish().inputs, self.inner.operands))

    def passed_on(self, number: int) -> Value | None:
        """Return the outer value that one of its results is, if any."""
        value = self.values[number]
        return value if isinstance(value, Constant) else self._operands.get(value)


def branch(
    g: GraphBuilder, condition: Dim, then: BranchBody, otherwise: BranchBody, shapes: Collection[int] = ()
) -> list[Value]:
    """Return the values of `then` in the runs in which a `flag` is 1, and else those of `otherwise`.

    If the flag is the same in every run, only one of them is built, straight into `g`. So it is if the other raises
    `ShapeError`, and the runs that would take that one are refused.

    `shapes` numbers the results that may serve as shapes. For those, a different length counts as a different rank.
    """
    if g.facts.surely(condition >= 1):
        return list(then(g))
    if g.facts.surely(condition <= 0):
        return list(otherwise(g))
    try:
        yes = _Side(g, condition, condition >= 1, then)
    except ShapeError as error:
        rule_out(g, condition, "first branch", error)
        return list(otherwise(g))
    try:
        no = _Side(g, condition, condition <= 0, otherwise)
    except ShapeError as error:
        g.discard(yes.inner)
        rule_out(g, 1 - condition, "second branch", error)
        return list(then(g))
    except UnsupportedError:
        g.discard(yes.inner)
        raise
    unequal = _unequal_ranks(yes, no, shapes)
    if unequal:
        g.discard(yes.inner)
        raise RanksDiffer(unequal, _is_decided_in_the_run(g, condition))
    return _joined(g, condition, yes, no)


def _is_decided_in_the_run(g: GraphBuilder, size: Dim) -> bool:
    return any(number >= g.facts.first_decided for number in symbols_in(size))


def _unequal_ranks(yes: _Side, no: _Side, shapes: Collection[int]) -> list[int]:
    require(len(yes.values) == len(no.values), "its branches have different numbers of outputs")
    unequal = []
    for number, (a, b) in enumerate(zip(yes.values, no.values)):
        require(a.dtype == b.dtype, f"one branch gives {a.dtype} where the other gives {b.dtype}")
        is_shape = number in shapes and yes.dims[number] is not None and no.dims[number] is not None
        if len(a.shape) != len(b.shape) or (is_shape and a.shape != b.shape):
            unequal.append(number)
    return unequal


def _joined(g: GraphBuilder, condition: Dim, yes: _Side, no: _Side) -> list[Value]:
    merged: dict[tuple[Dim, Dim], int] = {}  # the symbol for each pair of sizes that has no common formula

    def common_formula(a: Dim, b: Dim) -> Dim | None:
        for size in (a, b):
            is_outer = not yes.inner.decides(size)
            if is_outer and yes.inner.facts.surely(equals(size, a)) and no.inner.facts.surely(equals(size, b)):
                return size
        return None

    def common_size(number: int, axis: int) -> Dim:
        a = yes.values[number].shape[axis]
        b = no.values[number].shape[axis]
        size = common_formula(a, b)
        if size is not None:
            return size
        if (a, b) not in merged:
            merged[a, b] = g.new_symbol("output size", b + condition * (a - b), size_role(number, axis))
        return g.facts.simplified(symbol(merged[a, b]))

    def common_value(number: int) -> Value | None:
        """Return a result that is the same whichever branch runs."""
        a = yes.dims[number]
        b = no.dims[number]
        if a is None or b is None or yes.values[number].shape != no.values[number].shape:
            return yes.passed_on(number) if yes.passed_on(number) is no.passed_on(number) else None
        dims = [dim for dim in map(common_formula, a, b) if dim is not None]
        return from_dims(g, dims, yes.values[number]) if len(dims) == len(a) else None

    results = {number: value for number in range(len(yes.values)) if (value := common_value(number))}
    varying = [number for number in range(len(yes.values)) if number not in results]
    types = []
    for number in varying:
        like = no.values[number]
        types.append(TensorType(tuple(common_size(number, axis) for axis in range(len(like.shape))), like.dtype))
    if not merged and not _is_decided_in_the_run(g, condition):
        # A program gets the words in which a run notes its path only if it has a decided symbol.
        merged[1, 0] = g.new_symbol("condition", usual=condition)
    sizes = tuple(MergedSize(number, pair) for pair, number in merged.items())
    (first, first_operands), (second, second_operands) = (
        without_unread(finished_graph(g, side.inner, [side.values[number] for number in varying]), side.inner)
        for side in (yes, no)
    )
    node = g.emit(Branch((first, second), condition, sizes), *first_operands, *second_operands)
    for position, (number, type) in enumerate(zip(varying, types)):
        results[number] = g.emit(Result(position, type), node)
    return [results[number] for number in sorted(results)]
