"""Writing files so that they appear whole or not at all, and never in the place of something precious."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from strop.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]

SQLITE_MAGIC = b"SQLite format 3\0"


def first_bytes(path: PathLike, count: int) -> bytes:
    """Of a regular file; nothing for anything else."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(count)
    return b""


def refuse_to_replace(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    for path in filter(None, inputs):
        if os.path.isfile(output) and os.path.isfile(path) and os.path.samefile(output, path):
            raise InputError(f"{os.fspath(output)} is also an input, and would be lost. Choose another output.")


@contextmanager
def replacing(path: PathLike, database: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block has ended without error.

    Only a `database` may replace a database. A pipe or a device is written to directly.
    """
    name = os.fspath(path)
    if not database and first_bytes(name, len(SQLITE_MAGIC)) == SQLITE_MAGIC:
        raise InputError(f"{name} is a database, and would be lost. Choose another output.")
    is_stream = name.startswith(("/dev/std", "/dev/fd/")) or (os.path.exists(name) and not os.path.isfile(name))
    final = Path(name if is_stream else os.path.realpath(name))
    draft = final if is_stream else final.with_name(f".strop-{os.urandom(6).hex()}.part")
    try:
        with draft.open("ab" if is_stream else "wb") as file:
            yield file
        if not is_stream:
            with suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            draft.replace(final)
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}. Choose another place, or free it.") from None
    finally:
        if not is_stream and os.path.lexists(draft):
            draft.unlink()
