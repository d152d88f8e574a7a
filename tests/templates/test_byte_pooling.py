"""Max pooling of bytes gives NumPy's answer, in any layout and under any schedule."""

from contextlib import suppress
from random import Random

import numpy as np
from codegen.harness import RUNNABLE, run_kernel
from draws import draws
from templates import cases, reference

from strop.errors import ShapeError
from strop.graph.task import Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import MaxPool
from strop.templates.cpu.sliding import Pooling


def max_pool_of_bytes(draw):
    while True:
        with suppress(ShapeError):  # a window that does not fit
            floats = cases.pooling(draw)
            images, _, *spatial = floats.inputs[0].shape
            x = TensorType((images, draw.choice((3, 16, 24, 48, 64, 131)), *spatial), draw.choice(("uint8", "int8")))
            task = Task(floats.op, (x,))
            if isinstance(task.op, MaxPool):
                return Variant(task, (cases.operand(draw, x),), cases.operand(draw, task.output, broadcasts=False))


@draws(6)
def test_any_schedule_finds_the_greatest_bytes(seed):
    draw, target = Random(f"byte pool {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = max_pool_of_bytes(draw)
    assert Pooling.applies(variant)
    x = variant.inputs[0]
    stored = [size if stride else 1 for size, stride in zip(x.shape, x.strides)]
    values = np.random.default_rng(seed).integers(x.dtype.min, x.dtype.max, stored, x.dtype.numpy, endpoint=True)
    values = np.broadcast_to(values, x.shape)
    got = run_kernel(variant, cases.schedule(draw, Pooling, variant, target), target, [values], draw.randint(1, 3))
    np.testing.assert_array_equal(got, np.maximum(reference.apply(variant.task.op, values.astype(float)), x.dtype.min))
