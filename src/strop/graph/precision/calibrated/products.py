"""Convolutions and matrix products with constant weights, all seen as groups of matrices."""

from dataclasses import dataclass
from math import prod

from strop.graph.graph import Constant, Node
from strop.graph.precision.calibrated.routes import Channels
from strop.graph.quantized.products import LONGEST_SUM, depth_of
from strop.ir.loops import Array
from strop.ir.tensor import Shape
from strop.ops import Conv, ConvTranspose, MatMul


def can_be_calibrated(site: Node) -> bool:
    if not isinstance(site.op, Conv | ConvTranspose | MatMul):
        return False
    x, weights = site.inputs
    if isinstance(x, Constant) or not isinstance(weights, Constant) or depth_of(site) > LONGEST_SUM:
        return False
    is_one_matrix = not isinstance(site.op, MatMul) or prod(weights.shape[:-2]) == 1
    product = Product(site)
    # With open sizes, a count may be a formula that a requirement makes equal to the number.
    return is_one_matrix and product.input.count == product.groups * product.channels


@dataclass(frozen=True)
class Product:
    """A site that `can_be_calibrated`."""

    node: Node

    @property
    def weights(self) -> Constant:
        weights = self.node.inputs[1]
        assert isinstance(weights, Constant)
        return weights

    @property
    def input(self) -> Channels:
        x = self.node.inputs[0]
        return Channels(x, len(x.shape) - 1 if isinstance(self.node.op, MatMul) else 1)

    @property
    def output(self) -> Channels:
        return Channels(self.node, len(self.node.shape) - 1 if isinstance(self.node.op, MatMul) else 1)

    @property
    def groups(self) -> int:
        op = self.node.op
        return op.groups if isinstance(op, Conv | ConvTranspose) else 1

    @property
    def window(self) -> Shape:
        return () if isinstance(self.node.op, MatMul) else self.weights.shape[2:]

    @property
    def taps(self) -> int:
        return prod(self.window)

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return depth_of(self.node) // self.taps

    def matrices(self, weights: Array) -> Array:
        """Return weights as [group, output channel, input channel, tap]."""
        if isinstance(self.node.op, Conv):
            return weights.reshape(self.groups, -1, self.channels, self.taps)
        return weights.reshape(self.groups, self.channels, -1, self.taps).swapaxes(1, 2)

    def as_weights(self, matrices: Array) -> Array:
        """The reverse of `matrices`."""
        ordered = matrices if isinstance(self.node.op, Conv) else matrices.swapaxes(1, 2)
        return ordered.reshape(self.weights.shape)
