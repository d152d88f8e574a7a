"""The epilogue of a matrix unit's tiles. Their sums reach it through scratch, and are finished a few rows at a time."""

from collections.abc import Iterator, Sequence

from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.expr import Expr, Index, clamp, constant, minimum, ravel, static, unravel, with_lanes
from strop.ir.loops import Pointer, ceil_div
from strop.templates.cpu.matrix_operands import MatrixOperands
from strop.templates.cpu.matrix_tile import SIDE
from strop.templates.first_sums import FirstSums
from strop.templates.operands import ResultVector
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import line_elements


class WaitingTile:
    """The one tile of a work item whose sums are complete, and whose results are not yet all stored."""

    def __init__(self, k: KernelBuilder, operands: MatrixOperands, batch: Sequence[Expr], prefetches: bool) -> None:
        """If it `prefetches`, each pixel asks for what the epilogue will touch one tile of pixels later."""
        self.k = k
        self.operands = operands
        self.io = operands.io
        self.grid = operands.grid
        self.batch = batch
        self.prefetches = prefetches
        self.lanes = operands.panels.lanes
        self.height = SIDE * self.grid.dot.rows
        self.width = SIDE * self.lanes
        accumulator = self.grid.dot.accumulator
        self.sums = k.scratch("sums", self.height * self.width, "private", accumulator)
        self._position = k.register(constant(0), "position")  # of its first row
        self._column_tile = k.register(constant(0), "columns")
        self._next_pixel = k.register(constant(0), "pixel")
        self._end_pixel = k.register(constant(0), "end")
        self._first_sums = FirstSums(k, self.io, operands.column_axis)
        self._added = [k.register(with_lanes(constant(0, accumulator), self.lanes), "added") for _ in range(SIDE)]

    def replace(self, position: Expr, column_tile: Expr, panels: Sequence[Pointer]) -> None:
        """Take on the tile that has just been stored in `sums`. It was multiplied by these panels."""
        k = self.k
        k.assign(self._position, position)
        k.assign(self._column_tile, column_tile)
        k.assign(self._next_pixel, self.grid.pixels_before(position))
        end = k.let(minimum(position + self.height, self.grid.positions), "end")
        k.assign(self._end_pixel, self.grid.pixels_before(end))
        zero = self.io.zero_point
        assert zero is not None
        any_pixel = [constant(0)] * len(self.grid.shape)
        for vectors in self._versions(column_tile):
            for register, panel, vector in zip(self._added, panels, vectors):
                (centring,) = self.operands.panels.centring(panel, self.lanes, zero)
                index = self.operands.output_index(self.batch, any_pixel, column_tile * self.width + vector.start)
                first = index[self.operands.column_axis]
                k.assign(register, self._first_sums.with_bias(centring, first, vector.size, vector.active))

    def finish(self, pixels: Index) -> None:
        """Finish at least that many more of its pixels, or all that are left."""
        k = self.k
        first = k.let(self._next_pixel, "first")
        end = k.let(self._end_pixel, "end")
        with k.when(first < end):
            count = k.let(clamp(end - first, 1, minimum(pixels, self.height)), "count")
            column_tiles = ceil_div(self.grid.conv.filters, self.width)
            column_tile = k.let_within(self._column_tile, column_tiles, "columns")
            for vectors in self._versions(column_tile):
                together = self._pixels_together(len(vectors))
                turns = k.let(ceil_div(count, together), "turns")
                for turn in k.loop(turns, name="pixels"):
                    self._finish_pixels(self._pixels(first + turn * together, together, end), vectors, column_tile)
                k.assign(self._next_pixel, first + turns * together)

    def _pixels_together(self, vectors: int) -> int:
        """Return how many pixels go through the epilogue at once, if each has that many vectors."""
        if any(axis.is_ragged for axis in self.grid.conv.axes):
            return 1
        return TOGETHER // vectors

    def _pixels(self, first: Expr, count: int, end: Expr) -> list[Sequence[Expr]]:
        """Return the indices of some pixels from number `first` on. Those from `end` on repeat earlier ones."""
        conv = self.grid.conv

        def index(number: Expr) -> tuple[Expr, ...]:
            return unravel(self.k.let_within(number, conv.pixels, "pixel"), conv.pixel_shape)

        # Only the first pixel of a run takes divisions.
        run = next(length for length in (count, 2, 1) if length <= count and self.grid.has_runs_of(length))
        is_whole = self.grid.halo == 0 and conv.pixels % count == 0
        pixels: list[Sequence[Expr]] = []
        for at in range(0, count, run):
            *line, column = index(first + at if is_whole or not at else minimum(first + at, end - run))
            pixels += [(*line, column + number) for number in range(run)]
        return pixels

    def _versions(self, column_tile: Expr) -> Iterator[list[MaskedSpan]]:
        """Yield the vectors of a row: for a whole tile, and again for the last if that is narrower."""
        k = self.k
        whole_tiles, rest = divmod(self.grid.conv.filters, self.width)
        if whole_tiles != 0:
            with k.when(column_tile < whole_tiles):
                yield [MaskedSpan(constant(at), self.lanes) for at in range(0, self.width, self.lanes)]
        if rest != 0:
            with k.when(column_tile >= whole_tiles):
                starts = range(0, self.width, self.lanes)
                counts = [(at, clamp(constant(rest - at), 0, self.lanes)) for at in starts]
                yield [self._vector(at, count) for at, count in counts if static(count) != 0]

    def _vector(self, start: int, count: Expr) -> MaskedSpan:
        """A mask is faster than a vector of an odd length, unless the lanes are stored one by one."""
        known = static(count)
        if known == self.lanes or (known and self.io.output.stride(self.operands.column_axis) != 1):
            return MaskedSpan(constant(start), known)
        return MaskedSpan(constant(start), self.lanes, count)

    def _prefetch_later(self, pixel: Sequence[Expr], column_tile: Expr) -> None:
        """In a dense tensor, a position past the end of a line lies in the next line."""
        *line, position = pixel
        index = self.operands.output_index(self.batch, (*line, position + self.height), column_tile * self.width)
        for view in self.io.finishing:
            if view.shape == self.io.output.shape and view.stride(self.operands.column_axis) == 1:
                for column in range(0, self.width, line_elements(view.start.dtype)):
                    self.k.prefetch(view.at(*index) + column)

    def _finish_pixels(
        self, pixels: Sequence[Sequence[Expr]], vectors: Sequence[MaskedSpan], column_tile: Expr
    ) -> None:
        k = self.k
        by_mask: dict[Expr | None, list[ResultVector]] = {}
        for pixel in pixels:
            row = k.pin(self.sums + (ravel(pixel, self.grid.shape) - self._position) * self.width, "row")
            for vector, added in zip(vectors, self._added):
                value = with_lanes((row + vector.start).load(self.lanes) + added, vector.size)
                index = self.operands.output_index(self.batch, pixel, column_tile * self.width + vector.start)
                by_mask.setdefault(vector.active, []).append((value, index))
            if self.prefetches:
                self._prefetch_later(pixel, column_tile)
        with k.when(self.operands.exists(index)):
            for active, results in by_mask.items():
                self._first_sums.operands.finish(results, self.operands.column_axis, active)
