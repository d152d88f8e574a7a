"""Turn each product of two quantised operands into integer products, which take uint8 by int8.

conv(dequantize(x), dequantize(w))  ->  float(integer_conv(x, w, zero of x)) * (scale of x * scale of w)

With `P(x, w) = sum((x - zero of x) * w)`, the other forms are these:

- Weights with a zero point: `P(x, w) - zero of w * P(x, ones)`.
- A zero point for each row of `x`: `P(x, w)` with none, less the row's zero point times `P(ones, w)`.
- An operand of 16 bits: one product for its high bytes, and one for its low bytes.
"""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from math import prod

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.quantized.nodes import NodeMaker, Quantized, centred_constant, number, quantized
from strop.graph.quantized.row_totals import greatest_row_total
from strop.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from strop.ir.sizes import Dim, surely
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape
from strop.ops import Conv, ConvTranspose, Expand, MatMul, Op, Reshape, Transpose
from strop.ops.conv import AnyConv, AnyConvTranspose
from strop.ops.integer_products import IntegerConv, IntegerConvTranspose, IntegerMatMul, IntegerProduct, IntegerTotals

LONGEST_SUM = 1 << 15  # terms; so many products of centred bytes fit int32, with room for a bias


def multiply_integers(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Value:
        if not isinstance(node.op, Conv | ConvTranspose | MatMul):
            return node
        x, weights = map(quantized, node.inputs)
        if x is None or weights is None:
            return node
        lowering = _Product(node, NodeMaker(node.origins))
        return lowering.of(x, weights) if lowering.takes(x, weights) else node

    return graph.rewrite(rule)


def integer_op(op: Op) -> IntegerProduct:
    """Return what a convolution or a matrix product is on integers."""
    if isinstance(op, Conv):
        return IntegerConv(op.strides, op.dilations, op.pads, op.groups)
    if isinstance(op, ConvTranspose):
        return IntegerConvTranspose(op.strides, op.dilations, op.pads, op.groups)
    return IntegerMatMul()


def depth_of(node: Node) -> Dim:
    """Return the most terms of one sum of a convolution or a matrix product."""
    shape = node.inputs[1].shape
    if isinstance(node.op, AnyConv):
        return prod(shape[1:])
    if isinstance(node.op, AnyConvTranspose):
        return shape[0] // node.op.groups * prod(shape[2:])
    return shape[-2]


@dataclass(frozen=True)
class _Product:
    node: Node
    make: NodeMaker

    @property
    def op(self) -> IntegerProduct:
        return integer_op(self.node.op)

    @property
    def groups(self) -> int:
        op = self.node.op
        return op.groups if isinstance(op, Conv | ConvTranspose) else 1

    @property
    def weight_shape(self) -> Shape:
        return self.node.inputs[1].shape

    @property
    def column_axis(self) -> int:
        """The axis of the weights that gives the result's columns or channels."""
        op = self.node.op
        if isinstance(op, MatMul):
            return len(self.weight_shape) - 1
        return 1 if isinstance(op, ConvTranspose) else 0

    @property
    def is_depthwise(self) -> bool:
        return isinstance(self.node.op, Conv) and self.groups > 1 and self.weight_shape[1] == 1

    # Which products are taken

    def takes(self, x: Quantized, weights: Quantized) -> bool:
        """A scale must stay the same along each sum. Where integers would not be faster or might wrap, floats stay."""
        if not all(self._is_per_row(value) for value in (x.scale, x.zero) if value):
            return False
        if not all(self._is_per_column(value) for value in (weights.scale, weights.zero) if value):
            return False
        wide_operands = sum(side.integers.dtype.bits > UINT8.bits for side in (x, weights))
        if x.scale is None:  # the model itself sums in int32
            return not wide_operands
        if wide_operands > (0 if self.is_depthwise else 1):
            return False
        if surely(depth_of(self.node) <= LONGEST_SUM):
            return True
        is_of_bytes = isinstance(self.node.op, MatMul) and not wide_operands
        return is_of_bytes and greatest_row_total(x) <= LONGEST_SUM * UINT8.max

    def _is_per_row(self, parameter: Value) -> bool:
        return not parameter.shape or (isinstance(self.node.op, MatMul) and parameter.shape[-1] == 1)

    def _is_per_column(self, parameter: Value) -> bool:
        if isinstance(self.node.op, MatMul):
            return parameter.shape[-2:-1] in ((), (1,))
        axes = enumerate(parameter.shape, len(self.weight_shape) - len(parameter.shape))
        is_along_columns = all(size == 1 or axis == self.column_axis for axis, size in axes)
        return is_along_columns and not has_open_sizes(parameter.shape)

    # What they become

    def of(self, x: Quantized, weights: Quantized) -> Value:
        make = self.make
        if x.scale is None or weights.scale is None:
            return self._sums(x, weights)
        terms = []
        for left, right in product(self._bytes(x), self._bytes(weights)):
            assert left.scale and right.scale
            scale = make.apply("mul", left.scale, self._by_column(right.scale))
            terms.append(make.apply("mul", make.cast(self._sums(left, right), FLOAT32), scale))
        return reduce(partial(make.apply, "add"), terms)

    def _bytes(self, x: Quantized) -> list[Quantized]:
        """Return tensors of bytes whose sum is `x`."""
        if x.integers.dtype.bits == UINT8.bits:
            return [x]
        assert x.scale
        make = self.make
        dtype = x.integers.dtype
        high_dtype = INT8 if dtype.is_signed else UINT8

        def high(value: Value) -> Value:
            return make.cast(make.apply("shift_right", value, number(UINT8.bits, dtype)), high_dtype)

        def low(value: Value) -> Value:
            return make.cast(value, UINT8)

        high_scale = make.apply("mul", x.scale, number(1 << UINT8.bits, FLOAT32))
        return [Quantized(high(x.integers), high_scale, high(x.zero)), Quantized(low(x.integers), x.scale, low(x.zero))]

    def _by_column(self, parameter: Value) -> Value:
        """Make a scale or a zero point of the weights broadcast to the result."""
        if not parameter.shape or isinstance(self.node.op, MatMul):
            return parameter
        count = parameter.type.size
        if isinstance(self.node.op, ConvTranspose) and count > 1:  # all groups have the same
            parameter = self.make.emit(Expand((self.groups, count)), self.make.reshape(parameter, (1, count)))
        return self.make.reshape(parameter, (1, parameter.type.size, *[1] * (len(self.node.shape) - 2)))

    def _sums(self, x: Quantized, weights: Quantized) -> Value:
        """Return the product of two tensors of bytes, less their zero points, in int32."""
        make = self.make
        if x.integers.dtype.is_signed:
            x = Quantized(make.flip_sign(x.integers), None, make.flip_sign(x.zero))
        if x.zero.type.size == 1:
            return self._with_one_zero(x.integers, make.reshape(x.zero, ()), weights)
        no_zero = number(0, UINT8)
        totals = self._with_one_zero(self._ones((1, depth_of(self.node)), UINT8), no_zero, weights)
        return self._less(self._with_one_zero(x.integers, no_zero, weights), totals, x.zero)

    def _with_one_zero(self, x: Value, zero: Value, weights: Quantized) -> Value:
        make = self.make
        # In a depthwise convolution, the totals would cost as much as the sums.
        centred = centred_constant(weights, [INT8, INT16] if self.is_depthwise else [INT8])
        if centred:
            return make.emit(self.op, x, centred, zero)
        if not weights.integers.dtype.is_signed:
            weights = Quantized(self._flipped_early(weights.integers), None, make.flip_sign(weights.zero))
        sums = make.emit(self.op, x, weights.integers, zero)
        if isinstance(weights.zero, Constant) and not weights.zero.array.any():
            return sums
        return self._less(sums, self._totals(x, zero), self._by_column(weights.zero))

    def _flipped_early(self, x: Value) -> Value:
        """Flip the sign ahead of any views, such as those of attention's keys, where the kernel before can do it."""
        if isinstance(x, Node) and isinstance(x.op, Reshape | Transpose):
            return Node.of(x.op, [self._flipped_early(x.inputs[0])], x.origins)
        return self.make.flip_sign(x)

    def _totals(self, x: Value, zero: Value) -> Value:
        """Return the product with weights that are all 1. With one group, all its columns or channels are the same."""
        if isinstance(self.node.op, MatMul):
            return self.make.emit(IntegerTotals(len(x.shape) - 1), x, zero)
        shape = self.weight_shape
        if self.groups == 1:
            shape = tuple(1 if axis == self.column_axis else size for axis, size in enumerate(shape))
        return self.make.emit(self.op, x, self._ones(shape, INT8), zero)

    def _ones(self, shape: Shape, dtype: DType) -> Value:
        return self.make.emit(Expand(shape), number(1, dtype))

    def _less(self, sums: Value, totals: Value, zero: Value) -> Value:
        factor = self.make.apply("neg", self.make.cast(zero, INT32))
        return self.make.apply("multiply_add", totals, factor, sums)
