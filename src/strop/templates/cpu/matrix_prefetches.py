"""What the steps of the `matrix` template prefetch. A far cache reaches its bandwidth only on many pages at once."""

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr
from strop.ir.loops import Pointer, ceil_div
from strop.ir.sizes import Dim, greatest, is_open, nominal
from strop.templates.cpu.patch_rows import RowGrid
from strop.templates.register_tile import Blocks, line_elements

_GROUP_BYTES = 128 << 10


class WeightPrefetches:
    """While the tiles use one group of bands, each of their steps prefetches a few lines of the next group."""

    def __init__(self, k: KernelBuilder, grid: RowGrid, blocks: Blocks, tile_stride: Dim, band: int) -> None:
        """`tile_stride` is the size of the weights of one tile, and `band` the tiles of filters in one band."""
        self._k = k
        self._steps = grid.steps
        self._line = line_elements(grid.dot.right)
        self._bands = ceil_div(_GROUP_BYTES, grid.dot.right.nbytes(band * nominal(tile_stride)))  # in a group
        self._size = self._bands * band * tile_stride
        self._tiles_a_band = greatest(blocks.tiles // greatest(blocks.count, 1), 1) * band
        self._stream_size = self._bands * self._tiles_a_band * grid.steps * self._line

    def start(self, weights: Pointer, band: Expr, tile: Expr) -> Pointer:
        """Return the first line that a tile prefetches, given its work item's weights and its number in its band."""
        next_group = weights + (band // self._bands + 1) * self._size
        earlier_tiles = band % self._bands * self._tiles_a_band + tile
        return self._k.pin(next_group + earlier_tiles * self._steps * self._line, "ahead")

    def emit(self, start: Pointer, step: Expr) -> None:
        k = self._k
        streams = ceil_div(self._size, self._stream_size)
        for stream in k.loop(streams, name="stream") if is_open(streams) else range(streams):
            k.prefetch(start + step * self._line + stream * self._stream_size)


def prefetch_next_rows(k: KernelBuilder, inputs: Pointer, stride: Expr, height: int, part: Expr, parts: int) -> None:
    """Prefetch one step of the tile of rows after that at `inputs`. The `parts` tiles of a band share the rows."""
    count = ceil_div(height, parts)
    for row in range(count):
        k.prefetch(inputs + (height + part * count + row) * stride)
