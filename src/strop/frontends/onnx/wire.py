"""Parse a serialized model without copying its weights.

Protobuf copies every field that it parses. So large tensors' data is first cut out of the serialized bytes, and each
such tensor then refers to its part of them, as a tensor with external data refers to its file.

A serialized message is a row of fields. Each has a key, which holds its number and its kind of encoding, and a value.
Bytes, packed numbers and inner messages are all encoded as a length and then that many bytes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from strop.frontends.onnx.tensors import SMALL_BYTES, is_external, keep_outside, nbytes_of
from strop.ir.loops import Array

# Kinds of encoding.
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by kind of encoding
_LONGEST_VARINT = 10  # bytes
_DEEPEST = 100  # messages inside one another, as protobuf allows

_TENSOR = onnx.TensorProto.DESCRIPTOR
_TENSOR_HOLDERS = [
    kind.DESCRIPTOR for kind in (onnx.GraphProto, onnx.FunctionProto, onnx.NodeProto, onnx.AttributeProto)
]
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_FLOAT_DATA = onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER


class _Field(NamedTuple):
    number: int
    start: int  # of its key
    end: int
    value: memoryview


def parse_in_place(data: bytes | memoryview) -> tuple[onnx.ModelProto, list[Array]]:
    """Return the model, and the views of `data` that its large tensors refer to. The caller keeps those alive."""
    outside: list[Array] = []
    try:
        rest: bytes | memoryview = _without_weights(memoryview(data), onnx.ModelProto.DESCRIPTOR, outside, 0)
    except DecodeError:  # damaged, or encoded in a way that ONNX never uses; protobuf decides which
        rest = data
        outside = []
    model = onnx.ModelProto()
    model.ParseFromString(rest)
    return model, outside


def _without_weights(message: memoryview, descriptor: Any, outside: list[Array], depth: int) -> bytes:
    if depth > _DEEPEST:
        raise DecodeError("messages are nested too deep")
    if descriptor is _TENSOR:
        return _tensor_without_data(message, outside)
    parts: list[bytes | memoryview] = []
    copied = 0
    for field in _large_fields(message):
        declared = descriptor.fields_by_number.get(field.number)
        if declared is not None and declared.message_type in (_TENSOR, *_TENSOR_HOLDERS):
            inner = _without_weights(field.value, declared.message_type, outside, depth + 1)
            key = _encode_varint(field.number << 3 | _WITH_LENGTH)
            parts += [message[copied : field.start], key, _encode_varint(len(inner)), inner]
            copied = field.end
    return b"".join([*parts, message[copied:]])


def _tensor_without_data(message: memoryview, outside: list[Array]) -> bytes:
    """Cut the data out of a tensor, if one field holds all its elements as they lie in memory."""
    for field in _large_fields(message):
        if field.number in (_RAW_DATA, _FLOAT_DATA):
            tensor = onnx.TensorProto.FromString(b"".join([message[: field.start], message[field.end :]]))
            is_raw = field.number == _RAW_DATA or tensor.data_type == onnx.TensorProto.FLOAT
            has_other_data = tensor.HasField("raw_data") or tensor.float_data or is_external(tensor)
            if is_raw and not has_other_data and nbytes_of(tensor) == len(field.value):
                outside.append(keep_outside(tensor, np.frombuffer(field.value, np.uint8)))
                return bytes(tensor.SerializeToString())
            break
    return bytes(message)


def _large_fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    while end < len(message):
        start = end
        length = 0
        key, end = _decode_varint(message, start)
        number = key >> 3
        encoding = key & 7
        if encoding == _VARINT:
            _, end = _decode_varint(message, end)
        elif encoding == _WITH_LENGTH:
            length, end = _decode_varint(message, end)
            end += length
        elif encoding in _FIXED_BYTES:
            end += _FIXED_BYTES[encoding]
        else:
            raise DecodeError("a field has an unknown encoding")
        if end > len(message):
            raise DecodeError("a field is cut short")
        if length > SMALL_BYTES:
            yield _Field(number, start, end, message[end - length : end])


def _decode_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return a number and its end. Each byte holds seven bits, lowest first, and its top bit says that more follow."""
    number = 0
    for count, byte in enumerate(message[start : start + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return number, start + count + 1
    raise DecodeError("a number has no end")


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
