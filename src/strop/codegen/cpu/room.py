"""The memory of caches that grow in place.

All the caches of a state lie in one block, one after another, and each has the same *room*: the number of rows along
its axis. A cache of shape [batch, heads, room, size] is `batch * heads` *lanes*, each in use from its start.

The room is only a little more than what is in use, so that the block can have huge pages, from which attention reads
a good deal faster, and yet wastes little. The block reserves many more addresses, which take no memory. When the room
must grow, the lanes move apart inside it. So no second copy is ever resident, and only the new rows get fresh pages.
"""

import ctypes
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from strop.errors import ShapeError
from strop.graph import limits
from strop.ir.loops import ALIGNMENT, Array, round_up
from strop.system.memory import address, commit, reserve

# A room has `1 / SPARE_PART` more rows than are needed, and at least `LEAST_SPARE_ROWS` more.
SPARE_PART = 8
LEAST_SPARE_ROWS = 64
ROW_MULTIPLE = 16  # so that lanes start on cache lines


class CacheForm(NamedTuple):
    """A cache's shape around its axis, and its type."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        """Of one row of one lane."""
        return math.prod(self.after) * self.dtype.itemsize


def room_for(rows: int) -> int:
    return round_up(rows + max(rows // SPARE_PART, LEAST_SPARE_ROWS), ROW_MULTIPLE)


class Room:
    """Where caches lie in a block. It does not know how many rows are in use."""

    def __init__(self, forms: Sequence[CacheForm], rows: int, block: Array | None = None) -> None:
        """`block` is used if it is large enough. Raises `ShapeError` if there is no memory."""
        self.forms = forms
        self.rows = rows
        sizes = (round_up(math.prod(form.before) * rows * form.row_bytes, ALIGNMENT) for form in forms)
        *self._offsets, nbytes = accumulate(sizes, initial=0)
        self.block = _usable_block(block, nbytes, rows)
        start = address(self.block)
        self.addresses = [start + offset for offset in self._offsets]

    def views(self, used: Sequence[int]) -> list[Array]:
        """Return the first `used` rows of each cache."""
        views = []
        for form, offset, rows in zip(self.forms, self._offsets, used):
            whole: Array = np.ndarray((*form.before, self.rows, *form.after), form.dtype, self.block, offset)
            views.append(whole[(slice(None),) * len(form.before) + (slice(rows),)])
        return views

    def moves_to(self, other: "Room", used: Sequence[int]) -> Iterator[object]:
        """Return an iterator that moves the rows in use to another room. In the same block, that must be no smaller.

        Consuming it with `finish` runs no Python code, so Ctrl-C cannot leave the lanes half moved.
        """
        targets: list[int] = []
        sources: list[int] = []
        sizes: list[int] = []
        for form, source, target, rows in zip(self.forms, self.addresses, other.addresses, used):
            if rows and form.row_bytes:
                lanes = range(math.prod(form.before))
                targets += [target + lane * other.rows * form.row_bytes for lane in lanes]
                sources += [source + lane * self.rows * form.row_bytes for lane in lanes]
                sizes += [rows * form.row_bytes] * len(lanes)
        return map(ctypes.memmove, reversed(targets), reversed(sources), reversed(sizes))


finish = deque[object](maxlen=0).extend


def _usable_block(block: Array | None, nbytes: int, rows: int) -> Array:
    if nbytes <= limits.MOST_BYTES:
        with suppress(MemoryError):
            if block is None or nbytes > block.size:
                block = reserve(nbytes)
            commit(block[:nbytes])
            return block
    raise ShapeError(
        f"a cache with room for {rows:,} positions takes {nbytes:,} bytes, which is beyond this process's memory. "
        "Use fewer positions, or a smaller batch."
    )
