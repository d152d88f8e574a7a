"""Inputs that the user gives: one request, or sample requests, in memory or as .npz files."""

import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from strop.codegen.feeds import from_torch
from strop.errors import InputError
from strop.ir.dtypes import BFLOAT16
from strop.ir.loops import Array
from strop.system.files import PathLike, open_to_read, replacing

Feeds: TypeAlias = Mapping[str, Array]  # one request's inputs, by name
Inputs: TypeAlias = Feeds | Iterable[Feeds] | PathLike | None

_HOW_TO_SAVE = "Save the inputs with numpy.savez(FILE, **{name: array})."


@dataclass(frozen=True, eq=False)
class Sample:
    """One sample request. A file's arrays are read again when they are needed, since a folder may outgrow memory."""

    name: str  # as messages call it
    outlines: Mapping[str, Any]  # of the arrays' shapes and types
    path: Path | None = None

    @classmethod
    def of_file(cls, path: Path) -> "Sample":
        outlines = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in read_arrays(path).items()}
        return cls(os.fspath(path), outlines, path)

    def arrays(self) -> Feeds:
        return read_arrays(self.path) if self.path else self.outlines

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Say which request it is, if its inputs are refused."""
        try:
            yield
        except InputError as error:
            raise type(error)(f"in {self.name}, {error}").quoting(error) from None


def read_inputs(inputs: Inputs) -> Feeds | tuple[Sample, ...]:
    """Return the one request of a dict or an .npz file, or else the sample requests of a list or a folder."""
    if inputs is None:
        return ()
    if isinstance(inputs, Mapping):
        return _without_torch(inputs)
    if isinstance(inputs, str | os.PathLike):
        path = Path(inputs).expanduser()
        return tuple(map(Sample.of_file, request_files(path))) if os.path.isdir(path) else read_arrays(path)
    requests = list(inputs) if isinstance(inputs, Iterable) else []
    if not requests or not all(isinstance(feeds, Mapping) for feeds in requests):
        raise InputError("inputs must be a dict of arrays by name, a list of such dicts, or a folder of .npz files.")
    return tuple(Sample(f"inputs[{number}]", _without_torch(feeds)) for number, feeds in enumerate(requests))


def _without_torch(feeds: Feeds) -> Feeds:
    """Requests are sent to workers, which would have to import PyTorch to read its tensors."""
    return {name: from_torch(value, name) for name, value in feeds.items()}


def shape_of_input(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError:
        raise InputError(
            f"input {name!r} is a list whose parts differ in shape. Give one array. "
            f"Here a sequence is given as its tensors, '{name}.elements' and '{name}.shapes'."
        ) from None


def request_files(folder: Path) -> list[Path]:
    """Return a folder's .npz files, with 9.npz before 10.npz. Hidden ones, such as macOS adds, are left out."""
    try:
        names = [name for name in os.listdir(folder) if name.lower().endswith(".npz") and not name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}. Check the path.") from None
    if not names:
        raise InputError(f"{folder} holds no .npz files, and each request must be one. {_HOW_TO_SAVE}")
    for name in names:
        if not os.path.isfile(folder / name):  # a pipe could not be read twice
            raise InputError(f"{folder / name} is not a regular file. Remove it from the folder of requests.")
    names.sort(key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
    return [folder / name for name in names]


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with open_to_read(path) as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                raise InputError(f"{path} holds one array with no name. {_HOW_TO_SAVE}")
            with loaded:
                return {name: _with_its_type(np.asarray(loaded[name])) for name in loaded.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} declares an array too large for memory, and may be damaged. {_HOW_TO_SAVE}") from None
    except Exception:  # NumPy and zipfile let a dozen kinds through for a damaged header
        raise InputError(f"{path} is not an .npz file of numbers, or is damaged. {_HOW_TO_SAVE}") from None


def _with_its_type(array: Array) -> Array:
    """NumPy saves bfloat16 as pairs of bytes."""
    return array.view(BFLOAT16.numpy) if array.dtype == np.dtype((np.void, BFLOAT16.bytes)) else array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. `numpy.savez` would take an output named `file` for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    with replacing(path) as file:
        file.write(buffer.getbuffer())
