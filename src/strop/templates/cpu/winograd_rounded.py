"""Winograd convolution in a narrow precision. The transforms stay in float32, and only their results are rounded.

Each point of each tile has a scale of its own, and so has each point of each filter. That is finer than the one scale
that a direct convolution gives to all its windows, and it makes up for the error that the transforms add.
"""

from collections.abc import Sequence

import numpy as np

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, constant, linear
from strop.ir.loops import Array, Packing, Pointer, View, round_up
from strop.ir.sizes import Dim
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_points import WinogradByPoint
from strop.templates.cpu.winograd_tiling import WinogradTiling, weights_by_tap
from strop.templates.operands import Operands
from strop.templates.register_tile import RegisterTile, Sums, line_elements, stacked_matrices
from strop.templates.rounding import RoundedPanels, RoundedRows, rounding_of, strided


class RoundedWinogradKernel(WinogradKernel):
    """A tile is transformed into scratch of its own, and rounded from there while it is in the cache."""

    def __init__(
        self, k: KernelBuilder, io: Operands, tiling: WinogradTiling, tile: RegisterTile, block: int, prefetch: bool
    ) -> None:
        self._rounding = rounding_of(io.dot)
        super().__init__(k, io, tiling, io.dot, tile, block, prefetch, FLOAT32, self._rounding.has_zero)
        self._one_tile = stacked_matrices(k, "tile", tiling.points, 1, tiling.depth)

    def _reserve_inputs(self, rows: Dim, groups: int | None) -> View:
        # A tile's points lie together. An odd number of slots keeps the tiles out of each other's sets of the cache.
        points = self.tiling.points
        depth = self.tiling.depth
        tile_slots = points | 1
        self._slot_strides = (rows * tile_slots if groups else 0, 1, tile_slots)
        count = (groups or 1) * rows * tile_slots
        self._rows = RoundedRows(self.k, self._rounding, self.lanes, count, depth, "shared" if groups else "private")
        strides = [slots * self._rows.stride for slots in self._slot_strides]
        return View(self._rows.codes(0), (groups or 1, points, rows, depth), (*strides, 1))

    def _slot(self, group: Expr, point: Index, row: Expr) -> Expr:
        return linear(zip((group, point, row), self._slot_strides))

    def transform_input(self, tile: Expr, group: Expr, inputs: View, row: Expr) -> None:
        super().transform_input(tile, group, self._one_tile, constant(0))
        first = self._slot(group, 0, row)
        self._rows.round(first, self.tiling.points, lambda point: strided(self._one_tile.at(0, point, 0, 0)))

    @property
    def _rounded_panels(self) -> RoundedPanels:
        return RoundedPanels(self.panels, self._rounding, self.conv.matrices * self.tiling.points)

    def _packing(self) -> Packing:
        packed = self._rounded_panels
        return Packing(_pack, (self.tiling.without_images(), packed), packed.size, self.dot.right)

    def _panels_of(self, matrix: Index, filters: Span) -> tuple[Pointer, int]:
        steps = self.panels.padded_depth + self.panels.total_steps
        width = round_up(filters.size, self.lanes)
        start = (matrix * self.panels.size + filters.start * steps) * self.tiling.points
        return self.weights + start + self.panels.total_steps * width, steps * width

    def _multiply(
        self, sums: Sums, inputs: View, group: Expr, matrix: Expr, point: Expr, rows: Sequence[Expr], filters: Span
    ) -> None:
        slots = [self._slot(group, point, row) for row in rows]
        scales = self._rounded_panels.scales(self.weights, matrix * self.tiling.points + point, filters.start)
        if self._rounding.is_scaled:  # they lie apart from the panel, so nothing else fetches them ahead
            for column in range(0, filters.size, line_elements(FLOAT32)):
                self.k.prefetch(scales + column, soon=True)
        self._rows.centre(sums, slots)
        super()._multiply(sums, inputs, group, matrix, point, rows, filters)
        self._rows.scale_back(sums, slots, scales)


class RoundedWinogradByPoint(WinogradByPoint, RoundedWinogradKernel):
    def _transform_inputs(self, inputs: View) -> None:
        """A point's scale depends on all its channels, so a work item is a whole tile."""
        for tile, group in self.k.parallel(self.tiling.tiles, self.conv.groups):
            self.transform_input(tile, group, inputs, row=tile)

    def _packing(self) -> Packing:
        packed = self._rounded_panels
        return Packing(_pack_by_point, (self.tiling.without_images(), packed), packed.size, self.dot.right)


def _pack_by_point(weights: Array, tiling: WinogradTiling, rounded: RoundedPanels) -> Array:
    """Transform and round the weights. Each point is a matrix of its own."""
    to_points = tiling.filter_transform.astype(weights.dtype)
    by_point = to_points @ weights_by_tap(weights, tiling).reshape(tiling.conv.matrices, to_points.shape[1], -1)
    return rounded.pack(by_point.reshape(rounded.count, tiling.depth, -1))


def _pack(weights: Array, tiling: WinogradTiling, rounded: RoundedPanels) -> Array:
    """Like `_pack_by_point`, but the codes of a panel's points follow one another, as in float32."""
    panels = rounded.panels
    matrices = tiling.conv.matrices
    packed = _pack_by_point(weights, tiling, rounded)
    codes = packed[: rounded.count * panels.size].reshape(matrices, tiling.points, -1)
    panel_size = (panels.padded_depth + panels.total_steps) * panels.width
    by_panel = np.split(codes, range(panel_size, panels.size, panel_size), axis=2)
    codes.reshape(matrices, -1)[...] = np.concatenate([panel.reshape(matrices, -1) for panel in by_panel], axis=1)
    return packed
