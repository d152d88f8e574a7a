"""Layers that run together on strips of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

from strop.graph.chains import is_pointwise
from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, minimum, where, with_lanes, within
from strop.ir.loops import Pointer, View, ceil_div
from strop.ir.tensor import TensorType, identity, placeholder
from strop.ops import Conv, Pool
from strop.ops.chain import PREVIOUS, Chain
from strop.targets import Target
from strop.templates import cost
from strop.templates.operands import Operands
from strop.templates.template import Schedule, Template, Workload, knob

ROW = 2  # the axis


@dataclass(frozen=True)
class _Window:
    """The sliding layer of a chain, along the rows."""

    layer: int
    reach: int
    stride: int
    pad: int
    input_rows: int


@lru_cache(maxsize=256)
def _by_rows(variant: Variant) -> tuple[list[Variant], _Window | None]:
    """Each layer as a kernel that makes one row of one image."""
    chain = variant.task.op
    assert isinstance(chain, Chain)
    stages, window, rows = chain.stages(*(placeholder(x.shape, x.dtype) for x in variant.inputs)), None, []

    def cut(operand: Operand, height: int = 1) -> Operand:
        shape, strides = (1, 1, 1, 1, *operand.shape)[-4:], (0, 0, 0, 0, *operand.strides)[-4:]
        down = strides[ROW] * (height > 1)
        return Operand((1, shape[1], height, shape[3]), FLOAT32, (0, strides[1], down, strides[3]), operand.constant)

    def held(tensor: TensorType, height: int = 1) -> Operand:
        return Operand.dense(TensorType((1, tensor.shape[1], height, tensor.shape[3])), channels_last(4))

    for number, (layer, (tensors, result)) in enumerate(zip(chain.layers, stages)):
        op, height = layer.op, 1
        if isinstance(op, Conv | Pool) and not is_pointwise(Task(op, tuple(x.type for x in tensors[: layer.own]))):
            height = op.reach(op.kernel if isinstance(op, Pool) else tensors[1].shape[2:])[0]
            window = _Window(number, height, op.strides[0], op.pads[0], tensors[0].shape[ROW])
            op = replace(op, pads=(0, op.pads[1], 0, op.pads[3]))
        inputs = [
            held(x.type, height) if n == PREVIOUS else cut(variant.inputs[n]) for n, x in zip(layer.operands, tensors)
        ]
        if isinstance(op, Conv):
            inputs[1] = variant.inputs[layer.operands[1]]
        output = cut(variant.output) if number == len(stages) - 1 else held(result.type)
        rows.append(Variant(Task(op, tuple(x.type for x in inputs[: layer.own])), tuple(inputs), output, layer.steps))
    return rows, window


def _best(variant: Variant, target: Target) -> tuple[Schedule, Workload]:
    from strop.templates.space import default_schedule  # the space lists this template too

    workload = Workload(variant, target)
    return default_schedule(workload, exact=True), workload


def _parts(workload: Workload) -> list[int]:
    return [count for count in (1, 2, 4, 8, 16, 32, 64) if count == 1 or 4 * count <= workload.task.output.shape[ROW]]


def _bands(workload: Workload) -> list[int]:
    return [2, 4, 8] if _by_rows(workload.variant)[1] else [1]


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

    parts: int = knob(_parts, "work items of one image; each makes the rows that it shares with the last again")
    band: int = knob(_bands, "rows of output for which the strip holds the window's input")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return isinstance(variant.task.op, Chain)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        (layers, window), (images, _, height, _) = _by_rows(io.variant), io.output.shape
        parts, lanes = min(self.parts, height), io.target.lanes
        slots = {window.layer - 1: (self.band - 1) * window.stride + window.reach} if window else {}
        sizes = [layer.output.type.size for layer in layers[:-1]]
        held = [k.scratch("rows", slots.get(number, 1) * size, "private") for number, size in enumerate(sizes)]

        def run(numbers: range, image: Expr, row: Expr, slot: Index) -> None:
            """Some layers on one row. Its place in the strip is `slot`."""
            places = [start + slot * size * (number in slots) for number, (start, size) in enumerate(zip(held, sizes))]
            for number in numbers:
                _emit_layer(k, io, number, lambda view: _row(view, image, row), places)

        for image, part in k.parallel(images, parts):
            first, end = k.let(part * height // parts, "first"), k.let((part + 1) * height // parts, "end")
            if window is None:
                for row in k.loop(end, first, "row"):
                    run(range(len(layers)), image, row, 0)
                continue
            strip, size = held[window.layer - 1], sizes[window.layer - 1]
            shared, op = max(window.reach - window.stride, 0), layers[window.layer].task.op
            outside = identity(op.reducer if isinstance(op, Pool) else "sum", FLOAT32)
            for band in k.loop((end - first + self.band - 1) // self.band, name="band"):
                top = k.let(first + band * self.band, "top")
                count = k.let(minimum(end - top, self.band), "count")
                with k.when(band > 0):
                    for slot in k.loop(shared, name="slot"):
                        source = strip + (slot + self.band * window.stride) * size
                        _fill(k, strip + slot * size, size, lanes, lambda at, count: (source + at).load(count))
                for slot in k.loop((count - 1) * window.stride + window.reach, where(band > 0, shared, 0), "slot"):
                    row = k.let(top * window.stride - window.pad + slot, "row")
                    with k.when(within(row, window.input_rows)):
                        run(range(window.layer), image, row, slot)
                    with k.when(~within(row, window.input_rows)):
                        _fill(k, strip + slot * size, size, lanes, lambda _, count: with_lanes(outside, count))
                for row in k.loop(count, name="row"):
                    run(range(window.layer, len(layers)), image, top + row, row * window.stride)

    def estimate(self, workload: Workload) -> float:
        (layers, window), (images, _, height, _) = _by_rows(workload.variant), workload.task.output.shape
        parts, each = min(self.parts, height), [s.estimate(w) for s, w in (_best(x, workload.target) for x in layers)]
        cycles = height * sum(each)
        if window:
            shared, size = max(window.reach - window.stride, 0), layers[window.layer - 1].output.type.size
            cycles += sum(each[: window.layer]) * (height * (window.stride - 1) + parts * shared)
            cycles += ceil_div(height, self.band) * shared * size / 4
            cycles += cost.fetch(
                workload, 2 * height * window.stride * size, 1.5 * (self.band * window.stride + shared) * size
            )
        return cost.on_threads(workload, images * cycles, images * parts)


def _row(view: View, image: Expr, row: Expr) -> Pointer:
    strides = (0, 0, 0, 0, *view.strides)[-4:]
    return view.start + image * strides[0] + row * strides[ROW]


def _emit_layer(
    k: KernelBuilder, io: Operands, number: int, locate: Callable[[View], Pointer], held: Sequence[Pointer]
) -> None:
    chain, variant = io.variant.task.op, _by_rows(io.variant)[0][number]
    assert isinstance(chain, Chain)
    operands = chain.layers[number].operands
    starts = [held[number - 1] if source == PREVIOUS else locate(io.inputs[source]) for source in operands]
    starts.append(held[number] if number < len(held) else locate(io.output))
    with k.inlined(operands):
        _best(variant, io.target)[0].emit(k, Operands(k, variant, io.target, [k.pin(start) for start in starts]))


def _fill(k: KernelBuilder, start: Pointer, size: int, lanes: int, value: Callable[[Expr, int], Expr]) -> None:
    for span in k.overlapping_tiles(size, 4 * lanes):
        k.store(start + span.start, value(span.start, span.size))
