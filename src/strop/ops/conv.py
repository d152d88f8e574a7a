"""Convolution and transposed convolution, in any number of dimensions. Bias is a separate addition."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.ir.expr import Expr, all_of, equal, where
from strop.ir.sizes import equals, greatest
from strop.ir.tensor import Indices, Shape, Tensor, TensorType, compute, reduce
from strop.ops.base import require, require_one_type
from strop.ops.precision import Narrowable
from strop.ops.window import Windowed


def _grouped_sum(
    shape: Shape, groups: int, extents: Shape, product: Callable[[Expr, Expr, Indices, Indices], Expr]
) -> Tensor:
    """Sum `product(group, channel in the group, (image, *position), r)` over `r`."""
    images, channels, *spatial = shape
    per_group = channels // groups

    def term(index: Indices, r: Indices) -> Expr:
        image, group, channel, *position = index
        return product(group, channel, (image, *position), r)

    sums = reduce("sum", (images, groups, per_group, *spatial), extents, term)
    if groups == 1:
        return compute(shape, lambda i: sums[i[0], 0, *i[1:]])
    divisor = greatest(per_group, 1)  # there may be no channels
    return compute(shape, lambda i: sums[i[0], i[1] // divisor, i[1] % divisor, *i[2:]])


@dataclass(frozen=True)
class AnyConv(Windowed):
    """What `Conv` and `IntegerConv` share."""

    groups: int = 1

    def define(self, *inputs: Tensor) -> Tensor:
        x, weights = inputs
        require_one_type(inputs)
        self.check_geometry(x, weights.shape[2:])
        outputs, depth = weights.shape[:2]
        problem = f"weights {weights.type} in {self.groups} group(s) do not fit the input {x.type}"
        require(self.groups > 0 and equals(outputs % self.groups, 0), problem)
        require(equals(x.shape[1], depth * self.groups), problem)
        padded = self.pad(x, 0, self.padded_extents(x.shape[2:]))

        def product(group: Expr, output: Expr, pixel: Indices, r: Indices) -> Expr:
            image, position = pixel[0], pixel[1:]
            channel, tap = r[0], r[1:]
            value = padded[image, group * depth + channel, *self.taps(position, tap)]
            return value * weights[group * (outputs // self.groups) + output, *r]

        shape = (x.shape[0], outputs, *self.positions(x.shape[2:], weights.shape[2:]))
        return _grouped_sum(shape, self.groups, weights.shape[1:], product)

    def flops(self, *inputs: TensorType) -> int:
        return 2 * self.output_type(*inputs).size * prod(inputs[1].shape[1:])


def is_pointwise_conv(op: AnyConv, weight_shape: Shape) -> bool:
    """Whether each output pixel reads only the input pixel at its own position, as in a plain 1x1 convolution."""
    return prod((*weight_shape[2:], *op.strides)) == 1 and not any(op.pads)


@dataclass(frozen=True)
class Conv(AnyConv, Narrowable):
    """Inputs: x (batch, channels, *spatial) and weights (outputs, channels / groups, *kernel)."""

    kind: ClassVar[str] = "conv"

    whole_numbers: bool = False  # see `MatMul`

    @property
    def is_exact(self) -> bool:
        return self.whole_numbers


@dataclass(frozen=True)
class AnyConvTranspose(Windowed):
    """What `ConvTranspose` and `IntegerConvTranspose` share."""

    groups: int = 1

    def define(self, *inputs: Tensor) -> Tensor:
        x, weights = inputs
        require_one_type(inputs)
        kernel = weights.shape[2:]
        self.check_geometry(x, kernel)
        problem = f"weights {weights.type} in {self.groups} group(s) do not fit the input {x.type}"
        require(self.groups > 0 and equals(weights.shape[0] % self.groups, 0), problem)
        require(equals(x.shape[1], weights.shape[0]), problem)
        depth = weights.shape[0] // self.groups
        reach = self.reach(kernel)
        cropped = self.padded_extents((0,) * len(kernel))
        spatial = [(n - 1) * s + r - crop for n, s, r, crop in zip(x.shape[2:], self.strides, reach, cropped)]
        for size in spatial:
            require(size > 0, f"pads {list(self.pads)} leave nothing of the output")

        # It is a plain convolution, with a flipped kernel, of the input with zeros spread between its pixels.
        def spread_element(i: Indices) -> Expr:
            at = [index + pad - (r - 1) for index, pad, r in zip(i[2:], self.pads, reach)]
            on_input = all_of(equal(index % stride, 0) for index, stride in zip(at, self.strides))
            source = (*i[:2], *(index // stride for index, stride in zip(at, self.strides)))
            return where(on_input, x.padded(source, 0), 0)

        spread = compute((*x.shape[:2], *(n + r - 1 for n, r in zip(spatial, reach))), spread_element, "spread")

        def product(group: Expr, output: Expr, pixel: Indices, r: Indices) -> Expr:
            channel = group * depth + r[0]
            at = (p + (k - 1 - tap) * d for p, k, tap, d in zip(pixel[1:], kernel, r[1:], self.dilations))
            return spread[pixel[0], channel, *at] * weights[channel, output, *r[1:]]

        shape = (x.shape[0], weights.shape[1] * self.groups, *spatial)
        return _grouped_sum(shape, self.groups, (depth, *kernel), product)

    def flops(self, *inputs: TensorType) -> int:
        return 2 * inputs[0].size * prod(inputs[1].shape[1:])


@dataclass(frozen=True)
class ConvTranspose(AnyConvTranspose, Narrowable):
    """Inputs: x (batch, channels, *spatial) and weights (channels, outputs / groups, *kernel).

    Input position `p` adds to output `p * stride + tap * dilation - pad`. Pads crop the output, and
    a negative one extends it, which is how output padding is spelt.
    """

    kind: ClassVar[str] = "conv_transpose"
