"""Weights that are read from a mapped file, and take memory only while they are in use."""

import mmap
from contextlib import suppress
from typing import Any, BinaryIO

from strop.ir.loops import Array


class _FileMap(mmap.mmap):
    """A read-only map of a file. Unlike other maps, it loses nothing when its pages are released."""


def map_file(file: BinaryIO) -> memoryview:
    """Raises `OSError` or `ValueError` for what cannot be mapped, such as a pipe or an empty file."""
    return memoryview(_FileMap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_mapped(array: Array) -> bool:
    """Whether the array is a view of a file, and so would change with it."""
    return _map_under(array) is not None


def release_pages(array: Array) -> None:
    """If the array is a view of a file, drop that file's pages from this process. Reading brings them back."""
    file_map = _map_under(array)
    if file_map is not None:
        with suppress(OSError):  # locked memory
            file_map.madvise(mmap.MADV_DONTNEED)


def _map_under(array: Array) -> _FileMap | None:
    owner: Any = array
    while owner is not None and not isinstance(owner, _FileMap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner
