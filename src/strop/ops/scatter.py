"""Writing to places that data names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import BOOL, INT64
from strop.ir.expr import Expr, Index, constant, with_lanes
from strop.ir.loops import Array, View, ceil_div
from strop.ir.sizes import equals, is_open, least, maybe, nominal, range_of, surely
from strop.ir.tensor import Indices, Shape, Tensor, placeholder
from strop.ops.base import require, require_one_type
from strop.ops.elementwise import FUNCTIONS
from strop.ops.indexing import data_index
from strop.ops.procedure import Procedure

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_RUN = 16  # elements moved at once: a cache line of float32
_ITEM = 1024  # elements that one work item moves for each index. With fewer, it would hop through memory


@dataclass(frozen=True)
class Scatter(Procedure):
    """Inputs: x, which broadcasts to `shape`; indices, which broadcast to the updates; and the updates.

    The output is x, with each update moved along `axis` to its index. Those that meet are applied in order.
    """

    kind: ClassVar[str] = "scatter"

    shape: Shape
    axis: int
    reduction: Reduction = "none"

    def define(self, *inputs: Tensor) -> Tensor:
        x, indices, updates = inputs
        require_one_type((x, updates))
        _require_fill(x.shape, self.shape, f"{x.type} does not fill {list(self.shape)}")
        _require_fill(indices.shape, updates.shape, f"the indices {indices.type} do not fit the updates {updates.type}")
        problem = f"the updates {updates.type} do not fit shape {list(self.shape)}"
        require(0 <= self.axis < updates.rank == len(self.shape), problem)
        for axis, (count, size) in enumerate(zip(updates.shape, self.shape)):
            # Along `axis` there may be any number of updates, if there is a place for them.
            require((least(updates.type.size, 1) if axis == self.axis else count) <= size, problem)
        return placeholder(self.shape, x.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        x, indices, updates = arrays
        result = np.broadcast_to(x, self.shape).copy()
        extent = self.shape[self.axis]
        places: list[Array] = list(np.indices(updates.shape, sparse=True))
        indices = np.broadcast_to(indices, updates.shape).astype(INT64).clip(-extent, extent - 1)
        places[self.axis] = np.where(indices < 0, indices + extent, indices)
        if self.reduction == "none":
            result[tuple(places)] = updates
        else:
            with np.errstate(all="ignore"):
                _UFUNCS[self.reduction].at(result, tuple(places), updates)
        return result

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        x, indices, updates = inputs
        x = _broadcast(x, self.shape)
        indices = _broadcast(indices, updates.shape)
        # Fixed shapes keep the code that was released. Its small work items suit GPUs.
        item_size = _ITEM if any(map(is_open, (*self.shape, *updates.shape))) else _RUN
        for block in _blocks(k, self.shape, _inside_out(output, range(len(self.shape))), item_size):
            for at, lanes in block.runs(k):
                k.store(output.at(*at), with_lanes(x.load(at, block.along, lanes), lanes), output.strides[block.along])
        if 0 in updates.shape:
            return

        # One work item has all the updates that can meet. Those that share an index move together.
        axis = self.axis
        count = updates.shape[self.axis]
        lines = (*updates.shape[:axis], 1, *updates.shape[axis + 1 :])
        sharing = [other for other, size in enumerate(lines) if maybe(size > 1) and not indices.strides[other]]
        for block in _blocks(k, lines, _inside_out(output, sharing or [axis]), item_size):
            along = block.along
            for number in k.loop(count):
                corner = (*block.corner[:axis], number, *block.corner[axis + 1 :])
                index = k.let(data_index(indices.at(*corner).load(), self.shape[axis]))
                for line, lanes in block.runs(k):
                    source = (*line[:axis], number, *line[axis + 1 :])
                    at = (*line[:axis], index, *line[axis + 1 :])
                    value = self._combine(output.load(at, along, lanes), updates.load(source, along, lanes))
                    k.store(output.at(*at), k.let(value), output.strides[along])

    def _combine(self, old: Expr, update: Expr) -> Expr:
        if self.reduction == "none":
            return update
        if old.dtype == BOOL:
            return old | update if self.reduction in ("add", "max") else old & update
        return FUNCTIONS[self.reduction](old, update)


def _require_fill(shape: Shape, whole: Shape, problem: str) -> None:
    """Require that `shape` broadcasts to `whole`. Only the number 1 does: an open size must be equal."""
    require(len(shape) <= len(whole), problem)
    for size, whole_size in zip(reversed(shape), reversed(whole)):
        require(size == 1 or equals(size, whole_size), problem)


def _broadcast(view: View, shape: Shape) -> View:
    return View(view.start, shape, (0,) * (len(shape) - len(view.shape)) + view.strides)


def _inside_out(view: View, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: (view.shape[axis] == 1, abs(nominal(view.strides[axis]))))


@dataclass(frozen=True)
class _Block:
    """The elements of one work item."""

    corner: Indices
    extents: dict[int, Index]  # by axis, the innermost first. Along the other axes there is one element

    @property
    def along(self) -> int:
        return next(iter(self.extents))

    def runs(self, k: KernelBuilder) -> Iterator[tuple[Indices, int]]:
        """Loop over the block. Yield the first index and the length of each short run along its innermost axis."""
        outer = list(self.extents)[:0:-1]
        for offsets in k.grid([self.extents[axis] for axis in outer]):
            for run in k.tiles(self.extents[self.along], _RUN):
                moves = {**dict(zip(outer, offsets)), self.along: run.start}
                yield tuple(at + moves.get(axis, 0) for axis, at in enumerate(self.corner)), run.size


def _blocks(k: KernelBuilder, shape: Shape, axes: Sequence[int], size: int) -> Iterator[_Block]:
    """Emit a parallel loop over `shape`, in blocks of up to `size` elements. They extend along the first of `axes`."""
    whole: dict[int, Index] = {}
    for cut in axes:
        if size <= _RUN or cut == axes[-1] or not surely(shape[cut] > 0) or not surely(2 * shape[cut] <= size):
            break
        whole[cut] = shape[cut]
        size //= range_of(shape[cut])[1]
    others = [axis for axis in range(len(shape)) if axis != cut and axis not in whole]
    for *index, number in k.parallel(*(shape[axis] for axis in others), ceil_div(shape[cut], size)):
        for piece in k.piece(shape[cut], size, number):
            starts = {**dict(zip(others, index)), cut: piece.start}
            corner = tuple(starts.get(axis, constant(0)) for axis in range(len(shape)))
            yield _Block(corner, {**whole, cut: piece.size})
