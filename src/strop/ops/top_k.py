"""The positions of the greatest or least elements along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INDEX, INT32, INT64, DType
from strop.ir.expr import Expr, Index, apply, bitcast, cast, constant, equal, minimum, where
from strop.ir.loops import Array, View
from strop.ir.sizes import Dim, is_open, surely
from strop.ir.tensor import Tensor, placeholder
from strop.ops.base import require
from strop.ops.non_zero import true_positions
from strop.ops.procedure import Procedure
from strop.ops.sorting import Keys, Sorter, key_type, sort_key

_MANY = 64  # results, from which sorting is quicker than a heap
_LANES = 32  # keys that are made at once


@dataclass(frozen=True)
class TopIndices(Procedure):
    """Best first, and equal elements by position. NaN counts as greater than any number."""

    kind: ClassVar[str] = "top_indices"

    axis: int
    count: Dim
    largest: bool = True

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        axis = self.axis
        problem = f"axis {axis} of {x.type} does not have {self.count} elements to take"
        require(0 <= axis < x.rank, problem)
        require(self.count >= 0, problem)
        require(self.count <= x.shape[axis], problem)
        return placeholder((*x.shape[:axis], self.count, *x.shape[axis + 1 :]), INT64)

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        axis = self.axis
        if self.largest:
            order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
        else:
            order = np.argsort(x, axis, kind="stable")
        return np.asarray(order.take(np.arange(self.count), axis), INT64)

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        (x,) = inputs
        # Fixed shapes keep the code that was released. It needs no vectors and little memory, which suits GPUs.
        if surely(self.count < _MANY) or not any(map(is_open, (*x.shape, self.count))):
            self._emit_heap(k, x, output)
        else:
            self._emit_sorting(k, x, output)

    def _emit_sorting(self, k: KernelBuilder, x: View, output: View) -> None:
        """Find a limit within which a few more than `count` elements lie, and sort only those."""
        axis = self.axis
        length = x.shape[axis]
        dtype = key_type(x.start.dtype)
        keys = Keys(k, length, dtype)  # the least is the best
        for line in k.parallel(*x.shape[:axis], *x.shape[axis + 1 :]):
            for run in k.tiles(length, _LANES, tails=[1]):
                key = sort_key(x.load((*line[:axis], run.start, *line[axis:]), axis, run.size))
                keys.store(run.start, ~key if self.largest else key)
            limit = keys.limit_for(self.count, length)

            sorter = Sorter(k, length, dtype)
            for position in true_positions(k, lambda at, lanes: keys.load(at, lanes) <= limit, 0, length):
                sorter.append(keys.load(position), position)
            sorter.sort()
            for slot in k.loop(self.count):
                k.store(output.at(*line[:axis], slot, *line[axis:]), cast(sorter.position(slot), INT64))

    def _emit_heap(self, k: KernelBuilder, x: View, output: View) -> None:
        axis = self.axis
        count = self.count
        heap = _Heap(k, count, key_type(x.start.dtype))
        for line in k.parallel(*x.shape[:axis], *x.shape[axis + 1 :]):

            def entry(position: Expr) -> _Entry:
                key = sort_key(x.at(*line[:axis], position, *line[axis:]).load())
                return _Entry(k.let(key if self.largest else ~key), cast(position, INT64))

            for number in k.loop(count):
                heap.sink(entry(count - 1 - number), count - 1 - number, count)
            for position in k.loop(x.shape[axis], count):
                candidate = entry(position)
                with k.when(candidate.key > heap.keys.load()):
                    heap.sink(candidate, 0, count)
            for number in k.loop(count):
                last = count - 1 - number
                k.store(output.at(*line[:axis], last, *line[axis:]), heap.positions.load())
                heap.sink(heap.read(last), 0, last)


def _heap_depth(capacity: Dim) -> Index:
    """Return the levels below the root. For an open capacity it is a float's exponent, which may be one too many."""
    if not is_open(capacity):
        return capacity.bit_length() - 1
    bits = bitcast(constant(capacity, FLOAT32), INT32)
    return cast(apply("shr", bits, FLOAT32.fraction_bits), INDEX) - FLOAT32.exponent_bias


@dataclass(frozen=True)
class _Entry:
    key: Expr
    position: Expr

    def is_worse(self, other: "_Entry") -> Expr:
        return (self.key < other.key) | (equal(self.key, other.key) & (self.position > other.position))


class _Heap:
    """The best entries so far, with the worst of them at the root."""

    def __init__(self, k: KernelBuilder, capacity: Dim, dtype: DType) -> None:
        self.k = k
        self.depth = _heap_depth(capacity)
        self.keys = k.scratch("keys", capacity, "private", dtype)
        self.positions = k.scratch("positions", capacity, "private", INT64)

    def read(self, slot: Expr) -> _Entry:
        return _Entry(self.k.let((self.keys + slot).load()), self.k.let((self.positions + slot).load()))

    def write(self, slot: Expr, entry: _Entry) -> None:
        self.k.store(self.keys + slot, entry.key)
        self.k.store(self.positions + slot, entry.position)

    def sink(self, entry: _Entry, slot: Index, size: Index) -> None:
        """Replace the entry in a slot, moving worse ones up from below."""
        k = self.k
        hole = k.register(constant(slot), "hole")
        end = k.register(constant(size), "end")
        for _ in k.loop(self.depth):
            left = k.let(hole * 2 + 1)
            with k.when(left < end):
                right = k.let(minimum(left + 1, end - 1))
                slot = k.let(where(self.read(right).is_worse(self.read(left)), right, left))
                child = self.read(slot)
                rises = k.let(child.is_worse(entry))
                k.assign(end, where(rises, end, 0))  # a loop cannot be left, so its other turns do nothing
                with k.when(rises):
                    self.write(hole, child)
                    k.assign(hole, slot)
        self.write(hole, entry)
