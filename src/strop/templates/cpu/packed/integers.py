"""Products of packed weights with activations that are rounded to bytes.

For each block, a tile sums `code * byte` in integers, and then adds `(sum - zero * bytes) * step * scale` to its float
totals, where `bytes` is the sum of the block's bytes. So the codes go into the dot instruction as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import TypeAlias

from strop.ir import expr
from strop.ir.builder import Span
from strop.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, DType
from strop.ir.expr import Expr, Index, apply, bitcast, cast, constant, fma, regrouped, shuffle, with_lanes
from strop.ir.loops import Pointer, Register, ceil_div
from strop.ops.packed import PANEL, WORD, Encoding
from strop.targets.dots import Dot
from strop.templates.cpu.packed.arithmetic import Arithmetic, Fetch, Slab, Totals
from strop.templates.cpu.packed.operands import LINE, PackedOperands
from strop.templates.cpu.packed.rows import Hook, PreparedRows
from strop.templates.scalars import pinned_together, scalars_by_lane
from strop.templates.tile_inputs import converted, offset_of

_DIGIT = 4  # bits
_RUN = 8  # words that are summed at a stretch. With digits of 4 bits, that cannot overflow sums of 16 bits
_SUMS_IN_FLIGHT = 4  # that do not wait for one another. The next block's sums overlap with them

# Given the first word of a run and a word's number within that run, it loads that word's codes for the tile's columns.
_CodeReader: TypeAlias = Callable[[Expr, int], list[Expr]]
_Grid: TypeAlias = Sequence[Sequence[Expr]]  # by row, and by vector of columns


def digits_of(encoding: Encoding, dot: Dot) -> int:
    """Return in how many parts a code is multiplied. One of 8 bits would overflow narrow sums."""
    return 1 if dot.accumulator == INT32 else ceil_div(encoding.bits, _DIGIT)


def _code_offset(encoding: Encoding, dot: Dot) -> int:
    """Return what is taken from each code, so that one of 8 bits fits an instruction for signed bytes."""
    return offset_of(UINT8, dot.left) if encoding.bits // digits_of(encoding, dot) == UINT8.bits else 0


def _field(codes: Expr, number: int, bits: int) -> Expr:
    """Return one field of each byte. Not all processors shift bytes, so pairs are shifted, and masked afterwards."""
    if bits == UINT8.bits:
        return codes
    if number:
        codes = regrouped(apply("shr", regrouped(codes, UINT16), number * bits), UINT8)
    return apply("and", codes, 2**bits - 1)


class IntegerArithmetic(Arithmetic):
    def __init__(self, p: PackedOperands) -> None:
        super().__init__(p)
        self._offset = _code_offset(p.encoding, p.target.code_dot)

    @property
    def sum_factor(self) -> int | None:
        zero = self.p.encoding.zero
        return None if zero is None else self._offset - zero

    def add_packed(self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Fetch) -> None:
        p = self.p
        codes = p.k.pin(p.codes(panel, block), "codes")
        groups = p.encoding.groups

        def read(first: Expr, word: int) -> list[Expr]:
            line = codes + (first // groups + word // groups) * LINE
            if word % groups == 0:
                fetch(line)
            return [self._group(line + column * WORD, word % groups) for column in totals.columns]

        self._add_block(rows, totals, block, read, *p.by_block(panel, block))

    def reserve(self, blocks: int, width: int) -> None:
        p = self.p
        self._width = width
        self._block_size = p.block_steps * width
        self._codes = p.k.scratch("codes", blocks * self._block_size, "private", UINT8)
        self._by_block = [p.k.scratch("by_block", blocks * width, "private") for _ in range(1, p.encoding.tensors)]

    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        p = self.p
        k = p.k
        groups = p.encoding.groups
        columns = range(0, PANEL, p.lanes)
        codes = k.pin(p.codes(panel, block), "codes")
        to = k.pin(self._codes + slot * self._block_size + column * WORD, "to")
        for lines in k.tiles(p.encoding.lines, _RUN // groups, name="line"):
            for line in lines.indices():
                for first in columns:
                    vectors = [k.let(self._group(codes + line * LINE + first * WORD, at)) for at in range(groups)]
                    for group, vector in enumerate(vectors):
                        k.store(to + ((line * groups + group) * self._width + first) * WORD, vector)
        for source, copy in zip(p.by_block(panel, block), self._by_block):
            for first in columns:
                k.store(copy + slot * self._width + column + first, p.widened(source + first))

    def add_unpacked(self, rows: PreparedRows, totals: Totals, slab: Slab, column: Expr, each_turn: Hook) -> None:
        p = self.p

        def read(codes: Pointer, first: Expr, word: int) -> list[Expr]:
            start = codes + (first + word) * self._width * WORD
            return [(start + at * WORD).load(p.lanes * WORD) for at in totals.columns]

        for slot in p.k.loop(slab.blocks.size, name="block"):
            each_turn()
            codes = p.k.pin(self._codes + slot * self._block_size + column * WORD, "codes")
            by_block = [copy + slot * self._width + column for copy in self._by_block]
            self._add_block(rows, totals, slab.blocks.start + slot, partial(read, codes), *by_block)

    def _group(self, place: Pointer, group: int) -> Expr:
        """Load one group of codes from a line, for a vector of columns."""
        return _field(place.load(self.p.lanes * WORD), group, self.p.encoding.bits)

    def _add_block(
        self, rows: PreparedRows, totals: Totals, block: Expr, read: _CodeReader, scales: Pointer, *zeros: Pointer
    ) -> None:
        p = self.p
        k = p.k
        sums = _BlockSums(p, rows, totals, block, read).computed()
        scale_vectors = [k.let(p.widened(scales + column), "scale") for column in totals.columns]
        for number, row in enumerate(totals.rows.indices()):
            step = k.let((rows.steps(row) + block).load(), "step")
            for column, whole, scale in zip(totals.columns, sums[number], scale_vectors):
                value = cast(whole, FLOAT32)
                for place in zeros:
                    zero = p.widened(place + column)
                    value = fma(self._offset - zero if self._offset else -zero, rows.offset(row, block), value)
                totals.add(number, column, value, scale * step)


class _BlockSums:
    """A tile's sums over one block, in int32. A zero point that all blocks share is taken off."""

    def __init__(self, p: PackedOperands, rows: PreparedRows, totals: Totals, block: Expr, read: _CodeReader) -> None:
        self._p = p
        self._dot = p.target.code_dot
        self._rows = rows
        self._tile = totals.rows
        self._vectors = len(totals.columns)
        self._block = block
        self._read = read
        self._words = p.block_steps // WORD
        self._digits = digits_of(p.encoding, self._dot)
        self._inputs = pinned_together(p.k, [rows.values(row) + block * p.block_steps for row in self._tile.indices()])

    def computed(self) -> _Grid:
        return self._word_to_a_lane() if self._dot.products == WORD else self._word_in_several_lanes()

    def _word_to_a_lane(self) -> _Grid:
        """A small tile splits each sum into chains, so that no product waits for the one before."""
        count = min(ceil_div(_SUMS_IN_FLIGHT, self._tile.size * self._vectors), self._words)
        chains = [self._registers(self._zeros(INT32, 1) if chain else self._starts()) for chain in range(count)]
        # Where inputs are picked by lane, LLVM would load those of a longer turn early, and spill the sums.
        for run in self._p.k.tiles(self._words, self._p.lanes if self._dot.by_lane else _RUN, name="word"):
            self._add_run(chains, run, digit=0)
        return [[reduce(add, links) for links in zip(*row)] for row in zip(*chains)]

    def _word_in_several_lanes(self) -> _Grid:
        """The lanes of a word are added up after each run."""
        k = self._p.k
        if self._words <= _RUN and self._digits == 1:  # then only the narrow sums need registers
            narrow = self._narrow_run(Span(constant(0), self._words), digit=0)
            return [[self._folded(x, 1, start) for x, start in zip(*row)] for row in zip(narrow, self._starts())]
        sums = self._registers(self._starts())
        for run in k.tiles(self._words, _RUN, name="word"):
            for digit in range(self._digits):
                for row in zip(self._narrow_run(run, digit), sums):
                    for x, total in zip(*row):
                        k.assign(total, self._folded(x, 1 << digit * _DIGIT, total))
        return sums

    def _narrow_run(self, run: Span, digit: int) -> _Grid:
        narrow = self._registers(self._zeros(self._dot.accumulator, WORD // self._dot.products))
        self._add_run([narrow], run, digit)
        return narrow

    def _starts(self) -> _Grid:
        if self._p.encoding.zero is None:
            return self._zeros(INT32, 1)
        offsets = [with_lanes(self._rows.offset(row, self._block), self._p.lanes) for row in self._tile.indices()]
        return [[offset] * self._vectors for offset in offsets]

    def _zeros(self, dtype: DType, lanes_a_word: int) -> _Grid:
        return [[with_lanes(constant(0, dtype), self._p.lanes * lanes_a_word)] * self._vectors] * self._tile.size

    def _registers(self, values: _Grid) -> list[list[Register]]:
        return [[self._p.k.register(value, "sum") for value in row] for row in values]

    def _add_run(self, chains: Sequence[list[list[Register]]], run: Span, digit: int) -> None:
        """Add the products of some words. The chains of sums take them in turn."""
        k = self._p.k
        for number, words in enumerate(self._input_words(run)):
            weights = [k.let(self._operand(codes, digit), "w") for codes in self._read(run.start, number)]
            for word, sums in zip(words, chains[number % len(chains)]):
                x = k.let(word, "x")
                for codes, total in zip(weights, sums):
                    # Where the operands have one type, only the left one can be picked by lane.
                    left, right = (x, codes) if self._dot.left == self._dot.right else (codes, x)
                    k.assign(total, expr.dot(left, right, total))

    def _operand(self, codes: Expr, digit: int) -> Expr:
        if _code_offset(self._p.encoding, self._dot):
            return converted(codes, INT8)
        return bitcast(_field(codes, digit, _DIGIT) if self._digits > 1 else codes, self._dot.left)

    def _input_words(self, run: Span) -> Iterator[list[Expr]]:
        """For each word of a run, yield a vector for each row, filled with that word."""
        lanes = self._p.lanes
        places = [[row + word * WORD for row in self._inputs] for word in run.indices()]
        if self._dot.by_lane:
            return scalars_by_lane(self._p.k, places, lanes, WORD)
        # LLVM broadcasts a word as it loads it only if it sees the word as one element.
        words = ([Pointer(place.address, INT32).load() for place in word] for word in places)
        return ([regrouped(with_lanes(word, lanes), INT8) for word in by_row] for by_row in words)

    def _folded(self, narrow: Expr, factor: int, sums: Expr) -> Expr:
        """Add neighbouring lanes, times a factor, into each lane of `sums`."""
        if narrow.dtype == INT16 and self._p.target.dot(INT16).products == narrow.lanes // sums.lanes:
            return expr.dot(narrow, with_lanes(constant(factor, INT16), narrow.lanes), sums)
        wide = cast(narrow, INT32)
        while wide.lanes > sums.lanes:
            wide = shuffle(wide, wide, range(0, wide.lanes, 2)) + shuffle(wide, wide, range(1, wide.lanes, 2))
        return sums + wide * factor
