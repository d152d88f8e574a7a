"""Random variants with open sizes, and sizes to run them at."""

from contextlib import suppress
from dataclasses import replace

from templates import cases

from strop import ops
from strop.errors import ShapeError
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Task, Variant
from strop.ir.sizes import greatest, symbol, value_of
from strop.ir.substitution import at_sizes
from strop.ir.tensor import TensorType
from strop.ops.packed import PackedMatMul
from strop.ops.rotary import Rotate
from strop.ops.window import Windowed

EDGES = (0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 14, 15, 16, 17, 31, 33, 47, 65)  # around the sizes of tiles and vectors


def opened(draw, task):
    """Make some sizes symbols, wherever they occur. Returns the task, and the sizes that it had."""
    if isinstance(task.op, PackedMatMul):  # its weights fix the depth and the columns
        *sizes, depth = task.inputs[0].shape
        return Task(task.op, (TensorType((*map(symbol, range(len(sizes))), depth)), *task.inputs[1:])), sizes
    is_window = isinstance(task.op, Windowed)
    found = {size for x in task.inputs[: 1 if is_window else None] for size in x.shape} - {1}
    if isinstance(task.op, Rotate):
        found -= {x.shape[-1] for x in task.inputs}
    sizes = [size for size in sorted(found) if draw.random() < 0.7]

    def shape(number, x):
        kept = [is_window and (number > 0 or axis == 1) for axis in range(len(x.shape))]  # weights and channels
        return tuple(n if keep or n not in sizes else symbol(sizes.index(n)) for n, keep in zip(x.shape, kept))

    result = Task(task.op, tuple(TensorType(shape(n, x), x.dtype) for n, x in enumerate(task.inputs)))
    has_same_pads = isinstance(task.op, ops.Conv | ops.Pool) and draw.random() < 0.3
    return _with_same_pads(result) if has_same_pads else result, sizes


def _with_same_pads(task):
    """Pad as `auto_pad=SAME_UPPER` does. With a stride, the pads are then open too."""
    op = task.op
    reach = op.reach(op.kernel if isinstance(op, ops.Pool) else task.inputs[1].shape[2:])
    axes = zip(task.inputs[0].shape[2:], reach, op.strides)
    totals = [greatest(span - 1 - (size - 1) % stride, 0) for size, span, stride in axes]
    pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    return Task(replace(op, pads=pads), task.inputs)


def variant(draw, template, blocked=False):
    """An open variant, and a few values of its symbols. Its inputs may be empty at some, but never its output."""
    while True:
        with suppress(ShapeError):
            fixed = cases.TASKS[template](draw)
            fixed = cases._in_blocks(draw, fixed) if blocked else fixed
            task, sizes = opened(draw, fixed)
            operand = cases.blocked_operand if blocked else cases.operand
            inputs = [operand(draw, task.inputs[0]), *(cases.operand(draw, x) for x in task.inputs[1:])]
            if len(inputs) > 1 and isinstance(task.inputs[1].size, int) and draw.random() < 0.6:
                inputs[1] = cases.weights(draw, task)
            inputs = cases.with_packed_weights(task, inputs)
            steps = cases._steps(draw, task.output.shape, inputs, operand)
            output = operand(draw, task.output) if blocked else operand(draw, task.output, broadcasts=False)
            drawn, meanings = with_own_symbols(Variant(task, tuple(inputs), output, steps))
            others = [[draw.choice(EDGES) for _ in sizes] for _ in range(12)]
            requests = [request for request in (sizes, *others) if is_valid(task, request)][:6]
            if drawn.is_open and requests and drawn.has_blocks == blocked and template.applies(drawn):
                return drawn, [tuple(value_of(meaning, request) for meaning in meanings) for request in requests]


def is_valid(task, sizes):
    try:
        fixed = at_sizes(task, sizes)
        reads_nothing = isinstance(task.op, ops.Gather | ops.Interpolate) and not fixed.inputs[0].size
        meets = all(condition.holds(sizes) for condition in task.op.conditions(*task.inputs))
        return meets and fixed.output.size > 0 and fixed.flops < 1e7 and not reads_nothing
    except ShapeError:
        return False
