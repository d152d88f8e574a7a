"""Reading the Mach-O objects that LLVM emits, and writing merged ones."""

from collections.abc import Iterator, Sequence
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
_ANY_ACCESS = 7  # to a segment: reading, writing and running

# A section's flags
_INSTRUCTIONS = 0x80000400
_SECTION_TYPE = 0xFF
_ZERO_FILL = 1  # the type that has no bytes in the file
_UNWINDING_SECTIONS = (b"__eh_frame", b"__compact_unwind")

# A symbol's bits, and the section of one that another object defines
_EXTERNAL = 1
_IN_SECTION = 0xE
_UNDEFINED = 0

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
    relocation_count: int
    flags: int


def read(data: bytes) -> ObjectFile:
    """Keep what a running program needs. Each section gets a symbol, so that every relocation can name one."""
    commands = dict(_commands(data))
    headers = _section_headers(data, commands[_LC_SEGMENT_64])
    section_numbers = {number: place for place, number in enumerate(headers)}

    symbols = [ObjectSymbol("section", place, is_global=False) for place in section_numbers.values()]
    symbol_numbers: dict[int, int] = {}  # by the number in the file
    _, _, symbols_at, symbol_count, names_at, _ = _SYMBOLS.unpack_from(data, commands[_LC_SYMTAB])
    for number in range(symbol_count):
        name_offset, bits, home, _, address = _SYMBOL.unpack_from(data, symbols_at + number * _SYMBOL.size)
        if home in headers or home == _UNDEFINED:
            symbol_numbers[number] = len(symbols)
            start = names_at + name_offset
            name = data[start : data.index(0, start)].decode().removeprefix("_")
            offset = 0 if home == _UNDEFINED else address - headers[home].address
            symbols.append(ObjectSymbol(name, section_numbers.get(home), offset, bool(bits & _EXTERNAL)))

    sections = []
    for header in headers.values():
        is_zeros = header.flags & _SECTION_TYPE == _ZERO_FILL
        contents = bytearray(header.size if is_zeros else data[header.offset : header.offset + header.size])
        relocations = []
        for entry in range(header.relocation_count):
            offset, word = _RELOCATION.unpack_from(data, header.relocations_at + entry * _RELOCATION.size)
            code = word & ~_NUMBER
            number = word & _NUMBER
            if code >> _TYPE_SHIFT == _ARM64_ADDEND:
                relocations.append(Relocation(offset, code, symbol=None, addend=number))
            elif code & _BY_SYMBOL:
                relocations.append(Relocation(offset, code, symbol_numbers[number]))
            else:  # the number is a section's
                _count_from(headers[number].address, contents, offset, header.address, code)
                relocations.append(Relocation(offset, code | _BY_SYMBOL, section_numbers[number]))
        sections.append(Section(_kind(header), 1 << header.alignment_bits, Pieces(bytes(contents)), relocations))
    return ObjectFile(sections, symbols)


def _commands(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the kind of each load command, and where it starts."""
    _, _, _, _, command_count, _, _, _ = _FILE.unpack_from(data)
    start = _FILE.size
    for _ in range(command_count):
        command, size = _COMMAND.unpack_from(data, start)
        yield command, start
        start += size


def _section_headers(data: bytes, segment_at: int) -> dict[int, _MachSectionHeader]:
    """Return the sections that are kept, by their numbers in the file. Those start at 1."""
    *_, section_count, _ = _SEGMENT.unpack_from(data, segment_at)
    headers = {}
    for place in range(section_count):
        header = _MachSectionHeader(*_SECTION.unpack_from(data, segment_at + _SEGMENT.size + place * _SECTION.size))
        if not header.name.startswith(_UNWINDING_SECTIONS):
            headers[place + 1] = header
    return headers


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
    """The file has its load commands, the sections' contents, their relocations, the symbols, and last their names."""
    segment_bytes = _SEGMENT.size + len(whole.sections) * _SECTION.size
    command_bytes = segment_bytes + _VERSION.size + _SYMBOLS.size + _SYMBOL_GROUPS.size
    image = Pieces()
    addresses = [image.add(*section.contents.parts, alignment=section.alignment) for section in whole.sections]
    file = Pieces(bytes(_FILE.size + command_bytes))
    image_at = file.add(*image.parts, alignment=max(section.alignment for section in whole.sections))

    headers = []
    for section, address in zip(whole.sections, addresses):
        name, segment = _SECTIONS[section.kind]
        header = _MachSectionHeader(
            name=name,
            segment=segment,
            address=address,
            size=section.contents.size,
            offset=image_at + address,
            alignment_bits=section.alignment.bit_length() - 1,
            relocations_at=file.add(*map(_relocation_entry, section.relocations), alignment=8),
            relocation_count=len(section.relocations),
            flags=_INSTRUCTIONS if section.kind == SectionKind.CODE else 0,
        )
        headers.append(_SECTION.pack(*header))

    entries, names = _symbol_table(whole.symbols, addresses)
    symbols_at = file.add(*entries, alignment=8)
    names_at = file.add(*names.parts)

    extent = (0, image.size, image_at, image.size)  # in memory, and in the file
    segment_command = _SEGMENT.pack(
        _LC_SEGMENT_64, segment_bytes, b"", *extent, _ANY_ACCESS, _ANY_ACCESS, len(headers), 0
    )
    commands = [
        b"".join([segment_command, *headers]),
        _VERSION.pack(_LC_BUILD_VERSION, _VERSION.size, _MACOS, _OLDEST_MACOS, 0, 0),
        _SYMBOLS.pack(_LC_SYMTAB, _SYMBOLS.size, symbols_at, len(entries), names_at, names.size),
        _symbol_groups(whole.symbols),
    ]
    head = _FILE.pack(_MAGIC, *_MACHINES[architecture], _RELOCATABLE, len(commands), command_bytes, 0, 0)
    file.parts[0] = b"".join([head, *commands])
    return file


def _relocation_entry(relocation: Relocation) -> bytes:
    number = relocation.addend & _NUMBER if relocation.symbol is None else relocation.symbol
    return _RELOCATION.pack(relocation.offset, relocation.type | number)


def _symbol_table(symbols: Sequence[ObjectSymbol], section_addresses: Sequence[int]) -> tuple[list[bytes], Pieces]:
    """Return its entries, and the names that they point to."""
    entries = []
    names = Pieces(b"\0")
    for symbol in symbols:
        name_offset = names.add_text(f"_{symbol.name}")
        if symbol.section is None:
            entries.append(_SYMBOL.pack(name_offset, _EXTERNAL, _UNDEFINED, 0, 0))
        else:
            bits = _IN_SECTION | _EXTERNAL if symbol.is_global else _IN_SECTION
            address = section_addresses[symbol.section] + symbol.offset
            entries.append(_SYMBOL.pack(name_offset, bits, symbol.section + 1, 0, address))
    names.add(alignment=8)
    return entries, names


def _symbol_groups(symbols: Sequence[ObjectSymbol]) -> bytes:
    """Return the command that gives the start and the number of the local, exported and undefined symbols."""
    local = len([symbol for symbol in symbols if not symbol.is_global])
    undefined = len([symbol for symbol in symbols if symbol.section is None])
    exported = len(symbols) - local - undefined
    return _SYMBOL_GROUPS.pack(
        _LC_DYSYMTAB, _SYMBOL_GROUPS.size, 0, local, local, exported, local + exported, undefined
    )
