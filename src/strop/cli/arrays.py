"""Arrays in and out, as NumPy files."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from strop.errors import InputError
from strop.ir.loops import Array
from strop.system.files import open_to_read, replacing


def read_arrays(path: Path | None) -> dict[str, Array] | None:
    if path is None:
        return None
    remedy = "Save the inputs with numpy.savez(FILE, **{name: array})."
    try:
        with open_to_read(path) as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                raise InputError(f"{path} holds one array with no name. {remedy}")
            with loaded:
                return {name: np.asarray(loaded[name]) for name in loaded.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} declares an array too large for memory, and may be damaged. {remedy}") from None
    except Exception:  # NumPy and zipfile let a dozen kinds through for a damaged header
        raise InputError(f"{path} is not an .npz file of numbers, or is damaged. {remedy}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. `numpy.savez` would take an output named `file` for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    with replacing(path) as file:
        file.write(buffer.getbuffer())
