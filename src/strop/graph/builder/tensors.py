"""The builder's second layer: constants, arithmetic and shapes."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from strop.graph.builder.nodes import NodeBuilder
from strop.graph.builder.operands import normalize_axis
from strop.graph.graph import Constant, Value
from strop.graph.limits import check_tensor
from strop.graph.size_arithmetic import formula_array, is_number
from strop.ir.dtypes import FLOAT64, INT64, DType
from strop.ir.formulas import broadcast
from strop.ir.loops import Array
from strop.ir.sizes import Dim, Real, Size, broadcasts_to, equals, is_open, maybe
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape, TensorType
from strop.ops import Concat, Elementwise, Expand, MatMul, Op, Reshape, Slice, Transpose
from strop.ops.base import broadcast_shapes, require
from strop.ops.sizes import Formula, FromSizes, Progression


class AxisRange(NamedTuple):
    """`count` positions along an axis, from `start` and `step` apart. Unlike a `range`, it takes open sizes."""

    start: Dim
    count: Dim  # type: ignore[assignment]
    step: int = 1


class TensorBuilder(NodeBuilder):
    """A method that would change nothing, such as a reshape to the same shape, returns its operand and adds no node."""

    def emit(self, op: Op, *inputs: Value) -> Value:
        """Add one node. The operands of `Elementwise` and `MatMul` are expanded where they broadcast in some runs."""
        if self._symbols.count and isinstance(op, Elementwise | MatMul):
            inputs = self._broadcast_operands(inputs, own_axes=2 if isinstance(op, MatMul) else 0)
        return self._add(op, inputs, self._origin[0] if self._origin else op.kind)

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
        if not self._symbols.count:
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

    def slice(self, x: Value, spans: Mapping[int, AxisRange | range]) -> Value:
        """Keep some positions of some axes: `g.slice(x, {1: AxisRange(0, 4, 2)})` is `x[:, 0:8:2]`.

        The positions must lie inside `x`. Where sizes are open, the caller clamps them or requires that.
        """
        self._take_conditions()
        whole = [AxisRange(0, size) for size in x.shape]
        kept = [self._simplest(spans[axis]) if axis in spans else span for axis, span in enumerate(whole)]
        if kept == whole:
            return x
        starts, counts, steps = zip(*kept)
        return self.emit(Slice(starts, steps, counts), x)

    def _simplest(self, span: AxisRange | range) -> AxisRange:
        """Return the one spelling of some positions, so that equal slices are the same task."""
        count = len(span) if isinstance(span, range) else self.facts.simplified(span.count)
        start = self.facts.simplified(span.start) if count != 0 else 0
        return AxisRange(start, count, span.step if maybe(count > 1) else 1)

    def pick(self, x: Value, axis: int, position: Dim) -> Value:
        """Keep one position of an axis, and drop the axis: `g.pick(x, 1, 3)` is `x[:, 3]`. -1 is the last axis."""
        axis = normalize_axis(axis, len(x.shape))
        self.require(position < x.shape[axis], f"the slice reaches outside shape {list(x.shape)}")
        picked = self.slice(x, {axis: AxisRange(position, 1)})
        return self.reshape(picked, x.shape[:axis] + x.shape[axis + 1 :])

    def per_channel(self, values: Value, like: Value, role: str) -> Value:
        """Shape a vector to broadcast along axis 1 of `like`. `role`, such as "bias", names it in an error."""
        fits = len(like.shape) >= 2 and len(values.shape) == 1 and equals(values.shape[0], like.shape[1])
        self.require(fits, f"the {role} {values.type} needs one value for each channel of {like.type}")
        return self.reshape(values, (1, *values.shape, *[1] * (len(like.shape) - 2)))
