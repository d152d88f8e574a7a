"""Writing files so that they appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from strop.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block has ended without error."""
    final = Path(path).resolve()
    is_device = final.exists() and not final.is_file()  # a pipe or /dev/null is written, never replaced
    draft = final if is_device else final.with_name(f".strop-{os.urandom(6).hex()}.part")
    try:
        with draft.open("wb") as file:
            yield file
        if not is_device:
            draft.replace(final)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place, or free it.") from None
    finally:
        if not is_device and os.path.lexists(draft):
            draft.unlink()
