"""Find the sizes of a graph that depend on its inputs' elements, so that no shapes can make them numbers.

The keys of random operators count as such sizes.

A loop's counter is read from a tensor too, but that tensor follows from constants. A *flag* is a bool that is read from
data. It counts only if it does more than choose a branch, since both sides of a branch can be computed.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from strop.graph.graph import Graph, Node, Value
from strop.graph.open_sizes import DecidedSize
from strop.graph.subgraphs import Branch, Repeat, operands_by_body
from strop.ir.dtypes import BOOL
from strop.ir.formulas import atoms_in, replace_atoms, symbols_in
from strop.ir.sizes import Dim, equals, from_atom, maybe
from strop.ir.substitution import open_sizes_in
from strop.ops.control import Draw, ReadSizes, Result


def sizes_from_data(graph: Graph) -> list[DecidedSize]:
    """Return them in the order of their nodes. Those that only follow from them are left out."""
    search = _Search(len(graph.sizes.axes))
    found = search.walk(graph, set(graph.inputs))
    sizes = {number: graph.sizes.decided[number - len(graph.sizes.axes)] for number in sorted(found.symbols)}
    return [replace(size, role="random numbers") if number in search.keys else size for number, size in sizes.items()]


class _Found:
    """What depends on data in one graph."""

    def __init__(self, symbols: Iterable[int] = (), outputs: Iterable[int] = ()) -> None:
        self.symbols = set(symbols)
        self.outputs = set(outputs)  # by number


class _Search:
    def __init__(self, axis_count: int) -> None:
        self._axis_count = axis_count
        self._flags: set[int] = set()
        self.keys: set[int] = set()

    def walk(self, graph: Graph, data_inputs: set[Value]) -> _Found:
        data = set(data_inputs)
        symbols: set[int] = set()
        results: dict[Value, set[int]] = {}  # of each branch and loop, the numbers of those that depend on data
        for node in graph.nodes:
            op = node.op
            if isinstance(op, Branch | Repeat):
                found = self._branch(node, op, data) if isinstance(op, Branch) else self._loop(node, op, data)
                symbols |= found.symbols
                results[node] = found.outputs
            elif isinstance(op, Result):
                if op.number in results[node.inputs[0]]:
                    data.add(node)
            elif isinstance(op, ReadSizes):
                (source,) = node.inputs
                if source in data and source.dtype == BOOL:
                    self._flags.update(op.symbols)
                elif source in data:
                    symbols.update(op.symbols)
            elif isinstance(op, Draw):
                self.keys.update(op.symbols)
                symbols.update(op.symbols)
            else:
                flags = self._flags_in(op)
                symbols |= flags
                if flags or not data.isdisjoint(node.inputs):
                    data.add(node)
        return _Found(symbols, (number for number, value in enumerate(graph.outputs.values()) if value in data))

    def _flags_in(self, value: object) -> set[int]:
        return {number for size in open_sizes_in(value) for number in symbols_in(size) & self._flags}

    def _differ(self, first: Dim, second: Dim) -> bool:
        """Whether two sizes are unequal for all inputs that are not empty."""
        gap = first - second
        axes = (atom for atom in atoms_in(gap) if atom.name == "symbol" and atom.args[0] < self._axis_count)
        return not maybe(equals(replace_atoms(gap, {atom: from_atom(atom) + 1 for atom in axes}), 0))

    def _branch(self, node: Node, op: Branch, data: set[Value]) -> _Found:
        first, second = (self.walk(body, _data_inputs(body, given, data)) for body, given in operands_by_body(node))
        symbols = first.symbols | second.symbols | self._flags_in(op.sizes)
        if self._flags_in(op.condition):
            symbols |= {size.symbol for size in op.sizes if self._differ(*size.by_branch)}
            return _Found(symbols, range(len(op.bodies[0].graph.outputs)))
        if any(number < self._axis_count for number in symbols_in(op.condition)):  # some shapes may take the good side
            return _Found(symbols if first.symbols and second.symbols else (), first.outputs & second.outputs)
        return _Found(symbols, first.outputs | second.outputs)

    def _loop(self, node: Node, op: Repeat, data: set[Value]) -> _Found:
        ((graph, operands),) = operands_by_body(node)
        inputs = _data_inputs(graph, operands, data)
        carried = [graph.inputs[position] for position in op.carried]
        while True:  # data may reach one more carried value in each turn
            found = self.walk(graph, inputs)
            reached = {value for number, value in enumerate(carried) if number in found.outputs}
            if reached <= inputs:
                break
            inputs |= reached
        found.outputs |= {number for number, value in enumerate(carried) if value in inputs}
        found.symbols |= self._flags_in(op.sizes)
        if self._flags_in((op.limit, op.goes_on)):
            found.symbols.add(op.turns)
        return found


def _data_inputs(subgraph: Graph, operands: Sequence[Value], data: set[Value]) -> set[Value]:
    return {value for value, operand in zip(subgraph.inputs, operands) if operand in data}
