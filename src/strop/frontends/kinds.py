"""Telling sources apart: models, folders of them, task files and TVM's logs."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from strop.errors import InputError
from strop.frontends.autotvm import GIVE_THE_MODEL
from strop.frontends.onnx.foreign import SNIFFED_BYTES, foreign_format, is_pickle
from strop.frontends.onnx.source import external_files
from strop.system.files import SQLITE_MAGIC, first_bytes
from strop.text import content_lines, open_text

_META_SCHEDULE = ("database_workload.json", "database_tuning_record.json")
_PICKLE = re.compile(r"gA[A-Za-z0-9+/]{8,}|.*\tgA[A-Za-z0-9+/]{8,}")  # AutoTVM's pickle protocol is base64
_LOG_SUFFIXES = (".log", ".jsonl", ".txt")
_SNIFFED = 1 << 16


def models_in(folder: Path) -> list[Path]:
    if any(os.path.exists(folder / name) for name in _META_SCHEDULE):
        raise _meta_schedule(folder)
    found = []
    visited = set()

    def warn(error: OSError) -> None:
        warnings.warn(f"{error.filename} was left out: {error.strerror}.", stacklevel=1)

    for parent, folders, files in os.walk(folder, onerror=warn, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [n for n in folders if n[0] != "." and os.path.realpath(Path(parent, n)) not in visited]
        found += [Path(parent, name) for name in files if name.lower().endswith(".onnx") and name[0] != "."]
    if not found:
        raise InputError(f"{folder} holds no .onnx files. Give a folder of models, or name each file.")
    return sorted(found)


def kind_of(path: Path) -> Literal["model", "task_file", "log"]:
    """Return what a file is. It goes by the contents, since logs and task files go by many names."""
    head = first_bytes(path, SNIFFED_BYTES)
    if path.suffix.lower() == ".onnx" or not os.path.isfile(path) or head == SQLITE_MAGIC or foreign_format(head):
        return "model"  # whose reader says what a foreign file is
    with open_text(path) as file:
        _, line = next(content_lines(iter(lambda: file.readline(_SNIFFED), "")), (0, ""))
        # An array's first record may be spread over many lines.
        start = line + file.read(_SNIFFED) if line.startswith("[") else line
    is_json = line.startswith(("{", "["))
    if is_pickle(head) or _PICKLE.match(line):
        raise InputError(
            f"{path} is a pickle, which Strop never loads, since that can run code. "
            "Give a log in AutoTVM's JSON protocol, or the ONNX model."
        )
    if path.name in _META_SCHEDULE or re.match(r'\[\s*("\w+"\s*,\s*"|\d+\s*,\s*\[)', line):
        raise _meta_schedule(path)
    if is_json and '"task_definition"' in start:
        raise InputError(f"{path} holds exported trials, not tasks. Add them with `strop db import`.")
    if is_json and re.search(r'"(input|i)"\s*:\s*\[', start) and '"op"' not in start:
        return "log"
    if not line and path.suffix.lower() in (".json", *_LOG_SUFFIXES):
        raise InputError(f"{path} holds no tasks or records. Give another file.")
    if is_json or path.suffix.lower() == ".json":
        return "task_file"
    return "log" if path.suffix.lower() in _LOG_SUFFIXES else "model"


def _meta_schedule(path: Path) -> InputError:
    return InputError(f"{path} is a MetaSchedule database, whose operators cannot be read here. {GIVE_THE_MODEL}")


def files_of(sources: Iterable[object]) -> Iterator[Path]:
    """Yield every file that sources are read from, so that no output overwrites one. It reads them only when asked.

    These are each named file, the models in each folder, and every model's external data.
    """
    for source in sources:
        if isinstance(source, str | os.PathLike):
            for path in _members(Path(source)):
                yield path
                yield from external_files(path)


def _members(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    with suppress(InputError), warnings.catch_warnings(action="ignore"):  # reading the sources reports their faults
        return models_in(path)
    return []
