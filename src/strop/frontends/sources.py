"""From any model that a caller may give to one that the ONNX front end reads. PyTorch is imported only for its own."""

import os
import sys
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from strop.errors import InputError, ModelError
from strop.extras import how_to_install
from strop.frontends.onnx.source import Loaded, Source, load_source, source_name
from strop.system.files import first_bytes

_ZIP = b"PK\x03\x04"


def load_model(source: Source) -> Loaded:
    """As `load_source`, but the source may also be a `.pt2` file."""
    if not isinstance(source, str | os.PathLike) or not _is_torch_archive(Path(source)):
        return load_source(source)
    path = Path(source)
    with _needing_torch(f"{path} is a PyTorch program, and reading it"):
        from strop.frontends.torch.archive import read_archive
        from strop.frontends.torch.exporter import load_program
    loaded = load_program(read_archive(path), source_name(source))
    return replace(loaded, files=(path.absolute(),), is_borrowed=False)


def _is_torch_archive(path: Path) -> bool:
    if not os.path.isfile(path) or not first_bytes(path, len(_ZIP)).startswith(_ZIP):
        return False
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())
    return path.suffix.lower() == ".pt2"


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has one has imported it
    return torch is not None and isinstance(model, torch.nn.Module)


def load_torch_object(model: object, examples: object, open_places: Collection[str]) -> Loaded | None:
    """Export a module, an `ExportedProgram` or an `ONNXProgram`. Return None for any other model."""
    if is_module(model):
        if examples is None:
            raise InputError(
                f"{type(model).__name__} is a PyTorch module, which needs example_inputs to be traced. "
                "Write, for instance, example_inputs=torch.zeros(1, 3, 224, 224)."
            )
        with _needing_torch("reading a PyTorch module"):
            from strop.frontends.torch.modules import load_module
        return load_module(model, examples, open_places)
    kind = next((x.__name__ for x in type(model).__mro__ if x.__module__.startswith("torch.")), None)
    if kind not in ("ExportedProgram", "ONNXProgram"):
        return None
    with _needing_torch(f"reading an {kind}"):
        from strop.frontends.torch.exporter import load_onnx_program, load_program
    return load_program(model) if kind == "ExportedProgram" else load_onnx_program(model)


@contextmanager
def _needing_torch(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ModelError(f"{purpose} needs the extra torch ({error}). {how_to_install('torch')}") from None
