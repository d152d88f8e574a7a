"""Keep a fair sample of a session's requests on disk, if STROP_RECORD names a folder.

Each request draws a random number, and the folder keeps the requests with the least numbers, which are their files'
names. So every request that was ever made has the same chance to be there, whichever thread, process or run made
it, and the writers need no lock and no count. Ever fewer requests beat those that are kept: of a million, a few
hundred are written.
"""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from strop.codegen.feeds import as_array
from strop.compiler.recordings import add_recording
from strop.compiler.samples import write_arrays
from strop.errors import InputError
from strop.frontends.onnx.source import Loaded
from strop.ir.dtypes import DType
from strop.runtime import Model
from strop.runtime.structured import as_tensors

MOST_REQUESTS = 32
MOST_BYTES = 256 << 20  # of all the requests in one folder

_KEY_BYTES = 8  # a key is the random number in hexadecimal, so keys compare as their numbers do
_ABOVE_EVERY_KEY = "g"
_BELOW_EVERY_KEY = ""


class Recorder:
    def __init__(self, folder: Path, model: Model) -> None:
        self._folder = folder
        self._inputs = model.get_inputs()
        self._structured = model._signature.structured_inputs
        self._key_to_beat = _ABOVE_EVERY_KEY
        self._trim()

    def offer(self, feeds: Mapping[str, Any]) -> None:
        """Perhaps keep a request that the model has accepted. If it cannot be written, recording ends."""
        key = os.urandom(_KEY_BYTES).hex()  # `random` would disturb the program's own draws, and repeat after a fork
        if key >= self._key_to_beat:
            return
        try:
            self._write(key, feeds)
        except (OSError, InputError, MemoryError) as error:
            self._key_to_beat = _BELOW_EVERY_KEY
            _warn(f"no more requests are recorded in {self._folder}", error)

    def _write(self, key: str, feeds: Mapping[str, Any]) -> None:
        tensors = as_tensors(feeds, self._structured, {x.name: tuple(x.shape) for x in self._inputs})
        arrays = {name: np.asarray(tensors[name]) for entry in self._structured for name in entry.tensors}
        for info in self._inputs:
            if not info.is_sequence:
                arrays[info.name] = as_array(info.name, tensors[info.name], DType.of(info.dtype))
        if sum(array.nbytes for array in arrays.values()) > MOST_BYTES // 2:
            warnings.warn(f"requests of over {MOST_BYTES >> 21} MiB are not recorded in {self._folder}.", stacklevel=1)
            return
        path = self._folder / f"{key}.npz"
        write_arrays(path, arrays)
        with suppress(FileNotFoundError):  # another writer has dropped it already
            path.chmod(0o600)
        self._trim()

    def _trim(self) -> None:
        """Keep the requests with the least keys, as far as the bounds allow."""
        paths = sorted(self._folder.glob("[0-9a-f]" * 2 * _KEY_BYTES + ".npz"))
        count = 0
        total_bytes = 0
        for path in paths:
            with suppress(FileNotFoundError, PermissionError):  # Windows removes no file that is being read
                total_bytes += path.stat().st_size
                count += 1
                is_beyond_bounds = count > MOST_REQUESTS or total_bytes > MOST_BYTES
                if is_beyond_bounds or count == MOST_REQUESTS:
                    self._key_to_beat = min(self._key_to_beat, path.stem)
                if is_beyond_bounds:
                    path.unlink()


def start_recording(loaded: Loaded, model: Model, dims: Mapping[str, int]) -> Recorder | None:
    """Record a session's model and settings. Return None if recording is off, or if that fails."""
    setting = os.environ.get("STROP_RECORD", "")
    if setting.lower() in ("", "off", "0"):
        return None
    try:
        root = Path(os.path.abspath(os.path.expanduser(setting)))  # the program may change its folder later
        return Recorder(add_recording(root, loaded, model.threads, dims), model)
    except OSError as error:
        _warn(f"{loaded.name} is not recorded in {setting}", error)
        return None


def _warn(consequence: str, error: Exception) -> None:
    cause = getattr(error, "strerror", None) or str(error).rstrip(".") or "out of memory"
    warnings.warn(f"{consequence}: {cause}. STROP_RECORD chooses the folder.", stacklevel=1)
