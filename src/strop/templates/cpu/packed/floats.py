"""Products of packed weights with activations that stay float32. The codes are widened in registers."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import add

from strop.ir.builder import Piece, Span
from strop.ir.dtypes import FLOAT32, INT32, POINTER, UINT8, UINT32
from strop.ir.expr import Expr, Index, apply, bitcast, constant, fma, pick, regrouped, with_lanes
from strop.ir.loops import Pointer, Table
from strop.ops.packed import PANEL, WORD
from strop.templates.cpu.packed.arithmetic import Arithmetic, Totals, chains_for
from strop.templates.cpu.packed.operands import LINE, PackedOperands
from strop.templates.cpu.packed.rows import PreparedRows
from strop.templates.register_tile import Panels, Sums

_LEVELS = 16  # that `pick` takes
_HALF = 16  # bits of a word that fit into a float's fraction
_EXPONENT = 0x7F800000  # the bits of a float32
_UNROLL = 4


class FloatArithmetic(Arithmetic):
    def __init__(self, p: PackedOperands) -> None:
        super().__init__(p)
        self._line_steps = p.encoding.groups * WORD
        self._block_steps = p.encoding.lines * self._line_steps

    def add_packed(
        self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Callable[[Pointer], None]
    ) -> None:
        p = self.p
        k = p.k
        columns = range(0, PANEL, p.lanes)
        height = totals.rows.size
        codes = k.pin(p.codes(panel, block), "codes")
        inputs = [k.pin(rows.values(row) + block * rows.block, "x") for row in totals.rows.indices()]
        scales, *zeros = p.by_block(panel, block)
        wideners = [_Widener(p, zeros[0] + column if zeros else None) for column in columns]
        zero = with_lanes(constant(0, FLOAT32), p.lanes)
        chains = range(chains_for(height * len(columns)))
        sums = [[[k.register(zero, "sum") for _ in chains] for _ in inputs] for _ in columns]
        for line in k.loop(p.encoding.lines, name="line"):
            fetch(codes + line * LINE)
            weights = [widener.steps(codes + line * LINE + at * WORD) for widener, at in zip(wideners, columns)]
            for step, vectors in enumerate(zip(*weights)):
                for number, row in enumerate(inputs):
                    x = k.let(with_lanes((row + line * self._line_steps + step).load(), p.lanes), "x")
                    for vector, own in zip(vectors, sums):
                        total = own[number][step % len(chains)]
                        k.assign(total, fma(x, vector, total))
        for vector, column in enumerate(columns):
            scale = k.let(p.scales(scales + column), "scale")
            for number, links in enumerate(sums[vector]):
                totals.add(number, vector, reduce(add, links), scale)

    def reserve(self, blocks: int, width: int) -> None:
        self._width = width
        self._depth = blocks * self._block_steps
        self._weights = self.p.k.scratch("weights", self._depth * width, "private")

    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        p = self.p
        k = p.k
        codes = k.pin(p.codes(panel, block), "codes")
        to = k.pin(self._weights + slot * self._block_steps * self._width + column, "to")
        scales, *zeros = p.by_block(panel, block)
        for vector in k.loop(PANEL // p.lanes, name="vector"):
            first = vector * p.lanes
            scale = k.let(p.scales(scales + first), "scale")
            widener = _Widener(p, zeros[0] + first if zeros else None)
            for line in k.loop(p.encoding.lines, name="line"):
                for step, weights in enumerate(widener.steps(codes + line * LINE + first * WORD)):
                    k.store(to + (line * self._line_steps + step) * self._width + first, weights * scale)

    def add_unpacked(
        self, rows: PreparedRows, totals: Totals, slab: Piece, strip: Span, each_block: Callable[[], None]
    ) -> None:
        p = self.p
        panels = Panels(self._depth, strip.size, strip.size, p.lanes, strides=(self._width, 1))
        sums = Sums(p.k, (totals.rows.size, strip.size), self._weights + strip.start, panels, None, p.target)
        for slot in p.k.loop(slab.size, name="block"):
            each_block()
            inputs = [rows.values(row) + (slab.start + slot) * rows.block for row in totals.rows.indices()]
            sums.accumulate(inputs, rows.block, 1, slot * rows.block, _UNROLL)
        for row, registers in enumerate(sums.registers):
            for vector, register in enumerate(registers):
                totals.add(row, vector, register)


class _Widener:
    """Turns one block's codes into `code - zero` or `levels[code]`, for a vector of columns.

    A code that lies `s` bits up in a float's fraction counts as itself if the float's exponent is `23 - s`. So one mask
    makes `2 ** (23 - s) + code` from a word in which all the exponent's bits are set, and one subtraction finishes it.
    """

    def __init__(self, p: PackedOperands, zeros: Pointer | None) -> None:
        self._p = p
        k = p.k
        zero = constant(p.encoding.zero or 0, FLOAT32) if zeros is None else k.let(p.zeros(zeros), "zero")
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
            table = Table(POINTER, 1, FLOAT32, p.encoding.levels * (_LEVELS // 2**bits))
            for shift in shifts:
                yield k.let(
                    pick(bitcast(apply("shr", words, shift), INT32), Pointer(table, FLOAT32).load(_LEVELS)), "w"
                )
            return
        halves = [k.let(apply("or", half, _EXPONENT), "half") for half in (words, apply("shr", words, _HALF))]
        for half, shift in (divmod(shift, _HALF) for shift in shifts):
            exponent = FLOAT32.exponent_bias + FLOAT32.fraction_bits - shift
            mask = exponent << FLOAT32.fraction_bits | (2**bits - 1) << shift
            weights = bitcast(apply("and", halves[half], mask), FLOAT32) - self._excess[shift]
            yield k.let(weights if self._late_zero is None else weights - self._late_zero, "w")
