"""The loops of a packed product: one stage for a few rows, and two for more."""

from collections.abc import Iterator
from itertools import pairwise
from math import lcm

from strop.ir.builder import Piece, Span
from strop.ir.expr import Expr, constant, minimum, where
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import greatest, is_open
from strop.ops.packed import PANEL, PackedMatMul
from strop.templates.cpu.packed.arithmetic import Arithmetic, HeldTotals, Totals
from strop.templates.cpu.packed.operands import LINE, PackedOperands, Prefetcher
from strop.templates.cpu.packed.rows import PreparedRows
from strop.templates.register_tile import Blocks, RegisterTile

FEW_ROWS_WIDTH = 2 * PANEL  # columns in one work item
_PASSES = 2  # over the blocks, while a row is rounded


def group_width(op: PackedMatMul, tile_width: int) -> int:
    """Return how many columns are finished together: whole tiles, and whole panels or, with a gate, pairs of them."""
    return lcm(tile_width, 2 * PANEL if op.gate else PANEL)


def slab_blocks(op: PackedMatMul, steps: int) -> int:
    """Return the blocks in each of a few even slabs of at most about that many steps."""
    blocks = op.encoding.blocks
    return ceil_div(blocks, ceil_div(blocks, max(steps // op.encoding.block, 1)))


def _output_columns(p: PackedOperands, width: int, group: Expr) -> Iterator[Span]:
    return p.k.tile(p.op.columns, width // 2 if p.op.gate else width, group)


def multiply_few_rows(p: PackedOperands, arithmetic: Arithmetic, most: int, ahead: int) -> None:
    """Stream through the weights once, in the order in which they lie, for at most `most` rows.

    Each thread prepares the rows for itself, while its first weights are on their way. `ahead` is in bytes of codes.
    """
    k = p.k
    encoding = p.encoding
    heights = [1 << power for power in range(most.bit_length())] if is_open(p.rows) else [p.rows]
    rows = PreparedRows(p, heights[-1], "private", arithmetic.sum_factor)
    results = k.scratch("totals", heights[-1] * FEW_ROWS_WIDTH, "private")
    panels = FEW_ROWS_WIDTH // PANEL
    blocks_ahead = ceil_div(ahead, encoding.lines * LINE)
    count = constant(p.rows)

    for (group,) in k.parallel(ceil_div(encoding.panels, panels)):
        first_panel = group * panels
        with k.when(k.is_first_item()):
            for line in k.loop(ceil_div(blocks_ahead * p.inputs.scales.start.dtype.nbytes(PANEL), LINE), name="line"):
                for place in p.by_block(first_panel, 0):
                    k.prefetch(place + line * (LINE // place.dtype.bytes))
            prefetcher = Prefetcher(k, p.codes(first_panel, 0), ceil_div(ahead, _PASSES * encoding.blocks * LINE))
            height = count
            for lower, upper in pairwise(heights):
                height = where(count > lower, upper, height)
            for row in k.loop(height, name="row"):
                rows.prepare(row, minimum(row, count - 1), prefetcher.turn)
        for lower, upper in pairwise([0, *heights]):
            with k.when((count > lower) & (count <= upper)):
                for panel in k.loop(minimum(first_panel + panels, encoding.panels), first_panel, "panel"):
                    start = results + (panel - first_panel) * PANEL
                    totals = HeldTotals(k, Span(constant(0), upper), start, FEW_ROWS_WIDTH, p.lanes, PANEL // p.lanes)
                    for block in k.loop(encoding.blocks, name="block"):
                        for place in p.by_block(panel, block + blocks_ahead):
                            k.prefetch(place)
                        arithmetic.add_packed(rows, totals, panel, block, lambda line: k.prefetch(line + ahead))
                    totals.store()
        for columns in _output_columns(p, FEW_ROWS_WIDTH, group):
            for row in k.loop(count, name="row"):
                p.finish(row, results + row * FEW_ROWS_WIDTH, rows.factor(row), columns)


def multiply_many_rows(p: PackedOperands, arithmetic: Arithmetic, tile: RegisterTile, block: int, slab: int) -> None:
    """Prepare all the rows in one stage. In the next, a block of rows shares each slab of weights that is unpacked.

    The last tile is filled with copies of the last row, whose results are dropped.
    """
    k = p.k
    encoding = p.encoding
    strip_width = tile.vectors * p.lanes
    width = group_width(p.op, strip_width)
    panels = width // PANEL
    blocks = Blocks(p.rows, tile.rows, block)
    slab_size = slab_blocks(p.op, slab)
    slabs = ceil_div(encoding.blocks, slab_size)
    padded_rows = round_up(p.rows, tile.rows)
    rows = PreparedRows(p, padded_rows, "shared", arithmetic.sum_factor)
    held_rows = round_up(blocks.most_rows, tile.rows) if slabs > 1 else tile.rows
    results = k.scratch("totals", held_rows * width, "private")
    arithmetic.reserve(slab_size, width)

    for (row,) in k.parallel(padded_rows):
        rows.prepare(row, minimum(row, p.rows - 1))

    # The tiles of a block share the work of fetching the next group's weights.
    turns = greatest(blocks.tiles // blocks.count, 1) * (width // strip_width)
    for row_block, group in k.parallel(blocks.count, ceil_div(encoding.panels, panels)):
        first_tile = k.let(blocks.first_tile(row_block), "first")
        end_tile = k.let(blocks.first_tile(row_block + 1), "end")
        prefetcher = Prefetcher(k, p.codes((group + 1) * panels, 0), ceil_div(panels * encoding.lines, turns))
        for number in k.loop(slabs, name="slab"):
            start = number * slab_size
            piece = Piece(start, k.let(minimum(encoding.blocks - start, slab_size), "blocks"))
            _unpack(p, arithmetic, group * panels, panels, piece)
            for tile_number in k.loop(end_tile, first_tile, "tile"):
                first_row = tile_number * tile.rows
                left = k.let(minimum(p.rows - first_row, tile.rows), "rows")
                own = results + (tile_number - first_tile) * (tile.rows * width if slabs > 1 else 0)
                for height in _heights(p, tile.rows, left):
                    for strip in k.tiles(width, strip_width, name="strip"):
                        totals = Totals(k, Span(first_row, height), own + strip.start, width, p.lanes)
                        with k.when(number < 1):
                            totals.clear(tile.vectors)
                        arithmetic.add_unpacked(rows, totals, piece, strip, prefetcher.turn)
                with k.when(number >= slabs - 1):
                    for columns in _output_columns(p, width, group):
                        for row in k.loop(left, name="row"):
                            p.finish(first_row + row, own + row * width, rows.factor(first_row + row), columns)


def _unpack(p: PackedOperands, arithmetic: Arithmetic, first_panel: Expr, panels: int, slab: Piece) -> None:
    """Unpack a slab of some panels. The last panel of the matrix stands in for any beyond it."""
    k = p.k
    for number in k.loop(panels, name="panel"):
        panel = k.let(minimum(first_panel + number, p.encoding.panels - 1), "panel")
        for slot in k.loop(slab.size, name="block"):
            for place in p.by_block(panel + panels, slab.start + slot):
                k.prefetch(place)
            arithmetic.unpack(panel, slab.start + slot, slot, number * PANEL)


def _heights(p: PackedOperands, most: int, left: Expr) -> Iterator[int]:
    """Yield the height of the tile that does `left` rows. The last rows may fit into a lower one."""
    low = ceil_div(most, 2) if is_open(p.rows) else p.rows % most or most
    if low == most:
        yield most
        return
    with p.k.when(left > low):
        yield most
    with p.k.when(left <= low):
        yield low
