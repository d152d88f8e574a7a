"""`OrtValue`: a tensor in the processor's memory. ONNX Runtime's own values are accepted wherever these are."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from strop.api.ort import errors
from strop.api.ort.original import is_swapped, python_class
from strop.codegen.feeds import contiguous
from strop.errors import InputError
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.runtime import TensorInfo

_CPU = "cpu"
# ONNX's numbers for the element types.
_NUMBERED_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}


class OrtValue:
    """It shares its memory with the array that it was made from, if that is contiguous."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = _CPU, device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        require_cpu(device_type)
        array = np.asarray(numpy_obj)
        dtype_of(array.dtype)
        return cls(contiguous(array))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        return cls(contiguous(data).view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = _CPU, device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(tuple(shape), dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def update_inplace(self, data: Any) -> None:
        """Copy in an array or a value of the same type and number of elements."""
        source = array_of(data)
        if source.dtype != self._array.dtype or source.size != self._array.size:
            raise misuse(f"a value of {_outline(self._array)} cannot be updated from {_outline(source)}.")
        self._array[...] = source.reshape(self._array.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return TensorInfo("", [], self._array.dtype.name).type

    def element_type(self) -> int:
        return next(number for number, name in _NUMBERED_TYPES.items() if name == self._array.dtype.name)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return _CPU

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False


def value_of(array: Array) -> Any:
    """Wrap a result in the class that the calling program knows as `OrtValue`."""
    return python_class("OrtValue").ortvalue_from_numpy(array) if is_swapped() else OrtValue(array)


def is_value(value: object) -> bool:
    return isinstance(value, (OrtValue, python_class("OrtValue") or OrtValue))


def array_of(value: Any) -> Array:
    """Return an array on the memory of either kind of `OrtValue`, which the caller must keep alive."""
    if isinstance(value, OrtValue) or not is_value(value):
        return np.asarray(value)
    require_cpu(value.device_name())
    return array_at(value.data_ptr(), value.element_type(), value.shape())  # in older releases, `numpy` copies


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """Return an array on memory that the caller owns."""
    dtype = dtype_of(element_type)
    if min(shape, default=0) < 0:
        raise misuse(f"{list(shape)} is not a shape. Give sizes from 0 up.")
    size = math.prod(map(int, shape)) * dtype.itemsize
    if size and not address:
        raise misuse("the buffer's address is 0. Give the address of its first element.")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, dtype).reshape(tuple(shape))


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """Read a NumPy type, or ONNX's number for a type."""
    name = _NUMBERED_TYPES.get(element_type) if isinstance(element_type, int) else np.dtype(element_type).name
    if name not in _NUMBERED_TYPES.values():
        raise misuse(f"Strop has no tensors of type {element_type}. Choose from {', '.join(_NUMBERED_TYPES.values())}.")
    return DType.of(str(name)).numpy


def copy_into(target: Array, result: Array, name: str) -> None:
    """Write an output into the memory that was bound for it."""
    if target.dtype != result.dtype or target.shape != result.shape:
        raise misuse(f"output {name!r} is {_outline(result)}, but is bound to {_outline(target)}. Bind it again.")
    target[...] = result


def require_cpu(device_type: str) -> None:
    if device_type.lower() != _CPU:
        raise misuse(f"Strop's sessions run on the processor, and cannot use memory on {device_type!r}. Give 'cpu'.")


def misuse(message: str) -> Exception:
    """ONNX Runtime raises `RuntimeError` for every fault in values and bindings."""
    return errors.also(RuntimeError, InputError(message))


def _outline(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
