"""Layers that run together on strips of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple

from strop.graph.chains import is_pointwise
from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.expr import Expr, Index, clamp, constant, maximum, minimum, where, with_lanes, within
from strop.ir.loops import Pointer, View, ceil_div
from strop.ir.sizes import Dim, least, symbols_in
from strop.ir.substitution import open_sizes_in
from strop.ir.tensor import TensorType, identity, placeholder
from strop.ops import Pool
from strop.ops.chain import PREVIOUS, Chain
from strop.ops.conv import AnyConv
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost, fitted
from strop.templates.auto import Auto
from strop.templates.cpu.coverage import has_poor_vectors
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.few_filters import FewFilters
from strop.templates.cpu.matrix import MatrixUnit
from strop.templates.cpu.quantizing import Quantize
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.operands import Operands, has_zero_point, is_quantized
from strop.templates.ranking import ranked
from strop.templates.template import Schedule, Template, Workload, knob

ROW = 2  # the axis
_VECTORS_AT_ONCE = 4  # in filling a row of the strip
_LONG_ROW = 128  # pixels
_USUAL_BAND = 8  # of quantised layers
_FLOAT_TEMPLATES = (DirectConv, DepthwiseConv, Pooling)
_INTEGER_TEMPLATES = (*_FLOAT_TEMPLATES, FewFilters, MatrixUnit, Quantize)


@dataclass(frozen=True)
class _RowWindow:
    """How a chain's sliding layer moves down the rows."""

    layer: int
    reach: int  # the rows of input under the window
    stride: int
    pad: int
    input_rows: Dim

    @property
    def overlap(self) -> int:
        """The rows of input that two neighbouring rows of output share."""
        return max(self.reach - self.stride, 0)

    def rows_for(self, outputs: int) -> int:
        """Return the rows of input that so many rows of output need."""
        return (outputs - 1) * self.stride + self.reach


class _RowLayers(NamedTuple):
    layers: list[Variant]  # each as a kernel that makes some rows of one image
    window: _RowWindow | None


@lru_cache(maxsize=256)
def _by_rows(variant: Variant, rows: int = 1) -> _RowLayers:
    chain = variant.task.op
    assert isinstance(chain, Chain)
    stages = chain.stages(*(placeholder(x.shape, x.dtype) for x in variant.inputs))
    layers = []
    window = None
    for number, (layer, (tensors, result)) in enumerate(zip(chain.layers, stages)):
        op = layer.op
        height = rows
        if isinstance(op, AnyConv | Pool) and not is_pointwise(Task(op, tuple(x.type for x in tensors[: layer.own]))):
            reach = op.reach(op.kernel if isinstance(op, Pool) else tensors[1].shape[2:])[0]
            window = _RowWindow(number, reach, op.strides[0], op.pads[0], tensors[0].shape[ROW])
            height = window.rows_for(rows)
            op = replace(op, pads=(0, op.pads[1], 0, op.pads[3]))  # the strip holds the padding above and below
        inputs = [
            _rows_in_scratch(tensor.type, height) if source == PREVIOUS else _some_rows(variant.inputs[source], rows)
            for source, tensor in zip(layer.operands, tensors)
        ]
        for at, source in enumerate(layer.operands):
            is_filters = isinstance(op, AnyConv) and at == 1
            if is_filters or _is_parameter(variant, source):
                inputs[at] = variant.inputs[source]
        is_last = number == len(stages) - 1
        output = _some_rows(variant.output, rows) if is_last else _rows_in_scratch(result.type, rows)
        task = Task(op, tuple(x.type for x in inputs[: layer.own]))
        layers.append(Variant(task, tuple(inputs), output, layer.steps))
    return _RowLayers(layers, window)


def _is_parameter(variant: Variant, source: int) -> bool:
    """Whether a layer's operand is a scale, a zero point or a table, which quantised layers take as a scalar."""
    return variant.task.multiplies_integers and source != PREVIOUS and not variant.inputs[source].shape


def _as_image(values: tuple[Dim, ...], missing: int) -> tuple[Dim, ...]:
    """Extend a shape or its strides to four axes, as broadcasting does."""
    return (missing,) * (4 - len(values)) + values


def _some_rows(operand: Operand, rows: int) -> Operand:
    _, channels, height, width = _as_image(operand.shape, 1)
    _, channel_stride, row_stride, column_stride = _as_image(operand.strides, 0)
    if 1 in (height, rows):
        rows = 1
        row_stride = 0
    strides = (0, channel_stride, row_stride, column_stride)
    return Operand((1, channels, rows, width), operand.dtype, strides, operand.constant)


def _rows_in_scratch(tensor: TensorType, height: int) -> Operand:
    _, channels, _, width = tensor.shape
    return Operand.dense(TensorType((1, channels, height, width), tensor.dtype), channels_last(4))


@lru_cache(maxsize=1024)
def _row_schedule(layer: Variant, target: Target) -> Schedule:
    """Return the exact schedule with the best estimate for a layer's rows. An open width counts as a long one."""
    symbols = {number for size in open_sizes_in(layer) for number in symbols_in(size)}
    expected = (((_LONG_ROW,) * (max(symbols) + 1), 1.0),) if symbols else ()
    workload = Workload(layer, target, expected=expected).usual
    offered = _INTEGER_TEMPLATES if is_quantized(layer) else _FLOAT_TEMPLATES
    templates: list[type[Template]] = [t for t in offered if t.applies(layer) and t.runs_on(layer, target)]
    if not templates or has_poor_vectors(workload):
        templates.append(Auto)
    return ranked(workload, {template: template.choices(workload) for template in templates})[0]


def _parts(workload: Workload) -> list[int]:
    height = workload.task.output.shape[ROW]
    return [count for count in (1, 2, 4, 8, 16, 32, 64) if count == 1 or 4 * count <= height]


def _bands(workload: Workload) -> list[int]:
    if workload.task.multiplies_integers:
        return sorted({min(band, workload.task.output.shape[ROW]) for band in (2, 4, 8, 14, 16)})
    return [2, 4, 8] if _by_rows(workload.variant).window else [1]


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
    """

    template: ClassVar[str] = "strips"
    handles_open_sizes: ClassVar[bool] = True

    parts: int = knob(_parts, "work items of one image; each makes the rows that it shares with the last again")
    band: int = knob(_bands, "rows of output for which the strip holds the window's input")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return isinstance(variant.task.op, Chain)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        images, _, height, _ = io.output.shape
        rows = _RowEmitter(k, io, self.band, self._rows_at_once(io.variant))
        steps = ceil_div(height, rows.at_once)
        parts = least(self.parts, steps)
        for image, part in k.parallel(images, parts):
            first = k.let(part * steps // parts * rows.at_once, "first")
            end = k.let(rows.inside((part + 1) * steps // parts * rows.at_once), "end")
            if rows.window:
                self._emit_bands(k, rows, rows.window, image, first, end)
            else:
                for span in rows.output_spans(first, end):
                    rows.run(range(len(rows.layers)), image, span, slot=0)

    def _rows_at_once(self, variant: Variant) -> int:
        return self.band if variant.task.multiplies_integers else 1

    def _emit_bands(
        self, k: KernelBuilder, rows: "_RowEmitter", window: _RowWindow, image: Expr, first: Expr, end: Expr
    ) -> None:
        """Make the rows of output from `first` to `end`. A slot is a row's place in the strip."""
        for band in k.loop((end - first + self.band - 1) // self.band, name="band"):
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

    def instruction(self, workload: Workload) -> Dot:
        if not workload.task.multiplies_integers:
            return workload.dot
        layers = _by_rows(workload.variant, self.band).layers
        layer = max((x for x in layers if x.task.multiplies_integers), key=lambda x: x.task.flops)
        return _row_schedule(layer, workload.target).instruction(Workload(layer, workload.target))

    def estimate(self, workload: Workload) -> float:
        layers, window = _by_rows(workload.variant)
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
        if workload.task.multiplies_integers:
            band_layers = _by_rows(workload.variant, at_once).layers
            band_bytes = sum(layer.inputs[0].type.nbytes + layer.output.type.nbytes for layer in band_layers)
            cycles *= 1 + fitted.STRIP_BAND_OVERHEAD * band_bytes / workload.target.l2_bytes
        return cost.on_threads(workload, images * cycles, images * parts)


@lru_cache(maxsize=256)
def _layer_cycles(variant: Variant, target: Target, rows: int) -> list[float]:
    """Return the time in which each layer makes so many rows. Ranking is slow, so one schedule stands for all bands."""
    scheduled = _by_rows(variant, _USUAL_BAND if variant.task.multiplies_integers else 1).layers
    layers = _by_rows(variant, rows).layers
    return [_row_schedule(like, target).estimate(Workload(layer, target)) for like, layer in zip(scheduled, layers)]


class _RowEmitter:
    """Writes a chain's layers, for `at_once` rows and for single ones. Their results lie in scratch."""

    def __init__(self, k: KernelBuilder, io: Operands, band: int, at_once: int) -> None:
        self.at_once = at_once
        self._k = k
        self._io = io
        self.layers, self.window = _by_rows(io.variant)
        self._strip = self.window.layer - 1 if self.window else -1  # the layer whose results it holds
        self._results = []
        for number, layer in enumerate(self.layers[:-1]):
            rows = self.window.rows_for(band) if self.window and number == self._strip else at_once
            self._results.append(k.scratch("rows", rows * layer.output.type.size, "private", layer.output.dtype))

    @property
    def _has_last_rows(self) -> bool:
        """Whether some rows of output may be left after the last `at_once`."""
        return self._io.output.shape[ROW] % self.at_once != 0

    def inside(self, end: Expr) -> Expr:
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
        chain = io.variant.task.op
        assert isinstance(chain, Chain)
        results = [self._slot(slot) if at == self._strip else start for at, start in enumerate(self._results)]
        for number in numbers:
            layer = _by_rows(io.variant, rows.size).layers[number]
            sources = chain.layers[number].operands
            inputs = [results[number - 1] if at == PREVIOUS else _row(io.inputs[at], image, row) for at in sources]
            output = results[number] if number < len(results) else _row(io.output, image, row)
            # Filters are packed once, so a convolution has one schedule for any number of rows.
            scheduled = (
                _by_rows(io.variant, self.at_once).layers[number] if isinstance(layer.task.op, AnyConv) else layer
            )
            with k.inlined(sources):
                starts = [x if _is_parameter(io.variant, at) else k.pin(x) for at, x in zip(sources, inputs)]
                _row_schedule(scheduled, io.target).emit(k, Operands(k, layer, io.target, [*starts, k.pin(output)]))

    def copy(self, source: Index, slot: Index) -> None:
        start = self._slot(source)
        self._fill(slot, lambda at, count: (start + at).load(count))

    def _pad(self, slot: Index) -> None:
        """Fill a slot with what the window takes for a row outside the image."""
        sliding = self.layers[self._strip + 1]
        op = sliding.task.op
        value = identity(op.reducer if isinstance(op, Pool) else "sum", sliding.inputs[0].dtype)
        if has_zero_point(sliding):
            chain = self._io.variant.task.op
            assert isinstance(chain, Chain)
            _, _, zero, *_ = chain.layers[self._strip + 1].operands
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
    strides = _as_image(tuple(view.strides), 0)
    return view.start + image * strides[0] + row * strides[ROW]
