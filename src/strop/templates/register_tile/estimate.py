"""The time of a product in register tiles, and what the cost model learns from."""

from strop.ir.dtypes import FLOAT32
from strop.ir.loops import ceil_div, round_up
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import fitted
from strop.templates.cost import FEW_THREADS
from strop.templates.register_tile.blocks import Blocks
from strop.templates.register_tile.choice import ENOUGH_ROWS, RegisterTile, holds_inputs
from strop.templates.template import Workload

_ADDRESS_REGISTERS = 10  # rows whose addresses stay in registers on x86-64; only there are wide tiles taller
_CONVERSION = 0.4  # cycles that it takes from the multiplications to widen, flip or pair one vector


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


def uneven_panels(workload: Workload, blocks: Blocks, columns: int, width: int) -> float:
    """Return the factor by which a narrow last panel slows down two threads that share a block.

    The first thread gets only whole panels. In panels of 64, it takes 64 of 112 columns, and not 56.
    """
    if workload.threads != FEW_THREADS or blocks.count % workload.threads == 0 or columns <= width:
        return 1
    return 1 + (round_up(columns, width) / columns - 1) / blocks.count


def tile_counts(extent: int, size: int) -> list[tuple[int, int]]:
    """Return each size of tile, and how many have it. For 10 in tiles of 4, that is `[(4, 2), (2, 1)]`."""
    whole_tiles, last_size = divmod(extent, size)
    return [(size, whole_tiles), (last_size, 1)] if last_size else [(size, whole_tiles)]


def _tile_cycles(target: Target, dot: Dot, rows: int, vectors: int, depth: int, unroll: int) -> float:
    words_a_load = min(unroll, target.lanes_of(dot.accumulator)) if holds_inputs(target, rows, vectors, dot) else 1
    loads = rows / words_a_load + vectors

    # One word of each row takes as long as the slowest of these: multiplying, loading, and waiting for the last sums.
    multiplying = round_up(rows, dot.rows_at_once) * vectors / dot.per_cycle
    multiplying += _CONVERSION * _conversions(target, dot, rows, vectors)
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
    workload: Workload, tile: RegisterTile, blocks: Blocks, depth: int, columns: int, dot: Dot | None = None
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
