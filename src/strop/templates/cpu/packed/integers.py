"""Products of packed weights with activations that are rounded to bytes.

For each block, a tile sums `code * byte` in integers, and then adds `(sum - zero * bytes) * step * scale` to its float
totals, where `bytes` is the sum of the block's bytes. So the codes go into the dot instruction as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import TypeAlias

from strop.ir import expr
from strop.ir.builder import Piece, Span
from strop.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from strop.ir.expr import Expr, Index, apply, bitcast, cast, constant, fma, regrouped, repeated, shuffle, with_lanes
from strop.ir.loops import Pointer, Register
from strop.ops.packed import PANEL, WORD
from strop.templates.cpu.packed.arithmetic import Arithmetic, Totals, chains_for
from strop.templates.cpu.packed.operands import LINE, PackedOperands
from strop.templates.cpu.packed.rows import PreparedRows
from strop.templates.scalars import scalars_by_lane
from strop.templates.tile_inputs import converted, offset_of

_NIBBLE = 4  # bits
_RUN = 8  # words that are summed at a stretch. With codes of 4 bits, that cannot overflow sums of 16 bits

# Given the first word of a run, and a word's number within that run, it loads a vector for each vector of columns.
_CodeReader: TypeAlias = Callable[[Expr, int], list[Expr]]


class IntegerArithmetic(Arithmetic):
    def __init__(self, p: PackedOperands) -> None:
        super().__init__(p)
        self.dot = p.target.code_dot
        self._words = p.encoding.lines * p.encoding.groups  # of a column in one block
        # Codes of 8 bits go into narrow sums as two digits, and into a signed instruction less an offset.
        self._has_digits = p.encoding.bits > _NIBBLE and self.dot.accumulator != INT32
        is_whole_byte = p.encoding.bits > _NIBBLE and not self._has_digits
        self._code_offset = offset_of(UINT8, self.dot.left) if is_whole_byte else 0

    @property
    def sum_factor(self) -> int | None:
        zero = self.p.encoding.zero
        return None if zero is None else self._code_offset - zero

    def add_packed(
        self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Callable[[Pointer], None]
    ) -> None:
        p = self.p
        codes = p.k.pin(p.codes(panel, block), "codes")
        groups = p.encoding.groups

        def read(first: Expr, word: int) -> list[Expr]:
            line = codes + (first // groups + word // groups) * LINE
            if word % groups == 0:
                fetch(line)
            return [self._group(line + column * WORD, word % groups) for column in range(0, PANEL, p.lanes)]

        scales, *zeros = p.by_block(panel, block)
        sums = self._block_sums(rows, totals.rows, block, read, PANEL // p.lanes)
        columns = range(0, PANEL, p.lanes)
        zero_vectors = [p.zeros(place + column) for place in zeros for column in columns]
        self._rescale(rows, totals, block, sums, [p.scales(scales + column) for column in columns], zero_vectors)

    def reserve(self, blocks: int, width: int) -> None:
        k = self.p.k
        self._width = width
        self._codes = k.scratch("codes", blocks * self._words * width * WORD, "private", UINT8)
        self._scales = k.scratch("scales", blocks * width, "private")
        self._zeros = k.scratch("zeros", blocks * width if self.p.encoding.zero is None else 0, "private")

    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        p = self.p
        k = p.k
        groups = p.encoding.groups
        codes = k.pin(p.codes(panel, block), "codes")
        to = k.pin(self._codes + (slot * self._words * self._width + column) * WORD, "to")
        for lines in k.tiles(p.encoding.lines, _RUN // groups, name="line"):
            for line in lines.indices():
                for first in range(0, PANEL, p.lanes):
                    vectors = [k.let(self._group(codes + line * LINE + first * WORD, at)) for at in range(groups)]
                    for group, vector in enumerate(vectors):
                        k.store(to + ((line * groups + group) * self._width + first) * WORD, vector)
        scales, *zeros = p.by_block(panel, block)
        for first in range(0, PANEL, p.lanes):
            at = slot * self._width + column + first
            k.store(self._scales + at, p.scales(scales + first))
            for place in zeros:
                k.store(self._zeros + at, p.zeros(place + first))

    def add_unpacked(
        self, rows: PreparedRows, totals: Totals, slab: Piece, strip: Span, each_block: Callable[[], None]
    ) -> None:
        p = self.p
        k = p.k
        columns = [strip.start + first for first in range(0, strip.size, p.lanes)]
        for slot in k.loop(slab.size, name="block"):
            each_block()
            codes = k.pin(self._codes + (slot * self._words * self._width + strip.start) * WORD, "codes")

            def read(first: Expr, word: int, codes: Pointer = codes) -> list[Expr]:
                start = codes + (first + word) * self._width * WORD
                return [(start + column * WORD).load(p.lanes * WORD) for column in range(0, strip.size, p.lanes)]

            block = slab.start + slot
            sums = self._block_sums(rows, totals.rows, block, read, len(columns))
            scales = [(self._scales + slot * self._width + column).load(p.lanes) for column in columns]
            zeros = [(self._zeros + slot * self._width + column).load(p.lanes) for column in columns]
            self._rescale(rows, totals, block, sums, scales, zeros if p.encoding.zero is None else [])

    def _group(self, place: Pointer, group: int) -> Expr:
        """Load one group of codes from a line, for a vector of columns."""
        bits = self.p.encoding.bits
        return _field(place.load(self.p.lanes * WORD), group * bits, bits)

    def _block_sums(
        self, rows: PreparedRows, tile: Span, block: Expr, read: _CodeReader, vectors: int
    ) -> list[list[Expr]]:
        """Return the sums of one block in int32, by row and vector. A zero point that all share is taken off."""
        k = self.p.k
        lanes = self.p.lanes
        first_row = k.pin(rows.values(tile.start) + block * rows.block, "x")
        inputs = [first_row + (rows.values(row).offset - rows.values(0).offset) for row in range(tile.size)]

        def starts() -> list[list[Expr]]:
            if self.sum_factor is None:
                return [[with_lanes(constant(0, INT32), lanes)] * vectors] * tile.size
            return [[k.let(with_lanes((rows.offsets(row) + block).load(), lanes))] * vectors for row in tile.indices()]

        if self.dot.products == WORD and not self._has_digits:
            zero = [[with_lanes(constant(0, INT32), lanes)] * vectors] * tile.size
            count = min(chains_for(tile.size * vectors), self._words)
            chains = [self._registers(starts()), *(self._registers(zero) for _ in range(count - 1))]
            for run in k.tiles(self._words, _RUN, name="word"):
                self._add_run(chains, inputs, run, read, None)
            return [[reduce(add, links) for links in zip(*row)] for row in zip(*chains)]

        # The instruction has several lanes for each word, which are added up after each run.
        narrow_zero = with_lanes(constant(0, self.dot.accumulator), lanes * WORD // self.dot.products)
        is_one_run = self._words <= _RUN and not self._has_digits
        sums = None if is_one_run else self._registers(starts())
        for run in k.tiles(self._words, _RUN, name="word"):
            for digit in (0, _NIBBLE) if self._has_digits else (None,):
                narrow = self._registers([[narrow_zero] * vectors] * tile.size)
                self._add_run([narrow], inputs, run, read, digit)
                if sums is None:
                    return [[self._folded(x, 1, start) for x, start in zip(*row)] for row in zip(narrow, starts())]
                for row in zip(narrow, sums):
                    for x, total in zip(*row):
                        k.assign(total, self._folded(x, 1 << (digit or 0), total))
        assert sums
        return [list(row) for row in sums]

    def _registers(self, values: Sequence[Sequence[Expr]]) -> list[list[Register]]:
        return [[self.p.k.register(value, "sum") for value in row] for row in values]

    def _add_run(
        self,
        chains: Sequence[list[list[Register]]],
        inputs: Sequence[Pointer],
        run: Span,
        read: _CodeReader,
        digit: int | None,
    ) -> None:
        """Add the products of some words. The chains of sums take them in turn."""
        k = self.p.k
        for number, words in enumerate(self._inputs(inputs, run)):
            weights = []
            for codes in read(run.start, number):
                codes = codes if digit is None else _field(codes, digit, _NIBBLE)
                codes = converted(codes, INT8) if self._code_offset else bitcast(codes, self.dot.left)
                weights.append(k.let(codes, "w"))
            for word, sums in zip(words, chains[number % len(chains)]):
                x = k.let(word, "x")
                for codes, total in zip(weights, sums):
                    # Where the operands have one type, only the left one can be picked by lane.
                    operands = (x, codes) if self.dot.left == self.dot.right else (codes, x)
                    k.assign(total, expr.dot(*operands, total))

    def _inputs(self, rows: Sequence[Pointer], run: Span) -> Iterator[list[Expr]]:
        """For each word of a run, yield a vector for each row, filled with that word."""
        lanes = self.p.lanes
        places = [[row + word * WORD for row in rows] for word in run.indices()]
        if self.dot.by_lane:
            return scalars_by_lane(self.p.k, places, lanes, WORD)
        return ([repeated(place.load(WORD), lanes) for place in word] for word in places)

    def _folded(self, narrow: Expr, factor: int, sums: Expr) -> Expr:
        """Add neighbouring lanes, times a factor, into each lane of `sums`."""
        count = narrow.lanes // sums.lanes
        if narrow.dtype == INT16 and self.p.target.dot(INT16).products == count:
            return expr.dot(narrow, with_lanes(constant(factor, INT16), narrow.lanes), sums)
        wide = cast(narrow, INT32)
        while wide.lanes > sums.lanes:
            wide = shuffle(wide, wide, range(0, wide.lanes, 2)) + shuffle(wide, wide, range(1, wide.lanes, 2))
        return sums + wide * factor

    def _rescale(
        self,
        rows: PreparedRows,
        totals: Totals,
        block: Expr,
        sums: Sequence[Sequence[Expr]],
        scales: Sequence[Expr],
        zeros: Sequence[Expr],
    ) -> None:
        k = self.p.k
        scales = [k.let(scale, "scale") for scale in scales]
        zeros = [zero - self._code_offset if self._code_offset else zero for zero in zeros]
        for number, row in enumerate(totals.rows.indices()):
            step = k.let((rows.steps(row) + block).load(), "step")
            for vector, scale in enumerate(scales):
                value = cast(sums[number][vector], FLOAT32)
                if zeros:
                    value = fma(-zeros[vector], (rows.offsets(row) + block).load(), value)
                totals.add(number, vector, value, scale * step)


def _field(codes: Expr, first_bit: int, bits: int) -> Expr:
    """Return some bits of each byte. Not all processors shift bytes, so pairs are shifted, and masked afterwards."""
    if bits == UINT8.bits:
        return codes
    if first_bit:
        codes = regrouped(apply("shr", regrouped(codes, UINT16), first_bit), UINT8)
    return apply("and", codes, 2**bits - 1)
