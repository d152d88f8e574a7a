"""How a nest's axes are given to lanes, registers and work items."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, TypeAlias

from strop.ir.expr import FLOAT, Var, bounds, split
from strop.ir.loops import Load, ceil_div
from strop.templates.auto.nest import Nest, extent, loads, stride_along, variables, volume
from strop.templates.auto.packing import Columns
from strop.templates.register_tile import Blocks, RegisterTile

Order: TypeAlias = Literal["panels", "rows"]
Pack: TypeAlias = Literal["none", "ahead", "panel"]

ALONG_REDUCTION = -1


class Tiling(NamedTuple):
    """The knobs of `Auto` that concern one nest."""

    vector: int
    share: int
    tile: RegisterTile
    block: int
    panels: int = 1
    order: Order = "panels"
    unroll: int = 4
    pack: Pack = "none"
    prefetch: bool = False


@dataclass(frozen=True)
class Access:
    """One load of a reduction's element."""

    load: Load
    axes: frozenset[Var]  # that it varies with
    stride: int | None  # along the vector
    is_regular: bool  # linear in the vector's axis and in the reduction, so that it is a pointer and an offset
    size: int  # distinct elements

    @property
    def overlaps(self) -> bool:
        """Whether different positions meet the same element, as under a sliding window."""
        return self.size < volume(self.axes)


@dataclass(frozen=True, eq=False)
class Roles:
    """A reduction as rows by columns. Vectors lie along the columns, and the rows of a tile share some of them."""

    nest: Nest
    vector: Var
    rows: tuple[Var, ...]  # numbered through, so that a tile may cross from one line of an image to the next
    accesses: tuple[Access, ...]

    @cached_property
    def is_along_reduction(self) -> bool:
        return self.vector is self.nest.reduced[-1]

    @cached_property
    def outer(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.nest.axes if axis not in {self.vector, *self.rows})

    @cached_property
    def height(self) -> int:
        return volume(self.rows)

    def is_shared(self, access: Access) -> bool:
        return access.axes.isdisjoint(self.rows)

    def lies_in_panels(self, access: Access) -> bool:
        is_plain = access.is_regular and access.load.dtype == FLOAT
        return is_plain and access.stride != 0 and not self.is_along_reduction

    def is_worth_copying(self, access: Access) -> bool:
        """Into panels, at run time."""
        return self.lies_in_panels(access) and self.is_shared(access) and not access.overlaps and self.height > 1

    def columns(self, tiling: Tiling, lanes: int) -> Columns:
        count = extent(self.vector)
        lanes = min(lanes, 1 << (count - 1).bit_length())
        return Columns(count, lanes, min(tiling.tile.vectors, ceil_div(count, lanes)))

    def panels(self, tiling: Tiling, lanes: int) -> int:
        return 1 if self.is_along_reduction else self.columns(tiling, lanes).panels

    def blocks(self, tiling: Tiling) -> Blocks:
        return Blocks(self.height, min(tiling.tile.rows, self.height), tiling.block)


def vector_choices(nest: Nest) -> list[int]:
    return [*range(len(nest.axes)), *[ALONG_REDUCTION] * bool(nest.reduced)] or [0]


def vector_axis(nest: Nest, number: int) -> Var | None:
    """Any number names an axis, since a schedule may come from a variant with other axes."""
    if nest.reduced and (number < 0 or not nest.axes):
        return nest.reduced[-1]
    return nest.axes[-1 - max(number, 0) % len(nest.axes)] if nest.axes else None


@lru_cache(maxsize=1024)
def ways_to_share(nest: Nest, vector: int) -> list[Roles]:
    """For each operand that is loaded as vectors, the rows that do not change it; last, all the other axes."""
    axis = vector_axis(nest, vector)
    assert axis is not None
    accesses = tuple(_access(nest, load, axis) for load in loads(nest.element))
    others = tuple(other for other in nest.axes if other is not axis)
    sharing = [tuple(a for a in others if a not in access.axes) for access in accesses if access.stride != 0]
    sharing.sort(key=lambda rows: -volume(rows))
    return [Roles(nest, axis, rows, accesses) for rows in dict.fromkeys([*filter(None, sharing), others])]


def roles(nest: Nest, tiling: Tiling) -> Roles:
    ways = ways_to_share(nest, tiling.vector)
    return ways[min(max(tiling.share, 0), len(ways) - 1)]


def _access(nest: Nest, load: Load, vector: Var) -> Access:
    axes = frozenset(variables(load.offset) & {*nest.axes, *nest.reduced})
    is_regular = all(stride_along(load.offset, axis) is not None for axis in (vector, *nest.reduced))
    low, high = bounds(load.offset)
    run, size = 1, 1  # of the terms with the shortest steps: how far they reach, and how many elements they meet
    for step, axis in sorted(((abs(c), a) for a, c in split(load.offset)[0] if isinstance(a, Var)), key=lambda t: t[0]):
        run += step * axis.high
        size = min(size * extent(axis), run)
    if any(not isinstance(atom, Var) for atom, _ in split(load.offset)[0]):
        size = min(volume(axes), high - low + 1)
    return Access(load, axes, stride_along(load.offset, vector), is_regular, size)
