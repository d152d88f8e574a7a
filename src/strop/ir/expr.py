"""Scalar and vector expressions, shared by tensor expressions and the loop IR.

Expressions are immutable values, built with Python's operators and with the functions here. Where one operand is a
vector and another a scalar, the scalar is broadcast.

An index is an expression of type `INDEX`. It is simplified as soon as it is written: `(p // 7) * 448 + (p % 7) * 64`
becomes `p * 64`. Every index has bounds, so a comparison whose answer is certain becomes a constant.

Wherever an index takes a whole number, it takes any dim (see `ir.sizes`): as an offset, a factor, a divisor or a bound.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct

from strop.ir.dtypes import BOOL, INDEX, DType, DTypeLike
from strop.ir.sizes import Dim, Size, exact_quotient, greatest, least, maybe, range_of, surely

UNBOUNDED = 1 << 62  # the bound of an index about which nothing is known


class Expr(Struct, frozen=True, cache_hash=True):
    """A scalar or a vector that a kernel computes. Arithmetic on expressions builds new ones."""

    dtype: DType
    lanes: int  # 1 for a scalar

    def __add__(self, other: Value) -> Expr:
        if self.dtype != INDEX:
            return apply("add", self, other)
        if type(other) is int:  # most additions are of this kind, so it has a short cut
            terms, offset = split(self)
            return _from_terms(terms, offset + other)
        return linear(((self, 1), (other, 1)))

    def __sub__(self, other: Value) -> Expr:
        if self.dtype != INDEX:
            return apply("sub", self, other)
        return linear(((self, 1), (other, -1)))

    def __rsub__(self, other: Value) -> Expr:
        return constant(other, self.dtype) - self

    def __mul__(self, other: Value) -> Expr:
        if self.dtype == INDEX:
            factor = as_dim(other)
            if factor is not None:
                return _scaled(self, factor)
            own = as_dim(self)
            if own is not None:
                return linear(((other, own),))
        return apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return self * -1 if self.dtype == INDEX else apply("neg", self)

    def __floordiv__(self, divisor: Dim) -> Expr:
        quotient, _ = _divide(self, divisor)
        return quotient

    def __mod__(self, divisor: Dim) -> Expr:
        _, remainder = _divide(self, divisor)
        return remainder

    def __lt__(self, other: Value) -> Expr:
        return _compare("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return _compare("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return _compare("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return _compare("le", other, self)

    def __and__(self, other: Expr) -> Expr:
        if isinstance(self, Const) and self.dtype == BOOL:
            return other if self.value else self
        if isinstance(other, Const) and other.dtype == BOOL:
            return self if other.value else other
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
    low: Dim = -UNBOUNDED
    high: Dim = UNBOUNDED


class Linear(Expr, frozen=True):
    """An index: `offset` plus each term's expression times its coefficient. An open size alone has no terms."""

    terms: Terms
    offset: Dim


class Call(Expr, frozen=True):
    """A primitive operation. `ir.evaluate` states the meaning of each, except those that mix lanes."""

    name: str
    args: tuple[Expr, ...]


Value: TypeAlias = Expr | float
Index: TypeAlias = Expr | int
Terms: TypeAlias = tuple[tuple[Expr, Dim], ...]  # expressions that are not sums themselves, with their coefficients

TRUE = Const(BOOL, 1, True)
FALSE = Const(BOOL, 1, False)
_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


# Constants, variables and primitives


def constant(value: Value, dtype: DTypeLike = INDEX) -> Expr:
    """Turn a Python number or a dim into an expression. An expression is returned as it is."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Size):
        return cast(Linear(INDEX, 1, (), value), dtype)
    if not isinstance(dtype, DType):
        dtype = DType.of(dtype)
    return Const(dtype, 1, float(value) if dtype.is_float else int(value))


def variable(name: str, extent: Dim) -> Var:
    """Return a new index that runs from 0 up to `extent`."""
    return Var(INDEX, 1, name, 0, extent - 1)


def static(value: Value) -> int | None:
    """Return the value of an index if it is known while generating code, or else None."""
    if isinstance(value, Const):
        return int(value.value)
    return None if isinstance(value, Expr | Size) else int(value)


def as_dim(value: Value) -> Dim | None:
    """Return the value of an index if it is the same throughout a run, or else None."""
    if isinstance(value, Linear):
        return None if value.terms else value.offset
    return value if isinstance(value, Size) else static(value)


def require_dim(value: Value) -> Dim:
    """Return the value of an index that must be the same throughout a run, such as a divisor."""
    dim = as_dim(value)
    if dim is None:
        raise TypeError("this index must follow from sizes alone")
    return dim


def require_static(value: Value) -> int:
    """Return the value of an index that must be known while generating code, such as a lane's number."""
    number = static(value)
    if number is None:
        raise TypeError("this index must be known while code is generated")
    return number


def _of_one_type(values: tuple[Value, ...]) -> tuple[Expr, ...]:
    """Give Python numbers the type of the expressions beside them. Numbers alone become indices."""
    dtype = INDEX
    for value in values:
        if isinstance(value, Expr):
            dtype = value.dtype
            break
    args = tuple([constant(value, dtype) for value in values])
    for arg in args:
        if arg.dtype != dtype:
            raise TypeError(f"operands have different types: {dtype} and {arg.dtype}")
    return args


def apply(name: str, *values: Value) -> Expr:
    """Apply a primitive to operands of one type."""
    args = _of_one_type(values)
    dtype = BOOL if name in _COMPARISONS else args[0].dtype
    lanes = max([arg.lanes for arg in args])
    return Call(dtype, lanes, name, args)


# Indices


def linear(parts: Iterable[tuple[Value, Dim]], offset: Dim = 0) -> Expr:
    """Return `offset` plus each index times its factor, simplified."""
    coefficients: dict[Expr, int] = {}
    for part, factor in parts:
        if isinstance(part, Linear):
            offset += part.offset * factor
            for atom, coefficient in part.terms:
                coefficients[atom] = coefficients.get(atom, 0) + coefficient * factor
        elif isinstance(part, Const):
            offset += int(part.value) * factor
        elif isinstance(part, Expr):
            if part.dtype != INDEX:
                raise TypeError(f"an index cannot take a {part.dtype} term; cast it")
            coefficients[part] = coefficients.get(part, 0) + factor
        else:
            offset += (part if isinstance(part, Size) else int(part)) * factor

    # (x // d) * d + x % d is x. Joining them again lets a loop walk through a dense tensor with one counter.
    terms = []
    for atom, coefficient in coefficients.items():
        if not coefficient:
            continue
        if isinstance(atom, Call) and atom.name == "mod":
            dividend = atom.args[0]
            divisor = require_dim(atom.args[1])
            quotient = dividend // divisor
            if _includes(coefficients, quotient, coefficient * divisor):
                others = [term for term in coefficients.items() if term[0] is not atom]
                return linear([*others, (quotient, -coefficient * divisor), (dividend, coefficient)], offset)
        terms.append((atom, coefficient))
    return _from_terms(tuple(terms), offset)


def _includes(coefficients: dict[Expr, int], quotient: Expr, factor: int) -> bool:
    """Whether a sum has all the terms of `quotient * factor`."""
    if not isinstance(quotient, Call | Linear):
        return False
    terms, _ = split(quotient)
    return all(coefficients.get(atom) == coefficient * factor for atom, coefficient in terms)


def _from_terms(terms: Terms, offset: int) -> Expr:
    """The reverse of `split`. The terms must be simplified already."""
    if not terms:
        return Linear(INDEX, 1, (), offset) if isinstance(offset, Size) else Const(INDEX, 1, offset)
    first, coefficient = terms[0]
    if len(terms) == 1 and coefficient == 1 and offset == 0:
        return first
    lanes = 1
    for atom, _ in terms:
        if atom.lanes > lanes:
            lanes = atom.lanes
    return Linear(INDEX, lanes, terms, offset)


def _scaled(index: Expr, factor: int) -> Expr:
    if factor == 0:
        return Const(INDEX, 1, 0)
    terms, offset = split(index)
    return _from_terms(tuple([(atom, coefficient * factor) for atom, coefficient in terms]), offset * factor)


def split(index: Expr) -> tuple[Terms, Dim]:
    """Return the terms of an index and its constant offset. For `2 * i + j + 5` that is `((i, 2), (j, 1)), 5`."""
    if isinstance(index, Linear):
        return index.terms, index.offset
    if isinstance(index, Const):
        return (), int(index.value)
    return ((index, 1),), 0


def split_offset(index: Expr) -> tuple[Expr, int]:
    """Return the part of an index that varies, and its constant offset. For `2 * i + 5` that is `2 * i, 5`."""
    terms, offset = split(index)
    number = offset.terms.get((), 0) if isinstance(offset, Size) else offset
    return _from_terms(terms, offset - number), number


def bounds(index: Index) -> tuple[int, int]:
    """Return two numbers between which an index always lies, both included."""
    low, high = limits(index)
    if type(low) is int and type(high) is int:
        return low, high
    return range_of(low)[0], range_of(high)[1]


def limits(index: Index) -> tuple[Dim, Dim]:
    """Return two dims between which an index lies in any run. For `i < n` and `j < 8`, `8 * i + j` has `8 * n - 1`."""
    if isinstance(index, Var):
        return index.low, index.high
    if isinstance(index, Linear):
        low = high = index.offset
        for atom, coefficient in index.terms:
            atom_low, atom_high = limits(atom)
            sign = coefficient if type(coefficient) is int else _sign(coefficient, index.terms)
            if not sign:
                return -UNBOUNDED, UNBOUNDED
            low += coefficient * (atom_low if sign > 0 else atom_high)
            high += coefficient * (atom_high if sign > 0 else atom_low)
        return low, high
    if isinstance(index, Call):
        return _limits_of_call(index)
    value = as_dim(index)
    return (-UNBOUNDED, UNBOUNDED) if value is None else (value, value)


def _sign(coefficient: Dim, terms: Terms) -> int:
    """Return 1 if a coefficient is never negative, -1 if it is never positive, and otherwise 0.

    A stride such as `width - 2` could be negative. But it is not if it is the extent of a variable in the same sum,
    since the sum is computed only while that variable has a value.
    """
    for atom, _ in terms:
        if surely(coefficient >= 0) or surely(coefficient <= 0):
            break
        if isinstance(atom, Var):
            coefficient = exact_quotient(coefficient, atom.high - atom.low + 1) or coefficient
    if surely(coefficient >= 0):
        return 1
    return -1 if surely(coefficient <= 0) else 0


def _limits_of_call(call: Call) -> tuple[Dim, Dim]:
    match call.name:
        case "iota":
            return 0, call.lanes - 1
        case "floordiv":
            low, high = limits(call.args[0])
            divisor = require_dim(call.args[1])
            if not isinstance(divisor, Size):
                return low // divisor, high // divisor
            multiple = exact_quotient(high + 1, divisor)
            return least(low, 0), greatest(high, 0) if multiple is None else multiple - 1
        case "mod":
            return 0, require_dim(call.args[1]) - 1
        case "min" | "max" | "select":
            lows, highs = zip(*map(limits, call.args[-2:]))
            low = greatest(*lows) if call.name == "max" else least(*lows)
            high = least(*highs) if call.name == "min" else greatest(*highs)
            return low, high
    return -UNBOUNDED, UNBOUNDED


def _divide(index: Expr, divisor: Dim) -> tuple[Expr, Expr]:
    """Return the quotient and the remainder. Dividing `8 * i + j` by 4 gives `2 * i + j // 4` and `j % 4`.

    A divisor that is open must be positive wherever the result is used.
    """
    if isinstance(divisor, Size):
        return _cached_division(index, divisor)
    return _division(index, divisor)


def _division(index: Expr, divisor: Dim) -> tuple[Expr, Expr]:
    if index.dtype != INDEX or isinstance(divisor, Expr) or surely(divisor < 1):
        raise TypeError("// and % take an index and a positive dim")
    terms, offset = split(index)
    quotients = [exact_quotient(coefficient, divisor) for _, coefficient in terms]
    divided = [(atom, factor) for (atom, _), factor in zip(terms, quotients) if factor is not None]
    undivided = [term for term, factor in zip(terms, quotients) if factor is None]
    wholes = (exact_quotient(offset, divisor) or 0) if isinstance(divisor, Size) else offset // divisor
    quotient = linear(divided, wholes)
    rest = linear(undivided, offset - wholes * divisor)

    low, high = limits(rest)
    carry = 0 if isinstance(divisor, Size) else range_of(low)[0] // divisor
    is_zero = static(rest) == 0
    if is_zero or (surely(low >= carry * divisor) and surely(high < (carry + 1) * divisor)):
        return quotient + carry, rest - carry * divisor  # every value of the rest has the same quotient
    args = (rest, constant(divisor))
    return quotient + Call(INDEX, rest.lanes, "floordiv", args), Call(INDEX, rest.lanes, "mod", args)


# Comparing open sizes is slow, and `linear` repeats a division for each sum that holds its remainder.
_cached_division = lru_cache(maxsize=256)(_division)


def ravel(index: Iterable[Index], extents: Iterable[Index]) -> Expr:
    """Return the row-major position of an index. In extents `(3, 4)`, that of `(i, j)` is `4 * i + j`."""
    position = constant(0)
    for at, extent in zip(index, extents, strict=True):
        position = position * extent + at
    return position


def unravel(flat: Index, extents: Iterable[Dim]) -> tuple[Expr, ...]:
    """Return the index at a row-major position, which must be in range. This is the reverse of `ravel`."""
    sizes = list(extents)
    index = [constant(0)] * len(sizes)
    long_axes = [axis for axis, size in enumerate(sizes) if maybe(size > 1)]
    rest = constant(flat)
    for axis in reversed(long_axes):
        if axis == long_axes[0]:
            index[axis] = rest  # it is in range, so it needs no remainder
        else:
            rest, index[axis] = _divide(rest, sizes[axis])
    return tuple(index)


# Comparing and choosing


def _compare(name: str, left: Value, right: Value) -> Expr:
    a, b = _of_one_type((left, right))
    if a.dtype == INDEX:
        least_gap = 1 if name == "lt" else 0  # for which the comparison holds
        low, high = bounds(b - a)
        if low >= least_gap:
            return TRUE
        if high < least_gap:
            return FALSE
    return apply(name, a, b)


def equal(left: Value, right: Value) -> Expr:
    """Compare values at run time. Python's `==` asks whether two expressions are the same one."""
    return apply("eq", left, right)


def within(index: Index, extent: Dim) -> Expr:
    """Whether `0 <= index < extent`."""
    index = constant(index)
    is_after_start = index >= 0
    is_before_end = index < extent
    if isinstance(is_after_start, Const) or isinstance(is_before_end, Const):
        return is_after_start & is_before_end
    return Call(BOOL, index.lanes, "within", (index, constant(extent)))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result &= condition
    return result


def where(condition: Expr, yes: Value, no: Value) -> Expr:
    """Choose lane by lane. Both sides are evaluated, so neither may read out of bounds."""
    a, b = _of_one_type((yes, no))
    if isinstance(condition, Const):
        return a if condition.value else b
    return Call(a.dtype, max(condition.lanes, a.lanes, b.lanes), "select", (condition, a, b))


def _min_or_max(name: str, first: Value, second: Value) -> Expr:
    a, b = _of_one_type((first, second))
    if a.dtype == INDEX:
        low, high = bounds(b - a)
        if low >= 0:
            return a if name == "min" else b
        if high <= 0:
            return b if name == "min" else a
    return apply(name, a, b)


def minimum(first: Value, second: Value) -> Expr:
    """Return the lesser operand, or `first` if either is NaN."""
    return _min_or_max("min", first, second)


def maximum(first: Value, second: Value) -> Expr:
    """Return the greater operand, or `first` if either is NaN."""
    return _min_or_max("max", first, second)


def clamp(value: Value, low: Value, high: Value) -> Expr:
    return minimum(maximum(value, low), high)


# Products and conversions


def fma(a: Value, b: Value, addend: Value) -> Expr:
    """Return `a * b + addend`, as one instruction where the target has one."""
    return apply("fma", a, b, addend)


def dot(left: Expr, right: Expr, sums: Expr) -> Expr:
    """Add products of `left` and `right` to `sums`, with the target's dot instruction for their types.

    An instruction with `n` products adds `n` neighbouring products into each lane. So `right` has `n` times the lanes
    of `sums`. `left` has as many as `right`, or else only `n`, which then serve every lane. For float32, `n` is 1.
    """
    if 1 < left.lanes < right.lanes:
        left = repeated(left, sums.lanes)
    return Call(sums.dtype, sums.lanes, "dot", (left, right, sums))


def block_dot(left: Expr, right: Expr, sums: Expr) -> Expr:
    """Add a product of small matrices to `sums`, on a target whose dot instruction takes two rows at once.

    `left` is two rows end to end, and `right` two columns. `sums` is the two by two results, row by row.
    """
    return Call(sums.dtype, sums.lanes, "block_dot", (left, right, sums))


def cast(value: Expr, dtype: DTypeLike) -> Expr:
    """Convert to another type. Integers wrap. A float that an integer cannot hold becomes its nearest limit."""
    dtype = DType.of(dtype)
    return value if value.dtype == dtype else Call(dtype, value.lanes, "cast", (value,))


def bitcast(value: Expr, dtype: DTypeLike) -> Expr:
    """Read the same bits as another type of the same width."""
    return Call(DType.of(dtype), value.lanes, "bitcast", (value,))


def regrouped(value: Expr, dtype: DType) -> Expr:
    """Read the same bits as lanes of another width: 16 bytes as 4 of int32, or the reverse."""
    return Call(dtype, value.lanes * value.dtype.bits // dtype.bits, "regroup", (value,))


# Vectors


def iota(lanes: int) -> Expr:
    """Return the vector of indices 0, 1, 2 and so on."""
    return Call(INDEX, lanes, "iota", ()) if lanes > 1 else constant(0)


def with_lanes(value: Expr, lanes: int) -> Expr:
    """Broadcast a scalar to `lanes`. A vector is cut to its first lanes, or extended with zeros."""
    return value if value.lanes == lanes else Call(value.dtype, lanes, "resize", (value,))


def lane(vector: Expr, position: int) -> Expr:
    """Return one lane as a scalar. Every lane of a scalar is that scalar."""
    return Call(vector.dtype, 1, "lane", (vector, constant(position))) if vector.lanes > 1 else vector


def shuffle(first: Expr, second: Expr, picks: Iterable[int]) -> Expr:
    """Pick lanes from two vectors of one length. For vectors of 4, picks `(0, 4)` give the first lane of each."""
    positions = tuple(map(constant, picks))
    return Call(first.dtype, len(positions), "shuffle", (first, second, *positions))


def repeated(value: Expr, times: int) -> Expr:
    """Put copies of a scalar or a vector end to end."""
    if value.lanes == 1:
        return with_lanes(value, times)
    return shuffle(value, value, list(range(value.lanes)) * times)
