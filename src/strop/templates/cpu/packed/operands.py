"""The tensors of a packed product, as its loops read and write them."""

from math import prod

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import FLOAT16, FLOAT32, UINT8
from strop.ir.expr import Expr, Index, cast, constant, unravel, with_lanes
from strop.ir.loops import Pointer
from strop.ir.narrow_numbers import widen
from strop.ops.epilogue import apply_epilogue
from strop.ops.packed import PANEL, WORD, PackedMatMul
from strop.templates.operands import Operands
from strop.templates.vectors import joined, next_power_of_two, parts

LINE = PANEL * WORD  # bytes


class PackedOperands:
    """A `column` counts those of the weights. With a gate, the output has half as many."""

    def __init__(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        assert isinstance(op, PackedMatMul)
        self.k = k
        self.variant = io.variant
        self.op = op
        self.encoding = op.encoding
        self.target = io.target
        self.lanes = io.target.lanes
        self.inputs = op.named(io.inputs)
        self.rows = prod(io.output.shape[:-1])
        self.line_steps = op.encoding.line_steps
        self.block_steps = op.encoding.block_steps
        self._io = io

    def row(self, number: Expr) -> Pointer:
        """Return the start of a row of the activations."""
        x = self.inputs.x
        return x.at(*unravel(number, x.shape[:-1]), 0)

    def codes(self, panel: Index, block: Index) -> Pointer:
        """Return where a block of a panel starts, as bytes."""
        return (
            Pointer(self.inputs.codes.start.address, UINT8)
            + (panel * self.encoding.blocks + block) * self.encoding.lines * LINE
        )

    def by_block(self, panel: Index, block: Index) -> list[Pointer]:
        """Return where a block of a panel has its scales and, unless all are the same, its zero points."""
        views = [view for view in (self.inputs.scales, self.inputs.zeros) if view is not None]
        return [view.start + (panel * self.encoding.blocks + block) * PANEL for view in views]

    def widened(self, place: Pointer) -> Expr:
        """Load a vector of scales, of zero points or of weights that are floats, as float32."""
        stored = place.load(self.lanes)
        return widen(stored) if stored.dtype == FLOAT16 and self.target.widens(FLOAT16) else cast(stored, FLOAT32)

    def finish(self, row: Expr, totals: Pointer, factor: Expr | None, columns: Span) -> None:
        """Finish some of the output's columns in one row. `totals` has their sums, as the weights' columns lie."""
        k = self.k
        lanes = self.lanes
        firsts = range(0, columns.size, lanes)

        def total(column: int) -> Expr:
            vector = (totals + column).load(lanes)
            return vector if factor is None else vector * factor

        if self.op.gate:
            # The gate's steps wait for one another, so all the vectors go through them as one.
            places = [first // PANEL * 2 * PANEL + first % PANEL for first in firsts]
            places += places[-1:] * (next_power_of_two(len(places)) - len(places))
            gates = k.let(joined([total(place) for place in places]), "gate")
            others = joined([total(place + PANEL) for place in places])
            vectors = parts(k.let(apply_epilogue(self.op.gate, gates, lambda _: others), "gated"), lanes)
        else:
            vectors = [total(first) for first in firsts]
        outer = self._io.output.shape[:-1]
        index = [k.let(at, "i") for at in unravel(row, outer)]
        results = [
            (with_lanes(vector, min(lanes, columns.size - first)), (*index, columns.start + first))
            for first, vector in zip(firsts, vectors)
        ]
        self._io.finish(results, axis=len(outer))


class Prefetcher:
    """Asks for consecutive cache lines, a few at a time, between pieces of other work."""

    def __init__(self, k: KernelBuilder, start: Pointer, lines: Index, turns: int = 1) -> None:
        """It advances by so many `lines` in so many `turns`."""
        self._k = k
        self._next = k.register(start.address, "ahead")
        self._bytes = k.let((constant(lines) * LINE + (turns - 1)) // turns, "bytes")
        self._lines = k.let((constant(lines) + (turns - 1)) // turns, "lines")

    def turn(self) -> None:
        k = self._k
        start = Pointer(k.let(self._next, "ahead"), UINT8)
        k.prefetch(start)
        for line in k.loop(self._lines, 1, name="line"):
            k.prefetch(start + line * LINE)
        k.assign(self._next, (start + self._bytes).address)
