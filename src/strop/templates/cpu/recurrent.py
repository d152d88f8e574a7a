"""A recurrent layer whose steps are shared among the threads, by samples or by hidden units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import ClassVar, NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from strop.ir.expr import Expr, apply, cast, constant, equal, static, where, with_lanes
from strop.ir.loops import Array, Packing, Pointer, ScratchScope, View, ceil_div, dense_strides
from strop.ir.rewrite import rewrite, substitute
from strop.ir.sizes import is_open, least
from strop.ir.tensor import Read, Shape, Tensor, placeholder
from strop.ops import Op
from strop.ops.elementwise import FUNCTIONS
from strop.ops.quantization import parameters_for
from strop.ops.recurrent import Gru, IntegerLstm, Recurrent
from strop.targets.dots import Dot
from strop.targets.target import Target
from strop.templates import cost, fitted
from strop.templates.operands import Operands, has_plain_dot
from strop.templates.register_tile import (
    ENOUGH_ROWS,
    Panels,
    RegisterTile,
    Sums,
    line_elements,
    product_cycles,
    register_tiles,
)
from strop.templates.template import Template, Workload, knob
from strop.templates.value_range import Extremes
from strop.templates.vectors import SIDE_BY_SIDE

_UNROLL = 4
_MOST_VECTORS = 4  # in a tile of several samples
_ACTIVATION = 12  # cycles for one vector
_HANDOVER = 3000  # cycles in each step beside the barrier, while threads take one another's cache lines
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)  # of parts or groups
_LARGE_COUNTS = (24, 32, 48, 64)  # the same, where there are so many threads


def _batch_for_knobs(workload: Workload) -> int:
    """An open batch counts as a large one, since tall tiles and many parts cost a small one nothing."""
    batch = workload.task.output.shape[2]
    is_open_batch = is_open(workload.kernel_variant.output.shape[2])
    return max(batch, ENOUGH_ROWS if is_open_batch else 1)


def _dot(variant: Variant, target: Target) -> Dot:
    """Return the instruction that multiplies the state by the weights."""
    weights = variant.task.inputs[1].dtype
    return target.dot(UINT8 if weights == INT8 else weights, weights)


def _tiles(workload: Workload) -> list[RegisterTile]:
    batch = _batch_for_knobs(workload)
    hidden = workload.task.output.shape[3]
    columns = hidden if batch == 1 else min(hidden, _MOST_VECTORS * workload.target.lanes)
    dot = _dot(workload.variant, workload.target)
    tallest = {tile.vectors: tile.rows for tile in register_tiles(workload.target, batch, columns, dot)}
    return [RegisterTile(min(rows, ENOUGH_ROWS), vectors) for vectors, rows in tallest.items()]


class Split(NamedTuple):
    """These are one knob, since a search that changed one at a time would never trade groups for parts."""

    parts: int  # work items that share the batch
    groups: int  # work items that share the hidden units


def _splits(workload: Workload) -> list[Split]:
    vectors = ceil_div(workload.task.output.shape[3], workload.target.lanes)
    counts = [*_COUNTS, *(count for count in _LARGE_COUNTS if count <= workload.threads)]
    parts = [count for count in counts if count <= _batch_for_knobs(workload)]
    groups = [count for count in counts if count == 1 or 2 * count <= vectors]
    return [Split(part_count, group_count) for group_count in groups for part_count in parts]


@dataclass(frozen=True)
class SharedRecurrence(Template):
    """An RNN, GRU or LSTM. Samples never meet, so threads that share them need not wait for one another. Threads that
    share the hidden units wait after each step, but each reads only its own weights, which may then fit its cache.
    The samples of an `IntegerLstm` do meet, in the range of their states, so all its threads wait after each step.

    for each part of the batch (parallel, if there is one group of units):
        for each step, and each group of units (parallel, if there are several):
            for each panel of units, and each tile of samples:
                for each gate: multiply the state by the weights
                for each sample: compute the next state, finish and store
    """

    template: ClassVar[str] = "recurrent"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "samples x vectors of units held in registers")
    split: Split = knob(_splits, "parts of the batch x groups of hidden units, each pair of which is a work item")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, Recurrent) or variant.has_blocks:
            return False
        has_one_product = not isinstance(op, Gru) or op.linear_before_reset
        _, weights, initial, _, *own = variant.task.inputs
        widths = (weights.size, initial.shape[0], initial.shape[2], *(x.size for x in own))
        is_packable = variant.inputs[1].constant and (has_plain_dot(weights.dtype) or isinstance(op, IntegerLstm))
        return has_one_product and is_packable and not any(map(is_open, widths)) and variant.output.type.size != 0

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        layer = _IntegerLayer(k, io, self.tile) if isinstance(op, IntegerLstm) else _Layer(k, io, self.tile)
        steps, _, batch, _ = io.output.shape
        parts = least(self.split.parts, batch)
        groups = min(self.split.groups, layer.panels.count)
        waits = self._waits(op, groups)

        def samples_of(part: Expr) -> Piece:
            first = k.let(part * batch // parts, "first")
            return Piece(first, k.let((part + 1) * batch // parts - first, "samples"))

        for (part,) in k.parallel(parts):
            samples = samples_of(part)
            layer.begin(samples)
            if not waits:
                for time in k.loop(steps, name="time", may_be_long=True):
                    layer.advance(time, samples, Piece(constant(0), layer.panels.count))
        if waits:
            for time, (group, part) in k.rounds(steps, groups, parts):
                first = k.let(group * layer.panels.count // groups, "first")
                count = k.let((group + 1) * layer.panels.count // groups - first, "panels")
                layer.advance(time, samples_of(part), Piece(first, count))

    def _waits(self, op: Op, groups: int) -> bool:
        """Whether a step needs what other work items have computed in the step before."""
        return groups > 1 or (self.split.parts > 1 and isinstance(op, IntegerLstm))

    def instruction(self, workload: Workload) -> Dot:
        return _dot(workload.variant, workload.target)

    def estimate(self, workload: Workload) -> float:
        op = workload.task.op
        assert isinstance(op, Recurrent)
        target = workload.target
        steps, _, batch, hidden = workload.task.output.shape
        width = self.tile.vectors * target.lanes
        panels = ceil_div(hidden, width)
        parts = min(self.split.parts, batch)
        groups = min(self.split.groups, panels)

        # One step of the busiest work item.
        samples = ceil_div(batch, parts)
        units = min(ceil_div(panels, groups) * width, hidden)
        tiles = ceil_div(samples, self.tile.rows)
        tile = RegisterTile(ceil_div(samples, tiles), self.tile.vectors)
        dot = _dot(workload.variant, target)
        compute = op.gates * product_cycles(tile, target, samples, units, hidden, _UNROLL, dot)
        weight_size = dot.right.bytes / workload.element_bytes
        weights = op.gates * hidden * units * weight_size
        weights_a_thread = weights * ceil_div(groups, workload.threads)
        memory = cost.fetch(workload, weights, weights_a_thread)
        memory += cost.fetch(workload, weights * (tiles - 1), op.gates * hidden * width * weight_size)
        cycles = cost.overlapped(compute, memory, fitted.REREAD_HIDDEN) + fitted.WORK_ITEM
        cycles += samples * ceil_div(units, target.lanes) * (op.gates + op.parts - 1) * _ACTIVATION

        if not self._waits(op, groups):
            return cost.on_threads(workload, steps * parts * cycles, parts)
        cycles += cost.exchange(workload, samples * hidden) + _HANDOVER
        return steps * cost.on_threads(workload, groups * parts * cycles, groups * parts)


class _Layer:
    """Emits the parts of the algorithm. The states before and after a step take turns in two halves of the scratch."""

    def __init__(self, k: KernelBuilder, io: Operands, tile: RegisterTile) -> None:
        assert isinstance(io.variant.task.op, Recurrent)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.lanes = io.target.lanes
        self.steps, parts, batch, self.hidden = io.output.shape
        self.tile_rows = tile.rows if is_open(batch) else min(tile.rows, batch)
        dot = _dot(io.variant, io.target)
        width = tile.vectors * self.lanes
        self.panels = Panels(self.hidden, self.hidden, width, self.lanes, dot=dot, has_totals=dot.left == UINT8)
        self.own = io.inputs[4 : len(io.variant.task.inputs)]  # those that the cell reads
        dtype = io.inputs[0].start.dtype
        gates = self.op.gates
        self.weights = k.packed(1, Packing(_pack, (self.panels,), gates * self.panels.size, dot.right))
        self.states = _scratch(k, "states", (2, parts, batch, self.hidden), "shared", dtype)
        self.fed = _scratch(k, "gates", (self.tile_rows, gates, self.panels.width), "private", dtype)

    def begin(self, samples: Piece) -> None:
        """Copy the initial state of some samples."""
        k = self.k
        for part, number in k.grid((self.op.parts, samples.size)):
            sample = samples.start + number
            for units in k.tiles(self.hidden, self.lanes, name="units"):
                values = self.io.inputs[2].load((part, sample, units.start), 2, units.size)
                k.store(self.states.at(0, part, sample, units.start), values)

    def advance(self, time: Expr, samples: Piece, panels: Piece) -> None:
        """Take one step, for some samples and some panels of units."""
        k = self.k
        for turn in k.loop(panels.size, name="panel"):
            # Every other step goes backwards, and so starts with the weights that the cache still holds.
            number = k.let(panels.start + where(equal(time % 2, 0), turn, panels.size - 1 - turn), "panel")
            for units in k.tile(self.hidden, self.panels.width, number):
                for tile in self._tiles(samples):
                    self._prefetch_inputs(time, tile, units)
                    self._multiply(time, tile, units)
                    for row in k.loop(tile.size, name="sample"):
                        for span in k.tiles(units.size, SIDE_BY_SIDE * self.lanes, name="units"):
                            self._update(
                                time, tile.start + row, row, Span(units.start + span.start, span.size), span.start
                            )

    def _tiles(self, samples: Piece) -> Iterator[Piece]:
        """Cut the samples evenly, into as few tiles as can be."""
        k = self.k
        count = k.let(ceil_div(constant(samples.size), self.tile_rows), "tiles")
        first = k.register(samples.start, "first")
        for number in k.loop(count, name="tile"):
            start = k.let(first, "start")
            height = k.let(apply("div", samples.start + samples.size - start, count - number), "height")
            k.assign(first, start + height)
            yield Piece(start, height)

    def _position(self, time: Expr) -> Expr:
        """Return where a step lies in the inputs and the output."""
        return self.steps - 1 - time if self.op.reverse else time

    def _prefetch_inputs(self, time: Expr, tile: Piece, units: Span) -> None:
        projected = self.io.inputs[0]
        for row, gate in self.k.grid((tile.size, self.op.gates)):
            for unit in range(0, units.size, line_elements(projected.start.dtype)):
                column = gate * self.hidden + units.start + unit
                self.k.prefetch(projected.at(self._position(time), tile.start + row, column))

    def _multiply(self, time: Expr, tile: Piece, units: Span) -> None:
        """Store what the state feeds into each gate."""
        k = self.k
        for height in range(1, self.tile_rows + 1):
            with k.when(equal(constant(tile.size), height)):
                rows = [self._factors(time, tile.start + row) for row in range(height)]
                for gate in k.loop(self.op.gates, name="gate"):
                    panel = k.pin(self.weights + self.panels.offset(gate, units), "panel")
                    sums = Sums(k, (height, units.size), panel, self.panels, None, self.io.target)
                    self._start(sums)
                    sums.accumulate(rows, self.hidden, 1, 0, _UNROLL)
                    for row in range(height):
                        for column, vector in sums.row(row):
                            first = gate * self.hidden + units.start + column
                            k.store(self.fed.at(row, gate, column), self._as_floats(vector, tile.start + row, first))

    def _factors(self, time: Expr, sample: Expr) -> Pointer:
        """Return where the values start by which one sample multiplies the weights."""
        return self.states.at(time % 2, 0, sample, 0)

    def _start(self, sums: Sums) -> None:
        """Sums of floats start at zero."""

    def _as_floats(self, sums: Expr, sample: Expr, first_column: Expr) -> Expr:
        return sums

    def _update(self, time: Expr, sample: Expr, row: Expr, units: Span, column: Expr) -> None:
        """Compute the next state of some units. Their gates lie at `row` and `column` of the tile."""
        k = self.k
        projected, _, _, counts = self.io.inputs[:4]
        position = self._position(time)
        cell = _cell_of(self.op, self.hidden, projected.start.dtype, self.own)

        def load(tensor: Tensor, index: Sequence[int]) -> Expr:
            """Return the vector that stands for an element of the first sample's first unit."""
            if tensor.reducer:
                return self.fed.load((row, index[-1] // self.hidden, column), 2, units.size)
            if tensor is cell.state:
                return self.states.load((time % 2, index[0], sample, units.start), 3, units.size)
            if tensor is cell.projected:
                return projected.load((position, sample, units.start + index[-1]), 2, units.size)
            return self.own[cell.own.index(tensor)].load((units.start + index[-1],), 0, units.size)

        @cache
        def element(tensor: Tensor, *index: int) -> Expr:
            if tensor.body is None or tensor.reducer:
                return k.let(load(tensor, index))
            body = substitute(tensor.body, dict(zip(tensor.axes, map(constant, index))))
            return k.let(rewrite(body, read))

        def read(node: Expr) -> Expr | None:
            return element(node.tensor, *map(static, node.indices)) if isinstance(node, Read) else None

        does_count = counts.at(position, sample).load()
        for part in range(self.op.parts):
            old = element(cell.state, part, 0, 0)
            new = element(cell.next_state, part, 0, 0)
            state = k.let(with_lanes(where(does_count, new, old), units.size), "state")
            k.store(self.states.at((time + 1) % 2, part, sample, units.start), state)
            self.io.finish([(state, (position, part, sample, units.start))], 3)


class _IntegerLayer(_Layer):
    """Before its products, each step finds the range of all samples' states, and quantises those of its own samples."""

    def __init__(self, k: KernelBuilder, io: Operands, tile: RegisterTile) -> None:
        super().__init__(k, io, tile)
        op = self.op
        assert isinstance(op, IntegerLstm)
        self.op = op.in_floats
        self.weight_scales = self.own[0]
        self.weight_zeros = self.own[1] if op.has_zero_points else None
        self.own = self.own[op.parameter_count :]
        batch = io.output.shape[2]
        self.integers = _scratch(k, "integers", (batch, self.hidden), "private", UINT8)
        self.totals = _scratch(k, "totals", (batch,), "private", INT32)  # of each sample's centred integers

    def advance(self, time: Expr, samples: Piece, panels: Piece) -> None:
        k = self.k
        extremes = Extremes(k, self.lanes)
        extremes.take_line(self.states.at(time % 2, 0, 0, 0), prod(self.integers.shape))
        scale, zero = parameters_for(*extremes.ends())
        self.scale = k.let(scale, "scale")
        self.zero = k.let(cast(zero, UINT8), "zero")
        for number in k.loop(samples.size, name="sample"):
            self._quantize(time, samples.start + number)
        super().advance(time, samples, panels)

    def _quantize(self, time: Expr, sample: Expr) -> None:
        k = self.k
        for units in k.tiles(self.hidden, self.lanes, name="units"):
            values = self.states.load((time % 2, 0, sample, units.start), 3, units.size)
            k.store(self.integers.at(sample, units.start), FUNCTIONS["quantize"](values, self.scale, self.zero))
        if self.weight_zeros:
            total = k.register(constant(0, INT32), "total")
            for unit in k.loop(self.hidden, name="unit"):
                k.assign(total, total + FUNCTIONS["centre"](self.integers.at(sample, unit).load(), self.zero))
            k.store(self.totals.at(sample), total)

    def _factors(self, time: Expr, sample: Expr) -> Pointer:
        return self.integers.at(sample, 0)

    def _start(self, sums: Sums) -> None:
        sums.centre(self.zero)

    def _as_floats(self, sums: Expr, sample: Expr, first_column: Expr) -> Expr:
        if self.weight_zeros:
            zeros = cast(self.weight_zeros.load((first_column,), 0, sums.lanes), INT32)
            sums = sums - zeros * self.totals.at(sample).load()
        return cast(sums, FLOAT32) * (self.scale * self.weight_scales.load((first_column,), 0, sums.lanes))


class _Cell(NamedTuple):
    """The operator's own definition of one step, for one sample. Its only reduction is the product with the weights."""

    projected: Tensor
    state: Tensor
    own: list[Tensor]
    next_state: Tensor


def _cell_of(op: Recurrent, hidden: int, dtype: DType, own_inputs: Sequence[View]) -> _Cell:
    width = op.gates * hidden
    projected = placeholder((width,), dtype)
    state = placeholder((op.parts, 1, hidden), dtype)
    own = [placeholder(x.shape, dtype) for x in own_inputs]
    weights = placeholder((hidden, width), dtype)
    next_state = op.cell(lambda gate, _, unit: projected[unit + gate * hidden], weights, state, *own)
    return _Cell(projected, state, own, next_state)


def _scratch(k: KernelBuilder, name: str, shape: Shape, scope: ScratchScope, dtype: DType) -> View:
    return View(k.scratch(name, prod(shape), scope, dtype), shape, dense_strides(shape))


def _pack(weights: Array, panels: Panels) -> Array:
    """Pack each gate's weights as a matrix of its own."""
    return panels.pack(weights.reshape(panels.depth, -1, panels.columns).swapaxes(0, 1))
