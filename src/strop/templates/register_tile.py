"""The register-tile routine behind every product: convolutions, Winograd and matrices.

A tile is some rows (pixels) by some vectors of columns (output channels), summed in registers.
Each step of the sum loads one row of a packed weight panel and broadcasts one input for each row:

    for step in range(depth):
        for row in rows:
            sums[row] += broadcast(inputs[row][step]) * panel[step]

Where a multiply-add can pick a lane, nothing is broadcast. The inputs stay in registers, several steps of a row
in each, and the panel passes by them one vector at a time:

    for steps in range(0, depth, lanes):
        held = [inputs[row][steps : steps + lanes] for row in rows]
        for lane in range(lanes):
            for vector in vectors:
                for row in rows:
                    sums[row][vector] += held[row][lane] * panel[steps + lane][vector]
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, constant, fma, minimum, with_lanes
from strop.ir.loops import Array, Pointer, View, ceil_div, round_up
from strop.targets import Target
from strop.templates import cost
from strop.templates.scalars import add_by_column, pinned_together, scalars_by_lane
from strop.templates.template import Workload

LINE = 16  # floats in a cache line
_MOST_ROWS = 14
_ENOUGH_ROWS = 8  # to hide the latency of a multiplication; more streams of input start to meet in the cache
_POINTERS = 10  # rows whose addresses stay in registers on x86-64; only there are wide tiles taller
_MOST_VECTORS = 8
_FAR_STREAMS = 8  # pages that are fetched side by side; one at a time leaves a quarter of the bandwidth unused
_PASSING = 2  # registers for the panel's vectors, so that one loads while the other is in use


class RegisterTile(NamedTuple):
    rows: int
    vectors: int


def _most_rows(target: Target, vectors: int) -> int:
    """Of a tile that fits in the registers together with its operands."""
    if target.has_lane_fma:
        return (target.registers - _PASSING) // (vectors + 1)  # each row holds its inputs too
    spare = target.registers - (1 if target.has_fma else 2)  # one holds the broadcast input
    if target.registers > 16:  # LLVM loads the next step's operands early, and there are registers enough to let it
        spare -= _PASSING
    return spare // vectors - 1


def holds_inputs(target: Target, rows: int, vectors: int) -> bool:
    """Whether a tile multiplies by lane. A stored or a user's schedule may have one that is too large for that."""
    return target.has_lane_fma and rows <= _most_rows(target, vectors)


def register_tiles(target: Target, rows: int, columns: int) -> list[RegisterTile]:
    """The tiles worth trying for a product with that many rows and columns."""
    needed = ceil_div(columns, target.lanes)
    tiles = set()
    for vectors in range(1, min(needed, _MOST_VECTORS) + 1):
        most = min(_most_rows(target, vectors) if rows > 1 else 1, _MOST_ROWS, rows)
        if most:
            even = ceil_div(rows, ceil_div(rows, most))
            tiles |= {RegisterTile(count, vectors) for count in (most, even, max(most * 5 // 6, 1))}
            tiles.add(RegisterTile(min(most, _ENOUGH_ROWS), vectors))
    fullest = max(tile.rows * tile.vectors for tile in tiles)
    return sorted((tile for tile in tiles if tile.rows * tile.vectors >= 0.6 * fullest), key=lambda t: t[::-1])


def product_cycles(tile: RegisterTile, target: Target, rows: int, columns: int, depth: int, unroll: int) -> float:
    """Multiplying rows x depth by depth x columns from the first-level cache, narrow tiles included."""
    cycles, load_cycles = 0.0, 0.02 if target.has_memory_operands else 0.06  # a load stalls a small, in-order core
    whole_rows, last_rows = divmod(rows, tile.rows)
    whole_panels, last_vectors = divmod(ceil_div(columns, target.lanes), tile.vectors)
    for height, down in ((tile.rows, whole_rows), (last_rows, last_rows > 0)):
        for width, across in ((tile.vectors, whole_panels), (last_vectors, last_vectors > 0)):
            loads = height / (min(unroll, target.lanes) if holds_inputs(target, height, width) else 1) + width
            step = max(height * width / cost.FMA_PER_CYCLE, loads / 1.8, cost.FMA_LATENCY * 1.1)
            step *= 1 + 0.06 * max(height - _ENOUGH_ROWS, 0) * (width == 1)
            step *= 1.03 if width > 2 * height > 2 else 1  # the panel streams through as fast as the cache delivers
            step *= 1 + 0.01 * max(height - _POINTERS, 0) * (width > 1)
            cycles += down * across * (depth * (step + load_cycles * loads + 0.2 / unroll) + 10 + height)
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


def prefetch_streams(target: Target | None, floats: int, turn: Turn) -> int:
    """The parts of the next panel that are fetched side by side, by tiles that each use `floats` at a time."""
    return min(_FAR_STREAMS, ceil_div(floats, turn.of * LINE)) if target and target.has_far_cache else 1


class Wanted(NamedTuple):
    """Memory that a tile prefetches, a little at each step of its sum."""

    start: Pointer
    floats: int


class Sums:
    """One tile's accumulators, starting at zero, and the panel of `depth` rows that they read."""

    def __init__(
        self,
        k: KernelBuilder,
        shape: tuple[int, int],
        panel: Pointer,
        panels: Panels,
        turn: Turn | None,
        target: Target | None = None,
        wanted: Sequence[Wanted] = (),
    ) -> None:
        """Given a `turn`, the tile prefetches its share of the next panel, so that memory never idles.

        Given the `target`, it multiplies by lane where that is possible.
        """
        self.k, self.panel, self.depth, self.lanes, self.turn = k, panel, panels.depth, panels.lanes, turn
        self.target, self.wanted = target, wanted
        rows, self.columns = shape
        self.width, self.strides = round_up(self.columns, self.lanes), panels.strides
        self.by_lane = target is not None and holds_inputs(target, rows, self.width // self.lanes)
        zero = with_lanes(constant(0, FLOAT32), self.lanes)
        self.registers = [[k.register(zero) for _ in range(self.width // self.lanes)] for _ in range(rows)]

    def accumulate(self, rows: Sequence[Pointer], steps: int, stride: int, first: Index, unroll: int) -> None:
        """Add `steps` products: inputs `stride` apart in each row, by the panel's rows from `first`."""
        k, (down, across) = self.k, self.strides or (self.width, 1)
        weights = k.pin(self.panel + first * down, "weights")
        rows = pinned_together(k, rows) if self.by_lane else [k.pin(row, "row") for row in rows]
        readable = self.columns if self.strides else self.width

        def vector(start: Pointer, column: int) -> Expr:
            return with_lanes((start + column * across).load(min(self.lanes, readable - column), across), self.lanes)

        unroll = steps if steps < 2 * unroll else unroll
        if self.by_lane:  # in a longer turn, LLVM loads the next inputs early and spills the sums
            unroll = min(unroll, self.lanes)
        streams = list(self._streams(first, unroll))
        for span in k.tiles(steps, unroll, name="step"):
            for ahead, share in streams:
                for line in range(0, share * span.size // unroll, LINE):
                    k.prefetch(ahead + span.start // unroll * share + line)
            inputs = scalars_by_lane(k, [[row + step * stride for row in rows] for step in span.indices()], self.lanes)
            for step in span.indices():
                factors = (k.let(vector(weights + step * down, at), "w") for at in range(0, self.width, self.lanes))
                if self.by_lane:
                    add_by_column(k, self.registers, next(inputs), factors)
                else:
                    self._add_by_row([row + step * stride for row in rows], list(factors))

    def _streams(self, first: Index, unroll: int) -> Iterator[tuple[Pointer, int]]:
        """Where each stream of prefetches stands at step `first`, and the floats that it takes in `unroll` steps."""
        if self.turn:
            size, (number, turns) = self.depth * self.width, self.turn
            count = prefetch_streams(self.target, unroll * self.width, self.turn)
            progress = (number * self.depth + first) * self.width // (turns * count)
            ahead = self.k.pin(self.panel + size + progress, "ahead")
            for stream in range(count):
                yield ahead + stream * size // count, ceil_div(unroll * self.width, turns * count)
        for start, floats in self.wanted:
            yield self.k.pin(start + first * floats // self.depth, "ahead"), ceil_div(unroll * floats, self.depth)

    def _add_by_row(self, inputs: Sequence[Pointer], factors: Sequence[Expr]) -> None:
        for place, registers in zip(inputs, self.registers, strict=True):
            value = self.k.let(with_lanes(place.load(), self.lanes), "x")
            for register, factor in zip(registers, factors):
                self.k.assign(register, fma(value, factor, register))

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        """Each vector of one row's results, without padding, and the column at which it starts."""
        for column, register in zip(range(0, self.width, self.lanes), self.registers[number]):
            yield column, with_lanes(register, min(self.lanes, self.columns - column))

    def results(self, rows: Sequence[Sequence[Expr]], first: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
        """Each vector and its index, given the index of each row and the first column."""
        return [(value, (*row, first + column)) for at, row in enumerate(rows) for column, value in self.row(at)]
