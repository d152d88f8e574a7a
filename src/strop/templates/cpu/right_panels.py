"""Where the tiles of a matrix product `a @ b` find the panels of `b`.

A copy of a panel pays only if several tiles read it. So where one is needed, the short tiles that finish an open number
of rows read `b` as it is stored, and a product of a few rows makes no copy at all.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, MaskedSpan, Piece
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, Index, constant, minimum, ravel
from strop.ir.loops import Array, Packing, Pointer, ceil_div, round_up
from strop.ir.sizes import is_open, least
from strop.targets import Target
from strop.templates.cpu.held import Held
from strop.templates.operands import Operands
from strop.templates.register_tile import Blocks, Panels, PrefetchRange, PrefetchSlot, Sums, line_elements
from strop.templates.rounding import RoundedPanels, Rounding

_ROWS_AHEAD = 32  # how far a panel is prefetched while it is read as it is stored
_SHARES = 8  # tiles that prefetch the next narrow panel; with a fixed number, their sums need no loop for that


class Panel(NamedTuple):
    stored: Pointer  # its first element in `b`, or in the packing of `b`
    columns: MaskedSpan
    matrix: Index  # its number among the matrices of `b`


def stored_dtype(variant: Variant, target: Target) -> DType:
    """Return the type in which a constant `b` lies in memory."""
    b = variant.inputs[1]
    if variant.task.precision and b.constant:
        return variant.task.precision.weights
    return b.narrow if b.narrow and target.widens(b.narrow) else b.dtype


def panels_of(
    k: KernelBuilder,
    io: Operands,
    panels: Panels,
    blocks: Blocks,
    prefetches: bool,
    rounding: Rounding | None,
    slab: int,
    by_tile: bool,
) -> "RightPanels":
    """Given a `rounding`, each `slab` steps have their own scales. `by_tile` says that a work item is one tile."""
    b = io.variant.inputs[1]
    if rounding:
        kind = _RoundedWeights if b.constant else _RoundedCopies
        return kind(k, io, panels, blocks, prefetches, rounding, slab)
    if not b.constant:
        return _CopiedPanels(k, io, panels, blocks, prefetches, by_tile)
    assert panels.dot
    if stored_dtype(io.variant, io.target) != panels.dot.right:
        return _NarrowPanels(k, io, panels, blocks, prefetches, by_tile)
    return _PackedPanels(k, io, panels, blocks, prefetches)


@dataclass
class RightPanels(ABC):
    k: KernelBuilder
    io: Operands
    panels: Panels
    blocks: Blocks
    prefetches: bool  # whether the tiles fetch the next panel of a constant

    @abstractmethod
    def panel(self, matrix: Sequence[Expr], columns: MaskedSpan, block: Expr) -> Panel:
        """Make one panel ready for the tiles of a block."""

    def start_slab(self, panel: Panel, slab: Piece, number: Expr) -> Pointer | None:
        """Make one slab of a panel ready. If it is rounded, return where the scales of its columns are."""
        return None

    @abstractmethod
    def sums(self, panel: Panel, rows: int, first: Expr, slab: Panels, slot: PrefetchSlot) -> Iterator[Sums]:
        """Yield each version of the sums of a tile, over the slab of the panel that starts at step `first`."""

    def _packed_sums(
        self,
        start: Pointer,
        shape: tuple[int, int],
        first: Expr,
        slab: Panels,
        slot: PrefetchSlot | None = None,
        wanted: Sequence[PrefetchRange] = (),
    ) -> Sums:
        weights = start + first * round_up(shape[1], slab.lanes)
        return Sums(self.k, shape, weights, slab, slot, self.io.target, wanted)

    def _new_copy(self) -> Pointer:
        assert self.panels.dot
        dtype = self.panels.dot.right
        totals = self.panels.total_steps * self.panels.width
        return self.k.scratch("panel", totals + self.panels.padded_depth * self.panels.width, "private", dtype) + totals

    def _position(self, panel: Panel, step: Index) -> Expr:
        """Return the number of the element of `b` at which a panel has that step."""
        depth, width = self.io.inputs[1].shape[-2:]
        return self.k.let((step + panel.matrix * depth) * width + panel.columns.start, "wanted")

    def _is_alone(self, rows: int) -> bool:
        """Whether a tile with so many rows may be the only one that reads its panel."""
        if is_open(self.blocks.extent):
            return rows < self.blocks.tile or self.blocks.tile == 1
        return self.blocks.tiles == 1


class _PackedPanels(RightPanels):
    """The panels of a constant `b`, which are all packed at compile time."""

    def __init__(self, k: KernelBuilder, io: Operands, panels: Panels, blocks: Blocks, prefetches: bool) -> None:
        super().__init__(k, io, panels, blocks, prefetches)
        self.batch_shape = io.inputs[1].shape[:-2]
        dtype = stored_dtype(io.variant, io.target)
        self.start = k.packed(1, Packing(_pack, (panels, dtype), prod(self.batch_shape) * panels.size, dtype))

    def panel(self, matrix: Sequence[Expr], columns: MaskedSpan, block: Expr) -> Panel:
        number = ravel(matrix, self.batch_shape)
        return Panel(self.k.pin(self.start + self.panels.offset(number, columns)), columns, number)

    def sums(self, panel: Panel, rows: int, first: Expr, slab: Panels, slot: PrefetchSlot) -> Iterator[Sums]:
        shape = (rows, panel.columns.size)
        yield self._packed_sums(panel.stored, shape, first, slab, slot if self.prefetches else None)


def _pack(b: Array, panels: Panels, dtype: DType) -> Array:
    return panels.pack(b.reshape(-1, *b.shape[-2:]).astype(dtype.numpy, copy=False))


class _NarrowPanels(_PackedPanels):
    """The panels of a constant that is packed narrow. A thread's first tile leaves a float32 copy for the others."""

    def __init__(
        self, k: KernelBuilder, io: Operands, panels: Panels, blocks: Blocks, prefetches: bool, by_tile: bool
    ) -> None:
        super().__init__(k, io, panels, blocks, prefetches)
        self.copy = self._new_copy()
        self.held = Held(k) if by_tile else None

    def panel(self, matrix: Sequence[Expr], columns: MaskedSpan, block: Expr) -> Panel:
        if self.held:
            self.held.begin_item()
        return super().panel(matrix, columns, block)

    def sums(self, panel: Panel, rows: int, first: Expr, slab: Panels, slot: PrefetchSlot) -> Iterator[Sums]:
        if self._is_alone(rows):
            yield from super().sums(panel, rows, first, slab, slot)
            return
        k = self.k
        shape = (rows, panel.columns.size)
        width = round_up(panel.columns.size, slab.lanes)
        is_new = self.held.changes_to(self._position(panel, first)) if self.held else slot.number < 1
        with k.when(is_new):
            stored = panel.stored + first * width
            copy = self.copy + first * width
            yield Sums(k, shape, stored, slab, None, self.io.target, steps_ahead=_ROWS_AHEAD, copy=copy)
        with k.when(~is_new if self.held else slot.number >= 1):
            share = ceil_div(slab.padded_depth * width, _SHARES)
            next_slab = panel.stored + (self.panels.padded_depth + first) * width
            ahead = PrefetchRange(next_slab + minimum(slot.number - 1, _SHARES - 1) * share, share)
            yield self._packed_sums(self.copy, shape, first, slab, wanted=[ahead] if self.prefetches else [])


class _CopiedPanels(RightPanels):
    """The panels of any other `b`. Each work item copies the one that it needs, but single tiles share a copy."""

    def __init__(
        self, k: KernelBuilder, io: Operands, panels: Panels, blocks: Blocks, prefetches: bool, by_tile: bool
    ) -> None:
        super().__init__(k, io, panels, blocks, prefetches)
        self.b = io.inputs[1]
        self.copy = self._new_copy()
        self.held = Held(k) if by_tile else None
        self.may_read_in_place = io.variant.is_open and self.b.strides[-1] == 1 and not panels.has_totals

    def panel(self, matrix: Sequence[Expr], columns: MaskedSpan, block: Expr) -> Panel:
        panel = Panel(self.b.at(*matrix, 0, columns.start), columns, ravel(matrix, self.b.shape[:-2]))
        if self.held and self.may_read_in_place:
            self.held.begin_item()
        with (
            self.k.when(self._has_shared_tiles(block) if self.may_read_in_place else constant(True)),
            self.held.unless_it_is(self._position(panel, 0)) if self.held else nullcontext(),
        ):
            self.panels.copy(self.k, self.b.at(*matrix, 0, 0), self.b.strides[-2:], columns, self.copy)
        return panel

    def sums(self, panel: Panel, rows: int, first: Expr, slab: Panels, slot: PrefetchSlot) -> Iterator[Sums]:
        shape = (rows, panel.columns.size)
        if not (self.may_read_in_place and self._is_alone(rows)):
            yield self._packed_sums(self.copy, shape, first, slab)
            return
        step_stride = self.b.strides[-2]
        in_place = replace(slab, strides=(step_stride, 1))
        start = panel.stored + first * step_stride
        yield Sums(self.k, shape, start, in_place, None, self.io.target, (), panel.columns.active, _ROWS_AHEAD)

    def _has_shared_tiles(self, block: Expr) -> Expr:
        """Whether a block has any tile for which `_is_alone` does not hold."""
        if self._is_alone(self.blocks.tile):
            return constant(False)
        if not is_open(self.blocks.extent):
            return constant(True)
        return self.blocks.first_tile(block) < self.blocks.extent // self.blocks.tile


@dataclass
class _RoundedWeights(RightPanels):
    """The panels of a constant `b`, which are rounded and packed at compile time."""

    rounding: Rounding
    slab: int

    def __post_init__(self) -> None:
        self.batch_shape = self.io.inputs[1].shape[:-2]
        self.rounded = RoundedPanels(self.panels, self.rounding, prod(self.batch_shape), self.slab)
        self.start = self.k.packed(1, Packing(_pack_rounded, (self.rounded,), self.rounded.size, self.rounding.right))

    def panel(self, matrix: Sequence[Expr], columns: MaskedSpan, block: Expr) -> Panel:
        number = ravel(matrix, self.batch_shape)
        return Panel(self.k.pin(self.start + self.panels.offset(number, columns)), columns, number)

    def start_slab(self, panel: Panel, slab: Piece, number: Expr) -> Pointer:
        scales = self.k.pin(self.rounded.scales(self.start, panel.matrix, panel.columns.start, number), "scales")
        if self.rounding.is_scaled:  # they come from memory, and the first tile would wait for them at its end
            for column in range(0, panel.columns.size, line_elements(scales.dtype)):
                self.k.prefetch(scales + column)
        return scales

    def sums(self, panel: Panel, rows: int, first: Expr, slab: Panels, slot: PrefetchSlot) -> Iterator[Sums]:
        shape = (rows, panel.columns.size)
        yield self._packed_sums(panel.stored, shape, first, slab, slot if self.prefetches else None)


def _pack_rounded(b: Array, rounded: RoundedPanels) -> Array:
    return rounded.pack(b.reshape(-1, *b.shape[-2:]))


@dataclass
class _RoundedCopies(RightPanels):
    """The panels of any other `b` in a narrow precision. Each thread rounds its own, one slab at a time.

    It keeps the last, so a `b` of one panel and one slab is rounded once for all the blocks of rows.
    """

    rounding: Rounding
    slab: int

    def __post_init__(self) -> None:
        if self.slab:
            slab_depth = round_up(self.slab, self.panels.products)
            self.panels = replace(self.panels, depth=least(self.panels.depth, slab_depth))
        self.b = self.io.inputs[1]
        self.copy = self._new_copy()
        self.scales = self.k.scratch("scales", self.panels.width, "private", self.b.start.dtype)
        self.held = Held(self.k)  # the position in `b` at which the copy starts

    def panel(self, matrix: Sequence[Expr], columns: MaskedSpan, block: Expr) -> Panel:
        self.held.begin_item()
        return Panel(self.b.at(*matrix, 0, columns.start), columns, ravel(matrix, self.b.shape[:-2]))

    def start_slab(self, panel: Panel, slab: Piece, number: Expr) -> Pointer:
        strides = self.b.strides[-2:]
        start = panel.stored + slab.start * strides[0]
        columns = panel.columns._replace(start=constant(0))
        rounded = RoundedPanels(self.panels, self.rounding)
        with self.held.if_changed(self._position(panel, slab.start)):
            rounded.copy(self.k, start, strides, columns, self.copy, self.scales, slab.size)
        return self.scales

    def sums(self, panel: Panel, rows: int, first: Expr, slab: Panels, slot: PrefetchSlot) -> Iterator[Sums]:
        yield self._packed_sums(self.copy, (rows, panel.columns.size), constant(0), slab)
