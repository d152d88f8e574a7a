"""The loops of Winograd convolution, for floats and for integers."""

from collections.abc import Sequence

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, Index, all_of, constant, ravel, unravel, where, within
from strop.ir.loops import Packing, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim
from strop.targets.dots import Dot
from strop.templates.correlation import input_block
from strop.templates.cpu.separable import Point, SeparableTransform, Write
from strop.templates.cpu.winograd_prefetches import NextTiles
from strop.templates.cpu.winograd_tiling import WinogradTiling, transform_weights
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import (
    Blocks,
    Panels,
    PrefetchRange,
    PrefetchSlot,
    RegisterTile,
    Sums,
    stacked_matrices,
)


class WinogradKernel:
    """Emits the three parts of the algorithm. Transformed inputs and products are indexed (group, point, tile, ...)."""

    chunk = 64  # channels that are transformed together; one tile of them stays in the first-level cache
    unroll = 4

    def __init__(
        self,
        k: KernelBuilder,
        io: Operands,
        tiling: WinogradTiling,
        dot: Dot,
        tile: RegisterTile,
        block: int,
        prefetch: bool,
        dtype: DType,
        has_totals: bool = False,
    ) -> None:
        """`dtype` is that of the products, and of their transform."""
        self.k = k
        self.io = io
        self.lanes = io.target.lanes
        self.dot = dot
        self.prefetch = prefetch
        self.tiling = tiling
        self.conv = tiling.conv
        self.blocks = Blocks(tiling.tiles, tile.rows, block)
        width = tile.vectors * self.lanes
        self.panels = Panels(tiling.depth, self.conv.filters, width, self.lanes, dot=dot, has_totals=has_totals)

        self.weights = k.packed(1, self._packing())
        self.products = self._reserve_products(dtype)
        self.transform = SeparableTransform(k, self.lanes, tiling.point_shape, max(self.chunk, width), dtype)
        self.input_transform = self.transform
        self.next_tiles: NextTiles | None = None

    def emit(self, shared: bool) -> None:
        """With `shared`, all inputs are transformed in a stage of their own."""
        k = self.k
        tiling = self.tiling
        blocks = self.blocks
        groups = tiling.conv.groups
        panel_shape = (*tiling.conv.phase_shape, self.panels.count)

        if shared:
            inputs = self._reserve_inputs(tiling.tiles, groups)
            for tile, group in k.parallel(tiling.tiles, groups):
                self.transform_input(tile, group, inputs, row=tile)
            for block, group, *phase, panel in k.parallel(blocks.count, groups, *panel_shape):
                self.multiply_and_finish(block, group, phase, panel, inputs, first_held=0)
        else:
            inputs = self._reserve_inputs(blocks.most_rows, None)
            for block, group in k.parallel(blocks.count, groups):
                first, end = map(k.let, blocks.rows(block))
                for tile in k.loop(end, first, "tile"):
                    self.transform_input(tile, group, inputs, row=tile - first)
                for *phase, panel in k.grid(panel_shape, "panel"):
                    self.multiply_and_finish(block, group, phase, panel, inputs, first_held=first)

    def transform_input(self, tile: Expr, group: Expr, inputs: View, row: Expr) -> None:
        """Transform one tile of the input into one row of each point's matrix in `inputs`."""
        k = self.k
        place = list(map(k.let, unravel(tile, self.tiling.tile_shape)))
        for phase in k.grid(self.tiling.input_phases, "phase"):
            for chunk in k.overlapping_tiles(self.conv.channels, self._chunk_size(), "chunk"):
                self._transform_chunk(place, group, phase, chunk, inputs, row)

    def _chunk_size(self) -> int:
        channels = self.conv.channels
        even_chunk = ceil_div(channels, ceil_div(channels, self.chunk))
        return min(round_up(even_chunk, input_block(self.io.variant) or self.input_transform.lanes), channels)

    def _transform_chunk(
        self, place: Sequence[Expr], group: Expr, phase: Sequence[Expr], chunk: Span, inputs: View, row: Expr
    ) -> None:
        """Transform some channels of one input phase of a tile. `place` is the tile's image and position."""
        k = self.k
        tiling = self.tiling
        channels = self.conv.channels
        image, *position = place
        first_channel = k.let(chunk.start)
        column = ravel(phase, tiling.input_phases) * channels + first_channel

        def read(point: Point) -> tuple[Pointer, Index]:
            pixel = [axis.input(*place) for axis, *place in zip(tiling.axes, position, phase, point)]
            return self._channels_at(image, Span(group * channels + first_channel, chunk.size), pixel)

        def write(point: Point) -> Write:
            start = k.pin(inputs.at(group, ravel(point, tiling.point_shape), row, column))
            return lambda span, value: k.store(start + span.start, value)

        matrices = [axis.transform.input for axis in tiling.axes]
        self.input_transform.apply(matrices, chunk.size, read, write, self._as_input)

    def _channels_at(self, image: Expr, channels: Span, pixel: Sequence[Expr]) -> tuple[Pointer, Index]:
        """Return where some channels of an input pixel start, and their stride. Outside the input they are padding."""
        k = self.k
        x = self.io.inputs[0]
        is_inside = all_of(within(at, axis.inputs) for at, axis in zip(pixel, self.conv.axes))
        in_input = k.pin(x.at(image, channels.start, *pixel))
        start = k.pin(in_input.only_if(is_inside, self._padding(channels.size)))
        block = input_block(self.io.variant)
        if block:
            block_stride = k.let(where(is_inside, x.strides[CHANNEL], 0))
            return _BlockedChannels(start.base, start.dtype, start.offset, size=block, stride=block_stride), 1
        stride = x.stride(CHANNEL)
        if stride in (0, 1):
            return start, stride
        return start, k.let(where(is_inside, stride, 0))  # any other stride would leave the padding

    def multiply_and_finish(
        self, block: Expr, group: Expr, phase: Sequence[Expr], panel_number: Expr, inputs: View, first_held: Index
    ) -> None:
        """Compute one panel of filters for a block of tiles. Row 0 of `inputs` holds the tile `first_held`."""
        k = self.k
        tiling = self.tiling
        first, end = map(k.let, self.blocks.rows(block))
        for filters in k.tile(self.conv.filters, self.panels.width, panel_number):
            matrix = self.conv.matrix(group, phase)
            weights, point_size = self._panels_of(matrix, filters)
            for point in k.loop(tiling.points, name="point"):
                panel = k.pin(weights + point * point_size)
                for tiles, slot in self.blocks.even_tiles(k, block):
                    wanted = []
                    if self.next_tiles:
                        part = ravel((*phase, panel_number), (*self.conv.phase_shape, self.panels.count))
                        wanted = self.next_tiles.share(Span(tiles.start + end - first, tiles.size), point, part)
                    sums = self._sums((tiles.size, filters.size), panel, point, slot, wanted)
                    rows = [tile - first_held for tile in tiles.indices()]
                    self._multiply(sums, inputs, group, matrix, point, rows, filters)
                    for tile, registers in zip(tiles.indices(), sums.registers):
                        for vector, register in enumerate(registers):
                            k.store(self.products.at(0, point, tile - first, vector * self.lanes), register)

            output_channels = Span(group * self.conv.filters + filters.start, filters.size)
            for tile in k.loop(end, first, "tile"):
                self._transform_output(self.products, tile, tile - first, phase, output_channels)

    def _transform_output(self, products: View, tile: Expr, row: Expr, phase: Sequence[Expr], channels: Span) -> None:
        """Transform one row of the products into a tile of outputs, apply the epilogue, and store them."""
        k = self.k
        tiling = self.tiling
        image, *position = map(k.let, unravel(tile, tiling.tile_shape))
        shifts = [k.lookup(axis.shifts, at, "shift") for axis, at in zip(tiling.axes, phase)]

        def read(point: Point) -> tuple[Pointer, Index]:
            return k.pin(products.at(0, ravel(point, tiling.point_shape), row, 0)), 1

        def write(result: Point) -> Write:
            pixel = [axis.output(*place) for axis, *place in zip(tiling.axes, position, phase, shifts, result)]
            is_inside = k.let(all_of(within(at, axis.outputs) for at, axis in zip(pixel, self.conv.axes)))
            finish = self.io.finisher((image, channels.start, *pixel), CHANNEL)

            def finish_if_inside(span: Span, value: Expr) -> None:
                with k.when(is_inside):
                    finish(self._as_output(value), span.start)

            return finish_if_inside

        self.transform.apply([axis.transform.output for axis in tiling.axes], channels.size, read, write)

    # What other forms of the algorithm do in another way

    def _reserve_products(self, dtype: DType) -> View:
        rows = self.blocks.most_rows
        return stacked_matrices(self.k, "products", self.tiling.points, rows, self.panels.width, dtype=dtype)

    def _reserve_inputs(self, rows: Dim, groups: int | None) -> View:
        """Reserve scratch for that many transformed tiles. Given `groups`, all threads share it."""
        return stacked_matrices(self.k, "spectra", self.tiling.points, rows, self.tiling.depth, groups, self.dot.left)

    def _multiply(
        self, sums: Sums, inputs: View, group: Expr, matrix: Expr, point: Expr, rows: Sequence[Expr], filters: Span
    ) -> None:
        sums.accumulate([inputs.at(group, point, row, 0) for row in rows], self.tiling.depth, 1, 0, self.unroll)

    def _packing(self) -> Packing:
        count = self.conv.matrices * self.tiling.points * self.panels.size
        return Packing(transform_weights, (self.tiling.without_images(), self.panels), count, self.dot.right)

    def _panels_of(self, matrix: Index, filters: Span) -> tuple[Pointer, int]:
        """Return where some filters have the panel of the first point, and how far each next one lies."""
        start = self.weights + self.panels.offset(matrix, filters) * self.tiling.points
        return start, self.tiling.depth * round_up(filters.size, self.lanes)

    def _sums(
        self, shape: tuple[int, int], panel: Pointer, point: Expr, slot: PrefetchSlot, wanted: list[PrefetchRange]
    ) -> Sums:
        return Sums(self.k, shape, panel, self.panels, slot if self.prefetch else None, self.io.target, wanted)

    def _padding(self, channels: int) -> Pointer:
        return self.k.zeros(channels, self.io.inputs[0].start.dtype)

    def _as_input(self, loaded: Expr) -> Expr:
        return loaded

    def _as_output(self, transformed: Expr) -> Expr:
        return transformed


class _BlockedChannels(Pointer, frozen=True, kw_only=True):
    """The start of a block of channels. Adding an index moves it by that many channels, into other blocks too."""

    size: int
    stride: Expr  # from one block to the next

    def __add__(self, elements: Index) -> Pointer:
        channel = constant(elements)
        return Pointer(self.base, self.dtype, self.offset + channel // self.size * self.stride + channel % self.size)
