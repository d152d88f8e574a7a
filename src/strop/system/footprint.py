"""Keep the cost of compiling out of a process that then only runs models: its collections, and its memory."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_COMPILER_LIBRARIES = (b"/libllvmlite.", b"/onnx_cpp2py_export.")


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Importing and compiling make objects by the million. Searching them for cycles would take a tenth of the time."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # by the user's choice, or by another thread's compiling
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def release_compiler_memory() -> None:
    """Give Linux back the heap's free pages, and the compiler's machine code, which it reads again when needed."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(ctypes.c_size_t(0))
    with suppress(OSError):  # /proc may not be mounted
        for start, end in _unchanged_ranges(Path("/proc/self/smaps").read_bytes()):
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _unchanged_ranges(smaps: bytes) -> Iterator[tuple[int, int]]:
    """Yield the read-only maps of the compiler's libraries that are still the same as their files.

    The loader or a debugger may have written to such a map. It then has anonymous pages, which must not be dropped.
    """
    for entry in smaps.split(b"VmFlags:"):
        heading = entry.partition(b"\nSize:")[0].rpartition(b"\n")[2]
        if any(library in heading for library in _COMPILER_LIBRARIES):
            addresses, access = heading.split()[:2]
            words = entry.split()
            written_kib = int(words[words.index(b"Anonymous:") + 1]) + int(words[words.index(b"Swap:") + 1])
            if b"w" not in access and not written_kib:
                start, end = addresses.split(b"-")
                yield int(start, 16), int(end, 16)
