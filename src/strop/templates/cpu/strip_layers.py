"""A chain's layers as kernels that each make a few rows, and the schedules of those."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from strop.graph.chains import is_pointwise
from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand, Task, Variant
from strop.ir.formulas import symbols_in
from strop.ir.sizes import Dim
from strop.ir.substitution import open_sizes_in
from strop.ir.tensor import TensorType, placeholder
from strop.ops import Elementwise, Pool
from strop.ops.chain import PREVIOUS, Chain
from strop.ops.conv import AnyConv
from strop.targets import Target
from strop.templates.auto import Auto
from strop.templates.cpu.coverage import has_poor_vectors
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.few_filters import FewFilters
from strop.templates.cpu.matrix import MatrixUnit
from strop.templates.cpu.quantizing import Quantize
from strop.templates.cpu.rounded_direct import RoundedConv
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.operands import CHANNEL, is_quantized
from strop.templates.ranking import ranked
from strop.templates.template import Schedule, Template, Workload

ROW = 2  # the axis
_LONG_ROW = 128  # pixels
_PREFETCHING_KNOBS = ("prefetch", "downward", "next_weights")
_FLOAT_TEMPLATES = (DirectConv, DepthwiseConv, Pooling)
_INTEGER_TEMPLATES = (*_FLOAT_TEMPLATES, FewFilters, MatrixUnit, Quantize)


@dataclass(frozen=True)
class RowWindow:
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
    window: RowWindow | None
    first_window: RowWindow | None  # of the first layer, which then reads a copy of its rows


@lru_cache(maxsize=256)
def by_rows(variant: Variant, rows: int = 1) -> _RowLayers:
    chain = variant.task.op
    assert isinstance(chain, Chain)
    stages = chain.stages(*(placeholder(x.shape, x.dtype) for x in variant.inputs))
    layers = []
    windows = {}
    for number, (layer, (tensors, result)) in enumerate(zip(chain.layers, stages)):
        op = layer.op
        height = rows
        if isinstance(op, AnyConv | Pool) and not is_pointwise(Task(op, tuple(x.type for x in tensors[: layer.own]))):
            reach = op.reach(op.kernel if isinstance(op, Pool) else tensors[1].shape[2:])[0]
            windows[number] = RowWindow(number, reach, op.strides[0], op.pads[0], tensors[0].shape[ROW])
            height = windows[number].rows_for(rows)
            op = replace(op, pads=(0, op.pads[1], 0, op.pads[3]))  # the strip holds the padding above and below
        inputs = [
            _rows_in_scratch(tensor.type, height) if source == PREVIOUS else _some_rows(variant.inputs[source], rows)
            for source, tensor in zip(layer.operands, tensors)
        ]
        for at, source in enumerate(layer.operands):
            is_filters = isinstance(op, AnyConv) and at == 1
            if is_filters or is_parameter(variant, source):
                inputs[at] = variant.inputs[source]
        if number == 0 and windows:
            inputs[0] = _copied_rows(variant.inputs[layer.operands[0]], height)
        is_last = number == len(stages) - 1
        output = _some_rows(variant.output, rows) if is_last else _rows_in_scratch(result.type, rows)
        task = Task(op, tuple(x.type for x in inputs[: layer.own]))
        layers.append(Variant(task, tuple(inputs), output, layer.steps))
    first_window = windows.pop(0, None)
    return _RowLayers(layers, next(iter(windows.values()), None), first_window)


def row_copy(source: Operand, destination: Operand) -> Variant:
    """Return a kernel that copies one row of an image, or fills it with a scalar."""
    to = _some_rows(destination, 1)
    row = Operand(to.shape, source.dtype, _some_rows(source, 1).strides)
    return Variant(Task(Elementwise("identity"), (to.type,)), (row,), to)


def is_parameter(variant: Variant, source: int) -> bool:
    """Whether a layer's operand is a scale, a zero point or a table, which quantised layers take as a scalar."""
    return variant.task.multiplies_integers and source != PREVIOUS and not variant.inputs[source].shape


def as_image(values: tuple[Dim, ...], missing: int) -> tuple[Dim, ...]:
    """Extend a shape or its strides to four axes, as broadcasting does."""
    return (missing,) * (4 - len(values)) + values


def _some_rows(operand: Operand, rows: int) -> Operand:
    _, channels, height, width = as_image(operand.shape, 1)
    _, channel_stride, row_stride, column_stride = as_image(operand.strides, 0)
    if 1 in (height, rows):
        rows = 1
        row_stride = 0
    strides = (0, channel_stride, row_stride, column_stride)
    return Operand((1, channels, rows, width), operand.dtype, strides, operand.constant)


def _rows_in_scratch(tensor: TensorType, height: int) -> Operand:
    _, channels, _, width = tensor.shape
    return Operand.dense(TensorType((1, channels, height, width), tensor.dtype), channels_last(4))


def _copied_rows(image: Operand, height: int) -> Operand:
    """Planar rows stay planar, since a convolution has the quickest way to interleave them."""
    _, channels, _, width = image.shape
    order = channels_last(4) if image.strides[CHANNEL] == 1 else None
    return Operand.dense(TensorType((1, channels, height, width), image.dtype), order)


@lru_cache(maxsize=1024)
def row_schedule(layer: Variant, target: Target) -> Schedule:
    """Return the exact schedule with the best estimate for a layer's rows. An open width counts as a long one."""
    symbols = {number for size in open_sizes_in(layer) for number in symbols_in(size)}
    expected = (((_LONG_ROW,) * (max(symbols) + 1), 1.0),) if symbols else ()
    workload = Workload(layer, target, expected=expected).usual
    offered: tuple[type[Template], ...] = _INTEGER_TEMPLATES if is_quantized(layer) else _FLOAT_TEMPLATES
    if layer.task.precision:
        offered = (RoundedConv,)
    templates: list[type[Template]] = [t for t in offered if t.applies(layer) and t.runs_on(layer, target)]
    if not templates or has_poor_vectors(workload):
        templates.append(Auto)
    choices = {template: template.choices(workload) for template in templates}
    if not is_quantized(layer):  # after the first row, the cache holds the weights and the strip
        for knobs in choices.values():
            knobs.update({name: [False] for name in _PREFETCHING_KNOBS if name in knobs})
    return ranked(workload, choices)[0]
