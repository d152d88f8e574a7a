"""The geometry that convolution and pooling share."""

from abc import ABC
from dataclasses import dataclass
from typing import ClassVar

from strop.ir.expr import Value
from strop.ir.sizes import greatest, least
from strop.ir.tensor import Indices, Shape, Tensor, compute
from strop.ops.base import Op, require


@dataclass(frozen=True)
class Windowed(Op, ABC):
    """An operator that slides a window over the spatial axes of a (batch, channel, *spatial) tensor."""

    prefers_channels_last: ClassVar[bool] = True

    strides: Shape
    dilations: Shape
    pads: Shape  # the padding before each spatial axis, and then the padding after each

    def check_geometry(self, x: Tensor, kernel: Shape) -> None:
        rank = len(self.strides)
        require(x.rank == rank + 2 > 2, f"a {rank}-D window needs an input of rank {rank + 2}, not {x.type}")
        lengths = (len(kernel), len(self.dilations), len(self.pads) / 2)
        require(lengths == (rank,) * 3, f"the kernel, dilations and pads must each cover {rank} axes")
        for size in (*kernel, *self.strides, *self.dilations):
            require(size > 0, "window sizes and steps must be positive")

    def padded_extents(self, spatial: Shape) -> Shape:
        rank = len(spatial)
        return tuple(map(sum, zip(spatial, self.pads[:rank], self.pads[rank:])))

    def kept_extents(self, spatial: Shape) -> Shape:
        """Return where the input ends once negative pads have cropped it."""
        return tuple(greatest(size + least(pad, 0), 0) for size, pad in zip(spatial, self.pads[len(spatial) :]))

    def reach(self, kernel: Shape) -> Shape:
        """Return how many input pixels one window spans: 5 for a kernel of 3 with a dilation of 2."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations))

    def positions(self, spatial: Shape, kernel: Shape) -> Shape:
        """Return how many whole windows fit along each axis, which is the output's spatial shape."""
        padded = self.padded_extents(spatial)
        reach = self.reach(kernel)
        for size, needed in zip(padded, reach):
            require(size >= needed, f"a window of {list(reach)} does not fit a padded input of {list(padded)}")
        return tuple((size - needed) // stride + 1 for size, needed, stride in zip(padded, reach, self.strides))

    def pad(self, x: Tensor, fill: Value, extents: Shape) -> Tensor:
        if extents == x.shape[2:] and not any(self.pads):
            return x
        return compute(
            (*x.shape[:2], *extents),
            lambda i: x.padded((*i[:2], *(at - pad for at, pad in zip(i[2:], self.pads))), fill),
            "padded",
        )

    def taps(self, position: Indices, tap: Indices) -> Indices:
        """Return where a tap of the window at an output position lies in the padded input."""
        return tuple(p * s + t * d for p, t, s, d in zip(position, tap, self.strides, self.dilations))
