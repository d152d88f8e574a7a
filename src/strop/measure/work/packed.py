"""Inputs for verifying a kernel that reads packed weights. Ordinary noise would suit neither codes nor scales."""

import math

import numpy as np

from strop.graph.task import Task
from strop.ir.dtypes import FLOAT32, UINT8
from strop.ir.loops import Array
from strop.ops.packed import PackedGather, PackedMatMul


def packed_input(task: Task, number: int, random: np.random.Generator, is_extreme: bool) -> Array | None:
    """Draw an input of a packed operator. Return None where ordinary noise will do, and for any other operator.

    In the extreme draw, all codes are the largest, and all activations are rounded to the largest of one sign.
    """
    op = task.op
    if not isinstance(op, PackedMatMul | PackedGather) or number >= len(task.inputs):
        return None
    encoding = op.encoding
    shape = task.inputs[number].shape
    dtype = task.inputs[number].dtype
    codes = 2**encoding.bits
    if number == 0 and isinstance(op, PackedGather):  # a few are out of range
        most = min(encoding.columns + 1, int(dtype.max))
        return np.asarray(random.integers(max(-most, int(dtype.min)), most, shape, endpoint=True), dtype)
    if encoding.has_floats:
        noise = random.standard_normal(shape, np.float32)
        return np.asarray(noise / math.sqrt(encoding.depth) if number == 1 else noise, dtype)
    if number == 1:
        return (
            np.full(shape, UINT8.max, dtype)
            if is_extreme
            else random.integers(2**UINT8.bits, size=shape, dtype=np.uint8)
        )
    if number == 2:  # sums near 1 keep activations from saturating
        spread = 1 if encoding.levels else codes / 3
        sizes = (random.random(shape, np.float32) + 0.5) / (spread * math.sqrt(encoding.depth))
        return np.where(random.random(shape, np.float32) < 0.5, -sizes, sizes).astype(dtype.numpy)
    if number == 3 and encoding.zero is None:
        return np.asarray(random.random(shape, np.float32) * codes, dtype)
    if not is_extreme:
        return None
    signs = random.choice((-1, 1), (*shape[:-1], 1))  # of the rows, or of all gains
    return np.broadcast_to(signs, shape).astype(FLOAT32)
