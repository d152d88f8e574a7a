"""Reading the COFF objects that LLVM emits for x86-64 Windows, and writing merged ones.

A relocation has no addend of its own here. The bytes that it changes hold one.
"""

from collections.abc import Iterable, Sequence
from struct import Struct
from typing import NamedTuple

from strop.codegen.cpu.objects import ObjectFile, ObjectSymbol, Pieces, Relocation, Section, SectionKind, defining

_FILE = Struct("<HHIIIHH")
_SECTION = Struct("<8sIIIIIIHHI")
_SYMBOL = Struct("<8sIhHBB")
_RELOCATION = Struct("<IIH")
_WORD = Struct("<I")
_SHORT_NAME_BYTES = 8
_MOST_COUNTED_RELOCATIONS = 0xFFFF

# These have the names that the PE specification gives them, without IMAGE_ at their start.
FILE_MACHINE_AMD64 = 0x8664
REL_AMD64_ADDR64 = 1
REL_AMD64_ADDR32NB = 3  # from the start of the image
REL_AMD64_REL32 = 4
_SCN_CNT_CODE = 0x20
_SCN_CNT_INITIALIZED_DATA = 0x40
_SCN_LNK_REMOVE = 0x800
_SCN_LNK_NRELOC_OVFL = 0x1000000
_SCN_MEM_DISCARDABLE = 0x2000000
_SCN_MEM_EXECUTE = 0x20000000
_SCN_MEM_READ = 0x40000000
_SCN_MEM_WRITE = 0x80000000
_SCN_ALIGN_SHIFT = 20
_SYM_CLASS_EXTERNAL = 2
_SYM_CLASS_STATIC = 3

_READ_ONLY = _SCN_CNT_INITIALIZED_DATA | _SCN_MEM_READ
_SECTIONS = {
    SectionKind.CODE: (b".text", _SCN_CNT_CODE | _SCN_MEM_EXECUTE | _SCN_MEM_READ),
    SectionKind.CONSTANTS: (b".rdata", _READ_ONLY),
    SectionKind.POINTERS: (b".rdata", _READ_ONLY),
    SectionKind.VARIABLES: (b".data", _READ_ONLY | _SCN_MEM_WRITE),
    SectionKind.WEIGHTS: (b".weights", _READ_ONLY),
    SectionKind.FUNCTION_TABLE: (b".pdata", _READ_ONLY),
}

# Windows grows a stack only when the page just below it is touched. So a function whose frame is larger than a page
# first calls this, with the frame's bytes in rax. Each compiler's library has it under another name.
_TOUCH_STACK = (
    "4c8d542408 4d89d3 4929c3"  # lea r10, [rsp + 8]; mov r11, r10; sub r11, rax
    "4981ea00100000 4d39da 4d0f42d3"  # next: sub r10, 4096; cmp r10, r11; cmovb r10, r11
    "418402 4d39da 77ea"  # test [r10], al; cmp r10, r11; ja next
    "c3"  # ret
)


class _CoffSectionHeader(NamedTuple):
    name: bytes
    virtual_size: int
    address: int
    size: int
    contents_at: int
    relocations_at: int
    lines_at: int
    relocation_count: int
    line_count: int
    flags: int


def stack_probe() -> ObjectFile:
    """Return the one function that LLVM's code calls without being told to."""
    return defining("___chkstk_ms", SectionKind.CODE, 16, bytes.fromhex(_TOUCH_STACK))


def read(data: bytes) -> ObjectFile:
    """Keep what a running program needs."""
    machine, section_count, _, symbols_at, symbol_count, _, _ = _FILE.unpack_from(data)
    if machine != FILE_MACHINE_AMD64:
        raise ValueError("it is not an object for Windows")
    headers = {}  # by the number in the file
    for number in range(section_count):
        header = _CoffSectionHeader(*_SECTION.unpack_from(data, _FILE.size + number * _SECTION.size))
        if not header.flags & (_SCN_LNK_REMOVE | _SCN_MEM_DISCARDABLE):
            headers[number + 1] = header
    section_numbers = {number: place for place, number in enumerate(headers)}

    names_at = symbols_at + symbol_count * _SYMBOL.size
    symbols: list[ObjectSymbol] = []
    symbol_numbers: dict[int, int] = {}
    number = 0
    while number < symbol_count:
        name, offset, home, _, storage, extra_records = _SYMBOL.unpack_from(data, symbols_at + number * _SYMBOL.size)
        is_global = storage == _SYM_CLASS_EXTERNAL
        if home in section_numbers or is_global:
            symbol_numbers[number] = len(symbols)
            symbols.append(ObjectSymbol(_name(name, data, names_at), section_numbers.get(home), offset, is_global))
        number += 1 + extra_records
    return ObjectFile([_section(header, data, symbol_numbers) for header in headers.values()], symbols)


def _name(field: bytes, data: bytes, names_at: int) -> str:
    if field[0]:
        return field.rstrip(b"\0").decode()
    start = names_at + _WORD.unpack_from(field, _WORD.size)[0]
    return data[start : data.index(0, start)].decode()


def _section(header: _CoffSectionHeader, data: bytes, symbol_numbers: dict[int, int]) -> Section:
    contents = data[header.contents_at : header.contents_at + header.size] if header.contents_at else bytes(header.size)
    start = header.relocations_at
    end = start + header.relocation_count * _RELOCATION.size
    if header.flags & _SCN_LNK_NRELOC_OVFL:  # the first entry is the count
        end = start + _WORD.unpack_from(data, start)[0] * _RELOCATION.size
        start += _RELOCATION.size
    entries = _RELOCATION.iter_unpack(data[start:end])
    relocations = [Relocation(offset, kind, symbol_numbers[symbol]) for offset, symbol, kind in entries]
    alignment = 1 << ((header.flags >> _SCN_ALIGN_SHIFT & 0xF) - 1)
    return Section(_kind(header), alignment, Pieces(contents), relocations)


def _kind(header: _CoffSectionHeader) -> SectionKind:
    if header.name.startswith(b".pdata"):
        return SectionKind.FUNCTION_TABLE
    if header.flags & _SCN_MEM_WRITE:
        return SectionKind.VARIABLES
    return SectionKind.CODE if header.flags & _SCN_MEM_EXECUTE else SectionKind.CONSTANTS


def write(whole: ObjectFile, architecture: str = "x86_64") -> Pieces:
    assert architecture == "x86_64"
    file = Pieces(bytes(_FILE.size + len(whole.sections) * _SECTION.size))
    headers = []
    for section in whole.sections:
        name, flags = _SECTIONS[section.kind]
        name = section.name.encode() or name
        flags |= section.alignment.bit_length() << _SCN_ALIGN_SHIFT
        size = section.contents.size
        contents_at = file.add(*section.contents.parts, alignment=4) if size else 0
        entries = [_RELOCATION.pack(x.offset, x.symbol, x.type) for x in section.relocations]
        count = min(len(entries), _MOST_COUNTED_RELOCATIONS)
        if count == _MOST_COUNTED_RELOCATIONS:
            flags |= _SCN_LNK_NRELOC_OVFL
            entries.insert(0, _RELOCATION.pack(len(entries) + 1, 0, 0))
        relocations_at = file.add(*entries) if entries else 0
        headers.append(_SECTION.pack(name, 0, 0, size, contents_at, relocations_at, 0, count, 0, flags))
    symbols_at = file.add(*_symbol_table(whole.symbols))
    start = _FILE.pack(FILE_MACHINE_AMD64, len(headers), 0, symbols_at, len(whole.symbols), 0, 0)
    file.parts[0] = b"".join([start, *headers])
    return file


def _symbol_table(symbols: Sequence[ObjectSymbol]) -> Iterable[bytes | memoryview]:
    """Yield its entries, and then the names that are too long for them."""
    names = Pieces(bytes(_WORD.size))
    for symbol in symbols:
        name = symbol.name.encode()
        if not symbol.is_global and name.startswith(b"."):
            name = b"$" + name[1:]  # linkers take a symbol with a section's name for that section's start
        if len(name) > _SHORT_NAME_BYTES:
            name = bytes(_WORD.size) + _WORD.pack(names.add(name + b"\0"))
        home = 0 if symbol.section is None else symbol.section + 1
        storage = _SYM_CLASS_EXTERNAL if symbol.is_global else _SYM_CLASS_STATIC
        yield _SYMBOL.pack(name, symbol.offset, home, 0, storage, 0)
    names.parts[0] = _WORD.pack(names.size)
    yield from names.parts
