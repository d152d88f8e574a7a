"""Products of packed weights with activations that stay float32. The codes are widened in registers."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from operator import add

from strop.ir.dtypes import FLOAT32, INT32, POINTER, UINT8, UINT32
from strop.ir.expr import Expr, Index, apply, bitcast, constant, fma, regrouped, with_lanes
from strop.ir.loops import Pointer, Table, ceil_div
from strop.ir.narrow_numbers import pick
from strop.ops.packed import PANEL, WORD
from strop.templates.cpu.packed.arithmetic import Arithmetic, Fetch, Slab, Totals
from strop.templates.cpu.packed.operands import LINE, PackedOperands
from strop.templates.cpu.packed.rows import Hook, PreparedRows
from strop.templates.register_tile import Panels, Sums
from strop.templates.scalars import pinned_together

LEVELS = 16  # that `pick` takes
_HALF = 16  # bits of a word that fit into a float's fraction
_EXPONENT = 0x7F800000  # the bits of a float32
UNROLL = 4  # steps
SUMS_IN_FLIGHT = 8  # that do not wait for one another


class FloatArithmetic(Arithmetic):
    def add_packed(self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Fetch) -> None:
        p = self.p
        k = p.k
        codes = k.pin(p.codes(panel, block), "codes")
        inputs = pinned_together(k, [rows.values(row) + block * p.block_steps for row in totals.rows.indices()])
        scales, *zeros = p.by_block(panel, block)
        wideners = {column: _Widener(p, zeros[0] + column if zeros else None) for column in totals.columns}
        zero = with_lanes(constant(0, FLOAT32), p.lanes)
        # A small tile splits each sum into chains, so that no product waits for the one before.
        chains = min(ceil_div(SUMS_IN_FLIGHT, len(inputs) * len(wideners)), WORD)
        indices = product(range(len(inputs)), totals.columns)
        sums = {index: [k.register(zero, "sum") for _ in range(chains)] for index in indices}
        for line in k.loop(p.encoding.lines, name="line"):
            fetch(codes + line * LINE)
            weights = [widener.steps(codes + line * LINE + column * WORD) for column, widener in wideners.items()]
            for step, vectors in enumerate(zip(*weights)):
                for row, start in enumerate(inputs):
                    x = k.let(with_lanes((start + line * p.line_steps + step).load(), p.lanes), "x")
                    for column, vector in zip(totals.columns, vectors):
                        total = sums[row, column][step % chains]
                        k.assign(total, fma(x, vector, total))
        scale_vectors = {column: k.let(p.widened(scales + column), "scale") for column in totals.columns}
        for (row, column), links in sums.items():
            totals.add(row, column, reduce(add, links), scale_vectors[column])

    def reserve(self, blocks: int, width: int) -> None:
        self._width = width
        self._depth = blocks * self.p.block_steps
        self._weights = self.p.k.scratch("weights", self._depth * width, "private")

    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        p = self.p
        k = p.k
        codes = k.pin(p.codes(panel, block), "codes")
        to = k.pin(self._weights + slot * p.block_steps * self._width + column, "to")
        scales, *zeros = p.by_block(panel, block)
        for vector in k.loop(PANEL // p.lanes, name="vector"):
            first = vector * p.lanes
            scale = k.let(p.widened(scales + first), "scale")
            widener = _Widener(p, zeros[0] + first if zeros else None)
            for line in k.loop(p.encoding.lines, name="line"):
                for step, weights in enumerate(widener.steps(codes + line * LINE + first * WORD)):
                    k.store(to + (line * p.line_steps + step) * self._width + first, weights * scale)

    def add_unpacked(self, rows: PreparedRows, totals: Totals, slab: Slab, column: Expr, each_turn: Hook) -> None:
        p = self.p
        width = totals.columns.stop
        panels = Panels(self._depth, width, width, p.lanes, strides=(self._width, 1))
        sums = Sums(p.k, (totals.rows.size, width), self._weights + column, panels, None, p.target)
        self._add_slab(sums, rows, totals, slab, each_turn)

    @property
    def turns_a_block(self) -> int:
        """A block may have so many lines that prefetching them at once would hold up the sums."""
        return self.p.block_steps // UNROLL

    def _add_slab(self, sums: Sums, rows: PreparedRows, totals: Totals, slab: Slab, each_turn: Hook) -> None:
        p = self.p
        for slot in p.k.loop(slab.blocks.size, name="block"):
            block = slab.blocks.start + slot
            inputs = [rows.values(row) + block * p.block_steps for row in totals.rows.indices()]
            sums.accumulate(inputs, p.block_steps, 1, slot * p.block_steps, UNROLL, lambda _: each_turn())
        for row in range(totals.rows.size):
            for first, vector in sums.row(row):
                totals.add(row, first, vector)


class _Widener:
    """Turns one block's codes into `code - zero` or `levels[code]`, for a vector of columns.

    A code that lies `s` bits up in a float's fraction counts as itself if the float's exponent is `23 - s`. So one mask
    makes `2 ** (23 - s) + code` from a word in which all the exponent's bits are set, and one subtraction finishes it.
    """

    def __init__(self, p: PackedOperands, zeros: Pointer | None) -> None:
        self._p = p
        k = p.k
        zero = constant(p.encoding.zero or 0, FLOAT32) if zeros is None else k.let(p.widened(zeros), "zero")
        # A zero point with a fraction would lose it beside the power of two.
        self._late_zero = zero if zeros is not None and zeros.dtype == FLOAT32 else None
        self._excess: dict[int, Expr] = {}
        for shift in () if p.encoding.levels else range(0, _HALF, p.encoding.bits):
            power = constant(2.0 ** (FLOAT32.fraction_bits - shift), FLOAT32)
            self._excess[shift] = power if self._late_zero is not None else k.let(power + zero, "excess")

    def steps(self, line: Pointer) -> Iterator[Expr]:
        """Yield the weights of a line without their scale, in the order of the depth."""
        p = self._p
        k = p.k
        bits = p.encoding.bits
        words = k.let(regrouped(line.load(p.lanes * WORD), UINT32), "words")
        shifts = [byte * UINT8.bits + group * bits for group in range(p.encoding.groups) for byte in range(WORD)]
        if p.encoding.levels:
            table = Table(POINTER, 1, FLOAT32, p.encoding.levels * (LEVELS // 2**bits))
            for shift in shifts:
                yield k.let(pick(bitcast(apply("shr", words, shift), INT32), Pointer(table, FLOAT32).load(LEVELS)), "w")
            return
        halves = [k.let(apply("or", half, _EXPONENT), "half") for half in (words, apply("shr", words, _HALF))]
        for half, shift in (divmod(shift, _HALF) for shift in shifts):
            exponent = FLOAT32.exponent_bias + FLOAT32.fraction_bits - shift
            mask = exponent << FLOAT32.fraction_bits | (2**bits - 1) << shift
            weights = bitcast(apply("and", halves[half], mask), FLOAT32) - self._excess[shift]
            yield k.let(weights if self._late_zero is None else weights - self._late_zero, "w")
