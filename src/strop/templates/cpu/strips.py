"""Layers that run together on strips of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple

from strop.graph.chains import is_pointwise
from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, minimum, where, with_lanes, within
from strop.ir.loops import Pointer, View, ceil_div
from strop.ir.sizes import Dim, least, symbols_in
from strop.ir.substitution import open_sizes_in
from strop.ir.tensor import TensorType, identity, placeholder
from strop.ops import Conv, Pool
from strop.ops.chain import PREVIOUS, Chain
from strop.targets import Target
from strop.templates import cost, fitted
from strop.templates.auto import Auto
from strop.templates.cpu.coverage import has_poor_vectors
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.operands import Operands
from strop.templates.ranking import ranked
from strop.templates.template import Schedule, Template, Workload, knob

ROW = 2  # the axis
_VECTORS_AT_ONCE = 4  # in filling a row of the strip
_LONG_ROW = 128  # pixels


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
    layers: list[Variant]  # each as a kernel that makes one row of one image
    window: _RowWindow | None


@lru_cache(maxsize=256)
def _by_rows(variant: Variant) -> _RowLayers:
    chain = variant.task.op
    assert isinstance(chain, Chain)
    stages = chain.stages(*(placeholder(x.shape, x.dtype) for x in variant.inputs))
    layers = []
    window = None
    for number, (layer, (tensors, result)) in enumerate(zip(chain.layers, stages)):
        op = layer.op
        height = 1
        if isinstance(op, Conv | Pool) and not is_pointwise(Task(op, tuple(x.type for x in tensors[: layer.own]))):
            height = op.reach(op.kernel if isinstance(op, Pool) else tensors[1].shape[2:])[0]
            window = _RowWindow(number, height, op.strides[0], op.pads[0], tensors[0].shape[ROW])
            op = replace(op, pads=(0, op.pads[1], 0, op.pads[3]))  # the strip holds the padding above and below
        inputs = [
            _rows_in_scratch(tensor.type, height) if source == PREVIOUS else _one_row(variant.inputs[source])
            for source, tensor in zip(layer.operands, tensors)
        ]
        if isinstance(op, Conv):
            inputs[1] = variant.inputs[layer.operands[1]]  # the filters stay whole
        is_last = number == len(stages) - 1
        output = _one_row(variant.output) if is_last else _rows_in_scratch(result.type, 1)
        task = Task(op, tuple(x.type for x in inputs[: layer.own]))
        layers.append(Variant(task, tuple(inputs), output, layer.steps))
    return _RowLayers(layers, window)


def _as_image(values: tuple[Dim, ...], missing: int) -> tuple[Dim, ...]:
    """Extend a shape or its strides to four axes, as broadcasting does."""
    return (missing,) * (4 - len(values)) + values


def _one_row(operand: Operand) -> Operand:
    _, channels, _, width = _as_image(operand.shape, 1)
    _, channel_stride, _, column_stride = _as_image(operand.strides, 0)
    return Operand((1, channels, 1, width), operand.dtype, (0, channel_stride, 0, column_stride), operand.constant)


def _rows_in_scratch(tensor: TensorType, height: int) -> Operand:
    _, channels, _, width = tensor.shape
    return Operand.dense(TensorType((1, channels, height, width), tensor.dtype), channels_last(4))


@lru_cache(maxsize=1024)
def _row_schedule(layer: Variant, target: Target) -> Schedule:
    """Return the exact schedule with the best estimate for one row. An open width counts as a long one."""
    symbols = {number for size in open_sizes_in(layer) for number in symbols_in(size)}
    expected = (((_LONG_ROW,) * (max(symbols) + 1), 1.0),) if symbols else ()
    workload = Workload(layer, target, expected=expected).usual
    templates: list[type[Template]] = [t for t in (DirectConv, DepthwiseConv, Pooling) if t.applies(layer)]
    if not templates or has_poor_vectors(workload):
        templates.append(Auto)
    return ranked(workload, {template: template.choices(workload) for template in templates})[0]


def _parts(workload: Workload) -> list[int]:
    height = workload.task.output.shape[ROW]
    return [count for count in (1, 2, 4, 8, 16, 32, 64) if count == 1 or 4 * count <= height]


def _bands(workload: Workload) -> list[int]:
    return [2, 4, 8] if _by_rows(workload.variant).window else [1]


@dataclass(frozen=True)
class Strips(Template):
    """Several layers, one row at a time, so that what lies between them never leaves the cache. Each layer has the
    default schedule for one row. A sliding window reads from a strip that holds the rows which it needs.

    for each image and part of its rows (parallel):
        for each band of rows:
            move the rows that the last band shares with this one to the top of the strip
            for each new row of the strip: run the layers before the window
            for each row of the band: run the window and the layers after it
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
        parts = least(self.parts, height)
        rows = _RowEmitter(k, io, self.band)
        for image, part in k.parallel(images, parts):
            first = k.let(part * height // parts, "first")
            end = k.let((part + 1) * height // parts, "end")
            if rows.window:
                self._emit_bands(k, rows, rows.window, image, first, end)
            else:
                for row in k.loop(end, first, "row"):
                    rows.run(range(len(rows.layers)), image, row, slot=0)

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
            for slot in k.loop((count - 1) * window.stride + window.reach, first_new_slot, "slot"):
                row = k.let(top * window.stride - window.pad + slot, "row")
                with k.when(within(row, window.input_rows)):
                    rows.run(range(window.layer), image, row, slot)
                with k.when(~within(row, window.input_rows)):
                    rows.pad(slot)
            for row in k.loop(count, name="row"):
                rows.run(range(window.layer, len(rows.layers)), image, top + row, slot=row * window.stride)

    def estimate(self, workload: Workload) -> float:
        layers, window = _by_rows(workload.variant)
        images, _, height, _ = workload.task.output.shape
        parts = min(self.parts, height)
        target = workload.target
        row_cycles = [_row_schedule(layer, target).estimate(Workload(layer, target)) for layer in layers]
        cycles = height * sum(row_cycles)
        if window:
            row_size = layers[window.layer - 1].output.type.size
            extra_rows = height * (window.stride - 1) + parts * window.overlap
            cycles += extra_rows * sum(row_cycles[: window.layer])
            cycles += ceil_div(height, self.band) * window.overlap * row_size * fitted.STRIP_MOVE
            written_and_read = 2 * height * window.stride * row_size
            strip_size = (self.band * window.stride + window.overlap) * row_size
            cycles += cost.fetch(workload, written_and_read, (1 + fitted.STRIP_MARGIN) * strip_size)
        return cost.on_threads(workload, images * cycles, images * parts)


class _RowEmitter:
    """Writes a chain's layers for single rows. Each layer's result is one row of scratch, or the window's strip."""

    def __init__(self, k: KernelBuilder, io: Operands, band: int) -> None:
        self._k = k
        self._io = io
        self.layers, self.window = _by_rows(io.variant)
        self._strip = self.window.layer - 1 if self.window else -1  # the layer whose results it holds
        self._results = []
        for number, layer in enumerate(self.layers[:-1]):
            rows = self.window.rows_for(band) if self.window and number == self._strip else 1
            self._results.append(k.scratch("rows", rows * layer.output.type.size, "private", layer.output.dtype))

    def run(self, numbers: range, image: Expr, row: Expr, slot: Index) -> None:
        """Write some of the layers for one row. `slot` is where they write or begin to read in the strip."""
        io = self._io
        chain = io.variant.task.op
        assert isinstance(chain, Chain)
        results = [self._slot(slot) if at == self._strip else start for at, start in enumerate(self._results)]
        for number in numbers:
            layer = self.layers[number]
            sources = chain.layers[number].operands
            inputs = [results[number - 1] if at == PREVIOUS else _row(io.inputs[at], image, row) for at in sources]
            output = results[number] if number < len(results) else _row(io.output, image, row)
            with self._k.inlined(sources):
                starts = [self._k.pin(start) for start in (*inputs, output)]
                _row_schedule(layer, io.target).emit(self._k, Operands(self._k, layer, io.target, starts))

    def copy(self, source: Index, slot: Index) -> None:
        start = self._slot(source)
        self._fill(slot, lambda at, count: (start + at).load(count))

    def pad(self, slot: Index) -> None:
        """Fill a slot with what the window takes for a row outside the image."""
        sliding = self.layers[self._strip + 1]
        op = sliding.task.op
        value = identity(op.reducer if isinstance(op, Pool) else "sum", sliding.output.dtype)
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
