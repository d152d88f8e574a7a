"""Turn data into dims, with as few new symbols as possible.

Only the elements that have no formula are read, and each of those once. Where an element is `2 * n` or `n + 1`, it is
`n` that is read, so that later sizes in `n` are seen to be related. A symbol is never negative, so a number that may be
is the difference of two: its parts above and below 0.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from strop.errors import OpenSizeError
from strop.graph.builder.elements import Element, Trace, ValueNumbering
from strop.graph.builder.hints import usual_total
from strop.graph.builder.tensors import TensorBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import INT64
from strop.ir.formulas import symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Dim, Size, equals, greatest, is_open, symbol
from strop.ir.tensor import Shape
from strop.ops import Gather
from strop.ops.control import SIZE_DTYPES, ReadSizes
from strop.ops.sizes import Formula

# What the caller takes: no negative number; either sign; either sign, with any huge number as good as another.
Kind: TypeAlias = Literal["size", "signed", "clamped"]


class _Wanted(NamedTuple):
    element: Element
    kind: Kind
    usual: Dim
    place: str  # what it is to the tensor that the caller asks for, as `new_symbol` takes it


class _Parts(NamedTuple):
    """An element that has been read. At least one of its parts is 0."""

    above: Dim
    below: Dim
    is_exact: bool  # if not, each part stops at LARGEST_SYMBOL


class SizeReader:
    """Reads for one graph. What the graphs around it had read when it began counts too."""

    def __init__(self, g: TensorBuilder, capture: Callable[[Value], Value], outer: "SizeReader | None") -> None:
        self._g = g
        self._capture = capture
        self.numbering: ValueNumbering = outer.numbering if outer else ValueNumbering()
        self._parts: dict[int, _Parts] = dict(outer._parts) if outer else {}  # by the elements' keys
        self._named: dict[Dim, Dim] = dict(outer._named) if outer else {}
        self._symbols: set[int] = set(outer._symbols) if outer else set()

    def symbols_in(self, dim: Dim) -> set[int]:
        """Return those of a dim's symbols that have been read."""
        return symbols_in(dim) & self._symbols

    def has_negative_part(self, dim: Dim) -> bool:
        """Whether a dim follows from a number that has been read with its sign."""
        return any(symbols_in(parts.below) & symbols_in(dim) for parts in self._parts.values() if parts.below != 0)

    def known(self, x: Value) -> list[Formula | None]:
        formulas = self._g.formulas(x)
        return [element.formula for element in self._elements(x)] if formulas is None else list(formulas.flat)

    def read(self, x: Value, role: str, usual: Dim | Sequence[Dim], kind: Kind) -> Shape:
        formulas = self._g.formulas(x)
        if formulas is not None:
            return tuple(formulas.flat)
        elements = self._elements(x)
        guesses = list(usual)[: len(elements)] if isinstance(usual, Sequence) else [usual] * len(elements)
        guesses += [1] * (len(elements) - len(guesses))  # the caller may check the length afterwards
        asked = (_Wanted(element, kind, guesses[at], f"element {at}") for at, element in enumerate(elements))
        needed = list(map(self._earliest, asked))

        groups: dict[tuple[Value, Kind, bool], list[_Wanted]] = defaultdict(list)
        for wanted in {wanted.element.key: wanted for wanted in needed}.values():
            element = wanted.element
            if element.formula is None and element.key not in self._parts:
                is_signed = wanted.kind != "size" and not element.is_never_negative
                groups[element.value, wanted.kind, is_signed].append(wanted)
        for (value, own_kind, is_signed), group in groups.items():
            self._read_group(value, group, role, is_signed, clamps=own_kind == "clamped")
        for wanted in needed:
            self._tighten(wanted)
        return tuple(self._g.facts.simplified(self._dim(element)) for element in elements)

    def symbols_for(self, sizes: Mapping[int, Dim], role: str) -> dict[int, Dim]:
        """Return a symbol for each of some formulas, which has its value. Both go by their places in a list."""
        new = {size: place for place, size in sizes.items() if size not in self._named}
        if new:
            numbers = [self._g.new_symbol(role, size, f"formula {place}") for size, place in new.items()]
            self._named.update(zip(new, self._bind(self._g.sizes(list(new)), numbers)))
        return {place: self._g.facts.simplified(self._named[size]) for place, size in sizes.items()}

    def _elements(self, x: Value) -> list[Element]:
        if is_open(x.type.size):
            raise OpenSizeError(f"it takes sizes from {x.type}, but Strop needs their number while compiling")
        exact = {key: parts.above - parts.below for key, parts in self._parts.items() if parts.is_exact}
        return Trace(self._g, self.numbering, exact).elements(x)

    def _earliest(self, wanted: _Wanted) -> _Wanted:
        """Return what must be read to know an element. Arithmetic on a clamped number would give a wrong result."""
        element, kind, usual, place = wanted
        if not element.affine or kind == "clamped" or element.formula is not None or element.key in self._parts:
            return wanted
        operand, factor, offset = element.affine
        is_size = kind == "size" and self._g.facts.surely(factor > 0) and self._g.facts.surely(offset <= 0)
        guess = (usual - offset) // factor
        return self._earliest(_Wanted(operand, "size" if is_size else "signed", guess, f"operand of {place}"))

    def _dim(self, element: Element) -> Dim:
        if element.formula is not None:
            assert isinstance(element.formula, int | Size)
            return element.formula
        if element.key in self._parts:
            above, below, _ = self._parts[element.key]
            return above - below
        assert element.affine
        return self._dim(element.affine.operand) * element.affine.factor + element.affine.offset

    def _tighten(self, wanted: _Wanted) -> None:
        """Hold an element to what this reader needs, though an earlier one may have needed less."""
        key = wanted.element.key
        if key not in self._parts or wanted.kind == "clamped":
            return
        above, below, is_exact = self._parts[key]
        if wanted.kind == "size":
            self._g.require(equals(below, 0), "a size cannot be negative")
            below = 0
        if not is_exact:
            self._g.check_sizes(above + below < LARGEST_SYMBOL)
        self._parts[key] = _Parts(above, below, is_exact=True)

    def _read_group(self, value: Value, group: Sequence[_Wanted], role: str, is_signed: bool, clamps: bool) -> None:
        g = self._g
        total = usual_total(value)
        guesses = [wanted.usual if total is None else total for wanted in group]
        positions = [wanted.element.position for wanted in group]
        x = self._capture(value)
        if positions != list(range(x.type.size)):
            x = g.emit(Gather(0), g.reshape(x, (x.type.size,)), g.constant(np.array(positions, INT64)))
        is_exact = not clamps or x.dtype.bits < INT64.bits
        if is_signed or x.dtype not in SIZE_DTYPES:
            x = g.cast(x, INT64)

        most = INT64.max if is_exact else LARGEST_SYMBOL
        places = [wanted.place for wanted in group]
        numbers = [g.new_symbol(role, greatest(guess, 0), place) for guess, place in zip(guesses, places)]
        if is_signed:
            below_role = f"negative part of the {role}"
            numbers += [g.new_symbol(below_role, greatest(-guess, 0), place) for guess, place in zip(guesses, places)]
            signs = g.constant(np.array([[1], [-1]], INT64))
            limited = g.apply("clip", g.reshape(x, (len(group),)), -most, most)
            x = g.apply("max", g.apply("mul", limited, signs), 0)
        elif not is_exact:
            x = g.apply("min", x, most)
        sizes = self._bind(x, numbers)
        for number, wanted in enumerate(group):
            below = sizes[len(group) + number] if is_signed else 0
            self._parts[wanted.element.key] = _Parts(sizes[number], below, is_exact)

    def _bind(self, x: Value, numbers: Sequence[int]) -> list[Dim]:
        """Give some new symbols the values of a tensor's elements."""
        self._symbols.update(numbers)
        self._g.emit(ReadSizes(tuple(numbers)), x)
        return list(map(symbol, numbers))
