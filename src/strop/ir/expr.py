"""Scalar and vector expressions, shared by tensor expressions and the loop IR.

Expressions are immutable values built with Python's operators. Those of type `index` stay in a
canonical linear form, so that `(p // 7) * 448 + (p % 7) * 64` is `p * 64` as soon as it is written.
A scalar operand of a vector operation is broadcast.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from msgspec import Struct

from strop.ir.dtypes import BOOL as BOOL
from strop.ir.dtypes import FLOAT32, DType, DTypeLike
from strop.ir.dtypes import INDEX as INDEX
from strop.ir.dtypes import POINTER as POINTER

FLOAT = FLOAT32
UNBOUNDED = 1 << 62


class Expr(Struct, frozen=True, cache_hash=True):
    dtype: DType
    lanes: int

    def __add__(self, other: Value) -> Expr:
        return linear(((self, 1), (other, 1))) if self.dtype == INDEX else apply("add", self, other)

    def __sub__(self, other: Value) -> Expr:
        return linear(((self, 1), (other, -1))) if self.dtype == INDEX else apply("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return constant(other, self.dtype) - self

    def __mul__(self, other: Value) -> Expr:
        if self.dtype == INDEX:
            if (factor := static(other)) is not None:
                return linear(((self, factor),))
            if (factor := static(self)) is not None:
                return linear(((other, factor),))
        return apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return self * -1 if self.dtype == INDEX else apply("neg", self)

    def __floordiv__(self, divisor: int) -> Expr:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Expr:
        return _divide(self, divisor)[1]

    def __lt__(self, other: Value) -> Expr:
        return _compare("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return _compare("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return _compare("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return _compare("le", other, self)

    def __and__(self, other: Expr) -> Expr:
        for one, rest in ((self, other), (other, self)):
            if isinstance(one, Const) and one.dtype == BOOL:
                return rest if one.value else one
        return apply("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        if isinstance(self, Const) and self.dtype == BOOL:
            return FALSE if self.value else TRUE
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while code is generated; use where()")


class Const(Expr, frozen=True):
    value: float


class Var(Expr, frozen=True, eq=False):
    """A named value. An index variable lies between `low` and `high`, both included."""

    name: str
    low: int = -UNBOUNDED
    high: int = UNBOUNDED


class Linear(Expr, frozen=True):
    """An index: `offset` plus each term's expression times its coefficient."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int


class Call(Expr, frozen=True):
    """A primitive operation. `ir.evaluate` states the meaning of each."""

    name: str
    args: tuple[Expr, ...]


Value: TypeAlias = Expr | float
Index: TypeAlias = Expr | int

TRUE, FALSE = Const(BOOL, 1, True), Const(BOOL, 1, False)
_PREDICATES = frozenset({"lt", "le", "eq", "ne"})


def constant(value: Value, dtype: DTypeLike = INDEX) -> Expr:
    """Wrap a Python number; an expression passes through."""
    if isinstance(value, Expr):
        return value
    dtype = DType.of(dtype)
    return Const(dtype, 1, float(value) if dtype.is_float else int(value))


def variable(name: str, extent: int) -> Var:
    return Var(INDEX, 1, name, 0, extent - 1)


def static(value: Value) -> int | None:
    """The value of an index that is known while generating code."""
    if isinstance(value, Expr):
        return int(value.value) if isinstance(value, Const) else None
    return int(value)


def _unify(values: tuple[Value, ...]) -> tuple[Expr, ...]:
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), INDEX)
    args = tuple([constant(value, dtype) for value in values])
    for arg in args:
        if arg.dtype != dtype:
            raise TypeError(f"operands have different types: {dtype} and {arg.dtype}")
    return args


def apply(name: str, *values: Value) -> Expr:
    """Apply a primitive to operands of one type."""
    args = _unify(values)
    return Call(BOOL if name in _PREDICATES else args[0].dtype, max([a.lanes for a in args]), name, args)


def linear(parts: Iterable[tuple[Value, int]], offset: int = 0) -> Expr:
    """Sum indices times coefficients, in canonical form."""
    terms: dict[Expr, int] = {}
    for part, factor in parts:
        if isinstance(part, Linear):
            offset += part.offset * factor
            for atom, coefficient in part.terms:
                terms[atom] = terms.get(atom, 0) + coefficient * factor
        elif isinstance(part, Const):
            offset += int(part.value) * factor
        elif isinstance(part, Expr):
            if part.dtype != INDEX:
                raise TypeError(f"an index cannot take a {part.dtype} term; cast it")
            terms[part] = terms.get(part, 0) + factor
        else:
            offset += int(part) * factor
    for atom, coefficient in terms.items():
        if coefficient and isinstance(atom, Call) and atom.name == "mod":
            whole, divisor = atom.args[0], static(atom.args[1]) or 1
            quotient = whole // divisor
            # (x // d) * d + x % d is x: undoing the split makes dense layouts one run again.
            if isinstance(quotient, Call | Linear) and _holds(terms, quotient, coefficient * divisor):
                rest = [item for item in terms.items() if item[0] is not atom]
                return linear([*rest, (quotient, -coefficient * divisor), (whole, coefficient)], offset)
    kept = tuple([term for term in terms.items() if term[1]])
    if not kept:
        return Const(INDEX, 1, offset)
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    return Linear(INDEX, max([atom.lanes for atom, _ in kept]), kept, offset)


def _holds(terms: dict[Expr, int], index: Expr, factor: int) -> bool:
    return all(terms.get(atom) == coefficient * factor for atom, coefficient in split(index)[0])


def split(index: Expr) -> tuple[tuple[tuple[Expr, int], ...], int]:
    """An index's terms and its constant offset."""
    if isinstance(index, Linear):
        return index.terms, index.offset
    return ((), int(index.value)) if isinstance(index, Const) else (((index, 1),), 0)


def bounds(index: Index) -> tuple[int, int]:
    """The least and greatest value that an index can take."""
    if isinstance(index, Var):
        return index.low, index.high
    if (value := static(index)) is not None:
        return value, value
    if isinstance(index, Linear):
        low = high = index.offset
        for atom, coefficient in index.terms:
            first, last = bounds(atom)
            low += coefficient * (first if coefficient > 0 else last)
            high += coefficient * (last if coefficient > 0 else first)
        return low, high
    if isinstance(index, Call) and index.name == "iota":
        return 0, index.lanes - 1
    if isinstance(index, Call) and index.name in ("floordiv", "mod", "min", "max", "select"):
        (a, b), (c, d) = bounds(index.args[-2]), bounds(index.args[-1])
        match index.name:
            case "floordiv":
                return a // c, b // c
            case "mod":
                return 0, c - 1
            case "min":
                return min(a, c), min(b, d)
            case "max":
                return max(a, c), max(b, d)
        return min(a, c), max(b, d)
    return -UNBOUNDED, UNBOUNDED


def _divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    if index.dtype != INDEX or divisor < 1:
        raise TypeError("// and % take an index and a positive integer")
    terms, offset = split(index)
    whole = linear([(atom, c // divisor) for atom, c in terms if c % divisor == 0], offset // divisor)
    rest = linear([(atom, c) for atom, c in terms if c % divisor], offset % divisor)
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return whole + low // divisor, rest - low // divisor * divisor
    args = (rest, Const(INDEX, 1, divisor))
    return whole + Call(INDEX, rest.lanes, "floordiv", args), Call(INDEX, rest.lanes, "mod", args)


def ravel(index: Iterable[Index], extents: Iterable[Index]) -> Expr:
    """The row-major position of an index."""
    position = constant(0)
    for at, extent in zip(index, extents, strict=True):
        position = position * extent + at
    return position


def unravel(flat: Index, extents: Iterable[int]) -> tuple[Expr, ...]:
    """Split a row-major position, known to be in range, into one index per extent."""
    rest, sizes, parts = constant(flat), list(extents), []
    outermost = next((axis for axis, size in enumerate(sizes) if size > 1), 0)
    for axis in reversed(range(len(sizes))):
        if sizes[axis] <= 1:
            parts.append(constant(0))
        elif axis == outermost:
            parts.append(rest)
        else:
            rest, remainder = _divide(rest, sizes[axis])
            parts.append(remainder)
    return tuple(reversed(parts))


def _compare(name: str, left: Value, right: Value) -> Expr:
    a, b = _unify((left, right))
    if a.dtype == INDEX:
        low, high = bounds(b - a + (name == "le"))
        if low > 0 or high <= 0:
            return TRUE if low > 0 else FALSE
    return apply(name, a, b)


def equal(left: Value, right: Value) -> Expr:
    return apply("eq", left, right)


def within(index: Index, extent: int) -> Expr:
    """Whether 0 <= index < extent."""
    index = constant(index)
    above, below = index >= 0, index < extent
    if isinstance(above, Const) or isinstance(below, Const):
        return above & below
    return Call(BOOL, index.lanes, "within", (index, constant(extent)))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result &= condition
    return result


def where(condition: Expr, yes: Value, no: Value) -> Expr:
    """Choose lane by lane. Both sides are evaluated, so neither may read out of bounds."""
    a, b = _unify((yes, no))
    if isinstance(condition, Const):
        return a if condition.value else b
    return Call(a.dtype, max(condition.lanes, a.lanes, b.lanes), "select", (condition, a, b))


def _extreme(name: str, first: Value, second: Value) -> Expr:
    a, b = _unify((first, second))
    if a.dtype == INDEX:
        low, high = bounds(b - a)
        if low >= 0 or high <= 0:
            return a if (low >= 0) == (name == "min") else b
    return apply(name, a, b)


def minimum(first: Value, second: Value) -> Expr:
    """The lesser operand; `first` if either is NaN."""
    return _extreme("min", first, second)


def maximum(first: Value, second: Value) -> Expr:
    """The greater operand; `first` if either is NaN."""
    return _extreme("max", first, second)


def clamp(value: Value, low: Value, high: Value) -> Expr:
    return minimum(maximum(value, low), high)


def fma(a: Value, b: Value, addend: Value) -> Expr:
    """`a * b + addend`, as one instruction where the target has one."""
    return apply("fma", a, b, addend)


def cast(value: Expr, dtype: DTypeLike) -> Expr:
    dtype = DType.of(dtype)
    return value if value.dtype == dtype else Call(dtype, value.lanes, "cast", (value,))


def bitcast(value: Expr, dtype: DTypeLike) -> Expr:
    return Call(DType.of(dtype), value.lanes, "bitcast", (value,))


def iota(lanes: int) -> Expr:
    """The vector of indices 0, 1, 2 and so on."""
    return Call(INDEX, lanes, "iota", ()) if lanes > 1 else constant(0)


def with_lanes(value: Expr, lanes: int) -> Expr:
    """Broadcast a scalar, keep a vector's first lanes, or extend it with zeros."""
    return value if value.lanes == lanes else Call(value.dtype, lanes, "resize", (value,))


def lane(vector: Expr, position: int) -> Expr:
    return Call(vector.dtype, 1, "lane", (vector, constant(position))) if vector.lanes > 1 else vector


def shuffle(first: Expr, second: Expr, picks: Iterable[int]) -> Expr:
    """Lanes of two equally long vectors, numbered through both."""
    chosen = tuple(map(constant, picks))
    return Call(first.dtype, len(chosen), "shuffle", (first, second, *chosen))


def rebuild(call: Call, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other operands, simplified again."""
    match call.name:
        case "floordiv" | "mod":
            return _divide(args[0], static(args[1]) or 1)[call.name == "mod"]
        case "lt" | "le":
            return _compare(call.name, *args)
        case "min" | "max":
            return _extreme(call.name, *args)
        case "within":
            return within(args[0], static(args[1]) or 0)
        case "select":
            return where(*args)
        case "and":
            return args[0] & args[1]
        case "mul":
            return args[0] * args[1]
        case "iota" | "resize" | "lane" | "shuffle":
            return Call(call.dtype, call.lanes, call.name, args)
    return Call(call.dtype, max(arg.lanes for arg in args), call.name, args)
