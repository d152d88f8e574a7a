"""Checking the arrays that a run is given."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.codegen.program import DeclaredShape, Manifest, Signature
from strop.errors import InputError, Listing, ShapeError
from strop.ir.dtypes import BFLOAT16, DType
from strop.ir.loops import Array
from strop.ir.tensor import TensorType, stands_for_scalar

_PLAIN = Signature()


def checked_feeds(
    feeds: Mapping[str, Any], inputs: Mapping[str, TensorType], signature: Signature = _PLAIN
) -> list[Array]:
    """Return the arrays in the order of `inputs`, each contiguous and aligned. Raises `InputError` if any is wrong."""
    check_names(feeds, inputs, signature)
    return [checked_array(name, feeds[name], expected) for name, expected in inputs.items()]


def check_names(feeds: Mapping[str, Any], inputs: Mapping[str, object], signature: Signature) -> None:
    if not isinstance(feeds, Mapping):
        keys = listed(inputs)
        raise InputError(f"inputs must be a dict of arrays, with the keys {keys}.").quoting(keys)
    faults = [f"input {name!r} is missing" for name in inputs if name not in feeds]
    faults += [
        f"{name!r} is a weight, which is compiled in and can be changed only in the model"
        if name in signature.stored_inputs
        else f"there is no input {name!r}"
        for name in feeds
        if name not in inputs and name not in signature.spare_inputs
    ]
    if faults:
        wrong = Listing(faults, "; ")
        wanted = listed(inputs)
        raise InputError(f"{wrong}. Give exactly {wanted}.").quoting(wrong, wanted)


def from_torch(value: Any, name: str = "") -> Any:
    """Return one of PyTorch's tensors as an array that shares its memory, and any other value as it is."""
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if not value.is_cpu:
        raise InputError(f"input {name!r} is a tensor on {value.device}. Move it with .cpu().")
    try:
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy().view(BFLOAT16.numpy)
        return value.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} is a tensor that NumPy cannot hold ({error}). Give a plain one.") from None


def as_array(name: str, value: Any, dtype: DType) -> Array:
    if type(value) is not np.ndarray:
        value = from_torch(value, name)
    try:
        # Python's numbers have no width, so they take the model's, but floats never become integers.
        array = np.asarray(value)
        # NumPy counts unsigned integers as another kind.
        signed = DType.integer(dtype.bits) if dtype.is_integer else dtype
        is_plain = isinstance(value, list | tuple | int | float)
        if is_plain and (np.can_cast(array.dtype, signed, "same_kind") or not array.size):
            array = np.asarray(value, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {name!r} is not an array ({error}). Give an array of {dtype}.") from None
    if array.dtype != dtype.numpy and array.dtype.name != dtype:
        raise InputError(
            f"input {name!r} is {array.dtype.name}, but the model takes {dtype}. Convert it with .astype('{dtype}')."
        )
    return array


def checked_array(name: str, value: Any, expected: TensorType) -> Array:
    array = as_array(name, value, expected.dtype)
    if stands_for_scalar(array.shape, expected.shape):
        array = array.reshape(())
    if array.shape != expected.shape:
        raise ShapeError(
            f"input {name!r} has shape {list(array.shape)}, but the model was compiled for "
            f"{list(expected.shape)}. Give that shape, or compile for this one."
        )
    return contiguous(array)


def contiguous(array: Array) -> Array:
    """Return the array, or else a copy, in the form that kernels read."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def open_feeds(
    feeds: Mapping[str, Any], manifest: Manifest, shapes: Mapping[str, DeclaredShape] | None = None
) -> dict[str, Array]:
    """Check the names, types, ranks and fixed axes of the inputs of a program with open sizes.

    The arrays are not made contiguous yet, since a view may stand for more elements than any memory holds.
    `shapes` are those of the inputs that are wanted; by default all are.
    """
    shapes = manifest.input_shapes() if shapes is None else shapes
    inputs = [(name, tensor) for name, tensor in manifest.inputs if name in shapes]
    types = {name: f"{tensor.dtype}{shape_text(shapes[name], ',')}" for name, tensor in inputs}
    check_names(feeds, types, manifest.signature)
    return {name: checked_open_array(name, feeds[name], x.dtype, shapes[name]) for name, x in inputs}


def checked_open_array(name: str, value: Any, dtype: DType, declared: DeclaredShape) -> Array:
    array = as_array(name, value, dtype)
    if not fits_shape(array.shape, declared):
        raise ShapeError(
            f"input {name!r} has shape {shape_text(declared)}, which {list(array.shape)} does not fit. "
            "Give that many axes, and keep the sizes that are numbers."
        )
    return array if declared else array.reshape(())


def fits_shape(shape: Sequence[int], declared: DeclaredShape) -> bool:
    """Whether a shape has the declared number of axes, and those sizes that are numbers. One element fits a scalar."""
    if not declared:
        return math.prod(shape) == 1
    return len(shape) == len(declared) and all(not isinstance(d, int) or d == size for d, size in zip(declared, shape))


def shape_text(shape: Sequence[int | str | None], separator: str = ", ") -> str:
    return f"[{separator.join('?' if dim is None else str(dim) for dim in shape)}]"


def listed(tensors: Mapping[str, object]) -> Listing:
    return Listing(f"{name!r} ({tensor})" for name, tensor in tensors.items())
