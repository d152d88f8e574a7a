"""Random convolutions of bytes, whose results must be exact. They are drawn like the floats of `cases`."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from templates import cases, open_cases, reference

from strop import ops
from strop.errors import ShapeError
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import value_of
from strop.ir.tensor import TensorType
from strop.ops.epilogue import Argument, EpilogueStep, StepResult
from strop.ops.integer_products import IntegerConv, IntegerConvTranspose
from strop.templates import Workload
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.few_filters import FewFilters
from strop.templates.cpu.integer_winograd import IntegerWinograd
from strop.templates.cpu.sliding import DepthwiseConv
from strop.templates.cpu.subpixel import SubpixelConv

_INTEGER_OPS = {ops.Conv: IntegerConv, ops.ConvTranspose: IntegerConvTranspose}
_FLOAT_OPS = {integer: plain for plain, integer in _INTEGER_OPS.items()}


def _convolution(draw):
    """Often a stem, or in small groups, or deep enough to skip its padding."""
    task = cases.convolution(draw)
    if draw.random() < 0.5:
        return task
    stem = (1, draw.choice((1, 2, 3, 3, 6)), draw.choice(cases.COUNTS))
    deep = (1, draw.choice((96, 131)), draw.choice((1, 19)))
    small_groups = (draw.choice((2, 6, 8, 12)), draw.choice((2, 4, 8)), draw.choice((1, 4, 4, 8, 24)))
    return _with_channels(task, *draw.choice((stem, deep, deep, small_groups)))


def _few_filters(draw):
    return _with_channels(
        cases.convolution(draw), 1, draw.choice((3, 8, 9, 24, 64, 67, 131)), draw.choice((1, 1, 3, 8))
    )


def _with_channels(task, groups, channels, filters):
    (images, _, *spatial), kernel = task.inputs[0].shape, task.inputs[1].shape[2:]
    sizes = (groups * filters, channels) if isinstance(task.op, ops.Conv) else (groups * channels, filters)
    x, weights = TensorType((images, groups * channels, *spatial)), TensorType(sizes + kernel)
    return Task(replace(task.op, groups=groups), (x, weights))


def _in_small_groups(draw):
    """Mostly depthwise. A row may be longer than a work item, and a window too wide to unroll."""
    task = cases.convolution(draw, depthwise=True)
    channels, filters = draw.choice([(1, 1)] * 5 + [(1, 2), (1, 8), (2, 1), (2, 2), (3, 4), (4, 4), (8, 2)])
    (images, _, *spatial), kernel = task.inputs[0].shape, task.inputs[1].shape[2:]
    if draw.random() < 0.15:
        spatial[-1], kernel = draw.choice((70, 150)), (*kernel[:-1], draw.choice((3, 37)))
    groups = task.op.groups
    x, weights = TensorType((images, groups * channels, *spatial)), TensorType((groups * filters, channels, *kernel))
    return Task(ops.Conv(task.op.strides, task.op.dilations, task.op.pads, groups), (x, weights))


def _small_window(draw):
    groups, channels = draw.choice(((1, 8), (1, 19), (1, 64), (1, 131), (2, 16)))
    return _with_channels(cases.convolution(draw), groups, channels, draw.choice((1, 16, 19, 40)))


TASKS = {
    DirectConv: _convolution,
    IntegerWinograd: _small_window,
    FewFilters: _few_filters,
    SubpixelConv: cases.few_transposed_filters,
    DepthwiseConv: _in_small_groups,
}


def _as(table, op):
    return table[type(op)](op.strides, op.dilations, op.pads, op.groups)


def _on_integers(draw, template, task):
    x, weights = task.inputs
    is_wide = template is DepthwiseConv and draw.random() < 0.3
    inputs = (
        TensorType(x.shape, "uint8"),
        TensorType(weights.shape, "int16" if is_wide else "int8"),
        TensorType((), "uint8"),
    )
    return Task(_as(_INTEGER_OPS, task.op), inputs)


def _with_layouts(draw, task):
    """Its epilogue may add a bias or a whole tensor, read the sums again, and keep only their low bytes."""
    x, weights, zero = task.inputs
    inputs = [cases.operand(draw, x), Operand.dense(weights, constant=True), Operand.dense(zero)]
    shape = task.output.shape
    by_channel = (shape[1], *[1] * (len(shape) - 2))
    steps = []
    for _ in range(draw.choice((0, 1, 1, 2))):
        added = TensorType(draw.choice((by_channel, by_channel, cases.broadcastable(draw, shape))), "int32")
        inputs.append(cases.operand(draw, added))
        steps.append(EpilogueStep("add", tuple(draw.sample((StepResult(len(steps)), Argument(len(inputs) - 1)), 2))))
    if steps and draw.random() < 0.2:
        steps.append(EpilogueStep("max", (StepResult(len(steps)), StepResult(0))))
    dtype = draw.choice(("int32", "int32", "uint8"))
    if dtype == "uint8":
        steps.append(EpilogueStep("to_uint8", (StepResult(len(steps)),)))
    return Variant(task, tuple(inputs), cases.operand(draw, TensorType(shape, dtype), broadcasts=False), tuple(steps))


def variant(draw, template):
    while True:
        with suppress(ShapeError):  # a window that does not fit
            drawn = _with_layouts(draw, _on_integers(draw, template, TASKS[template](draw)))
            if drawn.task.flops < 2e7 and template.applies(drawn):
                return drawn


def open_variant(draw, template):
    """An open variant, and a few values of its symbols."""
    while True:
        with suppress(ShapeError):
            task, sizes = open_cases.opened(draw, TASKS[template](draw))
            drawn, meanings = with_own_symbols(_with_layouts(draw, _on_integers(draw, template, task)))
            others = [[draw.choice(open_cases.EDGES) for _ in sizes] for _ in range(12)]
            requests = [request for request in (sizes, *others) if open_cases.is_valid(task, request)][:5]
            if drawn.is_open and requests and template.applies(drawn):
                return drawn, [tuple(value_of(meaning, request) for meaning in meanings) for request in requests]


def schedule(draw, template, drawn, target):
    """From the variant's own space, or with knob values from another task's."""
    own, foreign = (template.choices(Workload(x, target, threads=16)) for x in (drawn, variant(draw, template)))
    return template(**{name: draw.choice(draw.choice((own, own, foreign))[name]) for name in own})


def arrays(draw, drawn):
    """Of the whole range of bytes. Sometimes every product is 255 times -128, which saturates sums of 16 bits."""
    noise, result = np.random.default_rng(draw.getrandbits(32)), []
    is_extreme = draw.random() < 0.15
    for number, x in enumerate(drawn.inputs):
        stored = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides)]
        limit = 255 if number == 1 else 1 << 20  # weights of 16 bits are bytes less their zero point
        values = noise.integers(max(x.dtype.min, -limit), min(x.dtype.max, limit), stored, endpoint=True)
        if is_extreme and number < 3:
            values = (255, -128, 0)[number]
        elif number == 2:  # padding is skipped where it is multiplied as 0
            values = draw.choice((0, 128, values, values))
        result.append(np.broadcast_to(np.asarray(values, x.dtype), x.shape))
    return result


def expected(drawn, inputs):
    x, weights, zero = (array.astype(np.float64) for array in inputs[:3])
    sums = reference.apply(_as(_FLOAT_OPS, drawn.task.op), x - zero, weights).astype(np.int32)
    return reference.step_by_step(drawn.steps, sums, inputs)[-1]
