"""A kernel's tensors, as a template sees them."""

from collections.abc import Sequence

from strop.graph.task import Operand, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, with_lanes
from strop.ir.loops import View
from strop.targets import Target

CHANNEL = 1  # the axis of channels, in every layout


class Operands:
    def __init__(self, k: KernelBuilder, variant: Variant, target: Target) -> None:
        self._k, self.variant, self.target = k, variant, target
        self.inputs = [self._view(number, x, f"input{number}") for number, x in enumerate(variant.inputs)]
        self.output = self._view(len(self.inputs), variant.output, "output")

    def _view(self, position: int, operand: Operand, name: str) -> View:
        return View(self._k.argument(position, operand.dtype, name), operand.shape, operand.strides)

    def finish(self, value: Expr, index: Sequence[Index], axis: int) -> None:
        """Apply the fused steps to a vector of results that lies along `axis` from `index`, and store it."""

        def read(number: int) -> Expr:
            view = self.inputs[number]
            missing = len(index) - len(view.shape)
            stride = view.strides[axis - missing] if axis >= missing else 0
            return view.at(*index[missing:]).load(value.lanes, stride)

        result = with_lanes(self.variant.epilogue(value, read), value.lanes)
        self._k.store(self.output.at(*index), result, self.output.strides[axis])


def is_float32(variant: Variant) -> bool:
    """Whether the main operator works on float32 tensors, none of them empty."""
    return all(tensor.dtype == "float32" and tensor.size for tensor in variant.task.inputs)
