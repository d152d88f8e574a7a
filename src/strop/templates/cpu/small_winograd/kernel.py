"""The loops of Winograd convolution on a small image."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from strop.ir import expr
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Index, constant, minimum, with_lanes
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.templates.correlation import correlation
from strop.templates.cpu.cook_toom import Matrix, multiply
from strop.templates.cpu.held import Held
from strop.templates.cpu.small_winograd.axis import AxisPlan
from strop.templates.cpu.small_winograd.products import Segment, Sweeps, slices, steps_a_turn, sweeps
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import Panels, RegisterTile, line_elements, stacked_matrices
from strop.templates.register_tile.prefetches import PrefetchStream
from strop.templates.scalars import scalars_by_lane


class SmallWinogradKernel:
    """Transformed inputs and products are indexed (image, position along the height, along the width, channel)."""

    def __init__(
        self,
        k: KernelBuilder,
        io: Operands,
        down: AxisPlan,
        across: AxisPlan,
        tile: RegisterTile,
        shared: bool,
        fetches_ahead: bool,
    ) -> None:
        conv = correlation(io.variant.task)
        self.k = k
        self.io = io
        self.conv = conv
        self.down = down
        self.across = across
        self.shared = shared
        self.fetches_ahead = fetches_ahead
        self.unroll = steps_a_turn(io.dot, io.target)
        self.lanes = io.target.lanes
        self.dtype = io.dot.accumulator
        self.sweeps = sweeps(down, across, tile.rows)
        self.slices = slices(down)
        self.taps = conv.window[-1]

        depth = len(self.slices) * conv.channels * self.taps
        self.panels = Panels(depth, conv.filters, tile.vectors * self.lanes, self.lanes, dot=io.dot)
        self.weights = k.packed(1, Packing(_pack, (tuple(self.slices), self.panels), self.panels.size, self.dtype))
        shape = (down.positions, across.positions)
        images = conv.images if shared else None
        self.inputs = stacked_matrices(k, "spectra", *shape, conv.channels, images, dtype=self.dtype)
        self.products = stacked_matrices(k, "products", *shape, self.panels.width, dtype=self.dtype)
        columns = max(conv.axes[-1].inputs, conv.axes[-1].outputs)
        self.halfway = stacked_matrices(k, "partial", down.positions, columns, self.lanes, dtype=self.dtype)

    def emit(self) -> None:
        k = self.k
        conv = self.conv
        vectors = ceil_div(conv.channels, self.lanes)
        if self.shared:
            for image, vector in k.parallel(conv.images, vectors):
                self._transform_inputs(image, vector)
            for panel, image in k.parallel(self.panels.count, conv.images):
                self._compute_panel(image, panel)
            return
        held = Held(k)
        for image, panel in k.parallel(conv.images, self.panels.count):
            with held.unless_it_is(image):
                for vector in k.loop(vectors, name="vector"):
                    self._transform_inputs(image, vector)
            self._compute_panel(image, panel)

    def _compute_panel(self, image: Expr, panel: Expr) -> None:
        for filters in self.k.tile(self.conv.filters, self.panels.width, panel):
            self._multiply(image, filters)
            for columns in self.k.tiles(filters.size, self.lanes, name="vector"):
                self._transform_outputs(image, filters.start, columns)

    def _transform_inputs(self, image: Expr, vector: Expr) -> None:
        k = self.k
        x = self.io.inputs[0]
        height, width = x.shape[2:]
        lanes = min(self.lanes, self.conv.channels)
        channel = k.let(minimum(vector * lanes, self.conv.channels - lanes))  # the last vector is moved back to fit
        for column in k.loop(width, name="column"):
            pixels = _Line(k, x, (image, channel, None, column), lanes, x.stride(CHANNEL))
            halfway = _Line(k, self.halfway, (0, None, column, 0), lanes)
            _transform_line(k, self.down, height, pixels.load, halfway.store)
        for row in k.loop(self.down.positions, name="row"):
            halfway = _Line(k, self.halfway, (0, row, None, 0), lanes)
            inputs = _Line(k, self.inputs, (image, row, None, channel), lanes)
            _transform_line(k, self.across, width, halfway.load, inputs.store)

    def _multiply(self, image: Expr, filters: Span) -> None:
        """The prefetches start one slice ahead, and pass over as much as one panel at an even pace."""
        k = self.k
        width = round_up(filters.size, self.lanes)
        slice_size = self.conv.channels * self.taps * width
        panel = self.weights + self.panels.offset(0, filters)
        products = self.down.positions * self.across.positions
        share = ceil_div(len(self.slices) * slice_size, products)  # that is prefetched for each product
        if self.fetches_ahead:
            with k.when(k.is_first_item()):  # nothing has fetched the first slice of a thread
                for line in k.loop(ceil_div(slice_size, line_elements(self.dtype)), name="line"):
                    k.prefetch(panel + line * line_elements(self.dtype))
        done = 0
        rows = [point.first for alike in self.sweeps for point in alike.points]
        next_rows = dict(zip(rows, [*rows[1:], rows[-1]]))
        for alike in self.sweeps:
            for number in k.loop(len(alike.points), name="sweep"):
                row = k.lookup([point.first for point in alike.points], number, "row")
                own_slice = k.lookup([self.slices.index(point.mixture) for point in alike.points], number, "slice")
                weights = panel + own_slice * slice_size
                for segment in alike.segments:
                    before = done + (number * self.across.positions + segment.positions.start) * alike.height
                    advance = ceil_div(share * alike.height * len(segment.positions) * self.unroll, self.conv.channels)
                    ahead = [PrefetchStream(k.pin(panel + slice_size + before * share, "ahead"), advance, self.unroll)]
                    if self.fetches_ahead:
                        next_row = k.lookup([next_rows[point.first] for point in alike.points], number, "next_row")
                        ahead.append(self._next_inputs(image, next_row, alike.height, segment))
                    self._multiply_segment(image, row, alike, segment, k.pin(weights, "weights"), width, ahead)
            done += len(alike.points) * alike.height * self.across.positions

    def _next_inputs(self, image: Expr, row: Expr, height: int, segment: Segment) -> PrefetchStream:
        """Return what one register tile fetches of the next sweep, whose inputs are one piece of memory."""
        size = height * self.inputs.strides[2]  # for each position along the width
        start = self.k.pin(self.inputs.at(image, row, 0, 0) + segment.positions.start * size, "ahead")
        advance = ceil_div(len(segment.positions) * size * self.unroll, self.conv.channels)
        return PrefetchStream(start, advance, self.unroll)

    def _multiply_segment(
        self,
        image: Expr,
        row: Expr,
        alike: Sweeps,
        segment: Segment,
        weights: Pointer,
        width: int,
        ahead: list[PrefetchStream],
    ) -> None:
        """Sum one register tile over the channels. Its weights are transformed along the width as they are loaded."""
        k = self.k
        lanes = self.lanes
        columns = range(0, width, lanes)
        places = [(down, across) for across in segment.positions for down in range(alike.height)]
        zero = with_lanes(constant(0, self.dtype), lanes)
        sums = {place: [k.register(zero) for _ in columns] for place in places}
        inputs = _moved(k, self.inputs, (image, row))

        for steps in k.tiles(self.conv.channels, self.unroll, name="step"):
            for stream in ahead:
                stream.emit(k, steps)
            channels = steps.indices()
            pointers = [[inputs.at(0, *place, channel) for place in places] for channel in channels]
            for channel, values in zip(channels, self._inputs_at(pointers)):
                start = weights + channel * self.taps * width
                vectors = [self._transformed(start + column, width, segment.mixtures) for column in columns]
                for (down, across), value in zip(places, values):
                    number = segment.mixtures.index(self.across.by_position[across])
                    for register, transformed in zip(sums[down, across], vectors):
                        k.assign(register, expr.dot(value, transformed[number], register))

        products = _moved(k, self.products, (0, row))
        for (down, across), registers in sums.items():
            for column, register in zip(columns, registers):
                k.store(products.at(0, down, across, column), register)

    def _inputs_at(self, pointers: list[list[Pointer]]) -> Iterator[Iterable[Expr]]:
        """Yield the inputs of a register tile, for one channel after another. Each is loaded only when it is used."""
        if self.io.dot.by_lane:
            yield from scalars_by_lane(self.k, pointers, self.lanes)
            return
        for of_channel in pointers:
            yield (self.k.let(expr.repeated(pointer.load(), self.lanes), "x") for pointer in of_channel)

    def _transformed(self, first_tap: Pointer, stride: int, mixtures: Matrix) -> list[Expr]:
        taps = [self.k.let((first_tap + tap * stride).load(self.lanes), "tap") for tap in range(self.taps)]
        return [self.k.let(weight, "w") for weight in multiply(mixtures, taps)]

    def _transform_outputs(self, image: Expr, first_filter: Expr, columns: Span) -> None:
        k = self.k
        for row in k.loop(self.down.positions, name="row"):
            products = _Line(k, self.products, (0, row, None, columns.start), self.lanes)
            halfway = _Line(k, self.halfway, (0, row, None, 0), self.lanes)
            for results in _transform_back(k, self.across, products.load):
                for at, result in results:
                    halfway.store(at, result)
        channel = first_filter + columns.start
        for column in k.loop(self.conv.axes[-1].outputs, name="column"):
            halfway = _Line(k, self.halfway, (0, None, column, 0), self.lanes)
            for results in _transform_back(k, self.down, halfway.load):
                placed = [(with_lanes(result, columns.size), (image, channel, at, column)) for at, result in results]
                self.io.finish(placed, CHANNEL)


class _Line:
    """Vectors of channels along one axis of a tensor. That axis has None in the `index` of the first."""

    def __init__(
        self, k: KernelBuilder, view: View, index: tuple[Index | None, ...], lanes: int, lane_stride: int = 1
    ) -> None:
        axis = next(number for number, at in enumerate(index) if at is None)
        self._k = k
        self._start = k.pin(view.at(*(0 if at is None else at for at in index)))
        self._step = view.strides[axis]
        self._lanes = lanes
        self._lane_stride = lane_stride

    def load(self, at: int) -> Expr:
        return self._k.let((self._start + at * self._step).load(self._lanes, self._lane_stride))

    def store(self, at: int, vector: Expr) -> None:
        self._k.store(self._start + at * self._step, vector)


def _moved(k: KernelBuilder, view: View, first: tuple[Index, Expr]) -> View:
    """Return a view that starts at an image and a row."""
    return View(k.pin(view.at(*first, 0, 0)), view.shape, view.strides)


def _transform_line(
    k: KernelBuilder, plan: AxisPlan, length: int, load: Callable[[int], Expr], store: Callable[[int, Expr], None]
) -> None:
    """Transform a line of inputs into its positions."""
    some = load(0)
    padding = with_lanes(constant(0, some.dtype), some.lanes)
    for tile in plan.tiles:
        for phase in tile.phases:
            values = [load(at) if 0 <= at < length else padding for at in phase.inputs]
            for position, scale, result in zip(phase.positions, phase.scales, multiply(phase.to_positions, values)):
                store(position, result if scale == 1 else result * scale)


def _transform_back(k: KernelBuilder, plan: AxisPlan, load: Callable[[int], Expr]) -> Iterator[list[tuple[int, Expr]]]:
    """Transform a line of products. Yield each tile's outputs, with their indices."""
    for tile in plan.tiles:
        by_phase = [multiply(phase.to_outputs, list(map(load, phase.positions))) for phase in tile.phases]
        yield [(at, k.let(sum(others, first))) for at, (first, *others) in zip(tile.outputs, zip(*by_phase))]


def _pack(weights: Array, along_height: Matrix, panels: Panels) -> Array:
    """Return the weights ordered by panel, slice, channel, tap along the width and filter."""
    filters, _, height, _ = weights.shape
    by_tap = weights.transpose(2, 1, 3, 0).reshape(height, -1)
    transformed = np.array(along_height, weights.dtype) @ by_tap
    return panels.pack(transformed.reshape(1, -1, filters))
