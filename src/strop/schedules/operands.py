"""A kernel's tensors, as a template sees them."""

from collections.abc import Callable, Iterable, Sequence

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, with_lanes
from strop.ir.loops import Pointer, View
from strop.schedules.vectors import SIDE_BY_SIDE, joined, parts
from strop.targets import Target

CHANNEL = 1  # the axis of channels, in every layout

_STEP_OPERATIONS = {"clip": 2, "hard_swish": 4, "div": 8, "sigmoid": 12, "exp": 12, "gelu": 16, "gelu_tanh": 16}
_STEP_OPERATIONS |= dict.fromkeys(("tanh", "erf", "log", "log1p", "expm1", "mish", "elu", "celu"), 30)
_STEP_OPERATIONS |= dict.fromkeys(("softplus", "sin", "cos", "pow"), 60)
_SHORT_EPILOGUE = 5  # cycles


class Operands:
    def __init__(self, k: KernelBuilder, variant: Variant, target: Target, starts: Sequence[Pointer] = ()) -> None:
        """The inputs and the output are the kernel's arguments, unless `starts` says where they are."""
        self._k, self.variant, self.target = k, variant, target
        operands, names = (*variant.inputs, variant.output), [f"input{n}" for n in range(len(variant.inputs))]
        starts = starts or [
            k.argument(n, x.dtype, name) for n, (x, name) in enumerate(zip(operands, [*names, "output"]))
        ]
        *self.inputs, self.output = (View(start, x.shape, x.strides) for start, x in zip(starts, operands))

    def finish(self, results: Iterable[tuple[Expr, Sequence[Index]]], axis: int) -> None:
        """Apply the fused steps to vectors of results, each of which lies along `axis` from its index, and store them.

        A long chain of dependent steps would leave the processor waiting, so several vectors go through it as one.
        """
        together = SIDE_BY_SIDE if epilogue_cycles(self.variant) > _SHORT_EPILOGUE else 1
        pending = list(results)
        while pending:
            group = [result for result in pending if result[0].lanes == pending[0][0].lanes][:together]
            group = group[: 1 << (len(group).bit_length() - 1)] if group[0][0].lanes == self.target.lanes else group[:1]
            pending = [result for result in pending if all(result is not member for member in group)]
            self._finish_as_one([value for value, _ in group], [self._locate(index, axis) for _, index in group])

    def _locate(self, index: Sequence[Index], axis: int) -> list[tuple[Pointer, int]]:
        """The address and stride in each input of the steps, and last in the output."""
        places = []
        for view in (*self.inputs[len(self.variant.task.inputs) :], self.output):
            missing = len(index) - len(view.shape)
            stride = view.strides[axis - missing] if axis >= missing else 0
            places.append((self._k.pin(view.at(*index[missing:])), stride))
        return places

    def _finish_as_one(self, values: Sequence[Expr], places: Sequence[Sequence[tuple[Pointer, int]]]) -> None:
        lanes, first = values[0].lanes, len(self.variant.task.inputs)

        def read(number: int) -> Expr:
            return joined([pointer.load(lanes, stride) for pointer, stride in (at[number - first] for at in places)])

        result = with_lanes(self.variant.epilogue(joined(values), read), lanes * len(values))
        for part, (*_, (pointer, stride)) in zip(parts(self._k.let(result, "result"), lanes), places):
            self._k.store(pointer, part, stride)

    def finisher(self, index: Sequence[Index], axis: int) -> Callable[[Expr, Index], None]:
        """`finish` for one vector at any distance along `axis` from `index`, whose addresses are found now."""
        places = self._locate(index, axis)

        def finish(value: Expr, distance: Index) -> None:
            self._finish_as_one([value], [[(pointer + distance * stride, stride) for pointer, stride in places]])

        return finish


def epilogue_cycles(variant: Variant) -> float:
    """Finishing and storing one vector."""
    return 1 + sum(_STEP_OPERATIONS.get(step.function, 1) for step in variant.steps) / 2


def is_float32(variant: Variant) -> bool:
    """Whether the main operator works on float32 tensors, none of them empty."""
    return all(tensor.dtype == "float32" and tensor.size for tensor in variant.task.inputs)
