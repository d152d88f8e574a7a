"""Which register tiles fit a target, and are worth trying."""

from collections.abc import Iterable
from typing import NamedTuple

from strop.ir.dtypes import FLOAT32
from strop.ir.loops import ceil_div
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.cost import has_many_threads
from strop.templates.template import Workload

_MOST_ROWS = 14
_MOST_VECTORS = 8
_LEAST_FILL = 0.6  # a tile is tried only if it has this share of the sums of the largest
ENOUGH_ROWS = 8  # to hide the latency of a multiplication; with more, the rows start to meet in the cache
_PANEL_REGISTERS = 2  # for the panel's vectors, so that one loads while the other is in use


class RegisterTile(NamedTuple):
    """The block of a product whose sums stay in registers: so many rows by so many vectors of columns."""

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


def tiles_for_threads(workload: Workload, rows: int, columns: int) -> list[RegisterTile]:
    """Return the `register_tiles` of a product, and for many threads also tiles of few vectors.

    A narrow tile loads more, but cuts the product into more work items.
    """
    target = workload.target
    dot = workload.dot
    if not has_many_threads(workload):
        return register_tiles(target, rows, columns, dot)
    lanes = target.lanes_of(dot.accumulator)
    widths = (lanes, 2 * lanes, 4 * lanes, columns)
    return narrowest_first(tile for width in widths for tile in register_tiles(target, rows, min(width, columns), dot))


def dividing_tiles(tiles: Iterable[RegisterTile], rows: int) -> list[RegisterTile]:
    """Return the tiles that have one row fewer than one of `tiles`, if only that lets them divide the `rows`.

    Each of many threads has only a few tiles, so a ragged one makes their shares unequal.
    """
    ragged = (tile for tile in tiles if tile.rows >= ENOUGH_ROWS and rows % tile.rows)
    return [RegisterTile(height - 1, vectors) for height, vectors in ragged if rows % (height - 1) == 0]


def narrowest_first(tiles: Iterable[RegisterTile]) -> list[RegisterTile]:
    """Return the distinct tiles as a knob's choices, in which neighbours behave alike."""
    return sorted(set(tiles), key=lambda tile: (tile.vectors, tile.rows))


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
