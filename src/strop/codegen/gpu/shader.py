"""A GPU kernel as text: for each stage, a comment that says how to launch it, and then its source."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

ROW_OF_GROUPS = 32768  # more are launched in several rows, as WebGPU allows 65,535 along an axis

_MARK = "// stage "


class Reach(Struct, frozen=True, array_like=True):
    """The memory that a stage may touch through one of its kernel's arguments, in bytes."""

    argument: int
    before: int  # how far it starts before the argument's own address
    length: int


class ShaderLaunch(Struct, frozen=True):
    """How to start one stage."""

    name: str
    groups: int
    threads: int  # in each group
    arguments: tuple[Reach, ...]

    @property
    def largest_argument(self) -> int:
        """In bytes."""
        return max((reach.length for reach in self.arguments), default=0)


def joined(stages: Iterable[tuple[ShaderLaunch, str]]) -> str:
    return "".join(f"{_MARK}{msgspec.json.encode(launch).decode()}\n{source}\n\n" for launch, source in stages)


def stages_of(text: str) -> list[tuple[ShaderLaunch, str]]:
    sections = (section.partition("\n") for section in text.split(_MARK)[1:])
    return [(msgspec.json.decode(head, type=ShaderLaunch), source) for head, _, source in sections]
