"""Attention on a GPU."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import FLOAT
from strop.ir.loops import Pointer
from strop.ops import MatMul, Softmax
from strop.ops.attention import Attention
from strop.ops.steps import Argument, Result, Scalar, Step
from strop.targets import Target
from strop.templates.gpu.base import GpuSchedule
from strop.templates.gpu.matmul import GpuMatMul
from strop.templates.gpu.rows import GpuRows
from strop.templates.operands import Operands, is_float32
from strop.templates.ranking import ranked
from strop.templates.template import Schedule, Template, Workload, knob

_SCORES, _SHARES, _OUTPUT = -1, -2, -3
_WITHOUT_NAN = (Step("is_nan", (Result(0),)), Step("where", (Result(1), Scalar(0.0, FLOAT), Result(0))))
_RANKS = [1, 2, 3, 5, 8, 13, 21, 34]


class _Part(NamedTuple):
    variant: Variant
    places: tuple[int, ...]  # of its inputs and its output: the attention's inputs by number, or one of the above


@lru_cache(maxsize=64)
def _parts(variant: Variant) -> tuple[_Part, _Part, _Part]:
    op, own = variant.task.op, len(variant.task.inputs)
    assert isinstance(op, Attention)
    inputs = [replace(x, constant=False) for x in variant.inputs]
    first = Task(MatMul(), variant.task.inputs[:2])
    square = Operand.dense(first.output)

    def moved(steps: tuple[Step, ...], shift: int) -> tuple[Step, ...]:
        return tuple(
            Step(step.function, tuple(Argument(a.number + shift) if isinstance(a, Argument) else a for a in step.args))
            for step in steps
        )

    scores = Variant(first, (*inputs[:2], *inputs[3:own]), square, moved(op.steps, -1))
    shares = Variant(
        Task(Softmax((len(square.shape) - 1,)), (square.type,)), (square,), square, _WITHOUT_NAN * op.zero_nan
    )
    last = Task(MatMul(), (square.type, inputs[2].type))
    values = Variant(last, (square, inputs[2], *inputs[own:]), variant.output, moved(variant.steps, 2 - own))
    return (
        _Part(scores, (0, 1, *range(3, own), _SCORES)),
        _Part(shares, (_SCORES, _SHARES)),
        _Part(values, (_SHARES, 2, *range(own, len(inputs)), _OUTPUT)),
    )


@lru_cache(maxsize=256)
def _best(template: type[Template], variant: Variant, target: Target) -> list[Schedule]:
    workload = Workload(variant, target)
    return ranked(workload, {template: template.choices(workload)})


@dataclass(frozen=True)
class GpuAttention(GpuSchedule):
    """Attention as three kernels that read their operands in place: a product with the masks fused after it, a
    softmax, and another product. Each has one of its own template's schedules with the best estimates.

    scores = steps(queries @ keys)
    shares = softmax(scores)
    finish(shares @ values)
    """

    template: ClassVar[str] = "gpu_attention"

    scores: int = knob(_RANKS, "the first product's schedule, by the rank of its estimate")
    shares: int = knob(_RANKS[:4], "likewise, the softmax's")
    values: int = knob(_RANKS, "likewise, the second product's")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op, inputs = variant.task.op, variant.task.inputs
        if (
            not isinstance(op, Attention)
            or variant.has_blocks
            or not all(x.dtype == FLOAT and x.size for x in inputs[:3])
        ):
            return False
        scores = _parts(variant)[0].variant  # its masks must not add axes to the product
        batch = scores.output.shape
        return is_float32(scores) and all(
            len(x.shape) <= len(batch) and all(a in (1, b) for a, b in zip(x.shape[::-1], batch[::-1]))
            for x in inputs[3:]
        )

    def _schedules(self, variant: Variant, target: Target) -> list[tuple[_Part, Schedule]]:
        lists = [_best(t, part.variant, target) for t, part in zip((GpuMatMul, GpuRows, GpuMatMul), _parts(variant))]
        return [
            (p, best[min(rank, len(best)) - 1]) for p, best, rank in zip(_parts(variant), lists, self.knobs.values())
        ]

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        size = _parts(io.variant)[0].variant.output.type.size
        starts: dict[int, Pointer] = {number: view.start for number, view in enumerate(io.inputs)}
        starts |= {_SCORES: k.scratch("scores", size, "shared"), _SHARES: k.scratch("shares", size, "shared")}
        starts[_OUTPUT] = io.output.start
        for part, schedule in self._schedules(io.variant, io.target):
            schedule.emit(k, Operands(k, part.variant, io.target, [starts[place] for place in part.places]))

    def estimate(self, workload: Workload) -> float:
        parts = self._schedules(workload.variant, workload.target)
        return sum(schedule.estimate(Workload(part.variant, workload.target)) for part, schedule in parts)
