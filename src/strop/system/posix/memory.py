"""Pages of memory, through `mmap`."""

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

assert sys.platform != "win32"

MAPS_LOCK_FILES = False
NO_ACCESS = 0
READ_ONLY = mmap.PROT_READ

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def reserve_pages(size: int, huge: bool = False, at_once: bool = False) -> NDArray[Any]:
    """Return zeroed pages, which need `commit_pages` before their use. Raises `OSError` or `OverflowError`.

    Both options are hints: to use `huge` pages, and to make all the pages resident `at_once`.
    """
    populate = getattr(mmap, "MAP_POPULATE", 0) if at_once else 0
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | populate)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # Linux may be built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def commit_pages(pages: NDArray[Any]) -> None:
    """These systems find memory for a page when it is first touched."""


def discard_pages(start: int, size: int) -> None:
    """Free the memory of reserved pages whose contents no longer matter. They may still be read."""
    _libc.madvise(start, size, mmap.MADV_DONTNEED)  # fails if the program has locked its memory, which does no harm


def drop_file_pages(start: int, size: int) -> None:
    """Free the memory of a file's mapped pages. Reading them brings them back."""
    discard_pages(start, size)


def protect_pages(start: int, size: int, access: int) -> None:
    if _libc.mprotect(start, size, access) != 0:
        raise OSError(ctypes.get_errno(), "mprotect failed")
