"""Write a model that has been read, and tell whether two are the same."""

import hashlib
from pathlib import Path

import onnx

from strop.frontends.onnx.source import Loaded, copy_of
from strop.frontends.onnx.tensors import is_external, locate, outside_data, stored_tensors

_PAGE_BYTES = 4096


def write_model(proto: onnx.ModelProto, path: Path) -> None:
    """The data that is outside the proto goes into a file beside `path`, and the proto is changed to refer to that."""
    data_path = path.with_suffix(".data")
    with data_path.open("wb") as file:
        for stored in filter(is_external, stored_tensors(proto)):
            offset = file.seek(-file.tell() % _PAGE_BYTES, 1)
            locate(stored, location=data_path.name, offset=offset, length=file.write(outside_data(stored).data))
    path.write_bytes(proto.SerializeToString())


def digest_of(loaded: Loaded) -> str:
    """Return a hash of a model and its weights, which is the same from a file as from that file's bytes."""
    digest = hashlib.sha256()
    proto = copy_of(loaded.proto)
    for stored in filter(is_external, stored_tensors(proto)):
        digest.update(outside_data(stored).data)
        locate(stored)  # where its data lies differs from one reading to the next
    digest.update(proto.SerializeToString(deterministic=True))
    return digest.hexdigest()
