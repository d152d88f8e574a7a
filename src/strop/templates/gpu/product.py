"""The tiled product behind matrices and convolutions on a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd, prod
from operator import add
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import FLOAT, Expr, constant, fma, lane, minimum, ravel, where, with_lanes
from strop.ir.loops import Array, Packing, Register, View, ceil_div, dense_strides, round_up
from strop.ir.tensor import Shape
from strop.targets import Target
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuSchedule, gpu_of
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.register_tile import RegisterTile
from strop.templates.template import Workload, knob

Batch: TypeAlias = Sequence[Expr]
Reader: TypeAlias = Callable[[Expr, int], Expr]  # some lanes from a position
Sums: TypeAlias = list[list[Register]]

_PADDING = 4  # floats after each row of local memory, so that a column lies in different banks
_UNROLL = 4


class Extents(NamedTuple):
    """The depth is `runs` of `run` steps. A row's inputs for one run lie evenly spaced."""

    batch: Shape
    rows: int
    runs: int
    run: int
    columns: int
    is_contiguous: bool  # a run
    addressing: int  # instructions that find a run

    @property
    def depth(self) -> int:
        return self.runs * self.run


class Matrices(ABC):
    """An operator as a batch of products."""

    @abstractmethod
    def left(self, batch: Batch, row: Expr) -> Callable[[Expr], Reader]:
        """For each run of a row, its values."""

    @abstractmethod
    def right(self, batch: Batch, panel: Expr) -> Callable[[Expr], Reader]:
        """For each step, the values of a panel's columns. Those beyond the last may be anything."""

    @abstractmethod
    def finish(self, batch: Batch, row: Expr, column: Expr, value: Expr) -> None: ...


def in_panels(matrices: Array, width: int) -> Array:
    """(matrix, depth, column) as (matrix, panel, depth, column in the panel)."""
    padded = np.pad(matrices, [(0, 0), (0, 0), (0, -matrices.shape[-1] % width)])
    return np.ascontiguousarray(padded.reshape(*matrices.shape[:2], -1, width).transpose(0, 2, 1, 3))


def packed_panels(
    k: KernelBuilder,
    function: Callable[..., Array],
    settings: tuple[Hashable, ...],
    matrices: int,
    size: Extents,
    width: int,
) -> View:
    shape = (matrices, ceil_div(size.columns, width), size.depth, width)
    return View(k.packed(1, Packing(function, (*settings, width), prod(shape))), shape, dense_strides(shape))


def _tiles(workload: Workload) -> list[RegisterTile]:
    rows = (1, 2, 4, 6, 8) if gpu_of(workload.target).is_cpu else (1, 2, 4, 8)
    return [RegisterTile(count, vectors) for vectors in (1, 2) for count in rows]


def _group_shapes(workload: Workload) -> list[tuple[int, int]]:
    shapes = [(1, 32), (4, 8), (8, 4), (4, 16), (8, 8), (16, 4), (8, 16), (16, 8), (32, 4), (16, 16), (32, 8)]
    return [*[(4, 1), (8, 1), (32, 1)] * gpu_of(workload.target).is_cpu, *shapes]


def _splits(workload: Workload) -> list[int]:
    task = workload.task
    idle = 8 * gpu_of(workload.target).units * 512 // max(task.output.size, 1)
    return base.powers_of_two(1, min(idle, task.flops // task.output.size // 128), among=(1, 2, 4, 8, 16, 32))


@dataclass(frozen=True)
class GpuProduct(GpuSchedule, ABC):
    """A tiled product. Each thread sums a tile in registers, and a work-group shares its operands in local memory.

    for each matrix, piece of the depth, block of rows and panel of columns (work-groups):
        for each stage of the piece: load both operands together, wait, multiply, wait
        finish and store; or, with several pieces, store partial sums that a second kernel adds and finishes
    """

    stage: int = knob([0, 8, 16, 32], "steps of the sum held in local memory; with 0, threads read for themselves", 0)
    lanes: int = knob(base.vector_widths, "columns in one vector")
    tile: RegisterTile = knob(_tiles, "rows x vectors of columns that one thread holds in registers")
    group: tuple[int, int] = knob(_group_shapes, "threads of a work-group, along the rows x along the columns")
    split: int = knob(_splits, "pieces of the depth that work-groups take side by side, if it is staged")

    @classmethod
    @abstractmethod
    def extents(cls, variant: Variant) -> Extents: ...

    @abstractmethod
    def matrices(self, k: KernelBuilder, io: Operands) -> Matrices: ...

    @property
    def height(self) -> int:
        return self.tile.rows * self.group[0]

    @property
    def width(self) -> int:
        return self.lanes * self.tile.vectors * self.group[1]

    @property
    def _pitch(self) -> int:
        """Floats from one step's inputs to the next's, in local memory."""
        return round_up(self.height, 4) + _PADDING

    def _fitted(self, variant: Variant, target: Target) -> Self:
        """No larger than the problem or the device."""
        size, gpu, (down, across) = self.extents(variant), gpu_of(target), self.group
        lanes = min(1 << self.lanes.bit_length() - 1, 1 << (size.columns - 1).bit_length(), 16)
        tile = RegisterTile(min(self.tile.rows, size.rows), min(self.tile.vectors, ceil_div(size.columns, lanes)))
        across = min(across, 1 << (ceil_div(size.columns, lanes * tile.vectors) - 1).bit_length(), gpu.most_threads)
        down = min(down, 1 << (ceil_div(size.rows, tile.rows) - 1).bit_length(), gpu.most_threads // across)
        fitted = replace(self, lanes=lanes, tile=tile, group=(down, across))
        room = gpu.local_bytes // (4 * (fitted._pitch + fitted.width))
        stage = min(self.stage, room, round_up(size.depth, 4)) // 4 * 4
        stages = ceil_div(size.depth, stage) if stage else 1
        return replace(fitted, stage=stage, split=ceil_div(stages, ceil_div(stages, self.split)))

    def essence(self, workload: Workload) -> Hashable:
        return self._fitted(workload.variant, workload.target)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        self._fitted(io.variant, io.target)._emit(k, io)

    def _emit(self, k: KernelBuilder, io: Operands) -> None:
        size, matrices, lanes, across = self.extents(io.variant), self.matrices(k, io), self.lanes, self.group[1]
        shape = (self.split, prod(size.batch), size.rows, round_up(size.columns, lanes))
        partials = View(k.scratch("partials", prod(shape) * (self.split > 1), "shared"), shape, dense_strides(shape))

        k.group_size = prod(self.group)
        counts = (*size.batch, self.split, ceil_div(size.rows, self.height), ceil_div(size.columns, self.width))
        for (*batch, piece, block, panel), thread in k.work_groups(*counts):
            top, left = k.let(thread // across, "top") * self.tile.rows, k.let(thread % across, "left")
            rows = [top + row for row in range(self.tile.rows)]  # within the work-group's, as are the columns
            columns = [(left + vector * across) * lanes for vector in range(self.tile.vectors)]
            sums = [[k.register(with_lanes(constant(0, FLOAT), lanes)) for _ in columns] for _ in rows]

            def row_at(row: Expr) -> Callable[[Expr], Reader]:
                return matrices.left(batch, k.let(minimum(block * self.height + row, size.rows - 1), "row"))

            if self.stage:
                steps = self._staged(k, size, row_at, matrices.right(batch, panel), piece, thread, rows)
            else:
                steps = _direct(k, size, list(map(row_at, rows)), matrices.right(batch, panel))
            for inputs, right in steps:
                weights = [k.let(right(column, lanes), "w") for column in columns]
                for value, registers in zip(inputs, sums):
                    for register, factor in zip(registers, weights):
                        k.assign(register, fma(value, factor, register))

            for row, registers in zip((block * self.height + row for row in rows), sums):
                for column, total in zip((panel * self.width + column for column in columns), registers):
                    with k.when((row < size.rows) & (column < size.columns)):
                        if self.split > 1:
                            k.store(partials.at(piece, ravel(batch, size.batch), row, column), total)
                        else:
                            _finish(k, matrices, size, batch, row, column, total)

        k.group_size = base.group_within(base.USUAL_GROUP, io.target)
        for *batch, row, vector in k.parallel(*size.batch, size.rows, shape[-1] // lanes * (self.split > 1)):
            parts = (partials.at(at, ravel(batch, size.batch), row, vector * lanes) for at in range(self.split))
            _finish(k, matrices, size, batch, row, vector * lanes, k.let(reduce(add, (p.load(lanes) for p in parts))))

    def _staged(
        self,
        k: KernelBuilder,
        size: Extents,
        row_at: Callable[[Expr], Callable[[Expr], Reader]],
        right: Callable[[Expr], Reader],
        piece: Expr,
        thread: Expr,
        rows: Sequence[Expr],
    ) -> Iterator[tuple[list[Expr], Reader]]:
        """For each step, this thread's inputs and a reader of the weights. Steps past the depth are zeros."""
        stage, height, width, lanes = self.stage, self.height, self.width, self.lanes
        pitch, stages = self._pitch, ceil_div(ceil_div(size.depth, stage), self.split)
        inputs, weights = k.local("inputs", stage * pitch), k.local("weights", stage * width)
        along = 4 if size.is_contiguous and not size.run % 4 else 1
        together = gcd(len(rows), 4)

        def unless_past(step: Expr, count: int, read: Callable[[Expr], Expr]) -> Expr:
            within = k.let(minimum(step, size.depth - count), "step")
            value = read(within)
            return k.let(with_lanes(where(step < size.depth, value, 0), value.lanes))

        for number in k.loop(stages, name="stage"):
            first = k.let((piece * stages + number) * stage, "first")
            for load in k.dealt(height * stage // along, thread):
                row, step = load // (stage // along), load % (stage // along) * along
                values = unless_past(first + step, along, lambda at: row_at(row)(at // size.run)(at % size.run, along))
                for offset in range(along):
                    k.store(inputs + (step + offset) * pitch + row, lane(values, offset))
            for load in k.dealt(stage * width // lanes, thread):
                step, column = load // (width // lanes), load % (width // lanes) * lanes
                k.store(weights + load * lanes, unless_past(first + step, 1, lambda at: right(at)(column, lanes)))
            k.barrier()
            for span in k.tiles(stage, _UNROLL, name="step"):
                for at in span.indices():
                    vectors = [k.let((inputs + at * pitch + row).load(together), "x") for row in rows[::together]]
                    own = [lane(vector, offset) for vector in vectors for offset in range(together)]
                    yield own, lambda column, count: (weights + at * width + column).load(count)
            k.barrier()

    def _groups(self, size: Extents) -> int:
        return prod(size.batch) * self.split * ceil_div(size.rows, self.height) * ceil_div(size.columns, self.width)

    def _step_cycles(self, size: Extents, target: Target) -> float:
        """One thread's instructions for one step of the sum."""
        gpu, (rows, vectors) = gpu_of(target), self.tile
        products = rows * vectors * base.instructions(self.lanes, target)
        loads = vectors * ceil_div(self.lanes, max(gpu.vector_lanes, 4))
        access = 1 if gpu.vector_lanes > 1 else base.MEMORY_ACCESS
        if gpu.vector_lanes > 1:  # the limits of a processor's registers, and of its latency
            products = max(products, 9) + 3 * max(products + vectors - 15, 0)
        if not self.stage:
            reading = 0.2 * (rows + loads) if gpu.vector_lanes > 1 else (rows + loads) * access
            reading *= 1 if gpu.is_cpu else base.SCATTERED
            return products + reading + rows * size.addressing / size.run
        shared = self.height * (access + size.addressing / 4) + self.width / self.lanes * access
        staging = shared / prod(self.group) + 2 * base.BARRIER / self.stage
        if gpu.is_cpu:  # it saves and restores the sums at each barrier
            return 2 * (products + rows / 2 + loads + staging)
        return products + base.LOCAL_ACCESS * (ceil_div(rows, 2) + vectors * ceil_div(self.lanes, 2)) + 2 * staging

    def estimate(self, workload: Workload) -> float:
        variant, target = workload.variant, workload.target
        own, size, results = self._fitted(variant, target), self.extents(variant), workload.task.output.size
        steps = round_up(ceil_div(size.depth, own.split), own.stage or 1)
        each = steps * own._step_cycles(size, target) + prod(own.tile) * own.lanes * (epilogue_cycles(variant) + 1) + 30
        blocks, panels = ceil_div(size.rows, own.height), ceil_div(size.columns, own.width)
        reread = prod(size.batch) * size.depth * (size.rows * panels + size.columns * blocks) / 4  # mostly from cache
        floats = sum(x.type.size for x in (*variant.inputs, variant.output)) + reread
        waits = steps / (own.stage or _UNROLL)
        cycles = base.stage_cycles(target, own._groups(size), prod(own.group), each, floats, waits)
        if own.split > 1:
            groups = ceil_div(results, base.USUAL_GROUP * own.lanes)
            cycles += base.stage_cycles(target, groups, base.USUAL_GROUP, 4 * own.split, own.split * results)
        return cycles

    def traits(self, workload: Workload) -> dict[str, float]:
        own, size = self._fitted(workload.variant, workload.target), self.extents(workload.variant)
        return {
            "accumulators": prod(own.tile) * own.lanes,
            "row_fill": size.rows / round_up(size.rows, own.height),
            "column_fill": size.columns / round_up(size.columns, own.width),
            "groups_a_unit": own._groups(size) / gpu_of(workload.target).units,
            "group_threads": prod(own.group),
        }


def _direct(
    k: KernelBuilder, size: Extents, rows: Sequence[Callable[[Expr], Reader]], right: Callable[[Expr], Reader]
) -> Iterator[tuple[list[Expr], Reader]]:
    for run in k.loop(size.runs, name="run"):
        readers = [row(run) for row in rows]
        for span in k.tiles(size.run, _UNROLL, name="step"):
            for at in span.indices():
                yield [read(at, 1) for read in readers], right(run * size.run + at)


def _finish(
    k: KernelBuilder, matrices: Matrices, size: Extents, batch: Batch, row: Expr, column: Expr, value: Expr
) -> None:
    whole = size.columns // value.lanes * value.lanes
    if whole:
        with k.when(column < whole if whole < size.columns else constant(1, "bool")):
            matrices.finish(batch, row, column, value)
    if whole < size.columns:
        with k.when(column >= whole):
            matrices.finish(batch, row, constant(whole), with_lanes(value, size.columns - whole))
