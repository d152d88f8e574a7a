"""Pages of memory, through `VirtualAlloc`.

Windows charges committed pages to the machine's memory and page file, whether or not they are touched. Python's `mmap`
commits all that it maps, so it cannot reserve addresses for later.
"""

import sys
import weakref
from ctypes import byref, c_size_t
from ctypes.wintypes import DWORD, LPDWORD, LPVOID
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from strop.system.windows.api import function

assert sys.platform == "win32"

MAPS_LOCK_FILES = True
NO_ACCESS = 1
READ_ONLY = 2

# More could never be committed. Keeping track of such addresses takes memory too, most of all under Wine.
_MOST_RESERVED_BYTES = 16 * psutil.virtual_memory().total
_READ_WRITE = 4
_MEM_COMMIT = 0x1000
_MEM_RESERVE = 0x2000
_MEM_RELEASE = 0x8000
_MEM_RESET = 0x80000

_allocate = function("VirtualAlloc", LPVOID, c_size_t, DWORD, DWORD, result=LPVOID)
_free = function("VirtualFree", LPVOID, c_size_t, DWORD, checked=False)
_protect = function("VirtualProtect", LPVOID, c_size_t, DWORD, LPDWORD)
_unlock = function("VirtualUnlock", LPVOID, c_size_t, checked=False)


class _Region:
    """Addresses that stay reserved for as long as an array uses them."""

    def __init__(self, size: int) -> None:
        if size > _MOST_RESERVED_BYTES:
            raise OverflowError(size)
        start = _allocate(None, size, _MEM_RESERVE, _READ_WRITE)
        weakref.finalize(self, _free, start, 0, _MEM_RELEASE).atexit = False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (start, False)}


def reserve_pages(size: int, huge: bool = False, at_once: bool = False) -> NDArray[Any]:
    """Return zeroed pages, which need `commit_pages` before their use. Raises `OSError` or `OverflowError`.

    The hints have no effect. Large pages need a privilege that users do not have by default.
    """
    return np.asarray(_Region(size))


def commit_pages(pages: NDArray[Any]) -> None:
    """Make the pages under these bytes usable, and keep what they hold. Raises `OSError` if there is no memory."""
    if pages.size:
        _allocate(pages.__array_interface__["data"][0], pages.size, _MEM_COMMIT, _READ_WRITE)


def discard_pages(start: int, size: int) -> None:
    """Free the memory of reserved pages whose contents no longer matter. They may still be read."""
    _allocate(start, size, _MEM_RESET, _READ_WRITE)
    drop_file_pages(start, size)


def drop_file_pages(start: int, size: int) -> None:
    """Free the memory of a file's mapped pages. Reading them brings them back."""
    _unlock(start, size)  # takes pages that are not locked out of the working set


def protect_pages(start: int, size: int, access: int) -> None:
    _protect(start, size, access, byref(DWORD()))
