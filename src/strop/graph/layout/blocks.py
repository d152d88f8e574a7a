"""The channel-blocked layout, (batch, channels / 16, *spatial, 16), and which tensors and kernels can have it."""

from math import prod

from strop.graph.task import Operand
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import dense_strides
from strop.ir.sizes import Dim, is_open, maybe
from strop.ir.tensor import TensorType
from strop.ops import Op, Slice
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.matmul import AnyMatMul
from strop.ops.movement import Movement
from strop.ops.normalize import AnyNormalize
from strop.ops.procedure import Procedure
from strop.ops.reduction import AnySoftmax

BLOCK = 16  # channels: a cache line, and a whole number of vectors on every target


def has_whole_blocks(tensor: TensorType) -> bool:
    shape = tensor.shape
    if tensor.dtype != FLOAT32 or len(shape) <= 2 or not all(shape) or is_open(shape[1]):
        return False
    return shape[1] > BLOCK and shape[1] % BLOCK == 0


def can_block(tensor: TensorType) -> bool:
    """Return whether blocking makes a difference. With one block or one pixel, it is the same as channels-last."""
    return has_whole_blocks(tensor) and maybe(prod(tensor.shape[2:]) > 1)


def blocked(tensor: TensorType) -> Operand:
    images, channels, *spatial = tensor.shape
    strides = dense_strides((images, channels // BLOCK, *spatial, BLOCK))
    return Operand(tensor.shape, tensor.dtype, strides[:-1], block=BLOCK)


def groups_fit(op: Op, channels: Dim) -> bool:
    """Return whether each of a convolution's groups is whole blocks, or lies inside one."""
    if is_open(channels):
        return False
    size = max(channels // getattr(op, "groups", 1), 1)
    return size % BLOCK == 0 or BLOCK % size == 0


def takes_blocks(op: Op) -> bool:
    """Return whether an operator can work on blocked tensors. The others need one stride for each axis."""
    return not isinstance(op, Procedure | AnyMatMul | Attention | AttentionWeights | AnySoftmax | AnyNormalize)


def sliced(operand: Operand, op: Movement) -> tuple[Operand, Dim] | None:
    """Return a slice of whole blocks and its offset. No other movement is a view of a blocked tensor."""
    if not isinstance(op, Slice):
        return None
    shape = op.output_shape(operand.shape)
    if op.steps[1] != 1 or op.starts[1] % BLOCK or shape[1] % BLOCK or is_open(shape[1]):
        return None
    starts = (op.starts[0], op.starts[1] // BLOCK, *op.starts[2:])
    offset = sum(start * stride for start, stride in zip(starts, operand.strides))
    strides = [stride * step if maybe(size > 1) else 0 for stride, step, size in zip(operand.strides, op.steps, shape)]
    if shape[1] == BLOCK:
        return Operand(shape, operand.dtype, (strides[0], 1, *strides[2:])), offset
    return Operand(shape, operand.dtype, tuple(strides), block=BLOCK), offset
