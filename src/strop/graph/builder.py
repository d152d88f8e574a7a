"""Build a graph, one operator at a time. Every front end calls this, and it knows no file format.

    g = GraphBuilder()
    x = g.input("x", TensorType((1, 64), FLOAT32))
    with g.origin("dense", "Linear"):
        y = g.apply("relu", g.matmul(x, g.constant(weights)))
    g.output("y", y)
    graph = g.finish()

`strop.graph.composites` has the operators that are made of several others, such as attention.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from strop.errors import unsupported
from strop.graph.deferred import deferred
from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.limits import check_bytes, check_nodes, check_tensor
from strop.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, TENSOR_DTYPES, DType
from strop.ir.loops import Array
from strop.ir.tensor import Shape, TensorType
from strop.ops import Concat, Elementwise, Expand, MatMul, Op, Reduce, Reshape, Slice, Transpose
from strop.ops.base import broadcast_shapes, require
from strop.ops.indexing import AnyOutside

BOOLS = (BOOL,)
FLOATS = (FLOAT32, FLOAT64)  # float16 is computed as float32: see `ModelValue`
INTEGERS = tuple(dtype for dtype in TENSOR_DTYPES if dtype.is_integer)
NUMBERS = tuple(dtype for dtype in TENSOR_DTYPES if dtype != BOOL)


@dataclass(frozen=True)
class ModelValue:
    """A value of the graph, with the dtype that it has in the user's model.

    The two dtypes differ only for float16, which Strop computes in float32. Such a value is rounded only where the
    model casts it, and where it becomes an output.
    """

    value: Value
    dtype: DType


class GraphBuilder:
    """Collects the inputs, nodes, outputs and checks of one graph.

    A method that would change nothing, such as a reshape to the same shape, returns its operand and adds no node.
    Operands that do not fit raise `ShapeError`, and sizes beyond `strop.graph.limits` raise `UnsupportedError`.

    No node is replaced by a constant here. `contents` computes a value for whoever asks, and leaves its nodes in the
    graph, so that passes still see how each weight was stored.
    """

    def __init__(self) -> None:
        self._inputs: list[Input] = []
        self._nodes: list[Node] = []
        self._outputs: dict[str, Value] = {}
        self._checks: dict[str, Value] = {}  # by the message with which a run fails
        self._warnings: dict[str, None] = {}  # an ordered set
        self._origin: tuple[str, str] | None = None  # the name and the operator of the model's node being built
        self._sources: dict[Value, Input] = {}  # for each node that is not constant, an input that it depends on
        self._contents: dict[Value, Array] = {}  # of the constant values that have been asked for
        self._constant_bytes = 0  # of all constant nodes together

    # The graph's interface

    def input(self, name: str, type: TensorType) -> Input:
        """Add an input. If it may be float16, give it to `widen` before computing with it."""
        check_tensor(type)
        value = Input(type, name)
        self._inputs.append(value)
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
        graph = Graph(tuple(self._inputs), tuple(self._nodes), dict(self._outputs), dict(self._checks))
        return graph.without_dead_nodes()

    # Nodes

    @contextmanager
    def origin(self, name: str, operator: str) -> Iterator[None]:
        """Say which node of the user's model is built inside the `with` block.

        Kernels, profiles and failed checks show its name. Outside any block, a node is named by its operator's kind.
        """
        outer = self._origin
        self._origin = (name, operator)
        try:
            yield
        finally:
            self._origin = outer

    def emit(self, op: Op, *inputs: Value) -> Value:
        """Add one node."""
        return self._add(op, inputs, self._origin[0] if self._origin else op.kind)

    def _add(self, op: Op, inputs: Sequence[Value], origin: str) -> Value:
        node = Node.of(op, inputs, (origin,))
        check_tensor(node.type)
        self._nodes.append(node)
        check_nodes(len(self._nodes))
        for value in inputs:
            if source := self.source(value):
                self._sources[node] = source
                return node
        self._constant_bytes += node.type.nbytes
        check_bytes(self._constant_bytes, "the constants that the model computes")
        return node

    # Constants

    def constant(self, array: Array) -> Value:
        return Constant.of(array)

    def scalar(self, number: float, dtype: DType) -> Value:
        return Constant.of(np.array(number, dtype))

    def sizes(self, sizes: int | Sequence[int]) -> Value:
        """Return one size, or the sizes of some axes, as int64 data."""
        return Constant.of(np.array(sizes, INT64))

    def positions(self, count: int) -> Value:
        """Return the int64 vector 0, 1, ..., count - 1."""
        check_tensor(TensorType((count,), INT64))
        return Constant.of(np.arange(count))

    def source(self, value: Value) -> Input | None:
        """Return an input of the model that `value` depends on, or None if it is known while compiling."""
        return value if isinstance(value, Input) else self._sources.get(value)

    def contents(self, value: Value) -> Array | None:
        """Return the elements of a value that is known while compiling, and None for any other."""
        if self.source(value):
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

    def apply(self, function: str, first: Value, *others: Value | float) -> Value:
        """Apply one of `ops.elementwise.FUNCTIONS`, as in `g.apply("clip", x, 0, 6)`.

        Operands broadcast as in NumPy. A Python number takes the dtype of the first operand.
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

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Broadcast `x` and `shape` against each other: (3, 1) and (2, 1, 4) give (2, 3, 4)."""
        shape = broadcast_shapes(x.shape, shape)
        return x if shape == x.shape else self.emit(Expand(shape), x)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    def slice(self, x: Value, ranges: Mapping[int, range]) -> Value:
        """Keep some positions of some axes: `g.slice(x, {1: range(0, 8, 2)})` is `x[:, 0:8:2]`."""
        whole = [range(size) for size in x.shape]
        kept = [ranges.get(axis, positions) for axis, positions in enumerate(whole)]
        if kept == whole:
            return x
        starts = tuple(positions.start if positions else 0 for positions in kept)
        steps = tuple(positions.step if len(positions) > 1 else 1 for positions in kept)
        return self.emit(Slice(starts, steps, tuple(map(len, kept))), x)

    def pick(self, x: Value, axis: int, position: int) -> Value:
        """Keep one position of an axis, and drop the axis: `g.pick(x, 1, 3)` is `x[:, 3]`. -1 is the last axis."""
        axis = normalize_axis(axis, len(x.shape))
        picked = self.slice(x, {axis: range(position, position + 1)})
        return self.reshape(picked, x.shape[:axis] + x.shape[axis + 1 :])

    def per_channel(self, values: Value, like: Value, role: str) -> Value:
        """Shape a vector to broadcast along axis 1 of `like`. `role`, such as "bias", names it in an error."""
        fits = len(like.shape) >= 2 and values.shape == like.shape[1:2]
        require(fits, f"the {role} {values.type} needs one value for each channel of {like.type}")
        return self.reshape(values, (1, *values.shape, *[1] * (len(like.shape) - 2)))

    # Checks and warnings

    def check(self, failed: Value, problem: str) -> None:
        """Raise `ShapeError(problem)` if one bool is true: now if it is known, and otherwise after each run."""
        known = self.contents(failed)
        if known is not None:
            require(not known.any(), problem)
            return
        message = "node {!r} ({}): {}".format(*self._origin, problem) if self._origin else problem
        failed = self.reshape(failed, ())
        if message in self._checks:
            failed = self.apply("or", self._checks[message], failed)
        self._checks[message] = failed

    def check_indices(self, indices: Value, *extents: int) -> None:
        """Check that indices lie from -extent to extent - 1. Several extents go with the last axis of `indices`."""
        if indices.type.size:
            limits = " and ".join(f"{-extent} to {extent - 1}" for extent in extents)
            failed = self.emit(AnyOutside(extents), indices)
            self.check(failed, f"an index is out of range. Keep indices within {limits}")

    def check_between(self, x: Value, least: int, most: int, role: str) -> None:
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
