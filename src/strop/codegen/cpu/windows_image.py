"""Links objects for Windows into this process.

LLVM's linkers map each object by itself, and COFF has no way to reach one that lands over 2 GiB from another. Here all
of them become one block, which also lets Windows find their tables for walking the stack.
"""

import struct
from collections.abc import Iterable

from strop.codegen.cpu.objects import ObjectFile, Pieces, SectionKind, coff, defining, merged
from strop.ir.loops import ALIGNMENT
from strop.system.windows.code import CodePages, system_function

_JUMP_TO_NEXT_WORD = bytes.fromhex("ff25 02000000 cccc")  # jmp [rip + 2], and two bytes of filling


class WindowsImage:
    """Its code stays loaded until `close`."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        parts = [*map(coff.read, objects), coff.stack_probe()]
        for part in parts:
            for section in part.sections:
                if section.kind == SectionKind.CODE:
                    section.alignment = max(section.alignment, ALIGNMENT)  # each kernel starts on a cache line
        whole = merged([*parts, *_jumps_to_imports(parts)], {name: name for name in symbols})

        pieces = Pieces()
        starts = [pieces.add(*section.contents.parts, alignment=section.alignment) for section in whole.sections]
        offsets = [starts[symbol.section] + symbol.offset for symbol in whole.symbols if symbol.section is not None]
        self._pages = CodePages(pieces.size)
        base = self._pages.address
        self._addresses = {x.name: base + offset for x, offset in zip(whole.symbols, offsets) if x.is_global}

        image = bytearray(b"".join(pieces.parts))
        function_table = range(0)
        for section, start in zip(whole.sections, starts):
            assert section.kind != SectionKind.VARIABLES or not section.contents.size  # the pages will be read-only
            if section.kind == SectionKind.FUNCTION_TABLE:
                function_table = range(start, start + section.contents.size)
            for relocation in section.relocations:
                assert relocation.symbol is not None
                _relocate(image, start + relocation.offset, relocation.type, offsets[relocation.symbol], base)
        self._pages.fill(bytes(image), function_table)

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]

    def close(self) -> None:
        self._pages.close()


def _jumps_to_imports(parts: list[ObjectFile]) -> Iterable[ObjectFile]:
    """Define each function that the objects import as a jump, which reaches any address."""
    symbols = [symbol for part in parts for symbol in part.symbols if symbol.is_global]
    defined = {symbol.name for symbol in symbols if symbol.section is not None}
    for name in sorted({symbol.name for symbol in symbols} - defined):
        yield defining(name, SectionKind.CODE, 16, _JUMP_TO_NEXT_WORD + struct.pack("<Q", system_function(name)))


def _relocate(image: bytearray, place: int, kind: int, offset: int, base: int) -> None:
    """Make the word at `place` refer to `offset`, in an image that will lie at the address `base`."""
    word, amount = {
        coff.REL_AMD64_ADDR64: ("<q", base + offset),
        coff.REL_AMD64_ADDR32NB: ("<i", offset),
        coff.REL_AMD64_REL32: ("<i", offset - (place + 4)),
    }[kind]
    (addend,) = struct.unpack_from(word, image, place)
    struct.pack_into(word, image, place, addend + amount)
