"""Tensors whose data is in files beside the model. It is mapped, so it may be larger than a proto can be."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from strop.errors import ModelError
from strop.frontends.onnx.foreign import SNIFFED_BYTES, foreign_format
from strop.frontends.onnx.tensors import nbytes_of
from strop.ir.loops import Array
from strop.system.files import open_to_read
from strop.system.memory import map_file


class DataFiles:
    def __init__(self, model_path: Path | None, fetch: Callable[[str], object] | None = None) -> None:
        """`fetch` is called with each location, to put that file in its place."""
        self._model_path = model_path
        self._fetch = fetch
        self._mapped: dict[str, Array] = {}

    @property
    def locations(self) -> list[str]:
        """Of the files that have been read."""
        return list(self._mapped)

    def data_of(self, tensor: onnx.TensorProto) -> Array:
        """Return a tensor's bytes, which are read-only."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"tensor {tensor.name!r} keeps its data in {location!r}"
        try:
            if location not in self._mapped:
                self._mapped[location] = _mapped(self._located(location, subject))
            data = self._mapped[location]
            offset = int(entries.get("offset", 0))
            # A length that is left out, or is 0, follows from the shape: other tensors may come after this one.
            end = offset + (int(entries.get("length", 0)) or nbytes_of(tensor) or 0)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{subject}, which cannot be read ({error}). Save the model again") from None
        head = data[:SNIFFED_BYTES].tobytes()
        if head.startswith(b"version https://") or not 0 <= offset <= end <= data.size:
            problem = foreign_format(head) if head.isascii() else None
            raise ModelError(
                f"{subject}, which is {problem or f'too short at {data.size} bytes. Copy that file again'}"
            )
        return data[offset:end]

    def _located(self, location: str, subject: str) -> Path:
        if self._model_path is None:
            raise ModelError(f"{subject}, which a model in memory cannot locate. Pass the model's path instead")
        folder = self._model_path.parent
        leads_inward = not Path(location).anchor and ".." not in Path(location).parts
        if self._fetch and leads_inward:
            self._fetch(location)
        path = folder / location
        # Only to resolve a path on a Windows share would log in to its server.
        if Path(location).drive.lower() in ("", folder.absolute().drive.lower()):
            path = path.resolve()
        homes = [folder, *_link_targets(self._model_path)] if leads_inward else [folder]
        if not any(path.is_relative_to(home.resolve()) for home in homes):
            raise ModelError(f"{subject}, outside the model's folder. Save the model again with its data beside it")
        if not path.is_file():
            raise ModelError(f"{subject}, which is missing. Copy that file into {folder.resolve()}")
        return path


def _link_targets(model_path: Path) -> list[Path]:
    """Return the folders that links to the model's data may lead to. In a download cache, all files are links."""
    folders = [model_path.resolve().parent]
    for parent in model_path.absolute().parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            # Hugging Face keeps some files with their repository, and others in a store that all share.
            folders += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return folders


def _mapped(path: Path) -> Array:
    with open_to_read(path) as file:
        is_empty = not os.fstat(file.fileno()).st_size  # and so cannot be mapped
        return np.frombuffer(b"" if is_empty else map_file(file), np.uint8)
