"""Random tasks, layouts, fused steps and schedules. `draw` is a `random.Random`."""

from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np
from msgspec import structs
from templates import reference

from strop import ops
from strop.errors import ShapeError
from strop.graph.layout.blocks import BLOCK, has_whole_blocks
from strop.graph.narrow import NARROW_DTYPES, rounded_to
from strop.graph.task import Operand, Task, Variant
from strop.ir.dtypes import DType
from strop.ir.sizes import maybe
from strop.ir.tensor import TensorType
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.ops.packed import Encoding, PackedMatMul
from strop.ops.quantization import QuantizationParameters
from strop.ops.recurrent import Gru, Lstm, Recurrent, Rnn
from strop.ops.rotary import Rotate
from strop.templates import Workload
from strop.templates.auto import Auto
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.attention_weights import SoftmaxOfProduct
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.packed import PackedProduct
from strop.templates.cpu.paired import PairedProduct
from strop.templates.cpu.range_scan import RangeScan
from strop.templates.cpu.recurrent import SharedRecurrence
from strop.templates.cpu.rotary import Rotary
from strop.templates.cpu.rows import Rows
from strop.templates.cpu.single_query import SingleQuery
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.cpu.small_winograd import SmallWinograd
from strop.templates.cpu.strassen import Strassen
from strop.templates.cpu.subpixel import SubpixelConv
from strop.templates.cpu.winograd import Winograd

COUNTS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 33, 67)  # around each vector width


def _task(op, *shapes):
    return Task(op, tuple(s if isinstance(s, TensorType) else TensorType(tuple(s)) for s in shapes))


def _window(draw):
    """Spatial extents, kernel, and the attributes of a windowed operator."""
    rank = draw.choice((1, 2, 2, 2, 3))

    def each(*values):
        return tuple(draw.choice(values) for _ in range(rank))

    spatial = each(1, *range(1, (0, 40, 15, 7)[rank]))
    kernel = each(1, 2, 3, 3, 3, *((), (4, 5, 7, 8, 15), (4, 5, 7), ())[rank])
    if draw.random() < 0.2:
        return spatial, kernel, (each(1), each(1), each(0) * 2)
    pads = draw.choice(((0, 1), (0, 1, 2, 3), (-2, -1, 0, 1, 2), (0, 1, 6)))
    return spatial, kernel, (each(1, 1, 1, 2, 2, 3), each(1, 1, 1, 2, 3), each(*pads) + each(*pads))


def convolution(draw, depthwise=False):
    spatial, kernel, geometry = _window(draw)
    groups, channels, filters = draw.choice((1, 1, 1, 2, 3)), draw.choice(COUNTS), draw.choice(COUNTS)
    if depthwise or draw.random() < 0.1:
        groups, channels, filters = draw.choice(COUNTS), 1, 1 if depthwise else draw.choice((1, 2))
    if depthwise and draw.random() < 0.5:
        channels = filters = draw.choice((2, 4, 8))
    x = (draw.choice((1, 1, 2, 3)), groups * channels, *spatial)
    if draw.random() < 0.35:
        return _task(ops.ConvTranspose(*geometry, groups), x, (groups * channels, filters, *kernel))
    return _task(ops.Conv(*geometry, groups), x, (groups * filters, channels, *kernel))


def small_image(draw):
    spatial = draw.choice(((1, 1), (4, 4), (5, 5), (7, 7), (1, 9), (8, 5)))
    kernel, strides = zip(*draw.choices(((2, 1), (3, 1), (3, 1), (5, 1), (3, 2), (3, 2), (7, 2), (4, 3)), k=2))
    pads, channels = tuple(draw.choices((-1, 0, 1, 1, 1, 2, 4), k=4)), draw.choice(COUNTS)
    x = (draw.choice((1, 2, 3)), channels, *spatial)
    return _task(ops.Conv(strides, (1, 1), pads), x, (draw.choice(COUNTS), channels, *kernel))


def few_transposed_filters(draw):
    spatial, kernel, (strides, dilations, pads) = _window(draw)
    spatial = (*spatial[:-1], draw.choice((spatial[-1], spatial[-1], 250)))  # a long row is done in pieces
    op = ops.ConvTranspose((*strides[:-1], draw.choice((1, 2, 2, 3, 4, 8))), (1,) * len(dilations), pads)
    channels = draw.choice(COUNTS)
    return _task(op, (draw.choice((1, 2)), channels, *spatial), (channels, draw.choice((1, 1, 2, 3, 8)), *kernel))


def pooling(draw):
    spatial, kernel, geometry = _window(draw)
    ceil_mode, count_pads = draw.random() < 0.5, draw.random() < 0.5
    op = draw.choice(
        (ops.MaxPool(*geometry, kernel, ceil_mode), ops.AveragePool(*geometry, kernel, ceil_mode, count_pads))
    )
    return _task(op, (draw.choice((1, 1, 2)), draw.choice(COUNTS), *spatial))


def broadcastable(draw, shape):
    kept = shape[draw.choice((0, draw.randint(0, len(shape)))) :]
    return tuple(size if draw.random() < 0.6 else 1 for size in kept)


def matmul(draw):
    batch = tuple(draw.randint(1, 3) for _ in range(draw.randint(0, 3)))
    rows, depth, columns = (draw.choice(COUNTS) for _ in range(3))
    a, b = (*broadcastable(draw, batch), rows, depth), (*broadcastable(draw, batch), depth, columns)
    return _task(ops.MatMul(), a, b)


def packed_product(draw):
    bits = draw.choice((2, 4, 4, 4, 8))
    block = draw.choice((16, 32, 32, 32, 64, 128, 1, 3, 20, 200))
    depth = draw.choice((block, 3 * block, 18 * block, draw.randint(1, 5 * block), draw.randint(1, 600)))
    rounds = draw.random() < 0.6
    zero = draw.choice((2 ** (bits - 1), None, draw.choice((0, 1, 2**bits - 1))))
    levels = ()
    if bits < 8 and not rounds and draw.random() < 0.3:
        zero, levels = 0, tuple(draw.randint(-64, 64) / 8 for _ in range(2**bits))
    gate, columns = (), draw.choice((*COUNTS, 64, 130))
    if draw.random() < 0.35:
        gate = (EpilogueStep("tanh", (StepResult(0),)), EpilogueStep("mul", (StepResult(1), Argument(0))))
        columns = 32 * draw.randint(1, 5)
    encoding = Encoding(bits, block, depth, columns, zero, levels)
    inputs = [(*draw.choice(((), (1,), (2,))), draw.choice(COUNTS), depth), TensorType(encoding.codes_shape, "uint8")]
    inputs += [TensorType(encoding.scales_shape, draw.choice(("float32", "float16", "bfloat16")))]
    inputs += [TensorType(encoding.scales_shape, draw.choice(("uint8", "float32")))] * (zero is None)
    epsilon = draw.choice((None, 0.25))
    if draw.random() < 0.25:
        dtype = DType.of(draw.choice(("float32", "float16", "bfloat16")))
        encoding, rounds = Encoding.of_floats(dtype, depth, columns), False
        inputs = [inputs[0], TensorType(encoding.codes_shape, dtype)]
    return _task(PackedMatMul(encoding, rounds, epsilon, gate), *inputs, *[(depth,)] * (epsilon is not None))


def large_product(draw, depths=(96, 100, 192, 204)):
    depth, columns = draw.choice(depths), draw.choice((64, 65, 100, 131, 192))
    if draw.random() < 0.5:
        return _task(ops.MatMul(), (draw.randint(1, 3), draw.choice(COUNTS[7:]), depth), (depth, columns))
    op = ops.Conv((draw.choice((1, 2)), draw.choice((1, 2))), (1, 1), (0,) * 4)
    return _task(op, (draw.randint(1, 2), depth, draw.randint(4, 9), draw.randint(4, 9)), (columns, depth, 1, 1))


def any_shape(draw):
    rank = draw.randint(1, 4)
    sizes = [draw.choice((*COUNTS, 600, 4200) if rank < 3 else COUNTS)]
    sizes += [draw.choice(COUNTS[:12]) for _ in range(rank - 1)]
    return tuple(draw.sample(sizes, rank))


def rows(draw):
    shape = any_shape(draw)
    axes = tuple(sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape)))))
    return _task(draw.choice((ops.Softmax(axes), ops.Normalize(axes, 0.01, draw.random() < 0.7))), shape)


def attention(draw, has_values=True):
    batch = tuple(draw.randint(1, 3) for _ in range(draw.randint(0, 2)))
    queries, depth, keys, columns = (draw.choice(COUNTS) for _ in range(4))
    matrices = [(*broadcastable(draw, batch), *sizes) for sizes in ((queries, depth), (depth, keys), (keys, columns))]
    matrices = matrices if has_values else matrices[:2]
    masks = [broadcastable(draw, (*batch, queries, keys)) for _ in range(draw.randint(0, 2))]
    steps = [EpilogueStep("mul", (StepResult(0), Scalar(0.5, "float32")))]
    steps += [
        EpilogueStep(draw.choice(("add", "min")), (StepResult(1 + at), Argument(len(matrices) + at)))
        for at in range(len(masks))
    ]
    if not has_values:
        return _task(AttentionWeights(tuple(steps)), *matrices, *masks)
    is_masked = draw.random() < 0.5
    sinks = [(*broadcastable(draw, (*matrices[0][:-2], queries)), 1)] if is_masked and draw.random() < 0.7 else []
    return _task(Attention(tuple(steps), draw.random() < 0.5, is_masked, bool(sinks)), *matrices, *masks, *sinks)


def rotation(draw):
    rows = tuple(draw.randint(1, 9) for _ in range(draw.randint(0, 3)))
    pairs = draw.choice((1, 3, 4, 8, 20, 32))
    tables = [(*broadcastable(draw, rows), pairs * draw.randint(1, 2)) for _ in range(2)]
    return _task(Rotate(pairs, draw.random() < 0.5), (*rows, 2 * pairs + draw.choice((0, 0, 1, 20))), *tables)


def recurrence(draw):
    steps, batch, hidden = draw.choice((1, 2, 5)), draw.choice(COUNTS[:12]), draw.choice((*COUNTS, 150))
    sigmoid, tanh = ("sigmoid", ()), ("tanh", ())
    common = {"reverse": draw.random() < 0.5, "clip": draw.choice((None, 0.75))}
    op, own = draw.choice(
        [
            (Rnn((tanh,), **common), []),
            (Gru((sigmoid, tanh), **common, linear_before_reset=True), [(hidden,)]),
            (Lstm((sigmoid, tanh, tanh), **common), []),
            (Lstm((sigmoid, tanh, tanh), **common, input_forget=draw.random() < 0.5), [(3 * hidden,)]),
        ]
    )
    width = op.gates * hidden
    counts = TensorType((steps, batch), "bool")
    return _task(op, (steps, batch, width), (hidden, width), (op.parts, batch, hidden), counts, *own)


def regrouped(draw, shape):
    """Another shape with as many elements."""
    sizes, rest = [], prod(shape)
    for _ in range(draw.randint(0, 4)):
        sizes.append(draw.choice([size for size in range(1, min(rest, 70) + 1) if rest % size == 0]))
        rest //= sizes[-1]
    return tuple(draw.sample([*sizes, rest], len(sizes) + 1))


def movement(draw, shape):
    match draw.randrange(4):
        case 0:
            return ops.Reshape(regrouped(draw, shape))
        case 1:
            return ops.Transpose(tuple(draw.sample(range(len(shape)), len(shape))))
        case 2:
            return ops.Expand((2, *(size if size > 1 else draw.choice((1, 5)) for size in shape)))
    picks = [range(size)[draw.choice((None, draw.randrange(size))) :: draw.choice((1, 2, -1, -3))] for size in shape]
    return ops.Slice(*(tuple(p.start for p in picks), tuple(p.step for p in picks), tuple(map(len, picks))))


def other(draw):
    """An operator that has no template."""
    shape = any_shape(draw)
    axes = tuple(sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape)))))
    axis = draw.choice(axes)
    match draw.randrange(9):
        case 0 | 1:
            return _task(ops.Reduce(draw.choice(("sum", "mean", "max", "min")), axes), shape)
        case 2:
            return rows(draw)
        case 3:
            function = draw.choice(("add", "sub", "mul", "min", "max"))
            return _task(ops.Elementwise(function), broadcastable(draw, shape), broadcastable(draw, shape))
        case 4:
            mode = draw.choice(("constant", "reflect", "edge", "wrap"))
            pads = tuple(draw.choice((0, 0, 1, 2, 5)) for _ in shape * 2)
            return _task(ops.Pad(pads, mode), shape, *[()] * (mode == "constant"))
        case 5:
            indices = TensorType(draw.choice(((), (1,), (9,), (2, 3))), draw.choice(("int32", "int64")))
            return _task(ops.Gather(axis), shape, indices)
        case 6:
            table = (draw.choice(COUNTS[:12]), draw.choice((1, 2, 4)))
            return _task(ops.Interpolate(axis), shape, TensorType(table, "int32"), table)
        case 7:
            sizes = [draw.choice((0, 1, 3, 8)) for _ in range(draw.randint(0, 3))]
            parts = [shape, *((*shape[:axis], size, *shape[axis + 1 :]) for size in sizes)]
            return _task(ops.Concat(axis), *draw.sample(parts, len(parts)))
    return _task(movement(draw, shape), shape)


TASKS = {
    DirectConv: convolution,
    Winograd: convolution,
    SmallWinograd: small_image,
    SubpixelConv: few_transposed_filters,
    DepthwiseConv: lambda draw: convolution(draw, depthwise=True),
    Pooling: pooling,
    TiledMatMul: matmul,
    PackedProduct: packed_product,
    BlockedAttention: attention,
    SoftmaxOfProduct: lambda draw: attention(draw, has_values=False),
    SingleQuery: lambda draw: attention(draw, has_values=draw.random() < 0.5),
    Rotary: rotation,
    SharedRecurrence: recurrence,
    Rows: rows,
    RangeScan: lambda draw: _task(QuantizationParameters(), any_shape(draw)),
    Strassen: large_product,
    PairedProduct: lambda draw: large_product(draw, depths=(32, 35, 49, 96, 201)),
    Auto: lambda draw: draw.choice((convolution, pooling, matmul, attention, *[other] * 7))(draw),
}
# test_packed.py and test_paired.py draw the schedules of the others.
QUICK_TO_BUILD = [template for template in TASKS if template not in (PackedProduct, PairedProduct)]


def operand(draw, tensor, broadcasts=True):
    """Channels-last, planar or in any order; perhaps a view with gaps, reversed axes or repeats."""
    rank = len(tensor.shape)
    channels_last = [0, *range(2, rank), 1] if rank > 1 else range(rank)
    order = draw.choice((channels_last, channels_last, range(rank), draw.sample(range(rank), rank)))
    is_view, strides, step = draw.random() < 0.4, [0] * rank, 1
    for axis in reversed(order):
        skip, gap = (draw.choice((1, 1, 1, 2, -1, 1 - broadcasts)), draw.choice((0, 3))) if is_view else (1, 0)
        strides[axis] = step * skip * maybe(tensor.shape[axis] > 1)
        step *= (tensor.shape[axis] * abs(skip) or 1) + gap * maybe(step < 4096)
    return Operand(tensor.shape, tensor.dtype, tuple(strides))


def weights(draw, task):
    """The second input as a constant. That of a product may fit in 16 bits."""
    dense = Operand.dense(task.inputs[1], constant=True)
    if not isinstance(task.op, ops.MatMul):
        return dense
    return structs.replace(dense, narrow=draw.choice((None, *NARROW_DTYPES)))


def with_packed_weights(task, inputs):
    """Packed weights are always dense constants."""
    count = task.op.encoding.tensors if isinstance(task.op, PackedMatMul) else 0
    return [inputs[0], *(Operand.dense(x, constant=True) for x in task.inputs[1 : 1 + count]), *inputs[1 + count :]]


def blocked_operand(draw, tensor):
    """Mostly blocked, if it can be; perhaps a view with gaps or reversed axes."""
    if not has_whole_blocks(tensor) or draw.random() < 0.2:
        return operand(draw, tensor, broadcasts=False)
    shape = (tensor.shape[0], tensor.shape[1] // BLOCK, *tensor.shape[2:])
    is_view, strides, step = draw.random() < 0.3, [], BLOCK
    for size in reversed(shape):
        skip, gap = (draw.choice((1, 1, 2, -1)), draw.choice((0, 2))) if is_view else (1, 0)
        strides.insert(0, step * skip * maybe(size > 1))
        step *= size * abs(skip) + gap
    return Operand(tensor.shape, tensor.dtype, tuple(strides), block=BLOCK)


def _steps(draw, shape, inputs, operand=operand):
    """Appends to `inputs` what the steps read."""
    steps = []

    def second():
        match draw.randrange(4):
            case 0:
                return Scalar(draw.choice((0.5, -0.25, 0.0)), "float32")
            case 1:
                return StepResult(0)
        inputs.append(operand(draw, TensorType(broadcastable(draw, shape))))
        return Argument(len(inputs) - 1)

    for _ in range(draw.choice((0, 1, 2, 3))):
        last = StepResult(len(steps))
        match draw.randrange(6):
            case 0 | 1:
                function = draw.choice(("relu", "neg", "abs", "sigmoid", "tanh", "hard_swish"))
                steps.append(EpilogueStep(function, (last,)))
            case 2:
                steps.append(EpilogueStep("clip", (last, Scalar(-1.0, "float32"), Scalar(6.0, "float32"))))
            case 3:  # a choice whose sides meet, so that rounding cannot change the result
                steps.append(EpilogueStep("less", (last, limit := second())))
                steps.append(EpilogueStep("where", (StepResult(len(steps)), limit, last)))
            case _:
                function = draw.choice(("add", "sub", "mul", "min", "max"))
                steps.append(EpilogueStep(function, tuple(draw.sample((last, second()), 2))))
    return tuple(steps)


def variant(draw, template):
    while True:
        with suppress(ShapeError):  # a window that does not fit
            task = TASKS[template](draw)
            inputs = [operand(draw, tensor) for tensor in task.inputs]
            if len(inputs) > 1 and draw.random() < 0.6:
                inputs[1] = weights(draw, task)
            inputs = with_packed_weights(task, inputs)
            steps = _steps(draw, task.output.shape, inputs)
            drawn = Variant(task, tuple(inputs), operand(draw, task.output, broadcasts=False), steps)
            if task.flops < 4e7 and template.applies(drawn):
                return drawn


def _in_blocks(draw, task):
    """The same window over channels that are mostly whole blocks."""
    (images, _, *spatial), op = task.inputs[0].shape, task.op
    if isinstance(op, ops.Pool):
        return _task(op, (images, draw.choice((32, 48, 80)), *spatial))
    groups, channels, filters = draw.choice(
        [(1, draw.choice((3, 16, 32, 48, 80, 144)), draw.choice((7, 16, 32, 48, 80)))] * 6
        + [(2, 16, 32), (2, 32, 16), (2, 24, 16), (4, 8, 12), (8, 4, 16)]
        + [(total // size, size, size) for size in (1, 1, 2, 4, 8) for total in draw.sample((32, 48, 80), 1)]
    )
    sizes = (groups * filters, channels) if isinstance(op, ops.Conv) else (groups * channels, filters)
    return _task(replace(op, groups=groups), (images, groups * channels, *spatial), sizes + task.inputs[1].shape[2:])


def blocked_variant(draw, template):
    """Of a convolution or a pool, with at least one blocked operand."""
    while True:
        with suppress(ShapeError):
            task = _in_blocks(draw, TASKS[template](draw))
            inputs = [blocked_operand(draw, task.inputs[0])]
            inputs += [Operand.dense(weights, constant=draw.random() < 0.7) for weights in task.inputs[1:]]
            steps = _steps(draw, task.output.shape, inputs, blocked_operand)
            if draw.random() < 0.4:  # a residual
                inputs.append(blocked_operand(draw, task.output))
                steps += (EpilogueStep("add", (StepResult(len(steps)), Argument(len(inputs) - 1))),)
            drawn = Variant(task, tuple(inputs), blocked_operand(draw, task.output), steps)
            if task.flops < 2e7 and drawn.has_blocks and template.applies(drawn):
                return drawn


def schedule(draw, template, drawn, target):
    """From the variant's own space, or with knob values from another task's. Many threads have the most values."""
    choices = template.choices(Workload(drawn, target, threads=16))
    if draw.random() < 0.4:
        foreign = template.choices(Workload(variant(draw, template), target, threads=16))
        choices = {name: draw.choice((values, foreign[name], foreign[name])) for name, values in choices.items()}
    return template(**{name: draw.choice(values) for name, values in choices.items()})


def arrays(draw, drawn):
    """Contents for the inputs. Those with a stride of 0 repeat, and products stay near 1 in size."""
    noise, task, result = np.random.default_rng(draw.getrandbits(32)), drawn.task, []
    for number, x in enumerate(drawn.inputs):
        if isinstance(task.op, PackedMatMul) and 0 < number <= task.op.encoding.tensors:
            result.append(_packed_array(noise, task.op.encoding, number, x))
            continue
        stored = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides)]
        if x.dtype == "float32":
            values = noise.standard_normal(stored)
        elif x.dtype == "bool":
            values = noise.random(stored) < 0.8
        else:
            values = noise.integers(0, task.inputs[0].shape[task.op.axis], stored)
        if number == 1 and isinstance(task.op, ops.Conv | ops.ConvTranspose | ops.MatMul):
            values /= max(task.flops / 2 / task.output.size, 1) ** 0.5
        if number == 1 and isinstance(task.op, Attention | AttentionWeights | Recurrent):
            values /= x.shape[-2] ** 0.5
        if x.narrow:
            values = rounded_to(x.narrow, np.asarray(values))
        result.append(np.broadcast_to(np.asarray(values, x.dtype), x.shape))
    return result


def _packed_array(noise, encoding, number, x):
    """Codes, scales or zero points. The codes that only fill up have any value too."""
    if encoding.has_floats:
        return (noise.standard_normal(x.shape) / encoding.depth**0.5).astype(x.dtype.numpy)
    if number == 1:
        return noise.integers(0, 256, x.shape, np.uint8)
    if number == 3:
        return noise.uniform(0, 2**encoding.bits, x.shape).astype(x.dtype)
    scales = np.float32(noise.standard_normal(x.shape) / 2**encoding.bits / encoding.depth**0.5)
    return scales.astype(x.dtype.numpy)


def expected(drawn, inputs):
    """The main operator's value, then that of each step."""
    main = reference.apply(drawn.task.op, *inputs[: len(drawn.task.inputs)])
    return reference.step_by_step(drawn.steps, main, inputs)
