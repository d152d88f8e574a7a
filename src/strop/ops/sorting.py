"""Stable sorting in linear time, and the operators that find equal rows with it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import BOOL, INDEX, INT32, INT64, UINT8, DType
from strop.ir.expr import Expr, Index, apply, bitcast, cast, constant, equal, maximum, where, with_lanes
from strop.ir.lanes import fold_lanes
from strop.ir.loops import Array, Pointer, View
from strop.ir.sizes import Dim
from strop.ir.tensor import Indices, Tensor, compute, placeholder, reduce
from strop.ops.base import Op, require, require_equal
from strop.ops.indexing import data_index
from strop.ops.procedure import Procedure

_LANES = 32  # keys that are compared at once
_SPARE = 4  # keys; to sort a few more is quicker than another pass over all
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_FEW = 40  # entries, for which comparing all pairs is quicker than passes over all digits


def key_type(dtype: DType) -> DType:
    if dtype == BOOL:
        return UINT8
    return DType.integer(dtype.bits) if dtype.is_float else dtype


def sort_key(value: Expr) -> Expr:
    """Return an integer that sorts as the value does. NaN sorts last, and the two zeros are equal."""
    if not value.dtype.is_float:
        return cast(value, key_type(value.dtype))
    bits = bitcast(value, key_type(value.dtype))
    return where(equal(value, value), where(bits < 0, bits.dtype.min - bits, bits), bits.dtype.max)


class Keys:
    """An array of keys inside one work item. It finds the least of them, so that only those have to be sorted."""

    def __init__(self, k: KernelBuilder, capacity: Dim, dtype: DType) -> None:
        self._k = k
        self._start = k.scratch("all_keys", capacity + _LANES, "private", dtype)

    def store(self, position: Index, keys: Expr) -> None:
        self._k.store(self._start + position, keys)

    def load(self, position: Expr, lanes: int = 1) -> Expr:
        return (self._start + position).load(lanes)

    def limit_for(self, count: Index, length: Index) -> Expr:
        """Bisect for a limit with `count` of the first `length` keys within it, and few more but for ties."""
        k = self._k
        dtype = self._start.dtype
        self.store(length, with_lanes(constant(dtype.max, dtype), _LANES))  # so that the last vector is whole
        low = k.register(constant(dtype.min, dtype), "low")
        high = k.register(constant(dtype.max, dtype), "high")
        within_high = k.register(constant(length), "within")
        for _ in k.loop(dtype.bits):
            with k.when((within_high > count + count // 4 + _SPARE) & (low < high)):
                middle = k.let((low & high) + apply("shr", apply("xor", low, high), 1))  # it cannot overflow
                totals = k.register(with_lanes(constant(0, INT32), _LANES), "totals")
                for run in k.loop((length + _LANES - 1) // _LANES):
                    k.assign(totals, totals + cast(self.load(run * _LANES, _LANES) <= middle, INT32))
                within = k.let(cast(fold_lanes(totals, operator.add), INDEX))
                is_enough = k.let(within >= count)
                k.assign(low, where(is_enough, low, middle + 1))
                k.assign(high, where(is_enough, middle, high))
                k.assign(within_high, where(is_enough, within, within_high))
        return k.let(high)


class Sorter:
    """A list of positions with a key for each, inside one work item. It sorts by radix, least key first."""

    def __init__(self, k: KernelBuilder, capacity: Dim, dtype: DType) -> None:
        self._k = k
        self._capacity = capacity
        # Each pass moves the entries from one half of these to the other.
        self._keys = k.scratch("keys", 2 * capacity, "private", dtype)
        self._positions = k.scratch("positions", 2 * capacity, "private", INDEX)
        self._places = k.scratch("places", _DIGITS, "private", INDEX)
        self._half = k.register(constant(0), "half")  # where the entries are
        self.count = k.register(constant(0), "count")

    def append(self, key: Expr, position: Expr) -> None:
        self._k.store(self._positions + self._half + self.count, position)
        self.set_key(self.count, key)
        self._k.assign(self.count, self.count + 1)

    def set_key(self, slot: Expr, key: Expr) -> None:
        self._k.store(self._keys + self._half + slot, key)

    def position(self, slot: Expr) -> Expr:
        return self._k.let((self._positions + self._half + slot).load(), "position")

    def sort(self) -> None:
        """Entries with equal keys keep their order."""
        k = self._k
        count = k.let(self.count, "count")
        with k.when(count <= _FEW):
            self._sort_by_pairs(count)
        with k.when(count > _FEW):
            varying = self._varying_bits(count)
            for number in k.loop(self._keys.dtype.bits // _DIGIT_BITS):
                shift = k.let(cast(number * _DIGIT_BITS, varying.dtype))
                with k.when(cast(cast(apply("shr", varying, shift), UINT8), BOOL)):
                    self._sort_by_digit(count, shift)

    def _key(self, slot: Expr) -> Expr:
        return self._k.let((self._keys + self._half + slot).load(), "key")

    def _move(self, slot: Expr, key: Expr, place: Expr) -> None:
        other_half = self._capacity - self._half
        self._k.store(self._positions + other_half + place, self.position(slot))
        self._k.store(self._keys + other_half + place, key)

    def _swap_halves(self) -> None:
        self._k.assign(self._half, self._capacity - self._half)

    def _sort_by_pairs(self, count: Expr) -> None:
        k = self._k
        for slot in k.loop(count):
            key = self._key(slot)
            place = k.register(constant(0), "place")
            for other in k.loop(count):
                other_key = self._key(other)
                is_ahead = (other_key < key) | (equal(other_key, key) & (other < slot))
                k.assign(place, place + cast(is_ahead, INDEX))
            self._move(slot, key, place)
        self._swap_halves()

    def _varying_bits(self, count: Expr) -> Expr:
        k = self._k
        first = self._key(constant(0))
        varying = k.register(constant(0, first.dtype), "varying")
        for slot in k.loop(count):
            k.assign(varying, varying | apply("xor", self._key(slot), first))
        return k.let(varying)

    def _sort_by_digit(self, count: Expr, shift: Expr) -> None:
        k = self._k

        def place_of(key: Expr) -> Pointer:
            unsigned = apply("xor", key, key.dtype.min)  # so that negative keys come first
            return self._places + k.let(cast(cast(apply("shr", unsigned, shift), UINT8), INDEX), "digit")

        for digit in k.loop(_DIGITS):
            k.store(self._places + digit, constant(0))
        for slot in k.loop(count):
            place = place_of(self._key(slot))
            k.store(place, place.load() + 1)
        total = k.register(constant(0), "total")
        for digit in k.loop(_DIGITS):
            entries = k.let((self._places + digit).load())
            k.store(self._places + digit, total)
            k.assign(total, total + entries)
        for slot in k.loop(count):
            key = self._key(slot)
            place = place_of(key)
            destination = k.let(place.load())
            k.store(place, destination + 1)
            self._move(slot, key, destination)
        self._swap_halves()


@dataclass(frozen=True)
class SortRows(Procedure):
    """The positions of a matrix's rows in lexicographic order, by `sort_key`. Equal rows keep their order."""

    kind: ClassVar[str] = "sort_rows"

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        require(x.rank == 2, f"{x.type} is not a matrix")
        return placeholder(x.shape[:1], INT64)

    def evaluate(self, *arrays: Array) -> Array:
        (x,) = arrays
        return np.asarray(np.lexsort([np.arange(len(x)), *x.T[::-1]]), INT64)

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        (x,) = inputs
        rows, columns = x.shape
        for _ in k.parallel():
            dtype = key_type(x.start.dtype)
            sorter = Sorter(k, rows, dtype)
            for row in k.loop(rows):
                sorter.append(constant(0, dtype), row)
            for number in k.loop(columns):
                for slot in k.loop(rows):
                    row = sorter.position(slot)
                    sorter.set_key(slot, sort_key(x.at(row, columns - 1 - number).load()))
                sorter.sort()
            for slot in k.loop(rows):
                k.store(output.at(slot), cast(sorter.position(slot), INT64))


@dataclass(frozen=True)
class NewRows(Op):
    """Inputs: a matrix, and an order of its rows. Whether each row in that order differs from the one before it.

    Rows are compared by `sort_key`. The first is always new.
    """

    kind: ClassVar[str] = "new_rows"

    def define(self, *inputs: Tensor) -> Tensor:
        x, order = inputs
        problem = f"{order.type} is no order for the rows of {x.type}"
        require(x.rank == 2 and order.dtype.is_integer, problem)
        require_equal(order.shape, x.shape[:1], problem)

        def key(slot: Expr, column: Expr) -> Expr:
            return sort_key(x[data_index(order[slot], x.shape[0]), column])

        def differs(i: Indices, r: Indices) -> Expr:
            return ~equal(key(i[0], r[0]), key(maximum(i[0] - 1, 0), r[0]))

        changes = reduce("max", order.shape, x.shape[1:], differs)
        return compute(order.shape, lambda i: changes[i] | (i[0] < 1))
