"""Where a mask is true. One operator counts, and once the count is a size, another lists the places."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import ClassVar

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import BOOL, INDEX, INT32, INT64
from strop.ir.expr import Expr, Index, cast, clamp, constant, equal, maximum, minimum, unravel, where, with_lanes
from strop.ir.lanes import any_lane, fold_lanes
from strop.ir.loops import Array, View, ceil_div
from strop.ir.sizes import Dim, greatest, least, maybe
from strop.ir.tensor import Shape, Tensor, placeholder, reduce
from strop.ops.base import Op, require, require_equal
from strop.ops.procedure import Procedure

_RUN = 32  # elements that are passed over at once if none is true
_BATCH = 16 * _RUN  # positions that are tested before the loop over those that passed
_LEAST_RUNS = 512  # in a work item
_MOST_ITEMS = 64  # each adds up the counts of those before it


@dataclass(frozen=True)
class CountTrue(Op):
    """How many elements of a mask are true, for each index into its first `batch_axes` axes."""

    kind: ClassVar[str] = "count_true"

    batch_axes: int = 0

    def define(self, *inputs: Tensor) -> Tensor:
        (mask,) = inputs
        batch = self.batch_axes
        require(mask.dtype == BOOL and 0 <= batch <= mask.rank, f"{mask.type} is not a mask with {batch} batch axes")
        return reduce("sum", mask.shape[:batch], mask.shape[batch:], lambda i, r: cast(mask[*i, *r], INT64))


@dataclass(frozen=True)
class TrueIndices(Procedure):
    """The indices of a mask's first `count` true elements in row-major order, as the columns of a matrix.

    The input is the mask as a vector, and `extents` is its real shape. If too few are true, the other columns are 0.
    """

    kind: ClassVar[str] = "true_indices"

    extents: Shape
    count: Dim

    def define(self, *inputs: Tensor) -> Tensor:
        (mask,) = inputs
        problem = f"{mask.type} is not a mask for shape {list(self.extents)}"
        require(mask.dtype == BOOL, problem)
        require_equal(mask.shape, (prod(self.extents),), problem)
        require(self.count >= 0, f"there cannot be {self.count} indices")
        return placeholder((len(self.extents), self.count), INT64)

    def evaluate(self, *arrays: Array) -> Array:
        (mask,) = arrays
        found = np.argwhere(mask.reshape(self.extents))[: self.count]
        result = np.zeros((len(self.extents), self.count), INT64)
        result[:, : len(found)] = found.T
        return result

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        (mask,) = inputs
        (length,) = mask.shape
        runs = length // _RUN
        items = greatest(least(runs // _LEAST_RUNS, _MOST_ITEMS), 1)
        share = greatest(ceil_div(runs, _MOST_ITEMS), _LEAST_RUNS)  # the last item takes all that is left
        counts = k.scratch("counts", items, "shared", INDEX)
        if maybe(items > 1):
            for (item,) in k.parallel(items - 1):
                first = k.let(minimum(item * share, runs))
                k.store(counts + item, _count_in_runs(k, mask, first, k.let(minimum(first + share, runs))))

        for (item,) in k.parallel(items):
            column = k.register(constant(0), "column")
            for earlier in k.loop(item):
                k.assign(column, column + (counts + earlier).load())
            is_last = k.let(equal(item, items - 1))
            first = k.let(minimum(item * share, runs))
            stop = where(is_last, length, minimum(first + share, runs) * _RUN)
            for position in true_positions(k, partial(_mask_at, mask), first * _RUN, stop):
                with k.when(column < self.count):
                    self._write(k, output, column, unravel(clamp(position, 0, length), self.extents))
                k.assign(column, column + 1)
            with k.when(is_last):
                for unused in k.loop(self.count, k.let(column)):
                    self._write(k, output, unused, [constant(0)] * len(self.extents))

    def _write(self, k: KernelBuilder, output: View, column: Expr, index: Sequence[Expr]) -> None:
        for axis, at in enumerate(index):
            k.store(output.at(axis, column), cast(at, INT64))


def true_positions(k: KernelBuilder, test: Callable[[Expr, int], Expr], start: Index, stop: Index) -> Iterator[Expr]:
    """Loop over the positions from `start` up to `stop` that pass a test, in order.

    `test(position, lanes)` tests some neighbours. The loop is quick if few pass, and has no branch for each position.
    """
    start = k.let(constant(start), "start")
    length = k.let(maximum(constant(stop) - start, 0), "length")
    passed = k.scratch("passed", _BATCH, "private", INDEX)
    for batch in k.loop((length + _BATCH - 1) // _BATCH):
        first = k.let(start + batch * _BATCH)
        size = k.let(clamp(length - batch * _BATCH, 0, _BATCH))
        found = k.register(constant(0), "found")

        def note(position: Expr) -> None:
            k.store(passed + found, position)
            k.assign(found, found + cast(test(position, 1), INDEX))

        for run in k.loop(size // _RUN):
            with k.when(any_lane(test(first + run * _RUN, _RUN))):
                for offset in range(_RUN):
                    note(first + run * _RUN + offset)
        for left_over in k.loop(size, size // _RUN * _RUN):
            note(first + left_over)
        for number in k.loop(k.let(found)):
            yield k.let((passed + number).load(), "position")


def _mask_at(mask: View, position: Expr, lanes: int) -> Expr:
    return mask.load((position,), 0, lanes)


def _count_in_runs(k: KernelBuilder, mask: View, first: Expr, end: Expr) -> Expr:
    totals = k.register(with_lanes(constant(0, INT32), _RUN), "totals")
    for run in k.loop(end, first):
        k.assign(totals, totals + cast(_mask_at(mask, run * _RUN, _RUN), INT32))
    return cast(fold_lanes(totals, operator.add), INDEX)
