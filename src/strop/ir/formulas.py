"""Find and replace the parts of a size's formula.

    height = symbol(0) // 2
    symbols_in(height)                            # {0}
    replace_atoms(height, {symbol_atom(0): 224})  # 112

`broadcast` and `whole` are here because they look into their operands, and `replace_atoms` applies them again.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from strop.ir.sizes import (
    Atom,
    Dim,
    Real,
    Size,
    equals,
    from_atom,
    function_of_dims,
    greatest,
    is_open,
    least,
    sole_atom,
    value_of,
)


def symbols_in(*dims: Dim) -> set[int]:
    """Return the numbers of the symbols that any of these dims uses."""
    return {atom.args[0] for dim in dims for atom in atoms_in(dim) if atom.name == "symbol"}


def atoms_in(value: object) -> Iterator[Atom]:
    """Yield the atoms of a dim or a `Real`, with those inside other atoms."""
    if isinstance(value, Real):
        for arg in value.args:
            yield from atoms_in(arg)
    elif isinstance(value, Size):
        for atom in {atom for monomial in value.terms for atom in monomial}:
            yield atom
            for arg in atom.args:
                yield from atoms_in(arg)


def replace_atoms(dim: Dim, replacements: Mapping[Atom, Dim]) -> Dim:
    """Replace symbols or other atoms, all at once, and simplify."""
    if not isinstance(dim, Size):
        return dim

    def in_argument(arg: Any) -> Any:
        if isinstance(arg, Real):
            return Real.of(arg.name, *map(in_argument, arg.args))
        return replace_atoms(arg, replacements)

    def replaced(atom: Atom) -> Dim:
        if atom in replacements or atom.name == "symbol":
            return replacements.get(atom, from_atom(atom))
        simplified = _SIMPLIFIERS[atom.name](*map(in_argument, atom.args))
        new_atom = sole_atom(simplified)
        if new_atom is None or new_atom.name == "symbol":  # a symbol has been replaced already
            return simplified
        return replacements.get(new_atom, simplified)

    return sum(factor * math.prod(map(replaced, monomial)) for monomial, factor in dim.terms.items())


def broadcast(dims: Iterable[Dim]) -> Dim:
    """Return the size that these broadcast to: any of them that is not 1. The caller requires that they agree."""
    members = {member for dim in dims for member in _broadcast_members(dim)} - {1}
    ordered = sorted(members, key=lambda dim: (is_open(dim), len(str(dim)), str(dim)))
    for member in ordered:
        if equals(member, 1) is False:
            return member
    for member in reversed(list(ordered)):  # n is enough for n and min(n, 512)
        if any(other != member and _is_one_with(member, other) for other in ordered):
            ordered.remove(member)
    return function_of_dims("broadcast", *ordered) if len(ordered) > 1 else next(iter(ordered), 1)


def _broadcast_members(dim: Dim) -> tuple[Dim, ...]:
    atom = sole_atom(dim)
    return atom.args if atom and atom.name == "broadcast" else (dim,)


def _is_one_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is sure to be 1 whenever `other` is."""
    atom = sole_atom(other)
    return atom is not None and replace_atoms(dim, {atom: 1}) == 1


def whole(number: Real) -> Dim:
    """Cut off the fraction. The result stays within `LARGEST_SIZE` of 0, and NaN gives 0."""
    size = function_of_dims("whole", number)
    return size if any(atoms_in(number)) else value_of(size, ())


_SIMPLIFIERS: dict[str, Callable[..., Dim]] = {
    "floordiv": lambda dividend, divisor: dividend // (divisor if is_open(divisor) else max(divisor, 1)),
    "min": least,
    "max": greatest,
    "broadcast": lambda *dims: broadcast(dims),
    "whole": whole,
}
