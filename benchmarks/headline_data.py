"""The file in which headline.py keeps its figures."""

from pathlib import Path

import msgspec
from msgspec import Struct
from speeds import Failure, Speeds

from strop.errors import InputError
from strop.system.files import replacing

DATA = Path("benchmarks", "data", "headline.json")  # from the root of the repository
FORMAT = 1


class Setting(Struct):
    """How a part was measured. Figures of different settings never share a table."""

    command: str  # the script and its options
    hardware: str
    strop: str  # its version
    python: str


class MeasuredPart(Struct):
    setting: Setting
    date: str
    commit: str  # empty outside a Git checkout
    results: list[Speeds] = []
    failures: list[Failure] = []

    def has(self, model: str, threads: int) -> bool:
        return any((result.model, result.threads) == (model, threads) for result in self.results)


class _Header(Struct):
    format: int


class Figures(_Header):
    parts: dict[str, MeasuredPart] = {}


def read_figures(root: Path) -> Figures:
    path = root / DATA
    if not path.exists():
        return Figures(FORMAT)
    text = path.read_bytes()
    try:
        found = msgspec.json.decode(text, type=_Header).format
        if found != FORMAT:
            raise InputError(f"{path} has format {found}, but this script reads format {FORMAT}. Move it away.")
        return msgspec.json.decode(text, type=Figures)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or remove it to start again.") from None


def write_figures(figures: Figures, root: Path) -> None:
    path = root / DATA
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(figures), indent=1) + b"\n")
