"""Memory straight from the operating system: aligned blocks, guarded blocks, and maps of files."""

import ctypes
import gc
import math
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

if sys.platform == "win32":
    from strop.system.windows import memory as system
else:
    from strop.system.posix import memory as system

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
_LEAST_LOCKED_BYTES = 256 << 20
_GUARD_BYTES = 16 * PAGE_BYTES


def address(array: NDArray[Any]) -> int:
    """Return the address of the array's first element."""
    return int(array.__array_interface__["data"][0])


# A ctypes object at an array's address. `ctypes.addressof(borrow(array))` is several times quicker than `address`,
# but raises TypeError unless the array is contiguous and writable.
borrow: Any = (ctypes.c_char * 0).from_buffer


def allocate(nbytes: int) -> NDArray[Any]:
    """Return zeroed bytes that start on a page. They lie in huge pages if they fill at least half of one."""
    return commit(_reserve_exactly(nbytes))


def reserve(nbytes: int) -> NDArray[Any]:
    """Return so many bytes, and many more if there are addresses for them. `commit` each part before it is used."""
    if nbytes < LEAST_HUGE_BYTES:
        return _reserve_exactly(min(nbytes * RESERVED_TIMES, LEAST_HUGE_BYTES - 1))
    try:
        return _reserve_exactly(max(nbytes * RESERVED_TIMES, LEAST_RESERVED_BYTES))
    except MemoryError:
        return _reserve_exactly(nbytes)


def commit(part: NDArray[Any]) -> NDArray[Any]:
    """Make a slice of `reserve`'s result usable, and return it. What it holds stays. Raises `MemoryError`."""
    try:
        system.commit_pages(part)
    except OSError:
        raise MemoryError(f"cannot allocate {part.size:,} bytes") from None
    return part


def _reserve_exactly(nbytes: int) -> NDArray[Any]:
    if nbytes < LEAST_HUGE_BYTES:
        return _reserve_pages(max(nbytes, 1), nbytes)[:nbytes]
    # One more huge page leaves room to start on the boundary of one.
    block = _reserve_pages(_round_up(nbytes, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES, nbytes, huge=True)
    start = -address(block) % _HUGE_PAGE_BYTES
    return block[start : start + nbytes]


class RecycledArrays:
    """Makes arrays, and keeps the memory of the last large one that was collected, for the next.

    The system must zero fresh pages, which can take longer than computing what goes into them.
    """

    def __init__(self, may_grow: bool = False) -> None:
        """If they `may_grow`, each array is expected to be a little larger than the last, until they start again."""
        self._reserve = reserve if may_grow else _reserve_exactly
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
            block, used = self._reserve(nbytes), 0
        # NumPy does not look behind a memoryview, so every view of the result keeps `flat` alive.
        flat = np.frombuffer(commit(block[:nbytes]).data, dtype)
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
        finalizer = weakref.finalize(part, _discard, whole[start:end])
        finalizer.atexit = False


def _discard(pages: NDArray[Any]) -> None:
    system.discard_pages(address(pages), pages.size)


def allocate_guarded(nbytes: int) -> NDArray[Any]:
    """Return whole pages with room for `nbytes`. Touching the pages just before or after them ends the process."""
    size = _round_up(nbytes, PAGE_BYTES) + 2 * _GUARD_BYTES
    # Its user fills it at once. Either way spares a fault for each small page.
    is_huge = size >= 2 * _HUGE_PAGE_BYTES
    whole = commit(_reserve_pages(size, nbytes, huge=is_huge, at_once=not is_huge))
    _protect(whole[:_GUARD_BYTES], system.NO_ACCESS)
    _protect(whole[-_GUARD_BYTES:], system.NO_ACCESS)
    return whole[_GUARD_BYTES:-_GUARD_BYTES]


def make_read_only(pages: NDArray[Any]) -> None:
    """After this, a write to these whole pages ends the process."""
    _protect(pages, system.READ_ONLY)


class _FileMap(mmap.mmap):
    """A read-only map of a file. Unlike other maps, it loses nothing when its pages are released."""


_locking_maps: weakref.WeakSet[_FileMap] = weakref.WeakSet()


def map_file(file: BinaryIO) -> memoryview:
    """Return a file's bytes, which take memory only once they are read.

    On Windows, nobody can replace or delete a file while it is mapped. So only large files are mapped there.

    Raises `OSError` or `ValueError` for what cannot be mapped, such as a pipe or an empty file.
    """
    if system.MAPS_LOCK_FILES and 0 < os.fstat(file.fileno()).st_size < _LEAST_LOCKED_BYTES:
        return memoryview(file.read())
    file_map = _FileMap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if system.MAPS_LOCK_FILES:
        _locking_maps.add(file_map)
    return memoryview(file_map)


def unlock_mapped_files() -> None:
    """Close the maps that only garbage still refers to, if they would keep their files from being replaced."""
    if _locking_maps:
        gc.collect()


def is_mapped(array: NDArray[Any]) -> bool:
    """Whether the array is a view of a file, and so would change with it."""
    return _file_map_under(array) is not None


def private_file_maps() -> list[range]:
    """Return the addresses of the files that anyone in this process has mapped so that no write reaches the file.

    Only Linux tells them.
    """
    try:
        with open("/proc/self/maps", "rb") as file:
            entries = [line.split() for line in file]
    except OSError:
        return []
    spans = (span for span, access, _, _, inode, *_ in entries if access.endswith(b"p") and int(inode))
    return [range(*(int(end, 16) for end in span.split(b"-"))) for span in spans]


def release_pages(array: NDArray[Any]) -> None:
    """If the array is a view of a file, drop that file's pages from this process. Reading brings them back."""
    file_map = _file_map_under(array)
    if file_map is not None:
        system.drop_file_pages(address(np.frombuffer(file_map, np.uint8)), len(file_map))


def _file_map_under(array: NDArray[Any]) -> _FileMap | None:
    owner: Any = array
    while owner is not None and not isinstance(owner, _FileMap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _reserve_pages(size: int, wanted: int, huge: bool = False, at_once: bool = False) -> NDArray[Any]:
    try:
        return system.reserve_pages(size, huge, at_once)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {wanted:,} bytes") from None


def _protect(pages: NDArray[Any], access: int) -> None:
    if pages.size:
        system.protect_pages(address(pages), pages.size, access)


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step
