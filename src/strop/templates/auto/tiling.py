"""How a nest's axes are given to lanes, registers and work items."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, TypeAlias

from strop.ir.expr import Expr, Var, bounds, split
from strop.ir.loops import Load, ceil_div
from strop.ir.sizes import Dim, is_open, maybe, nominal, range_of
from strop.templates.auto.nest import Nest, extent, loads, sized, stride_along, variables, volume
from strop.templates.auto.packing import Columns
from strop.templates.operands import has_plain_dot
from strop.templates.register_tile import Blocks, RegisterTile
from strop.templates.vectors import next_power_of_two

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
    stride: Dim | None  # along the vector
    is_regular: bool  # linear in the vector's axis and in the reduction, so that it is a pointer and an offset
    size: int  # distinct elements, at nominal sizes

    @property
    def overlaps(self) -> bool:
        """Whether different positions meet the same element, as under a sliding window."""
        return self.size < nominal(volume(self.axes))


@dataclass(frozen=True, eq=False)
class AxisRoles:
    """A reduction seen as rows by columns. Vectors lie along the columns, and the rows of a tile share some of them.

    In a batched `a @ b`, `vector` may be the columns of `b` and `rows` those of `a`. The batch is then `outer`, and
    the access to `b` is shared.
    """

    nest: Nest
    vector: Var
    rows: tuple[Var, ...]  # numbered through, so that a tile may cross from one line of an image to the next
    accesses: tuple[Access, ...]
    open_axes: frozenset[Var] = frozenset()  # in a `sized` nest, those whose extent was open

    @cached_property
    def is_along_reduction(self) -> bool:
        """Whether the lanes hold parts of one sum, and not several results."""
        return self.vector is self.nest.reduced[-1]

    @cached_property
    def outer(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.nest.axes if axis not in {self.vector, *self.rows})

    @cached_property
    def height(self) -> Dim:
        return volume(self.rows)

    def is_shared(self, access: Access) -> bool:
        """Whether every row reads the same values."""
        return access.axes.isdisjoint(self.rows)

    def can_lie_in_panels(self, access: Access) -> bool:
        is_vector = access.is_regular and access.stride != 0
        return is_vector and not self.is_along_reduction and has_plain_dot(access.load.dtype)

    def is_worth_copying(self, access: Access) -> bool:
        """Whether copying it into panels at run time may pay."""
        is_reused = self.is_shared(access) and maybe(self.height > 1)
        return self.can_lie_in_panels(access) and is_reused and not access.overlaps

    def columns(self, tiling: Tiling, lanes: int) -> Columns:
        length = extent(self.vector)
        _, longest = range_of(length)
        lanes = min(lanes, next_power_of_two(longest))
        return Columns(length, lanes, min(tiling.tile.vectors, ceil_div(longest, lanes)))

    def panels(self, tiling: Tiling, lanes: int) -> Dim:
        return 1 if self.is_along_reduction else self.columns(tiling, lanes).panels

    def blocks(self, tiling: Tiling) -> Blocks:
        _, tallest = range_of(self.height)
        is_fixed = self.open_axes.isdisjoint(self.rows)
        return Blocks(self.height, min(tiling.tile.rows, tallest) if is_fixed else tiling.tile.rows, tiling.block)


def vector_choices(nest: Nest) -> list[int]:
    """Return the values of the knob `vector`."""
    choices = list(range(len(nest.axes)))
    if nest.reduced:
        choices.append(ALONG_REDUCTION)
    return choices or [0]


def vector_axis(nest: Nest, number: int) -> Var | None:
    """Any number names an axis, since a schedule may come from a variant with other axes."""
    if nest.reduced and (number < 0 or not nest.axes):
        return nest.reduced[-1]
    if not nest.axes:
        return None
    from_innermost = max(number, 0) % len(nest.axes)
    return nest.axes[-1 - from_innermost]


@lru_cache(maxsize=1024)
def role_choices(nest: Nest, vector: int) -> list[AxisRoles]:
    """Return what the knob `share` picks from.

    For each operand that is loaded as vectors, the rows are the axes that do not change it; the most rows come first.
    In the last choice, the rows are all the axes but the vector's.
    """
    axis = vector_axis(nest, vector)
    assert axis is not None
    accesses = tuple(_access(nest, load, axis) for load in loads(nest.element))
    others = tuple(other for other in nest.axes if other is not axis)
    vector_loads = [access for access in accesses if access.stride != 0]
    sharing = [tuple(other for other in others if other not in access.axes) for access in vector_loads]
    sharing = sorted((rows for rows in sharing if rows), key=lambda rows: nominal(volume(rows)), reverse=True)
    return [AxisRoles(nest, axis, rows, accesses) for rows in dict.fromkeys([*sharing, others])]


def chosen_roles(nest: Nest, tiling: Tiling) -> AxisRoles:
    choices = role_choices(nest, tiling.vector)
    return choices[min(max(tiling.share, 0), len(choices) - 1)]


@lru_cache(maxsize=2048)
def sized_roles(roles: AxisRoles, values: tuple[int, ...]) -> AxisRoles:
    """Return the same roles in the `sized` nest."""
    nest = sized(roles.nest, values)
    axes = dict(zip((*roles.nest.axes, *roles.nest.reduced), (*nest.axes, *nest.reduced)))
    vector = axes[roles.vector]
    open_axes = frozenset(new for old, new in axes.items() if is_open(extent(old)))
    accesses = tuple(_access(nest, load, vector) for load in loads(nest.element))
    return AxisRoles(nest, vector, tuple(axes[axis] for axis in roles.rows), accesses, open_axes)


def _access(nest: Nest, load: Load, vector: Var) -> Access:
    axes = nest.all_axes & variables(load.offset)
    is_regular = all(stride_along(load.offset, axis) is not None for axis in (vector, *nest.reduced))
    return Access(load, axes, stride_along(load.offset, vector), is_regular, _distinct_values(load.offset, axes))


def _distinct_values(offset: Expr, axes: frozenset[Var]) -> int:
    """Return how many values an offset takes, at most. `pixel + tap`, for 56 pixels and 3 taps, takes 58."""
    terms, _ = split(offset)
    strides = [(abs(nominal(stride)), atom) for atom, stride in terms if isinstance(atom, Var)]
    if len(strides) < len(terms):  # it is not linear
        low, high = bounds(offset)
        return min(nominal(volume(axes)), high - low + 1)
    reach = 1
    count = 1
    for stride, axis in sorted(strides, key=lambda term: term[0]):
        reach += stride * nominal(axis.high)
        count = min(count * nominal(extent(axis)), reach)
    return count
