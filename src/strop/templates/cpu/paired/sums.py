"""The register tile of a paired product."""

from collections.abc import Sequence

from strop.ir import expr
from strop.ir.builder import Span
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, constant, repeated
from strop.ir.loops import Pointer, ceil_div
from strop.ir.sizes import nominal
from strop.targets import Target
from strop.templates import fitted
from strop.templates.cpu.paired.operands import HEAD_STEPS
from strop.templates.register_tile import RegisterTile, Sums, tile_counts
from strop.templates.rounding import RoundedRows

_TEMPORARIES = 4  # registers: two inputs, and their sums with two weights
_PLAIN_EVERY = 3  # sums
_MOST_VECTORS = 4  # a wider tile is so short that its panel cannot be read fast enough


def paired_tiles(target: Target, rows: int, columns: int) -> list[RegisterTile]:
    """Return the tiles worth trying. The weights of a pair take as many registers as two rows of sums."""
    most_vectors = min(ceil_div(columns, target.lanes), _MOST_VECTORS)
    tiles = []
    for vectors in range(min(2, most_vectors), most_vectors + 1):
        tallest = min((target.registers - _TEMPORARIES) // vectors - 2, rows)
        if tallest >= min(2, rows):
            balanced = ceil_div(rows, ceil_div(rows, tallest))
            heights = {tallest, balanced, max(tallest * 6 // 7, 1)}
            tiles += [RegisterTile(height, vectors) for height in sorted(heights)]
    return tiles


def paired_cycles(tile: RegisterTile, target: Target, rows: int, columns: int, depth: int) -> float:
    """Return the time to multiply rows x depth by depth x columns, with all operands in the first-level cache."""
    dot = target.dot(FLOAT32)
    instructions = (4 if target.has_spare_adders else 8) / 3  # in the multipliers, for one pair of the mean sum
    cycles = 0.0
    for height, tiles_down in tile_counts(rows, tile.rows):
        for width, tiles_across in tile_counts(ceil_div(columns, target.lanes), tile.vectors):
            loads = 2 * (height + width)
            multiplying = instructions * height * width / dot.per_cycle * (1 + fitted.PAIRED_OVERHEAD)
            if width % _PLAIN_EVERY:
                multiplying *= 1 + fitted.PAIRED_UNEVEN_OVERHEAD
            pair = max(multiplying, loads * fitted.LOAD, 2 * dot.latency) + fitted.LOAD_STALL * loads
            one_tile = depth / 2 * pair + fitted.TILE_START + height * (1 + width * fitted.PAIRED_SUMS)
            cycles += tiles_down * tiles_across * one_tile
    return cycles


class PairedSums(Sums):
    def multiply(self, scaled: RoundedRows, numbers: Sequence[Expr], may_pair: Expr) -> None:
        """Compute the tile's results, given the numbers of its rows among the `scaled` ones."""
        k = self.k
        head = k.pin(self.panel, "head")
        rows = [k.pin(scaled.codes(number), "row") for number in numbers]
        depth = nominal(self.depth) - HEAD_STEPS
        with k.when(may_pair):
            self._take_excesses(list(map(scaled.zero, numbers)), self._vectors(head, constant(0)))
            self._add_pairs(rows, head + HEAD_STEPS * self.width, depth)
        with k.when(~may_pair):
            self.accumulate(rows, depth, 1, HEAD_STEPS, unroll=1)
        scaled.scale_back(self, numbers, head + self.width)

    def _add_pairs(self, rows: Sequence[Pointer], weights: Pointer, depth: int) -> None:
        k = self.k
        streams = list(self._prefetch_streams(weights, 0, 2))
        for steps in k.tiles(depth, 2, name="pair"):
            places = [row + steps.start for row in rows]
            vectors = [self._vectors(weights, step) for step in steps.indices()]
            if steps.size == 1:
                self._add_by_row(places, 1, 1, *vectors)
                continue
            for stream in streams:
                stream.emit(k, steps)
            self._add_pair(places, *vectors)

    def _vectors(self, start: Pointer, step: Expr) -> list[Expr]:
        return list(self._weights(start, 0, Span(step, 1)))

    def _is_plain(self, row: int, vector: int) -> bool:
        """Every third sum is, in the order of the code. So the adders and the multipliers are busy at the same time."""
        return (row * len(self.registers[0]) + vector) % _PLAIN_EVERY == 1

    def _take_excesses(self, of_rows: Sequence[Expr], negated_of_columns: Sequence[Expr]) -> None:
        for row, registers in enumerate(self.registers):
            of_row = self.k.let(repeated(of_rows[row], self.lanes), "excess")
            for vector, register in enumerate(registers):
                if not self._is_plain(row, vector):
                    self.k.assign(register, negated_of_columns[vector] - of_row)

    def _add_pair(self, places: Sequence[Pointer], first: list[Expr], second: list[Expr]) -> None:
        """`first` and `second` are the weights of the two steps."""
        k = self.k
        for row, (place, registers) in enumerate(zip(places, self.registers, strict=True)):
            x0 = k.let(repeated(place.load(), self.lanes), "x")
            x1 = k.let(repeated((place + 1).load(), self.lanes), "x")
            for vector, (register, w0, w1) in enumerate(zip(registers, first, second)):
                if self._is_plain(row, vector):
                    k.assign(register, expr.dot(x1, w1, expr.dot(x0, w0, register)))
                else:
                    k.assign(register, expr.dot(x0 + w1, x1 + w0, register))
