"""The files that sources are read from, so that no output takes the place of one."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from strop.errors import InputError
from strop.frontends.kinds import models_in
from strop.frontends.onnx.source import external_files


def files_of(sources: Iterable[object]) -> Iterator[Path]:
    """Each named file, the models in each folder, and every model's external data. It reads them only when asked."""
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
