"""Writing new rows into a cache and dropping old ones, at places that each sample's data names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INDEX, INT64
from strop.ir.expr import Expr, Index, cast, clamp, constant, equal, maximum, minimum, where, with_lanes
from strop.ir.loops import Array, View, ceil_div
from strop.ir.sizes import Dim, equals, greatest
from strop.ir.tensor import Indices, Tensor, compute, placeholder
from strop.ops.base import Op, require, require_equal, require_one_type
from strop.ops.indexing import require_source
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

    A fourth input says how many of each sample's oldest rows are dropped first. The start counts from there.
    """

    kind: ClassVar[str] = "write_rows"

    total: Dim
    # If not 0, it is at least the past's rows, and the output lies in the past's memory. The past is then not copied,
    # and the rows beyond `total` stay as they are. No row can be dropped then, so that counts as a wrong start.
    room: Dim = 0

    def define(self, *inputs: Tensor) -> Tensor:
        past, new, *places = inputs
        require_one_type((past, new))
        problem = f"the past {past.type} does not fit {new.type}"
        require(past.rank == new.rank == 4, problem)
        batch, heads, _, size = new.shape
        stored = past.shape[2]
        require_equal(past.shape, (batch, heads, stored, size), problem)
        for x in places:
            fits = x.rank == 1 and x.dtype == INT64 and (x.shape == (1,) or equals(x.shape[0], batch))
            require(fits, f"{x.type} does not hold a row's number for each of {batch} samples")
        return placeholder((batch, heads, greatest(self.total, stored), size), new.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        past, new, starts, *drops = arrays
        batch, heads, count, size = new.shape
        stored = past.shape[2]
        present = np.zeros((batch, heads, max(self.total, stored), size), new.dtype)
        places = (np.broadcast_to(x, batch).tolist() for x in (starts, drops[0] if drops else 0))
        for sample, (start, drop) in enumerate(zip(*places)):
            if drop < 0 or not 0 <= start <= min(stored - drop, self.total - count):
                start, drop = stored, 0
            present[sample, :, :start] = past[sample, :, drop : drop + start]
            rows = present[sample, :, start : start + count]
            rows[...] = new[sample, :, : rows.shape[1]]
        return present

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        past, new, starts, *drops = inputs
        batch, heads, count, _ = new.shape
        stored = past.shape[2]
        copied = greatest(stored - self.room, 0)

        def read(places: View, sample: Expr, most: Index) -> tuple[Expr, Expr]:
            """Return a sample's number, clamped, and whether it was within range."""
            given = k.let(places.at(sample).load())
            number = k.let(cast(clamp(given, 0, cast(constant(most), INT64)), INDEX))
            return number, equal(cast(number, INT64), given)

        def start_and_drop(sample: Expr) -> tuple[Expr, Index]:
            start, is_right = read(starts, sample, stored)
            is_right &= start + count <= self.total
            if not drops:
                return k.let(where(is_right, start, stored), "start"), 0
            drop, is_within = read(drops[0], sample, maximum(copied - start, 0))
            is_right = k.let(is_right & is_within)
            return k.let(where(is_right, start, stored), "start"), k.let(where(is_right, drop, 0), "drop")

        for sample, head, block in k.parallel(batch, heads, ceil_div(copied, _PAST_ROWS)):
            first = block * _PAST_ROWS
            end = k.let(minimum(first + _PAST_ROWS, copied))
            start, drop = start_and_drop(sample)
            middle = k.let(minimum(maximum(start, first), end))
            for row in k.loop(middle, first):
                _copy_row(k, output, (sample, head, row), past, row + drop)
            for row in k.loop(end, middle):
                _clear_row(k, output, (sample, head, row))

        for sample, block in k.parallel(batch, greatest(ceil_div(count, _NEW_ROWS), 1)):
            start, _ = start_and_drop(sample)
            first = block * _NEW_ROWS
            end = k.let(minimum(minimum(first + _NEW_ROWS, count), output.shape[2] - start))
            for head in k.loop(heads):
                for row in k.loop(end, first):
                    _copy_row(k, output, (sample, head, start + row), new, row)
                with k.when(equal(block, 0)):
                    for row in k.loop(self.total, k.let(maximum(start + count, copied))):
                        _clear_row(k, output, (sample, head, row))


@dataclass(frozen=True)
class LatestRows(Op):
    """What a window-sized cache keeps. Inputs: the tokens, (batch, heads, length, size), and how many of each sample's
    oldest are dropped, (batch, 1, 1, 1). If the output reaches beyond the tokens, it repeats the last.
    """

    kind: ClassVar[str] = "latest_rows"

    rows: Dim
    # These two change no element. They tell a caller what kind of cache it is.
    window: int
    missing: Dim  # how many earlier tokens the past of this run no longer holds, at most

    def define(self, *inputs: Tensor) -> Tensor:
        tokens, drops = inputs
        require(tokens.rank == 4 and drops.dtype == INT64, f"{drops.type} cannot count rows of {tokens.type}")
        batch, heads, length, size = tokens.shape
        require_equal(drops.shape, (batch, 1, 1, 1), f"{drops.type} has no count for each of {batch} samples")
        require_source(length, self.rows, f"{tokens.type} has no rows")

        def element(i: Indices) -> Expr:
            sample, head, row, column = i
            drop = clamp(cast(drops[sample, 0, 0, 0], INDEX), 0, length)
            return tokens[sample, head, minimum(row + drop, length - 1), column]

        return compute((batch, heads, self.rows, size), element, self.kind)


def _copy_row(k: KernelBuilder, output: View, row: tuple[Index, Index, Index], source: View, source_row: Index) -> None:
    sample, head, _ = row
    for run in k.tiles(output.shape[3], _RUN):
        values = source.load((sample, head, source_row, run.start), 3, run.size)
        k.store(output.at(*row, run.start), with_lanes(values, run.size), output.strides[3])


def _clear_row(k: KernelBuilder, output: View, row: tuple[Index, Index, Index]) -> None:
    zero = constant(0, output.start.dtype)
    for run in k.tiles(output.shape[3], _RUN):
        k.store(output.at(*row, run.start), with_lanes(zero, run.size), output.strides[3])
