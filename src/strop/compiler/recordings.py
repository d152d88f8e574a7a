"""The folder in which sessions record their models and requests, and from which commands read them as sources.

FOLDER/detector-3fa2c1d07b9e/     one for each model
    model.onnx, model.data
    threads-4/                    one for each thread count and set of overrides that sessions used it with
        recording.json
        00c1f2e4d5a69b37.npz      a request
"""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from strop.compiler.expected import SizeHints
from strop.compiler.options import Options
from strop.compiler.samples import Sample, request_files
from strop.errors import InputError
from strop.frontends.onnx.source import Loaded, copy_of
from strop.frontends.onnx.writing import digest_of, write_model
from strop.system.files import draft_in, is_private
from strop.targets.host import checked_threads
from strop.text import json_document, open_text

VERSION = 1
MOST_MODELS = 64  # in a folder, since a program may make models without end
MOST_SETTINGS = 32  # of a model

_MODEL_FILE = "model.onnx"
_SETTINGS_FILE = "recording.json"
_HASH_DIGITS = 12
_LONGEST_NAME = 40


class SessionSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """What a session compiled its model for."""

    version: int
    threads: int
    dims: dict[str, Annotated[int, Meta(ge=0)]] = {}  # overridden sizes, by places such as "x.shape[0]"


@dataclass(frozen=True)
class Recording:
    """A source: one model, with the settings and the requests of the sessions that used it in one way."""

    folder: Path  # of the requests
    name: str

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def model(self) -> Path:
        return self.folder.parent / _MODEL_FILE

    @cached_property
    def settings(self) -> SessionSettings:
        path = self.folder / _SETTINGS_FILE
        with open_text(path) as file:
            document = json_document(file.read(), path)
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise InputError(f"{path} has format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
        try:
            settings = msgspec.convert(document, SessionSettings, strict=False)
            checked_threads(settings.threads, 1)
        except (msgspec.ValidationError, InputError) as error:
            cause = str(error).rstrip(".")
            raise InputError(f"{path} is damaged: {cause}. Remove its folder, and record again.") from None
        return settings

    def applied_to(self, options: Options) -> Options:
        """Add the overrides and the requests. The user's own sizes or inputs take the place of the requests."""
        binding = options.binding
        has_sizes = binding.shapes or binding.dims or options.hints.ranges or options.has_inputs
        hints = options.hints if has_sizes else SizeHints(samples=self._samples())
        return replace(options, binding=replace(binding, dims={**self.settings.dims, **binding.dims}), hints=hints)

    def _samples(self) -> tuple[Sample, ...]:
        if not any(self.folder.glob("[!.]*.npz")):  # the session never ran
            return ()
        return tuple(map(Sample.of_file, request_files(self.folder)))


def recordings_of(model: Path) -> list[Recording]:
    """Return those that lie beside a model that was found in a folder. Most models have none."""
    if model.name != _MODEL_FILE:
        return []
    folders = sorted(path.parent for path in model.parent.glob(f"[!.]*/{_SETTINGS_FILE}"))
    name = model.absolute().parent.name
    return [Recording(folder, name if len(folders) == 1 else f"{name}/{folder.name}") for folder in folders]


def add_recording(root: Path, loaded: Loaded, threads: int, dims: Mapping[str, int]) -> Path:
    """Write a model and its settings unless they are there. Return the folder for requests, or raise `OSError`."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    name = re.sub(r"[^\w-]", "_", loaded.name, flags=re.ASCII)[:_LONGEST_NAME].lstrip("-") or "model"
    model_folder = root / f"{name}-{digest_of(loaded)[:_HASH_DIGITS]}"
    _add_folder(model_folder, MOST_MODELS, lambda draft: write_model(copy_of(loaded.proto), draft / _MODEL_FILE))

    text = msgspec.json.encode(SessionSettings(VERSION, threads, dict(sorted(dims.items()))))
    ending = f"-{hashlib.sha256(text).hexdigest()[:_HASH_DIGITS]}" if dims else ""
    folder = model_folder / f"threads-{threads}{ending}"
    _add_folder(folder, MOST_SETTINGS, partial(_write_settings, text))
    return folder


def _write_settings(text: bytes, folder: Path) -> None:
    (folder / _SETTINGS_FILE).write_bytes(msgspec.json.format(text) + b"\n")


def _add_folder(folder: Path, most_folders: int, fill: Callable[[Path], None]) -> None:
    """Make a folder that only this user can read. It appears whole or not at all, whoever else is making it."""
    if not folder.exists():
        if sum(path.is_dir() for path in folder.parent.glob("[!.]*")) >= most_folders:
            raise OSError(errno.EMLINK, f"{folder.parent} holds {most_folders} folders already")
        with draft_in(folder.parent) as draft:
            draft.mkdir(0o700)
            fill(draft)
            for path in draft.iterdir():
                path.chmod(0o600)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another process was first
                    raise
    if not is_private(folder):
        raise PermissionError(errno.EPERM, f"{folder} is a link, or others can write to it")
