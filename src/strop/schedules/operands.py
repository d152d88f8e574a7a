"""A kernel's tensors, as a template sees them."""

from collections.abc import Callable, Sequence

from strop.graph.task import Operand, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, with_lanes
from strop.ir.loops import Pointer, View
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
        self.finisher(index, axis)(value, 0)

    def finisher(self, index: Sequence[Index], axis: int) -> Callable[[Expr, Index], None]:
        """`finish` for vectors at any distance along `axis` from `index`, whose addresses are found now."""

        def locate(view: View) -> tuple[Pointer, int]:
            missing = len(index) - len(view.shape)
            return self._k.pin(view.at(*index[missing:])), view.strides[axis - missing] if axis >= missing else 0

        fused = range(len(self.variant.task.inputs), len(self.inputs))
        sources, (output, stride) = ({number: locate(self.inputs[number]) for number in fused}, locate(self.output))

        def finish(value: Expr, distance: Index) -> None:
            def read(number: int) -> Expr:
                pointer, step = sources[number]
                return (pointer + distance * step).load(value.lanes, step)

            result = with_lanes(self.variant.epilogue(value, read), value.lanes)
            self._k.store(output + distance * stride, result, stride)

        return finish


def is_float32(variant: Variant) -> bool:
    """Whether the main operator works on float32 tensors, none of them empty."""
    return all(tensor.dtype == "float32" and tensor.size for tensor in variant.task.inputs)
