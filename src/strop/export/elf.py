"""Reading the ELF objects that LLVM emits, and writing merged ones."""

from struct import Struct
from typing import NamedTuple

from strop.export.objects import Kind, Object, Pieces, Relocation, Section, Symbol, text_at

_FILE, _SECTION = Struct("<16sHHIQQQIHHHHHH"), Struct("<IIQQQQIIQQ")
_SYMBOL, _RELOCATION = Struct("<IBBHQQ"), Struct("<QIIq")
_IDENTITY, _RELOCATABLE = b"\x7fELF\2\1\1", 1  # 64 bits, little-endian
_MACHINES = {"x86_64": 62, "aarch64": 183}
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_WRITE, _ALLOC, _EXECUTE, _INFO_LINK, _X86_64_LARGE = 1, 2, 4, 0x40, 0x10000000
_GLOBAL, _FUNCTION = 0x10, 2
_SECTIONS = {
    Kind.CODE: (".text", _ALLOC | _EXECUTE),
    Kind.CONSTANTS: (".rodata", _ALLOC),
    Kind.POINTERS: (".data.rel.ro", _ALLOC | _WRITE),
    Kind.VARIABLES: (".data", _ALLOC | _WRITE),
    Kind.WEIGHTS: (".rodata.weights", _ALLOC),
}
# x86-64 code reaches its data over at most 2 GiB, so linkers keep sections that are marked as large out of the way.
_LARGE_BYTES = 256 << 20


class _Header(NamedTuple):
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_bytes: int = 0


def read(data: bytes) -> Object:
    *_, start, _, _, _, _, _, count, names_at = _FILE.unpack_from(data)
    headers = [_Header(*_SECTION.unpack_from(data, start + at * _SECTION.size)) for at in range(count)]
    contents = [bytes(x.size) if x.type == _NOBITS else data[x.offset : x.offset + x.size] for x in headers]
    sections: dict[int, Section] = {}
    for at, header in enumerate(headers):
        name = text_at(contents[names_at], header.name)
        if header.flags & _ALLOC and name != ".eh_frame":
            sections[at] = Section(_kind(name, header.flags), max(header.alignment, 1), Pieces(contents[at]))

    table = next(at for at, header in enumerate(headers) if header.type == _SYMTAB)
    places = {at: number for number, at in enumerate(sections)}
    symbols: list[Symbol] = []
    numbers = {}
    for at, (name_at, info, _, home, offset, size) in enumerate(_SYMBOL.iter_unpack(contents[table])):
        if home in places or info >= _GLOBAL:
            numbers[at] = len(symbols)
            name = text_at(contents[headers[table].link], name_at) or ".Lsection"
            symbols.append(Symbol(name, places.get(home), offset, info >= _GLOBAL, size * (info & 15 == _FUNCTION)))
    for header, entries in zip(headers, contents):
        if header.type == _RELA and header.info in sections:
            for offset, code, symbol, addend in _RELOCATION.iter_unpack(entries):
                sections[header.info].relocations.append(Relocation(offset, code, numbers[symbol], addend))
    return Object(list(sections.values()), symbols)


def _kind(name: str, flags: int) -> Kind:
    if flags & _WRITE:
        return Kind.POINTERS if name.startswith(".data.rel.ro") else Kind.VARIABLES
    return Kind.CODE if flags & _EXECUTE else Kind.CONSTANTS


def write(whole: Object, architecture: str) -> Pieces:
    file, names, headers = Pieces(bytes(_FILE.size)), Pieces(b"\0"), [_Header()]

    def add(name: str, type: int, contents: Pieces, alignment: int = 8, **fields: int) -> None:
        name_at = names.add_text(name)  # first, since the names are themselves a section
        offset = file.add(*contents.parts, alignment=alignment)
        headers.append(_Header(name_at, type, offset=offset, size=contents.size, alignment=alignment, **fields))

    for section in whole.sections:
        name, flags = _SECTIONS[section.kind]
        if section.kind == Kind.WEIGHTS and architecture == "x86_64" and section.contents.size > _LARGE_BYTES:
            name, flags = ".lrodata", flags | _X86_64_LARGE
        add(name, _PROGBITS, section.contents, section.alignment, flags=flags)
    table = len(headers)
    symbols, symbol_names = Pieces(bytes(_SYMBOL.size)), Pieces(b"\0")
    for x in whole.symbols:
        info, home = _GLOBAL * x.is_global | _FUNCTION * bool(x.function_bytes), _from_one(x.section)
        symbols.add(_SYMBOL.pack(symbol_names.add_text(x.name), info, 0, home, x.offset, x.function_bytes))
    first_global = 1 + sum(not x.is_global for x in whole.symbols)
    add(".symtab", _SYMTAB, symbols, link=table + 1, info=first_global, entry_bytes=_SYMBOL.size)
    add(".strtab", _STRTAB, symbol_names, 1)
    for at, section in enumerate(whole.sections, 1):
        if entries := [_RELOCATION.pack(x.offset, x.type, _from_one(x.symbol), x.addend) for x in section.relocations]:
            name = ".rela" + _SECTIONS[section.kind][0]
            add(name, _RELA, Pieces(*entries), flags=_INFO_LINK, link=table, info=at, entry_bytes=_RELOCATION.size)
    add(".note.GNU-stack", _PROGBITS, Pieces(), 1)  # or the program's stack would be executable
    add(".shstrtab", _STRTAB, names, 1)
    start = file.add(*(_SECTION.pack(*header) for header in headers), alignment=8)
    sizes = (_FILE.size, 0, 0, _SECTION.size, len(headers), len(headers) - 1)
    file.parts[0] = _FILE.pack(_IDENTITY, _RELOCATABLE, _MACHINES[architecture], 1, 0, 0, start, 0, *sizes)
    return file


def _from_one(number: int | None) -> int:
    """ELF's tables start with an empty entry, which stands for none."""
    return 0 if number is None else number + 1
