"""What a model leaves open: the meaning of its symbols, and what they must satisfy."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

from strop.ir.sizes import Condition

SymbolValues: TypeAlias = tuple[int, ...]  # a number for each symbol, of a model or of a kernel

_SYMBOL = re.compile(r"""'[^'\s]*'|"[^"\s]*"|\bn(\d+)\b""")  # or a quoted name, which may look like one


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

    def in_words(self, text: str) -> str:
        """Return a text with each symbol named as users know it: by the model's name, or else as `x.shape[2]`."""
        numbers = {int(digits) for digits in _SYMBOL.findall(text) if digits}
        axes = {number: self.axes[number] for number in numbers if number < len(self.axes)}
        names = [axis.name for axis in axes.values()]

        def word(match: re.Match[str]) -> str:
            axis = axes.get(int(match[1])) if match[1] else None
            if axis is None:
                return match[0]
            is_clear = axis.name.isidentifier() and names.count(axis.name) == 1 and not _SYMBOL.match(axis.name)
            return axis.name if is_clear else axis.places[0]

        return _SYMBOL.sub(word, text)

    def unmet(self, values: Sequence[int]) -> Requirement | None:
        """Return the first requirement that these sizes of the `axes` do not meet."""
        return next((entry for entry in self.requirements if not entry.condition.holds(values)), None)
