"""How a packed product is cut up, as its loops and its estimate both see it."""

from math import lcm

from strop.graph.task import Variant
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import ceil_div, dense_strides
from strop.ir.sizes import Dim, is_open
from strop.ops.packed import PANEL, WORD, PackedMatMul
from strop.ops.precision import precision_of
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.register_tile import ENOUGH_ROWS, Blocks, RegisterTile, register_tiles

MOST_FEW_ROWS = 8
_MOST_ROWS = 12
_WIDTHS = (1, 2, 4)  # vectors, so that whole tiles make whole panels


def dot_for(op: PackedMatMul, target: Target) -> Dot:
    precision = precision_of(op)
    if precision:
        return target.dot(*precision.dot_types)
    return target.code_dot if op.rounds else target.dot(FLOAT32)


def sum_registers(op: PackedMatMul, target: Target) -> int:
    """Return the registers that the sums of one row and one vector of columns take."""
    dot = dot_for(op, target)
    return WORD // dot.products * dot.accumulator.bits // FLOAT32.bits if op.rounds else 1


def few_heights(op: PackedMatMul, target: Target) -> list[int]:
    """Return the heights of the tiles that read packed weights in place. Their sums may take half of the registers."""
    a_row = PANEL // target.lanes * sum_registers(op, target)
    most = min(max(target.registers // 2 // a_row, 1), MOST_FEW_ROWS)
    return [1 << power for power in range(most.bit_length())]


def few_rows_width(op: PackedMatMul, by_tile: bool) -> int:
    """Return the columns in one work item of a few rows. A gate needs a pair of panels."""
    return PANEL if by_tile and not op.gate else 2 * PANEL


def reads_rows_in_place(variant: Variant) -> bool:
    """Whether preparing many rows would only copy them."""
    op = variant.task.op
    assert isinstance(op, PackedMatMul)
    x = variant.inputs[0]
    is_padded = op.encoding.blocks * op.encoding.block_steps > op.encoding.depth
    is_changed = op.precision is not None or op.epsilon is not None or is_padded
    return op.encoding.has_floats and not is_changed and x.strides == dense_strides(x.shape)


def last_height(rows: Dim, height: int) -> int:
    """Return the height of a second, lower version of a tile, for the last rows."""
    return ceil_div(height, 2) if is_open(rows) else rows % height or height


def _tallest(op: PackedMatMul, target: Target, vectors: int, totals: int) -> int:
    """Return the most rows for a tile of integers that has `totals` more registers beside each vector of sums."""
    dot = dot_for(op, target)
    free = target.registers - dot.temporaries - vectors - 2  # for the scales, a row's step, and their product
    if target.registers > 16:  # LLVM loads the next operands early, and there are registers enough to let it
        free -= 2
    return min(free // (vectors * (sum_registers(op, target) + totals) + dot.by_lane), _MOST_ROWS)


def holds_totals(op: PackedMatMul, target: Target, rows: int, vectors: int) -> bool:
    """Whether a tile has registers for its float totals. If not, it adds each block to them in memory."""
    if op.precision:
        return False
    return not op.rounds or rows <= _tallest(op, target, vectors, totals=1)


def tiles_for(op: PackedMatMul, target: Target) -> list[RegisterTile]:
    if not op.rounds:
        most_rows = ENOUGH_ROWS if op.encoding.has_floats else _MOST_ROWS  # each row in place takes an address register
        tiles = register_tiles(target, most_rows, _WIDTHS[-1] * target.lanes, dot_for(op, target))
        return [tile for tile in tiles if tile.vectors in _WIDTHS]
    tiles = []
    for vectors in _WIDTHS:
        tallest = [_tallest(op, target, vectors, totals) for totals in (0, 1)]
        heights = {rows * sixths // 6 for rows in tallest for sixths in (4, 5, 6)}
        tiles += [RegisterTile(rows, vectors) for rows in sorted(heights) if rows >= max(vectors, 2)]
    return tiles


class Tiling:
    """A work item for many rows is a block of rows by a *group* of panels. A tile takes one *strip* of the group.

    If `by_tile`, a work item has the rows of only one tile.
    """

    def __init__(
        self, op: PackedMatMul, target: Target, tile: RegisterTile, blocks: Blocks, slab: int, by_tile: bool
    ) -> None:
        encoding = op.encoding
        self.by_tile = by_tile
        self.tile = tile
        self.blocks = blocks
        self.strip_width = tile.vectors * target.lanes
        self.width = lcm(self.strip_width, 2 * PANEL if op.gate else PANEL)
        self.panels = self.width // PANEL
        self.groups = ceil_div(encoding.panels, self.panels)
        self.slabs = ceil_div(encoding.blocks, max(slab // encoding.block, 1))
        self.slab_blocks = ceil_div(encoding.blocks, self.slabs)  # so that the last is not much shorter
