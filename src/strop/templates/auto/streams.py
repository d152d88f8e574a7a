"""Where a register tile finds its operands: in place, or packed into panels in the order of their use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Var, constant, linear, ravel, with_lanes
from strop.ir.loops import Pointer, ceil_div
from strop.ir.rewrite import substitute
from strop.ir.sizes import Dim
from strop.templates.auto.lanes import LaneSpan, active_lanes, load_lanes, tiled_length
from strop.templates.auto.nest import extent, stride_along, volume
from strop.templates.auto.packing import Columns, ConstantInput, StridedView
from strop.templates.auto.tiling import Access, AxisRoles, Pack, Tiling

Position: TypeAlias = Mapping[Var, Expr]  # an index along some axes


def packing_of(roles: AxisRoles, access: Access, tiling: Tiling, is_constant: bool) -> Pack:
    """Return when an operand is put in panels. For a constant, "ahead" means at compile time."""
    if is_constant:
        return "ahead" if roles.can_lie_in_panels(access) else "none"
    if not roles.is_worth_copying(access):
        return "none"
    if tiling.pack == "panel" and tiling.order == "rows":  # each tile would copy every panel again
        return "ahead"
    return tiling.pack


@dataclass(frozen=True)
class Stream:
    """One operand of one tile. A value lies at `rows[row] + columns[vector] + offset`."""

    rows: Sequence[Pointer]
    offset: Expr  # in terms of the reduction's axes
    columns: Sequence[Dim]
    stride: Dim  # between lanes
    panel_size: Dim = 0  # if it is packed, and another panel follows

    def places(self, step: Mapping[Expr, Expr]) -> list[Pointer]:
        """Return where each row begins at one step of the reduction."""
        offset = substitute(self.offset, step)
        return [row + offset for row in self.rows]

    def reader(
        self, k: KernelBuilder, step: Mapping[Expr, Expr], vectors: Sequence[LaneSpan]
    ) -> Callable[[int, int], Expr]:
        """Return a function from a row and a vector to their value at one step. What several share is loaded once."""
        offset = substitute(self.offset, step)

        @cache
        def load(start: Pointer, lanes: int, active: Expr | None) -> Expr:
            return k.let(load_lanes(start + offset, lanes, self.stride, active), "x")

        def read(row: int, column: int) -> Expr:
            vector = vectors[column]
            return load(self.rows[row] + self.columns[column], vector.size, active_lanes(vector))

        return read


class StreamSource:
    """One operand of a nest, which gives each tile its stream. Packed, it is (matrix, panel, step, column)."""

    def __init__(
        self,
        k: KernelBuilder,
        roles: AxisRoles,
        access: Access,
        tiling: Tiling,
        columns: Columns,
        constant_input: ConstantInput | None,
    ) -> None:
        """This emits the stage that packs the operand, if there is one."""
        self.k = k
        self.roles = roles
        self.access = access
        self.columns = columns
        self.pack = packing_of(roles, access, tiling, constant_input is not None)
        self.matrix_axes = [axis for axis in roles.nest.axes if axis in access.axes and axis is not roles.vector]
        self.step_axes = [axis for axis in roles.nest.reduced if axis in access.axes]
        self.panel_size = volume(self.step_axes) * columns.width
        length = tiled_length(columns.length, columns.width)  # the rest is read in place
        self.panels = ceil_div(length, columns.width)
        self.original = Pointer(access.load.base, access.load.dtype)

        if constant_input is not None:
            self.start = self._packed_at_compile_time(constant_input)
        elif self.pack == "none":
            self.start = self.original
        elif self.pack == "panel":
            self.start = k.scratch("panel", self.panel_size, "private", access.load.dtype)
        else:
            exists = roles.nest.exists
            size = exists * volume(self.matrix_axes) * self.panels * self.panel_size
            self.start = k.scratch("panels", size, "shared", access.load.dtype)
            for _, *matrix, number in k.parallel(exists, *map(extent, self.matrix_axes), self.panels):
                for panel in k.tile(length, columns.width, number):
                    self._copy(dict(zip(self.matrix_axes, matrix)), panel)

    def _packed_at_compile_time(self, source: ConstantInput) -> Pointer:
        if self.pack == "none":
            return self.k.packed(source.number, source.in_order())
        view = StridedView.of(self.access.load.offset, [*self.matrix_axes, *self.step_axes, self.roles.vector])
        return self.k.packed(source.number, source.in_panels(view, volume(self.step_axes), self.columns))

    def begin_panel(self, outer: Position, panel: Span) -> None:
        if self.pack == "panel":
            self._copy(outer, panel)

    def _panel_start(self, at: Position, panel: Span) -> Pointer:
        if self.pack == "panel":
            return self.start
        matrix = ravel([at[axis] for axis in self.matrix_axes], map(extent, self.matrix_axes))
        return self.start + (matrix * self.panels + panel.start // self.columns.width) * self.panel_size

    def _copy(self, at: Position, panel: Span) -> None:
        k = self.k
        lanes = self.columns.lanes
        starts = self.columns.starts(panel.size)
        step_shape = [extent(axis) for axis in self.step_axes]
        destination = k.pin(self._panel_start(at, panel))
        for step in k.grid(step_shape, "step"):
            for number, start in enumerate(starts):
                place = {**at, **dict(zip(self.step_axes, step)), self.roles.vector: panel.start + start}
                source = self.original + substitute(self.access.load.offset, dict(place.items()))
                values = with_lanes(load_lanes(source, self.columns.size, self.access.stride or 0), lanes)
                k.store(destination + (ravel(step, step_shape) * len(starts) + number) * lanes, values)

    def stream(self, rows: Sequence[Position], panel: Span) -> Stream:
        return self._stream_in_place(rows, panel) if self.pack == "none" else self._packed_stream(rows, panel)

    def _packed_stream(self, rows: Sequence[Position], panel: Span) -> Stream:
        columns = self.columns
        pin = cache(self.k.pin)
        starts = [pin(self._panel_start(row, panel)) for row in rows]
        step_size = len(columns.starts(panel.size)) * columns.lanes
        offset = ravel(self.step_axes, map(extent, self.step_axes)) * step_size
        panel_size = self.panel_size if self.pack == "ahead" else 0
        return Stream(starts, offset, range(0, columns.width, columns.lanes), 1, panel_size)

    def _stream_in_place(self, rows: Sequence[Position], panel: Span) -> Stream:
        roles = self.roles
        whole_offset = self.access.load.offset
        step_offset = linear((axis, stride_along(whole_offset, axis) or 0) for axis in roles.nest.reduced)
        if roles.is_along_reduction:
            first_column = constant(0)
            vector_starts = list(range(0, self.columns.width, self.columns.lanes))
        else:
            first_column = panel.start
            vector_starts = self.columns.starts(panel.size)

        # If LLVM saw that neighbours share inputs, it would keep those in registers and spill the sums.
        fix_address = cache(self._hidden) if self.access.overlaps else cache(self.k.pin)
        starts = []
        for row in rows:
            place: dict[Expr, Expr] = dict([*row.items(), (roles.vector, first_column)])
            starts.append(fix_address(self.start + substitute(whole_offset - step_offset, place)))
        stride = self.access.stride or 0
        return Stream(starts, step_offset, [start * stride for start in vector_starts], stride)

    def _hidden(self, pointer: Pointer) -> Pointer:
        """Like pinning, but it does not show which pointers lie a constant apart."""
        return Pointer(self.k.let(pointer.address, "row"), pointer.dtype)
