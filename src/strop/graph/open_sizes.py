"""What a model leaves open: the meaning of its symbols, and what they must satisfy."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from strop.ir.formulas import replace_atoms, symbols_in
from strop.ir.sizes import LARGEST_SYMBOL, Condition, Dim, symbol, symbol_atom, value_of
from strop.ir.tensor import TensorType

SymbolValues: TypeAlias = tuple[int, ...]  # a number for each symbol, of a model or of a kernel

# A setting is a symbol whose value the caller of a program gives, beside the inputs' shapes. Users never see one.
Setting: TypeAlias = Literal["room", "last_rows"]
PLAIN_SETTINGS: dict[Setting, int] = {  # the values in a plain run
    "room": 0,  # otherwise the rows of the one buffer that holds both the past and the present of each cache
    "last_rows": LARGEST_SYMBOL,  # the most rows of an output that has one for each new position
}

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


class DecidedSize(Struct, frozen=True):
    """A symbol that gets its value in the middle of a run: from data, from a branch or from a loop."""

    node: str  # that decides it
    role: str  # what it is to that node, such as "count"
    usual: Dim  # a guess at its value in earlier symbols, for choosing schedules

    def __str__(self) -> str:
        return f"the {self.role} of {self.node!r}"


class Requirement(Struct, frozen=True):
    """A condition that a run's sizes must meet."""

    condition: Condition
    origin: str  # the node that needs it, as messages name it: "node 'scores' (MatMul)"

    @property
    def symbols(self) -> set[int]:
        return symbols_in(self.condition.left, self.condition.right)


class OpenSizes(Struct, frozen=True, omit_defaults=True):
    """Symbol `n` of a graph is the size of `axes[n]`, and the `decided` ones and the `settings` follow.

    Fixed shapes have none of these.

    Where the operators make an axis equal to others, the graph uses their symbols, and only a requirement has its own.
    A sub-graph shares the model's symbols, and has requirements of its own, which hold only while it runs.
    """

    axes: tuple[OpenAxis, ...] = ()
    requirements: tuple[Requirement, ...] = ()  # on the axes alone, in the order in which they are checked
    decided: tuple[DecidedSize, ...] = ()
    later: tuple[Requirement, ...] = ()  # each is checked as soon as the run has decided its symbols
    settings: tuple[Setting, ...] = ()  # no requirement has one

    @property
    def count(self) -> int:
        """The number of symbols."""
        return self.first_setting + len(self.settings)

    @property
    def first_setting(self) -> int:
        """The number of the symbol that follows the `decided` ones."""
        return len(self.axes) + len(self.decided)

    @property
    def all_requirements(self) -> tuple[Requirement, ...]:
        return (*self.requirements, *self.later)

    @property
    def plain_settings(self) -> SymbolValues:
        """The values of the `settings` in a plain run."""
        return tuple(PLAIN_SETTINGS[name] for name in self.settings)

    def setting(self, name: Setting) -> Dim:
        """Return a setting's symbol, or its plain value if the model does not have it."""
        return symbol(self.first_setting + self.settings.index(name)) if name in self.settings else PLAIN_SETTINGS[name]

    def with_setting(self, name: Setting) -> "OpenSizes":
        return replace(self, settings=(*self.settings, name))

    def in_plain_run(self, dim: Dim) -> Dim:
        """Return a formula without the settings."""
        settings = enumerate(self.plain_settings, self.first_setting)
        return replace_atoms(dim, {symbol_atom(number): value for number, value in settings})

    def requiring(self, added: Iterable[Requirement]) -> "OpenSizes":
        """Return these sizes with more requirements."""
        first = list(self.requirements)
        later = list(self.later)
        for requirement in added:
            if all(number < len(self.axes) for number in requirement.symbols):
                first.append(requirement)
            else:
                later.append(requirement)
        return replace(self, requirements=tuple(first), later=tuple(later))

    def decided_among(self, tensors: Iterable[TensorType]) -> tuple[int, ...]:
        """Return the numbers of the tensors whose shapes are not known when a run starts."""
        decided = range(len(self.axes), self.first_setting)
        return tuple(number for number, x in enumerate(tensors) if not symbols_in(*x.shape).isdisjoint(decided))

    def completed(self, request: SymbolValues) -> SymbolValues:
        """Return the sizes of the `axes`, followed by the usual values of the other symbols."""
        values = list(request[: self.first_setting])
        for entry in self.decided[len(request) - len(self.axes) :]:
            values.append(min(max(value_of(entry.usual, values), 0), LARGEST_SYMBOL))
        return (*values, *self.plain_settings)

    def in_words(self, text: str) -> str:
        """Return a text with each symbol named as users know it: by the model's name, or else as `x.shape[2]`."""
        numbers = {int(digits) for digits in _SYMBOL.findall(text) if digits}
        axes = {number: self.axes[number] for number in numbers if number < len(self.axes)}
        names = [axis.name for axis in axes.values()]

        def word(match: re.Match[str]) -> str:
            axis = axes.get(int(match[1])) if match[1] else None
            if axis is None:
                is_decided = match[1] and int(match[1]) < self.first_setting
                return f"<{self.decided[int(match[1]) - len(self.axes)]}>" if is_decided else match[0]
            is_clear = axis.name.isidentifier() and names.count(axis.name) == 1 and not _SYMBOL.match(axis.name)
            return axis.name if is_clear else axis.places[0]

        return _SYMBOL.sub(word, text)

    def unmet(self, values: Sequence[int]) -> Requirement | None:
        """Return the first requirement that these sizes of the `axes` do not meet."""
        return next((entry for entry in self.requirements if not entry.condition.holds(values)), None)
