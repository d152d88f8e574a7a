"""The code that computes a dim at run time. It means the same as `sizes.value_of`."""

from collections.abc import Callable
from functools import reduce

from strop.ir.dtypes import FLOAT32, FLOAT64, INDEX
from strop.ir.expr import Expr, apply, cast, clamp, constant, equal, maximum, minimum, where
from strop.ir.sizes import LARGEST_SIZE, Atom, Dim, Real, Size, surely

_REAL_PRIMITIVES = {"lesser": "min", "greater": "max"}  # the other functions have the names of their primitives


def size_code(size: Size, atom_value: Callable[[Atom], Expr]) -> Expr:
    """Return the sum of products that a size is. Its type is that of the atoms' values."""
    total: Expr | int = 0
    for monomial, factor in size.terms.items():
        total = total + (reduce(Expr.__mul__, map(atom_value, monomial)) * factor if monomial else factor)
    return constant(total)


def function_code(atom: Atom, value: Callable[[Dim], Expr]) -> Expr:
    """Return an atom that is not a symbol, given a way to get the index that each dim inside it is."""
    if atom.name == "whole":
        number = real_code(atom.args[0], value)
        return cast(clamp(number, -float(LARGEST_SIZE), float(LARGEST_SIZE)), INDEX)
    first, *others = map(value, atom.args)
    if atom.name == "broadcast":
        return reduce(lambda result, member: where(equal(result, 1), member, result), others, first)
    if atom.name == "min":
        return minimum(first, others[0])
    if atom.name == "max":
        return maximum(first, others[0])
    if not isinstance(atom.args[1], Size):
        return first // int(atom.args[1])
    divisor = maximum(others[0], 1)
    toward_zero = apply("div", first, divisor)
    if surely(atom.args[0] >= 0):
        return toward_zero
    return where(first < toward_zero * divisor, toward_zero - 1, toward_zero)


def real_code(number: Real | Dim | float, value: Callable[[Dim], Expr]) -> Expr:
    """Return a float that follows from sizes, as a float64."""
    if isinstance(number, Size):
        return cast(value(number), FLOAT64)
    if not isinstance(number, Real):
        return constant(number, FLOAT64)
    args = [real_code(arg, value) for arg in number.args]
    if number.name == "float32":
        return cast(cast(args[0], FLOAT32), FLOAT64)
    return apply(_REAL_PRIMITIVES.get(number.name, number.name), *args)
