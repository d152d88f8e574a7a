"""Number the symbols of a model: first its inputs' open axes, and then the sizes that a run decides."""

from collections.abc import Sequence

from strop.graph.open_sizes import DecidedSize, OpenAxis, OpenSizes


class Renumbered(Exception):
    """A symbol means something else than in the last attempt to build the graph, so the facts about it are void."""

    def __init__(self, number: int) -> None:
        self.number = number


class SymbolTable:
    """One graph's part of the numbering, which it shares with the graphs around it."""

    def __init__(self, outer: "SymbolTable | None") -> None:
        self.axes: list[OpenAxis] = outer.axes if outer else []
        self._decided: list[DecidedSize] = outer._decided if outer else []
        self.first_own = self.count
        self.own: list[tuple[int, str]] = []  # the number and the meaning of each symbol that this graph decides
        self.earlier: Sequence[tuple[int, str]] = ()  # the same, of the last attempt

    @property
    def count(self) -> int:
        return len(self.axes) + len(self._decided)

    @property
    def sizes(self) -> OpenSizes:
        return OpenSizes(tuple(self.axes), decided=tuple(self._decided))

    def add_axis(self, axis: OpenAxis) -> int:
        assert not self._decided, "the axes are numbered before the sizes that a run decides"
        self.axes.append(axis)
        return self.count - 1

    def add_decided(self, size: DecidedSize, place: str) -> int:
        number = self.count
        position = len(self.own)
        self.own.append((number, f"{size} {place}"))
        if position < len(self.earlier) and self.earlier[position] != self.own[position]:
            raise Renumbered(min(number, self.earlier[position][0]))
        self._decided.append(size)
        return number

    def discard(self) -> None:
        """Free this sub-graph's symbols, and all that came after them."""
        del self._decided[self.first_own - len(self.axes) :]
