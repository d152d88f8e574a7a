"""The table by which Windows gives a DLL the system's functions, so that linking needs no library of any compiler."""

from collections.abc import Iterable

from strop.codegen.cpu.objects import ObjectFile, ObjectSymbol, Pieces, Relocation, Section, SectionKind, coff

_JUMP = bytes.fromhex("ff25 00000000 cccc")  # jmp [rip + distance], and two bytes of filling
_DISTANCE_IN_JUMP = 2
_ENTRY_BYTES = 8
_NO_HINT = bytes(2)  # of a function's place among its library's exports
_DESCRIPTOR_BYTES = 20  # of one library. The next three are offsets in that
_LOOKUP_FIELD = 0
_LIBRARY_NAME_FIELD = 12
_ADDRESSES_FIELD = 16


def import_table(functions: Iterable[str]) -> ObjectFile:
    """Return an object that defines each function as a jump to the one in Windows.

    Linkers know the parts of the table by their sections' names, and end the list of descriptors themselves.
    """
    jumps = Section(SectionKind.CODE, 16, Pieces())
    descriptors, lookups, addresses, names = (
        Section(SectionKind.VARIABLES, alignment, Pieces(), name=f".idata${number}")
        for number, alignment in ((2, 4), (4, _ENTRY_BYTES), (5, _ENTRY_BYTES), (6, 2))
    )
    sections = [jumps, descriptors, lookups, addresses, names]
    symbols: list[ObjectSymbol] = []

    def refer(section: Section, offset: int, to: Section, place: int, kind: int = coff.REL_AMD64_ADDR32NB) -> None:
        home = next(number for number, other in enumerate(sections) if other is to)
        section.relocations.append(Relocation(offset, kind, len(symbols)))
        symbols.append(ObjectSymbol("place", home, place, is_global=False))

    def add_name(prefix: bytes, name: str) -> int:
        return names.contents.add(prefix + name.encode() + b"\0", alignment=2)

    for library, own_functions in _by_library(functions).items():
        descriptor = descriptors.contents.add(bytes(_DESCRIPTOR_BYTES))
        refer(descriptors, descriptor + _LOOKUP_FIELD, lookups, lookups.contents.size)
        refer(descriptors, descriptor + _LIBRARY_NAME_FIELD, names, add_name(b"", library))
        refer(descriptors, descriptor + _ADDRESSES_FIELD, addresses, addresses.contents.size)
        for function in own_functions:
            name = add_name(_NO_HINT, function)
            jump = jumps.contents.add(_JUMP)
            refer(jumps, jump + _DISTANCE_IN_JUMP, addresses, addresses.contents.size, coff.REL_AMD64_REL32)
            symbols.append(ObjectSymbol(function, 0, jump))
            for table in (lookups, addresses):  # equal until Windows writes the addresses
                refer(table, table.contents.add(bytes(_ENTRY_BYTES)), names, name)
        for table in (lookups, addresses):
            table.contents.add(bytes(_ENTRY_BYTES))  # ends the library's entries
    return ObjectFile(sections, symbols)


def _by_library(functions: Iterable[str]) -> dict[str, list[str]]:
    """Windows's own names start with a capital, and those of the C library do not."""
    libraries: dict[str, list[str]] = {}
    for function in sorted(functions):
        libraries.setdefault("KERNEL32.dll" if function[0].isupper() else "ucrtbase.dll", []).append(function)
    return libraries
