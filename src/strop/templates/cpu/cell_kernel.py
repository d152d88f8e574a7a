"""The loops of a depthwise convolution on bytes. `cells.py` explains their words."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.expr import Expr, Index, all_of, cast, constant, dot, linear, minimum, ravel, shuffle, with_lanes, within
from strop.ir.loops import Packing, Pointer, Register, View, ceil_div, dense_strides
from strop.ops import Elementwise
from strop.templates.channel_totals import ChannelTotals
from strop.templates.cpu.cell_tiling import SHORT_RUNS, WIDEST_UNROLLED, CellTiling
from strop.templates.cpu.cells import image_axes, pack_cells
from strop.templates.first_sums import FirstSums
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import line_elements
from strop.templates.vectors import interleaved, joined

_WORD = 4  # bytes in a lane of the sums
_QUARTER = 16  # bytes that the quickest shuffles stay inside
_MOST_PREFETCHES = 12  # in one run


def convolve_bytes(k: KernelBuilder, io: Operands, tiling: CellTiling) -> None:
    """Interleave a work item's inputs into scratch, with their padding, and then slide over that."""
    kernel = _CellKernel(k, io, tiling)
    for item in kernel.items():
        kernel.start_sums(item)
        kernel.interleave(item)
        for row in k.loop(item.rows.size, name="row"):
            for run in kernel.runs(item):
                for number in k.loop(item.slices.size, name="slice"):
                    kernel.prefetch_weights(item, row, number)
                    kernel.compute(item, row, run, number)
        if kernel.totals:
            kernel.note_totals(item, kernel.totals)
    if kernel.totals:
        kernel.totals.finish()


class _Item(NamedTuple):
    """The outputs of one work item."""

    image: Expr
    plane: Sequence[Expr]
    rows: Piece
    columns: Piece
    slices: Piece


class _CellKernel:
    """Emits the loops inside one work item."""

    def __init__(self, k: KernelBuilder, io: Operands, tiling: CellTiling) -> None:
        self.k = k
        self.io = io
        self.tiling = tiling
        self.x = io.inputs[0]
        self.conv = tiling.conv
        self.axes = image_axes(self.conv)
        self.dot = tiling.dot
        self.cells = tiling.cells
        self.slices = tiling.slices
        self.flips_sign = self.dot.left.is_signed and self.dot.left.bits == self.x.start.dtype.bits
        self.lanes = self.slices.lanes
        self.used_lanes = min(self.lanes, self.slices.width)
        self.vector_size = self.lanes * self.dot.products  # the elements in a vector of words
        item_vectors = tiling.item_slices * self.slices.vectors

        self.totals_size = self.dot.accumulator.nbytes(self.lanes) // self.dot.right.bytes
        self.weights_size = self.totals_size + prod(self.cells.weight_shape) * self.vector_size  # of a vector
        size = self.slices.count * self.slices.vectors * self.weights_size
        settings = (self.cells, self.slices, self.dot.right, self.dot.accumulator)
        self.weights = k.packed(1, Packing(pack_cells, settings, size, self.dot.right))

        shape = (*tiling.scratch_shape, item_vectors)
        strides = dense_strides((*shape, self.vector_size))[:-1]
        self.words = View(k.scratch("cells", prod(shape) * self.vector_size, "private", self.dot.left), shape, strides)
        self.first_sums = FirstSums(k, io, CHANNEL)
        self.starts = k.scratch("first_sums", item_vectors * self.lanes, "private", self.dot.accumulator)
        self.slice_inputs = self._input_channel(self.slices.width)
        self.padding = k.scratch("padding", self.tiling.item_slices * self.slice_inputs, "private", self.x.start.dtype)

        self.totals = None
        if io.variant.output.has_totals:
            self.totals = ChannelTotals(k, io, tiling.band, tiling.item_runs * tiling.run)
            self.item_totals = k.scratch("item_totals", item_vectors * self.lanes, "private", self.dot.accumulator)

    def _input_channel(self, output_channel: int) -> int:
        return output_channel // self.conv.filters * self.conv.channels

    def items(self) -> Iterator[_Item]:
        *planes, rows, columns = (axis.outputs for axis in self.axes)
        extents = (rows, columns, self.slices.count)
        sizes = (self.tiling.band, self.tiling.item_runs * self.tiling.run, self.tiling.item_slices)
        for image, *index in self.k.parallel(self.conv.images, *planes, *map(ceil_div, extents, sizes)):
            pieces = [
                Piece(number * size, self.k.let(minimum(extent - number * size, size), "count"))
                for number, extent, size in zip(index[len(planes) :], extents, sizes)
            ]
            yield _Item(image, index[: len(planes)], *pieces)

    def runs(self, item: _Item) -> Iterator[Span]:
        length = self.tiling.run
        first = item.columns.start // length
        tails = [size for size in SHORT_RUNS if size < length]
        end = minimum(first + self.tiling.item_runs, ceil_div(self.tiling.columns, length))
        yield from self.k.tiles(self.tiling.columns, length, first, end, "run", tails)

    def _vector_weights(self, item: _Item, vector: Expr) -> Pointer:
        number = item.slices.start * self.slices.vectors + vector
        return self.weights + number * self.weights_size

    def _zero_point(self) -> Expr:
        zero = self.io.zero_point
        assert zero is not None
        return self.k.let(zero, "zero")

    def _first_channel(self, item: _Item, vector: Expr) -> Expr:
        number, in_slice = vector // self.slices.vectors, vector % self.slices.vectors
        return self.slices.first_channel(item.slices.start + number) + in_slice * self.lanes

    def _operand(self, inputs: Expr) -> Expr:
        """Convert bytes to the type that the dot instruction takes."""
        if self.flips_sign:
            return Elementwise("flip_sign").element(inputs)
        return cast(inputs, self.dot.left)

    def start_sums(self, item: _Item) -> None:
        """Store what the sums of each channel start from: its bias, less what a window of zero points would add."""
        k = self.k
        factor = k.let(-cast(self._operand(self._zero_point()), self.dot.accumulator))
        for vector in k.loop(item.slices.size * self.slices.vectors, name="vector"):
            totals = Pointer(self._vector_weights(item, vector).address, self.dot.accumulator).load(self.lanes)
            sums = self.first_sums.with_bias(totals * factor, self._first_channel(item, vector), self.used_lanes)
            k.store(self.starts + vector * self.lanes, sums)
            if self.totals:
                k.store(self.item_totals + vector * self.lanes, with_lanes(constant(0, sums.dtype), self.lanes))

    def interleave(self, item: _Item) -> None:
        """Fill the scratch with the cells that lie under the item's windows."""
        k = self.k
        zero = self._zero_point()
        for number in k.loop(self.tiling.item_slices, name="slice"):
            k.store(self.padding + number * self.slice_inputs, with_lanes(zero, self.slice_inputs))

        first_channel = k.let(self.slices.first_channel(item.slices.start), "channel")
        for cell, pixels in self._cells_under(item, self._group_start(first_channel)):
            words = k.pin(self.words.at(0, *cell, 0))
            for number in k.loop(item.slices.size, name="slice"):
                offset = self._group_start(self.slices.first_channel(item.slices.start + number) - first_channel)
                members = [k.let((pixel + offset).load(self.slice_inputs)) for pixel in pixels]
                self._store_words(words + number * (self.slices.vectors * self.vector_size), members)

    def _cells_under(self, item: _Item, channel: Expr) -> Iterator[tuple[Sequence[Expr], Sequence[Pointer]]]:
        """Loop over the cells. Yield each one's index, and where its pixels have that channel, or else the padding."""
        k = self.k
        _, *row_axes, columns = self.cells.axes
        *row_strides, column_stride = self.x.strides[2:] if len(self.conv.axes) > 1 else (0, self.x.strides[2])
        image = k.pin(self.x.at(item.image, channel, *[0] * len(self.conv.axes)))
        first_outputs = zip((*item.plane, item.rows.start, item.columns.start), self.axes)
        *row_corner, first_column = (k.let(at * axis.stride + axis.origins[0]) for at, axis in first_outputs)
        row_counts: list[Index] = [axis.most_words for axis in self.cells.planes]
        row_counts.append(k.let(self.cells.rows.cells_needed(item.rows.size)))
        column_count = k.let(columns.cells_needed(item.columns.size))

        for row_cell in k.grid(row_counts, "cell"):
            rows = []
            for index in product(*(axis.inputs(cell) for axis, cell in zip(row_axes, row_cell))):
                row = [start + at for start, at in zip(row_corner, index)]
                is_inside = k.let(all_of(within(at, axis.inputs) for at, axis in zip(row, self.axes)))
                rows.append((k.pin(image + linear(zip(row, row_strides))), is_inside))
            for cell in k.loop(column_count, name="cell"):
                pixels = []
                for (start, is_inside), at in product(rows, columns.inputs(cell)):
                    column = first_column + at
                    exists = is_inside & within(column, self.axes[-1].inputs)
                    pixels.append(k.pin((start + column * column_stride).only_if(exists, self.padding)))
                yield (*row_cell, cell), pixels

    def _group_start(self, output_channel: Expr) -> Expr:
        """Return the first input channel of the group that begins at this output channel."""
        if self.conv.channels == self.conv.filters:
            return output_channel
        return output_channel // self.conv.filters * self.conv.channels

    def _store_words(self, start: Pointer, pixels: Sequence[Expr]) -> None:
        """Interleave the pixels of one cell, for one slice of channels."""
        group = self.cells.group
        lanes = range(self.slices.vectors * self.lanes)
        group_starts = [self._input_channel(lane % self.slices.width) for lane in lanes]
        for word in range(group.most_words):
            members = []
            for member, pixel in product(range(group.size), pixels):
                in_group = min(word * group.size + member, group.taps - 1)
                members.append(shuffle(pixel, pixel, (first + in_group for first in group_starts)))
            words = start + word * self.words.strides[0]
            if self.lanes == _QUARTER and self.tiling.word_bytes == _WORD and not self.flips_sign:
                self.k.store(Pointer(words.address, self.x.start.dtype), _interleaved_by_quarters(members))
            else:
                self.k.store(words, self._operand(interleaved(members)))

    def prefetch_weights(self, item: _Item, row: Expr, number: Expr) -> None:
        """Fetch one row's share of a slice's weights in the next block. On a small image they outweigh the inputs."""
        if self.tiling.blocks == 1:
            return
        line = line_elements(self.dot.right)
        lines = min(ceil_div(self.slices.vectors * self.weights_size, line * self.tiling.item_rows), _MOST_PREFETCHES)
        next_weights = self._vector_weights(item, (number + self.tiling.item_slices) * self.slices.vectors)
        start = self.k.pin(next_weights + row * (lines * line))
        for at in range(lines):
            self.k.prefetch(start + at * line)

    def compute(self, item: _Item, row: Expr, run: Span, number: Expr) -> None:
        """Compute, finish and store one run of outputs, for one slice. `row` and `number` count within the item."""
        k = self.k
        cells = self.cells
        vectors = [number * self.slices.vectors + at for at in range(self.slices.vectors)]
        starts = [k.let((self.starts + vector * self.lanes).load(self.lanes)) for vector in vectors]
        totals = [[k.register(start) for _ in range(run.size)] for start in starts]
        columns = [column - item.columns.start for column in run.indices()]
        before_rows = [constant(0)] * (1 + len(cells.planes))
        corner = (*before_rows, cells.rows.first_cell(row), cells.columns.first_cell(columns[0]))
        window = k.pin(self.words.at(*corner, vectors[0]))
        shifts = (*before_rows, cells.rows.shift_number(row))
        weights = k.pin(self._vector_weights(item, vectors[0]) + self.totals_size)
        word_strides = [axis.spacing * stride for axis, stride in zip(cells.axes, self.words.strides)]

        for words in k.grid([axis.most_words for axis in cells.axes[:-1]], "word"):
            row_cells = k.pin(window + linear(zip(words, word_strides)))
            index = [at for pair in zip(shifts, words) for at in pair]
            row_weights = k.pin(weights + ravel((*index, 0, 0), cells.weight_shape) * self.vector_size)
            for at, own_totals in enumerate(totals):
                own_cells = row_cells + at * self.vector_size
                self._multiply_row(own_totals, columns, own_cells, row_weights + at * self.weights_size)

        outer = (*item.plane, item.rows.start + row) if len(self.conv.axes) > 1 else ()
        results = [
            (with_lanes(total, self.used_lanes), (item.image, self._first_channel(item, vector), *outer, column))
            for column, pixel_totals in zip(run.indices(), zip(*totals))
            for vector, total in zip(vectors, pixel_totals)
        ]
        stored = self.first_sums.operands.finish_quantized(results, CHANNEL)
        for at, vector in enumerate(vectors if self.totals else ()):
            self._add_to_totals(vector, stored[at :: len(vectors)])

    def _add_to_totals(self, vector: Expr, pixels: Sequence[Expr]) -> None:
        """Add up the results of a run, for one vector of channels. A dot product with ones takes several at once."""
        start = self.item_totals + vector * self.lanes
        total = start.load(self.lanes)
        pixels = [with_lanes(pixel, self.lanes) for pixel in pixels]
        dtype = pixels[0].dtype
        if self.dot.left.min <= dtype.min and dtype.max <= self.dot.left.max:
            products = self.dot.products
            ones = with_lanes(constant(1, self.dot.right), self.vector_size)
            pixels += [with_lanes(constant(0, dtype), self.lanes)] * (-len(pixels) % products)
            for first in range(0, len(pixels), products):
                total = dot(cast(interleaved(pixels[first : first + products]), self.dot.left), ones, total)
        else:
            total = sum((cast(pixel, total.dtype) for pixel in pixels), total)
        self.k.store(start, total)

    def note_totals(self, item: _Item, totals: ChannelTotals) -> None:
        for vector in self.k.loop(item.slices.size * self.slices.vectors, name="vector"):
            sums = (self.item_totals + vector * self.lanes).load(self.used_lanes)
            totals.note(item.image, item.rows.start, item.columns.start, self._first_channel(item, vector), sums)

    def _multiply_row(
        self, totals: Sequence[Register], columns: Sequence[Expr], cells: Pointer, weights: Pointer
    ) -> None:
        """Add the products of one row of cells. `cells` is the first that the run reads."""
        k = self.k
        axis = self.cells.columns
        is_unrolled = axis.most_words <= WIDEST_UNROLLED
        loaded: dict[Pointer, Expr] = {}

        def load(pointer: Pointer) -> Expr:
            if pointer not in loaded:
                loaded[pointer] = k.let(pointer.load(self.vector_size))
            return loaded[pointer]

        for first_word in k.loop(1 if is_unrolled else axis.most_words, name="word"):
            for total, column in zip(totals, columns):
                first_cell = axis.first_cell(column) - axis.first_cell(columns[0])
                for word in (first_word + at for at in range(axis.words(column) if is_unrolled else 1)):
                    inputs = load(cells + (first_cell + word * axis.spacing) * self.words.strides[-2])
                    factors = load(weights + (axis.shift_number(column) * axis.most_words + word) * self.vector_size)
                    k.assign(total, dot(inputs, factors, total))


def _interleaved_by_quarters(members: Sequence[Expr]) -> Expr:
    """Interleave two or four vectors of 16 bytes into 64 bytes. Of two, each byte is widened with a zero after it.

    One shuffle moves runs of four bytes to their quarter, and another stays inside each quarter. LLVM would make a
    single shuffle into as many as eleven instructions.
    """
    places = list(product(range(_WORD), repeat=3))
    whole = joined(members)
    picks = (_QUARTER * (member % len(members)) + _WORD * quarter + at for quarter, member, at in places)
    runs = shuffle(whole, whole, picks)
    zeros = with_lanes(constant(0, runs.dtype), runs.lanes)
    spread = _WORD // len(members)
    picks = (
        runs.lanes if byte % spread else _QUARTER * quarter + _WORD * (byte // spread) + at
        for quarter, at, byte in places
    )
    return shuffle(runs, zeros, picks)
