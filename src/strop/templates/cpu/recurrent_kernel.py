"""The code for one step of the `recurrent` template, on floats and on quantised states."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from strop.ir.expr import Expr, apply, cast, constant, equal, static, where, with_lanes
from strop.ir.loops import Array, Packing, Pointer, ScratchScope, View, ceil_div, dense_strides
from strop.ir.rewrite import rewrite, substitute
from strop.ir.sizes import is_open
from strop.ir.tensor import Read, Shape, Tensor, placeholder
from strop.ops.elementwise import FUNCTIONS
from strop.ops.quantization import parameters_for
from strop.ops.recurrent import IntegerLstm, Recurrent
from strop.targets.dots import Dot
from strop.targets.target import Target
from strop.templates.operands import Operands
from strop.templates.register_tile import Panels, RegisterTile, Sums, line_elements
from strop.templates.value_range import Extremes
from strop.templates.vectors import SIDE_BY_SIDE

UNROLL = 4


def state_dot(variant: Variant, target: Target) -> Dot:
    """Return the instruction that multiplies the state by the weights."""
    weights = variant.task.inputs[1].dtype
    return target.dot(UINT8 if weights == INT8 else weights, weights)


class RecurrentKernel:
    """Emits the parts of the algorithm. The states before and after a step take turns in two halves of the scratch."""

    def __init__(self, k: KernelBuilder, io: Operands, tile: RegisterTile) -> None:
        assert isinstance(io.variant.task.op, Recurrent)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.lanes = io.target.lanes
        self.steps, parts, batch, self.hidden = io.output.shape
        self.tile_rows = tile.rows if is_open(batch) else min(tile.rows, batch)
        dot = state_dot(io.variant, io.target)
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
                            some_units = Span(units.start + span.start, span.size)
                            self._update(time, tile.start + row, row, some_units, span.start)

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
                    sums.accumulate(rows, self.hidden, 1, 0, UNROLL)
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


class IntegerLstmKernel(RecurrentKernel):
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
