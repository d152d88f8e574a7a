"""From a path, bytes or a zoo name to an ONNX model with all its data in memory."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from strop.errors import ModelError
from strop.frontend import zoo

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_ZOO = "zoo:"


def source_name(source: Source) -> str:
    """A short name to show for a model."""
    if isinstance(source, onnx.ModelProto):
        return source.graph.name or "model"
    if not isinstance(source, str | os.PathLike):
        return "model"
    path = Path(source)
    # Model repositories call every file model.onnx, and only the folder tells them apart.
    return (path.parent.name if path.stem == "model" else "") or path.stem.removeprefix(_ZOO)


def load_proto(source: Source) -> onnx.ModelProto:
    """The model, with its external data loaded. A `ModelProto` is returned as it is, unchanged."""
    path = None
    if isinstance(source, onnx.ModelProto):
        label, model = "the model", source
    elif isinstance(source, bytes):
        label = "the model"
        model = _parse(source, label)
    elif not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    elif (label := os.fspath(source)).startswith(_ZOO):
        return zoo.build(label.removeprefix(_ZOO))
    else:
        path = Path(source)
        model = _parse(_read_file(path), label)
    if not model.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it holds no graph. Export the model to ONNX again")
    if not model.opset_import:
        raise ModelError(
            f"{label} declares no opset, so its operators have no defined meaning. "
            "It may be truncated: copy or export it again"
        )
    for tensor in _stored_tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, path)
    return model


def _read_file(path: Path) -> bytes | memoryview:
    try:
        with path.open("rb") as file:
            # Mapping spares a copy of the weights, but pipes and empty files cannot be mapped.
            with suppress(OSError, ValueError):
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            return file.read()
    except FileNotFoundError:
        raise ModelError(
            f"{path} does not exist. Give the path of an .onnx file, or a built-in model such as zoo:resnet18"
        ) from None
    except IsADirectoryError:
        raise ModelError(f"{path} is a directory. Give the path of an .onnx file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read ({error}). Check the path and its permissions") from None


def _parse(data: bytes | memoryview, label: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{label} is empty. Copy or export it again")
    if data[1:6] == b"STROP":
        raise ModelError(f"{label} is already compiled. Give the ONNX model that it was made from")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(
            f"{label} is not an ONNX model, or is truncated. Copy it again, or export the model to ONNX"
        ) from None
    return model


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _load_external(tensor: onnx.TensorProto, model_path: Path | None) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"tensor {tensor.name!r} keeps its data in {location!r}"
    if model_path is None:
        raise ModelError(f"{subject}, which a model in memory cannot locate. Pass the model's path instead")
    try:
        path = (model_path.parent / location).resolve()
        # In a download cache the model and its data are both links into one other folder.
        folders = (model_path.parent.resolve(), model_path.resolve().parent)
        if not any(path.is_relative_to(folder) for folder in folders):
            raise ModelError(f"{subject}, outside the model's folder. Save the model again with its data beside it")
        if not path.is_file():
            raise ModelError(f"{subject}, which is missing. Copy that file into {folders[0]}")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ModelError(f"{subject}, which is too short at {size} bytes. Copy that file again")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"{subject}, which cannot be read ({error}). Save the model again") from None
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
