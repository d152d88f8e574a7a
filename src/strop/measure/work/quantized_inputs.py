"""Inputs for verifying a quantised kernel: bytes of the whole range, with scales and biases that suit them.

With scales drawn blindly, nearly every output would be 0 or 255, and a wrong sum would pass.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from strop.codegen.guarded import GuardedTensor
from strop.graph.task import Variant
from strop.ir.dtypes import BYTE_TABLE, INT8, INT16, INT32, UINT8
from strop.ir.evaluate import evaluate
from strop.ir.expr import Call, Expr
from strop.ir.loops import Array
from strop.ir.rewrite import children, dependencies, substitute, walk
from strop.ir.tensor import Indices, Read, Tensor, TensorType, compute
from strop.measure.work.integers import wide_integers
from strop.ops.chain import Chain

_POOL = 1 << 13  # values from which a tensor picks its own, which is quicker than making each
_SAMPLES = 1000  # elements from which the size of a value is judged
_SPREADS_IN_RANGE = 5  # an integer type's range, over the usual size of what is rounded to it
_LEAST_BIAS = 20  # its usual size, where all sums are equal
_SCALING = frozenset({"add", "sub", "neg", "abs", "min", "max", "select", "bounded"})  # they grow as their operands do


def quantized_input(variant: Variant, number: int, random: np.random.Generator, is_extreme: bool) -> Array | None:
    """Draw an input that is a table, a zero point or narrow integers. Return None for any other.

    In the extreme draw, the main operator gets 255 against -128 throughout, with a zero point of 0.
    """
    tensor = variant.inputs[number].type
    dtype = tensor.dtype
    if dtype == BYTE_TABLE:
        return random.permutation(BYTE_TABLE.bytes).astype(UINT8).view(BYTE_TABLE).reshape(())
    if not dtype.is_integer or dtype.bits > INT16.bits:
        return None
    position = _position_in_operator(variant, number)
    is_main = position is not None
    is_centred_weights = bool(position) and dtype == INT16
    if is_extreme and is_main:
        extreme = -UINT8.max if is_centred_weights else dtype.min if dtype == INT8 else dtype.max
        return np.full(tensor.shape, extreme if tensor.shape else 0, dtype)
    if not tensor.shape:
        # A zero point is odd, has its top bit set, and leaves room on both sides. Sums lean least with the nearest.
        # Each layer of a chain gets another, so that none passes for its neighbour's.
        is_nearest = is_main and not isinstance(variant.task.op, Chain)
        offset = 1 if is_nearest else 2 * int(random.integers(1, 16)) + 1
        return np.array(-offset if dtype.is_signed else (dtype.max + 1) // 2 + offset, dtype)
    pool = wide_integers(TensorType((_POOL // 2,), dtype), random, UINT8.max if is_centred_weights else math.inf)
    mirrored = -pool if is_centred_weights else ~pool  # so that the mean is the middle of the range
    return np.concatenate([pool, mirrored])[random.integers(_POOL, size=tensor.shape, dtype=np.uint16)]


def _position_in_operator(variant: Variant, number: int) -> int | None:
    """Return which operand of the main operator, or of a chain's layer, an input is. None stands for an epilogue's."""
    op = variant.task.op
    if not isinstance(op, Chain):
        return number if number < len(variant.task.inputs) else None
    operands = (layer.operands[: layer.own] for layer in op.layers)
    return next((own.index(number) for own in operands if number in own), None)


class ScaleFitter:
    """Follows a definition from its inputs on, and rewrites each scale and bias once it knows what they meet.

    - A bias takes the mean of the sums away, and is of the size of what remains.
    - Integers times their scale are about 1, where no activation is flat.
    - What is rounded spreads over the range of its type.
    """

    def __init__(self, inputs: Mapping[Tensor, GuardedTensor], random: np.random.Generator) -> None:
        self._inputs = inputs
        self._random = random
        self._settled: set[Tensor] = set()  # inputs on which a rounding depends
        self.values: dict[Tensor, Array] = {tensor: buffer.read() for tensor, buffer in inputs.items()}

    def run(self, output: Tensor) -> None:
        """Afterwards, `values` has the inputs, and whatever was computed from them and still holds."""
        with np.errstate(all="ignore"):
            for tensor in dependencies(output):
                if tensor.body is not None and tensor.type.size and not tensor.reducer:
                    for call in _operands_first(tensor.body, set()):
                        self._adjust(call, tensor)

    def _adjust(self, call: Call, tensor: Tensor) -> None:
        if call.name == "round_to":
            x, zero = call.args
            self._resize(x, (zero.dtype.max - zero.dtype.min) / _SPREADS_IN_RANGE, tensor)
            reads = (node.tensor for node in walk(x) if isinstance(node, Read))
            self._settled.update(source for read in reads for source in dependencies(read))
        elif call.name == "mul" and call.dtype.is_float and any(map(_is_integers_as_floats, call.args)):
            self._resize(call, 1, tensor)
        elif call.name == "add" and call.dtype == INT32:
            for sums, bias in (call.args, call.args[::-1]):
                if isinstance(bias, Read) and self._is_free(bias.tensor):
                    # A sample could miss the only sums that differ, as at a padded border in the extreme draw.
                    found = self._whole(sums.tensor) if isinstance(sums, Read) else self._sample(sums, tensor)
                    self._centre(bias.tensor, found)
                    break

    def _is_free(self, tensor: Tensor) -> bool:
        return tensor in self._inputs and tensor not in self._settled

    def _centre(self, bias: Tensor, sums: Array) -> None:
        noise = self._random.standard_normal(bias.shape) * max(sums.std() / 2, _LEAST_BIAS)
        self._write(bias, np.clip(noise - sums.mean(), INT32.min, INT32.max))

    def _resize(self, value: Expr, size: float, tensor: Tensor) -> None:
        """Change the inputs to which a value is proportional, so that its root mean square becomes `size`."""
        factors = self._factors(value)
        if not factors:
            return
        for factor in factors:
            if factor.type.size < tensor.type.size:  # a scale near 0 would hide all the errors of its channel
                old = self.values[factor]
                self._write(factor, np.maximum(abs(old), abs(old).mean() / 2))
        gain = size / np.sqrt(np.mean(np.square(self._sample(value, tensor))))
        if 0 < gain < math.inf:
            for factor, exponent in factors.items():
                self._write(factor, self.values[factor] * gain**exponent)

    def _factors(self, value: Expr) -> dict[Tensor, int]:
        """Return float inputs that change a value's size together, each with 1, or with -1 if it divides."""
        if not value.dtype.is_float:
            return {}
        if isinstance(value, Read):
            source = value.tensor
            if source.body is None:
                return {source: 1} if self._is_free(source) else {}
            return {} if source.reducer else self._factors(source.body)
        if not isinstance(value, Call):
            return {}
        parts = [self._factors(arg) for arg in value.args] if value.name in (*_SCALING, "mul", "div", "fma") else []
        if value.name == "div":
            return {divisor: -exponent for divisor, exponent in parts[1].items()} or parts[0]
        if value.name in ("mul", "fma"):  # one side of a product is enough
            parts[:2] = [min(filter(None, parts[:2]), key=len, default={})]
        return {factor: exponent for part in parts for factor, exponent in part.items()}

    def _whole(self, tensor: Tensor) -> Array:
        """Evaluate a tensor, and keep its value."""
        self.values[tensor] = evaluate(tensor, self.values)
        return self.values[tensor]

    def _sample(self, value: Expr, tensor: Tensor) -> Array:
        """Evaluate a part of a tensor's body at evenly spread positions."""
        for node in walk(value):
            if isinstance(node, Read):
                self._whole(node.tensor)
        long_axes = sum(size > 1 for size in tensor.shape)
        counts = [min(size, math.ceil(_SAMPLES ** (1 / max(long_axes, 1)))) for size in tensor.shape]
        steps = [(size - 1) // max(count - 1, 1) for size, count in zip(tensor.shape, counts)]

        def element(index: Indices) -> Expr:
            return substitute(value, {axis: at * step for axis, at, step in zip(tensor.axes, index, steps)})

        return evaluate(compute(counts, element), self.values).astype(np.float64)

    def _write(self, tensor: Tensor, values: Array) -> None:
        self._inputs[tensor].write(np.asarray(values, tensor.dtype))
        self.values = {other: array for other, array in self.values.items() if tensor not in dependencies(other)}
        self.values[tensor] = self._inputs[tensor].read()


def _operands_first(expr: Expr, seen: set[int]) -> Iterator[Call]:
    if isinstance(expr, Call) and id(expr) not in seen:
        seen.add(id(expr))
        for child in children(expr):
            yield from _operands_first(child, seen)
        yield expr


def _is_integers_as_floats(value: Expr) -> bool:
    """Whether it is `float(integers)`, less a zero point or not."""
    if isinstance(value, Call) and value.name == "sub":
        value = value.args[0]
    return isinstance(value, Call) and value.name == "cast" and value.args[0].dtype.is_integer
