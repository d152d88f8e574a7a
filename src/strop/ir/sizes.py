"""Sizes that are known only at run time.

A *dim* is the size of an axis, or a number that follows from sizes, such as a stride. It is an `int`, or else a
`Size`: a formula in the symbols `n0`, `n1` and so on. A `Size` computes like an `int`, and is always simplified:

    h = symbol(0)
    ((h + 1) // 2 + 1) // 2         # (n0 + 3) // 4
    (h * 64 + 64) - 64 * h          # the int 64

Comparing needs care, since the answer may depend on the run:

- `==`, `!=` and truth compare formulas. `h != 1` says only that `h` is not always 1.
- `<`, `<=`, `>`, `>=` and `equals` give a bool where that is the same in every run, and otherwise a `Condition`.
  Pass that to `surely`, to `maybe`, or to `ops.base.require`, which has it checked when the model runs.
- Whatever needs the number now, such as `range(h)` or `if h > 1`, raises `OpenSizeError`.

A type checker takes a `Size` for an `int`. Annotations say `Dim` where one may occur.

This file has the type itself. Its parts depend on each other: dividing needs ranges, and ranges need arithmetic.
`ir.formulas` finds and replaces the symbols of a formula.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np
from msgspec import Struct

from strop.errors import OpenSizeError

LARGEST_SYMBOL = 1 << 40  # a run with a longer axis is refused
LARGEST_SIZE = 1 << 60  # and so is one in which any step of a formula goes beyond this

_LONGEST_FORMULA = 6000  # characters; real models stay far below it
_LONGEST_REFINED = 200  # characters; a longer formula gets a rough range, since the cases of a close one multiply
_MOST_CASES = 4  # minima and maxima in one formula whose two sides are bounded one by one


class Atom(NamedTuple):
    """A part of a formula that is neither a sum nor a product of dims: a symbol, or a function of its `args`.

    The functions of dims are `floordiv`, `min`, `max` and `broadcast`. `whole` cuts the fraction off a `Real`.
    """

    text: str  # first, so that atoms sort by it
    name: str
    args: tuple[Any, ...]


Monomial: TypeAlias = tuple[Atom, ...]  # a product, sorted; the empty one is the number 1
Polynomial: TypeAlias = Mapping[Monomial, int]  # the coefficient of each, which is never 0

if TYPE_CHECKING:

    class _Formula(int):
        formula: str

else:

    class _Formula(Struct, frozen=True, dict=True, forbid_unknown_fields=True):
        formula: str


class Size(_Formula):
    """A dim that is not a number yet. Its formula is all that is stored, compared and hashed."""

    def __post_init__(self) -> None:
        if self.formula not in _being_made:
            self.terms  # noqa: B018 - a formula from a file is checked as it is read

    @cached_property
    def terms(self) -> Polynomial:
        return _parsed(self.formula)

    def __add__(self, other: int) -> int:
        return _sum(self, other, 1) if _is_dim(other) else NotImplemented

    def __sub__(self, other: int) -> int:
        return _sum(self, other, -1) if _is_dim(other) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return _sum(-self, other, 1) if _is_dim(other) else NotImplemented

    def __neg__(self) -> int:
        return self * -1

    def __mul__(self, other: int) -> int:
        return _product(self, _as_dim(other)) if _is_dim(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, _as_dim(other)) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(_as_dim(other), self) if _is_dim(other) else NotImplemented

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __abs__(self) -> int:
        return greatest(self, -self)

    def __le__(self, other: int) -> bool:
        return _at_most(self, other) if _is_dim(other) else NotImplemented

    def __ge__(self, other: int) -> bool:
        return _at_most(other, self) if _is_dim(other) else NotImplemented

    def __lt__(self, other: int) -> bool:
        return _at_most(self + 1, other) if _is_dim(other) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return _at_most(other + 1, self) if _is_dim(other) else NotImplemented

    def __bool__(self) -> bool:
        return True

    def __index__(self) -> int:
        raise OpenSizeError(f"the size {self} is needed as a number")

    def __str__(self) -> str:
        return self.formula

    __repr__ = __str__


Dim: TypeAlias = int | Size
Relation: TypeAlias = Literal["==", "<=", "broadcasts to"]  # the last: the left side is equal to the right, or is 1


class Condition(Struct, frozen=True):
    """A comparison of dims that holds in some runs and not in others. A type checker takes it for a bool."""

    left: Dim
    relation: Relation
    right: Dim

    def __bool__(self) -> bool:
        raise OpenSizeError(f"whether {self} must be known")

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    def holds(self, values: Sequence[int]) -> bool:
        left = value_of(self.left, values)
        right = value_of(self.right, values)
        if self.relation == "<=":
            return left <= right
        return left == right or (self.relation == "broadcasts to" and left == 1)


class Real(NamedTuple):
    """A float that a model computes from sizes, such as `height * 0.7`. `whole` makes a dim of it again.

    It computes in float64. `Real.of("float32", x)` rounds as the model does.
    """

    text: str
    name: str  # a key of REAL_FUNCTIONS
    args: tuple[Real | Dim | float, ...]

    @classmethod
    def of(cls, name: str, *args: Real | Dim | float) -> Real:
        return cls(_call_text(name, args), name, args)

    def __str__(self) -> str:
        return self.text


REAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "float32": np.float32,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "lesser": np.minimum,
    "greater": np.maximum,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}


# Making dims


def symbol(number: int) -> Dim:
    """Return a size from 0 up. In a graph it is an open axis of an input; a kernel numbers its own from 0 again."""
    return from_atom(symbol_atom(number))


def symbol_atom(number: int) -> Atom:
    return Atom(f"n{number}", "symbol", (number,))


def least(first: Dim, second: Dim) -> Dim:
    """Return the smaller of two sizes. Unlike Python's `min`, it works on open sizes."""
    if surely(first <= second):
        return first
    return second if surely(second <= first) else function_of_dims("min", *sorted((first, second), key=str))


def greatest(first: Dim, second: Dim) -> Dim:
    """Return the larger of two sizes. Unlike Python's `max`, it works on open sizes."""
    if surely(first >= second):
        return first
    return second if surely(second >= first) else function_of_dims("max", *sorted((first, second), key=str))


def indicator(condition: bool) -> Dim:
    """Return 1 where a comparison of dims holds, and 0 where it does not."""
    if not isinstance(condition, Condition):
        return int(condition)
    gap = condition.right - condition.left
    if condition.relation == "<=":
        return least(greatest(gap + 1, 0), 1)
    is_equal = 1 - least(abs(gap), 1)
    return is_equal if condition.relation == "==" else greatest(is_equal, indicator(equals(condition.left, 1)))


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the dim that gives `dividend` when multiplied by `divisor`, or None if no formula does."""
    if divisor == 0:
        return None
    if not is_open(dividend) and not is_open(divisor):
        return None if dividend % divisor else dividend // divisor
    lead = max(terms_of(divisor), key=_degree)
    quotient: Dim = 0
    while dividend != 0:
        top = max(terms_of(dividend), key=_degree)
        factor, rest = divmod(terms_of(dividend)[top], terms_of(divisor)[lead])
        atoms = list(top)
        for atom in lead:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        if rest:
            return None
        step = _from_terms({tuple(atoms): factor})
        quotient += step
        dividend -= step * divisor
    return quotient


def _degree(monomial: Monomial) -> tuple[int, list[str]]:
    """An order of monomials that multiplying keeps, as long division needs."""
    return len(monomial), [atom.text for atom in reversed(monomial)]


# Comparing


def surely(condition: bool) -> bool:
    """Return whether a comparison of sizes holds in every run, as in `surely(rows >= 4)`."""
    return not isinstance(condition, Condition) and bool(condition)


def maybe(condition: bool) -> bool:
    """Return whether a comparison of sizes holds in some run. For numbers, that is the comparison itself."""
    return isinstance(condition, Condition) or bool(condition)


def equals(left: Dim, right: Dim) -> bool:
    """Compare the values of two sizes. For open sizes, `==` would compare their formulas instead."""
    gap = left - right
    if not isinstance(gap, Size):
        return gap == 0
    low, high = range_of(gap)
    step = math.gcd(*(factor for monomial, factor in gap.terms.items() if monomial))
    if low > 0 or high < 0 or gap.terms.get((), 0) % step:
        return False
    return low == high or _open_condition(left, "==", right)


def broadcasts_to(size: Dim, result: Dim) -> bool:
    """Whether a size is `result`, or else 1."""
    is_one = equals(size, 1)
    is_same = equals(size, result)
    if surely(is_one) or surely(is_same):
        return True
    if is_one is False or is_same is False:
        return is_same if is_one is False else is_one
    return _open_condition(size, "broadcasts to", result)


def compare(left: Dim, relation: Relation, right: Dim) -> bool:
    """Compare two dims by the relation of a `Condition`."""
    if relation == "<=":
        return left <= right
    return equals(left, right) if relation == "==" else broadcasts_to(left, right)


@lru_cache(maxsize=1 << 12)
def _at_most(left: Dim, right: Dim) -> bool:
    low, high = range_of(right - left)
    if low >= 0 or high < 0:
        return low >= 0
    return _open_condition(_as_dim(left), "<=", _as_dim(right))


def _open_condition(left: Dim, relation: Relation, right: Dim) -> bool:
    return cast(bool, Condition(left, relation, right))


def range_of(dim: Dim) -> tuple[int, int]:
    """Return two numbers between which a dim always lies, both included."""
    return _range(dim) if isinstance(dim, Size) else (dim, dim)


@lru_cache(maxsize=1 << 14)
def _range(size: Size) -> tuple[int, int]:
    ranges = [_range_of_terms(size.terms)]
    if len(size.formula) > _LONGEST_REFINED:
        return ranges[0]
    atoms = linear_atoms(size)
    choices = [atom for atom in atoms if atom.name in ("min", "max")]
    if 0 < len(choices) <= _MOST_CASES:
        ranges.append(_range_by_cases(size, choices[0]))
    for atom in atoms:
        if atom.name == "floordiv" and not is_open(atom.args[1]):
            ranges.append(_range_without_rounding(size, atom))
            break
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def _range_of_terms(terms: Polynomial) -> tuple[int, int]:
    low = high = 0
    for monomial, factor in terms.items():
        ends = [factor]
        for atom in monomial:
            ends = [end * atom_end for end in (min(ends), max(ends)) for atom_end in _range_of_atom(atom)]
        low += min(ends)
        high += max(ends)
    return low, high


def _range_by_cases(size: Size, choice: Atom) -> tuple[int, int]:
    """A sum with a minimum in it is the lesser of two sums. So `n - min(n, 512)` is never negative."""
    factor = size.terms[choice,]
    rest = size - factor * from_atom(choice)
    lows, highs = zip(*(range_of(rest + factor * side) for side in choice.args))
    pick = min if (choice.name == "min") == (factor > 0) else max
    return pick(lows), pick(highs)


def _range_without_rounding(size: Size, quotient: Atom) -> tuple[int, int]:
    """`x // d` is `(x - r) / d` for a remainder `r` below `d`. So `n - 2 * (n // 2)` is 0 or 1."""
    dividend, divisor = quotient.args
    factor = size.terms[quotient,]
    rest = size - factor * from_atom(quotient)
    low, high = range_of(rest * divisor + factor * dividend)
    most_lost = factor * (divisor - 1)
    return math.ceil(Fraction(low - max(most_lost, 0), divisor)), (high - min(most_lost, 0)) // divisor


def _range_of_atom(atom: Atom) -> tuple[int, int]:
    if atom.name == "symbol":
        return 0, LARGEST_SYMBOL
    if atom.name == "whole":
        return 0 if _is_never_negative(atom.args[0]) else -LARGEST_SIZE, LARGEST_SIZE
    lows, highs = zip(*map(range_of, atom.args))
    if atom.name == "floordiv":
        divisors = (max(lows[1], 1), max(highs[1], 1))
        return min(lows[0] // divisor for divisor in divisors), max(highs[0] // divisor for divisor in divisors)
    low = max(lows) if atom.name == "max" else min(lows)
    high = min(highs) if atom.name == "min" else max(highs)
    return low, high


def _is_never_negative(number: Real | Dim | float) -> bool:
    if isinstance(number, Real):
        return number.name != "sub" and all(map(_is_never_negative, number.args))
    return surely(number >= 0)


# Looking into dims


def is_open(dim: object) -> bool:
    """Return whether a size is known only when the model runs."""
    return isinstance(dim, Size)


def terms_of(dim: Dim) -> Polynomial:
    if isinstance(dim, Size):
        return dim.terms
    return {(): dim} if dim else {}


def linear_atoms(dim: Dim) -> list[Atom]:
    """Return the atoms that are terms by themselves. For `2*n0 + n1*n2`, that is only `n0`."""
    return [monomial[0] for monomial in terms_of(dim) if len(monomial) == 1]


def sole_atom(dim: Dim) -> Atom | None:
    """Return the atom that a dim consists of, or None if it is a number, a sum or a product."""
    if not isinstance(dim, Size) or len(dim.terms) > 1:
        return None
    ((monomial, factor),) = dim.terms.items()
    return monomial[0] if factor == 1 and len(monomial) == 1 else None


def value_of(dim: Dim, values: Sequence[int]) -> int:
    """Return a dim as a number, given the value of each symbol."""
    if not isinstance(dim, Size):
        return dim
    total = 0
    for monomial, term in dim.terms.items():
        for atom in monomial:
            term *= _atom_value(atom, values)
        total += term
    return total


def _atom_value(atom: Atom, values: Sequence[int]) -> int:
    if atom.name == "symbol":
        return int(values[atom.args[0]])
    if atom.name == "whole":
        return _whole_value(_real_value(atom.args[0], values))
    args = [value_of(arg, values) for arg in atom.args]
    if atom.name == "floordiv":
        return args[0] // max(args[1], 1)
    if atom.name == "broadcast":
        return next((arg for arg in args if arg != 1), 1)
    return min(args) if atom.name == "min" else max(args)


def _real_value(number: Real | Dim | float, values: Sequence[int]) -> Any:
    if not isinstance(number, Real):
        return np.float64(value_of(number, values) if isinstance(number, Size) else number)
    with np.errstate(all="ignore"):
        return np.float64(REAL_FUNCTIONS[number.name](*(_real_value(arg, values) for arg in number.args)))


def _whole_value(number: float) -> int:
    return 0 if math.isnan(number) else int(min(max(number, -LARGEST_SIZE), LARGEST_SIZE))


class _Large(Sequence[int]):
    """The same large value for any symbol."""

    def __getitem__(self, number: Any) -> Any:
        return 1024

    def __len__(self) -> int:
        return LARGEST_SYMBOL


def nominal(dim: Dim) -> int:
    """Return a dim's value if every symbol is large. It orders strides, and guides choices that affect only speed."""
    return value_of(dim, _Large())


# Arithmetic

_DIM_TYPES = (int, Size, np.integer)


def _is_dim(value: object) -> bool:
    return isinstance(value, _DIM_TYPES)


def _as_dim(value: Dim) -> Dim:
    return value if isinstance(value, Size) else int(value)


@lru_cache(maxsize=1 << 12)
def _sum(size: Dim, other: Dim, sign: int) -> Dim:
    if other == 0:
        return size
    terms = dict(terms_of(size))
    for monomial, factor in terms_of(_as_dim(other)).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return _from_terms(terms)


@lru_cache(maxsize=1 << 14)
def _product(size: Size, other: Dim) -> Dim:
    terms: dict[Monomial, int] = {}
    for left, left_factor in size.terms.items():
        for right, right_factor in terms_of(other).items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
    return _from_terms(terms)


@lru_cache(maxsize=1 << 14)
def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Round down. A divisor that is open counts as at least 1, so that no run divides by 0."""
    if isinstance(divisor, Size):
        exact = exact_quotient(dividend, divisor)
        return function_of_dims("floordiv", dividend, divisor) if exact is None else exact
    if divisor < 0:
        return -dividend // -divisor

    terms = terms_of(dividend)
    carry, offset = divmod(terms.get((), 0), divisor)
    divided = _from_terms({key: factor // divisor for key, factor in terms.items() if key and not factor % divisor})
    rest = {key: factor for key, factor in terms.items() if key and factor % divisor}
    return divided + carry + _rounded_quotient(rest, offset, divisor) if rest else divided + carry


def _rounded_quotient(terms: Polynomial, offset: int, divisor: int) -> Dim:
    """Return `(terms + offset) // divisor`, where no term is a multiple of the divisor, and the offset is below it."""
    dividend = _from_terms(terms) + offset
    low, high = range_of(dividend)
    if low // divisor == high // divisor:
        return low // divisor
    if all(factor < 0 for factor in terms.values()):  # so that -(-n // 4) is (n + 3) // 4
        return -((divisor - 1 - dividend) // divisor)
    common = math.gcd(divisor, *terms.values())
    if common > 1:
        reduced = _from_terms({key: factor // common for key, factor in terms.items()}) + offset // common
        return reduced // (divisor // common)
    for monomial, factor in terms.items():
        atom = monomial[0]
        if factor == 1 and len(monomial) == 1 and atom.name == "floordiv" and not is_open(atom.args[1]):
            inner_dividend: Dim = atom.args[0]
            inner_divisor: int = atom.args[1]
            return (inner_dividend + (dividend - from_atom(atom)) * inner_divisor) // (inner_divisor * divisor)
    return function_of_dims("floordiv", dividend, divisor)


# Formulas as text

_being_made: set[str] = set()  # formulas whose terms are known already, and need no parsing


def from_atom(atom: Atom) -> Dim:
    return _from_terms({(atom,): 1})


def function_of_dims(name: str, *args: Any) -> Dim:
    """Return the dim that is one `Atom`, just as it is given. The caller has simplified it."""
    return from_atom(_function_atom(name, args))


def _function_atom(name: str, args: tuple[Any, ...]) -> Atom:
    if name != "floordiv":
        return Atom(_call_text(name, args), name, args)
    dividend, divisor = (f"({arg})" if is_open(arg) and not sole_atom(arg) else arg for arg in args)
    return Atom(f"({dividend} // {divisor})", name, args)


def _call_text(name: str, args: Iterable[object]) -> str:
    return f"{name}({', '.join(map(str, args))})"


def _from_terms(terms: Polynomial) -> Dim:
    ordered = tuple(sorted((item for item in terms.items() if item[1]), key=lambda item: (-len(item[0]), item[0])))
    if not ordered or not ordered[0][0]:
        return terms.get((), 0)
    return _size_of(ordered)


@lru_cache(maxsize=1 << 14)
def _size_of(ordered: tuple[tuple[Monomial, int], ...]) -> Dim:
    text = ""
    for monomial, factor in ordered:
        factors = [atom.text for atom in monomial]
        if abs(factor) != 1 or not monomial:
            factors.insert(0, str(abs(factor)))
        text += (" - " if factor < 0 else " + ") + "*".join(factors)
    text = text[3:] if text.startswith(" + ") else f"-{text[3:]}"
    if len(text) > _LONGEST_FORMULA:
        raise OpenSizeError("a size follows from the inputs' sizes in too many steps")
    _being_made.add(text)
    size: Dim = Size(text)
    _being_made.discard(text)
    vars(size)["terms"] = dict(ordered)
    return size


@lru_cache(maxsize=1 << 12)
def _parsed(formula: str) -> Polynomial:
    """Read a formula. Functions are not simplified again, so a stored formula keeps its form in any later release."""
    try:
        dim = _read(ast.parse(formula, mode="eval").body) if len(formula) <= _LONGEST_FORMULA else None
    except (SyntaxError, RecursionError, TypeError, ValueError, OpenSizeError):
        dim = None
    if not isinstance(dim, Size):
        raise ValueError(f"{formula[:60]!r} is not the formula of a size")
    return dim.terms


def _read(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() as number) if not isinstance(number, bool):
            return number
        case ast.Name(name) if name.startswith("n") and name[1:].isdecimal():
            return symbol(int(name[1:]))
        case ast.UnaryOp(ast.USub(), operand):
            return -_read(operand)
        case ast.BinOp(left, ast.Add(), right):
            return _read(left) + _read(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _read(left) - _read(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _read(left) * _read(right)
        case ast.BinOp(left, ast.FloorDiv(), right) if maybe((divisor := _read(right)) > 0):
            return function_of_dims("floordiv", _read(left), divisor)
        case ast.Call(ast.Name("min" | "max" as name), [first, second]):
            return function_of_dims(name, _read(first), _read(second))
        case ast.Call(ast.Name("broadcast"), [_, _, *_] as members):
            return function_of_dims("broadcast", *map(_read, members))
        case ast.Call(ast.Name("whole"), [number]):
            return function_of_dims("whole", _read_real(number))
    raise ValueError("not a size")


def _read_real(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name(name), args) if name in REAL_FUNCTIONS:
            real = Real.of(name, *map(_read_real, args))
            _real_value(real, _Large())  # which raises if the number of arguments is wrong
            return real
        case ast.Constant(float()) | ast.UnaryOp(ast.USub(), ast.Constant(float())):
            return ast.literal_eval(node)
    return _read(node)
