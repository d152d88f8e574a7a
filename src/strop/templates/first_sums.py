"""Start the sums of an integer product from their bias, so that the epilogue need not add it to each."""

from collections.abc import Sequence
from dataclasses import replace

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, with_lanes
from strop.ir.loops import Pointer
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.templates.operands import Operands, has_zero_point
from strop.templates.register_tile import Panels

_SUMS = StepResult(0)


class FirstSums:
    """What the tiles of a panel start from. Their results must be finished by its `operands`."""

    def __init__(self, k: KernelBuilder, io: Operands, axis: int) -> None:
        """`axis` is that of the output along which the panels' columns lie."""
        self._k = k
        self._io = io
        self._axis = axis
        self._bias = _bias_of(io.variant, axis)
        starts = [view.start for view in (*io.inputs, io.output)]
        self.operands = Operands(k, without_bias(io.variant, axis), io.target, starts)

    def of_panel(self, panel: Pointer, panels: Panels, columns: int, firsts: Sequence[Expr]) -> list[Expr]:
        """Return what `Sums.start_from` takes. Each vector of the panel begins at one of `firsts` in the output."""
        zero = self._io.zero_point
        assert zero is not None
        vectors = panels.centring(panel, columns, zero)
        for number, first in enumerate(firsts):
            vectors[number] = self.with_bias(vectors[number], first, min(panels.lanes, columns - number * panels.lanes))
        return [self._k.let(vector, "first") for vector in vectors]

    def with_bias(self, vector: Expr, first: Expr, count: int, active: Expr | None = None) -> Expr:
        """Add the bias, if there is one, of `count` columns from `first` on, or of the `active` among them."""
        if self._bias is None:
            return vector
        bias = self._io.inputs[self._bias]
        missing_axes = len(self._io.output.shape) - len(bias.shape)
        stride = bias.strides[self._axis - missing_axes] if self._axis >= missing_axes else 0
        return vector + with_lanes((bias.start + first * stride).load(count, stride, active), vector.lanes)


def without_bias(variant: Variant, axis: int) -> Variant:
    """Return the variant with the steps that `FirstSums` leaves to the epilogue."""
    if _bias_of(variant, axis) is None:
        return variant
    later_steps = (EpilogueStep(step.function, tuple(map(_one_earlier, step.args))) for step in variant.steps[1:])
    return replace(variant, steps=tuple(later_steps))


def _one_earlier(arg: StepResult | Argument | Scalar) -> StepResult | Argument | Scalar:
    return StepResult(arg.number - 1) if isinstance(arg, StepResult) else arg


def _bias_of(variant: Variant, axis: int) -> int | None:
    """Return the input that the first step adds, if it varies only along `axis` and no step needs the plain sums."""
    if not has_zero_point(variant) or not variant.steps:
        return None
    first, *later = variant.steps
    added = [arg.number for arg in first.args if isinstance(arg, Argument)]
    if first.function != "add" or len(added) != 1 or _SUMS not in first.args:
        return None
    if any(_SUMS in step.args for step in later):
        return None
    strides = variant.inputs[added[0]].strides
    by_output_axis = enumerate(strides, len(variant.output.shape) - len(strides))
    return added[0] if all(stride == 0 or at == axis for at, stride in by_output_axis) else None
