"""Buffers that expose a kernel's stray reads and writes."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strop.graph.task import Operand, header_type
from strop.ir.loops import ALIGNMENT, Array, round_up, unfolded
from strop.ir.tensor import TensorType
from strop.system.memory import address, allocate_guarded, make_read_only

POISON = 0xFF  # four of these bytes are a NaN that no arithmetic on finite numbers yields
SCRATCH_MARGIN = 1 << 16  # bytes after each thread's scratch that are searched for stray writes


class Guarded:
    """A buffer between two inaccessible pages. It ends at the second, so reading past its end crashes.

    It starts out poisoned: every byte is `POISON`, which shows afterwards what a kernel did not write.
    """

    def __init__(self, nbytes: int, alignment: int = ALIGNMENT) -> None:
        self.pages = allocate_guarded(nbytes)
        self._start = self.pages.size - round_up(nbytes, alignment)
        self.bytes = self.pages[self._start : self._start + nbytes]
        self.offset = self._start  # of `address` in `pages`
        self.address = address(self.pages) + self._start
        self.poison()

    @classmethod
    def holding(cls, array: Array) -> "Guarded":
        buffer = cls(array.nbytes)
        buffer.bytes[:] = array.reshape(-1).view(np.uint8)
        return buffer.frozen()

    def poison(self) -> None:
        self.pages.fill(POISON)

    def frozen(self) -> "Guarded":
        make_read_only(self.pages)
        return self

    def is_overrun(self) -> bool:
        """Whether anything was written in the slack around the bytes."""
        margins = self.pages[: self._start], self.pages[self._start + self.bytes.size :]
        return any((margin != POISON).any() for margin in margins)


class GuardedTensor(Guarded):
    """An operand in its own layout. Gaps between its elements stay poisoned."""

    def __init__(self, operand: Operand) -> None:
        itemsize = operand.dtype.bytes
        before, span = operand.reach
        super().__init__(span, alignment=itemsize)
        self.offset += before
        self.address += before
        shape, strides = unfolded(operand.shape, operand.strides, operand.block)
        # The memory itself. It has one more axis than the operand if that is blocked.
        self.array = as_strided(self.bytes[before:].view(operand.dtype), shape, [n * itemsize for n in strides])
        header = header_type(operand.type) if operand.header else TensorType((0,), operand.dtype)
        self.header = self.bytes[: header.nbytes].view(header.dtype)
        self._shape = operand.shape
        self._has_gaps = span > operand.type.nbytes

    def write(self, values: Array) -> None:
        """Fill it with values that broadcast to the operand's shape."""
        self.array[...] = np.broadcast_to(values, self._shape).reshape(self.array.shape)

    def read(self) -> Array:
        """Return the values in the operand's shape: a view of the memory, or a copy if the operand is blocked."""
        return self.array.reshape(self._shape)

    def is_overrun(self) -> bool:
        """Also look at the gaps between the elements. That destroys the contents."""
        if self._has_gaps:
            self.header.view(np.uint8).fill(POISON)
            self.array.view(f"u{self.array.itemsize}")[...] = np.iinfo(f"u{self.array.itemsize}").max
            if (self.bytes != POISON).any():
                return True
        return super().is_overrun()
