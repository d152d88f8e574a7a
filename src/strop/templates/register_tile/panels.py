"""How a register tile's operands lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.ir import expr
from strop.ir.builder import KernelBuilder, MaskedSpan, Span
from strop.ir.dtypes import FLOAT32, DType
from strop.ir.expr import Expr, Index, cast, constant, with_lanes
from strop.ir.loops import ALIGNMENT, Array, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim, exact_quotient
from strop.targets.dots import Dot
from strop.templates.tile_inputs import offset_of
from strop.templates.vectors import interleaved


def line_elements(dtype: DType) -> int:
    """Return how many elements a cache line holds."""
    return ALIGNMENT * 8 // dtype.bits


@dataclass(frozen=True)
class Panels:
    """The layout of packed weights. A matrix of depth x columns is cut into *panels* of `width` columns.

    A *step* is one position along the depth. A *word* is the steps that one instruction multiplies at once, such as
    four for bytes. A panel is indexed by [word, column, step in the word]. If a word is one step, that is [step,
    column].

    Inputs with a zero point need each column's total, since `sum((x - zero) * w) = sum(x * w) - zero * sum(w)`. The
    totals lie just before the panel, and have the type of the sums.
    """

    depth: Dim
    columns: Dim
    width: int
    lanes: int  # columns in one vector of sums
    strides: tuple[Dim, Dim] | None = None  # along steps and columns, if the matrix is read in place and not packed
    dot: Dot | None = None
    has_totals: bool = False

    @property
    def products(self) -> int:
        return self.dot.products if self.dot else 1

    @property
    def padded_depth(self) -> int:
        """The depth, with zeros to fill the last word."""
        return round_up(self.depth, self.products)

    @property
    def total_steps(self) -> int:
        """The size of a panel's totals, counted in steps."""
        return self.dot.accumulator.bits // self.dot.right.bits if self.dot and self.has_totals else 0

    @property
    def count(self) -> int:
        """The number of panels in one matrix."""
        return ceil_div(self.columns, self.width)

    @property
    def size(self) -> int:
        """The elements in one packed matrix. The last panel is padded to whole vectors, not to the full width."""
        return (self.padded_depth + self.total_steps) * round_up(self.columns, self.lanes)

    def offset(self, matrix: Index, panel: Span | MaskedSpan) -> Expr:
        """Return the offset, in elements, of the panel that holds these columns of a matrix."""
        totals = self.total_steps * round_up(panel.size, self.lanes)
        return panel.start * (self.padded_depth + self.total_steps) + matrix * self.size + totals

    def totals(self, panel: Pointer, width: int, column: Index) -> Pointer:
        """Return the address of a column's total, in a panel of this `width`."""
        assert self.dot
        return Pointer((panel + -self.total_steps * width).address, self.dot.accumulator) + column

    def centring(self, panel: Pointer, columns: int, zero: Expr) -> list[Expr]:
        """Return the vectors that must be added to a panel's sums to take the zero point out of the inputs."""
        assert self.dot
        width = round_up(columns, self.lanes)
        factor = input_offset(self.dot) - cast(zero, self.dot.accumulator)
        return [self.totals(panel, width, column).load(self.lanes) * factor for column in range(0, width, self.lanes)]

    def split(self, matrices: Array) -> list[Array]:
        """Cut an array of [matrix, step, column] into two: the panels of full width, if any, and the narrower last one.

        Each is indexed by [matrix, panel, step, column].
        """
        whole_panels = self.columns // self.width
        edge = whole_panels * self.width
        last = np.pad(matrices[:, None, :, edge:], [(0, 0), (0, 0), (0, 0), (0, -self.columns % self.lanes)])
        if not whole_panels:
            return [last]
        whole = matrices[:, :, :edge].reshape(len(matrices), -1, whole_panels, self.width)
        return [whole.transpose(0, 2, 1, 3), last]

    def pack(self, matrices: Array) -> Array:
        """Turn an array of [matrix, step, column] into one with a row of `size` elements for each matrix."""
        if self.padded_depth > self.depth:
            matrices = np.pad(matrices, [(0, 0), (0, self.padded_depth - self.depth), (0, 0)])
        pieces = []
        for panels in self.split(matrices):
            if panels.size:
                count, across, _, width = panels.shape
                words = panels.reshape(count, across, -1, self.products, width).swapaxes(-1, -2)
                words = words.reshape(count, across, -1)
                if self.dot and self.has_totals:
                    totals = np.ascontiguousarray(panels.sum(2, self.dot.accumulator.numpy)).view(panels.dtype)
                    words = np.concatenate([totals, words], axis=2)
                pieces.append(words.reshape(count, -1))
        return np.ascontiguousarray(pieces[0]) if len(pieces) == 1 else np.concatenate(pieces, axis=1)

    def gather(self, matrix: Pointer, strides: Sequence[Dim], word: Span, columns: Span | MaskedSpan) -> Expr:
        """Read one vector of a panel from a matrix that is not packed.

        `strides` are the matrix's strides along its steps and its columns. If `word` has too few steps, or `columns`
        has too few columns to fill a vector, the rest is zeros.
        """
        step_stride, column_stride = strides
        places = [matrix + step * step_stride + columns.start * column_stride for step in word.indices()]
        active = columns.active if isinstance(columns, MaskedSpan) else None
        word_stride = exact_quotient(column_stride, self.products)
        if word.size == self.products > 1 and step_stride == 1 and word_stride is not None:  # as in attention's keys
            first_word = Pointer(places[0].address, DType.integer(self.products * matrix.dtype.bits))
            words = first_word.load(columns.size, word_stride, active)
            return expr.regrouped(with_lanes(words, self.lanes), matrix.dtype)
        vectors = [place.load(columns.size, column_stride, active) for place in places]
        vectors += [constant(0, matrix.dtype)] * (self.products - word.size)
        return interleaved([with_lanes(vector, self.lanes) for vector in vectors])

    def copy(self, k: KernelBuilder, matrix: Pointer, strides: Sequence[Dim], columns: MaskedSpan, to: Pointer) -> None:
        """Pack one panel at run time. `strides` are the matrix's strides along its steps and its columns."""
        width = round_up(columns.size, self.lanes)
        totals = {}
        if self.dot and self.has_totals:
            zero = with_lanes(constant(0, self.dot.accumulator), self.lanes)
            totals = {column: k.register(zero, "total") for column in range(0, width, self.lanes)}
        for word in k.tiles(self.depth, self.products, name="row", tails=range(self.products - 1, 0, -1)):
            for column in range(0, width, self.lanes):
                part = MaskedSpan(columns.start + column, min(self.lanes, columns.size - column), columns.active)
                vector = self.gather(matrix, strides, word, part)
                if self.dot and totals:
                    vector = k.let(vector)
                    k.assign(totals[column], expr.dot(constant(1, self.dot.left), vector, totals[column]))
                k.store(to + word.start * width + column * self.products, vector)
        for column, total in totals.items():
            k.store(self.totals(to, width, column), total)


def input_offset(dot: Dot) -> int:
    """Return what a tile takes from each input before it multiplies, as `Panels.centring` expects."""
    return offset_of(dot.left, dot.inputs_as or dot.left)


def stacked_matrices(
    k: KernelBuilder, name: str, count: int, rows: Dim, columns: int, groups: int | None = None, dtype: DType = FLOAT32
) -> View:
    """Reserve scratch for `count` matrices, indexed by [group, matrix, row, column].

    Given `groups`, it is shared, and has matrices for each. Otherwise each thread has its own, for any group.
    Rows and matrices are padded, so that those which are used together do not meet in a few of the cache's sets.
    """
    line = line_elements(dtype)
    row_stride = round_up(columns, line) if columns > line else columns
    if row_stride % (8 * line) == 0:
        row_stride += line
    odd_lines = ceil_div(rows * row_stride, line) // 2 * 2 + 1
    matrix_stride = odd_lines * line
    group_size = count * matrix_stride
    if groups:
        start = k.scratch(name, groups * group_size, "shared", dtype)
        return View(start, (groups, count, rows, columns), (group_size, matrix_stride, row_stride, 1))
    start = k.scratch(name, group_size, "private", dtype)
    return View(start, (1, count, rows, columns), (0, matrix_stride, row_stride, 1))
