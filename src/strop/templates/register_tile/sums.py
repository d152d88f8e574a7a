"""The code of a register tile."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from strop.ir import expr
from strop.ir.builder import KernelBuilder, MaskedSpan, Piece, Span
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, cast, constant, repeated, static, with_lanes
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.ir.narrow_numbers import widen
from strop.ir.sizes import Dim, is_open
from strop.targets import Target
from strop.targets.dots import MULTIPLY_THEN_ADD
from strop.templates.register_tile.bursts import bursts
from strop.templates.register_tile.choice import holds_inputs
from strop.templates.register_tile.panels import Panels, input_offset, line_elements
from strop.templates.register_tile.prefetches import (
    OpenPrefetches,
    PanelInUse,
    PrefetchRange,
    PrefetchRows,
    PrefetchSlot,
    PrefetchStream,
    just_ahead,
    prefetch_streams,
)
from strop.templates.scalars import add_by_column, pinned_together, scalars_by_lane
from strop.templates.tile_inputs import PairedRows, converted, widened_pieces
from strop.templates.vectors import filled

_WIDENED_WORDS = 2  # in a turn; in a longer one, LLVM finds no way to use all the registers without spilling


Reader: TypeAlias = Callable[[Expr, int], Expr]  # it loads the vector of weights at a step and a column


class Sums:
    """The accumulators of one tile, which start at zero. Call `accumulate` to add to them, and then read `results`.

    shape: The tile's rows and columns.
    panel: The start of the tile's weights.
    panels: The layout of the weights.
    turn: The tile's slot among those that prefetch the next panel. With `None`, it does not prefetch that.
    target: If it is given, the tile multiplies by lane where the target can.
    wanted, wanted_rows: Other memory that the tile prefetches.
    active: How many columns exist, if the panel is read in place and is one masked vector.
    steps_ahead: How far ahead the tile prefetches in its own panel.
    is_cold: Whether nothing has prefetched the panel. The tile then does, just ahead of its sums.
    copy: Where to store a panel of a narrower type as it is widened.
    read: A function that loads weights which lie in no panel.
    has_whole_words: Whether the inputs of each word lie side by side. Their stride then only leads to a word's start.
    """

    def __init__(
        self,
        k: KernelBuilder,
        shape: tuple[int, int],
        panel: Pointer,
        panels: Panels,
        turn: PrefetchSlot | None,
        target: Target | None = None,
        wanted: Sequence[PrefetchRange] = (),
        active: Expr | None = None,
        steps_ahead: int = 0,
        copy: Pointer | None = None,
        read: Reader | None = None,
        has_whole_words: bool = False,
        wanted_rows: PrefetchRows | None = None,
        is_cold: Expr | None = None,
    ) -> None:
        self.k = k
        self.panel = panel
        self.panels = panels
        self.depth = panels.padded_depth
        self.strides = panels.strides
        self.slot = turn
        self.target = target
        self.wanted = wanted
        self.wanted_rows = wanted_rows
        self.is_cold = is_cold
        self.active = active
        self.steps_ahead = steps_ahead
        self.copy = copy
        self.read = read
        self.has_whole_words = has_whole_words
        self.dot = panels.dot or (target.dot(FLOAT32) if target else MULTIPLY_THEN_ADD)
        self.lanes = panels.lanes
        rows, self.columns = shape
        self.width = round_up(self.columns, self.lanes)
        vectors = self.width // self.lanes
        self.by_lane = target is not None and holds_inputs(target, rows, vectors, self.dot)
        # A conversion that changes the inputs' values has to wait for `centre`, which makes up for it.
        self._inputs_as = None if input_offset(self.dot) else self.dot.inputs_as
        zero = with_lanes(constant(0, self.dot.accumulator), self.lanes)
        self.registers = [[k.register(zero) for _ in range(vectors)] for _ in range(rows)]

    def centre(self, zero: Expr) -> None:
        """Start the sums so that the results are as if `zero` had been subtracted from every input.

        Call it before `accumulate`. The results are right only after all the panel's steps have been accumulated.
        """
        self.start_from([self.k.let(vector) for vector in self.panels.centring(self.panel, self.columns, zero)])

    def centre_rows(self, zeros: Sequence[Expr]) -> None:
        """Like `centre`, with a zero point for each row."""
        self._inputs_as = self.dot.inputs_as
        for registers, zero in zip(self.registers, zeros, strict=True):
            for register, vector in zip(registers, self.panels.centring(self.panel, self.columns, zero)):
                self.k.assign(register, vector)

    def start_from(self, vectors: Sequence[Expr]) -> None:
        """Like `centre`, from the vectors that `Panels.centring` returns. You may add a bias to them first."""
        self._inputs_as = self.dot.inputs_as
        for registers in self.registers:
            for register, vector in zip(registers, vectors, strict=True):
                self.k.assign(register, vector)

    def accumulate(
        self,
        rows: Sequence[Pointer],
        steps: Index,
        stride: Dim,
        first: Index,
        unroll: int,
        each_turn: Callable[[Span], None] | None = None,
    ) -> None:
        """Write the loop that adds `steps` products to each sum.

        `rows` has the address of each row's first input. A row's inputs lie `stride` apart. One turn of the loop takes
        `unroll` words of each row.

        The weights start at step `first` of the panel, which must be the start of a word. If the steps end inside a
        word, the other weights of that word must be zero.

        `each_turn` is called with the steps of each whole turn. It may add prefetches.
        """

        def add_piece(piece: Piece, starts: Sequence[Pointer], step_stride: Dim) -> None:
            in_piece = each_turn and (lambda span: each_turn(Span(piece.start + span.start, span.size)))
            self._accumulate(starts, piece.size, step_stride, first + piece.start, unroll, in_piece)

        if self.dot.burst:
            totals = self.registers
            for piece, halves in bursts(self.k, totals, steps, self.dot):
                self.registers = halves
                add_piece(piece, [row + piece.start * stride for row in rows], stride)
            self.registers = totals
        elif self._inputs_as and not self.dot.by_lane and rows[0].dtype != self._inputs_as:
            for piece, copies in widened_pieces(self.k, rows, steps, stride, self.dot, self.lanes):
                add_piece(piece, copies, 1)
        else:
            self._accumulate(rows, steps, stride, first, unroll, each_turn)

    def _accumulate(
        self,
        rows: Sequence[Pointer],
        steps: Index,
        stride: Dim,
        first: Index,
        unroll: int,
        each_turn: Callable[[Span], None] | None,
    ) -> None:
        k = self.k
        products = self.dot.products
        assert self.copy is None or first == 0
        step_stride = self.strides[0] if self.strides else self.width
        weights = k.pin(self.panel + first * step_stride, "weights")
        rows = pinned_together(k, rows) if self.by_lane else [k.pin(row, "row") for row in rows]
        turn_steps = self._words_a_turn(steps, unroll) * products
        streams = list(self._prefetch_streams(weights, first, turn_steps))
        paired = PairedRows(k, self.registers) if self.dot.rows_at_once > 1 else None

        tails = range(min(products, turn_steps - 1), 0, -1)  # single words, and then a part of one
        for span in k.tiles(steps, turn_steps, name="step", tails=tails):
            for stream in streams:
                stream.emit(k, span)
            if each_turn and span.size == turn_steps:
                each_turn(span)
            if self.wanted_rows and span.size == turn_steps:
                self.wanted_rows.emit(k, Span(first + span.start, span.size))
            if self.is_cold is not None:
                with k.when(self.is_cold):
                    just_ahead(weights, self.width, turn_steps).emit(k, span)
            for step in span.indices() if self.steps_ahead else ():
                for column in range(0, self.width, line_elements(weights.dtype)):
                    k.prefetch(weights + (step + self.steps_ahead) * step_stride + column)
            words = [Span(span.start + at, min(products, span.size - at)) for at in range(0, span.size, products)]
            offsets = [word.start * stride for word in words]
            inputs = [[row + offset for row in rows] for offset in offsets]
            is_contiguous = products == 1 or (stride == 1 and span.size % products == 0)
            if paired:
                for word, places in zip(words, inputs):
                    paired.add(
                        [self._word(at, word.size, stride) for at in places], self._weights(weights, first, word)
                    )
            elif self.by_lane and is_contiguous:
                for word, held in zip(words, scalars_by_lane(k, inputs, self.lanes, products, self._converted)):
                    add_by_column(k, self.registers, held, self._weights(weights, first, word), expr.dot)
            else:
                for word, places in zip(words, inputs):
                    self._add_by_row(places, word.size, stride, list(self._weights(weights, first, word)))
        if paired:
            paired.finish()

    def _words_a_turn(self, steps: Index, unroll: int) -> int:
        words = static(ceil_div(constant(steps), self.dot.products))
        count = unroll
        if words is not None and words < 2 * unroll:  # a loop of one turn and a bit is not worth having
            count = words
        if self.by_lane:  # in a longer turn, LLVM loads the next inputs early and spills the sums
            return min(count, self.lanes)
        if self._inputs_as:
            return min(count, _WIDENED_WORDS)
        return count

    def _prefetch_streams(
        self, weights: Pointer, first: Index, turn_steps: int
    ) -> Iterator[PrefetchStream | OpenPrefetches]:
        """Yield the streams of prefetches, as they stand at step `first`."""
        k = self.k
        depth = self.depth
        panel_size = depth * self.width
        turn_size = turn_steps * self.width
        if self.slot and is_open(self.slot.of):
            panel = PanelInUse(self.panel, depth, self.width, first, weights)
            yield OpenPrefetches(k, self.target, panel, self.slot, turn_steps)
        elif self.slot:
            streams = prefetch_streams(self.target, turn_size, self.slot, self.panel.dtype)
            # All the tiles and their streams share one panel, so each stream moves that much slower than the sum.
            slowdown = self.slot.of * streams
            progress = (self.slot.number * depth + first) * self.width // slowdown
            ahead = k.pin(self.panel + panel_size + progress, "ahead")
            for stream in range(streams):
                yield PrefetchStream(ahead + stream * panel_size // streams, ceil_div(turn_size, slowdown), turn_steps)
        for start, size in self.wanted:
            ahead = k.pin(start + first * size // depth, "ahead")
            yield PrefetchStream(ahead, ceil_div(turn_steps * size, depth), turn_steps)

    def _weights(self, start: Pointer, first: Index, word: Span) -> Iterator[Expr]:
        """Load the weights for one word of steps. Each vector of columns is loaded only when it is asked for."""
        products = self.dot.products
        for column in range(0, self.width, self.lanes):
            if self.read:
                vector = self.read(first + word.start, column)
            elif self.strides is None:
                vector = (start + word.start * self.width + column * products).load(self.lanes * products)
                if vector.dtype.is_float and vector.dtype.bits < self.dot.right.bits:
                    vector = self.k.let(widen(vector), "w")
                if self.copy is not None:
                    self.k.store(self.copy + word.start * self.width + column, vector)
            else:
                columns = MaskedSpan(constant(column), min(self.lanes, self.columns - column), self.active)
                vector = self.panels.gather(start, self.strides, word, columns)
            yield self.k.let(cast(vector, self._inputs_as or vector.dtype), "w")

    def _converted(self, inputs: Expr) -> Expr:
        return converted(inputs, self._inputs_as) if self._inputs_as else inputs

    def _word(self, place: Pointer, steps: int, stride: Dim) -> Expr:
        """Load some steps of one row, with zeros to fill a word."""
        word = place.load(steps, stride if steps > 1 and not self.has_whole_words else 1)
        return self._converted(filled(word, self.dot.products, constant(0, word.dtype)))

    def _add_by_row(self, places: Sequence[Pointer], steps: int, stride: Dim, weights: Sequence[Expr]) -> None:
        """Broadcast one word of each row in turn, and multiply it by every vector of weights."""
        for place, registers in zip(places, self.registers, strict=True):
            inputs = self.k.let(repeated(self._word(place, steps, stride), self.lanes), "x")
            for register, vector in zip(registers, weights):
                self.k.assign(register, expr.dot(inputs, vector, register))

    def scale(self, row_scales: Sequence[Expr], column_scales: Pointer) -> None:
        """Turn the sums into float32, and multiply each by the scales of its column and its row.

        The column's scale is applied first. A row with a huge scale then overflows only if its result does.
        """
        k = self.k
        by_column = [k.let((column_scales + at).load(self.lanes)) for at in range(0, self.width, self.lanes)]
        for registers, row_scale in zip(self.registers, row_scales, strict=True):
            by_row = k.let(row_scale, "scale")
            registers[:] = [k.register(cast(x, FLOAT32) * scale * by_row) for x, scale in zip(registers, by_column)]

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        """Yield the first column and the vector, for each vector of one row's sums. Padding lanes are cut off."""
        for column, register in zip(range(0, self.width, self.lanes), self.registers[number]):
            yield column, with_lanes(register, min(self.lanes, self.columns - column))

    def results(self, rows: Sequence[Sequence[Expr]], first: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
        """Return the sums in the form that `Operands.finish` takes.

        `rows` has the index of each row in the output. `first` is the tile's first column.
        """
        return [
            (vector, (*index, first + column))
            for number, index in enumerate(rows)
            for column, vector in self.row(number)
        ]
