"""Which values are worth computing once, into scratch, and not again at each use."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple, TypeAlias

from strop.ir.dtypes import INDEX
from strop.ir.expr import Call, Expr, Linear, Var, limits, linear, split, variable
from strop.ir.rewrite import children, dependencies, rewrite_from_root, walk
from strop.ir.sizes import Dim, greatest, nominal
from strop.ir.tensor import Read, Tensor

AxisSum: TypeAlias = frozenset[tuple[Expr, Dim]]  # a sum of multiples of axes, such as `2 * row + tap`
StrideOf: TypeAlias = Callable[[Tensor, int], Dim]  # gives the stride in memory of one of a tensor's axes

_MOST_COPIES = 32  # of one producer's code, however cheap it is
_DEEPEST = 120  # of an expression after inlining, since the compiler recurses over it
_MOST_REPEATS = 256  # of the axes inside one index, which multiply with each producer that divides them anew


def stored_producers(output: Tensor, stores: bool) -> set[Tensor]:
    """Return the producers that go to scratch. With `stores`, that is each one that is read in several places."""
    often_read = _often_read(output, most_copies=1 if stores else _MOST_COPIES)
    return often_read | _too_large_to_inline(output, often_read)


def _reads(body: Expr) -> set[Read]:
    return {node for node in walk(body) if isinstance(node, Read)}


def _often_read(output: Tensor, most_copies: int) -> set[Tensor]:
    """Return the producers that compute something, and whose code inlining would copy more often than that."""
    copies = Counter({output: 1})
    stored = set()
    for producer in reversed(dependencies(output)):
        if producer.body is None:
            continue
        reads = _reads(producer.body)
        computes = isinstance(producer.body, Call) or len(reads) > 1
        if computes and copies[producer] > most_copies:
            stored.add(producer)
        for read in reads:
            copies[read.tensor] += 1 if producer in stored or producer.reducer else copies[producer]
    return stored


class _InlinedSize(NamedTuple):
    depth: int
    repeats: int  # of axes inside one index


def _too_large_to_inline(output: Tensor, already_stored: set[Tensor]) -> set[Tensor]:
    """Return the producers that, if they were inlined, would make their reader's expression too large."""
    inlined: dict[Tensor, _InlinedSize] = {}
    stored = set()
    for producer in dependencies(output):
        if producer.body is None:
            continue
        size = _inlined_size(producer.body, inlined)
        if size.depth > _DEEPEST or size.repeats > _MOST_REPEATS:
            stored |= {read.tensor for read in _reads(producer.body) if read.tensor in inlined}
            size = _inlined_size(producer.body, {})
        if producer not in already_stored and not producer.reducer:
            inlined[producer] = size
    return stored


def _inlined_size(body: Expr, inlined: Mapping[Tensor, _InlinedSize]) -> _InlinedSize:
    """Return the most that an expression grows to, once the producers that it reads are inlined."""
    known: dict[int, _InlinedSize] = {}

    def visit(node: Expr) -> _InlinedSize:
        if id(node) in known:
            return known[id(node)]
        parts = [visit(child) for child in children(node)]
        depth = 1 + max((part.depth for part in parts), default=0)
        if isinstance(node, Var):
            repeats = 1
        elif node.dtype == INDEX:
            repeats = sum(part.repeats for part in parts)
        else:
            repeats = max((part.repeats for part in parts), default=0)
        if isinstance(node, Read) and node.tensor in inlined:
            depth += inlined[node.tensor].depth
            repeats *= max(inlined[node.tensor].repeats, 1)
        known[id(node)] = _InlinedSize(depth, repeats)
        return known[id(node)]

    return visit(body)


def hoisted(element: Expr, most: int, stride_of: StrideOf) -> Expr:
    """Turn into producers the largest costly parts that take no more than `most` different values.

        sum of where(inside, x[clamp(row + tap - 1)], 0) * w[tap]    becomes    sum of padded[row + tap] * w[tap]

    A producer keeps the order in memory of the tensor that it reads.
    """

    def hoist(part: Expr) -> Expr | None:
        if part.dtype == INDEX:
            return part
        if not _is_costly(part):
            return None
        sums = list(dict.fromkeys(_axis_sums(part)))
        axes = [axis for axis_sum in sums for axis, _ in axis_sum]
        are_independent = len(set(axes)) == len(axes)
        if not sums or not are_independent or prod(nominal(_values_of(axis_sum).size) for axis_sum in sums) > most:
            return None
        return _as_producer(part, _in_memory_order(sums, part, stride_of))

    return rewrite_from_root(element, hoist)


def _is_costly(expr: Expr) -> bool:
    """Whether it computes with values that were read, or reads at an index that is not linear."""
    if isinstance(expr, Read):
        return any(isinstance(node, Call) for index in expr.indices for node in walk(index))
    return isinstance(expr, Call) and expr.dtype != INDEX and any(isinstance(arg, Call | Read) for arg in expr.args)


def _axis_sum(expr: Expr) -> tuple[AxisSum, int] | None:
    """For an index that is linear in the axes, return its terms and their sign: `5 - row` gives `row` and -1."""
    if expr.dtype != INDEX or not isinstance(expr, Var | Linear):
        return None
    terms, _ = split(expr)
    if not terms or not all(isinstance(atom, Var) for atom, _ in terms):
        return None
    sign = 1 if max(nominal(coefficient) for _, coefficient in terms) > 0 else -1
    return frozenset((atom, sign * coefficient) for atom, coefficient in terms), sign


def _axis_sums(expr: Expr) -> Iterator[AxisSum]:
    """Yield the largest sums of axes that an expression holds."""
    seen = set()
    pending = [expr]
    while pending:
        node = pending.pop()
        found = _axis_sum(node)
        if found:
            yield found[0]
        elif id(node) not in seen:
            seen.add(id(node))
            pending += children(node)


class _Values(NamedTuple):
    """Consecutive numbers."""

    start: Dim
    size: Dim


def _values_of(axis_sum: AxisSum) -> _Values:
    low, high = limits(linear(axis_sum))
    return _Values(low, greatest(high + 1 - low, 0))


def _in_memory_order(sums: Sequence[AxisSum], part: Expr, stride_of: StrideOf) -> list[AxisSum]:
    """Order the sums by the strides of the axes that they index, in the largest tensor that uses each."""
    reads = [node for node in walk(part) if isinstance(node, Read)]
    strides: dict[AxisSum, int] = {}
    for read in sorted(reads, key=lambda read: nominal(read.tensor.type.size)):
        for axis, index in enumerate(read.indices):
            strides |= dict.fromkeys(_axis_sums(index), abs(nominal(stride_of(read.tensor, axis))))
    return sorted(sums, key=lambda axis_sum: -strides.get(axis_sum, inf))


def _as_producer(part: Expr, sums: Sequence[AxisSum]) -> Expr:
    """Return a read of a new producer that computes `part`, and has an axis for each sum."""
    values = {axis_sum: _values_of(axis_sum) for axis_sum in sums}
    axes = {axis_sum: variable("i", values[axis_sum].size) for axis_sum in sums}

    def in_producer(index: Expr) -> Expr | None:
        found = _axis_sum(index)
        if found is None:
            return None
        axis_sum, sign = found
        _, offset = split(index)
        return (axes[axis_sum] + values[axis_sum].start) * sign + offset

    shape = tuple(values[axis_sum].size for axis_sum in sums)
    producer = Tensor(shape, part.dtype, "reused", tuple(axes.values()), rewrite_from_root(part, in_producer))
    order = {node: number for number, node in enumerate(walk(part))}  # a set's own differs from run to run
    index = [linear(sorted(axis_sum, key=lambda term: order[term[0]]), -values[axis_sum].start) for axis_sum in sums]
    return producer[index]
