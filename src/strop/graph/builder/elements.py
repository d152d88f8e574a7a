"""Follow each element of a small tensor back through the nodes that compute it.

A model joins a shape from parts, as in `concat(batch, 2 * length, [64])`. If data decides the length, the tensor has no
formulas. But its first and last elements do, and the second is twice a number that some other node may have read.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from strop.graph.builder.hints import data_operands, has_no_sign, keeps_sign
from strop.graph.builder.nodes import NodeBuilder
from strop.graph.graph import Constant, Node, Value
from strop.graph.size_arithmetic import fold, formula_array, is_small, moved, only_moves, takes_indices
from strop.ir.dtypes import INT32, INT64
from strop.ir.loops import Array
from strop.ir.sizes import Dim, Real, Size
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import TensorType
from strop.ops import Elementwise
from strop.ops.sizes import Formula, Progression

_DEEPEST = 48  # nodes that are followed; whatever lies behind them is taken as it is
_LONGEST_FOLDED = 60  # characters; it is better to read a result than to have a longer formula for it


class Affine(NamedTuple):
    """`factor * operand + offset`."""

    operand: "Element"
    factor: Dim
    offset: Dim


@dataclass(frozen=True, eq=False)
class Element:
    value: Value  # where a run can read it
    position: int  # in row-major order
    key: int  # equal for elements that are computed in the same way from the same data
    is_never_negative: bool
    formula: Formula | None = None
    is_data: bool = True  # if it has a formula all the same, that is because of earlier reads
    affine: Affine | None = None


class ValueNumbering:
    """Gives equal keys to equal computations, in a model and in all its sub-graphs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._keys: dict[Value, int] = {}
        self._aliases: dict[Value, Value] = {}

    def add_alias(self, input: Value, outer: Value) -> None:
        """Note that an input of a sub-graph always is this value of the graph around it."""
        self._aliases[input] = outer

    def outer(self, value: Value) -> Value:
        while value in self._aliases:
            value = self._aliases[value]
        return value

    def number(self, *description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def key(self, value: Value) -> int:
        pending = [self.outer(value)]  # a stack of our own, since a model may be deeper than Python lets calls go
        while pending:
            current = pending.pop()
            if current in self._keys:
                continue
            if isinstance(current, Node):
                inputs = list(map(self.outer, current.inputs))
                missing = [x for x in inputs if x not in self._keys]
                if missing:
                    pending += [current, *missing]
                else:
                    self._keys[current] = self.number(current.op, *(self._keys[x] for x in inputs))
            elif isinstance(current, Constant) and is_small(current.type):
                self._keys[current] = self.number(current.type, current.array.tobytes())
            else:
                self._keys[current] = self.number(current)
        return self._keys[self.outer(value)]


class Trace:
    """The elements of some values, in the light of those that have been `read` so far, by their keys."""

    def __init__(self, g: NodeBuilder, numbering: ValueNumbering, read: Mapping[int, Dim]) -> None:
        self._g = g
        self._numbering = numbering
        self._read = read
        self._elements: dict[Value, list[Element]] = {}
        self._signs: dict[Value, bool] = {}

    def elements(self, value: Value, depth: int = 0) -> list[Element]:
        """Return the elements of a value of fixed shape, in row-major order."""
        outer = self._numbering.outer(value)
        if outer.shape == value.shape:
            value = outer
        if value not in self._elements:
            self._elements[value] = list(map(self._with_formula, self._traced(value, depth)))
        return self._elements[value]

    def _with_formula(self, element: Element) -> Element:
        formula = self._read.get(element.key, element.formula)
        if formula is None:
            return element
        if isinstance(formula, Size):
            formula = self._g.facts.simplified(formula)
        return replace(
            element, formula=formula, is_never_negative=element.is_never_negative or self._has_no_sign(formula)
        )

    def _has_no_sign(self, formula: Formula) -> bool:
        return not isinstance(formula, Real) and self._g.facts.surely(formula >= 0)

    def _traced(self, value: Value, depth: int) -> list[Element]:
        number = self._numbering.number
        formulas = self._g.formulas(value)
        if formulas is not None:
            return [
                Element(value, position, number(value.dtype, str(formula)), False, formula, is_data=False)
                for position, formula in enumerate(formulas.flat)
            ]
        if isinstance(value, Node) and depth < _DEEPEST and self._can_follow(value):
            operands = [_array_of(self.elements(x, depth + 1), x) for x in value.inputs]
            if isinstance(value.op, Elementwise):
                rows = zip(*(array.flat for array in np.broadcast_arrays(*operands)))
                return [self._applied(value, value.op, position, row) for position, row in enumerate(rows)]
            if takes_indices(value.op):
                operands[1] = np.asarray(self._g.contents(value.inputs[1]))
            return moved(value.op, operands)
        key = self._numbering.key(value)
        is_never_negative = self._is_never_negative(value, 0)
        return [Element(value, at, number(key, at), is_never_negative) for at in range(value.type.size)]

    def _can_follow(self, node: Node) -> bool:
        if not all(is_small(x.type) for x in (node, *node.inputs)) or has_open_sizes(node.op):
            return False
        if takes_indices(node.op):
            return self._g.contents(node.inputs[1]) is not None
        return isinstance(node.op, Elementwise) or only_moves(node.op)

    def _applied(self, node: Node, op: Elementwise, position: int, operands: Sequence[Element]) -> Element:
        first = operands[0]
        if op.function == "identity" or (op.function == f"to_{INT64}" and node.inputs[0].dtype == INT32):
            return first
        if op.function == "where" and isinstance(first.formula, int):
            return operands[1] if first.formula else operands[2]
        key = self._numbering.number(op, *(x.key for x in operands))
        is_never_negative = has_no_sign(node) or keeps_sign(node, [x.is_never_negative for x in operands])
        is_data = any(x.is_data for x in operands)
        formula = self._folded(node, operands, is_data)
        if op.function == "equal" and _differ_in_sign(*operands):  # as in PyTorch's test of a shape for -1
            formula = 0
        if op.function == "sub" and node.dtype == INT64 and formula is None:
            formula = _distance(*operands)
        affine = _affine(op.function, operands) if node.dtype == INT64 else None
        return Element(node, position, key, is_never_negative, formula, is_data, affine)

    def _folded(self, node: Node, operands: Sequence[Element], is_data: bool) -> Formula | None:
        arrays = [formula_array([x.formula], ()) for x in operands if x.formula is not None]
        if len(arrays) < len(operands):
            return None
        facts = self._g.facts
        types = [TensorType((), x.dtype) for x in node.inputs]
        folded = fold(node.op, arrays, types, TensorType((), node.dtype), facts)
        formula: Formula | None = None if folded is None else folded.item()
        if is_data and isinstance(formula, Size):
            may_wrap = node.dtype == INT32 and not facts.surely(abs(formula) <= INT32.max)
            if may_wrap or len(formula.formula) > _LONGEST_FOLDED:
                return None
        return formula

    def _is_never_negative(self, value: Value, depth: int) -> bool:
        value = self._numbering.outer(value)
        if value not in self._signs:
            self._signs[value] = has_no_sign(value) or self._proves_sign(value, depth)
        return self._signs[value]

    def _proves_sign(self, value: Value, depth: int) -> bool:
        formulas = self._g.formulas(value) if is_small(value.type) else None
        if formulas is not None:
            return all(map(self._has_no_sign, formulas.flat))
        if not isinstance(value, Node) or depth == _DEEPEST:
            return False
        if isinstance(value.op, Progression):
            return self._has_no_sign(value.op.start) and self._has_no_sign(value.op.step)
        operands = data_operands(value)
        if not keeps_sign(value, [True] * len(operands)):
            return False
        return keeps_sign(value, [self._is_never_negative(x, depth + 1) for x in operands])


def _array_of(elements: Sequence[Element], value: Value) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(value.shape)


def _differ_in_sign(first: Element, second: Element) -> bool:
    pairs = ((first, second), (second, first))
    return any(a.is_never_negative and isinstance(b.formula, int) and b.formula < 0 for a, b in pairs)


def _distance(first: Element, second: Element) -> Dim | None:
    """Return `first - second` if the data cancels, as in `(start + 64) - start`."""
    a = _from_origin(first)
    b = _from_origin(second)
    return a.offset - b.offset if a.operand.key == b.operand.key and a.factor == b.factor else None


def _from_origin(element: Element) -> Affine:
    if element.affine is None:
        return Affine(element, 1, 0)
    operand, factor, offset = element.affine
    inner = _from_origin(operand)
    return Affine(inner.operand, inner.factor * factor, inner.offset * factor + offset)


def _affine(function: str, operands: Sequence[Element]) -> Affine | None:
    """Return a result in terms of its one operand without a formula, if that cannot be far larger than the result."""
    if function == "neg":
        return Affine(operands[0], -1, 0)
    if function not in ("add", "sub", "mul"):
        return None
    unknown, other = operands if operands[0].formula is None else operands[::-1]
    known = other.formula
    if not isinstance(known, int | Size) or (isinstance(known, int) and abs(known) > INT32.max):
        return None
    if function == "mul":
        return Affine(unknown, known, 0) if known != 0 else None
    if function == "add":
        return Affine(unknown, 1, known)
    return Affine(unknown, 1, -known) if unknown is operands[0] else Affine(unknown, -1, known)
