"""Sum each channel of an image of bytes into its header, for the mean of a squeeze-and-excite.

    for each patch of pixels (parallel): sum each channel, and note the sums in scratch
    for each image and block of channels (parallel): add up the patches' notes

A depthwise convolution sums its results while they are in registers, and strips read each band while it is in the
cache. For any other template, the first stage is a pass of its own. Following its stores would not do, since its tiles
may overlap.
"""

from collections.abc import Sequence

from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.dtypes import INT16, INT32, INT64, UINT16
from strop.ir.expr import Expr, Index, bounds, cast, constant, minimum, with_lanes
from strop.ir.loops import Pointer, Register, View, ceil_div, dense_strides
from strop.templates.operands import CHANNEL, Operands
from strop.templates.vectors import SIDE_BY_SIDE

_SHORT_SUM = 256  # bytes whose sum fits 16 bits
_SCANNED_ROWS = 16  # of a patch, in a pass of its own
_SCANNED_CHANNELS = 256


class ChannelTotals:
    """The sums of an output that is cut into patches of `rows` by `columns` pixels."""

    def __init__(self, k: KernelBuilder, io: Operands, rows: int, columns: int = _SHORT_SUM) -> None:
        self._k = k
        self._io = io
        self._rows = rows
        self._columns = columns
        self._lanes = io.target.lanes_of(INT16)
        images, channels, height, width = io.output.shape
        self._header = View(io.header, (images, channels), (channels, 1))
        shape = (images, ceil_div(height, rows), ceil_div(width, columns), channels)
        self._notes = None  # a single patch needs none
        if shape[1:3] != (1, 1):
            size = images * shape[1] * shape[2] * channels
            self._notes = View(k.scratch("totals", size, "shared", INT32), shape, dense_strides(shape))

    def note(self, image: Expr, row: Expr, column: Expr, channel: Expr, sums: Expr) -> None:
        """Keep a vector of sums, of the patch and the channels that begin here."""
        if self._notes:
            self._k.store(self._notes.at(image, row // self._rows, column // self._columns, channel), sums)
        else:
            self._k.store(self._header.at(image, channel), cast(sums, INT64))

    def read_rows(self, image: Expr, rows: Piece, channels: Span) -> None:
        """Sum and note one row of patches, which the output must hold by now."""
        assert self._columns <= _SHORT_SUM
        width = self._io.output.shape[-1]
        for number in self._k.loop(ceil_div(width, self._columns), name="patch"):
            first = number * self._columns
            self._read_patch(image, rows, Piece(first, self._k.let(minimum(width - first, self._columns))), channels)

    def _read_patch(self, image: Expr, rows: Piece, columns: Piece, channels: Span) -> None:
        k = self._k
        for block in k.tiles(channels.size, SIDE_BY_SIDE * self._lanes, name="channels"):
            first = channels.start + block.start
            corner = k.pin(self._io.output.at(image, first, rows.start, columns.start))
            vectors = [(at, min(self._lanes, block.size - at)) for at in range(0, block.size, self._lanes)]
            for (at, _), total in zip(vectors, self._sums(corner, rows.size, columns.size, vectors)):
                self.note(image, rows.start, columns.start, first + at, total)

    def _sums(self, corner: Pointer, rows: Index, columns: Index, vectors: Sequence[tuple[int, int]]) -> list[Register]:
        """Return the sums of some vectors, each a first channel and a length. A few rows at a time take 16 bits."""
        k = self._k
        _, channel_stride, row_stride, column_stride = self._io.output.strides
        short = INT16 if corner.dtype.is_signed else UINT16
        together = _SHORT_SUM // min(self._columns, bounds(columns)[1])
        totals = [k.register(with_lanes(constant(0, INT32), lanes)) for _, lanes in vectors]
        for group in k.loop(ceil_div(rows, together), name="rows"):
            sums = [k.register(with_lanes(constant(0, short), lanes)) for _, lanes in vectors]
            for row in k.loop(minimum((group + 1) * together, rows), group * together, "row"):
                for span in k.tiles(columns, SIDE_BY_SIDE, name="column", tails=[1]):
                    start = k.pin(corner + row * row_stride + span.start * column_stride)
                    for register, (at, lanes) in zip(sums, vectors):
                        pixels = (start + at * channel_stride + column * column_stride for column in range(span.size))
                        first, *others = (cast(pixel.load(lanes, channel_stride), short) for pixel in pixels)
                        k.assign(register, register + sum(others, first))
            for total, register in zip(totals, sums):
                k.assign(total, total + cast(register, INT32))
        return totals

    def finish(self) -> None:
        """Emit the last stage."""
        k = self._k
        if not self._notes:
            return
        images, *patches, channels = self._notes.shape
        for image, number in k.parallel(images, ceil_div(channels, _SCANNED_CHANNELS)):
            for block in k.tile(channels, _SCANNED_CHANNELS, number):
                for span in k.tiles(block.size, self._lanes, name="channels"):
                    first = block.start + span.start
                    total = k.register(with_lanes(constant(0, INT64), span.size))
                    for patch in k.grid(patches, "patch"):
                        k.assign(total, total + cast(self._notes.at(image, *patch, first).load(span.size), INT64))
                    k.store(self._header.at(image, first), total)


def scan_totals(k: KernelBuilder, io: Operands) -> None:
    """Emit stages that read the whole output again."""
    images, channels, height, _ = io.output.shape
    totals = ChannelTotals(k, io, _SCANNED_ROWS)
    for image, band, block in k.parallel(
        images, ceil_div(height, _SCANNED_ROWS), ceil_div(channels, _SCANNED_CHANNELS)
    ):
        top = band * _SCANNED_ROWS
        rows = Piece(top, k.let(minimum(height - top, _SCANNED_ROWS), "count"))
        for span in k.tile(channels, _SCANNED_CHANNELS, block):
            totals.read_rows(image, rows, span)
    totals.finish()


def clear_totals(k: KernelBuilder, io: Operands) -> None:
    """Store the sums of images that have no pixels."""
    for at in k.loop(io.output.shape[0] * io.output.shape[CHANNEL]):
        k.store(io.header + at, constant(0, INT64))
