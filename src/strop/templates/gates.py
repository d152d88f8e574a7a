"""Compute a gate and the 1x1 convolution after it as one product.

A *gate* multiplies each channel of an image by a factor, as squeeze-and-excite does. Since
`(x * gate) @ w = x @ (gate * w)`, a template can apply it to whichever operand it copies, and the gated image is never
stored. The two layers come as a `Chain`. A template that takes one works on its `ungated` variant.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from strop.graph.chains import gate_of, is_pointwise
from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import View
from strop.ops import Conv
from strop.ops.chain import PREVIOUS, Chain
from strop.templates.operands import Operands
from strop.templates.template import Workload


class _GatedConv(NamedTuple):
    conv: Variant  # which reads the image that comes before the gate
    positions: tuple[int, ...]  # of its inputs among the chain's
    gate: int  # likewise


@lru_cache(maxsize=256)
def _gated_conv(variant: Variant) -> _GatedConv | None:
    chain = variant.task.op
    if not isinstance(chain, Chain) or len(chain.layers) != 2:
        return None
    first, second = chain.layers
    gate = None if first.steps else gate_of(first.op, [variant.inputs[at] for at in first.operands])
    if gate is None or not isinstance(second.op, Conv) or PREVIOUS in second.operands[1:]:
        return None
    positions = (first.operands[1 - gate], *second.operands[1:])
    inputs = tuple(variant.inputs[at] for at in positions)
    task = Task(second.op, tuple(x.type for x in inputs[: second.own]))
    if not is_pointwise(task) or second.op.groups > 1 or not inputs[1].constant:
        return None
    return _GatedConv(Variant(task, inputs, variant.output, second.steps), positions, first.operands[gate])


def gate_operand(variant: Variant) -> Operand | None:
    """Return the factors of a gated convolution, as (images or 1, channels, 1, 1). Other variants have none."""
    gated = _gated_conv(variant)
    return variant.inputs[gated.gate] if gated else None


def ungated(variant: Variant) -> Variant:
    """Return a gated convolution without its gate, and any other variant as it is."""
    gated = _gated_conv(variant)
    return gated.conv if gated else variant


def ungated_workload(workload: Workload) -> Workload:
    if not _gated_conv(workload.variant):
        return workload
    origin = workload.origin and (ungated(workload.origin[0]), workload.origin[1])
    return replace(workload, variant=ungated(workload.variant), origin=origin)


@contextmanager
def apart_from_gate(k: KernelBuilder, io: Operands) -> Iterator[tuple[Operands, View | None]]:
    """Enclose a template's code. Give it the operands of the `ungated` variant, and the gate if there is one."""
    gated = _gated_conv(io.variant)
    if not gated:
        yield io, None
        return
    starts = [*(io.inputs[at].start for at in gated.positions), io.output.start]
    with k._renumbered(gated.positions):
        yield Operands(k, gated.conv, io.target, starts), io.inputs[gated.gate]
