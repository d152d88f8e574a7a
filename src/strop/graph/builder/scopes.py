"""The builder's last layer: sub-graphs and sizes that data decides. `build` runs a client until its sizes settle."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from strop.errors import StropError
from strop.graph.builder.checks import CheckBuilder
from strop.graph.builder.reading import SizeReader
from strop.graph.builder.symbol_table import Renumbered
from strop.graph.builder.tensors import AxisRange
from strop.graph.facts import SizeFacts, UnmetError
from strop.graph.graph import Constant, Node, Value
from strop.graph.patterns import function_of
from strop.graph.size_arithmetic import formula_array
from strop.ir.formulas import symbols_in
from strop.ir.sizes import Dim, is_open, symbol
from strop.ir.substitution import with_sizes
from strop.ir.tensor import Shape, TensorType
from strop.ops.sizes import Formula, FromSizes

T = TypeVar("T")

_LONGEST_KEPT = 40  # characters; a longer formula in sizes that data decides gets a symbol of its own
_LONGEST_SUM = 100  # the same for a concatenation, whose formula is worth more: its parts are often cut out again
_LONGEST_JOINED = 2000  # characters in the sizes of parts that are joined at once


class GraphBuilder(CheckBuilder):
    """Builds one graph: a model, or the body of a branch or a loop."""

    def __init__(self, facts: SizeFacts | None = None, outer: "GraphBuilder | None" = None) -> None:
        """`outer` builds the graph around this one."""
        super().__init__(facts, outer)
        self._outer = outer
        self.operands: list[Value] = []  # of a sub-graph: the outer value that each input stands for
        self._captured: dict[Value, Value] = {}
        self._reader: SizeReader = SizeReader(self, self.capture, outer._reader if outer else None)

    # Sizes that data decides

    def read_sizes(self, x: Value, role: str, usual: Dim | Sequence[Dim]) -> Shape:
        """Return the elements of a small tensor of integers or bools as dims, such as the count of a selection.

        A run stops at this point to read those that are not known yet. It fails if one is negative.
        `usual` is a guess at them, by which schedules are chosen for the kernels that follow.
        """
        sizes = self._reader.read(x, role, usual, "size")
        self.require_sizes(sizes, f"its {role} {list(sizes)} has a negative size")
        return self.shortened(sizes, role) if any(map(self._reader.has_negative_part, sizes)) else sizes

    def read_integers(self, x: Value, role: str, usual: Dim | Sequence[Dim], clamps: bool = False) -> Shape:
        """As `read_sizes`, for numbers that may be negative.

        A run fails if data makes one larger than any size. If the caller `clamps` them to sizes, as a slice does with
        its ends, such a number is read as `LARGEST_SYMBOL` instead, with its sign.
        """
        return self._reader.read(x, role, usual, "clamped" if clamps else "signed")

    def known_elements(self, x: Value) -> list[Formula | None]:
        """Return the formula of each element of a small tensor, or None where a run would have to read it."""
        return self._reader.known(x)

    def is_read_from_data(self, size: Dim) -> bool:
        """Whether a dim is just one element that has been read."""
        return any(size == symbol(number) for number in self._reader.symbols_in(size))

    def depends_on_data(self, dim: Dim) -> bool:
        """Whether any part of a dim has been read."""
        return bool(self._reader.symbols_in(dim))

    def shortened(self, sizes: Sequence[Dim], role: str) -> Shape:
        """Return dims that are never negative, with a new symbol for each whose formula data has made long.

        Every later stride repeats a size's formula, so it would grow with each slice of a slice. A formula in a signed
        number gets a symbol too: it is nominally 0, so passes would take its tensors for empty.
        """
        simplest = list(map(self.facts.simplified, sizes))
        awkward = {place: size for place, size in enumerate(simplest) if self._is_awkward(size)}
        symbols = self._reader.symbols_for(awkward, role)
        return tuple(symbols.get(place, size) for place, size in enumerate(simplest))

    def _is_awkward(self, size: Dim) -> bool:
        return self._reader.has_negative_part(size) or (len(str(size)) > _LONGEST_KEPT and self.depends_on_data(size))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Join parts. If a run decides the sizes of many, as of a detector's classes, their sum gets its own symbol."""
        sizes = {size for part in parts for size in part.shape[axis : axis + 1]}
        characters = sum(len(str(size)) for size in sizes if is_open(size))
        is_decided = any(number >= len(self._symbols.axes) for size in sizes for number in symbols_in(size))
        if not is_decided or len(parts) == 1:
            return super().concat(parts, axis)
        if characters > _LONGEST_JOINED and len(parts) > 2:
            middle = len(parts) // 2
            return self.concat([self.concat(parts[:middle], axis), self.concat(parts[middle:], axis)], axis)
        joined = super().concat(parts, axis)
        total = self.facts.simplified(joined.shape[axis])
        if len(str(total)) <= _LONGEST_SUM:
            return joined
        return self.slice(joined, {axis: AxisRange(0, self._reader.symbols_for({0: total}, "length")[0])})

    # Sub-graphs

    def nested(self, client: "Callable[[GraphBuilder], T]") -> "tuple[GraphBuilder, T]":
        """Let `client` build a sub-graph, as `build` does a model. Return its builder, and what the client returned."""
        self._take_conditions()
        return _settled(client, self.facts.before(self._symbols.count), self)

    def discard(self, inner: "GraphBuilder") -> None:
        """Free the symbols of a sub-graph that will not be used, and those of any sub-graph that was built after it."""
        inner._symbols.discard()

    def capture(self, value: Value) -> Value:
        """Return a value of the graph around this one, for use in this one. Its own values are returned as they are."""
        outer = self._outer
        if outer is None or isinstance(value, Constant) or value in self._own_values:
            return value
        if value not in self._captured:
            self._captured[value] = self._captured_from(outer.capture(value))
        return self._captured[value]

    def _captured_from(self, value: Value) -> Value:
        if isinstance(value, Node) and isinstance(value.op, FromSizes):
            formulas = with_sizes(value.op, self.facts.simplified).formulas
            return self._from_formulas(formula_array(formulas, value.shape), value.dtype, value.origins[0])
        is_constant = not self.source(value) and value not in self._shared.varying
        if isinstance(value, Node) and (is_constant or function_of(value) == "dequantize"):
            # It is computed again here, so that a constant stays one, and passes see how the value is stored.
            return self._add(value.op, list(map(self.capture, value.inputs)), value.origins[0])
        if isinstance(value, Constant):
            return value
        input = self._input_for(value, value.shape)
        self._reader.numbering.add_alias(input, value)
        return input

    def carried(self, first: Value, shape: Sequence[Dim]) -> Value:
        """Add an input to the body of a loop, which is the outer value `first` in the first turn."""
        assert self._outer
        return self._input_for(self._outer.capture(first), shape)

    def _input_for(self, operand: Value, shape: Sequence[Dim]) -> Value:
        source = self.source(operand)
        self.operands.append(operand)
        type = TensorType(tuple(map(self.facts.simplified, shape)), operand.dtype)
        return self.input(source.name if source else self.origin_name, type)


def build(client: Callable[[GraphBuilder], None]) -> GraphBuilder:
    """Let `client` build a graph, and return the builder, ready to `finish`.

    An operator late in a model may show that two open sizes are equal, or that an input has 3 channels. The client then
    runs again, and gets those sizes from the start. That goes for a run that failed, too.
    """
    g, _ = _settled(client, SizeFacts(), None)
    return g


def _settled(
    client: Callable[[GraphBuilder], T], facts: SizeFacts, outer: GraphBuilder | None
) -> tuple[GraphBuilder, T]:
    symbols: Sequence[tuple[int, str]] = ()  # those that the facts may speak of
    while True:
        g = GraphBuilder(facts, outer)
        g._symbols.earlier = symbols
        facts.forget_answers()
        try:
            with g._noting():
                result = client(g)
            if len(g._symbols.own) < len(symbols):
                raise Renumbered(symbols[len(g._symbols.own)][0])
            if not facts.has_better_answers():
                return g, result
        except Renumbered as change:
            facts = facts.before(change.number)
            symbols = [entry for entry in symbols if entry[0] < change.number]
        except StropError as error:
            if isinstance(error, UnmetError) or not facts.has_better_answers():
                if outer:
                    outer.discard(g)
                raise
            symbols = max(symbols, g._symbols.own, key=len)
        else:
            symbols = g._symbols.own
        if outer:
            outer.discard(g)
