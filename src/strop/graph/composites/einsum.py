"""Einsum, as diagonals, sums and matrix products of two operands at a time."""

import re
from collections.abc import Collection, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from strop.errors import InputError
from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.graph import Value
from strop.ir.sizes import Dim, broadcasts_to, equals, maybe, nominal
from strop.ops import MatMul, Reduce
from strop.ops.base import require

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(f"{_TERM}(,{_TERM})*(->{_TERM})?")


class EquationError(InputError):
    """An equation is malformed. The front end adds the remedy."""


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # one for each axis

    @property
    def extents(self) -> dict[str, Dim]:
        return dict(zip(self.labels, self.value.shape))


def _labels(term: str, unnamed: int) -> list[str]:
    """Return a label for each axis. An ellipsis is numbered from the right: "a...b" may give a, 2, 1, b."""
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(unnamed, 0, -1) if dots else ()), *after]


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.partition("->")
    if not _EQUATION.fullmatch(equation) or left.count(",") + 1 != len(operands):
        raise EquationError(f"{equation!r} is not an equation for {len(operands)} operands")
    terms = []
    widest = 0
    for text, operand in zip(left.split(","), operands):
        unnamed = len(operand.shape) - len(text.replace(".", ""))
        terms.append(_Term(operand, _labels(text, unnamed)))
        require(len(terms[-1].labels) == len(operand.shape), f"{text!r} does not fit {operand.type}")
        widest = max(widest, unnamed)
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _labels(right, widest)
    if len(set(output) & {label for term in terms for label in term.labels}) < len(output):
        raise EquationError(f"the output of {equation!r} repeats a letter, or has one that no operand has")
    return terms, output


def _arranged(g: GraphBuilder, term: _Term, groups: Sequence[Sequence[str]]) -> Value:
    """Return the term with one axis for each group of labels. A label that the term lacks has extent 1."""
    order = [term.labels.index(label) for group in groups for label in group if label in term.labels]
    shape = [prod(term.extents.get(label, 1) for label in group) for group in groups]
    return g.reshape(g.transpose(term.value, order), shape)


def _diagonal(g: GraphBuilder, term: _Term) -> _Term:
    """Keep the diagonal of the axes that share a label, as in "ii"."""
    x, labels = term
    for label in [label for label in dict.fromkeys(labels) if labels.count(label) > 1]:
        same = [axis for axis, other in enumerate(labels) if other == label]
        rest = [axis for axis, other in enumerate(labels) if other != label]
        size = x.shape[same[0]]
        for axis in same:
            require(equals(x.shape[axis], size), f"the axes {label!r} of {term.value.type} differ in size")
        flat = g.reshape(g.transpose(x, rest + same), [*(x.shape[axis] for axis in rest), prod([size] * len(same))])
        step = sum(prod([size] * power) for power in range(len(same)))
        x = g.slice(flat, {len(rest): AxisRange(0, size, step)})
        labels = [*(labels[axis] for axis in rest), label]
    return _Term(x, labels)


def _summed(g: GraphBuilder, term: _Term, kept: Collection[str]) -> _Term:
    """Sum over the axes whose labels are not kept."""
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept and term.extents[label] != 1)
    total = g.emit(Reduce("sum", axes), term.value) if axes else term.value
    labels = [label for label in term.labels if label in kept]
    return _Term(g.reshape(total, [term.extents[label] for label in labels]), labels)


def _common_extents(g: GraphBuilder, terms: Sequence[_Term]) -> dict[str, Dim]:
    """Return the extent to which the axes of each label broadcast."""
    extents: dict[str, Dim] = {}
    for term in terms:
        for label, size in term.extents.items():
            earlier = extents.get(label, 1)
            fits = maybe(broadcasts_to(size, earlier)) or maybe(broadcasts_to(earlier, size))
            require(fits, f"axis {label!r} has sizes {earlier} and {size}")
            (extents[label],) = g.common_shape((earlier,), (size,))
    return extents


def _fitted(g: GraphBuilder, term: _Term, extents: dict[str, Dim]) -> _Term:
    """Give each axis its label's extent, or drop it if it is broadcast in every run."""
    shape = tuple(extents[label] for label in term.labels)
    term = _Term(g.fitted(term.value, shape, f"{term.value.type} does not fit the other operands"), term.labels)
    return _summed(g, term, [label for label, size in term.extents.items() if size == extents[label]])


def _product(g: GraphBuilder, a: _Term, b: _Term, kept: Sequence[str]) -> _Term:
    """Multiply two terms, and sum over the labels that are not kept."""
    a, b = _summed(g, a, [*kept, *b.labels]), _summed(g, b, [*kept, *a.labels])
    labels = [label for label in kept if label in a.labels or label in b.labels]
    if labels and labels[-1] not in b.labels:
        a, b = b, a  # so that the result's last axis is the product's, and need not be transposed
    depth = [label for label in a.labels if label not in kept]
    if not depth:
        left, right = (_arranged(g, term, [[label] for label in labels]) for term in (a, b))
        return _Term(g.apply("mul", left, right), labels)
    batch = [label for label in labels if label in a.labels and label in b.labels]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    leading = [[label] for label in batch]
    left = _arranged(g, a, [*leading, rows, depth])
    right = _arranged(g, b, [*leading, depth, columns])
    labels = [*batch, *rows, *columns]
    extents = a.extents | b.extents
    return _Term(g.reshape(g.emit(MatMul(), left, right), [extents[label] for label in labels]), labels)


def einsum(g: GraphBuilder, equation: str, operands: Sequence[Value]) -> Value:
    """Return `numpy.einsum(equation, *operands)`. The pair whose product is smallest is multiplied first."""
    terms, output = _parse(equation.replace(" ", ""), operands)
    terms = [_diagonal(g, term) for term in terms]
    extents = _common_extents(g, terms)
    terms = [_fitted(g, term, extents) for term in terms]

    def needed_after(pair: tuple[int, int]) -> list[str]:
        later = [label for number, term in enumerate(terms) if number not in pair for label in term.labels]
        return list(dict.fromkeys([*output, *later]))

    def result_size(pair: tuple[int, int]) -> int:
        present = terms[pair[0]].extents | terms[pair[1]].extents
        return nominal(prod(present.get(label, 1) for label in needed_after(pair)))

    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=result_size)
        first, second = pair
        terms[first] = _product(g, terms[first], terms[second], needed_after(pair))
        del terms[second]
    return _arranged(g, _summed(g, terms[0], output), [[label] for label in output])
