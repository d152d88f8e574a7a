"""What a model leaves open: the meaning of its symbols, and what they must satisfy."""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

from strop.ir.sizes import Condition

SymbolValues: TypeAlias = tuple[int, ...]  # a number for each symbol, of a model or of a kernel


class OpenAxis(Struct, frozen=True):
    """An axis of an input whose size each run decides."""

    input: str
    axis: int
    name: str = ""  # as the model calls it. That is a hint: equal names do not make sizes equal

    @property
    def label(self) -> str:
        """What users call it: the model's name for it, or else its place."""
        return self.name or self.places[0]

    @property
    def places(self) -> tuple[str, str]:
        """How users name it whatever the model calls it: `x.shape[2]`, or `x.2`, which a shell needs no quotes for."""
        return f"{self.input}.shape[{self.axis}]", f"{self.input}.{self.axis}"


class Requirement(Struct, frozen=True):
    """A condition that a run's sizes must meet."""

    condition: Condition
    origin: str  # the node that needs it, as messages name it: "node 'scores' (MatMul)"


class OpenSizes(Struct, frozen=True):
    """Symbol `n` of a graph is the size of `axes[n]`. A graph with fixed shapes has none.

    Where the operators make an axis equal to others, the graph uses their symbols, and only a requirement has its own.
    """

    axes: tuple[OpenAxis, ...] = ()
    requirements: tuple[Requirement, ...] = ()  # in the order in which they are checked

    def unmet(self, values: Sequence[int]) -> Requirement | None:
        """Return the first requirement that these sizes of the `axes` do not meet."""
        return next((entry for entry in self.requirements if not entry.condition.holds(values)), None)
