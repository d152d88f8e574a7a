"""An object file in a form that is the same for ELF, Mach-O and COFF, and the merging of several into one.

A compiled model holds an object for each kernel, and two models may well share a kernel. Merging makes all those
symbols local, as `ld -r` and `objcopy` would, with no linker for the target at hand.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from strop.ir.loops import round_up


class SectionKind(Enum):
    CODE = auto()
    CONSTANTS = auto()
    POINTERS = auto()  # constant once the loader has filled them in
    VARIABLES = auto()
    WEIGHTS = auto()
    FUNCTION_TABLE = auto()  # by which Windows walks the stack


class Pieces:
    """Bytes that are joined only as they are written, so that weights are never copied."""

    def __init__(self, *parts: bytes | memoryview) -> None:
        self.parts = list(parts)
        self.size = sum(map(len, parts))

    def add(self, *parts: bytes | memoryview, alignment: int = 1) -> int:
        """Append the parts, and return the offset at which they start."""
        start = round_up(self.size, alignment)
        self.parts += [bytes(start - self.size), *parts]
        self.size = start + sum(map(len, parts))
        return start

    def add_text(self, text: str) -> int:
        return self.add(text.encode() + b"\0")


@dataclass(frozen=True)
class Relocation:
    offset: int
    type: int  # as the format has it
    symbol: int | None  # its place in the object's list
    addend: int = 0


@dataclass
class Section:
    kind: SectionKind
    alignment: int
    contents: Pieces
    relocations: list[Relocation] = field(default_factory=list)
    name: str = ""  # only in COFF, and only where its kind's own name will not do


@dataclass(frozen=True)
class ObjectSymbol:
    name: str  # as C spells it
    section: int | None  # its place in the object's list; None if another object defines it
    offset: int = 0
    is_global: bool = True
    function_bytes: int = 0


@dataclass(frozen=True)
class ObjectFile:
    sections: list[Section]
    symbols: list[ObjectSymbol]


def defining(name: str, kind: SectionKind, alignment: int, contents: bytes | memoryview) -> ObjectFile:
    """Return an object that holds only these bytes, under one global name."""
    return ObjectFile([Section(kind, alignment, Pieces(contents))], [ObjectSymbol(name, 0)])


def merged(objects: Iterable[ObjectFile], exports: Mapping[str, str]) -> ObjectFile:
    """Return one object with one section of each kind. Only `exports` stay global, under their new names.

    Local symbols come first, then exports, then undefined ones, as ELF and Mach-O ask.
    """
    objects = list(objects)
    kinds = list(SectionKind)
    if not any(section.kind == SectionKind.FUNCTION_TABLE for one in objects for section in one.sections):
        kinds.remove(SectionKind.FUNCTION_TABLE)  # only COFF has such a section
    sections = [Section(kind, 1, Pieces()) for kind in kinds]
    symbols: list[ObjectSymbol] = []
    for one in objects:
        first = len(symbols)
        places = []  # for each section of this object, the merged section's number and the offset in it
        for section in one.sections:
            number = kinds.index(section.kind)
            whole = sections[number]
            whole.alignment = max(whole.alignment, section.alignment)
            start = whole.contents.add(*section.contents.parts, alignment=section.alignment)
            places.append((number, start))
            for entry in section.relocations:
                target = None if entry.symbol is None else first + entry.symbol
                whole.relocations.append(replace(entry, offset=start + entry.offset, symbol=target))
        for symbol in one.symbols:
            if symbol.section is not None:
                number, start = places[symbol.section]
                symbol = replace(symbol, section=number, offset=start + symbol.offset)
            symbols.append(symbol)

    return _with_symbols_resolved(sections, symbols, exports)


def _with_symbols_resolved(
    sections: list[Section], symbols: list[ObjectSymbol], exports: Mapping[str, str]
) -> ObjectFile:
    """Join each use of a global name to its definition, and number the symbols that are left."""
    definitions = {x.name: x for x in symbols if x.is_global and x.section is not None}
    defined = [definitions.get(symbol.name, symbol) if symbol.is_global else symbol for symbol in symbols]
    resolved = [_exported_or_hidden(symbol, exports) for symbol in defined]
    ordered = sorted(dict.fromkeys(resolved), key=_place_in_table)
    numbers = {symbol: number for number, symbol in enumerate(ordered)}
    for section in sections:
        section.relocations = [
            x if x.symbol is None else replace(x, symbol=numbers[resolved[x.symbol]]) for x in section.relocations
        ]
    return ObjectFile(sections, ordered)


def _place_in_table(symbol: ObjectSymbol) -> tuple[bool, bool, str]:
    """Local symbols keep their order, and the others go by name."""
    return symbol.is_global, symbol.section is None, symbol.name if symbol.is_global else ""


def _exported_or_hidden(symbol: ObjectSymbol, exports: Mapping[str, str]) -> ObjectSymbol:
    if symbol.section is None:
        return symbol
    if symbol.is_global and symbol.name in exports:
        return replace(symbol, name=exports[symbol.name])
    return replace(symbol, is_global=False)
