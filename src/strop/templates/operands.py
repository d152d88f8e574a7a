"""A kernel's tensors, as a template sees them."""

from collections.abc import Callable, Iterable, Sequence

from strop.graph.layout.blocks import groups_fit
from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, constant, with_lanes
from strop.ir.loops import Pointer, View
from strop.targets import Target
from strop.templates.vectors import SIDE_BY_SIDE, joined, parts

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
        *self.inputs, self.output = (View(start, x.shape, x.strides, x.block) for start, x in zip(starts, operands))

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
            places = [[self._locate(view, index, axis) for view in self.finishing] for _, index in group]
            self._finish_as_one([value for value, _ in group], places)

    @property
    def finishing(self) -> list[View]:
        """Each input of the steps, and last the output."""
        return [*self.inputs[len(self.variant.task.inputs) :], self.output]

    def _locate(self, view: View, index: Sequence[Index], axis: int) -> tuple[Pointer, int]:
        """The address and the stride."""
        missing = len(index) - len(view.shape)
        return self._k.pin(view.at(*index[missing:])), view.step(axis - missing) if axis >= missing else 0

    def _finish_as_one(self, values: Sequence[Expr], places: Sequence[Sequence[tuple[Pointer, int]]]) -> None:
        lanes, first = values[0].lanes, len(self.variant.task.inputs)

        def read(number: int) -> Expr:
            return joined([pointer.load(lanes, stride) for pointer, stride in (at[number - first] for at in places)])

        result = with_lanes(self.variant.epilogue(joined(values), read), lanes * len(values))
        for part, (*_, (pointer, stride)) in zip(parts(self._k.let(result, "result"), lanes), places):
            self._k.store(pointer, part, stride)

    def finisher(self, index: Sequence[Index], axis: int) -> Callable[[Expr, Index], None]:
        """`finish` for one vector at any distance along `axis` from `index`, whose addresses are found now."""

        def mover(view: View) -> Callable[[Index], tuple[Pointer, int]]:
            if not view.block or axis != CHANNEL:
                pointer, stride = self._locate(view, index, axis)
                return lambda distance: (pointer + distance * stride, stride)
            first, _ = self._locate(view, (index[0], 0, *index[2:]), axis)
            pixel = View(first, view.shape[:2], view.strides[:2], view.block)
            return lambda distance: (pixel.at(0, constant(index[CHANNEL]) + distance), 1)

        movers = [mover(view) for view in self.finishing]
        return lambda value, distance: self._finish_as_one([value], [[move(distance) for move in movers]])


def operations(function: str) -> int:
    """The instructions that an elementwise function takes, roughly."""
    return _STEP_OPERATIONS.get(function, 1)


def epilogue_cycles(variant: Variant) -> float:
    """Finishing and storing one vector."""
    return 1 + sum(operations(step.function) for step in variant.steps) / 2


def stays_in_blocks(variant: Variant) -> bool:
    """Whether a windowed operator's vectors of channels, group by group, never cross the end of a block."""
    (x, *others), task, output = variant.inputs, variant.task, variant.output
    weights, fused = others[: len(task.inputs) - 1], others[len(task.inputs) - 1 :]
    if any(operand.block for operand in weights):
        return False
    if any(operand.block and len(operand.shape) != len(output.shape) for operand in fused):
        return False
    return all(groups_fit(task.op, operand.shape[CHANNEL]) for operand in (x, *fused, output) if operand.block)


def is_float32(variant: Variant) -> bool:
    """Whether the main operator works on float32 tensors, none of them empty."""
    return all(tensor.dtype == FLOAT32 and tensor.size for tensor in variant.task.inputs)
