"""Writing new rows into a cache, at a place that each sample's data names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INDEX, INT64
from strop.ir.expr import Expr, Index, cast, clamp, constant, equal, maximum, minimum, where, with_lanes
from strop.ir.loops import Array, View, ceil_div
from strop.ir.sizes import Dim, equals, greatest
from strop.ir.tensor import Tensor, placeholder
from strop.ops.base import require, require_equal, require_one_type
from strop.ops.procedure import Procedure

_RUN = 16  # elements moved at once: a cache line of float32
_PAST_ROWS = 128  # of one head, that one work item copies
_NEW_ROWS = 32  # of all heads, that one work item writes


@dataclass(frozen=True)
class WriteRows(Procedure):
    """Inputs: the past and the new rows, each (batch, heads, rows, size), and each sample's start, or one for all.

    The output has `total` rows, or as many as the past if that is longer: a sample's past up to its start, then its new
    rows, then zeros. A start that leaves a gap, or does not leave the new rows within `total`, counts as the end of the
    past. So a wrong one never destroys a row.
    """

    kind: ClassVar[str] = "write_rows"

    total: Dim
    # If not 0, it is at least the past's rows, and the output lies in the past's memory. The past is then not copied,
    # and the rows beyond `total` stay as they are.
    room: Dim = 0

    def define(self, *inputs: Tensor) -> Tensor:
        past, new, starts = inputs
        require_one_type((past, new))
        problem = f"the past {past.type} does not fit {new.type}"
        require(past.rank == new.rank == 4, problem)
        batch, heads, _, size = new.shape
        stored = past.shape[2]
        require_equal(past.shape, (batch, heads, stored, size), problem)
        fits = starts.rank == 1 and starts.dtype == INT64 and (starts.shape == (1,) or equals(starts.shape[0], batch))
        require(fits, f"{starts.type} does not hold a start for each of {batch} samples")
        return placeholder((batch, heads, greatest(self.total, stored), size), new.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        past, new, starts = arrays
        batch, heads, count, size = new.shape
        stored = past.shape[2]
        present = np.zeros((batch, heads, max(self.total, stored), size), new.dtype)
        for sample, given in enumerate(np.broadcast_to(starts, batch).tolist()):
            start = given if 0 <= given <= min(stored, self.total - count) else stored
            present[sample, :, :start] = past[sample, :, :start]
            rows = present[sample, :, start : start + count]
            rows[...] = new[sample, :, : rows.shape[1]]
        return present

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        past, new, starts = inputs
        batch, heads, count, _ = new.shape
        stored = past.shape[2]
        copied = greatest(stored - self.room, 0)

        def start_of(sample: Expr) -> Expr:
            given = k.let(starts.at(sample).load())
            start = k.let(cast(clamp(given, 0, constant(stored, INT64)), INDEX))
            is_right = equal(cast(start, INT64), given) & (start + count <= self.total)
            return k.let(where(is_right, start, stored), "start")

        for sample, head, block in k.parallel(batch, heads, ceil_div(copied, _PAST_ROWS)):
            first = block * _PAST_ROWS
            end = k.let(minimum(first + _PAST_ROWS, copied))
            middle = k.let(minimum(maximum(start_of(sample), first), end))
            for row in k.loop(middle, first):
                _copy_row(k, output, (sample, head, row), past, row)
            for row in k.loop(end, middle):
                _clear_row(k, output, (sample, head, row))

        for sample, block in k.parallel(batch, greatest(ceil_div(count, _NEW_ROWS), 1)):
            start = start_of(sample)
            first = block * _NEW_ROWS
            end = k.let(minimum(minimum(first + _NEW_ROWS, count), output.shape[2] - start))
            for head in k.loop(heads):
                for row in k.loop(end, first):
                    _copy_row(k, output, (sample, head, start + row), new, row)
                with k.when(equal(block, 0)):
                    for row in k.loop(self.total, k.let(maximum(start + count, copied))):
                        _clear_row(k, output, (sample, head, row))


def _copy_row(k: KernelBuilder, output: View, row: tuple[Index, Index, Index], source: View, source_row: Index) -> None:
    sample, head, _ = row
    for run in k.tiles(output.shape[3], _RUN):
        values = source.load((sample, head, source_row, run.start), 3, run.size)
        k.store(output.at(*row, run.start), with_lanes(values, run.size), output.strides[3])


def _clear_row(k: KernelBuilder, output: View, row: tuple[Index, Index, Index]) -> None:
    zero = constant(0, output.start.dtype)
    for run in k.tiles(output.shape[3], _RUN):
        k.store(output.at(*row, run.start), with_lanes(zero, run.size), output.strides[3])
