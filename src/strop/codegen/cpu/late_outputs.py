"""Buffers for the outputs whose shapes only the run itself tells."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.ir.loops import Array
from strop.system.memory import LEAST_RECYCLED_BYTES, address, borrow

_SMALL_BYTES = 16 << 10  # copying this much takes about as long as making a new buffer and offering it
_BYTE = np.dtype(np.uint8)


class LateOutput:
    """One late output of one workspace. It offers `main` a buffer that should fit, judging by the earlier runs.

    A large result that fills most of that buffer is handed over in it. Any other is copied, so that an array never
    keeps alive more than twice its own memory, and the buffer serves again.
    """

    def __init__(
        self,
        buffers: Any,
        slot: int,
        words: Any,
        capacity_word: int,
        shape_words: slice,
        dtype: np.dtype[Any],
        empty: Callable[..., Array],
    ) -> None:
        """`buffers` and `words` are those of `main`. `empty` makes an array, given its shape and dtype."""
        self._buffers = buffers
        self._slot = slot
        self._words = words
        self._capacity_word = capacity_word
        self._shape_words = shape_words
        self._dtype = dtype
        self._empty = empty
        self._wanted_bytes = _SMALL_BYTES
        self._buffer: Array | None = None  # None until one is offered
        # The shape of the last result, if that was small, and its place in the buffer.
        self._small_shape: list[int] | None = None
        self._small_view: Any = None

    def offer(self) -> None:
        try:
            buffer = self._empty((self._wanted_bytes,), _BYTE)
        except MemoryError:  # the next result may be far smaller
            buffer = np.empty(_SMALL_BYTES, _BYTE)
        self._buffers[self._slot] = ctypes.addressof(borrow(buffer))
        self._words[self._capacity_word] = buffer.size
        self._buffer = buffer

    def take(self, waiting: "list[LateOutput]") -> Array:
        """Return the result of the run that has just ended. Join `waiting` if the next run needs another offer."""
        shape = self._words[self._shape_words]
        if shape == self._small_shape:
            return self._small_view.copy()  # type: ignore[no-any-return]
        buffer = self._buffer
        assert buffer is not None
        nbytes = math.prod(shape) * self._dtype.itemsize
        self._small_shape = self._small_view = None
        if nbytes <= _SMALL_BYTES and buffer.size < LEAST_RECYCLED_BYTES:
            self._small_view = np.ndarray(shape, self._dtype, buffer)
            self._small_shape = shape
            return self._small_view.copy()  # type: ignore[no-any-return]

        self._wanted_bytes = max(nbytes + nbytes // 4, _SMALL_BYTES)  # with room to grow, as a decoder's cache does
        self._buffer = None
        waiting.append(self)
        if nbytes <= buffer.size <= 2 * nbytes:
            return np.ndarray(shape, self._dtype, buffer)
        result = self._empty(shape, self._dtype)
        ctypes.memmove(address(result), self._buffers[self._slot], nbytes)
        return result
