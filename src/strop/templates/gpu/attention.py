"""Attention on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import Pointer
from strop.ops import MatMul, Softmax
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.targets import Target
from strop.templates.gpu.base import GpuTemplate
from strop.templates.gpu.matmul import GpuMatMul
from strop.templates.gpu.rows import GpuRows
from strop.templates.operands import Operands
from strop.templates.ranking import ranked
from strop.templates.template import Schedule, Template, Workload, knob

Place: TypeAlias = int | Literal["scores", "shares", "output"]  # a number is one of the attention's inputs

_RANKS = [1, 2, 3, 5, 8, 13, 21, 34]


class _AttentionPart(NamedTuple):
    """One of the kernels."""

    template: type[Template]
    variant: Variant
    places: tuple[Place, ...]  # of its inputs, and then of its output


@lru_cache(maxsize=64)
def _parts(variant: Variant) -> tuple[_AttentionPart, ...]:
    op = variant.task.op
    assert isinstance(op, Attention | AttentionWeights)
    inputs = [replace(x, constant=False) for x in variant.inputs]
    queries, keys = inputs[:2]
    masks = range(3 if isinstance(op, Attention) else 2, len(variant.task.inputs))
    epilogue_inputs = range(masks.stop, len(inputs))

    first_product = Task(MatMul(), (queries.type, keys.type))
    square = Operand.dense(first_product.output)
    scores = Variant(first_product, (queries, keys, *(inputs[n] for n in masks)), square, _renumbered(op.steps, masks))
    scores_part = _AttentionPart(GpuMatMul, scores, (0, 1, *masks, "scores"))

    softmax = Task(Softmax((len(square.shape) - 1,)), (square.type,))
    if isinstance(op, AttentionWeights):
        steps = _renumbered(variant.steps, epilogue_inputs, first=1)
        weights = Variant(softmax, (square, *(inputs[n] for n in epilogue_inputs)), variant.output, steps)
        return scores_part, _AttentionPart(GpuRows, weights, ("scores", *epilogue_inputs, "output"))
    zero_nan = (
        EpilogueStep("is_nan", (StepResult(0),)),
        EpilogueStep("where", (StepResult(1), Scalar(0.0, square.dtype), StepResult(0))),
    )
    shares = Variant(softmax, (square,), square, zero_nan if op.zero_nan else ())

    values = inputs[2]
    second_product = Task(MatMul(), (square.type, values.type))
    operands = (square, values, *(inputs[n] for n in epilogue_inputs))
    output = Variant(second_product, operands, variant.output, _renumbered(variant.steps, epilogue_inputs))
    return (
        scores_part,
        _AttentionPart(GpuRows, shares, ("scores", "shares")),
        _AttentionPart(GpuMatMul, output, ("shares", 2, *epilogue_inputs, "output")),
    )


def _renumbered(steps: Sequence[EpilogueStep], inputs: range, first: int = 2) -> tuple[EpilogueStep, ...]:
    """Return the steps for a kernel in which their `inputs` begin at position `first`."""
    shift = first - inputs.start
    renumbered = []
    for step in steps:
        args = tuple(Argument(arg.number + shift) if isinstance(arg, Argument) else arg for arg in step.args)
        renumbered.append(EpilogueStep(step.function, args))
    return tuple(renumbered)


def _broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in zip(shape[::-1], full[::-1]))


@lru_cache(maxsize=256)
def _best_schedules(template: type[Template], variant: Variant, target: Target) -> list[Schedule]:
    workload = Workload(variant, target)
    return ranked(workload, {template: template.choices(workload)})


@dataclass(frozen=True)
class GpuAttention(GpuTemplate):
    """Attention as three kernels that read their operands in place: a product with the masks fused after it, a
    softmax, and another product. Each has one of its own template's schedules with the best estimates. Attention's
    weights alone are the first two.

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
        if not isinstance(variant.task.op, Attention | AttentionWeights) or variant.has_blocks:
            return False
        if isinstance(variant.task.op, Attention) and variant.task.op.masked_softmax:
            return False
        parts = _parts(variant)
        scores = parts[0].variant
        masks_add_no_axes = all(_broadcasts_to(mask.shape, scores.output.shape) for mask in scores.inputs[2:])
        products = [part.variant for part in parts if part.template is GpuMatMul]
        return masks_add_no_axes and all(map(GpuMatMul.applies, products))

    def _schedules(self, variant: Variant, target: Target) -> list[tuple[_AttentionPart, Schedule]]:
        schedules = []
        for part, rank in zip(_parts(variant), (self.scores, self.shares, self.values)):
            best = _best_schedules(part.template, part.variant, target)
            schedules.append((part, best[min(rank, len(best)) - 1]))
        return schedules

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        square = _parts(io.variant)[0].variant.output.type
        starts: dict[Place, Pointer] = {number: view.start for number, view in enumerate(io.inputs)}
        starts["scores"] = k.scratch("scores", square.size, "shared", square.dtype)
        if isinstance(io.variant.task.op, Attention):
            starts["shares"] = k.scratch("shares", square.size, "shared", square.dtype)
        starts["output"] = io.output.start
        for part, schedule in self._schedules(io.variant, io.target):
            schedule.emit(k, Operands(k, part.variant, io.target, [starts[place] for place in part.places]))

    def estimate(self, workload: Workload) -> float:
        parts = self._schedules(workload.variant, workload.target)
        return sum(schedule.estimate(Workload(part.variant, workload.target)) for part, schedule in parts)
