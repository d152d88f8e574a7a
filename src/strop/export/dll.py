"""Linking a DLL for Windows, with the import library by which programs find it."""

import re
import struct
from pathlib import Path
from typing import BinaryIO

from strop.codegen.cpu.objects import ObjectFile, SectionKind, coff, defining
from strop.errors import InputError
from strop.export.dll_imports import import_table
from strop.export.toolchain import Toolchain
from strop.system.files import first_bytes

# A model has nothing to set up, so the compiler's start-up code is left out. Zig would take a minute to build it.
_FLAGS = ("-shared", "-nostdlib")
_ENTRY_POINT = "b801000000 c3"  # mov eax, 1; ret
_INDEX_BYTES = 1 << 16  # an archive starts with the names of its symbols

# Offsets in a DLL: of the word that says where its header starts, and then from that header's start.
_HEADER_AT = 0x3C
_SECTION_COUNT = 6
_TIME_STAMP = 8
_CHECKSUM = 88
_EXPORTS_ADDRESS = 136
_SECTION_TABLE = 264
_SECTION = struct.Struct("<8xIIII16x")  # its size and address in memory, and its size and offset in the file
_TIME_STAMP_IN_EXPORTS = 4


def import_library_for(dll: Path) -> Path:
    """Return the path of a DLL's import library. Refuses a DLL that programs could not find, or a loss of a file."""
    if not re.fullmatch(r'[^"*:<>?\\|]+', dll.name) or not (dll.name.isascii() and dll.name.isprintable()):
        raise InputError(
            f"programs on Windows could not find a DLL named {dll.name}. "
            "Name it with plain letters, digits and spaces. Its folder may have any name."
        )
    path = dll.with_suffix(".lib")
    start = first_bytes(path, _INDEX_BYTES)
    if start and b"_try_create\0" not in start:
        raise InputError(f"{path} was not written by Strop, and would be lost. Move it, or choose another output.")
    return path


def link_dll(linker: Toolchain, folder: Path, model: ObjectFile, name: str) -> tuple[Path, Path]:
    """Link in `folder`. Return the DLL, which must be given `name`, and its import library."""
    objects = {
        "model.o": model,
        "entry.o": defining("DllMainCRTStartup", SectionKind.CODE, 16, bytes.fromhex(_ENTRY_POINT)),
        "imports.o": import_table(symbol.name for symbol in model.symbols if symbol.section is None),
    }
    for file_name, contents in objects.items():
        with (folder / file_name).open("wb") as file:
            file.writelines(coff.write(contents).parts)
    exports = [symbol.name for symbol in model.symbols if symbol.is_global and symbol.section is not None]
    (folder / "model.def").write_text("\n".join([f'LIBRARY "{name}"', "EXPORTS", *exports, ""]))
    flags = [*_FLAGS, "-Wl,--out-implib,linked.lib"]
    dll = linker.link(folder, [*objects, "model.def"], flags, "linked.dll")
    with dll.open("r+b") as file:
        _erase_times(file)
    return dll, folder / "linked.lib"


def _erase_times(dll: BinaryIO) -> None:
    """Have the same model give the same bytes. The linkers have no flag for that in common.

    The checksum covers the times, and Windows checks only a driver's.
    """

    def read(layout: str, offset: int) -> tuple[int, ...]:
        dll.seek(offset)
        return struct.unpack(layout, dll.read(struct.calcsize(layout)))

    (header,) = read("<I", _HEADER_AT)
    (section_count,) = read("<H", header + _SECTION_COUNT)
    (exports,) = read("<I", header + _EXPORTS_ADDRESS)
    places = [header + _TIME_STAMP, header + _CHECKSUM]
    for number in range(section_count):
        size, address, _, offset = read(_SECTION.format, header + _SECTION_TABLE + number * _SECTION.size)
        if address <= exports < address + size:
            places.append(offset + exports - address + _TIME_STAMP_IN_EXPORTS)
    for place in places:
        dll.seek(place)
        dll.write(bytes(4))
