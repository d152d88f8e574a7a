"""The loops of the `rounded_attention` template.

The keys come in parts. Each query keeps its largest score so far, and its sums shrink when a later part has a larger
one. So the scores stay in the nearest cache at any length, and each part's weights have a scale of their own.

The scale of a value is moved into its weight. The weights of a part are then scaled to a fixed sum, and no code of a
value is above `largest_value_code`. So no sum of their products overflows.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import inf, nan
from operator import add

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INT32
from strop.ir.expr import (
    Expr,
    Index,
    apply,
    cast,
    clamp,
    constant,
    equal,
    fma,
    lane,
    maximum,
    static,
    where,
    with_lanes,
)
from strop.ir.loops import Pointer, Register, View, ceil_div, round_up
from strop.ir.tiling import MaskedSpan, Piece, Span
from strop.ops.attention import Attention
from strop.ops.epilogue import EpilogueStep, Scalar, StepResult
from strop.templates.cpu.attention import block_tails, head_size
from strop.templates.cpu.attention_softmax import finished, inverse_total, masked_scores, peak_with_sink
from strop.templates.cpu.rounded_heads import (
    LEAST_PEAK,
    RoundedKeysAndValues,
    largest_value_code,
    query_reader,
    rounded_words,
    transpose_codes,
)
from strop.templates.operands import Operands
from strop.templates.register_tile import ENOUGH_ROWS, Panels, RegisterTile, Sums
from strop.templates.rounding import RoundedRows, rounding_of
from strop.templates.vectors import SIDE_BY_SIDE, across_lanes, joined, parts

KEY_GROUP = SIDE_BY_SIDE  # keys that go through the softmax together. A part is whole groups, a group whole words
MOST_PART = 1024  # keys. Rounding can add 1/2 to each weight's code, and so half this number to their sum
_WEIGHT_ROOM = 0.99  # the share of the largest safe sum that the weights are scaled to, to leave room for that


def _without_factor(steps: Sequence[EpilogueStep]) -> tuple[float, Sequence[EpilogueStep]]:
    """Return the number by which the steps first multiply the product, and the steps that are left to do then."""
    product = StepResult(0)
    if not steps or steps[0].function != "mul" or any(product in step.args for step in steps[1:]):
        return 1, steps
    factors = [x for x in steps[0].args if isinstance(x, Scalar)]
    if len(factors) != 1 or product not in steps[0].args:
        return 1, steps
    return factors[0].value, (EpilogueStep("identity", (product,)), *steps[1:])


class RoundedAttentionKernel:
    """Emits the parts of the algorithm. What it keeps for each query is indexed from the first of the block.

    Lanes beyond the last query hold anything, and reach no result.
    """

    def __init__(
        self,
        k: KernelBuilder,
        io: Operands,
        score_tile: RegisterTile,
        value_tile: RegisterTile,
        part_size: int,
        unroll: int,
    ) -> None:
        """Reserve the scratch, and emit the stage that rounds keys and values."""
        assert isinstance(io.variant.task.op, Attention)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.score_tile = score_tile
        self.value_tile = value_tile
        self.unroll = unroll
        self.lanes = lanes = io.target.lanes
        self.size = size = head_size(io.variant)
        self.block_size = block_size = score_tile.vectors * lanes
        self.part_size = part_size
        self.rounding = rounding_of(io.dot)
        # The scores' own factor joins the queries' scales, if they have any.
        steps = self.op.steps
        self.score_factor, self.steps = _without_factor(steps) if self.rounding.is_scaled else (1.0, steps)

        self.memory = RoundedKeysAndValues(k, io, value_tile.vectors * lanes)
        self.queries = RoundedRows(k, self.rounding, lanes, block_size, size.depth)
        self.query_panels = Panels(size.depth, block_size, block_size, lanes, dot=io.dot)
        self.query_panel = k.scratch("queries", self.query_panels.size, "private", io.dot.right)
        self.scores = k.scratch("scores", (self.part_size + KEY_GROUP) * block_size, "private")
        self.weights = k.scratch("weights", self.part_size * self.block_size, "private", io.dot.left)  # a panel
        width = round_up(size.columns, lanes)
        self.results = View(k.scratch("results", block_size * width, "private"), (block_size, width), (width, 1))
        self.old_peaks = k.scratch("old_peaks", block_size, "private")  # the largest scores before this part
        self.peaks = k.scratch("peaks", block_size, "private")
        self.totals = k.scratch("totals", block_size, "private")
        self.kept = k.scratch("kept", block_size, "private")  # the factor on the earlier parts' results
        self.weight_scales = k.scratch("weight_scales", block_size, "private")

    def _scores_at(self, key: Index, query: Expr) -> Pointer:
        """Return where a vector of queries has its scores for one key. Those for the next key follow."""
        return self.scores + query * (self.part_size + KEY_GROUP) + key * self.lanes

    def _vector(self, value: float) -> Expr:
        return with_lanes(constant(value, FLOAT32), self.lanes)

    def vectors(self, block: Piece) -> Iterator[Piece]:
        """Loop over a block's queries, a vector at a time."""
        for number in self.k.loop(ceil_div(constant(block.size), self.lanes), name="vector"):
            first = number * self.lanes
            yield Piece(first, self.k.let(clamp(block.size - first, 1, self.lanes), "active"))

    def parts(self, visible: Piece) -> Iterator[Piece]:
        """Loop over the parts of the visible keys. The first may start with some hidden ones."""
        k = self.k
        count = static(visible.size)
        if count is not None and count <= self.part_size:
            yield visible
            return
        first = k.let(visible.start // KEY_GROUP, "group") * KEY_GROUP
        end = k.let(visible.start + visible.size, "end")
        for number in k.loop(ceil_div(end - first, self.part_size), name="part"):
            start = first + number * self.part_size
            yield Piece(start, k.let(clamp(end - start, 1, self.part_size), "keys"))

    def start(self, head: Sequence[Expr], block: Piece) -> None:
        """Fill the panel of queries, and give each the sums of no keys."""
        k = self.k
        lanes = self.lanes
        self.queries.round(0, block.size, query_reader(self.io, head, block.start))
        for vector in self.vectors(block):
            to = self.query_panel + vector.start * self.query_panels.products
            transpose_codes(k, self.queries, vector.start, self.query_panels, to, self.block_size)
            queries = MaskedSpan(block.start + vector.start, lanes, constant(vector.size))
            peak, total = peak_with_sink(k, self.io, head, queries, self._vector(FLOAT32.min))
            k.store(self.peaks + vector.start, peak)
            k.store(self.totals + vector.start, total)
        for number in k.loop(block.size * (self.results.shape[1] // lanes), name="vector"):
            k.store(self.results.start + number * lanes, self._vector(0))

    def score(self, head: Sequence[Expr], panel: MaskedSpan, first: Expr, part: Piece) -> None:
        """Store the scaled and masked scores of the block's queries from `first` on, and raise their peaks."""
        k = self.k
        lanes = self.lanes
        keys = self.memory.keys
        panels = self.query_panels
        codes = k.pin(self.query_panel + first * panels.products)
        places = [first + query for query in range(0, panel.size, lanes)]
        peaks = [k.register((self.peaks + place).load(lanes), "peak") for place in places]
        for place, peak in zip(places, peaks):
            k.store(self.old_peaks + place, peak)
            if self.rounding.is_scaled:
                k.store(self.weight_scales + place, self.queries.scales(place).load(lanes) * self.score_factor)

        def read_queries(step: Expr, query: int) -> Expr:
            return (codes + step * self.block_size + query * panels.products).load(lanes * panels.products)

        tile_keys = self.score_tile.rows
        if len(places) == 1:  # a single vector leaves registers for more keys
            tile_keys = max(tile_keys, ENOUGH_ROWS)
        for tile in k.tiles(part.size, tile_keys, name="keys"):
            first_row = k.let(self.memory.row(head, part.start + tile.start), "row")
            sums = Sums(k, (tile.size, panel.size), codes, panels, None, self.io.target, read=read_queries)
            rows = [keys.codes(first_row + row) for row in range(tile.size)]
            sums.accumulate(rows, panels.padded_depth, 1, 0, self.unroll)
            for row, key in enumerate(tile.indices()):
                for (query, product), peak in zip(sums.row(row), peaks):
                    queries = MaskedSpan(panel.start + query, product.lanes, panel.active)
                    if self.rounding.is_scaled:
                        scale = (self.weight_scales + first + query).load(product.lanes) * keys.scale(first_row + row)
                        product = cast(product, FLOAT32) * scale
                    score = masked_scores(k, self.io, self.steps, product, head, queries, part.start + key)
                    k.store(self._scores_at(key, first + query), score)
                    k.assign(peak, maximum(peak, score))
        for place, peak in zip(places, peaks):
            k.store(self.peaks + place, peak)
            for padding in range(KEY_GROUP - 1):
                k.store(self._scores_at(part.size + padding, place), self._vector(-inf))

    def weigh(self, head: Sequence[Expr], block: Piece, part: Piece) -> None:
        """Turn a part's scores into the codes of their powers, and bring each query's total up to date."""
        k = self.k
        lanes = self.lanes
        for vector in self.vectors(block):
            query = vector.start
            peak = k.let((self.peaks + query).load(lanes), "peak")
            total = k.register(self._vector(0), "total")
            groups = self._powers(query, part, peak, total)
            if self.rounding.is_scaled:
                self._round_scaled(head, query, part, groups)
            else:
                for keys, powers in groups:
                    self._store_weights(query, keys, powers, None)
            kept = k.let(apply("exp_of_negative", (self.old_peaks + query).load(lanes) - peak), "kept")
            k.store(self.kept + query, kept)
            k.store(self.totals + query, fma((self.totals + query).load(lanes), kept, total))

    def _groups(self, part: Piece) -> Iterator[Span]:
        for number in self.k.loop(ceil_div(constant(part.size), KEY_GROUP), name="group"):
            yield Span(number * KEY_GROUP, KEY_GROUP)

    def _powers(self, query: Expr, part: Piece, peak: Expr, total: Register) -> Iterator[tuple[Span, list[Expr]]]:
        """Loop over the groups of keys, and yield their powers for one vector of queries. Add those to `total`."""
        k = self.k
        for keys in self._groups(part):
            differences = [self._scores_at(key, query).load(self.lanes) - peak for key in keys.indices()]
            powers = parts(k.let(apply("rough_exp_of_negative", joined(differences)), "powers"), self.lanes)
            k.assign(total, total + reduce(add, powers))
            yield keys, powers

    def _round_scaled(
        self, head: Sequence[Expr], query: Expr, part: Piece, groups: Iterator[tuple[Span, list[Expr]]]
    ) -> None:
        """Multiply the powers by their values' peaks, and then round them with one scale for each query."""
        k = self.k
        value_peaks = k.pin(self.memory.value_peaks(head, part.start))
        largest = k.register(self._vector(LEAST_PEAK), "largest")
        total = k.register(self._vector(0), "total")
        for keys, powers in groups:
            weights = [k.let(power * (value_peaks + key).load()) for key, power in zip(keys.indices(), powers)]
            for key, weight in zip(keys.indices(), weights):
                k.store(self._scores_at(key, query), weight)
            of_group = k.let(reduce(add, weights))
            k.assign(largest, maximum(largest, of_group))  # no single weight is larger
            k.assign(total, total + of_group)

        dtype = self.weights.dtype
        value_code = largest_value_code(dtype)
        largest_sum = dtype.max if dtype.is_float else INT32.max
        by_total = total * (value_code / (largest_sum * _WEIGHT_ROOM))
        step = k.let(maximum(by_total, largest * (1 / (dtype.max - 1))), "step")  # NaN in the total stays
        factor = k.let(1 / step, "factor")
        for keys in self._groups(part):
            self._store_weights(
                query, keys, [self._scores_at(key, query).load(self.lanes) for key in keys.indices()], factor
            )
        k.store(self.weight_scales + query, where(equal(total, 0), 0, step) * (1 / value_code))  # no subnormals

    def _store_weights(self, query: Expr, keys: Span, weights: Sequence[Expr], factor: Expr | None) -> None:
        products = self.query_panels.products
        factors = [] if factor is None else [factor] * products
        for at in range(0, keys.size, products):
            words = rounded_words(weights[at : at + products], factors, self.weights.dtype)
            self.k.store(self.weights + (keys.start + at) * self.block_size + query * products, words)

    def multiply_values(self, head: Sequence[Expr], block: Piece, part: Piece) -> None:
        """Multiply a part's weights by its values, and add that to what is kept of the earlier parts."""
        k = self.k
        panels = self.memory.panels
        tile_rows = self.value_tile.rows
        tails = block_tails(self.block_size, tile_rows)
        steps = ceil_div(constant(part.size), panels.products) * panels.products
        for columns in k.tiles(panels.columns, panels.width, name="columns"):
            panel = self.memory.value_panel(head, columns)
            for tile in k.tiles(block.size, tile_rows, name="queries", tails=tails):
                shape = (tile.size, round_up(columns.size, self.lanes))
                sums = Sums(k, shape, panel, panels, None, self.io.target, has_whole_words=True)
                rows = [self.weights + query * panels.products for query in tile.indices()]
                sums.accumulate(rows, steps, self.block_size, part.start, self.unroll)
                for row, query in enumerate(tile.indices()):
                    kept = k.let((self.kept + query).load(), "kept")
                    scale = k.let((self.weight_scales + query).load(), "scale") if self.rounding.is_scaled else None
                    for column, product in sums.row(row):
                        place = self.results.at(query, columns.start + column)
                        added = product if scale is None else cast(product, FLOAT32) * scale
                        k.store(place, fma(place.load(self.lanes), kept, added))

    def is_finite(self, queries: Piece) -> Expr:
        """Return whether all results of these queries are finite. Infinity or NaN times 0 gives NaN."""
        k = self.k
        lanes = self.lanes
        zeros = k.register(self._vector(0), "zeros")
        for number in k.loop(queries.size, name="query"):
            query = queries.start + number
            for columns in k.tiles(self.results.shape[1], SIDE_BY_SIDE * lanes, name="columns"):
                vectors = [
                    self.results.at(query, columns.start + at).load(lanes) for at in range(0, columns.size, lanes)
                ]
                k.assign(zeros, zeros + reduce(add, vectors) * 0)
        return k.let(equal(lane(across_lanes("sum", k.let(zeros)), 0), 0), "is_finite")

    def finish(self, head: Sequence[Expr], block: Piece, all_are_finite: Expr) -> None:
        """Store the results of each query that has only finite ones.

        They replace any that were computed in float32. So a NaN in one query, which may be a sample of a batch, does
        not change another's rounding.
        """
        k = self.k
        lanes = self.lanes
        for vector in self.vectors(block):
            total = k.let((self.totals + vector.start).load(lanes), "total")
            if not self.op.masked_softmax:  # a plain softmax of nothing but minus infinity is NaN
                total = where(total > 0, total, nan)
            k.store(self.totals + vector.start, inverse_total(self.io, total))
        for query in k.loop(block.size, name="query"):
            is_finite = k.register(all_are_finite, "is_finite")
            with k.when(~all_are_finite):
                k.assign(is_finite, self.is_finite(Piece(query, 1)))
            with k.when(is_finite):
                self._finish_query(head, block, query)

    def _finish_query(self, head: Sequence[Expr], block: Piece, query: Expr) -> None:
        """Divide a query's results by its total, apply the epilogue, and store them."""
        k = self.k
        lanes = self.lanes
        scale = k.let((self.totals + query).load(), "scale")
        for columns in k.tiles(self.size.columns, SIDE_BY_SIDE * lanes, name="columns"):
            results = []
            for at in range(0, columns.size, lanes):
                sums = self.results.at(query, columns.start + at).load(min(lanes, columns.size - at))
                results.append((finished(self.op, sums, scale), (*head, block.start + query, columns.start + at)))
            self.io.finish(results, len(head) + 1)
