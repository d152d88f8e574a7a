"""ONNX element types and stored tensors, as NumPy's."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from weakref import WeakValueDictionary

import onnx
from onnx import numpy_helper

from strop.errors import ModelError, UnsupportedError
from strop.graph.deferred import deferred
from strop.graph.graph import Constant
from strop.graph.limits import check_tensor
from strop.graph.packed_weights import split_fields
from strop.ir.dtypes import INT4, TENSOR_DTYPES, UINT4, DType
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.system.memory import release_pages

SMALL_BYTES = 1024  # shapes and axes stay inside the proto, where ONNX's shape inference looks for them
NIBBLES = (INT4, UINT4)  # no kernel reads these, so the graph holds them in bytes
NIBBLE_CODES: dict[int, DType] = {onnx.TensorProto.INT4: INT4, onnx.TensorProto.UINT4: UINT4}

_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in TENSOR_DTYPES}
_DTYPES |= NIBBLE_CODES
_TYPE_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items() if code}

# Bytes that are kept outside their proto, by the token that the tensor has as its location. Tensors are copied
# with the functions that hold them, so the token has to travel inside. No file can name one.
_outside: WeakValueDictionary[str, Array] = WeakValueDictionary()


def read_dtype(code: int, subject: str, also: Collection[DType] = ()) -> DType:
    """Return one of `TENSOR_DTYPES`, or of the `NIBBLES` that the caller `also` takes."""
    if code in _DTYPES and _DTYPES[code] in (*TENSOR_DTYPES, *also):
        return _DTYPES[code]
    if code not in _TYPE_NAMES:
        raise ModelError(f"{subject} has no known element type (code {code}). Export the model again")
    is_text = code == onnx.TensorProto.STRING
    remedy = "Handle text outside the model, and give it numbers" if is_text else "Export the model in float32"
    raise UnsupportedError(f"{subject} has type {_TYPE_NAMES[code]}, which Strop does not support. {remedy}")


def declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Return the size of a fixed axis, or the name of an open one, or None. Some exporters write -1 for an open one."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return str(dim.dim_param) or None


def read_array(tensor: onnx.TensorProto, subject: str) -> Array:
    dtype = read_dtype(tensor.data_type, subject, NIBBLES)
    shape = tuple(tensor.dims)
    try:
        check_tensor(TensorType(shape, dtype))
        if is_external(tensor) and dtype in NIBBLES:
            array = _unpacked(outside_data(tensor), TensorType(shape, dtype))
        elif is_external(tensor):
            array = outside_data(tensor).view(dtype).reshape(shape)
        else:
            array = numpy_helper.to_array(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"{subject}: {error}") from None
    except ValueError:
        array = None
    if array is None or array.shape != shape:
        raise ModelError(
            f"the data of {subject} does not match its shape {list(shape)}. Copy or export the model again"
        )
    return array


def _unpacked(packed: Array, type: TensorType) -> Array:
    """Each byte holds two elements, the first in its low bits. NumPy takes a byte for each."""
    if packed.size != type.nbytes:
        raise ValueError("the bytes do not fit the shape")
    return split_fields(packed, type.dtype.bits)[: type.size].view(type.dtype.numpy).reshape(type.shape)


def read_constant(tensor: onnx.TensorProto, subject: str) -> Constant:
    constant = Constant.of(read_array(tensor, subject))
    is_mapped = is_external(tensor) and constant.dtype not in NIBBLES
    if is_mapped or constant.type.nbytes <= SMALL_BYTES:
        return constant
    # What is not mapped is a copy. It has shown that the data is sound, and need not be kept.
    if is_external(tensor):
        packed = Constant.of(outside_data(tensor))
        release_pages(packed.array)
        return deferred(constant.type, partial(_unpacked, type=constant.type), [packed])
    return deferred(constant.type, partial(read_array, tensor, subject))


def nbytes_of(tensor: onnx.TensorProto) -> int | None:
    """Return the size of a tensor's data by its shape and type; None for a type that Strop does not read."""
    if tensor.data_type not in _DTYPES:
        return None
    return TensorType(tuple(tensor.dims), _DTYPES[tensor.data_type]).nbytes


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def locate(tensor: onnx.TensorProto, **entries: object) -> None:
    """Make a tensor refer to data elsewhere."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def keep_outside(tensor: onnx.TensorProto, data: Array) -> Array:
    """Make `data` the tensor's bytes, for as long as the caller holds that."""
    token = os.urandom(16).hex()
    _outside[token] = data
    locate(tensor, location=token)
    return data


def is_in_data_file(tensor: onnx.TensorProto) -> bool:
    """Return whether its data is in a file beside the model, and has yet to be found there."""
    return is_external(tensor) and not any(entry.value in _outside for entry in tensor.external_data[:1])


def outside_data(tensor: onnx.TensorProto) -> Array:
    return _outside[tensor.external_data[0].value]


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and attributes in the graph, its subgraphs and the model's functions."""

    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        for node in graph.node:
            yield from in_attributes(node.attribute)

    def in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in attributes:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from in_graph(graph)

    yield from in_graph(model.graph)
    for function in model.functions:
        yield from in_attributes([*function.attribute_proto, *(a for node in function.node for a in node.attribute)])
