"""Reading the Mach-O objects that LLVM emits, and writing merged ones."""

from collections.abc import Iterator
from struct import Struct
from typing import NamedTuple

from strop.codegen.cpu.objects import ObjectFile, ObjectSymbol, Pieces, Relocation, Section, SectionKind

_FILE = Struct("<8I")
_COMMAND = Struct("<II")
_SEGMENT = Struct("<II16sQQQQIIII")
_SECTION = Struct("<16s16sQQIIIII12x")
_SYMBOL = Struct("<IBBHQ")
_RELOCATION = Struct("<II")
_SYMBOLS = Struct("<6I")
_SYMBOL_GROUPS = Struct("<8I48x")
_VERSION = Struct("<6I")

_MAGIC = 0xFEEDFACF
_RELOCATABLE = 1
_MACOS = 1
_OLDEST_MACOS = 11 << 16
_MACHINES = {"x86_64": (0x1000007, 3), "aarch64": (0x100000C, 0)}
_LC_SYMTAB = 2
_LC_DYSYMTAB = 0xB
_LC_SEGMENT_64 = 0x19
_LC_BUILD_VERSION = 0x32
_INSTRUCTIONS = 0x80000400  # a section's flags
_ZERO_FILL = 1
_EXTERNAL = 1  # a symbol's bits
_IN_SECTION = 0xE

# A relocation's second word holds a 24-bit number, and then the other fields.
_NUMBER = 0xFFFFFF
_PC_RELATIVE = 1 << 24
_WIDTH_SHIFT = 25
_BY_SYMBOL = 1 << 27
_TYPE_SHIFT = 28
_ARM64_ADDEND = 10  # the type whose number is the next relocation's addend

_SECTIONS = {
    SectionKind.CODE: (b"__text", b"__TEXT"),
    SectionKind.CONSTANTS: (b"__const", b"__TEXT"),
    SectionKind.POINTERS: (b"__const", b"__DATA"),
    SectionKind.VARIABLES: (b"__data", b"__DATA"),
    SectionKind.WEIGHTS: (b"__weights", b"__TEXT"),
}


class _MachSectionHeader(NamedTuple):
    name: bytes
    segment: bytes
    address: int
    size: int
    offset: int
    alignment_bits: int
    relocations_at: int
    relocations: int
    flags: int


def read(data: bytes) -> ObjectFile:
    commands = dict(_commands(data))
    segment = commands[_LC_SEGMENT_64]
    starts = (segment + _SEGMENT.size + at * _SECTION.size for at in range(_SEGMENT.unpack_from(data, segment)[-2]))
    every = enumerate((_MachSectionHeader(*_SECTION.unpack_from(data, start)) for start in starts), 1)
    headers = {at: x for at, x in every if not x.name.startswith((b"__eh_frame", b"__compact_unwind"))}
    places = {at: number for number, at in enumerate(headers)}

    symbols = [ObjectSymbol("section", number, is_global=False) for number in places.values()]
    numbers = {}
    _, _, table, count, names, _ = _SYMBOLS.unpack_from(data, commands[_LC_SYMTAB])
    for at in range(count):
        name_at, bits, home, _, address = _SYMBOL.unpack_from(data, table + at * _SYMBOL.size)
        if home in headers or not home:
            numbers[at] = len(symbols)
            name = data[names + name_at : data.index(0, names + name_at)].decode().removeprefix("_")
            offset = address - headers[home].address if home else 0
            symbols.append(ObjectSymbol(name, places.get(home), offset, bool(bits & _EXTERNAL)))

    sections = []
    for header in headers.values():
        is_empty = header.flags & 0xFF == _ZERO_FILL
        contents = bytearray(header.size if is_empty else data[header.offset : header.offset + header.size])
        relocations = []
        for at in range(header.relocations):
            offset, word = _RELOCATION.unpack_from(data, header.relocations_at + at * _RELOCATION.size)
            code = word & ~_NUMBER
            number = word & _NUMBER
            if code >> _TYPE_SHIFT == _ARM64_ADDEND:
                relocations.append(Relocation(offset, code, None, number))
            elif code & _BY_SYMBOL:
                relocations.append(Relocation(offset, code, numbers[number]))
            else:
                _count_from(headers[number].address, contents, offset, header.address, code)
                relocations.append(Relocation(offset, code | _BY_SYMBOL, places[number]))
        sections.append(Section(_kind(header), 1 << header.alignment_bits, Pieces(bytes(contents)), relocations))
    return ObjectFile(sections, symbols)


def _commands(data: bytes) -> Iterator[tuple[int, int]]:
    start = _FILE.size
    for _ in range(_FILE.unpack_from(data)[4]):
        command, size = _COMMAND.unpack_from(data, start)
        yield command, start
        start += size


def _count_from(origin: int, contents: bytearray, offset: int, address: int, code: int) -> None:
    """Turn a field that holds an address within its own file into a distance from `origin`, which may then move."""
    width = 1 << (code >> _WIDTH_SHIFT & 3)
    value = int.from_bytes(contents[offset : offset + width], "little", signed=True)
    if code & _PC_RELATIVE:
        value += address + offset + width
    contents[offset : offset + width] = (value - origin).to_bytes(width, "little", signed=True)


def _kind(header: _MachSectionHeader) -> SectionKind:
    if header.segment.startswith(b"__DATA"):
        return SectionKind.POINTERS if header.name.startswith(b"__const") else SectionKind.VARIABLES
    return SectionKind.CODE if header.flags & _INSTRUCTIONS else SectionKind.CONSTANTS


def write(whole: ObjectFile, architecture: str) -> Pieces:
    segment_bytes = _SEGMENT.size + len(whole.sections) * _SECTION.size
    command_bytes = segment_bytes + _VERSION.size + _SYMBOLS.size + _SYMBOL_GROUPS.size
    image = Pieces()
    addresses = [image.add(*x.contents.parts, alignment=x.alignment) for x in whole.sections]
    file = Pieces(bytes(_FILE.size + command_bytes))
    start = file.add(*image.parts, alignment=max(x.alignment for x in whole.sections))

    headers = []
    for section, address in zip(whole.sections, addresses):
        words = (
            (x.offset, x.type | (x.addend & _NUMBER if x.symbol is None else x.symbol)) for x in section.relocations
        )
        entries = [_RELOCATION.pack(*pair) for pair in words]
        place = address, section.contents.size, start + address, section.alignment.bit_length() - 1
        flags = _INSTRUCTIONS if section.kind == SectionKind.CODE else 0
        relocations = file.add(*entries, alignment=8), len(entries)
        headers.append(_SECTION.pack(*_SECTIONS[section.kind], *place, *relocations, flags))

    names = Pieces(b"\0")
    symbols = []
    for x in whole.symbols:
        name_at = names.add_text(f"_{x.name}")
        if x.section is None:
            symbols.append(_SYMBOL.pack(name_at, _EXTERNAL, 0, 0, 0))
        else:
            bits = _IN_SECTION | _EXTERNAL if x.is_global else _IN_SECTION
            symbols.append(_SYMBOL.pack(name_at, bits, x.section + 1, 0, addresses[x.section] + x.offset))
    names.add(alignment=8)
    symbols_at = file.add(*symbols, alignment=8)
    names_at = file.add(*names.parts)
    local = len([x for x in whole.symbols if not x.is_global])
    undefined = len([x for x in whole.symbols if x.section is None])
    defined = len(symbols) - undefined

    commands = [
        _SEGMENT.pack(_LC_SEGMENT_64, segment_bytes, b"", 0, image.size, start, image.size, 7, 7, len(headers), 0)
        + b"".join(headers),
        _VERSION.pack(_LC_BUILD_VERSION, _VERSION.size, _MACOS, _OLDEST_MACOS, 0, 0),
        _SYMBOLS.pack(_LC_SYMTAB, _SYMBOLS.size, symbols_at, len(symbols), names_at, names.size),
        _SYMBOL_GROUPS.pack(_LC_DYSYMTAB, _SYMBOL_GROUPS.size, 0, local, local, defined - local, defined, undefined),
    ]
    head = _FILE.pack(_MAGIC, *_MACHINES[architecture], _RELOCATABLE, len(commands), command_bytes, 0, 0)
    file.parts[0] = head + b"".join(commands)
    return file
