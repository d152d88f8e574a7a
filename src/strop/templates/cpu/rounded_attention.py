"""Attention whose two products take operands of 16 bits.

The keys come in parts. Each query keeps its largest score so far, and its sums shrink when a later part has a larger
one. So the scores stay in the nearest cache at any length, and each part's weights have a scale of their own.

The scale of a value is moved into its weight. The weights of a part are then scaled to a fixed sum, and no code of a
value is above `largest_value_code`. So no sum of their products overflows.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, nan, prod
from operator import add
from typing import ClassVar

from strop.graph.task import Variant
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
from strop.ir.sizes import is_open
from strop.ir.tiling import MaskedSpan, Piece, Span
from strop.ops.attention import Attention
from strop.ops.epilogue import EpilogueStep, Scalar, StepResult
from strop.templates import cost, fitted
from strop.templates.cpu.attention import (
    AttentionKernel,
    BlockedAttention,
    block_tails,
    head_size,
    score_tiles,
    skips_keys,
    usual_visible_keys,
    value_tiles,
)
from strop.templates.cpu.attention_softmax import finished, inverse_total, masked_scores, peak_with_sink
from strop.templates.cpu.rounded_heads import (
    LEAST_PEAK,
    PRECISIONS_OF_HEADS,
    RoundedKeysAndValues,
    can_round_heads,
    largest_value_code,
    query_reader,
    rounded_words,
    rounding_cycles,
    transpose_codes,
)
from strop.templates.cpu.single_query import (
    SingleQuery,
    is_attention,
    key_items_knob,
    takes_single_queries,
    unless_few_queries,
)
from strop.templates.cpu.visible_keys import VisibleKeys
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.register_tile import ENOUGH_ROWS, Panels, RegisterTile, Sums, product_cycles, tile_counts
from strop.templates.rounding import RoundedRows, rounding_of
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import SIDE_BY_SIDE, across_lanes, joined, parts

_GROUP = SIDE_BY_SIDE  # keys that go through the softmax together. Parts are whole groups, and groups whole words
_MOST_PART = 1024  # keys; the rounding of their weights adds up to half as much to the sum of those
_WEIGHT_ROOM = 0.99  # of the sum that the weights could have, which leaves room for that

# It is seldom run, so its tiles are those with the least code.
_IN_FLOAT32 = BlockedAttention(RegisterTile(1, 2), RegisterTile(1, 1), panels=1, copy=False, unroll=1)


@dataclass(frozen=True)
class RoundedAttention(Template):
    """Attention in a precision of 16 bits, on a few queries and a part of the keys at a time. Each query has a lane of
    its own. A query whose results are not all finite is computed again in float32, which decides where NaN goes.

    for each query (parallel): if the lengths are open, find the keys that its mask leaves visible
    for each head and few keys (parallel): round the keys and their values
    for each head and block of queries (parallel):
        round the queries, and transpose them
        for each part of the visible keys:
            for each tile of keys: multiply, scale and mask, and note the largest scores
            turn the scores into powers, sum them, and round them
            for each panel of the values' columns and tile of queries: multiply, and add to the earlier parts
        divide by the sums of the powers, finish and store
    """

    template: ClassVar[str] = "rounded_attention"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = PRECISIONS_OF_HEADS

    score_tile: RegisterTile = knob(score_tiles, "keys x vectors of queries held in registers")
    value_tile: RegisterTile = knob(value_tiles, "queries x vectors of columns held in registers")
    part: int = knob([144, 264], "keys whose scores are held at once")
    unroll: int = knob([2, 4], "words of a sum in one turn of its loop")
    key_items: int = key_items_knob()

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not variant.task.precision or not is_attention(variant, Attention):
            return False
        return can_round_heads(variant) and not is_open(head_size(variant).columns)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        visible = VisibleKeys(k, io, skips=skips_keys(io.variant))
        with unless_few_queries(k, io, visible, self.key_items):
            self._emit_blocks(k, io, visible)

    def _emit_blocks(self, k: KernelBuilder, io: Operands, visible: VisibleKeys) -> None:
        kernel = _RoundedKernel(k, io, self)
        in_float32 = AttentionKernel(k, io, _IN_FLOAT32)
        queries = kernel.size.queries
        for *head, number in k.parallel(*io.output.shape[:-2], ceil_div(queries, kernel.block_size)):
            first = number * kernel.block_size
            block = Piece(first, k.let(clamp(queries - first, 1, kernel.block_size), "count"))
            kernel.start(head, block)
            for part in kernel.parts(visible.of((*head, first), len(head), block.size)):
                for panel in k.masked_tile(queries, kernel.block_size, kernel.lanes, number):
                    kernel.score(head, panel, panel.start - first, part)
                kernel.weigh(head, block, part)
                for known_block in k.piece(queries, kernel.block_size, number):
                    kernel.multiply_values(head, known_block, part)
            is_finite = kernel.is_finite(Piece(constant(0), block.size))
            with k.when(~is_finite):
                for vector in kernel.vectors(block):
                    in_float32.attend(head, Piece(first + vector.start, vector.size), visible)
            kernel.finish(head, block, is_finite)

    def estimate(self, workload: Workload) -> float:
        if takes_single_queries(workload):
            return SingleQuery(self.key_items).estimate(workload)
        size = head_size(workload.variant)
        heads = prod(workload.task.output.shape[:-2])
        block_size = self.score_tile.vectors * workload.target.lanes
        keys = usual_visible_keys(workload, min(block_size, size.queries))
        blocks = tile_counts(size.queries, block_size)
        one_head = sum(count * self._block_cycles(workload, queries, keys) for queries, count in blocks)
        count = ceil_div(size.queries, block_size)
        fill = size.queries / (count * min(block_size, size.queries))
        cycles = cost.on_threads(workload, heads * one_head, heads * count, fill)
        return cycles + RoundedKeysAndValues.cycles(workload)

    def _block_cycles(self, workload: Workload, queries: int, keys: int) -> float:
        """Return the time of a block with so many queries, which see so many keys."""
        target = workload.target
        lanes = target.lanes
        dot = workload.dot
        size = head_size(workload.variant)
        variant = workload.kernel_variant
        score_tile = self.score_tile
        is_masked = is_open(head_size(variant).queries) and queries < score_tile.vectors * lanes
        if is_masked or queries <= lanes:
            score_tile = RegisterTile(max(score_tile.rows, ENOUGH_ROWS), 1)
        query_vectors = ceil_div(queries, lanes)
        result_vectors = queries * ceil_div(size.columns, lanes)
        is_scaled = rounding_of(dot).is_scaled
        one_score = fitted.ROUNDED_SOFTMAX + (fitted.SCALED_SOFTMAX if is_scaled else 0)
        part_size = self.part_size(variant)

        compute = fitted.ROUNDED_BLOCK + queries * rounding_cycles(workload, size.depth)
        compute += result_vectors * (fitted.ROUNDED_RESULT + epilogue_cycles(workload.variant))
        for part, count in tile_counts(keys, part_size):
            one_part = product_cycles(score_tile, target, part, queries, size.depth, self.unroll, dot)
            one_part += product_cycles(self.value_tile, target, queries, size.columns, part, self.unroll, dot)
            one_part += query_vectors * (part * one_score + fitted.ROUNDED_PART) + result_vectors
            compute += count * one_part

        # Scores take the room of two codes. They are written and read again, and so are the weights.
        score_codes = 3 * query_vectors * lanes
        memory = cost.fetch(workload, 2 * keys * score_codes, min(keys, part_size) * score_codes)
        memory += cost.fetch(workload, keys * (size.depth + size.columns), size.keys * (size.depth + size.columns))
        return cost.overlapped(compute, memory, fitted.ATTENTION_HIDDEN)

    def part_size(self, variant: Variant) -> int:
        """Return the keys in each part but the last. A fixed number of keys is shared about evenly."""
        keys = head_size(variant).keys
        most = min(self.part, _MOST_PART)
        return round_up(most if is_open(keys) else ceil_div(keys, ceil_div(keys, most)), _GROUP)

    def code_key(self, workload: Workload) -> Hashable:
        return replace(self, part=self.part_size(workload.variant))


def _without_factor(steps: Sequence[EpilogueStep]) -> tuple[float, Sequence[EpilogueStep]]:
    """Return the number by which the steps first multiply the product, and the steps that are left to do then."""
    product = StepResult(0)
    if not steps or steps[0].function != "mul" or any(product in step.args for step in steps[1:]):
        return 1, steps
    factors = [x for x in steps[0].args if isinstance(x, Scalar)]
    if len(factors) != 1 or product not in steps[0].args:
        return 1, steps
    return factors[0].value, (EpilogueStep("identity", (product,)), *steps[1:])


class _RoundedKernel:
    """Emits the parts of the algorithm. What it keeps for each query is indexed from the first of the block.

    Lanes beyond the last query hold anything, and reach no result.
    """

    def __init__(self, k: KernelBuilder, io: Operands, schedule: RoundedAttention) -> None:
        """Reserve the scratch, and emit the stage that rounds keys and values."""
        assert isinstance(io.variant.task.op, Attention)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.schedule = schedule
        self.lanes = lanes = io.target.lanes
        self.size = size = head_size(io.variant)
        self.block_size = block_size = schedule.score_tile.vectors * lanes
        self.part_size = schedule.part_size(io.variant)
        self.rounding = rounding_of(io.dot)
        # The scores' own factor joins the queries' scales, if they have any.
        steps = self.op.steps
        self.score_factor, self.steps = _without_factor(steps) if self.rounding.is_scaled else (1.0, steps)

        self.memory = RoundedKeysAndValues(k, io, schedule.value_tile.vectors * lanes)
        self.queries = RoundedRows(k, self.rounding, lanes, block_size, size.depth)
        self.query_panels = Panels(size.depth, block_size, block_size, lanes, dot=io.dot)
        self.query_panel = k.scratch("queries", self.query_panels.size, "private", io.dot.right)
        self.scores = k.scratch("scores", (self.part_size + _GROUP) * block_size, "private")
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
        return self.scores + query * (self.part_size + _GROUP) + key * self.lanes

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
        first = k.let(visible.start // _GROUP, "group") * _GROUP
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

        tile_keys = self.schedule.score_tile.rows
        if len(places) == 1:  # a single vector leaves registers for more keys
            tile_keys = max(tile_keys, ENOUGH_ROWS)
        for tile in k.tiles(part.size, tile_keys, name="keys"):
            first_row = k.let(self.memory.row(head, part.start + tile.start), "row")
            sums = Sums(k, (tile.size, panel.size), codes, panels, None, self.io.target, read=read_queries)
            rows = [keys.codes(first_row + row) for row in range(tile.size)]
            sums.accumulate(rows, panels.padded_depth, 1, 0, self.schedule.unroll)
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
            for padding in range(_GROUP - 1):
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
        for number in self.k.loop(ceil_div(constant(part.size), _GROUP), name="group"):
            yield Span(number * _GROUP, _GROUP)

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
        tile_rows = self.schedule.value_tile.rows
        tails = block_tails(self.block_size, tile_rows)
        steps = ceil_div(constant(part.size), panels.products) * panels.products
        for columns in k.tiles(panels.columns, panels.width, name="columns"):
            panel = self.memory.value_panel(head, columns)
            for tile in k.tiles(block.size, tile_rows, name="queries", tails=tails):
                shape = (tile.size, round_up(columns.size, self.lanes))
                sums = Sums(k, shape, panel, panels, None, self.io.target, has_whole_words=True)
                rows = [self.weights + query * panels.products for query in tile.indices()]
                sums.accumulate(rows, steps, self.block_size, part.start, self.schedule.unroll)
                for row, query in enumerate(tile.indices()):
                    kept = k.let((self.kept + query).load(), "kept")
                    scale = k.let((self.weight_scales + query).load(), "scale") if self.rounding.is_scaled else None
                    for column, product in sums.row(row):
                        place = self.results.at(query, columns.start + column)
                        added = product if scale is None else cast(product, FLOAT32) * scale
                        k.store(place, fma(place.load(self.lanes), kept, added))

    def is_finite(self, queries: Piece) -> Expr:
        """Return whether all the results of some of the block's queries are. Times 0, any other gives NaN."""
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
