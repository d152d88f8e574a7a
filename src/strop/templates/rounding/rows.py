"""Round rows while a kernel runs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, bounds, cast, constant, lane, minimum, static, where, with_lanes
from strop.ir.loops import Pointer, Register, ScratchScope, only_active, round_up
from strop.ir.sizes import Dim, is_open, nominal
from strop.ir.tensor import combine
from strop.templates.register_tile import Sums, line_elements
from strop.templates.rounding.rules import Peak, Rounding, RunningPeak, Scale
from strop.templates.vectors import SIDE_BY_SIDE, across_lanes, filled, joined, next_power_of_two, reduced_each

RowReader: TypeAlias = Callable[[MaskedSpan], Expr]  # it loads some steps of one row: a vector, or less

_GROUP_BYTES = 16384  # of the rows that are measured together, so that the first-level cache keeps them for rounding
_SET_LINES = 8  # rows that lie a multiple of so many cache lines apart would meet in a few of the cache's sets


def strided(start: Pointer, stride: Dim = 1) -> RowReader:
    """Return the reader of a row whose elements lie `stride` apart."""
    return lambda steps: (start + steps.start * stride).load(steps.size, stride, steps.active)


class RoundedRows:
    """Scratch for the codes and scales of `count` rows, and the loops that fill it. For one tile of a product:

    rows.round(0, count, lambda row: strided(a.at(row, 0)))
    ...
    rows.centre(sums, tile)
    sums.accumulate([rows.codes(row) for row in tile], depth, 1, 0, unroll)
    rows.scale_back(sums, tile, column_scales)
    """

    def __init__(
        self, k: KernelBuilder, rounding: Rounding, lanes: int, count: Dim, depth: Dim, scope: ScratchScope = "private"
    ) -> None:
        self._k = k
        self._rounding = rounding
        self._lanes = lanes
        self._depth = depth
        line = line_elements(rounding.left)
        self.stride = round_up(depth, line)  # from the codes of one row to those of the next
        if not is_open(depth) and self.stride % (_SET_LINES * line) == 0:
            self.stride += line
        self._codes = k.scratch("codes", count * self.stride, scope, rounding.left)
        self._steps = k.scratch("scales", count if rounding.is_scaled else 0, scope)
        self._zeros = k.scratch("zeros", count if rounding.has_zero else 0, scope, rounding.zero_dtype)

    def codes(self, row: Index) -> Pointer:
        """Return where the codes of a row start. The code of 0 fills its last vector."""
        return self._codes + row * self.stride

    def scales(self, first: Index) -> Pointer:
        """Return where the scales of the rows from `first` on lie side by side."""
        return self._steps + first

    def scale(self, row: Index) -> Expr:
        return self.scales(row).load()

    def zero(self, row: Index) -> Expr:
        return (self._zeros + row).load()

    def centre(self, sums: Sums, rows: Sequence[Index]) -> None:
        """Start the sums of a tile so that they leave out its rows' zero points, if they have any."""
        if self._rounding.has_zero:
            sums.centre_rows([self.zero(row) for row in rows])

    def scale_back(self, sums: Sums, rows: Sequence[Index], column_scales: Pointer) -> None:
        """Turn the complete sums of a tile into float32 results."""
        if self._rounding.is_scaled:
            sums.scale([self.scale(row) for row in rows], column_scales)

    def round(
        self, first: Index, count: Index, source: Callable[[Expr], RowReader], depth: Index | None = None
    ) -> None:
        """Fill `count` rows. The reader of row `first + n` is `source(n)`. They may be less deep."""
        k = self._k
        depth = self._depth if depth is None else depth
        if not self._rounding.is_scaled:
            for row in k.loop(count, name="row"):
                self._store_codes(first + row, source(row), depth, None, SIDE_BY_SIDE)
            return
        fitting = _GROUP_BYTES // FLOAT32.nbytes(max(nominal(self._depth), 1))
        most = min(next_power_of_two(max(fitting, 1)), SIDE_BY_SIDE * self._lanes)
        for group in k.pieces(k.let(constant(count), "count"), most, "group"):
            start = k.let(first + group.start, "slot")
            self._round_group(start, group.size, most, lambda row: source(group.start + row), depth)

    def _round_group(
        self, first: Expr, count: Index, most: int, source: Callable[[Expr], RowReader], depth: Index
    ) -> None:
        """Measure all the rows, find their scales, and round them. Each step is a loop whose turns overlap in time."""
        k = self._k
        rounding = self._rounding
        lanes = self._lanes
        partials = [k.scratch("measures", most * lanes, "private", x.dtype) for x in rounding.no_measures(lanes)]
        for row in k.loop(count, name="row"):
            for partial, measure in zip(partials, self._measures(source(row), depth, SIDE_BY_SIDE)):
                k.store(partial + row * lanes, measure)

        factors = k.scratch("factors", round_up(most, lanes), "private")  # 0 for an unusual row
        zeros = k.scratch("zeros", round_up(most, lanes) if rounding.has_zero else 0, "private")
        least_factor = k.register(with_lanes(constant(1, FLOAT32), lanes), "least")
        for rows in k.pieces(count, lanes, "rows"):
            scale = self._scales(partials, rows.start, next_power_of_two(static(rows.size) or min(most, lanes)))
            slot = first + rows.start
            k.assign(least_factor, minimum(least_factor, only_active(scale.factor, rows.size, 1)))
            k.store(factors + rows.start, scale.factor)
            k.store(self._steps + slot, scale.step, active=rows.size)
            if scale.zero is not None:
                k.store(zeros + rows.start, scale.zero)
                k.store(self._zeros + slot, cast(scale.zero, self._zeros.dtype), active=rows.size)

        # A branch in this loop would have LLVM compute each row's addresses anew, which short rows would feel.
        for row in k.loop(count, name="row"):
            zero = k.let((zeros + row).load()) if rounding.has_zero else None
            slot = first + row
            scale = Scale(k.let((factors + row).load()), self.scale(slot), zero)
            self._store_codes(slot, source(row), depth, scale, SIDE_BY_SIDE)
        with k.when(lane(across_lanes("min", least_factor), 0) <= 0):
            for row in k.loop(count, name="row"):
                with k.when((factors + row).load() <= 0):
                    self._round_unusual(first + row, source(row), depth)

    def _scales(self, partials: Sequence[Pointer], first: Expr, count: int) -> Scale:
        """Return the scales of `count` measured rows, one in each lane. Those of an unusual row are 0."""
        k = self._k
        lanes = self._lanes
        measures = []
        for partial, reducer in zip(partials, self._rounding.reducers):
            vectors = [k.let((partial + (first + row) * lanes).load(lanes)) for row in range(count)]
            measures.append(reduced_each(k, reducer, vectors * (lanes // count)))
        return self._scale_or_zeros(measures)

    def _scale_or_zeros(self, measures: Sequence[Expr]) -> Scale:
        is_usual = self._k.let(self._rounding.is_usual(measures))
        parts = (part for part in self._rounding.scale(measures) if part is not None)
        return Scale(*(self._k.let(where(is_usual, part, 0)) for part in parts))

    def _round_unusual(self, slot: Index, read: RowReader, depth: Index) -> None:
        """Round a row again that is tiny, huge or not finite. One of zeros, as flat images give, is right already."""
        running = RunningPeak(self._k, self._lanes)
        for _, vectors in self._vectors(read, depth, 1):
            running.include(vectors[0])
        with self._k.when(running.is_not_zero):
            self._round_by_peak(slot, read, depth, running.of_all_lanes())

    def _round_by_peak(self, slot: Index, read: RowReader, depth: Index, peak: Peak) -> None:
        k = self._k
        rounding = self._rounding

        def divided(steps: MaskedSpan) -> Expr:
            return peak.divided(k.let(self._filled(read(steps))))

        partials = self._measures(divided, depth, 1)
        measures = [k.let(lane(across_lanes(reducer, x), 0)) for reducer, x in zip(rounding.reducers, partials)]
        scale = self._scale_or_zeros(measures)
        k.store(self._steps + slot, scale.step * peak.worth)
        if scale.zero is not None:
            k.store(self._zeros + slot, cast(scale.zero, self._zeros.dtype))
        self._store_codes(slot, divided, depth, scale, 1)

    def _measures(self, read: RowReader, depth: Index, together: int) -> list[Expr]:
        """Return the measures of a row, still spread over the lanes."""
        k = self._k
        rounding = self._rounding
        # The rows of a group hide each other's waits, so a short one needs only one chain of operations.
        is_short = bounds(depth)[1] <= together * self._lanes
        chains: list[list[Register]] = [
            [k.register(x, "measure") for x in rounding.no_measures(self._lanes)]
            for _ in range(1 if is_short else together)
        ]
        for _, vectors in self._vectors(read, depth, together):
            for registers, vector in zip(cycle(chains), vectors):
                for register, value in zip(registers, rounding.measured(registers, vector)):
                    k.assign(register, value)
        measures: list[Expr] = list(chains[0])
        for chain in chains[1:]:
            measures = [combine(*operands) for operands in zip(rounding.reducers, measures, chain)]
        return measures

    def _store_codes(self, slot: Index, read: RowReader, depth: Index, scale: Scale | None, together: int) -> None:
        codes = self._k.pin(self.codes(slot), "codes")
        in_register = FLOAT32.bits // codes.dtype.bits  # vectors of floats whose codes fill one register
        for start, vectors in self._vectors(read, depth, together):
            at_once = in_register if len(vectors) % in_register == 0 else 1
            for number in range(0, len(vectors), at_once):
                floats = joined(vectors[number : number + at_once])
                self._k.store(codes + start + number * self._lanes, self._rounding.codes(floats, scale))

    def _vectors(self, read: RowReader, depth: Index, together: int) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loop over a row, up to `together` vectors at a time. Yield their first step too. Zeros fill the last."""
        lanes = self._lanes
        for span in self._k.masked_tiles(depth, together * lanes, lanes, name="step"):
            offsets = range(0, span.size, lanes)
            parts = [MaskedSpan(span.start + at, min(lanes, span.size - at), span.active) for at in offsets]
            yield span.start, [self._k.let(self._filled(read(part)), "x") for part in parts]

    def _filled(self, vector: Expr) -> Expr:
        return filled(vector, self._lanes, constant(0, FLOAT32))
