"""The builder's first layer: inputs, outputs, nodes, requirements, and what is known while compiling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from strop.errors import StropError
from strop.graph.builder.symbol_table import SymbolTable
from strop.graph.deferred import widened
from strop.graph.facts import SizeFacts
from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.limits import check_bytes, check_nodes, check_tensor
from strop.graph.open_sizes import DecidedSize, OpenAxis, Requirement
from strop.graph.size_arithmetic import fold, formula_array, is_number, is_small
from strop.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALF_DTYPES,
    INT4,
    INT8,
    INT64,
    UINT4,
    UINT8,
    DType,
)
from strop.ir.formulas import symbols_in
from strop.ir.loops import Array
from strop.ir.sizes import Condition, Dim, symbol
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import TensorType
from strop.ops import Elementwise, Op, Transpose
from strop.ops.base import noting_conditions, require
from strop.ops.sizes import FromSizes

_COMPUTED_DTYPES = {BFLOAT16: FLOAT32, FLOAT16: FLOAT32, INT4: INT8, UINT4: UINT8}


def computed_dtype(dtype: DType) -> DType:
    """Return the dtype in which the graph holds a model's values of this one."""
    return _COMPUTED_DTYPES.get(dtype, dtype)


@dataclass(frozen=True)
class ModelValue:
    """A value of the graph, with the dtype that it has in the user's model.

    The two dtypes differ for 4-bit integers, which are held in bytes, and for floats of 16 bits, which Strop computes
    in float32. Such a float is rounded only where the model casts it, and where it becomes an output.
    """

    value: Value
    dtype: DType


@dataclass
class _Shared:
    """What the builders of a model and of its sub-graphs know together."""

    sources: dict[Value, Input] = field(default_factory=dict)  # for each node that has one, an input that it depends on
    varying: set[Value] = field(default_factory=set)  # the nodes that depend on open sizes, and on no input's elements
    contents: dict[Value, Array] = field(default_factory=dict)  # of the constant values that have been asked for
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set


class NodeBuilder:
    """Collects the inputs, nodes and outputs of one graph.

    Operands that do not fit raise `ShapeError`, and sizes beyond `strop.graph.limits` raise `UnsupportedError`.

    No node is replaced by a constant here. `contents` computes a value for whoever asks, and leaves its nodes in the
    graph, so that passes still see how each weight was stored. Only arithmetic on open sizes is done at once: a small
    tensor of them is always one `FromSizes` node.
    """

    def __init__(self, facts: SizeFacts | None = None, outer: "NodeBuilder | None" = None) -> None:
        """`outer` builds the graph around this one."""
        self.facts = facts or SizeFacts()
        self._symbols: SymbolTable = SymbolTable(outer._symbols if outer else None)
        self._unlearnt: list[Requirement] = []  # which are checked, but are no facts
        self._inherited = set(outer.facts.requirements if outer else ())
        self._conditions: list[Condition] = []  # that `require` has met, and that are not among the facts yet
        self._inputs: list[Input] = []
        self._nodes: list[Node] = []
        self._own_values: set[Value] = set()  # its inputs and nodes
        self._outputs: dict[str, Value] = {}
        self._checks: dict[str, Value] = {}  # by the message with which a run fails
        self._constant_bytes = 0  # of all constant nodes together, except for those that are `_decoded`
        self._decoded: set[Value] = set()
        self._is_decoding = False
        # The name and the operator of the model's node that is being built.
        self._origin: tuple[str, str] | None = outer._origin if outer else None
        self._shared: _Shared = outer._shared if outer else _Shared()

    # The graph's interface

    def open_axis(self, input: str, axis: int, name: str = "") -> Dim:
        """Return the size of an input's axis that each run decides, for the type that `input` gets."""
        return self.facts.simplified(symbol(self._symbols.add_axis(OpenAxis(input, axis, name))))

    def input(self, name: str, type: TensorType) -> Input:
        """Add an input. If it may have 16 bits, give it to `widen` before computing with it."""
        check_tensor(type)
        value = Input(type, name)
        self._inputs.append(value)
        self._own_values.add(value)
        return value

    def output(self, name: str, value: Value | ModelValue) -> None:
        """Add an output. A `ModelValue` gets the dtype that it has in the model."""
        if isinstance(value, ModelValue):
            is_half = value.dtype in HALF_DTYPES
            value = self._add(Elementwise(f"to_{value.dtype}"), [value.value], name) if is_half else value.value
        self._outputs[name] = value

    def widen(self, value: Value, origin: str) -> ModelValue:
        """Return a value in its `computed_dtype`. One of 4 bits must be a constant."""
        dtype = computed_dtype(value.dtype)
        if dtype == value.dtype:
            return ModelValue(value, dtype)
        if isinstance(value, Constant):
            return ModelValue(widened(value, dtype), value.dtype)
        return ModelValue(self._add(Elementwise(f"to_{dtype}"), [value], origin), value.dtype)

    def finish(self) -> Graph:
        """Return the graph, without the nodes that no output or check needs."""
        own = [x for x in (*self.facts.requirements, *self._unlearnt) if x not in self._inherited]
        sizes = self._symbols.sizes.requiring(own)
        graph = Graph(tuple(self._inputs), tuple(self._nodes), dict(self._outputs), dict(self._checks), sizes)
        return graph.without_dead_nodes()

    # Symbols

    def decides(self, size: Dim) -> bool:
        """Whether a size has a symbol of this graph's own, so that it means nothing in the graphs around this one."""
        return any(number >= self._symbols.first_own for number in symbols_in(size))

    def new_symbol(self, role: str, usual: Dim, place: str = "") -> int:
        """Return the number of a new symbol, to which the next `Control` node must give its value.

        `role` names it in messages, and `usual` is a guess at that value. `place` tells apart the symbols of one role,
        where another attempt to build the graph may need only some of them.
        """
        self.facts.first_decided = len(self._symbols.axes)
        return self._symbols.add_decided(DecidedSize(self.origin_name, role, usual), place)

    # Nodes and requirements

    @property
    def origin_name(self) -> str:
        """The name of the model's node that is being built."""
        return self._origin[0] if self._origin else "the model"

    @property
    def _origin_in_words(self) -> str:
        return "node {!r} ({})".format(*self._origin) if self._origin else "the model"

    @contextmanager
    def origin(self, name: str, operator: str) -> Iterator[None]:
        """Say which node of the user's model is built inside the `with` block.

        Kernels, profiles and failed checks show its name. Outside any block, a node is named by its operator's kind.
        """
        outer = self._origin
        with self._noting():
            self._origin = (name, operator)
            try:
                try:
                    yield
                finally:
                    self._take_conditions()  # also after an error, which they may help the next attempt to avoid
            except StropError as error:
                error.args = (self._in_words(error.args[0]),)
                raise
            finally:
                self._origin = outer

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Say that the nodes inside the `with` block dequantise a tensor.

        Weights mostly stay integers, so their floats do not count against the memory for computed constants.
        """
        self._is_decoding = True
        try:
            yield
        finally:
            self._is_decoding = False

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Inside the block, `require` makes requirements."""
        self._take_conditions()
        outer = self._conditions
        with noting_conditions() as self._conditions:
            try:
                yield
                self._take_conditions()
            finally:
                self._conditions = outer

    def _take_conditions(self) -> None:
        while self._conditions:
            self.facts.add(Requirement(self._conditions.pop(0), self._origin_in_words))

    def require(self, condition: bool, problem: str) -> None:
        """As `ops.base.require`. What follows may rely on the condition at once."""
        if isinstance(condition, Condition):
            self._conditions.append(condition)
            self._take_conditions()
        else:
            require(condition, problem)

    def require_sizes(self, sizes: Sequence[Dim], problem: str) -> None:
        """Require that none of these is negative."""
        for size in sizes:
            self.require(size >= 0, problem)

    def check_sizes(self, condition: bool) -> None:
        """Have each run check a comparison of dims. Unlike after `require`, no formula is changed by it."""
        if isinstance(condition, Condition):
            self._unlearnt.append(Requirement(condition, self._origin_in_words))

    def _in_words(self, text: str) -> str:
        return self._symbols.sizes.in_words(text)

    def _add(self, op: Op, inputs: Sequence[Value], origin: str) -> Value:
        node = Node.of(op, inputs, (origin,))
        check_tensor(node.type)
        if self._symbols.count:
            self._conditions += op.conditions(*(value.type for value in inputs))
            self._take_conditions()
        source = next(filter(None, map(self.source, inputs)), None)
        if source:
            self._shared.sources[node] = source
        elif not op.is_task:
            self._shared.varying.add(node)
        elif self._symbols.count and (has_open_sizes(op) or not self._shared.varying.isdisjoint(inputs)):
            formulas = self._folded(node)
            if formulas is not None:
                return self._from_formulas(formulas, node.dtype, origin)
            self._shared.varying.add(node)
        elif self._is_decoding or (isinstance(op, Transpose) and inputs[0] in self._decoded):
            self._decoded.add(node)
        else:
            self._constant_bytes += node.type.nbytes
            check_bytes(self._constant_bytes, "the constants that the model computes")
        self._nodes.append(node)
        self._own_values.add(node)
        check_nodes(len(self._nodes))
        return node

    def _folded(self, node: Node) -> Array | None:
        """Return the formulas of a node that computes with sizes, or None if it needs a kernel."""
        types = [value.type for value in node.inputs]
        if not all(map(is_small, (node.type, *types))) or has_open_sizes(node.op):
            return None
        operands = [formulas for formulas in map(self.formulas, node.inputs) if formulas is not None]
        return fold(node.op, operands, types, node.type, self.facts) if len(operands) == len(types) else None

    def _from_formulas(self, formulas: Array, dtype: DType, origin: str) -> Value:
        if all(map(is_number, formulas.flat)):
            return Constant.of(formulas.astype(FLOAT64 if dtype.is_float else INT64).astype(dtype))
        return self._add(FromSizes.of(formulas.shape, dtype, formulas.flat), (), origin)

    # What is known while compiling

    def source(self, value: Value) -> Input | None:
        """Return an input of the model on whose elements `value` depends, or None if there is none."""
        return value if isinstance(value, Input) else self._shared.sources.get(value)

    def formulas(self, value: Value) -> Array | None:
        """As `contents`, where the elements may follow from open sizes: an array of dims, or of floats and `Real`s."""
        if isinstance(value, Node) and isinstance(value.op, FromSizes):
            return formula_array(value.op.formulas, value.shape)
        contents = self.contents(value)
        if contents is None:
            return None
        return (contents.astype(INT64) if value.dtype == BOOL else contents).astype(object)

    def contents(self, value: Value) -> Array | None:
        """Return the elements of a value that is known while compiling, and None for any other."""
        if self.source(value) or value in self._shared.varying:
            return None
        pending = [value]  # a stack of our own, since a chain of nodes may be deeper than Python lets calls go
        while pending:
            current = pending.pop()
            if isinstance(current, Constant):
                self._shared.contents[current] = current.array
            elif isinstance(current, Node) and current not in self._shared.contents:
                missing = [operand for operand in current.inputs if operand not in self._shared.contents]
                if missing:
                    pending += [current, *missing]
                else:
                    arrays = [self._shared.contents[x] for x in current.inputs]
                    self._shared.contents[current] = current.op.evaluate(*arrays)
        return self._shared.contents[value]

    def is_all_true(self, value: Value) -> bool:
        """Return whether every element is known, while compiling, to be true."""
        known = self.contents(value)
        return known is not None and bool(known.all())
