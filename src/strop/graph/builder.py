"""Build a graph, one operator at a time. Every front end calls this, and it knows no file format.

    g = GraphBuilder()
    x = g.input("x", TensorType((1, 64), FLOAT32))
    with g.origin("dense", "Linear"):
        y = g.apply("relu", g.matmul(x, g.constant(weights)))
    g.output("y", y)
    graph = g.finish()

A size may be open: `g.open_axis("x", 0)` in the place of the 1 above. What the operators need of such sizes becomes the
graph's requirements. Let `build` run the code, so that sizes which must be equal get one formula. `read_sizes` turns
data into sizes, and `composites/control.py` builds branches and loops.

`strop.graph.composites` has the operators that are made of several others, such as attention.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from strop.errors import StropError, unsupported
from strop.graph.deferred import deferred
from strop.graph.facts import SizeFacts, UnmetError
from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.limits import check_bytes, check_nodes, check_tensor
from strop.graph.open_sizes import DecidedSize, OpenAxis, OpenSizes, Requirement
from strop.graph.size_data import MOST_ELEMENTS, fold, formula_array, is_number
from strop.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, TENSOR_DTYPES, DType
from strop.ir.loops import Array
from strop.ir.sizes import (
    Condition,
    Dim,
    Real,
    Size,
    broadcast,
    broadcasts_to,
    equals,
    is_open,
    maybe,
    symbol,
    symbols_in,
)
from strop.ir.substitution import has_open_sizes, with_sizes
from strop.ir.tensor import Shape, TensorType
from strop.ops import Concat, Elementwise, Expand, MatMul, Op, Reduce, Reshape, Slice, Transpose
from strop.ops.base import broadcast_shapes, noting_conditions, require
from strop.ops.control import SIZE_DTYPES, ReadSizes
from strop.ops.indexing import AnyOutside
from strop.ops.movement import Movement
from strop.ops.sizes import Formula, FromSizes, Progression

BOOLS = (BOOL,)
FLOATS = (FLOAT32, FLOAT64)  # float16 is computed as float32: see `ModelValue`
INTEGERS = tuple(dtype for dtype in TENSOR_DTYPES if dtype.is_integer)
NUMBERS = tuple(dtype for dtype in TENSOR_DTYPES if dtype != BOOL)

T = TypeVar("T")


@dataclass(frozen=True)
class ModelValue:
    """A value of the graph, with the dtype that it has in the user's model.

    The two dtypes differ only for float16, which Strop computes in float32. Such a value is rounded only where the
    model casts it, and where it becomes an output.
    """

    value: Value
    dtype: DType


class Span(NamedTuple):
    """`count` positions along an axis, from `start` and `step` apart. Unlike a `range`, it takes open sizes."""

    start: Dim
    count: Dim  # type: ignore[assignment]
    step: int = 1


class _Renumbered(Exception):
    """A symbol means something else than in the last attempt to build the graph, so the facts about it are void."""

    def __init__(self, number: int) -> None:
        self.number = number


class GraphBuilder:
    """Collects the inputs, nodes, outputs and checks of one graph.

    A method that would change nothing, such as a reshape to the same shape, returns its operand and adds no node.
    Operands that do not fit raise `ShapeError`, and sizes beyond `strop.graph.limits` raise `UnsupportedError`.

    No node is replaced by a constant here. `contents` computes a value for whoever asks, and leaves its nodes in the
    graph, so that passes still see how each weight was stored. Only arithmetic on open sizes is done at once: a small
    tensor of them is always one `FromSizes` node.
    """

    def __init__(self, facts: SizeFacts | None = None, outer: "GraphBuilder | None" = None) -> None:
        """`outer` builds the graph around this one."""
        self.facts = facts or SizeFacts()
        self._outer = outer
        self._axes: list[OpenAxis] = outer._axes if outer else []
        self._decided: list[DecidedSize] = outer._decided if outer else []
        self.first_own_symbol = self._symbol_count
        self._own_symbols: list[tuple[int, str]] = []  # the number and the meaning of each
        self._earlier_symbols: Sequence[tuple[int, str]] = ()  # the same, of the last attempt
        self._read_symbols: set[int] = outer._read_symbols if outer else set()  # that are elements of tensors
        self._unlearnt: list[Requirement] = []  # which are checked, but are no facts
        self._inherited = set(outer.facts.requirements if outer else ())
        self.operands: list[Value] = []  # of a sub-graph: the outer value that each input stands for
        self._captured: dict[Value, Value] = {}
        self._conditions: list[Condition] = []  # that `require` has met, and that are not among the facts yet
        self._varying: set[Value] = set()  # the nodes that depend on open sizes, and on no input's elements
        self._inputs: list[Input] = []
        self._nodes: list[Node] = []
        self._own_values: set[Value] = set()  # its inputs and nodes
        self._outputs: dict[str, Value] = {}
        self._checks: dict[str, Value] = {}  # by the message with which a run fails
        self._warnings: dict[str, None] = outer._warnings if outer else {}  # an ordered set
        # The name and the operator of the model's node that is being built.
        self._origin: tuple[str, str] | None = outer._origin if outer else None
        self._sources: dict[Value, Input] = {}  # for each node that is not constant, an input that it depends on
        self._contents: dict[Value, Array] = {}  # of the constant values that have been asked for
        self._constant_bytes = 0  # of all constant nodes together

    # The graph's interface

    def open_axis(self, input: str, axis: int, name: str = "") -> Dim:
        """Return the size of an input's axis that each run decides, for the type that `input` gets."""
        assert not self._decided, "the axes are numbered before the sizes that a run decides"
        self._axes.append(OpenAxis(input, axis, name))
        return self.facts.simplified(symbol(len(self._axes) - 1))

    def input(self, name: str, type: TensorType) -> Input:
        """Add an input. If it may be float16, give it to `widen` before computing with it."""
        check_tensor(type)
        value = Input(type, name)
        self._inputs.append(value)
        self._own_values.add(value)
        return value

    def output(self, name: str, value: Value | ModelValue) -> None:
        """Add an output. A `ModelValue` gets the dtype that it has in the model."""
        if isinstance(value, ModelValue):
            value = (
                self._add(Elementwise(f"to_{FLOAT16}"), [value.value], name) if value.dtype == FLOAT16 else value.value
            )
        self._outputs[name] = value

    def widen(self, value: Value, origin: str) -> ModelValue:
        """Return a value in the dtype that Strop computes it in: float32 for float16, and otherwise its own."""
        if value.dtype != FLOAT16:
            return ModelValue(value, value.dtype)
        if isinstance(value, Constant):
            wide = deferred(TensorType(value.shape, FLOAT32), lambda array: array.astype(FLOAT32), [value])
            return ModelValue(wide, FLOAT16)
        return ModelValue(self._add(Elementwise(f"to_{FLOAT32}"), [value], origin), FLOAT16)

    def finish(self) -> Graph:
        """Return the graph, without the nodes that no output or check needs."""
        own = [x for x in (*self.facts.requirements, *self._unlearnt) if x not in self._inherited]
        sizes = self._sizes.requiring(own)
        graph = Graph(tuple(self._inputs), tuple(self._nodes), dict(self._outputs), dict(self._checks), sizes)
        return graph.without_dead_nodes()

    # Sizes that a run decides

    @property
    def _sizes(self) -> OpenSizes:
        return OpenSizes(tuple(self._axes), decided=tuple(self._decided))

    @property
    def _symbol_count(self) -> int:
        return len(self._axes) + len(self._decided)

    def new_symbol(self, role: str, usual: Dim) -> int:
        """Return the number of a new symbol, to which the next `Control` node must give its value.

        `role` names it in messages, and `usual` is a guess at that value.
        """
        number = self._symbol_count
        entry = DecidedSize(self.origin_name, role, usual)
        position = len(self._own_symbols)
        self._own_symbols.append((number, str(entry)))
        earlier = self._earlier_symbols[position : position + 1]
        if earlier and earlier[0] != self._own_symbols[-1]:
            raise _Renumbered(min(number, earlier[0][0]))
        self.facts.first_decided = len(self._axes)
        self._read_symbols.discard(number)
        self._decided.append(entry)
        return number

    def read_sizes(self, x: Value, role: str, usual: Dim | Sequence[Dim]) -> Shape:
        """Return the elements of a small tensor of integers or bools as dims, such as the count of a selection.

        Unless they follow from sizes, a run stops at this point to read them. It fails if one is negative.
        `usual` is a guess at them, by which schedules are chosen for the kernels that follow.
        """
        formulas = self.formulas(x)
        if formulas is not None:
            sizes = tuple(formulas.ravel().tolist())
            self.require_sizes(sizes, f"its {role} is negative")
            return sizes
        guesses = usual if isinstance(usual, Sequence) else [usual] * x.type.size
        readable = x if x.dtype in SIZE_DTYPES else self.cast(x, INT64)
        numbers = tuple(self.new_symbol(role, guess) for guess in guesses)
        self._read_symbols.update(numbers)
        self.emit(ReadSizes(numbers), readable)
        return tuple(self.facts.simplified(symbol(number)) for number in numbers)

    def is_read_from_data(self, size: Dim) -> bool:
        """Whether a dim is just one element that `read_sizes` has read."""
        return any(size == symbol(number) for number in symbols_in(size) & self._read_symbols)

    def check_sizes(self, condition: bool) -> None:
        """Have each run check a comparison of dims. Unlike after `require`, no formula is changed by it."""
        if isinstance(condition, Condition):
            self._unlearnt.append(Requirement(condition, self._origin_in_words))

    # Sub-graphs

    def nested(self, client: "Callable[[GraphBuilder], T]") -> "tuple[GraphBuilder, T]":
        """Let `client` build a sub-graph, as `build` does a model. Return its builder, and what the client returned."""
        self._take_conditions()
        return _settled(client, self.facts.before(self._symbol_count), self)

    def discard(self, inner: "GraphBuilder") -> None:
        """Free the symbols of a sub-graph that will not be used, and those of any sub-graph that was built after it."""
        del self._decided[inner.first_own_symbol - len(self._axes) :]

    def capture(self, value: Value) -> Value:
        """Return a value of the graph around this one, for use in this one. Its own values are returned as they are."""
        outer = self._outer
        if outer is None or isinstance(value, Constant) or value in self._own_values:
            return value
        if value not in self._captured:
            self._captured[value] = self._captured_from(outer, outer.capture(value))
        return self._captured[value]

    def _captured_from(self, outer: "GraphBuilder", value: Value) -> Value:
        if isinstance(value, Node) and isinstance(value.op, FromSizes):
            formulas = with_sizes(value.op, self.facts.simplified).formulas
            return self._from_formulas(formula_array(formulas, value.shape), value.dtype, value.origins[0])
        if isinstance(value, Node) and not outer.source(value) and value not in outer._varying:
            # It is computed again here, so that it is still a constant and passes see how it was stored.
            return self._add(value.op, list(map(self.capture, value.inputs)), value.origins[0])
        return value if isinstance(value, Constant) else self._input_for(value, value.shape)

    def carried(self, first: Value, shape: Sequence[Dim]) -> Value:
        """Add an input to the body of a loop, which is the outer value `first` in the first turn."""
        assert self._outer
        return self._input_for(self._outer.capture(first), shape)

    def _input_for(self, operand: Value, shape: Sequence[Dim]) -> Value:
        assert self._outer
        source = self._outer.source(operand)
        self.operands.append(operand)
        type = TensorType(tuple(map(self.facts.simplified, shape)), operand.dtype)
        return self.input(source.name if source else self.origin_name, type)

    # Nodes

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

    def _in_words(self, text: str) -> str:
        return self._sizes.in_words(text)

    def emit(self, op: Op, *inputs: Value) -> Value:
        """Add one node. The operands of `Elementwise` and `MatMul` are expanded where they broadcast in some runs."""
        if self._symbol_count and isinstance(op, Elementwise | MatMul):
            inputs = self._broadcast_operands(inputs, own_axes=2 if isinstance(op, MatMul) else 0)
        return self._add(op, inputs, self._origin[0] if self._origin else op.kind)

    def _add(self, op: Op, inputs: Sequence[Value], origin: str) -> Value:
        node = Node.of(op, inputs, (origin,))
        check_tensor(node.type)
        if self._symbol_count:
            self._conditions += op.conditions(*(value.type for value in inputs))
            self._take_conditions()
        source = next(filter(None, map(self.source, inputs)), None)
        if source:
            self._sources[node] = source
        elif not op.is_task:
            self._varying.add(node)
        elif self._symbol_count and (has_open_sizes(op) or not self._varying.isdisjoint(inputs)):
            formulas = self._folded(node)
            if formulas is not None:
                return self._from_formulas(formulas, node.dtype, origin)
            self._varying.add(node)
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
        is_small = all(not has_open_sizes(x) and x.size <= MOST_ELEMENTS for x in (node.type, *types))
        if not is_small or has_open_sizes(node.op):
            return None
        operands = [formulas for formulas in map(self.formulas, node.inputs) if formulas is not None]
        return fold(node.op, operands, types, node.type, self.facts) if len(operands) == len(types) else None

    def _from_formulas(self, formulas: Array, dtype: DType, origin: str) -> Value:
        if all(map(is_number, formulas.flat)):
            return Constant.of(formulas.astype(FLOAT64 if dtype.is_float else INT64).astype(dtype))
        return self._add(FromSizes.of(formulas.shape, dtype, formulas.flat), (), origin)

    # Constants

    def constant(self, array: Array) -> Value:
        return Constant.of(array)

    def scalar(self, number: Formula, dtype: DType) -> Value:
        """Return a number, a dim or a `Real` as data."""
        if isinstance(number, Real):
            return self.cast(self.emit(FromSizes.of((), FLOAT64, [number])), dtype)
        return self.sizes(number, dtype) if isinstance(number, Size) else Constant.of(np.array(number, dtype))

    def sizes(self, sizes: Dim | Sequence[Dim], dtype: DType = INT64) -> Value:
        """Return one size, or the sizes of some axes, as data."""
        formulas = formula_array(sizes, [len(sizes)]) if isinstance(sizes, Sequence) else formula_array([sizes], ())
        if all(map(is_number, formulas.flat)):
            return Constant.of(formulas.astype(dtype))
        return self.cast(self.emit(FromSizes.of(formulas.shape, INT64, formulas.flat)), dtype)

    def positions(self, count: Dim, start: Dim = 0, step: Dim = 1) -> Value:
        """Return an int64 vector of `count` numbers, by default 0, 1, ..., count - 1."""
        progression = Progression(self.facts.simplified(count), start, step)
        if has_open_sizes(progression):
            return self.emit(progression)
        check_tensor(TensorType((progression.count,), INT64))
        return Constant.of(start + np.arange(progression.count) * step)

    def source(self, value: Value) -> Input | None:
        """Return an input of the model on whose elements `value` depends, or None if there is none."""
        return value if isinstance(value, Input) else self._sources.get(value)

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
        if self.source(value) or value in self._varying:
            return None
        pending = [value]  # a stack of our own, since a chain of nodes may be deeper than Python lets calls go
        while pending:
            current = pending.pop()
            if isinstance(current, Constant):
                self._contents[current] = current.array
            elif isinstance(current, Node) and current not in self._contents:
                missing = [operand for operand in current.inputs if operand not in self._contents]
                if missing:
                    pending += [current, *missing]
                else:
                    self._contents[current] = current.op.evaluate(*(self._contents[x] for x in current.inputs))
        return self._contents[value]

    def is_all_true(self, value: Value) -> bool:
        """Return whether every element is known, while compiling, to be true."""
        known = self.contents(value)
        return known is not None and bool(known.all())

    # Arithmetic

    def apply(self, function: str, first: Value, *others: Value | Formula) -> Value:
        """Apply one of `ops.elementwise.FUNCTIONS`, as in `g.apply("clip", x, 0, 6)`.

        Operands broadcast as in NumPy. A Python number or a formula takes the dtype of the first operand.
        """
        operands = [x if isinstance(x, Value) else self.scalar(x, first.dtype) for x in others]
        return self.emit(Elementwise(function), first, *operands)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.apply(f"to_{dtype}", x)

    def matmul(self, a: Value, b: Value, whole_numbers: bool = False) -> Value:
        """Return `a @ b` as in NumPy: a vector is one row on the left or one column on the right."""
        left = self.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
        right = self.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
        result = self.emit(MatMul(whole_numbers), left, right)
        rows = a.shape[-2:-1]
        columns = b.shape[-1:] if len(b.shape) > 1 else ()
        return self.reshape(result, (*result.shape[:-2], *rows, *columns))

    # Shapes

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.emit(Reshape(tuple(shape)), x)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        """Reorder axes. `order` names the axis of `x` that each axis of the result takes."""
        return x if list(order) == list(range(len(x.shape))) else self.emit(Transpose(tuple(order)), x)

    def transpose_matrices(self, x: Value) -> Value:
        """Swap the last two axes. A vector stays as it is."""
        rank = len(x.shape)
        return x if rank < 2 else self.emit(Transpose.of_matrices(rank), x)

    def common_shape(self, *shapes: Shape) -> Shape:
        """Return the shape that these broadcast to. An open size must be the common one or else 1, in each run."""
        if not self._symbol_count:
            return broadcast_shapes(*shapes)
        self._take_conditions()
        common = []
        for axis in zip_longest(*map(reversed, shapes), fillvalue=1):
            sizes = [size for size in dict.fromkeys(axis) if size != 1]
            common.append(self._common_size(sizes, shapes) if len(sizes) > 1 else next(iter(sizes), 1))
        require(all(maybe(size >= 0) for size in common), f"shape {common[::-1]} has a negative size")
        return tuple(reversed(common))

    def _common_size(self, sizes: Sequence[Dim], shapes: Sequence[Shape]) -> Dim:
        problem = f"shapes {' and '.join(str(list(shape)) for shape in shapes)} cannot be broadcast together"
        common = self.facts.simplified(broadcast(sizes))
        for size in sizes:
            self.require(broadcasts_to(size, common), problem)
        # Where a layer's output meets an upsampled image, the layer's formula is the shorter, and can stay as it is.
        equal = [size for size in sizes if self.facts.surely(equals(size, common))]
        return min([common, *map(self.facts.simplified, equal)], key=lambda size: (is_open(size), len(str(size))))

    def _broadcast_operands(self, operands: Sequence[Value], own_axes: int) -> tuple[Value, ...]:
        """Give the operands the same formulas on the axes that broadcast: all but the last `own_axes`."""
        shapes = [x.shape[: max(len(x.shape) - own_axes, 0)] for x in operands]
        common = self.common_shape(*shapes)
        return tuple(self._expanded(x, common + x.shape[len(shape) :]) for x, shape in zip(operands, shapes))

    def _expanded(self, x: Value, shape: Shape) -> Value:
        """Give `x` the sizes of the last axes of `shape`, except where it has the number 1."""
        sizes = tuple(1 if own == 1 else new for own, new in zip(x.shape, shape[len(shape) - len(x.shape) :]))
        return x if sizes == x.shape else self.emit(Expand(sizes), x)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Broadcast `x` and `shape` against each other: (3, 1) and (2, 1, 4) give (2, 3, 4)."""
        shape = self.common_shape(x.shape, shape)
        return x if shape == x.shape else self.emit(Expand(shape), x)

    def broadcast_to(self, x: Value, shape: Shape, problem: str) -> Value:
        """Broadcast `x` to exactly `shape`, or raise `ShapeError(problem)`."""
        self._require_fit(x, shape, problem)
        return x if shape == x.shape else self.emit(Expand(shape), x)

    def fitted(self, x: Value, shape: Shape, problem: str) -> Value:
        """Return `x`, such as a bias, as an operand that broadcasts to `shape` without making it larger.

        Each of its sizes is then 1 or the very formula of `shape`. With fixed shapes this only checks.
        """
        self._require_fit(x, shape, problem)
        return self._expanded(x, shape)

    def _require_fit(self, x: Value, shape: Shape, problem: str) -> None:
        require(len(x.shape) <= len(shape), problem)
        for own, new in zip(reversed(x.shape), reversed(shape)):
            self.require(broadcasts_to(own, new), problem)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    def slice(self, x: Value, spans: Mapping[int, Span | range]) -> Value:
        """Keep some positions of some axes: `g.slice(x, {1: Span(0, 4, 2)})` is `x[:, 0:8:2]`.

        The positions must lie inside `x`. Where sizes are open, the caller clamps them or requires that.
        """
        self._take_conditions()
        whole = [Span(0, size) for size in x.shape]
        kept = [self._simplest(spans[axis]) if axis in spans else span for axis, span in enumerate(whole)]
        if kept == whole:
            return x
        starts, counts, steps = zip(*kept)
        return self.emit(Slice(starts, steps, counts), x)

    def _simplest(self, span: Span | range) -> Span:
        """Return the one spelling of some positions, so that equal slices are the same task."""
        count = len(span) if isinstance(span, range) else self.facts.simplified(span.count)
        start = self.facts.simplified(span.start) if count != 0 else 0
        return Span(start, count, span.step if maybe(count > 1) else 1)

    def pick(self, x: Value, axis: int, position: Dim) -> Value:
        """Keep one position of an axis, and drop the axis: `g.pick(x, 1, 3)` is `x[:, 3]`. -1 is the last axis."""
        axis = normalize_axis(axis, len(x.shape))
        self.require(position < x.shape[axis], f"the slice reaches outside shape {list(x.shape)}")
        picked = self.slice(x, {axis: Span(position, 1)})
        return self.reshape(picked, x.shape[:axis] + x.shape[axis + 1 :])

    def per_channel(self, values: Value, like: Value, role: str) -> Value:
        """Shape a vector to broadcast along axis 1 of `like`. `role`, such as "bias", names it in an error."""
        fits = len(like.shape) >= 2 and len(values.shape) == 1 and equals(values.shape[0], like.shape[1])
        self.require(fits, f"the {role} {values.type} needs one value for each channel of {like.type}")
        return self.reshape(values, (1, *values.shape, *[1] * (len(like.shape) - 2)))

    # Checks and warnings

    def check(self, failed: Value, problem: str) -> None:
        """Raise `ShapeError(problem)` if one bool is true: now if it is known, and otherwise after each run."""
        known = self.contents(failed)
        if known is not None:
            require(not known.any(), problem)
            return
        problem = self._in_words(problem)
        message = "node {!r} ({}): {}".format(*self._origin, problem) if self._origin else problem
        failed = self.reshape(failed, ())
        if message in self._checks:
            failed = self.apply("or", self._checks[message], failed)
        self._checks[message] = failed

    def check_indices(self, indices: Value, *extents: Dim) -> None:
        """Check that indices lie from -extent to extent - 1. Several extents go with the last axis of `indices`."""
        if indices.type.size == 0:
            return
        limits = " and ".join(f"{-extent} to {extent - 1}" for extent in extents)
        problem = f"an index is out of range. Keep indices within {limits}"
        conditions = self._index_conditions(indices, extents[0]) if self._symbol_count and len(extents) == 1 else None
        if conditions is None:
            self.check(self.emit(AnyOutside(extents), indices), problem)
            return
        for condition in conditions:  # the sizes alone decide, so a run can be refused before it starts
            self.require(condition, problem)

    def _index_conditions(self, indices: Value, extent: Dim) -> list[bool] | None:
        """Return what sizes must satisfy for indices to be in range, or None if only a kernel can tell."""
        if self.source(indices):
            return None
        is_part = False
        while isinstance(indices, Node) and isinstance(indices.op, Movement):
            is_part = is_part or isinstance(indices.op, Slice)
            indices = indices.inputs[0]
        op = indices.op if isinstance(indices, Node) else None
        known = self.contents(indices)
        if isinstance(op, Progression) and op.step == 1 and self.facts.surely(op.start >= 0):
            conditions = [op.start + op.count <= extent]
        elif isinstance(op, FromSizes):
            dims = formula_array(op.formulas, [-1])
            conditions = [condition for index in dims for condition in (index < extent, index >= -extent)]
        elif known is not None and known.size:
            conditions = [int(known.max()) < extent, int(known.min()) >= -extent]
        else:
            return None
        return None if is_part and not all(map(self.facts.surely, conditions)) else conditions

    def check_between(self, x: Value, least: Dim, most: Dim, role: str) -> None:
        """Check that `least <= x <= most` everywhere. `role`, such as "position", names an element in the error."""
        too_low = self.apply("less", x, least)
        too_high = self.apply("not", self.apply("less_or_equal", x, most))
        failed = self.emit(Reduce("max", tuple(range(len(x.shape)))), self.apply("or", too_low, too_high))
        self.check(failed, f"a {role} is out of range. Keep it within {least} to {most}")

    def warn(self, text: str) -> None:
        """Note something that the user should know about the model. The front end shows `warnings` when it is done."""
        self._warnings[text] = None

    @property
    def warnings(self) -> list[str]:
        """Each text given to `warn`, once."""
        return list(self._warnings)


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
        g._earlier_symbols = symbols
        facts.forget_answers()
        try:
            with g._noting():
                result = client(g)
            if len(g._own_symbols) < len(symbols):
                raise _Renumbered(symbols[len(g._own_symbols)][0])
            if not facts.has_better_answers():
                return g, result
        except _Renumbered as change:
            facts = facts.before(change.number)
            symbols = [entry for entry in symbols if entry[0] < change.number]
        except StropError as error:
            if isinstance(error, UnmetError) or not facts.has_better_answers():
                if outer:
                    outer.discard(g)
                raise
            symbols = max(symbols, g._own_symbols, key=len)
        else:
            symbols = g._own_symbols
        if outer:
            outer.discard(g)


def require_dtype(value: Value, dtypes: Sequence[DType]) -> Value:
    """Return `value`, or refuse the model if it has none of these dtypes."""
    if value.dtype not in dtypes:
        raise unsupported(f"this operator on {value.dtype}", f"Cast its input to {dtypes[0]}")
    return value


def normalize_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front: of 4 axes, -1 is 3."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> Shape:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    require(len(set(normal)) == len(normal), f"axes {list(axes)} name an axis twice")
    return normal
