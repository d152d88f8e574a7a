"""The tiled product behind matrices and convolutions on a GPU.

An operator describes itself as a batch of products, with `ProductSize` and `Matrices`. `GpuProduct` does the rest.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import gcd, prod
from operator import add
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import BOOL
from strop.ir.expr import Expr, constant, fma, lane, minimum, ravel, where, with_lanes
from strop.ir.loops import Array, Packing, Pointer, Register, View, ceil_div, dense_strides, round_up
from strop.ir.tensor import Shape
from strop.targets import Target
from strop.templates import fitted
from strop.templates.gpu import base
from strop.templates.gpu.base import WIDEST_LOAD, GpuTemplate, gpu_of
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.register_tile import RegisterTile
from strop.templates.template import Workload, knob
from strop.templates.vectors import next_power_of_two

Batch: TypeAlias = Sequence[Expr]  # the index of one product
Reader: TypeAlias = Callable[[Expr, int], Expr]  # loads some lanes from a position
RowReader: TypeAlias = Callable[[Expr], Reader]  # for each run of one row, a reader along its steps

_BANK_PADDING = 4  # elements after each row of local memory, so that a column lies in different banks
_UNROLL = 4
_MOST_LANES = 16
_CPU_REGISTERS = 15  # that hold a tile and its weights, where a processor runs the kernel
_RESULTS_A_UNIT = 4096  # a product with fewer leaves threads idle, so its depth may be split
_LEAST_PIECE_FLOPS = 128  # for each result, in one piece of a split depth


class ProductSize(NamedTuple):
    """The depth is `runs` of `run` steps, such as taps of channels. A row's inputs for one run lie evenly spaced."""

    batch: Shape
    rows: int
    runs: int
    run: int
    columns: int
    run_is_contiguous: bool
    addressing: int  # instructions that find a run

    @property
    def depth(self) -> int:
        return self.runs * self.run


class Matrices(ABC):
    """How an operator's products read their operands and store their results."""

    @abstractmethod
    def left(self, batch: Batch, row: Expr) -> RowReader:
        """Return the reader of one row of the left matrix."""

    @abstractmethod
    def right(self, batch: Batch, panel: Expr, step: Expr, column: Expr, lanes: int) -> Expr:
        """Load from the right matrix. `column` counts from the panel's first; beyond the last, any value will do."""

    @abstractmethod
    def finish(self, batch: Batch, row: Expr, column: Expr, value: Expr) -> None:
        """Apply the epilogue to a vector of results, and store it."""


def in_panels(matrices: Array, width: int) -> Array:
    """Rearrange (matrix, depth, column) as (matrix, panel, depth, column in the panel)."""
    padded = np.pad(matrices, [(0, 0), (0, 0), (0, -matrices.shape[-1] % width)])
    return np.ascontiguousarray(padded.reshape(*matrices.shape[:2], -1, width).transpose(0, 2, 1, 3))


def packed_panels(
    k: KernelBuilder,
    io: Operands,
    pack: Callable[..., Array],
    settings: tuple[Hashable, ...],
    matrices: int,
    size: ProductSize,
    width: int,
) -> View:
    """Return a view of the weights after `pack(weights, *settings, width)`, which must end with `in_panels`."""
    shape = (matrices, ceil_div(size.columns, width), size.depth, width)
    packing = Packing(pack, (*settings, width), prod(shape), io.variant.inputs[1].dtype)
    return View(k.packed(1, packing), shape, dense_strides(shape))


def _tiles(workload: Workload) -> list[RegisterTile]:
    rows = (1, 2, 4, 6, 8) if gpu_of(workload.target).is_cpu else (1, 2, 4, 8)
    return [RegisterTile(count, vectors) for vectors in (1, 2) for count in rows]


def _group_shapes(workload: Workload) -> list[tuple[int, int]]:
    shapes = [(1, 32), (4, 8), (8, 4), (4, 16), (8, 8), (16, 4), (8, 16), (16, 8), (32, 4), (16, 16), (32, 8)]
    if gpu_of(workload.target).is_cpu:
        return [(4, 1), (8, 1), (32, 1), *shapes]
    return shapes


def _splits(workload: Workload) -> list[int]:
    results = workload.task.output.size
    to_fill_device = gpu_of(workload.target).units * _RESULTS_A_UNIT // results
    worth_a_piece = workload.task.flops // results // _LEAST_PIECE_FLOPS
    return base.sizes_covering(min(to_fill_device, worth_a_piece), among=(1, 2, 4, 8, 16, 32))


@dataclass(frozen=True)
class GpuProduct(GpuTemplate, ABC):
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
    def product_size(cls, variant: Variant) -> ProductSize: ...

    @abstractmethod
    def matrices(self, k: KernelBuilder, io: Operands) -> Matrices: ...

    @property
    def height(self) -> int:
        """The rows of one work-group."""
        return self.tile.rows * self.group[0]

    @property
    def width(self) -> int:
        """The columns of one work-group."""
        return self.lanes * self.tile.vectors * self.group[1]

    @property
    def pitch(self) -> int:
        """The elements from one step's inputs to the next's, in local memory."""
        return round_up(self.height, WIDEST_LOAD) + _BANK_PADDING

    def _clamped(self, variant: Variant, target: Target) -> Self:
        """Return the schedule with no knob larger than the problem or the device allows."""
        size = self.product_size(variant)
        gpu = gpu_of(target)
        lanes = min(base.previous_power_of_two(self.lanes), next_power_of_two(size.columns), _MOST_LANES)
        tile = RegisterTile(min(self.tile.rows, size.rows), min(self.tile.vectors, ceil_div(size.columns, lanes)))
        across = min(self.group[1], next_power_of_two(ceil_div(size.columns, lanes * tile.vectors)), gpu.most_threads)
        down = min(self.group[0], next_power_of_two(ceil_div(size.rows, tile.rows)), gpu.most_threads // across)
        clamped = replace(self, lanes=lanes, tile=tile, group=(down, across))

        fitting_steps = gpu.local_bytes // variant.inputs[0].dtype.nbytes(clamped.pitch + clamped.width)
        stage = min(self.stage, fitting_steps, round_up(size.depth, WIDEST_LOAD))
        stage -= stage % WIDEST_LOAD
        stages = ceil_div(size.depth, stage) if stage else 1
        stages_a_piece = ceil_div(stages, self.split)
        return replace(clamped, stage=stage, split=ceil_div(stages, stages_a_piece))

    def code_key(self, workload: Workload) -> Hashable:
        return self._clamped(workload.variant, workload.target)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        schedule = self._clamped(io.variant, io.target)
        size = self.product_size(io.variant)
        kernel = _GpuProductKernel(k, io, schedule, size)
        k.group_size = prod(schedule.group)
        for (*batch, piece, block, panel), thread in k.work_groups(*schedule._group_grid(size)):
            kernel.compute_tile(_GroupPlace(batch, piece, block, panel), thread)
        k.group_size = base.group_within(base.USUAL_GROUP, io.target)
        if schedule.split > 1:
            kernel.add_pieces()

    def _group_grid(self, size: ProductSize) -> Shape:
        return (*size.batch, self.split, ceil_div(size.rows, self.height), ceil_div(size.columns, self.width))

    def traits(self, workload: Workload) -> dict[str, float]:
        schedule = self._clamped(workload.variant, workload.target)
        size = self.product_size(workload.variant)
        return {
            "accumulators": prod(schedule.tile) * schedule.lanes,
            "row_fill": size.rows / round_up(size.rows, schedule.height),
            "column_fill": size.columns / round_up(size.columns, schedule.width),
            "groups_a_unit": prod(schedule._group_grid(size)) / gpu_of(workload.target).units,
            "group_threads": prod(schedule.group),
        }

    def estimate(self, workload: Workload) -> float:
        return self._clamped(workload.variant, workload.target)._cycles(workload)

    def _cycles(self, workload: Workload) -> float:
        variant = workload.variant
        target = workload.target
        size = self.product_size(variant)
        steps = round_up(ceil_div(size.depth, self.split), self.stage or 1)
        each = steps * self._step_instructions(size, target) + fitted.GPU_PRODUCT_START
        each += prod(self.tile) * self.lanes * (epilogue_cycles(variant) + 1)
        waits = steps / (self.stage or _UNROLL)

        grid = self._group_grid(size)
        *_, blocks, panels = grid
        group_reads = prod(size.batch) * size.depth * (size.rows * panels + size.columns * blocks)
        moved = sum(prod(x.shape) for x in (*variant.inputs, variant.output)) + group_reads * fitted.GPU_PRODUCT_REREAD
        cycles = base.stage_cycles(target, prod(grid), prod(self.group), each, moved * workload.element_bytes, waits)
        if self.split > 1:
            results = workload.task.output.size
            groups = ceil_div(results, base.USUAL_GROUP * self.lanes)
            partial_bytes = self.split * results * workload.element_bytes
            adding = self.split * fitted.GPU_PARTIAL_SUM
            cycles += base.stage_cycles(target, groups, base.USUAL_GROUP, adding, partial_bytes)
        return cycles

    def _step_instructions(self, size: ProductSize, target: Target) -> float:
        """Return one thread's instructions for one step of the sum."""
        gpu = gpu_of(target)
        rows, vectors = self.tile
        has_cpu_vectors = gpu.vector_lanes > 1
        products: float = rows * vectors * base.instructions(self.lanes, target)
        if has_cpu_vectors:
            spilled = max(products + vectors - _CPU_REGISTERS, 0)
            products = max(products, fitted.GPU_ON_CPU_LEAST_STEP) + spilled * fitted.GPU_ON_CPU_SPILL
        weight_loads = vectors * ceil_div(self.lanes, max(gpu.vector_lanes, WIDEST_LOAD))

        if not self.stage:
            one_load = fitted.GPU_ON_CPU_LOAD if has_cpu_vectors else fitted.GPU_MEMORY_ACCESS
            if not gpu.is_cpu:
                one_load *= 1 + fitted.GPU_SCATTERED_OVERHEAD
            return products + (rows + weight_loads) * one_load + rows * size.addressing / size.run

        access = 1 if has_cpu_vectors else fitted.GPU_MEMORY_ACCESS
        group_loading = self.height * (access + size.addressing / WIDEST_LOAD) + self.width / self.lanes * access
        staging = group_loading / prod(self.group) + 2 * fitted.GPU_BARRIER / self.stage
        if gpu.is_cpu:  # it saves and restores the sums at each barrier
            return 2 * (products + rows / 2 + weight_loads + staging)
        local_pairs = ceil_div(rows, 2) + vectors * ceil_div(self.lanes, 2)
        return products + local_pairs * fitted.GPU_LOCAL_ACCESS + 2 * staging


class _GroupPlace(NamedTuple):
    """What one work-group computes."""

    batch: Batch
    piece: Expr  # of the depth
    block: Expr  # of rows
    panel: Expr  # of columns


class _StepOperands(NamedTuple):
    """What one thread multiplies in one step of the sum."""

    inputs: list[Expr]  # one for each of its rows
    weights: Reader  # along the work-group's columns


class _GpuProductKernel:
    """Emits one thread's code. Rows and columns count from its work-group's first, unless named `..._in_matrix`."""

    def __init__(self, k: KernelBuilder, io: Operands, schedule: GpuProduct, size: ProductSize) -> None:
        self.k = k
        self.schedule = schedule
        self.size = size
        self.lanes = schedule.lanes
        self.input_type = io.variant.inputs[0].dtype
        self.sum_type = io.variant.task.output.dtype
        self.matrices = schedule.matrices(k, io)
        shape = (schedule.split, prod(size.batch), size.rows, round_up(size.columns, self.lanes))
        partials = k.scratch("partials", prod(shape) if schedule.split > 1 else 0, "shared", self.sum_type)
        self.partials = View(partials, shape, dense_strides(shape))

    def compute_tile(self, place: _GroupPlace, thread: Expr) -> None:
        """A thread's rows are neighbours. Its vectors alternate with those of the other threads."""
        k = self.k
        tile = self.schedule.tile
        threads_across = self.schedule.group[1]
        first_row = k.let(thread // threads_across, "top") * tile.rows
        first_vector = k.let(thread % threads_across, "left")
        rows = [first_row + row for row in range(tile.rows)]
        columns = [(first_vector + vector * threads_across) * self.lanes for vector in range(tile.vectors)]
        zero = with_lanes(constant(0, self.sum_type), self.lanes)
        sums = [[k.register(zero) for _ in columns] for _ in rows]

        steps = self._staged_steps(place, thread, rows) if self.schedule.stage else self._direct_steps(place, rows)
        for step in steps:
            weights = [k.let(step.weights(column, self.lanes), "w") for column in columns]
            for value, registers in zip(step.inputs, sums):
                for register, weight in zip(registers, weights):
                    k.assign(register, fma(value, weight, register))

        for row, registers in zip(rows, sums):
            for column, total in zip(columns, registers):
                self._store(place, row, column, total)

    def _row_reader(self, place: _GroupPlace, row: Expr) -> RowReader:
        """The last row stands in for any beyond it."""
        row_in_matrix = minimum(place.block * self.schedule.height + row, self.size.rows - 1)
        return self.matrices.left(place.batch, self.k.let(row_in_matrix, "row"))

    def _direct_steps(self, place: _GroupPlace, rows: Sequence[Expr]) -> Iterator[_StepOperands]:
        """Loop over the sum, with each thread reading the matrices for itself."""
        row_readers = [self._row_reader(place, row) for row in rows]
        for run in self.k.loop(self.size.runs, name="run"):
            readers = [row_reader(run) for row_reader in row_readers]
            for steps in self.k.tiles(self.size.run, _UNROLL, name="step"):
                for step in steps.indices():
                    weights = partial(self.matrices.right, place.batch, place.panel, run * self.size.run + step)
                    yield _StepOperands([read(step, 1) for read in readers], weights)

    def _staged_steps(self, place: _GroupPlace, thread: Expr, rows: Sequence[Expr]) -> Iterator[_StepOperands]:
        """Loop over one piece of the sum, with the threads copying `stage` steps at a time into local memory."""
        k = self.k
        schedule = self.schedule
        stages = ceil_div(ceil_div(self.size.depth, schedule.stage), schedule.split)
        inputs = k.local("inputs", schedule.stage * schedule.pitch, self.input_type)  # (step, row)
        weights = k.local("weights", schedule.stage * schedule.width, self.input_type)  # (step, column)
        rows_a_load = gcd(len(rows), WIDEST_LOAD)

        for number in k.loop(stages, name="stage"):
            first_step = k.let((place.piece * stages + number) * schedule.stage, "first")
            self._stage_inputs(place, thread, first_step, inputs)
            self._stage_weights(place, thread, first_step, weights)
            k.barrier()
            for steps in k.tiles(schedule.stage, _UNROLL, name="step"):
                for step in steps.indices():
                    step_inputs = inputs + step * schedule.pitch
                    step_weights = weights + step * schedule.width
                    vectors = [k.let((step_inputs + row).load(rows_a_load), "x") for row in rows[::rows_a_load]]
                    values = [lane(vector, offset) for vector in vectors for offset in range(rows_a_load)]
                    yield _StepOperands(values, lambda column, lanes: (step_weights + column).load(lanes))
            k.barrier()

    def _stage_inputs(self, place: _GroupPlace, thread: Expr, first_step: Expr, inputs: Pointer) -> None:
        run = self.size.run
        steps_a_load = WIDEST_LOAD if self.size.run_is_contiguous and run % WIDEST_LOAD == 0 else 1
        loads_a_row = self.schedule.stage // steps_a_load
        for load in self.k.dealt(self.schedule.height * loads_a_row, thread):
            row = load // loads_a_row
            step = load % loads_a_row * steps_a_load
            readable = self._readable_step(first_step + step, steps_a_load)
            read_run = self._row_reader(place, row)(readable // run)
            values = self._zero_past_depth(first_step + step, read_run(readable % run, steps_a_load))
            for offset in range(steps_a_load):
                self.k.store(inputs + (step + offset) * self.schedule.pitch + row, lane(values, offset))

    def _stage_weights(self, place: _GroupPlace, thread: Expr, first_step: Expr, weights: Pointer) -> None:
        loads_a_step = self.schedule.width // self.lanes
        for load in self.k.dealt(self.schedule.stage * loads_a_step, thread):
            step = first_step + load // loads_a_step
            column = load % loads_a_step * self.lanes
            values = self.matrices.right(place.batch, place.panel, self._readable_step(step, 1), column, self.lanes)
            self.k.store(weights + load * self.lanes, self._zero_past_depth(step, values))

    def _readable_step(self, step: Expr, count: int) -> Expr:
        """Return the nearest step from which `count` steps are inside the matrices."""
        return self.k.let(minimum(step, self.size.depth - count), "step")

    def _zero_past_depth(self, step: Expr, values: Expr) -> Expr:
        return self.k.let(with_lanes(where(step < self.size.depth, values, 0), values.lanes))

    def _store(self, place: _GroupPlace, row: Expr, column: Expr, total: Register) -> None:
        size = self.size
        row_in_matrix = place.block * self.schedule.height + row
        column_in_matrix = place.panel * self.schedule.width + column
        with self.k.when((row_in_matrix < size.rows) & (column_in_matrix < size.columns)):
            if self.schedule.split > 1:
                matrix = ravel(place.batch, size.batch)
                self.k.store(self.partials.at(place.piece, matrix, row_in_matrix, column_in_matrix), total)
            else:
                self._finish(place.batch, row_in_matrix, column_in_matrix, total)

    def add_pieces(self) -> None:
        """Emit the stage that adds the partial sums of a split depth, and finishes them."""
        size = self.size
        for *batch, row, vector in self.k.parallel(*size.batch, size.rows, ceil_div(size.columns, self.lanes)):
            matrix = ravel(batch, size.batch)
            column = vector * self.lanes
            pieces = [self.partials.at(piece, matrix, row, column) for piece in range(self.schedule.split)]
            total = reduce(add, [piece.load(self.lanes) for piece in pieces])
            self._finish(batch, row, column, self.k.let(total))

    def _finish(self, batch: Batch, row_in_matrix: Expr, column_in_matrix: Expr, value: Expr) -> None:
        """A shorter last vector gets code of its own."""
        last_lanes = self.size.columns % value.lanes
        whole_columns = self.size.columns - last_lanes
        if whole_columns:
            with self.k.when(column_in_matrix < whole_columns if last_lanes else constant(1, BOOL)):
                self.matrices.finish(batch, row_in_matrix, column_in_matrix, value)
        if last_lanes:
            with self.k.when(column_in_matrix >= whole_columns):
                self.matrices.finish(batch, row_in_matrix, constant(whole_columns), with_lanes(value, last_lanes))
