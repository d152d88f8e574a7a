"""How a narrow convolution cuts its images into bands, and those into register tiles.

A *band* is some rows of one image's output, with the inputs under their windows. In one dimension a row is a pixel, and
in three it is a plane.
"""

from collections.abc import Iterator, Sequence
from math import prod

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FALSE, Expr, clamp, constant, maximum, minimum, unravel
from strop.ir.loops import ceil_div
from strop.ir.sizes import Dim, greatest, is_open, least
from strop.ir.substitution import has_open_sizes
from strop.templates.correlation import Axis, Correlation
from strop.templates.cpu.patches import Pixel
from strop.templates.register_tile import PrefetchSlot


def _reach(axis: Axis) -> Dim:
    """Return the inputs that one position spans, in all its phases."""
    first = min(axis.origins)
    return max(at - first + max(count - 1, 0) * axis.dilation for at, count in zip(axis.origins, axis.tap_counts)) + 1


def row_axis(conv: Correlation) -> int:
    """Return the spatial axis along which images are cut into bands: the first with several positions."""
    return next((number for number, axis in enumerate(conv.axes) if axis.positions != 1), len(conv.axes) - 1)


class Bands:
    """Cuts each image into bands of about `block` pixels, and those into register tiles of one size."""

    def __init__(self, conv: Correlation, tile: int, block: int, in_rows: bool) -> None:
        self.conv = conv
        self.axis = row_axis(conv)
        self.height, *self.row_shape = conv.pixel_shape[1 + self.axis :]
        self.row_pixels = prod(self.row_shape)
        self.most_rows = greatest(max(block, tile) // greatest(self.row_pixels, 1), 1)
        self.in_image = ceil_div(self.height, self.most_rows)
        if not is_open(self.in_image):
            self.most_rows = ceil_div(self.height, self.in_image)
        self.most_rows = least(self.most_rows, self.height)
        self.count = conv.images * self.in_image
        self.most_pixels = self.most_rows * self.row_pixels

        self.in_rows = in_rows and bool(self.row_shape)
        self.longest_line = self.row_shape[-1] if self.in_rows else self.most_pixels  # no tile crosses a line's end
        self.tile = tile if has_open_sizes(conv.axes) else min(tile, self.shortest_line)
        lines = self.most_rows * prod(self.row_shape[:-1]) if self.in_rows else 1
        self.most_tiles = lines * ceil_div(self.longest_line, self.tile)

    @property
    def input_shape(self) -> list[Dim]:
        """The pixels of input, padding included, under the largest band."""
        positions = [*[1] * self.axis, self.most_rows, *self.row_shape]
        return [greatest(count - 1, 0) * axis.stride + _reach(axis) for count, axis in zip(positions, self.conv.axes)]

    def input_rows(self, rows: Expr) -> Expr:
        """Return the rows of input under so many of output."""
        axis = self.conv.axes[self.axis]
        return (rows - 1) * axis.stride + _reach(axis)

    def first_pixel(self, band: Expr) -> Pixel:
        image, number = unravel(band, (self.conv.images + 1, self.in_image))  # it may be the band after the last
        return self._pixel(image, self._first_row(number), [constant(0)] * len(self.row_shape))

    def rows(self, k: KernelBuilder, band: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a band's image, its first row, and the number of its rows."""
        image, number = (k.let(at) for at in unravel(band, (self.conv.images, self.in_image)))
        first = k.let(self._first_row(number), "first")
        if self.height == self.most_rows * self.in_image:
            return image, first, constant(self.most_rows)
        return image, first, k.let(clamp(self._first_row(number + 1) - first, 1, self.most_rows), "rows")

    def _first_row(self, number: Expr) -> Expr:
        return number * self.height // self.in_image

    def each_pixel(self, k: KernelBuilder, band: Expr) -> Iterator[Pixel]:
        image, first, rows = self.rows(k, band)
        for row, *others in k.grid([rows, *self.row_shape], "pixel"):
            yield self._pixel(image, first + row, others)

    def each_tile(self, k: KernelBuilder, band: Expr) -> Iterator[tuple[list[Pixel], PrefetchSlot]]:
        """A last tile is moved back, but never into another band, whose scale would give other results."""
        image, first, rows = self.rows(k, band)
        slots = greatest(self.most_tiles, 1)
        if not self.in_rows:
            for number, places in self._tiles(k, rows * self.row_pixels):
                indices = (unravel(at, (self.height, *self.row_shape)) for at in places)
                yield [self._pixel(image, first + row, others) for row, *others in indices], PrefetchSlot(number, slots)
            return
        *line_shape, width = self.row_shape
        for line in k.loop(rows * prod(line_shape), name="line"):
            row, *others = (k.let(at) for at in unravel(line, (self.height, *line_shape)))
            for number, columns in self._tiles(k, constant(width)):
                slot = PrefetchSlot(line * ceil_div(width, self.tile) + number, slots)
                yield [self._pixel(image, first + row, [*others, column]) for column in columns], slot

    def _tiles(self, k: KernelBuilder, count: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loop over the tiles of a line. Yield the number of each, and its pixels. A short line has single pixels."""
        is_short = count < self.tile if has_open_sizes(self.conv.axes) else FALSE
        with k.when(~is_short):
            for number in k.loop(ceil_div(count, self.tile), name="tile"):
                start = k.let(maximum(minimum(number * self.tile, count - self.tile), 0), "start")
                yield number, Span(start, self.tile).indices()
        if has_open_sizes(self.conv.axes):
            with k.when(is_short):
                for at in k.loop(count, name="pixel"):
                    yield at, [at]

    @property
    def shortest_line(self) -> int:
        """With fixed sizes, the pixels of the shortest line."""
        return self.longest_line if self.in_rows else self.height // self.in_image * self.row_pixels

    @property
    def tiles(self) -> int:
        """With fixed sizes, the tiles of all bands."""
        if self.in_rows:
            return self.conv.pixels // self.longest_line * ceil_div(self.longest_line, self.tile)
        rows, taller = divmod(self.height, self.in_image)
        counts = ((self.in_image - taller, rows), (taller, rows + 1))
        return self.conv.images * sum(bands * ceil_div(size * self.row_pixels, self.tile) for bands, size in counts)

    def _pixel(self, image: Expr, row: Expr, others: Sequence[Expr]) -> Pixel:
        return (image, *[constant(0)] * self.axis, row, *others)
