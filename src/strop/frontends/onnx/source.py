"""From a path, bytes, a zoo name or a Hub address to an ONNX model whose tensors can be read."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from strop.errors import ModelError
from strop.frontends.onnx import hub, zoo
from strop.frontends.onnx.external import DataFiles
from strop.frontends.onnx.foreign import GIVE_THE_MODULE, SNIFFED_BYTES, foreign_format, is_pickle
from strop.frontends.onnx.tensors import (
    SMALL_BYTES,
    is_external,
    is_in_data_file,
    keep_outside,
    outside_data,
    stored_tensors,
)
from strop.frontends.onnx.wire import parse_in_place
from strop.frontends.size_limits import SizeLimits
from strop.ir.loops import Array
from strop.system.files import IsADatabaseError, open_to_read
from strop.system.memory import is_mapped, map_file, release_pages

_ZOO = "zoo:"
_NO_GRAPH = "not an ONNX model: it holds no graph. Export the model to ONNX again"


@dataclass(frozen=True)
class Loaded:
    """A parsed model. Its tensors can be read for as long as this lives, but large ones may still be in its files."""

    name: str
    proto: onnx.ModelProto
    path: Path | None = None
    outside: tuple[Array, ...] = ()  # the bytes of the tensors that are not inside the proto
    files: tuple[Path, ...] = ()  # all that it was read from
    is_borrowed: bool = False  # whether `outside` is the memory of the user's own tensors
    limits: SizeLimits = field(default_factory=SizeLimits)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tensors refer to their outside data by keys that only this process knows, so the data goes in their order."""
        data = [outside_data(tensor) for tensor in filter(is_external, stored_tensors(self.proto))]
        return _unpickled, (self.name, self.proto.SerializeToString(), self.path, data, self.files, self.limits)

    def detached(self) -> "Loaded":
        """Return the model with weights of its own, so that the user may change its files or tensors."""
        if not self.is_borrowed and not any(map(is_mapped, self.outside)):
            return self
        proto = copy_of(self.proto)
        outside = []
        for tensor in filter(is_external, stored_tensors(proto)):
            data = outside_data(tensor)
            outside.append(keep_outside(tensor, data.copy()))
            release_pages(data)
        return replace(self, proto=proto, outside=tuple(outside), is_borrowed=False)

    def whole_proto(self) -> onnx.ModelProto:
        """Return the proto with all its data inside, for other libraries. Do not change it: it may be the user's."""
        if not self.outside:
            return self.proto
        proto = copy_of(self.proto)
        for tensor in filter(is_external, stored_tensors(proto)):
            tensor.raw_data = outside_data(tensor).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return proto

    def for_rereading(self) -> "Loaded":
        """Return a detached copy whose weights can be read any number of times with no further copy."""
        detached = self.detached()
        proto = copy_of(detached.proto)
        outside = list(detached.outside)
        for tensor in stored_tensors(proto):
            data = tensor.raw_data
            if len(data) > SMALL_BYTES:
                outside.append(keep_outside(tensor, np.frombuffer(data, np.uint8)))
        return replace(self, proto=copy_of(proto), outside=tuple(outside))  # a proto never frees a cleared field


Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | Loaded


def copy_of(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy


def _unpickled(
    name: str, serialized: bytes, path: Path | None, data: list[Array], files: tuple[Path, ...], limits: SizeLimits
) -> Loaded:
    proto = onnx.ModelProto.FromString(serialized)
    outside = map(keep_outside, filter(is_external, stored_tensors(proto)), data)
    return Loaded(name, proto, path, tuple(outside), files, limits=limits)


def source_name(source: Source) -> str:
    """Return a short name to show for a model."""
    if isinstance(source, Loaded):
        return source.name
    if isinstance(source, onnx.ModelProto):
        return source.graph.name or "model"
    if not isinstance(source, str | os.PathLike):
        return "model"
    path = Path(source)
    if os.fspath(source).startswith(hub.SCHEME) and path.stem == "model" and len(path.parts) > 3:
        return path.parts[2].partition("@")[0]
    if path.stem != "model":
        return path.stem.removeprefix(_ZOO)
    # Model repositories call every file model.onnx or onnx/model.onnx, and only the folder above tells them apart.
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    return folder.name or "model"


def load_proto(source: Source) -> onnx.ModelProto:
    return load_source(source).whole_proto()


def load_source(source: Source) -> Loaded:
    """Find and parse a model. A `ModelProto` that the caller gives is never changed."""
    if isinstance(source, Loaded):
        return source
    path = None
    fetch = None
    inside: list[Array] = []  # the data of large tensors, in the model's own bytes
    if isinstance(source, onnx.ModelProto):
        label = "the model"
        model = source
    elif isinstance(source, bytes):
        label = "the model"
        model, inside = _parse(source, label)
    elif not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"a model must be a path, bytes, an onnx.ModelProto or a PyTorch module, not {type(source).__name__}"
        )
    elif os.fspath(source).startswith(_ZOO):
        return Loaded(source_name(source), zoo.build(os.fspath(source).removeprefix(_ZOO)))
    elif os.fspath(source).startswith(hub.SCHEME):
        label = os.fspath(source)
        remote = hub.HubFile.at(label)
        path = remote.fetch()
        model, inside = _parse(_read_file(path), label)
        fetch = partial(_fetch_beside, remote, path)
    else:
        label = os.fspath(source)
        path = Path(source)
        model, inside = _parse(_read_file(path), label)
    if not model.HasField("graph"):
        raise ModelError(f"{label} is {_NO_GRAPH}")
    if not model.opset_import:
        raise ModelError(
            f"{label} declares no opset, so its operators have no defined meaning. "
            "It may be truncated: copy or export it again"
        )
    files = DataFiles(path, fetch)
    beside = [keep_outside(t, files.data_of(t)) for t in stored_tensors(model) if is_in_data_file(t)]
    read = (path.absolute(), *(path.absolute().parent / name for name in files.locations)) if path else ()
    return Loaded(source_name(source), model, path, (*inside, *beside), read)


def _fetch_beside(remote: hub.HubFile, model_path: Path, location: str) -> None:
    remote.beside(location, model_path).fetch()


def external_files(path: Path) -> set[Path]:
    """Return where a model says that its data is, even if some is missing; nothing for any other file."""
    with suppress(ModelError):
        if os.path.isfile(path):  # a pipe can be read only once
            model, _inside = _parse(_read_file(path), "")  # while that lives, its tensors are told from external ones
            tensors = filter(is_in_data_file, stored_tensors(model))
            return {path.parent / str(x.value) for t in tensors for x in t.external_data if x.key == "location"}
    return set()


def _read_file(path: Path) -> bytes | memoryview:
    try:
        with open_to_read(path) as file:
            # Mapping spares a copy of the weights, but pipes and empty files cannot be mapped.
            with suppress(OSError, ValueError):
                return map_file(file)
            return file.read()
    except FileNotFoundError:
        raise ModelError(
            f"{path} does not exist. Give the path of an .onnx file, or a built-in model such as zoo:resnet18"
        ) from None
    except IsADatabaseError:
        raise ModelError(f"{path} is a database, not a model. Name it with --db, and give an .onnx file") from None
    except IsADirectoryError:
        raise ModelError(f"{path} is a directory. Give the path of an .onnx file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read ({error}). Check the path and its permissions") from None


def _parse(data: bytes | memoryview, label: str) -> tuple[onnx.ModelProto, list[Array]]:
    if not data:
        raise ModelError(f"{label} is empty. Copy or export it again")
    try:
        model, inside = parse_in_place(data)
    except (DecodeError, UnicodeDecodeError):
        problem = "not an ONNX model, or is truncated. Copy it again, or export the model to ONNX"
    else:
        if model.HasField("graph"):
            return model, inside
        problem = _NO_GRAPH
    head = bytes(data[:SNIFFED_BYTES])
    if is_pickle(head):
        problem = f"a pickle, which Strop never loads. Is it a PyTorch checkpoint? {GIVE_THE_MODULE}"
    raise ModelError(f"{label} is {foreign_format(head) or problem}")
