"""ONNX element types and stored tensors, as NumPy's."""

import numpy as np
import onnx
from onnx import numpy_helper

from strop.errors import ModelError, UnsupportedError
from strop.ir.loops import Array
from strop.ops.elementwise import DTYPES

_DTYPES: dict[int, str] = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in DTYPES}
_TYPE_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items() if code}


def read_dtype(code: int, subject: str) -> str:
    if code in _DTYPES:
        return _DTYPES[code]
    if code not in _TYPE_NAMES:
        raise ModelError(f"{subject} has no known element type (code {code}). Export the model again")
    raise UnsupportedError(
        f"{subject} has type {_TYPE_NAMES[code]}, which Strop does not support. Export the model in float32"
    )


def read_array(tensor: onnx.TensorProto, subject: str) -> Array:
    read_dtype(tensor.data_type, subject)
    try:
        array = numpy_helper.to_array(tensor)
    except ValueError:
        array = None
    if array is None or array.shape != tuple(tensor.dims):
        raise ModelError(
            f"the data of {subject} does not match its shape {list(tensor.dims)}. Copy or export the model again"
        )
    return array
