"""The register tile behind every product: direct and Winograd convolution, matrix products and attention.

A tile is some rows (pixels) by some vectors of columns (output channels), summed in registers. The weights are packed
as panels, each as wide as a tile. A step is one position along the depth of the sum:

    for step in range(depth):
        for row in rows:
            sums[row] += broadcast(inputs[row][step]) * panel[step]

The multiplication is the target's dot instruction for the operands' types, from `targets/dots.py`. One that has several
products takes as many steps at once. Their inputs are broadcast together, as one word, and the panel keeps their
weights side by side.

If the instruction can pick a lane, nothing is broadcast. Each register of inputs holds several steps of a row, and the
panel passes by them one vector at a time:

    for steps in range(0, depth, lanes):
        held = [inputs[row][steps : steps + lanes] for row in rows]
        for lane in range(lanes):
            for vector in vectors:
                for row in rows:
                    sums[row][vector] += held[row][lane] * panel[steps + lane][vector]

Some instructions need their inputs converted, or two rows side by side. `tile_inputs.py` does that.

Wherever `dot` is left out, it is the target's instruction for float32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.ir import expr
from strop.ir.builder import KernelBuilder, MaskedSpan, Span
from strop.ir.dtypes import FLOAT32, DType
from strop.ir.expr import (
    Expr,
    Index,
    cast,
    constant,
    equal,
    maximum,
    minimum,
    repeated,
    static,
    where,
    widen,
    with_lanes,
)
from strop.ir.loops import ALIGNMENT, Array, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim, exact_quotient, greatest, is_open
from strop.targets import Target
from strop.targets.dots import MULTIPLY_THEN_ADD, Dot
from strop.templates import fitted
from strop.templates.bursts import bursts
from strop.templates.scalars import add_by_column, pinned_together, scalars_by_lane
from strop.templates.template import Workload
from strop.templates.tile_inputs import PairedRows, converted, offset_of, widened_pieces
from strop.templates.vectors import filled, interleaved

_MOST_ROWS = 14
_MOST_VECTORS = 8
_LEAST_FILL = 0.6  # a tile is tried only if it has this share of the sums of the largest
ENOUGH_ROWS = 8  # to hide the latency of a multiplication; with more, the rows start to meet in the cache
_ADDRESS_REGISTERS = 10  # rows whose addresses stay in registers on x86-64; only there are wide tiles taller
_PANEL_REGISTERS = 2  # for the panel's vectors, so that one loads while the other is in use
_FAR_STREAMS = 8  # pages that are fetched side by side; one at a time leaves a quarter of the bandwidth unused
_CONVERSION = 0.4  # cycles that it takes from the multiplications to widen, flip or pair one vector
_WIDENED_WORDS = 2  # in a turn; in a longer one, LLVM finds no way to use all the registers without spilling
_FEW_TILES = 4  # with no more to a panel, a product is limited by memory
_NEAR_LINES = 64  # how far ahead of its sums the first of them prefetches


def line_elements(dtype: DType) -> int:
    """Return how many elements a cache line holds."""
    return ALIGNMENT * 8 // dtype.bits


# Choosing a tile


class RegisterTile(NamedTuple):
    rows: int
    vectors: int


def _most_rows(target: Target, dot: Dot, vectors: int) -> int:
    """Return the height of the tallest tile that fits in the registers together with its operands."""
    free = target.registers - dot.temporaries
    if dot.rows_at_once > 1:  # the rows that are multiplied together share one more register
        return (free - _PANEL_REGISTERS) // (dot.rows_at_once * vectors + 1) * dot.rows_at_once
    if dot.by_lane:
        return (free - _PANEL_REGISTERS) // (vectors + 1)  # each row has one more register, for its inputs
    free -= 1  # for the broadcast input
    if target.registers > 16:  # LLVM loads the next step's operands early, and there are registers enough to let it
        free -= _PANEL_REGISTERS
    return free // vectors - 1  # the weights take as many registers as one row of sums


def holds_inputs(target: Target, rows: int, vectors: int, dot: Dot | None = None) -> bool:
    """Whether a tile multiplies by lane. A stored or a user's schedule may have one that is too large for that."""
    dot = dot or target.dot(FLOAT32)
    return dot.by_lane and rows <= _most_rows(target, dot, vectors)


def register_tiles(target: Target, rows: int, columns: int, dot: Dot | None = None) -> list[RegisterTile]:
    """Return the tiles worth trying for a product with that many rows and columns, narrowest first."""
    dot = dot or target.dot(FLOAT32)
    most_vectors = min(ceil_div(columns, target.lanes_of(dot.accumulator)), _MOST_VECTORS)
    tiles = []
    for vectors in range(1, most_vectors + 1):
        # A single row uses each vector of weights once, so it needs no registers to hold them.
        tallest = 1 if rows == 1 else min(_most_rows(target, dot, vectors), _MOST_ROWS, rows)
        if not tallest:
            continue
        balanced = ceil_div(rows, ceil_div(rows, tallest))  # as few tiles, but the last is nearly as tall as the rest
        a_little_shorter = max(tallest * 5 // 6, 1)
        heights = {tallest, balanced, a_little_shorter, min(tallest, ENOUGH_ROWS)}
        tiles += [RegisterTile(height, vectors) for height in sorted(heights)]
    most_sums = max(tile.rows * tile.vectors for tile in tiles)
    return [tile for tile in tiles if tile.rows * tile.vectors >= _LEAST_FILL * most_sums]


# Estimating its time


def product_cycles(
    tile: RegisterTile, target: Target, rows: int, columns: int, depth: int, unroll: int, dot: Dot | None = None
) -> float:
    """Return the time to multiply rows x depth by depth x columns, with all operands in the first-level cache."""
    dot = dot or target.dot(FLOAT32)
    vectors = ceil_div(columns, target.lanes_of(dot.accumulator))
    cycles = 0.0
    for height, tiles_down in tile_counts(rows, tile.rows):
        for width, tiles_across in tile_counts(vectors, tile.vectors):
            cycles += tiles_down * tiles_across * _tile_cycles(target, dot, height, width, depth, unroll)
    return cycles


def tile_counts(extent: int, size: int) -> list[tuple[int, int]]:
    """Return each size of tile, and how many have it. For 10 in tiles of 4, that is `[(4, 2), (2, 1)]`."""
    whole_tiles, last_size = divmod(extent, size)
    return [(size, whole_tiles), (last_size, 1)] if last_size else [(size, whole_tiles)]


def _tile_cycles(target: Target, dot: Dot, rows: int, vectors: int, depth: int, unroll: int) -> float:
    words_a_load = min(unroll, target.lanes_of(dot.accumulator)) if holds_inputs(target, rows, vectors, dot) else 1
    loads = rows / words_a_load + vectors

    # One word of each row takes as long as the slowest of these: multiplying, loading, and waiting for the last sums.
    multiplying = round_up(rows, dot.rows_at_once) * vectors / dot.per_cycle + _CONVERSION * _conversions(
        target, dot, rows, vectors
    )
    word_cycles = max(multiplying, loads * fitted.LOAD, dot.latency * (1 + fitted.LATENCY_OVERHEAD))
    if vectors == 1:
        word_cycles *= 1 + fitted.TALL_TILE_OVERHEAD * max(rows - ENOUGH_ROWS, 0)
    else:
        if rows > 1 and vectors > 2 * rows:  # the panel streams through as fast as the cache delivers
            word_cycles *= 1 + fitted.WIDE_TILE_OVERHEAD
        word_cycles *= 1 + fitted.SPILLED_ROW_OVERHEAD * max(rows - _ADDRESS_REGISTERS, 0)
    load_stall = fitted.LOAD_STALL if target.has_memory_operands else fitted.IN_ORDER_LOAD_STALL
    word_cycles = word_cycles + load_stall * loads + fitted.LOOP_TURN / unroll
    return ceil_div(depth, dot.products) * word_cycles + fitted.TILE_START + rows


def _conversions(target: Target, dot: Dot, rows: int, vectors: int) -> float:
    """Return how many vectors are converted for one word of a tile."""
    if dot.rows_at_once > 1:
        return rows / dot.rows_at_once
    if dot.inputs_as is None:
        return 0
    widened_weights = vectors if dot.inputs_as != dot.right else 0
    return rows / target.lanes_of(dot.accumulator) + widened_weights


def product_traits(
    workload: Workload, tile: RegisterTile, blocks: "Blocks", depth: int, columns: int, dot: Dot | None = None
) -> dict[str, float]:
    """Return what the cost model learns from: how full the tiles are, and how much of each cache their data takes."""
    target = workload.target
    dot = dot or target.dot(FLOAT32)
    width = tile.vectors * target.lanes_of(dot.accumulator)
    row_bytes = dot.left.nbytes(depth) + dot.accumulator.nbytes(columns)
    return {
        "accumulators": tile.rows * tile.vectors,
        "row_fill": blocks.extent / (blocks.tiles * tile.rows),
        "column_fill": columns / round_up(columns, width),
        "blocks_a_thread": blocks.count / workload.threads,
        "tiles_a_block": blocks.tiles / blocks.count,
        "panel_in_l1": dot.right.nbytes(depth * width) / target.l1_bytes,
        "block_in_l2": blocks.most_rows * row_bytes / target.l2_bytes,
        "weights_in_l2": dot.right.nbytes(depth * columns) / target.l2_bytes,
    }


# Its operands in memory


@dataclass(frozen=True)
class Panels:
    """How matrices of depth x columns are packed: in panels of `width` columns, each in the order of its use.

    One panel is indexed by [word, column, step of the word]. With one product an instruction, that is [step, column].

    Inputs with a zero point need each column's total, since `sum((x - zero) * w) = sum(x * w) - zero * sum(w)`. The
    totals lie just before the panel, in the type of the sums, and take the room of some of its steps.
    """

    depth: Dim
    columns: Dim
    width: int
    lanes: int  # columns in one vector of sums
    strides: tuple[Dim, Dim] | None = None  # of steps and columns, for a matrix that is read in place and not packed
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
        """The steps whose room the totals take."""
        return self.dot.accumulator.bits // self.dot.right.bits if self.dot and self.has_totals else 0

    @property
    def count(self) -> int:
        """The panels in one matrix."""
        return ceil_div(self.columns, self.width)

    @property
    def size(self) -> int:
        """The elements in one packed matrix. The last panel is padded to whole vectors, not to the full width."""
        return (self.padded_depth + self.total_steps) * round_up(self.columns, self.lanes)

    def offset(self, matrix: Index, panel: Span | MaskedSpan) -> Expr:
        """Return where the panel with those columns starts."""
        totals = self.total_steps * round_up(panel.size, self.lanes)
        return panel.start * (self.padded_depth + self.total_steps) + matrix * self.size + totals

    def totals(self, panel: Pointer, width: int, column: Index) -> Pointer:
        """Return where a panel of that width has the total of a column."""
        assert self.dot
        return Pointer((panel + -self.total_steps * width).address, self.dot.accumulator) + column

    def centring(self, panel: Pointer, columns: int, zero: Expr) -> list[Expr]:
        """Return what takes the zero point out of the sums, for each vector of a panel with that many columns."""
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
        """Read one vector of a panel from a matrix that is not packed, and has these strides of steps and columns.

        Where `word` has too few steps, or `columns` too few for a vector, the rest is zeros.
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
        """Pack one panel at run time, from a matrix that has these strides of steps and columns."""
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


class PrefetchSlot(NamedTuple):
    """The tiles that use one panel share the work of prefetching. This tile does part `number` of `of`."""

    number: Expr
    of: Dim
    near: bool = False  # whether a few tiles fetch just ahead of their sums, even from a far cache


class Blocks:
    """Cuts `extent` rows into tiles of `tile` rows, and shares the tiles evenly among blocks of about `size` rows."""

    def __init__(self, extent: Dim, tile: int, size: int) -> None:
        self.extent = extent
        self.tile = tile
        self.tiles = ceil_div(extent, tile)
        self.count = ceil_div(extent, max(size, tile))
        if is_open(extent):  # a number, so that a block's scratch has fixed strides
            self.most_rows = round_up(size, tile)
        else:
            self.most_rows = min(ceil_div(self.tiles, self.count) * tile, extent)

    def first_tile(self, block: Expr) -> Expr:
        return block * self.tiles // self.count

    def rows(self, block: Expr) -> tuple[Expr, Expr]:
        """Return the block's first row, and the row after its last."""
        first = self.first_tile(block) * self.tile
        end = minimum(self.first_tile(block + 1) * self.tile, self.extent)
        return first, end

    def each_tile(
        self, k: KernelBuilder, block: Expr, tails: Sequence[int] | None = None
    ) -> Iterator[tuple[Span, PrefetchSlot]]:
        """Loop over the block's tiles. Yield the rows of each, and its part of the block's prefetching.

        `tails` are the heights of the tiles that finish an open extent, as for `k.tiles`.
        """
        first = k.let(self.first_tile(block), "first")
        end = k.let(self.first_tile(block + 1), "end")
        for rows in k.tiles(self.extent, self.tile, first, end, "rows", tails):
            yield rows, self._slot(rows.start // self.tile - first)

    def even_tiles(self, k: KernelBuilder, block: Expr) -> Iterator[tuple[Span, PrefetchSlot]]:
        """Like `each_tile`, with more code for an open extent, so that a few rows are as fast as with a fixed one.

        The rows after the last whole tile are one more tile, with a version for each height up to `ENOUGH_ROWS`. More
        rows than that are cut evenly: 9 become 4 and 5. Short tiles are slow, since each reads the whole panel.
        """
        if not is_open(self.extent) or self.tile == 1:
            yield from self.each_tile(k, block)
            return
        first = k.let(self.first_tile(block), "first")
        end = k.let(self.first_tile(block + 1), "end")
        whole_tiles, left = divmod(self.extent, self.tile)
        tails = ceil_div(left, ENOUGH_ROWS)
        sharing = greatest((whole_tiles + tails) // self.count, 1)
        for number in k.loop(minimum(end, whole_tiles), first, "rows"):
            yield Span(number * self.tile, self.tile), PrefetchSlot(number - first, sharing)
        with k.when(end > whole_tiles):
            for number in k.loop(tails, name="tail"):
                start = k.let(number * left // greatest(tails, 1), "start")
                height = k.let((number + 1) * left // greatest(tails, 1) - start, "height")
                slot = PrefetchSlot(whole_tiles + number - first, sharing)
                for size in range(1, min(ENOUGH_ROWS, self.tile - 1) + 1):
                    with k.when(equal(height, size)):
                        yield Span(whole_tiles * self.tile + start, size), slot

    def overlapping_tiles(self, k: KernelBuilder, block: Expr) -> Iterator[tuple[Span, PrefetchSlot]]:
        """Like `each_tile`, with less code for an open extent: its last tile is moved back, and repeats some rows.

        Only an extent that is shorter than one tile has a second version, for single rows.
        """
        if not is_open(self.extent):
            yield from self.each_tile(k, block)
            return
        first = k.let(self.first_tile(block), "first")
        has_whole_tile = constant(self.extent) >= self.tile
        with k.when(has_whole_tile):
            for number in k.loop(self.first_tile(block + 1), first, "rows"):
                start = k.let(maximum(minimum(number * self.tile, self.extent - self.tile), 0), "row")
                yield Span(start, self.tile), self._slot(number - first)
        with k.when(~has_whole_tile):
            for row in k.loop(self.extent, name="row"):
                yield Span(row, 1), PrefetchSlot(row, self.tile)

    def _slot(self, tile_in_block: Expr) -> PrefetchSlot:
        return PrefetchSlot(tile_in_block, greatest(self.tiles // self.count, 1))


def block_sizes(extent: int, least: int, most: int = 1 << 30) -> list[int]:
    """Return the sizes that cut `extent` into 1, 2, 4, 6, 8, 12, 16... blocks, which threads can share evenly."""
    counts = {1} | {factor << power for factor in (2, 6) for power in range(extent.bit_length())}
    sizes = sorted({ceil_div(extent, count) for count in counts})
    return [size for size in sizes if least <= size <= most] or sizes[-1:]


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


# Its code


def prefetch_streams(target: Target | None, elements: int, slot: PrefetchSlot, dtype: DType = FLOAT32) -> int:
    """Return in how many parts, side by side, the next panel is prefetched. One turn of a tile reads `elements`."""
    if target is None or not target.has_far_cache:
        return 1
    return min(_FAR_STREAMS, ceil_div(elements, slot.of * line_elements(dtype)))


class PrefetchRange(NamedTuple):
    """Memory that a tile prefetches, a little at each step of its sum."""

    start: Pointer
    size: Dim  # elements


class _PrefetchStream(NamedTuple):
    """Prefetches that move through memory by `advance` elements in each turn of a sum."""

    start: Pointer
    advance: Dim
    turn_steps: int

    def emit(self, k: KernelBuilder, steps: Span) -> None:
        """Prefetch the share of some steps, which are one turn or the rest after the last."""
        start = self.start + steps.start // self.turn_steps * self.advance
        line = line_elements(start.dtype)
        if not is_open(self.advance):
            for distance in range(0, self.advance * steps.size // self.turn_steps, line):
                k.prefetch(start + distance)
        elif steps.size == self.turn_steps:
            k.prefetch(start)
            for number in k.loop(ceil_div(self.advance, line), 1, "line"):
                k.prefetch(start + number * line)


class _OpenPrefetches:
    """The prefetches of weights for a panel that an open number of tiles share.

    A few tiles cannot hide the wait for memory. The first does best to fetch just ahead of its own sums, and the
    others share the next panel, in order. For more tiles, the next panel is cut into as many parts as one turn reads
    cache lines, and each tile takes some. Either way a turn pays only for a few branches that always go the same way.

    Most far caches reach their bandwidth only on several pages at once. There, even a single tile fetches by parts,
    unless its slot is `near`.
    """

    def __init__(self, sums: "Sums", slot: PrefetchSlot, weights: Pointer, first: Index, turn_steps: int) -> None:
        """`weights` is where the panel has step `first`."""
        panel_size = sums.depth * sums.width
        self.turn_steps = turn_steps
        self.turn_size = turn_steps * sums.width
        self.line = line_elements(weights.dtype)
        self.parts = ceil_div(self.turn_size, self.line)
        self.part_size = panel_size // self.parts
        self.few_tiles = 0 if sums.target and sums.target.has_far_cache and not slot.near else _FEW_TILES
        self.has_few_tiles = constant(slot.of) <= self.few_tiles
        self.taken = constant(ceil_div(self.parts, slot.of))
        is_first = slot.number < 1
        shares = greatest(slot.of - 1, 2)  # a second tile alone would wait for a whole panel
        share_of_next = panel_size + (slot.number - 1) * (panel_size // shares)
        self.near = sums.k.pin(weights + where(is_first, _NEAR_LINES * self.line, share_of_next), "ahead")
        self.near_advance = sums.k.let(where(is_first, self.turn_size, self.turn_size // shares), "advance")
        progress = minimum(slot.number * self.taken, self.parts) * self.part_size + first * sums.width // self.parts
        self.first_part = sums.k.pin(sums.panel + panel_size + progress, "ahead")

    def emit(self, k: KernelBuilder, steps: Span) -> None:
        if steps.size < self.turn_steps:
            return
        turn = steps.start // self.turn_steps
        with k.when(self.has_few_tiles):
            for distance in range(0, self.turn_size, self.line):
                k.prefetch(self.near + turn * self.near_advance + distance)
        start = self.first_part + turn * ceil_div(self.turn_size, self.parts)
        counts = {1} | {ceil_div(self.parts, tiles) for tiles in range(self.few_tiles + 1, self.parts)}
        with k.when(~self.has_few_tiles), ExitStack() as branches:
            k.prefetch(start)
            for fewer, more in pairwise(sorted(counts)):
                branches.enter_context(k.when(self.taken > fewer))
                for part in range(fewer, more):
                    k.prefetch(start + part * self.part_size)


Reader: TypeAlias = Callable[[Expr, int], Expr]  # it loads the vector of weights at a step and a column


class Sums:
    """The accumulators of one tile, which start at zero. Call `accumulate` to add to them, and then read `results`."""

    def __init__(
        self,
        k: KernelBuilder,
        shape: tuple[int, int],
        panel: Pointer,
        panels: Panels,
        turn: PrefetchSlot | None,
        target: Target | None = None,
        wanted: Sequence[PrefetchRange] = (),
        active: Expr | None = None,
        steps_ahead: int = 0,
        copy: Pointer | None = None,
        read: Reader | None = None,
        has_whole_words: bool = False,
    ) -> None:
        """`shape` is the tile's rows and columns, and `panel` the start of its weights.

        Given a slot as `turn`, the tile prefetches its part of the next panel, so that memory is never idle.
        Given the `target`, it multiplies by lane where that is possible. It also prefetches the `wanted` ranges.
        A panel that is read in place may be one masked vector, with `active` columns. Its rows are prefetched
        `steps_ahead` of the sum. A packed panel of a narrower type is widened, and stored in `copy` if that is given.
        Weights that lie in no such panel are loaded by `read`. If the inputs `has_whole_words`, the steps of each word
        lie side by side, as in a panel, and their stride only tells where each word starts.
        """
        self.k = k
        self.panel = panel
        self.panels = panels
        self.depth = panels.padded_depth
        self.strides = panels.strides
        self.slot = turn
        self.target = target
        self.wanted = wanted
        self.active = active
        self.steps_ahead = steps_ahead
        self.copy = copy
        self.read = read
        self.has_whole_words = has_whole_words
        self.dot = panels.dot or (target.dot(FLOAT32) if target else MULTIPLY_THEN_ADD)
        self.lanes = panels.lanes
        rows, self.columns = shape
        self.width = round_up(self.columns, self.lanes)
        vectors = self.width // self.lanes
        self.by_lane = target is not None and holds_inputs(target, rows, vectors, self.dot)
        # A conversion that changes the inputs' values has to wait for `centre`, which makes up for it.
        self._inputs_as = None if input_offset(self.dot) else self.dot.inputs_as
        zero = with_lanes(constant(0, self.dot.accumulator), self.lanes)
        self.registers = [[k.register(zero) for _ in range(vectors)] for _ in range(rows)]

    def centre(self, zero: Expr) -> None:
        """Start the sums so that they come out as if `zero` had been taken from every input. All steps must follow."""
        self.start_from([self.k.let(vector) for vector in self.panels.centring(self.panel, self.columns, zero)])

    def centre_rows(self, zeros: Sequence[Expr]) -> None:
        """Like `centre`, with a zero point for each row."""
        self._inputs_as = self.dot.inputs_as
        for registers, zero in zip(self.registers, zeros, strict=True):
            for register, vector in zip(registers, self.panels.centring(self.panel, self.columns, zero)):
                self.k.assign(register, vector)

    def start_from(self, vectors: Sequence[Expr]) -> None:
        """Like `centre`, given what `Panels.centring` returns, to which anything may have been added."""
        self._inputs_as = self.dot.inputs_as
        for registers in self.registers:
            for register, vector in zip(registers, vectors, strict=True):
                self.k.assign(register, vector)

    def accumulate(
        self,
        rows: Sequence[Pointer],
        steps: Index,
        stride: Dim,
        first: Index,
        unroll: int,
        each_turn: Callable[[Span], None] | None = None,
    ) -> None:
        """Add `steps` products to each sum, with `unroll` words of each row in one turn of the loop.

        The inputs of a row start at its pointer in `rows`, and lie `stride` apart. The weights start at step `first`
        of the panel, which must be the start of a word. If the steps end inside a word, its other weights must be zero.
        `each_turn` is given the steps of each whole turn, and may add prefetches to it.
        """
        if self.dot.burst:
            self._accumulate_in_bursts(rows, steps, stride, first, unroll, each_turn)
            return
        if not self._inputs_as or self.dot.by_lane or rows[0].dtype == self._inputs_as:
            self._accumulate(rows, steps, stride, first, unroll, each_turn)
            return
        for piece, copies in widened_pieces(self.k, rows, steps, stride, self.dot, self.lanes):
            in_piece = each_turn and (lambda span: each_turn(Span(piece.start + span.start, span.size)))
            self._accumulate(copies, piece.size, 1, first + piece.start, unroll, in_piece)

    def _accumulate_in_bursts(
        self,
        rows: Sequence[Pointer],
        steps: Index,
        stride: Dim,
        first: Index,
        unroll: int,
        each_turn: Callable[[Span], None] | None,
    ) -> None:
        totals = self.registers
        for piece, halves in bursts(self.k, totals, steps, self.dot):
            self.registers = halves
            in_piece = each_turn and (lambda span: each_turn(Span(piece.start + span.start, span.size)))
            starts = [row + piece.start * stride for row in rows]
            self._accumulate(starts, piece.size, stride, first + piece.start, unroll, in_piece)
        self.registers = totals

    def _accumulate(
        self,
        rows: Sequence[Pointer],
        steps: Index,
        stride: Dim,
        first: Index,
        unroll: int,
        each_turn: Callable[[Span], None] | None,
    ) -> None:
        k = self.k
        products = self.dot.products
        assert self.copy is None or first == 0
        step_stride = self.strides[0] if self.strides else self.width
        weights = k.pin(self.panel + first * step_stride, "weights")
        rows = pinned_together(k, rows) if self.by_lane else [k.pin(row, "row") for row in rows]
        turn_steps = self._words_a_turn(steps, unroll) * products
        streams = list(self._prefetch_streams(weights, first, turn_steps))
        paired = PairedRows(k, self.registers) if self.dot.rows_at_once > 1 else None

        tails = range(min(products, turn_steps - 1), 0, -1)  # single words, and then a part of one
        for span in k.tiles(steps, turn_steps, name="step", tails=tails):
            for stream in streams:
                stream.emit(k, span)
            if each_turn and span.size == turn_steps:
                each_turn(span)
            for step in span.indices() if self.steps_ahead else ():
                for column in range(0, self.width, line_elements(weights.dtype)):
                    k.prefetch(weights + (step + self.steps_ahead) * step_stride + column)
            words = [Span(span.start + at, min(products, span.size - at)) for at in range(0, span.size, products)]
            offsets = [word.start * stride for word in words]
            inputs = [[row + offset for row in rows] for offset in offsets]
            is_contiguous = products == 1 or (stride == 1 and span.size % products == 0)
            if paired:
                for word, places in zip(words, inputs):
                    paired.add(
                        [self._word(at, word.size, stride) for at in places], self._weights(weights, first, word)
                    )
            elif self.by_lane and is_contiguous:
                for word, held in zip(words, scalars_by_lane(k, inputs, self.lanes, products, self._converted)):
                    add_by_column(k, self.registers, held, self._weights(weights, first, word), expr.dot)
            else:
                for word, places in zip(words, inputs):
                    self._add_by_row(places, word.size, stride, list(self._weights(weights, first, word)))
        if paired:
            paired.finish()

    def _words_a_turn(self, steps: Index, unroll: int) -> int:
        words = static((constant(steps) + self.dot.products - 1) // self.dot.products)
        count = unroll
        if words is not None and words < 2 * unroll:  # a loop of one turn and a bit is not worth having
            count = words
        if self.by_lane:  # in a longer turn, LLVM loads the next inputs early and spills the sums
            return min(count, self.lanes)
        if self._inputs_as:
            return min(count, _WIDENED_WORDS)
        return count

    def _prefetch_streams(
        self, weights: Pointer, first: Index, turn_steps: int
    ) -> Iterator[_PrefetchStream | _OpenPrefetches]:
        """Yield the streams of prefetches, as they stand at step `first`."""
        k = self.k
        depth = self.depth
        panel_size = depth * self.width
        turn_size = turn_steps * self.width
        if self.slot and is_open(self.slot.of):
            yield _OpenPrefetches(self, self.slot, weights, first, turn_steps)
        elif self.slot:
            streams = prefetch_streams(self.target, turn_size, self.slot, self.panel.dtype)
            # All the tiles and their streams share one panel, so each stream moves that much slower than the sum.
            slowdown = self.slot.of * streams
            progress = (self.slot.number * depth + first) * self.width // slowdown
            ahead = k.pin(self.panel + panel_size + progress, "ahead")
            for stream in range(streams):
                yield _PrefetchStream(ahead + stream * panel_size // streams, ceil_div(turn_size, slowdown), turn_steps)
        for start, size in self.wanted:
            ahead = k.pin(start + first * size // depth, "ahead")
            yield _PrefetchStream(ahead, ceil_div(turn_steps * size, depth), turn_steps)

    def _weights(self, start: Pointer, first: Index, word: Span) -> Iterator[Expr]:
        """Load the weights for one word of steps. Each vector of columns is loaded only when it is asked for."""
        products = self.dot.products
        for column in range(0, self.width, self.lanes):
            if self.read:
                vector = self.read(first + word.start, column)
            elif self.strides is None:
                vector = (start + word.start * self.width + column * products).load(self.lanes * products)
                if vector.dtype.is_float and vector.dtype.bits < self.dot.right.bits:
                    vector = self.k.let(widen(vector), "w")
                if self.copy is not None:
                    self.k.store(self.copy + word.start * self.width + column, vector)
            else:
                columns = MaskedSpan(constant(column), min(self.lanes, self.columns - column), self.active)
                vector = self.panels.gather(start, self.strides, word, columns)
            yield self.k.let(cast(vector, self._inputs_as or vector.dtype), "w")

    def _converted(self, inputs: Expr) -> Expr:
        return converted(inputs, self._inputs_as) if self._inputs_as else inputs

    def _word(self, place: Pointer, steps: int, stride: Dim) -> Expr:
        """Load some steps of one row, with zeros to fill a word."""
        word = place.load(steps, stride if steps > 1 and not self.has_whole_words else 1)
        return self._converted(filled(word, self.dot.products, constant(0, word.dtype)))

    def _add_by_row(self, places: Sequence[Pointer], steps: int, stride: Dim, weights: Sequence[Expr]) -> None:
        """Broadcast one word of each row in turn, and multiply it by every vector of weights."""
        for place, registers in zip(places, self.registers, strict=True):
            inputs = self.k.let(repeated(self._word(place, steps, stride), self.lanes), "x")
            for register, vector in zip(registers, weights):
                self.k.assign(register, expr.dot(inputs, vector, register))

    def scale(self, row_scales: Sequence[Expr], column_scales: Pointer) -> None:
        """Turn the sums into float32, and multiply each by the scales of its column and its row.

        The column's comes first. Rows may have any size, and a huge one then overflows only if its result does.
        """
        k = self.k
        by_column = [k.let((column_scales + at).load(self.lanes)) for at in range(0, self.width, self.lanes)]
        for registers, row_scale in zip(self.registers, row_scales, strict=True):
            by_row = k.let(row_scale, "scale")
            registers[:] = [k.register(cast(x, FLOAT32) * scale * by_row) for x, scale in zip(registers, by_column)]

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        """Yield each vector of one row's sums, without its padding, and the column at which it starts."""
        for column, register in zip(range(0, self.width, self.lanes), self.registers[number]):
            yield column, with_lanes(register, min(self.lanes, self.columns - column))

    def results(self, rows: Sequence[Sequence[Expr]], first: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
        """Return what `Operands.finish` takes, given the index of each row in the output and the first column."""
        return [
            (vector, (*index, first + column))
            for number, index in enumerate(rows)
            for column, vector in self.row(number)
        ]
