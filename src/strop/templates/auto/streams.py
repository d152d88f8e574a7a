"""Where a register tile finds its operands: in place, or packed into panels in the order of their use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Var, constant, linear, ravel, with_lanes
from strop.ir.loops import Pointer
from strop.ir.rewrite import substitute
from strop.templates.auto.lanes import load_lanes
from strop.templates.auto.nest import extent, stride_along, volume
from strop.templates.auto.packing import Columns, Constant, Window
from strop.templates.auto.tiling import Access, Pack, Roles, Tiling

Position: TypeAlias = Mapping[Var, Expr]


def packing_of(roles: Roles, access: Access, tiling: Tiling, is_constant: bool) -> Pack:
    if is_constant:
        return "ahead" if roles.lies_in_panels(access) else "none"
    if not roles.is_worth_copying(access):
        return "none"
    return "ahead" if tiling.pack == "panel" and tiling.order == "rows" else tiling.pack


@dataclass(frozen=True)
class Stream:
    """One operand of one tile."""

    rows: Sequence[Pointer]
    offset: Expr  # in terms of the reduction's axes
    columns: Sequence[int]  # the offset of each vector
    stride: int  # between lanes
    panel_size: int = 0  # if it is packed, and another panel follows

    def places(self, step: Mapping[Expr, Expr]) -> list[Pointer]:
        """Where each row begins at one step."""
        offset = substitute(self.offset, step)
        return [row + offset for row in self.rows]

    def reader(
        self, k: KernelBuilder, step: Mapping[Expr, Expr], vectors: Sequence[Span]
    ) -> Callable[[int, int], Expr]:
        """The value for a row and a vector at one step. What several of them share is loaded once."""
        offset = substitute(self.offset, step)

        @cache
        def load(start: Pointer, lanes: int) -> Expr:
            return k.let(load_lanes(start + offset, lanes, self.stride), "x")

        return lambda row, column: load(self.rows[row] + self.columns[column], vectors[column].size)


class Source:
    """One operand of a nest. Making it emits the stage that packs it, if there is one."""

    def __init__(
        self, k: KernelBuilder, roles: Roles, access: Access, tiling: Tiling, columns: Columns, known: Constant | None
    ) -> None:
        self.k, self.roles, self.access, self.columns, load = k, roles, access, columns, access.load
        self.pack = packing_of(roles, access, tiling, known is not None)
        self.matrices = [axis for axis in roles.nest.axes if axis in access.axes and axis is not roles.vector]
        self.steps = [axis for axis in roles.nest.reduced if axis in access.axes]
        self.start = self.original = Pointer(load.base, load.dtype)
        self.panel_size = volume(self.steps) * columns.width
        if known and self.pack == "none":
            self.start = k.packed(known.number, known.in_order())
        elif known:
            view = Window.of(load.offset, [*self.matrices, *self.steps, roles.vector])
            self.start = k.packed(known.number, known.in_panels(view, volume(self.steps), columns))
        elif self.pack == "panel":
            self.start = k.scratch("panel", self.panel_size, "private")
        elif self.pack == "ahead":
            self.start = k.scratch("panels", volume(self.matrices) * columns.panels * self.panel_size, "shared")
            for *matrix, number in k.parallel(*map(extent, self.matrices), columns.panels):
                for panel in k.tile(columns.length, columns.width, number):
                    self._copy(dict(zip(self.matrices, matrix)), panel)

    def begin_panel(self, outer: Position, panel: Span) -> None:
        if self.pack == "panel":
            self._copy(outer, panel)

    def _panel(self, at: Position, panel: Span) -> Pointer:
        if self.pack == "panel":
            return self.start
        matrix = ravel([at[axis] for axis in self.matrices], map(extent, self.matrices))
        return self.start + (matrix * self.columns.panels + panel.start // self.columns.width) * self.panel_size

    def _copy(self, at: Position, panel: Span) -> None:
        k, (_, lanes, _), starts = self.k, self.columns, self.columns.starts(panel.size)
        destination = k.pin(self._panel(at, panel))
        for step in k.grid([extent(axis) for axis in self.steps], "step"):
            for number, start in enumerate(starts):
                place = {**at, **dict(zip(self.steps, step)), self.roles.vector: panel.start + start}
                source = self.original + substitute(self.access.load.offset, dict(place.items()))
                values = with_lanes(load_lanes(source, self.columns.size, self.access.stride or 0), lanes)
                k.store(destination + (ravel(step, map(extent, self.steps)) * len(starts) + number) * lanes, values)

    def stream(self, rows: Sequence[Position], panel: Span) -> Stream:
        k, roles, columns, stride = self.k, self.roles, self.columns, self.access.stride or 0
        starts = range(0, columns.width, columns.lanes) if roles.is_along_reduction else columns.starts(panel.size)
        pin = cache(k.pin)
        if self.pack != "none":
            offset = ravel(self.steps, map(extent, self.steps)) * (len(starts) * columns.lanes)
            places = range(0, columns.width, columns.lanes)
            following = self.panel_size * (self.pack == "ahead")
            return Stream([pin(self._panel(row, panel)) for row in rows], offset, places, 1, following)
        whole = self.access.load.offset
        offset = linear((axis, stride_along(whole, axis) or 0) for axis in roles.nest.reduced)
        first = {roles.vector: constant(0) if roles.is_along_reduction else panel.start}
        pointers = [self.start + substitute(whole - offset, dict((*row.items(), *first.items()))) for row in rows]
        if self.access.overlaps:
            # If LLVM saw that neighbours share inputs, it would keep those in registers and spill the sums.
            hide = cache(lambda pointer: Pointer(k.let(pointer.address, "row"), pointer.dtype))
            return Stream(list(map(hide, pointers)), offset, [start * stride for start in starts], stride)
        return Stream(list(map(pin, pointers)), offset, [start * stride for start in starts], stride)
