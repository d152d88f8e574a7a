"""Reading the ELF objects that LLVM emits, and writing merged ones."""

from io import BytesIO
from struct import Struct
from typing import Any, NamedTuple

from strop.codegen.cpu.objects import ObjectFile, ObjectSymbol, Pieces, Relocation, Section, SectionKind

_FILE = Struct("<16sHHIQQQIHHHHHH")
_SECTION = Struct("<IIQQQQIIQQ")
_SYMBOL = Struct("<IBBHQQ")
_RELOCATION = Struct("<QIIq")
_IDENTITY = b"\x7fELF\2\1\1"  # 64 bits, little-endian
_MACHINES = {"x86_64": 62, "aarch64": 183}

# These have the names that the ELF specification gives them.
_ET_REL = 1
_SHT_PROGBITS = 1
_SHT_SYMTAB = 2
_SHT_STRTAB = 3
_SHT_RELA = 4
_SHF_WRITE = 1
_SHF_ALLOC = 2
_SHF_EXECINSTR = 4
_SHF_INFO_LINK = 0x40
_SHF_X86_64_LARGE = 0x10000000
_STB_GLOBAL = 1 << 4
_STT_FUNC = 2

_SECTIONS = {
    SectionKind.CODE: (".text", _SHF_ALLOC | _SHF_EXECINSTR),
    SectionKind.CONSTANTS: (".rodata", _SHF_ALLOC),
    SectionKind.POINTERS: (".data.rel.ro", _SHF_ALLOC | _SHF_WRITE),
    SectionKind.VARIABLES: (".data", _SHF_ALLOC | _SHF_WRITE),
    SectionKind.WEIGHTS: (".rodata.weights", _SHF_ALLOC),
}
# x86-64 code reaches its data over at most 2 GiB, so linkers keep sections that are marked as large out of the way.
_LARGE_BYTES = 256 << 20


class _ElfSectionHeader(NamedTuple):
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


def read(data: bytes) -> ObjectFile:
    """Keep what a running program needs. Raises `ValueError` if the data is no ELF object."""
    # Only here, so that commands which neither export a library nor use a device start sooner.
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        return _loaded_parts(list(ELFFile(BytesIO(data)).iter_sections()))
    except ELFError as error:
        raise ValueError(f"it is not an object for Linux ({error})") from None


def _loaded_parts(elf_sections: list[Any]) -> ObjectFile:
    sections: list[Section] = []
    section_numbers: dict[int, int] = {}  # by the number in the file
    for number, section in enumerate(elf_sections):
        if section["sh_flags"] & _SHF_ALLOC and section.name != ".eh_frame":
            section_numbers[number] = len(sections)
            kind = _kind(section.name, section["sh_flags"])
            sections.append(Section(kind, max(section["sh_addralign"], 1), Pieces(section.data())))

    (table,) = (section for section in elf_sections if section["sh_type"] == "SHT_SYMTAB")
    symbols: list[ObjectSymbol] = []
    symbol_numbers: dict[int, int] = {}
    for number, symbol in enumerate(table.iter_symbols()):
        home = section_numbers.get(symbol["st_shndx"])
        is_global = symbol["st_info"]["bind"] != "STB_LOCAL"
        if home is not None or is_global:
            symbol_numbers[number] = len(symbols)
            function_bytes = symbol["st_size"] if symbol["st_info"]["type"] == "STT_FUNC" else 0
            name = symbol.name or ".Lsection"
            symbols.append(ObjectSymbol(name, home, symbol["st_value"], is_global, function_bytes))

    for section in elf_sections:
        if section["sh_type"] == "SHT_RELA" and section["sh_info"] in section_numbers:
            sections[section_numbers[section["sh_info"]]].relocations += [
                Relocation(x["r_offset"], x["r_info_type"], symbol_numbers[x["r_info_sym"]], x["r_addend"])
                for x in section.iter_relocations()
            ]
    return ObjectFile(sections, symbols)


def _kind(name: str, flags: int) -> SectionKind:
    if flags & _SHF_WRITE:
        return SectionKind.POINTERS if name.startswith(".data.rel.ro") else SectionKind.VARIABLES
    return SectionKind.CODE if flags & _SHF_EXECINSTR else SectionKind.CONSTANTS


def write(whole: ObjectFile, architecture: str) -> Pieces:
    file = Pieces(bytes(_FILE.size))
    section_names = Pieces(b"\0")
    headers = [_ElfSectionHeader()]

    def add(name: str, type: int, contents: Pieces, alignment: int = 8, **fields: int) -> None:
        name_at = section_names.add_text(name)  # first, since the names are themselves a section
        offset = file.add(*contents.parts, alignment=alignment)
        header = _ElfSectionHeader(name_at, type, offset=offset, size=contents.size, alignment=alignment, **fields)
        headers.append(header)

    for section in whole.sections:
        name, flags = _SECTIONS[section.kind]
        if section.kind == SectionKind.WEIGHTS and architecture == "x86_64" and section.contents.size > _LARGE_BYTES:
            name = ".lrodata"
            flags |= _SHF_X86_64_LARGE
        add(name, _SHT_PROGBITS, section.contents, section.alignment, flags=flags)

    table = len(headers)
    symbols, symbol_names = _symbol_table(whole.symbols)
    first_global = 1 + len([symbol for symbol in whole.symbols if not symbol.is_global])
    add(".symtab", _SHT_SYMTAB, symbols, link=table + 1, info=first_global, entry_bytes=_SYMBOL.size)
    add(".strtab", _SHT_STRTAB, symbol_names, alignment=1)

    for number, section in enumerate(whole.sections, 1):
        if section.relocations:
            name = ".rela" + _SECTIONS[section.kind][0]
            entries = Pieces(*map(_relocation_entry, section.relocations))
            add(name, _SHT_RELA, entries, flags=_SHF_INFO_LINK, link=table, info=number, entry_bytes=_RELOCATION.size)
    add(".note.GNU-stack", _SHT_PROGBITS, Pieces(), alignment=1)  # or the program's stack would be executable
    add(".shstrtab", _SHT_STRTAB, section_names, alignment=1)

    headers_at = file.add(*(_SECTION.pack(*header) for header in headers), alignment=8)
    sizes = (_FILE.size, 0, 0, _SECTION.size, len(headers), len(headers) - 1)
    file.parts[0] = _FILE.pack(_IDENTITY, _ET_REL, _MACHINES[architecture], 1, 0, 0, headers_at, 0, *sizes)
    return file


def _symbol_table(symbols: list[ObjectSymbol]) -> tuple[Pieces, Pieces]:
    """Return its entries, and the names that they point to."""
    entries = Pieces(bytes(_SYMBOL.size))
    names = Pieces(b"\0")
    for symbol in symbols:
        binding = _STB_GLOBAL if symbol.is_global else 0
        kind = _STT_FUNC if symbol.function_bytes else 0
        name_offset = names.add_text(symbol.name)
        home = _from_one(symbol.section)
        entries.add(_SYMBOL.pack(name_offset, binding | kind, 0, home, symbol.offset, symbol.function_bytes))
    return entries, names


def _relocation_entry(relocation: Relocation) -> bytes:
    return _RELOCATION.pack(relocation.offset, relocation.type, _from_one(relocation.symbol), relocation.addend)


def _from_one(number: int | None) -> int:
    """ELF's tables start with an empty entry, which stands for none."""
    return 0 if number is None else number + 1
