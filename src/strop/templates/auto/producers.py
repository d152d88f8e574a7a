"""Which values are worth computing once, into scratch, and not again at each use."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import NamedTuple

from strop.ir.expr import INDEX, Call, Expr, Linear, Var, bounds, linear, split, variable
from strop.ir.rewrite import children, rewrite_from_root, stages, walk
from strop.ir.tensor import Read, Tensor

Form = frozenset[tuple[Expr, int]]  # a sum of multiples of axes, such as `2 * row + tap`

_MOST_COPIES = 32  # of one stage's code, however cheap it is
_DEEPEST = 120  # of an expression after inlining, since the compiler recurses over it
_MOST_REPEATS = 256  # of the axes inside one index, which multiply with each stage that divides them anew


def shared_stages(output: Tensor, stores: bool) -> set[Tensor]:
    """The stages that are read in several places or, if not `stores`, in too many; and those too large to inline."""
    copies, shared = Counter({output: 1}), set()
    for stage in reversed(stages(output)):
        if stage.body is None:
            continue
        reads = {node for node in walk(stage.body) if isinstance(node, Read)}
        if (isinstance(stage.body, Call) or len(reads) > 1) and copies[stage] > (1 if stores else _MOST_COPIES):
            shared.add(stage)
        for read in reads:
            copies[read.tensor] += 1 if stage in shared or stage.reducer else copies[stage]
    inlined: dict[Tensor, _Bulk] = {}
    for stage in stages(output):
        if stage.body is None:
            continue
        bulk = _bulk(stage.body, inlined)
        if bulk.depth > _DEEPEST or bulk.repeats > _MOST_REPEATS:
            shared |= {node.tensor for node in walk(stage.body) if isinstance(node, Read) and node.tensor in inlined}
            bulk = _bulk(stage.body, {})
        if stage not in shared and not stage.reducer:
            inlined[stage] = bulk
    return shared


class _Bulk(NamedTuple):
    depth: int
    repeats: int


def _bulk(body: Expr, inlined: Mapping[Tensor, _Bulk]) -> _Bulk:
    """At most, once the stages that it reads are inlined."""
    known: dict[int, _Bulk] = {}

    def visit(node: Expr) -> _Bulk:
        if id(node) not in known:
            parts = [_Bulk(0, 0), *map(visit, children(node))]
            depth, counts = 1 + max(part.depth for part in parts), [part.repeats for part in parts]
            repeats = max(sum(counts) if node.dtype == INDEX else max(counts), isinstance(node, Var))
            if isinstance(node, Read) and (stage := inlined.get(node.tensor)):
                depth, repeats = depth + stage.depth, repeats * max(stage.repeats, 1)
            known[id(node)] = _Bulk(depth, repeats)
        return known[id(node)]

    return visit(body)


def _form(expr: Expr) -> tuple[Form, int] | None:
    """Of an index that is linear in the axes: its terms and their sign, so that mirror images share a form."""
    if expr.dtype != INDEX or not isinstance(expr, Var | Linear):
        return None
    terms = split(expr)[0]
    if not all(isinstance(atom, Var) for atom, _ in terms):
        return None
    sign = 1 if max(coefficient for _, coefficient in terms) > 0 else -1
    return frozenset((atom, sign * coefficient) for atom, coefficient in terms), sign


def _forms(expr: Expr) -> Iterator[Form]:
    seen, pending = set(), [expr]
    while pending:
        if found := _form(node := pending.pop()):
            yield found[0]
        elif id(node) not in seen:
            seen.add(id(node))
            pending += children(node)


def _is_costly(expr: Expr) -> bool:
    if isinstance(expr, Read):
        return any(isinstance(node, Call) for index in expr.indices for node in walk(index))
    return isinstance(expr, Call) and expr.dtype != INDEX and any(isinstance(n, Call | Read) for n in expr.args)


def hoisted(element: Expr, most: int, stride_of: Callable[[Tensor, int], int]) -> Expr:
    """Turn into stages the largest costly parts that take no more than `most` different values.

        sum of where(inside, x[clamp(row + tap - 1)], 0) * w[tap]    becomes    sum of padded[row + tap] * w[tap]

    A stage keeps the order in memory of the tensor that it reads, which `stride_of` tells.
    """

    def rule(part: Expr) -> Expr | None:
        if part.dtype == INDEX:
            return part
        forms = list(dict.fromkeys(_forms(part))) if _is_costly(part) else []
        atoms = [atom for form in forms for atom, _ in form]
        ranges = {form: bounds(linear(form)) for form in forms}
        if not forms or len(set(atoms)) < len(atoms) or prod(b - a + 1 for a, b in ranges.values()) > most:
            return None
        reads = [node for node in walk(part) if isinstance(node, Read)]
        strides: dict[Form, int] = {}
        for read in sorted(reads, key=lambda read: read.tensor.type.size):
            for axis, index in enumerate(read.indices):
                strides |= dict.fromkeys(_forms(index), abs(stride_of(read.tensor, axis)))
        forms.sort(key=lambda form: -strides.get(form, 1 << 62))
        axes = {form: variable("i", ranges[form][1] - ranges[form][0] + 1) for form in forms}

        def in_stage(index: Expr) -> Expr | None:
            found = _form(index)
            return found and (axes[found[0]] + ranges[found[0]][0]) * found[1] + split(index)[1]

        shape = tuple(axis.high + 1 for axis in axes.values())
        stage = Tensor(shape, part.dtype, "reused", tuple(axes.values()), rewrite_from_root(part, in_stage))
        order = {node: number for number, node in enumerate(walk(part))}  # a set's own differs from run to run
        return stage[[linear(sorted(form, key=lambda term: order[term[0]]), -ranges[form][0]) for form in forms]]

    return rewrite_from_root(element, rule)
