"""Round the queries, keys and values of attention to 16 bits.

Each query, key and value has a scale of its own. So a key that is masked, whatever it holds, costs the others nothing.
"""

from collections.abc import Callable, Sequence
from math import prod

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.dtypes import FLOAT32, INT32, DType
from strop.ir.expr import Expr, Index, apply, bitcast, constant, maximum, minimum, ravel, regrouped, shuffle, with_lanes
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.ir.sizes import is_open, maybe
from strop.ir.tensor import Shape
from strop.templates import cost, fitted
from strop.templates.cpu.visible_keys import head_matrix
from strop.templates.operands import Operands
from strop.templates.register_tile import Panels
from strop.templates.rounding import MOST_DEPTH, RoundedRows, RowReader, Scale, rounding_of, strided
from strop.templates.rounding.rules import rounded
from strop.templates.template import Workload
from strop.templates.vectors import SIDE_BY_SIDE, filled, interleaved, joined, parts, reduced_each, transposed

PRECISIONS_OF_HEADS = frozenset({"int16", "bfloat16", "float16"})  # 8 bits would lose most of the small weights

_FEW_QUERIES = 4  # they multiply the keys in less time than it takes to round those
LEAST_PEAK = 2.0**-110  # a smaller magnitude counts as this, so that its factor stays finite


def can_round_heads(variant: Variant) -> bool:
    """Whether the depth is known to be short enough for one scale, and the queries may be enough to gain."""
    queries, depth = variant.inputs[0].shape[-2:]
    return not is_open(depth) and depth <= MOST_DEPTH and maybe(queries > _FEW_QUERIES)


def rounding_cycles(workload: Workload, length: int, stride: int = 1) -> float:
    """Return the time to round one query, key or value. With a scale, it is read twice."""
    is_scaled = rounding_of(workload.dot).is_scaled
    one_pass = ceil_div(length, workload.target.lanes) * fitted.HEAD_VECTOR
    if stride != 1:
        one_pass += length
    return 2 * one_pass + fitted.HEAD_SCALE if is_scaled else one_pass


def largest_value_code(dtype: DType) -> float:
    """Return the code of the largest element in a value. The rest of a sum's range is left to the weights."""
    return 16 if dtype.is_float else 8192


def rounded_words(steps: Sequence[Expr], factors: Sequence[Expr], dtype: DType) -> Expr:
    """Round one vector for each step of a word, and return the words. Each has a factor, unless none has."""
    if dtype.is_float:
        scaled = [x * factor for x, factor in zip(steps, factors)] if factors else steps
        codes = rounded(joined(scaled), None, dtype)
        return interleaved(parts(codes, steps[0].lanes))
    codes_of_steps = [rounded(x, Scale(factor, 1 / factor), INT32) for x, factor in zip(steps, factors)]
    halves = joined([regrouped(x, dtype) for x in codes_of_steps])  # every other one is a code
    lanes = steps[0].lanes
    return shuffle(halves, halves, (2 * (step * lanes + at) for at in range(lanes) for step in range(len(steps))))


def transpose_codes(k: KernelBuilder, rows: RoundedRows, first: Index, panels: Panels, to: Pointer, width: int) -> None:
    """Turn one vector's worth of rounded rows into columns, which start at `to` in a panel of that width."""
    lanes = panels.lanes
    word = DType.integer(panels.products * to.dtype.bits)
    panel = Pointer(to.address, word)
    starts = [Pointer(rows.codes(first + row).address, word) for row in range(lanes)]
    for words in k.tiles(panels.padded_depth // panels.products, lanes, name="words"):
        square = [(start + words.start).load(lanes) for start in starts]
        for number, vector in enumerate(transposed(k, square)[: words.size]):
            k.store(panel + (words.start + number) * width, vector)


def query_reader(io: Operands, head: Sequence[Expr], first: Expr) -> Callable[[Expr], RowReader]:
    """Return what `RoundedRows.round` takes to read a head's queries from `first` on."""
    queries = head_matrix(io.inputs[0], head)
    return lambda row: strided(queries.at(first + row, 0), queries.strides[1])


def key_reader(io: Operands, head: Sequence[Expr], first: Expr) -> Callable[[Expr], RowReader]:
    keys = head_matrix(io.inputs[1], head)
    return lambda row: strided(keys.at(0, first + row), keys.strides[0])


def _distinct_heads(variant: Variant) -> Shape:
    """Return the batch axes, with a size of 1 for those along which both keys and values are shared."""
    rank = len(variant.output.shape)
    strides = [(0,) * (rank - len(x.shape)) + x.strides for x in variant.inputs[1:3]]
    return tuple(size if any(x[axis] for x in strides) else 1 for axis, size in enumerate(variant.output.shape[:-2]))


class RoundedKeysAndValues:
    """The codes of all keys, as rows, and of all values, as panels. Heads that share those share their codes.

    The values' scale lies along the sum, so the weights must be multiplied by it. It is the largest magnitude.
    """

    def __init__(self, k: KernelBuilder, io: Operands, panel_width: int) -> None:
        """Emit the stage that rounds them. The last value is repeated, up to a multiple of the lanes."""
        self._k = k
        self._io = io
        dot = io.dot
        lanes = io.target.lanes
        self._rounding = rounding_of(dot)
        self._heads = _distinct_heads(io.variant)
        key_count, columns = io.inputs[2].shape[-2:]
        self._padded_keys = round_up(key_count, lanes)
        rows = prod(self._heads) * self._padded_keys
        self.keys = RoundedRows(k, self._rounding, lanes, rows, io.inputs[0].shape[-1], "shared")
        self.panels = Panels(self._padded_keys, columns, panel_width, lanes, dot=dot)
        self._values = k.scratch("values", prod(self._heads) * self.panels.size, "shared", dot.right)
        self._peaks = k.scratch("value_peaks", rows if self._rounding.is_scaled else 0, "shared")

        for *head, number in k.parallel(*self._heads, ceil_div(key_count, lanes)):
            first = number * lanes
            keys = Piece(first, k.let(maximum(minimum(key_count - first, lanes), 1), "count"))
            self.keys.round(self.row(head, first), keys.size, key_reader(io, head, first))
            self._round_values(head, keys)

    @staticmethod
    def cycles(workload: Workload) -> float:
        """Return the time of the stage that rounds them."""
        _, keys, values = workload.variant.inputs[:3]
        key_count, columns = values.shape[-2:]
        heads = prod(_distinct_heads(workload.variant))
        one_key = rounding_cycles(workload, keys.shape[-2], keys.strides[-2])
        one_key += rounding_cycles(workload, columns, values.strides[-1])
        cycles = heads * key_count * one_key + cost.exchange(workload, heads * key_count * (keys.shape[-2] + columns))
        return cost.on_threads(workload, cycles, heads * ceil_div(key_count, workload.target.lanes))

    def row(self, head: Sequence[Expr], key: Index) -> Expr:
        """Return which row of `keys` has a head's key."""
        return self._matrix(head) * self._padded_keys + key

    def value_peaks(self, head: Sequence[Expr], key: Index) -> Pointer:
        return self._peaks + self.row(head, key)

    def value_panel(self, head: Sequence[Expr], columns: Span) -> Pointer:
        return self._values + self.panels.offset(self._matrix(head), columns)

    def _matrix(self, head: Sequence[Expr]) -> Expr:
        return ravel([constant(0) if size == 1 else at for at, size in zip(head, self._heads)], self._heads)

    def _round_values(self, head: Sequence[Expr], keys: Piece) -> None:
        k = self._k
        lanes = self.panels.lanes
        products = self.panels.products
        values = head_matrix(self._io.inputs[2], head)

        def read(number: Expr, columns: Span) -> Expr:
            key = keys.start + minimum(number, keys.size - 1)
            return filled(values.load((key, columns.start), 1, columns.size), lanes, constant(0, FLOAT32))

        factors = self._measure_values(head, keys, read) if self._rounding.is_scaled else None
        for word in k.tiles(lanes, products, name="word"):
            word_factors = [k.let((factors + number).load(), "factor") for number in word.indices()] if factors else []
            for columns in k.tiles(self.panels.columns, self.panels.width, name="columns"):
                to = self.value_panel(head, columns) + (keys.start + word.start) * round_up(columns.size, lanes)
                for column in range(0, columns.size, lanes):
                    vector = Span(columns.start + column, min(lanes, columns.size - column))
                    floats = [read(number, vector) for number in word.indices()]
                    k.store(to + column * products, rounded_words(floats, word_factors, to.dtype))

    def _measure_values(self, head: Sequence[Expr], keys: Piece, read: Callable[[Expr, Span], Expr]) -> Pointer:
        """Store the peaks of some values, and return where their factors are. Compared as integers, NaN is a peak."""
        k = self._k
        lanes = self.panels.lanes
        partials = k.scratch("partial_peaks", lanes * lanes, "private", INT32)
        least = bitcast(with_lanes(constant(LEAST_PEAK, FLOAT32), lanes), INT32)
        for number in k.loop(lanes, name="key"):
            peak = k.register(least, "peak")
            for columns in k.tiles(self.panels.columns, SIDE_BY_SIDE * lanes, name="columns"):
                for column in range(0, columns.size, lanes):
                    vector = read(number, Span(columns.start + column, min(lanes, columns.size - column)))
                    k.assign(peak, maximum(peak, bitcast(apply("abs", vector), INT32)))
            k.store(partials + number * lanes, peak)
        vectors = [(partials + number * lanes).load(lanes) for number in range(lanes)]
        peaks = k.let(bitcast(reduced_each(k, "max", vectors), FLOAT32), "peaks")
        k.store(self.value_peaks(head, keys.start), peaks)
        factors = k.scratch("factors", lanes, "private")
        k.store(factors, largest_value_code(self._values.dtype) / peaks)
        return factors
