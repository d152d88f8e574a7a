"""Aligned memory straight from the operating system."""

import mmap
import weakref
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_HUGE_PAGE = 2 << 20


def allocate(nbytes: int) -> Array:
    """Zeroed bytes that start on a page, in huge pages where they are large enough to fill one."""
    huge = nbytes >= _HUGE_PAGE // 2
    size = (nbytes + -nbytes % _HUGE_PAGE) + _HUGE_PAGE if huge else max(nbytes, 1)
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from None
    block = np.frombuffer(region, np.uint8)
    start = -address(block) % _HUGE_PAGE if huge else 0
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return block[start : start + nbytes]


def release_with(part: Array) -> None:
    """Return the whole pages of a slice of an allocation when the slice ends, though the rest may live on."""
    whole: Any = part.base
    start = address(part) - address(whole)
    first, end = start + -start % mmap.PAGESIZE, (start + part.size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        weakref.finalize(part, _release, whole.base.obj, first, end - first).atexit = False


def _release(region: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # locked memory
        region.madvise(mmap.MADV_DONTNEED, start, length)


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
