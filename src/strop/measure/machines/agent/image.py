"""ELF objects as one flat image that runs at any page's address, so that a device needs no linker."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from strop.codegen.cpu.objects import ObjectFile, Pieces, SectionKind, elf, merged
from strop.errors import StropError
from strop.ir.loops import ALIGNMENT

_PAGE = 4096

# Types of relocation. Those of x86-64 are below 256, and those of AArch64 above.
_RELATIVE_WORDS = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_PAGE_DISTANCE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_BRANCHES = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # for ADD, and for loads of 1 to 16 bytes
# These read an address from a global offset table. The image has none, so the instruction computes the address instead.
_X86_GOT_LOADS = (9, 42)  # R_X86_64_GOTPCREL, R_X86_64_REX_GOTPCRELX
_GOT_PAGE_DISTANCE = 311  # R_AARCH64_ADR_GOT_PAGE
_GOT_PAGE_OFFSET = 312  # R_AARCH64_LD64_GOT_LO12_NC

_X86_MOV = 0x8B
_X86_LEA = 0x8D
_AARCH64_ADD = 0x91000000


@dataclass(frozen=True)
class Image:
    code: bytes
    symbols: dict[str, int]  # offsets


def flatten(objects: Iterable[bytes]) -> Image:
    """The objects may use one another, but must import nothing else and have no variables."""
    try:
        return _flattened([elf.read(code) for code in objects])
    except (struct.error, LookupError, ValueError) as error:
        raise StropError(f"this object code cannot go to a device: {error}. Compile the model again.") from None


def _flattened(objects: list[ObjectFile]) -> Image:
    for one in objects:
        for section in one.sections:
            section.alignment = max(section.alignment, ALIGNMENT)  # so that each kernel starts on a cache line
    whole = merged(objects, exports={})
    pieces = Pieces()
    starts = []
    for section in whole.sections:
        is_writable = section.kind in (SectionKind.POINTERS, SectionKind.VARIABLES)
        if (is_writable and section.contents.size) or section.alignment > _PAGE:
            raise ValueError("it has a section that is writable, or aligned beyond a page")
        starts.append(pieces.add(*section.contents.parts, alignment=section.alignment))

    offsets = []
    for symbol in whole.symbols:
        if symbol.section is None:
            raise ValueError(f"it imports {symbol.name}")
        offsets.append(starts[symbol.section] + symbol.offset)

    image = bytearray(b"".join(pieces.parts))
    for section, start in zip(whole.sections, starts):
        for relocation in section.relocations:
            assert relocation.symbol is not None
            value = offsets[relocation.symbol] + relocation.addend
            _relocate(image, start + relocation.offset, relocation.type, value)
    return Image(bytes(image), {symbol.name: offset for symbol, offset in zip(whole.symbols, offsets)})


def _relocate(image: bytearray, place: int, kind: int, value: int) -> None:
    """Make the instruction or word at `place` refer to the offset `value`."""
    distance = value - place
    if kind in _RELATIVE_WORDS:
        struct.pack_into("<i", image, place, distance)
    elif kind in _X86_GOT_LOADS and image[place - 2] == _X86_MOV:
        image[place - 2] = _X86_LEA
        struct.pack_into("<i", image, place, distance)
    elif kind in (_PAGE_DISTANCE, _GOT_PAGE_DISTANCE):
        pages = value // _PAGE - place // _PAGE
        _set_bits(image, place, lowest=29, count=2, value=pages)
        _set_bits(image, place, lowest=5, count=19, value=pages >> 2)
    elif kind in _PAGE_OFFSET_SHIFTS:
        _set_bits(image, place, lowest=10, count=12, value=value % _PAGE >> _PAGE_OFFSET_SHIFTS[kind])
    elif kind == _GOT_PAGE_OFFSET:
        _set_bits(image, place, lowest=22, count=10, value=_AARCH64_ADD >> 22)
        _set_bits(image, place, lowest=10, count=12, value=value % _PAGE)
    elif kind in _BRANCHES and abs(distance) < 1 << 27:
        _set_bits(image, place, lowest=0, count=26, value=distance >> 2)
    else:
        raise ValueError(f"it has a relocation of type {kind}")


def _set_bits(image: bytearray, place: int, lowest: int, count: int, value: int) -> None:
    """Replace a field of an AArch64 instruction."""
    (instruction,) = struct.unpack_from("<I", image, place)
    mask = ((1 << count) - 1) << lowest
    struct.pack_into("<I", image, place, (instruction & ~mask) | ((value << lowest) & mask))
