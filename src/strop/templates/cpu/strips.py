"""Layers that run together on strips of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from strop.graph.task import Operand, Variant
from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.expr import Expr, Index, clamp, constant, maximum, minimum, where, with_lanes, within
from strop.ir.loops import Pointer, View, ceil_div
from strop.ir.sizes import least
from strop.ir.tensor import identity
from strop.ops import Pool
from strop.ops.chain import PREVIOUS, Chain
from strop.ops.conv import AnyConv
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost, fitted
from strop.templates.channel_totals import ChannelTotals
from strop.templates.cpu.rounded_direct import RoundedConv
from strop.templates.cpu.strip_layers import ROW, RowWindow, as_image, by_rows, is_parameter, row_copy, row_schedule
from strop.templates.operands import Operands, has_zero_point
from strop.templates.template import Template, Workload, knob

_VECTORS_AT_ONCE = 4  # in filling a row of the strip
_LEAST_PART = 4  # rows of output in one work item
_USUAL_BAND = 8  # of quantised layers


def _parts(workload: Workload) -> list[int]:
    height = workload.task.output.shape[ROW]
    return [count for count in (1, 2, 4, 8, 16, 32, 64) if count == 1 or _LEAST_PART * count <= height]


def _bands(workload: Workload) -> list[int]:
    if workload.task.multiplies_integers:
        return sorted({min(band, workload.task.output.shape[ROW]) for band in (2, 4, 8, 14, 16)})
    return [2, 4, 8] if by_rows(workload.variant).window else [1]


@dataclass(frozen=True)
class Strips(Template):
    """Several layers, one row at a time, so that what lies between them never leaves the cache. Each layer has the
    default schedule for its rows. A sliding window reads from a strip that holds the rows which it needs.

    for each image and part of its rows (parallel):
        for each band of rows:
            move the rows that the last band shares with this one to the top of the strip
            for each new row of the strip: run the layers before the window
            for each row of the band: run the window and the layers after it

    Quantised layers take a whole band at a time, since they are too quick for one row to repay their start.
    If the first of them has a window too, it reads a copy of its rows, which holds the padding above and below.
    """

    template: ClassVar[str] = "strips"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = RoundedConv.precisions

    parts: int = knob(_parts, "work items of one image; each makes the rows that it shares with the last again")
    band: int = knob(_bands, "rows of output for which the strip holds the window's input")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return isinstance(variant.task.op, Chain)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        images, channels, height, _ = io.output.shape
        rows = _RowEmitter(k, io, self.band, self._rows_at_once(io.variant))
        steps = ceil_div(height, rows.at_once)
        parts = least(self.parts, steps)
        totals = ChannelTotals(k, io, self.band) if self._finds_totals(io.variant) else None
        for image, part in k.parallel(images, parts):
            first = k.let(part * steps // parts * rows.at_once, "first")
            end = k.let(rows.clipped((part + 1) * steps // parts * rows.at_once), "end")
            if rows.window:
                for band in self._emit_bands(k, rows, rows.window, image, first, end):
                    if totals:
                        totals.read_rows(image, band, Span(constant(0), channels))
            else:
                for span in rows.output_spans(first, end):
                    rows.run(range(len(rows.layers)), image, span, slot=0)
        if totals:
            totals.finish()

    def _finds_totals(self, variant: Variant) -> bool:
        return variant.output.has_totals and variant.task.multiplies_integers and by_rows(variant).window is not None

    def _rows_at_once(self, variant: Variant) -> int:
        return self.band if variant.task.multiplies_integers else 1

    def _emit_bands(
        self, k: KernelBuilder, rows: "_RowEmitter", window: RowWindow, image: Expr, first: Expr, end: Expr
    ) -> Iterator[Piece]:
        """Make the rows of output from `first` to `end`, and yield each band. A slot is a row's place in the strip."""
        for band in k.loop(ceil_div(end - first, self.band), name="band"):
            top = k.let(first + band * self.band, "top")
            count = k.let(minimum(end - top, self.band), "count")
            with k.when(band > 0):
                for slot in k.loop(window.overlap, name="slot"):
                    rows.copy(slot + self.band * window.stride, slot)
            first_new_slot = where(band > 0, window.overlap, 0)
            end_slot = (count - 1) * window.stride + window.reach
            rows.fill_strip(image, top * window.stride - window.pad, first_new_slot, end_slot)
            for row, size in rows.output_spans(constant(0), count):
                rows.run(range(window.layer, len(rows.layers)), image, Span(top + row, size), row * window.stride)
            yield Piece(top, count)

    def instruction(self, workload: Workload) -> Dot:
        if not workload.task.multiplies_integers:
            return workload.dot
        layers = by_rows(workload.variant, self.band).layers
        layer = max((x for x in layers if x.task.multiplies_integers), key=lambda x: x.task.flops)
        return row_schedule(layer, workload.target).instruction(Workload(layer, workload.target))

    def estimate(self, workload: Workload) -> float:
        layers, window, first_window = by_rows(workload.variant)
        images, _, height, _ = workload.task.output.shape
        at_once = self._rows_at_once(workload.variant)
        parts = min(self.parts, ceil_div(height, at_once))
        row_cycles = [cycles / at_once for cycles in _layer_cycles(workload.variant, workload.target, at_once)]
        single_rows = height % at_once
        cycles = (height - single_rows) * sum(row_cycles)
        if single_rows:
            cycles += single_rows * sum(_layer_cycles(workload.variant, workload.target, 1))
        if window:
            row_size = layers[window.layer - 1].output.type.nbytes / workload.element_bytes
            extra_rows = height * (window.stride - 1) + parts * window.overlap
            cycles += extra_rows * sum(row_cycles[: window.layer])
            cycles += ceil_div(height, self.band) * window.overlap * row_size * fitted.STRIP_MOVE
            written_and_read = 2 * height * window.stride * row_size
            strip_size = (self.band * window.stride + window.overlap) * row_size
            cycles += cost.fetch(workload, written_and_read, (1 + fitted.STRIP_MARGIN) * strip_size)
        if first_window:
            cycles += workload.variant.inputs[0].type.nbytes / workload.element_bytes * fitted.STRIP_MOVE
        if workload.task.multiplies_integers:
            band_layers = by_rows(workload.variant, at_once).layers
            band_bytes = sum(layer.inputs[0].type.nbytes + layer.output.type.nbytes for layer in band_layers)
            cycles *= 1 + fitted.STRIP_BAND_OVERHEAD * band_bytes / workload.target.l2_bytes
        return cost.on_threads(workload, images * cycles, images * parts)


@lru_cache(maxsize=256)
def _layer_cycles(variant: Variant, target: Target, rows: int) -> list[float]:
    """Return the time in which each layer makes so many rows. Ranking is slow, so one schedule stands for all bands."""
    scheduled = by_rows(variant, _USUAL_BAND if variant.task.multiplies_integers else 1).layers
    layers = by_rows(variant, rows).layers
    return [row_schedule(like, target).estimate(Workload(layer, target)) for like, layer in zip(scheduled, layers)]


class _RowEmitter:
    """Writes a chain's layers, for `at_once` rows and for single ones. Their results lie in scratch."""

    def __init__(self, k: KernelBuilder, io: Operands, band: int, at_once: int) -> None:
        self.at_once = at_once
        self._k = k
        self._io = io
        assert isinstance(io.variant.task.op, Chain)
        self._chain = io.variant.task.op
        self.layers, self.window, self._first_window = by_rows(io.variant)
        self._strip = self.window.layer - 1 if self.window else -1  # the layer whose results it holds
        self._results = []
        for number, layer in enumerate(self.layers[:-1]):
            rows = self.window.rows_for(band) if self.window and number == self._strip else at_once
            self._results.append(k.scratch("rows", rows * layer.output.type.size, "private", layer.output.dtype))
        if self._first_window:
            copy = by_rows(io.variant, at_once).layers[0].inputs[0]
            self._first_rows = k.scratch("input_rows", copy.type.size, "private", copy.dtype)

    @property
    def _has_last_rows(self) -> bool:
        """Whether some rows of output may be left after the last `at_once`."""
        return self._io.output.shape[ROW] % self.at_once != 0

    def clipped(self, end: Expr) -> Expr:
        """Limit a multiple of `at_once` to the rows of the output."""
        return minimum(end, self._io.output.shape[ROW]) if self._has_last_rows else end

    def output_spans(self, first: Expr, end: Expr) -> Iterator[Span]:
        """Loop over some rows of output, which end at a multiple of `at_once` or with the image."""
        if self.at_once == 1:
            for row in self._k.loop(end, first, "row"):
                yield Span(row, 1)
            return
        for start, size in self._k.tiles(end - first, self.at_once, tails=[1] if self._has_last_rows else []):
            yield Span(first + start, size)

    def fill_strip(self, image: Expr, top: Expr, first: Expr, end: Expr) -> None:
        """Make the slots from `first` up to `end`. Slot 0 is for the row `top` of the window's input."""
        k = self._k
        assert self.window
        layers = range(self.window.layer)
        height = self.window.input_rows
        made = self._fill_in_steps(image, top, first, end) if self.at_once > 1 else None
        for slot in k.loop(end - made.size if made else end, first, "slot"):
            if made:
                slot = k.let(where(slot < made.start, slot, slot + made.size), "slot")
            row = k.let(top + slot, "row")
            with k.when(within(row, height)):
                self.run(layers, image, Span(row, 1), slot)
            with k.when(~within(row, height)):
                self._pad(slot)

    def _fill_in_steps(self, image: Expr, top: Expr, first: Expr, end: Expr) -> Piece:
        """Make most of those slots, `at_once` at a time, and return which. The last step may be moved back to fit."""
        k = self._k
        assert self.window
        size = self.at_once
        low = k.let(clamp(-top, first, end), "low")
        high = k.let(clamp(self.window.input_rows - top, low, end), "high")
        has_room = high - size >= maximum(-top, 0)
        steps = k.let(where(has_room, (high - low + size // 2) // size, 0), "steps")
        for step in k.loop(steps, name="step"):
            slot = k.let(minimum(low + step * size, high - size), "slot")
            self.run(range(self.window.layer), image, Span(top + slot, size), slot)
        return Piece(low, k.let(minimum(steps * size, high - low), "count"))

    def run(self, numbers: range, image: Expr, rows: Span, slot: Index) -> None:
        """Write some of the layers for these rows. `slot` is where they begin to write or to read in the strip."""
        k = self._k
        io = self._io
        row = rows.start
        results = [self._slot(slot) if at == self._strip else start for at, start in enumerate(self._results)]
        for number in numbers:
            layer = by_rows(io.variant, rows.size).layers[number]
            sources = self._chain.layers[number].operands
            inputs = [results[number - 1] if at == PREVIOUS else _row(io.inputs[at], image, row) for at in sources]
            if number == 0 and self._first_window:
                self._copy_first_rows(self._first_window, layer.inputs[0], image, row)
                inputs[0] = self._first_rows
            output = results[number] if number < len(results) else _row(io.output, image, row)
            # Filters are packed once, so a convolution has one schedule for any number of rows.
            whole_step = by_rows(io.variant, self.at_once).layers[number]
            scheduled = whole_step if isinstance(layer.task.op, AnyConv) else layer
            with k.inlined(sources):
                starts = [x if is_parameter(io.variant, at) else k.pin(x) for at, x in zip(sources, inputs)]
                row_schedule(scheduled, io.target).emit(k, Operands(k, layer, io.target, [*starts, k.pin(output)]))

    def _copy_first_rows(self, window: RowWindow, copy: Operand, image: Expr, first_output: Expr) -> None:
        """Copy the rows under the first layer's window. Those outside the image are filled with its zero point."""
        k = self._k
        io = self._io
        x, _, zero, *_ = self._chain.layers[0].operands
        for slot in k.loop(copy.shape[ROW], name="slot"):
            row = k.let(first_output * window.stride - window.pad + slot, "row")
            is_inside = within(row, window.input_rows)
            for condition, source in ((is_inside, x), (~is_inside, zero)):
                mover = row_copy(io.variant.inputs[source], copy)
                with k.when(condition), k.inlined([source]):
                    starts = [_row(io.inputs[source], image, row), self._first_rows + slot * copy.strides[ROW]]
                    row_schedule(mover, io.target).emit(k, Operands(k, mover, io.target, list(map(k.pin, starts))))

    def copy(self, source: Index, slot: Index) -> None:
        start = self._slot(source)
        self._fill(slot, lambda at, count: (start + at).load(count))

    def _pad(self, slot: Index) -> None:
        """Fill a slot with what the window takes for a row outside the image."""
        sliding = self.layers[self._strip + 1]
        op = sliding.task.op
        value = identity(op.reducer if isinstance(op, Pool) else "sum", sliding.inputs[0].dtype)
        if has_zero_point(sliding):
            _, _, zero, *_ = self._chain.layers[self._strip + 1].operands
            value = self._k.parameter(self._io.inputs[zero].start)
        self._fill(slot, lambda _, count: with_lanes(value, count))

    def _slot(self, slot: Index) -> Pointer:
        return self._results[self._strip] + slot * self.layers[self._strip].output.type.size

    def _fill(self, slot: Index, value: Callable[[Expr, int], Expr]) -> None:
        start = self._slot(slot)
        size = self.layers[self._strip].output.type.size
        for span in self._k.overlapping_tiles(size, _VECTORS_AT_ONCE * self._io.target.lanes):
            self._k.store(start + span.start, value(span.start, span.size))


def _row(view: View, image: Expr, row: Expr) -> Pointer:
    strides = as_image(tuple(view.strides), 0)
    return view.start + image * strides[0] + row * strides[ROW]
