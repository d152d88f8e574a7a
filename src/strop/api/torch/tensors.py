"""PyTorch's tensors as NumPy's arrays and back, in the same memory."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from strop.ir.dtypes import BFLOAT16, TENSOR_DTYPES
from strop.ir.loops import Array

Order: TypeAlias = tuple[int, ...]  # axes from the outermost in memory to the innermost; empty for row-major order

NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, dtype): dtype.numpy for dtype in TENSOR_DTYPES}
address_of = torch.Tensor.const_data_ptr  # `data_ptr` counts as a write

_Memory: Any = ctypes.c_char * (sys.maxsize // 2)  # one type serves every length, since making one is slow
_memory_at = _Memory.from_address


def as_array(tensor: torch.Tensor) -> Array:
    """Return a contiguous array, which is a view if the tensor is contiguous.

    `Tensor.numpy` would refuse bfloat16, count as a write, and forbid resizing the tensor ever after.
    """
    tensor = tensor.contiguous()
    address = address_of(tensor)
    if not address:
        return np.zeros(tensor.shape, NUMPY_DTYPES[tensor.dtype])
    memory = _memory_at(address)
    memory.owner = tensor
    return np.ndarray(tensor.shape, NUMPY_DTYPES[tensor.dtype], memory)


def borrowed_array(tensor: torch.Tensor) -> Array:
    """As `as_array`, but a view does not keep the tensor alive, so it may be read only while something else does."""
    array = as_array(tensor)
    if array.base is not None and array.base.owner is tensor:  # type: ignore[attr-defined]
        del array.base.owner  # type: ignore[attr-defined]
    return array


def unowned_bytes(tensor: torch.Tensor) -> Array:
    """Return a row of bytes for each element from the first to the last in memory. It does not keep them alive."""
    width = tensor.element_size()
    if not tensor.numel():
        return np.empty((0, width), np.uint8)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return np.ndarray((span, width), np.uint8, _memory_at(address_of(tensor)))


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def order_of(tensor: torch.Tensor) -> Order:
    """Return the permutation that makes a dense tensor contiguous: (0, 2, 3, 1) if its channels are last."""
    strides = [optimization_hint(stride) for stride in tensor.stride()]
    long_axes = [axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int) or size > 1]
    by_stride = sorted(long_axes, key=lambda axis: -strides[axis])
    if by_stride == long_axes or not all(strides[axis] for axis in long_axes):
        return ()
    moved = dict(zip(long_axes, by_stride))
    return tuple(moved.get(axis, axis) for axis in range(tensor.ndim))


def inverse(order: Sequence[int]) -> Order:
    return tuple(map(order.index, range(len(order))))
