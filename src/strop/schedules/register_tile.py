"""The register-tile routine behind every product: convolutions, Winograd and matrices.

A tile is some rows (pixels) by some vectors of columns (output channels), summed in registers.
Each step of the sum loads one row of a packed weight panel and broadcasts one input for each row:

    for step in range(depth):
        for row in rows:
            sums[row] += broadcast(inputs[row][step]) * panel[step]
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FLOAT, Expr, Index, constant, fma, minimum, with_lanes
from strop.ir.loops import Array, Pointer, View, ceil_div, round_up
from strop.schedules import cost
from strop.schedules.template import Workload
from strop.targets import Target

LINE = 16  # floats in a cache line
_MOST_ROWS = 14
_ENOUGH_ROWS = 8  # to hide the latency of a multiplication; more streams of input start to meet in the cache
_MOST_VECTORS = 8


class RegisterTile(NamedTuple):
    rows: int
    vectors: int


def register_tiles(target: Target, rows: int, columns: int) -> list[RegisterTile]:
    """The tiles worth trying for a product with that many rows and columns."""
    spare = target.registers - (1 if target.has_fma else 2)  # one holds the broadcast input
    needed = ceil_div(columns, target.lanes)
    tiles = set()
    for vectors in range(1, min(needed, _MOST_VECTORS) + 1):
        most = min(spare // vectors - 1 if rows > 1 else 1, _MOST_ROWS, rows)
        if most:
            even = ceil_div(rows, ceil_div(rows, most))
            tiles |= {RegisterTile(count, vectors) for count in (most, even, max(most * 5 // 6, 1))}
            tiles.add(RegisterTile(min(most, _ENOUGH_ROWS), vectors))
    fullest = max(tile.rows * tile.vectors for tile in tiles)
    return sorted((tile for tile in tiles if tile.rows * tile.vectors >= 0.6 * fullest), key=lambda t: t[::-1])


def product_cycles(tile: RegisterTile, target: Target, rows: int, columns: int, depth: int, unroll: int) -> float:
    """Multiplying rows x depth by depth x columns from the first-level cache, narrow tiles included."""
    cycles = 0.0
    whole_rows, last_rows = divmod(rows, tile.rows)
    whole_panels, last_vectors = divmod(ceil_div(columns, target.lanes), tile.vectors)
    for height, down in ((tile.rows, whole_rows), (last_rows, last_rows > 0)):
        for width, across in ((tile.vectors, whole_panels), (last_vectors, last_vectors > 0)):
            loads = height + width
            step = max(height * width / cost.FMA_PER_CYCLE, loads / 1.8, cost.FMA_LATENCY * 1.1)
            step *= 1 + 0.06 * max(height - _ENOUGH_ROWS, 0) * (width == 1)
            step *= 1.03 if width > 2 * height > 2 else 1  # the panel streams through as fast as the cache delivers
            cycles += down * across * (depth * (step + 0.02 * loads + 0.2 / unroll) + 10 + height)
    return cycles


@dataclass(frozen=True)
class Panels:
    """Matrices of depth x columns, stored as panels of `width` columns in the order of their use."""

    depth: int
    columns: int
    width: int
    lanes: int
    strides: tuple[int, int] | None = None  # of rows and columns, for a matrix that is read in place instead

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def size(self) -> int:
        """Floats in one matrix. The last panel is padded to whole vectors only."""
        return self.depth * round_up(self.columns, self.lanes)

    def offset(self, matrix: Index, panel: Span) -> Expr:
        return panel.start * self.depth + matrix * self.size

    def split(self, matrices: Array) -> list[Array]:
        """(matrices, depth, columns) as whole panels and the last one, each (matrices, n, depth, width)."""
        count, whole = len(matrices), self.columns // self.width
        edge = whole * self.width
        first = matrices[:, :, :edge].reshape(count, -1, whole, self.width) if whole else None
        last = np.pad(matrices[:, None, :, edge:], [(0, 0)] * 3 + [(0, -self.columns % self.lanes)])
        return [last] if first is None else [first.transpose(0, 2, 1, 3), last]

    def pack(self, matrices: Array) -> Array:
        parts = [part.reshape(len(matrices), -1) for part in self.split(matrices) if part.size]
        return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, axis=1)


class Blocks:
    """`extent` rows in tiles of `tile`, dealt evenly into blocks of about `size` rows."""

    def __init__(self, extent: int, tile: int, size: int) -> None:
        self.extent, self.tile, self.tiles = extent, tile, ceil_div(extent, tile)
        self.count = min(ceil_div(extent, size), self.tiles)
        self.most_rows = min(ceil_div(self.tiles, self.count) * tile, extent)

    def first_tile(self, block: Expr) -> Expr:
        return block * self.tiles // self.count

    def rows(self, block: Expr) -> tuple[Expr, Expr]:
        """The block's first row, and the end of its rows."""
        return self.first_tile(block) * self.tile, minimum(self.first_tile(block + 1) * self.tile, self.extent)

    def each_tile(self, k: KernelBuilder, block: Expr) -> Iterator[tuple[Span, "Turn"]]:
        first, end = k.let(self.first_tile(block), "first"), k.let(self.first_tile(block + 1), "end")
        for span in k.tiles(self.extent, self.tile, first, end, "rows"):
            yield span, Turn(span.start // self.tile - first, self.tiles // self.count)


def product_traits(
    workload: Workload, tile: RegisterTile, blocks: Blocks, depth: int, columns: int
) -> dict[str, float]:
    target, width = workload.target, tile.vectors * workload.target.lanes
    return {
        "accumulators": tile.rows * tile.vectors,
        "row_fill": blocks.extent / (blocks.tiles * tile.rows),
        "column_fill": columns / round_up(columns, width),
        "blocks_a_thread": blocks.count / workload.threads,
        "tiles_a_block": blocks.tiles / blocks.count,
        "panel_in_l1": 4 * depth * width / target.l1_bytes,
        "block_in_l2": 4 * blocks.most_rows * (depth + columns) / target.l2_bytes,
        "weights_in_l2": 4 * depth * columns / target.l2_bytes,
    }


def block_sizes(extent: int, least: int, most: int = 1 << 30) -> list[int]:
    """Sizes that cut `extent` into 1, 2, 4, 6, 8, 12, 16... blocks, which threads can share evenly."""
    counts = {1} | {factor << power for factor in (2, 6) for power in range(extent.bit_length())}
    sizes = sorted({ceil_div(extent, count) for count in counts})
    return [size for size in sizes if least <= size <= most] or sizes[-1:]


def stacked_matrices(
    k: KernelBuilder, name: str, count: int, rows: int, columns: int, groups: int | None = None
) -> View:
    """Scratch indexed by (group, matrix, row, column): shared by all `groups`, or else a thread's own."""
    row = round_up(columns, LINE) if columns > LINE else columns
    row += LINE * (row % (8 * LINE) == 0)  # a tile's rows would meet in a few of the cache's sets
    plane = (ceil_div(rows * row, LINE) | 1) * LINE  # an odd number of lines spreads the matrices likewise
    start = k.scratch(name, (groups or 1) * count * plane, "shared" if groups else "private")
    return View(start, (groups or 1, count, rows, columns), (count * plane if groups else 0, plane, row, 1))


class Turn(NamedTuple):
    """Which of the tiles that use a weight panel, one after another, this one is."""

    number: Expr
    of: int


class Sums:
    """One tile's accumulators, starting at zero, and the panel of `depth` rows that they read."""

    def __init__(
        self, k: KernelBuilder, shape: tuple[int, int], panel: Pointer, panels: Panels, turn: Turn | None
    ) -> None:
        """Given a `turn`, the tile prefetches its share of the next panel, so that memory never idles."""
        self.k, self.panel, self.depth, self.lanes, self.turn = k, panel, panels.depth, panels.lanes, turn
        rows, self.columns = shape
        self.width, self.strides = round_up(self.columns, self.lanes), panels.strides
        zero = with_lanes(constant(0, FLOAT), self.lanes)
        self.registers = [[k.register(zero) for _ in range(self.width // self.lanes)] for _ in range(rows)]

    def accumulate(self, rows: Sequence[Pointer], steps: int, stride: int, first: Index, unroll: int) -> None:
        """Add `steps` products: inputs `stride` apart in each row, by the panel's rows from `first`."""
        k, (down, across) = self.k, self.strides or (self.width, 1)
        weights = k.pin(self.panel + first * down, "weights")
        rows = [k.pin(row, "row") for row in rows]
        readable = self.columns if self.strides else self.width

        def vector(start: Pointer, column: int) -> Expr:
            return with_lanes((start + column * across).load(min(self.lanes, readable - column), across), self.lanes)

        if self.turn:
            progress = (self.turn.number * self.depth + first) * self.width // self.turn.of
            ahead = k.pin(self.panel + self.depth * self.width + progress, "ahead")
        unroll = steps if steps < 2 * unroll else unroll
        for span in k.tiles(steps, unroll, name="step"):
            if self.turn:
                share = ceil_div(unroll * self.width, self.turn.of)
                for line in range(0, share * span.size // unroll, LINE):
                    k.prefetch(ahead + span.start // unroll * share + line)
            for step in span.indices():
                vectors = [k.let(vector(weights + step * down, at), "w") for at in range(0, self.width, self.lanes)]
                for row, registers in zip(rows, self.registers, strict=True):
                    value = k.let(with_lanes((row + step * stride).load(), self.lanes), "x")
                    for register, factor in zip(registers, vectors):
                        k.assign(register, fma(value, factor, register))

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        """Each vector of one row's results, without padding, and the column at which it starts."""
        for column, register in zip(range(0, self.width, self.lanes), self.registers[number]):
            yield column, with_lanes(register, min(self.lanes, self.columns - column))

    def results(self, rows: Sequence[Sequence[Expr]], first: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
        """Each vector and its index, given the index of each row and the first column."""
        return [(value, (*row, first + column)) for at, row in enumerate(rows) for column, value in self.row(at)]
