"""A static library of one object, with the index of symbols that linkers need."""

import struct
from collections.abc import Sequence

from strop.codegen.cpu.objects import Pieces
from strop.ir.loops import round_up

_MAGIC = b"!<arch>\n"
_BSD_NAME_BYTES = 20  # after the header, this leaves contents on the multiple of 8 that Apple's linker wants


def archive(member: Pieces, symbols: Sequence[str], system: str) -> Pieces:
    is_bsd = system == "darwin"
    names = Pieces()
    starts = [names.add_text(f"_{symbol}" if is_bsd else symbol) for symbol in symbols]
    names.add(alignment=8)

    def index(member_at: int) -> Pieces:
        if not is_bsd:
            table = struct.pack(f">{len(starts) + 1}I", len(starts), *[member_at] * len(starts))
            return _entry("", Pieces(table, *names.parts), is_bsd)
        table = b"".join(struct.pack("<II", start, member_at) for start in starts)
        sized = struct.pack("<I", len(table)), table, struct.pack("<I", names.size)
        return _entry("__.SYMDEF", Pieces(*sized, *names.parts), is_bsd)

    return Pieces(_MAGIC, *index(len(_MAGIC) + index(0).size).parts, *_entry("model.o", member, is_bsd).parts)


def _entry(name: str, contents: Pieces, is_bsd: bool) -> Pieces:
    """Return a member with its header. That has no date or owner, so that the same object gives the same bytes."""
    label = f"#1/{_BSD_NAME_BYTES}" if is_bsd else f"{name}/"
    lead = name.ljust(_BSD_NAME_BYTES, "\0") if is_bsd else ""
    size = round_up(contents.size, 8 if is_bsd else 2)
    header = f"{label:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(lead) + size:<10}`\n{lead}"
    return Pieces(header.encode(), *contents.parts, bytes(size - contents.size))
