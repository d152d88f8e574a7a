"""The epilogue of a quantised kernel on a processor. It takes four vectors at a time, whose bytes fill one register."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, UINT8
from strop.ir.expr import Expr, Index, static, with_lanes
from strop.ir.loops import Pointer
from strop.ir.sizes import Dim
from strop.ops.epilogue import EpilogueStep, apply_epilogue
from strop.templates.vectors import joined, next_power_of_two, parts

TOGETHER = FLOAT32.bits // UINT8.bits


class Place(NamedTuple):
    """Where the lanes of a vector lie in one tensor."""

    start: Pointer
    stride: Dim


# Results of the main operator, with their place in each of the epilogue's inputs, and last in the output.
PlacedVector: TypeAlias = tuple[Expr, Sequence[Place]]


class QuantizedEpilogue:
    """Finishes the vectors of one tile."""

    def __init__(
        self,
        k: KernelBuilder,
        steps: Sequence[EpilogueStep],
        first_input: int,
        scalars: Mapping[int, Expr],
        active: Index | None,
    ) -> None:
        """The epilogue's own inputs are numbered from `first_input`. Those of one element are in `scalars`."""
        self._k = k
        self._steps = steps
        self._first_input = first_input
        self._scalars = scalars
        self._active = active
        self._loaded: dict[Expr, Expr] = {}  # so that the rows of a tile share what is the same for each channel

    def finish(self, results: Sequence[PlacedVector], lanes: int) -> list[Expr]:
        """Return what was stored for each result.

        `lanes` is the number of floats in a register. A longer vector is finished by itself.
        """
        stored = []
        for is_long, run in groupby(results, key=lambda result: result[0].lanes > lanes):
            alike = list(run)
            size = 1 if is_long else TOGETHER
            for first in range(0, len(alike), size):
                stored += self._finish_group(alike[first : first + size])
        return stored

    def _finish_group(self, group: Sequence[PlacedVector]) -> list[Expr]:
        width = max(vector.lanes for vector, _ in group)
        if len(group) > 1:
            width = next_power_of_two(max(width, 2))  # scalars cannot be joined

        def as_one(vectors: list[Expr]) -> Expr:
            filling = vectors[-1:] * (next_power_of_two(len(group)) - len(group))
            return joined([with_lanes(vector, width) for vector in vectors + filling])

        def read(number: int) -> Expr:
            if number in self._scalars:
                return self._scalars[number]
            return as_one([self._load(places[number - self._first_input], vector.lanes) for vector, places in group])

        value = as_one([vector for vector, _ in group])
        result = self._k.let(with_lanes(apply_epilogue(self._steps, value, read), value.lanes), "result")
        self._store(result, width, [(vector.lanes, places[-1]) for vector, places in group])
        return [with_lanes(part, vector.lanes) for part, (vector, _) in zip(parts(result, width), group)]

    def _load(self, place: Place, lanes: int) -> Expr:
        load = place.start.load(lanes, place.stride, self._active)
        if load.dtype.bits < FLOAT32.bits:  # it differs from row to row, and is widened as it is loaded
            return load
        if load not in self._loaded:
            self._loaded[load] = self._k.let(load)
        return self._loaded[load]

    def _store(self, result: Expr, width: int, places: Sequence[tuple[int, Place]]) -> None:
        """Store a vector of parts of `width`. `places` says how many lanes of each part exist, and where they go."""
        count = result.lanes // width
        last_lanes, _ = places[-1]
        _, (start, stride) = places[0]
        if count == 1 or (len(places) == count and self._are_neighbours(width, places)):
            self._k.store(start, with_lanes(result, result.lanes - width + last_lanes), stride, self._active)
            return
        for half, some in zip(parts(result, result.lanes // 2), (places[: count // 2], places[count // 2 :])):
            if some:
                self._store(half, width, some)

    def _are_neighbours(self, width: int, places: Sequence[tuple[int, Place]]) -> bool:
        _, (first, _) = places[0]
        return self._active is None and all(
            lanes == width and stride == 1 and start.base == first.base and static(start.offset - first.offset) == at
            for at, (lanes, (start, stride)) in zip(range(0, width * len(places), width), places)
        )
