"""Winograd convolution in which threads divide the points of the transform.

A small image has too few tiles for many threads. If they divide the filters instead, each reads all the transformed
inputs. But each point is a product of its own, so a thread that takes one reads only that point's inputs and weights.
The price is a third stage, and that the products pass through shared scratch.
"""

from strop.ir.builder import Span
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, minimum, unravel
from strop.ir.loops import Array, Packing, View, ceil_div, round_up
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_tiling import WinogradTiling, weights_by_tap
from strop.templates.register_tile import Panels, stacked_matrices


class WinogradByPoint(WinogradKernel):
    """Its products are indexed (group and phase, point, tile, filter)."""

    def emit(self, shared: bool) -> None:
        """The transformed inputs are always shared."""
        inputs = self._reserve_inputs(self.tiling.tiles, self.conv.groups)
        self._transform_inputs(inputs)
        self._multiply_points(inputs)
        self._transform_outputs()

    def _transform_inputs(self, inputs: View) -> None:
        k = self.k
        tiling = self.tiling
        channels = self.conv.channels
        size = self._chunk_size()
        items = (tiling.tiles, self.conv.groups, *tiling.input_phases, ceil_div(channels, size))
        for tile, group, *phase, number in k.parallel(*items):
            place = list(map(k.let, unravel(tile, tiling.tile_shape)))
            self._transform_chunk(place, group, phase, _moved_back(number, size, channels), inputs, row=tile)

    def _multiply_points(self, inputs: View) -> None:
        """A work item is one register tile of one point's product."""
        k = self.k
        conv = self.conv
        points = self.tiling.points
        matrices = (conv.groups, *conv.phase_shape, points)
        for item in self.blocks.work_items(k, matrices, self.panels.count, by_tile=True):
            group, *phase, point = item.batch
            matrix = conv.matrix(group, phase)
            for filters in k.tile(conv.filters, self.panels.width, item.panel):
                panel = k.pin(self.weights + self.panels.offset(matrix * points + point, filters), "panel")
                for tiles, slot in self.blocks.even_tiles(k, item.block, item.tile):
                    sums = self._sums((tiles.size, filters.size), panel, point, slot, [])
                    self._multiply(sums, inputs, group, matrix, point, tiles.indices(), filters)
                    for tile, registers in zip(tiles.indices(), sums.registers):
                        for vector, register in enumerate(registers):
                            column = filters.start + vector * self.lanes
                            k.store(self.products.at(matrix, point, tile, column), register)

    def _transform_outputs(self) -> None:
        k = self.k
        conv = self.conv
        items = (self.tiling.tiles, conv.groups, *conv.phase_shape, ceil_div(conv.filters, self.chunk))
        for tile, group, *phase, number in k.parallel(*items):
            for filters in k.tile(conv.filters, self.chunk, number):
                start = self.products.at(conv.matrix(group, phase), 0, 0, filters.start)
                products = View(start, self.products.shape, self.products.strides)
                channels = Span(group * conv.filters + filters.start, filters.size)
                self._transform_output(products, tile, tile, phase, channels)

    def _reserve_products(self, dtype: DType) -> View:
        tiling = self.tiling
        columns = round_up(self.conv.filters, self.lanes)
        return stacked_matrices(self.k, "products", tiling.points, tiling.tiles, columns, self.conv.matrices, dtype)

    def _packing(self) -> Packing:
        count = self.conv.matrices * self.tiling.points * self.panels.size
        return Packing(_pack_by_point, (self.tiling.without_images(), self.panels), count, self.dot.right)


def _moved_back(number: Expr, size: int, channels: int) -> Span:
    """Return a chunk of channels. The last overlaps the one before it, so that all have one size."""
    return Span(minimum(number * size, channels - size), size)


def _pack_by_point(weights: Array, tiling: WinogradTiling, panels: Panels) -> Array:
    """Return the transformed weights, ordered by group, phase, point, panel, input phase, channel and filter."""
    matrices = tiling.conv.matrices
    to_points = tiling.filter_transform.astype(weights.dtype)
    by_tap = weights_by_tap(weights, tiling).reshape(-1, tiling.depth, tiling.conv.filters)
    # Panels are cut before the transform, while the weights are still small.
    packed: Array = to_points @ panels.pack(by_tap).reshape(matrices, to_points.shape[1], panels.size)
    return packed
