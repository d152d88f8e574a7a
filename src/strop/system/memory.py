"""Memory straight from the operating system: aligned blocks, guarded blocks, and maps of files."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

PAGE_BYTES = mmap.PAGESIZE
# In a child's environment, this has glibc keep up to 64 MiB of what is freed. A process with many temporary arrays
# then does not get fresh pages for each. Other C libraries ignore it.
REUSE_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
LEAST_RECYCLED_BYTES = 32 << 20  # glibc reuses smaller blocks by itself
# Memory that may grow reserves addresses for `RESERVED_TIMES` its bytes. From `LEAST_HUGE_BYTES` on it has huge pages,
# and reserves at least `LEAST_RESERVED_BYTES`.
RESERVED_TIMES = 8
LEAST_HUGE_BYTES = 1 << 20
LEAST_RESERVED_BYTES = 256 << 20

_HUGE_PAGE_BYTES = 2 << 20
_LEAST_MAPPED_BYTES = 128 << 10  # glibc gives fresh pages to a block that is this large, and larger than any before
_GUARD_BYTES = 16 * PAGE_BYTES
_PROT_NONE = 0

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def address(array: NDArray[Any]) -> int:
    """Return the address of the array's first element."""
    return int(array.__array_interface__["data"][0])


# A ctypes object at an array's address. `ctypes.addressof(borrow(array))` is several times quicker than `address`,
# but raises TypeError unless the array is contiguous and writable.
borrow: Any = (ctypes.c_char * 0).from_buffer


def allocate(nbytes: int) -> NDArray[Any]:
    """Return zeroed bytes that start on a page. They lie in huge pages if they fill at least half of one."""
    if nbytes < LEAST_HUGE_BYTES:
        return np.frombuffer(_map_zeros(max(nbytes, 1), nbytes), np.uint8)[:nbytes]
    # One more huge page leaves room to start on the boundary of one.
    region = _map_zeros(_round_up(nbytes, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES, nbytes)
    _ask_for_huge_pages(region)
    block = np.frombuffer(region, np.uint8)
    start = -address(block) % _HUGE_PAGE_BYTES
    return block[start : start + nbytes]


def reserve(nbytes: int) -> NDArray[Any]:
    """Return at least so many bytes, and many more if there are addresses for them. They take memory only when used."""
    if nbytes < LEAST_HUGE_BYTES:
        return allocate(min(nbytes * RESERVED_TIMES, LEAST_HUGE_BYTES - 1))
    try:
        return allocate(max(nbytes * RESERVED_TIMES, LEAST_RESERVED_BYTES))
    except MemoryError:
        return allocate(nbytes)


class RecycledArrays:
    """Makes arrays, and keeps the memory of the last large one that was collected, for the next.

    The system must zero fresh pages, which can take longer than computing what goes into them.
    """

    def __init__(self, may_grow: bool = False) -> None:
        """If they `may_grow`, each array is expected to be a little larger than the last, until they start again."""
        self._allocate = reserve if may_grow else allocate
        self._least_bytes = _LEAST_MAPPED_BYTES if may_grow else LEAST_RECYCLED_BYTES
        self._most_excess = RESERVED_TIMES if may_grow else 2
        # A block, and the most of it that has been used. A deque's operations are atomic, so any thread may use it.
        self._spare: deque[tuple[NDArray[Any], int]] = deque(maxlen=1)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Like `np.empty`. A spare block that is too small, or far too large, goes back to the system."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self._least_bytes:
            self._spare.clear()
            return np.empty(shape, dtype)
        try:
            block, used = self._spare.pop()
        except IndexError:
            block, used = None, 0
        if block is None or nbytes > block.size or used > self._most_excess * nbytes:
            block, used = self._allocate(nbytes), 0
        # NumPy does not look behind a memoryview, so every view of the result keeps `flat` alive.
        flat = np.frombuffer(block[:nbytes].data, dtype)
        weakref.finalize(flat, self._spare.append, (block, max(used, nbytes))).atexit = False
        return flat.reshape(shape)


def release_with(part: NDArray[Any]) -> None:
    """Give the whole pages of a slice of `allocate`'s result back to the system once that slice is collected.

    The rest of the allocation may stay in use.
    """
    whole: Any = part.base
    offset = address(part) - address(whole)
    start = _round_up(offset, PAGE_BYTES)
    end = (offset + part.size) // PAGE_BYTES * PAGE_BYTES
    if start < end:
        finalizer = weakref.finalize(part, _drop_pages, whole.base.obj, start, end - start)
        finalizer.atexit = False


def allocate_guarded(nbytes: int) -> NDArray[Any]:
    """Return whole pages with room for `nbytes`. Touching the pages just before or after them ends the process."""
    size = _round_up(nbytes, PAGE_BYTES) + 2 * _GUARD_BYTES
    # Its user fills it at once. Either way spares a fault for each small page.
    if size >= 2 * _HUGE_PAGE_BYTES:
        region = _map_zeros(size, nbytes)
        _ask_for_huge_pages(region)
    else:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))
    whole = np.frombuffer(region, np.uint8)
    _protect(whole[:_GUARD_BYTES], _PROT_NONE)
    _protect(whole[-_GUARD_BYTES:], _PROT_NONE)
    return whole[_GUARD_BYTES:-_GUARD_BYTES]


def make_read_only(pages: NDArray[Any]) -> None:
    """After this, a write to these whole pages ends the process."""
    _protect(pages, mmap.PROT_READ)


class _FileMap(mmap.mmap):
    """A read-only map of a file. Unlike other maps, it loses nothing when its pages are released."""


def map_file(file: BinaryIO) -> memoryview:
    """Return a file's bytes, which take memory only once they are read.

    Raises `OSError` or `ValueError` for what cannot be mapped, such as a pipe or an empty file.
    """
    return memoryview(_FileMap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_mapped(array: NDArray[Any]) -> bool:
    """Whether the array is a view of a file, and so would change with it."""
    return _file_map_under(array) is not None


def release_pages(array: NDArray[Any]) -> None:
    """If the array is a view of a file, drop that file's pages from this process. Reading brings them back."""
    file_map = _file_map_under(array)
    if file_map is not None:
        _drop_pages(file_map, 0, len(file_map))


def _file_map_under(array: NDArray[Any]) -> _FileMap | None:
    owner: Any = array
    while owner is not None and not isinstance(owner, _FileMap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _map_zeros(size: int, wanted: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {wanted:,} bytes") from None


def _ask_for_huge_pages(region: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # Linux may be built without them
            region.madvise(mmap.MADV_HUGEPAGE)


def _drop_pages(region: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # the program may have locked its memory
        region.madvise(mmap.MADV_DONTNEED, start, length)


def _protect(pages: NDArray[Any], access: int) -> None:
    if pages.size and _mprotect(address(pages), pages.size, access) != 0:
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step
