"""Quantising a whole tensor with one scale."""

from dataclasses import dataclass
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import ceil_div
from strop.ops import Elementwise
from strop.templates import cost, fitted
from strop.templates.lines import ITEM_SIZES, Lines
from strop.templates.operands import Operands
from strop.templates.register_tile import line_elements
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import SIDE_BY_SIDE

_QUANTIZE = Elementwise("quantize")
_AHEAD = 1024  # elements
_VECTOR_CYCLES = 4


@dataclass(frozen=True)
class Quantize(Template):
    """Quantisation with one scale and zero point, in the order of memory.

    for each block of elements (parallel):
        for each few vectors: divide, round, saturate and store
    """

    template: ClassVar[str] = "quantize"
    handles_open_sizes: ClassVar[bool] = True

    block: int = knob(ITEM_SIZES, "elements in one work item")
    prefetch: bool = knob([False, True], "fetch the input ahead")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if variant.task.op != _QUANTIZE or variant.steps or variant.has_blocks:
            return False
        x, scale, zero = variant.inputs
        if x.dtype != FLOAT32 or scale.shape or zero.shape or not x.type.size:
            return False
        return Lines([x, variant.output]).strides == (1, 1)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        x = io.inputs[0]
        lines = Lines([x, io.output], self.block)
        lanes = io.target.lanes
        scale, zero = (k.parameter(view.start) for view in io.inputs[1:])

        for (item,) in k.parallel(lines.items):
            for (source, destination), length in lines.pieces(k, item, [x.start, io.output.start]):
                for span in k.masked_tiles(length, SIDE_BY_SIDE * lanes, lanes):
                    for ahead in range(0, span.size if self.prefetch else 0, line_elements(FLOAT32)):
                        k.prefetch(source + span.start + ahead + _AHEAD)
                    values = (source + span.start).load(span.size, active=span.active)
                    k.store(destination + span.start, _QUANTIZE.element(values, scale, zero), active=span.active)

    def estimate(self, workload: Workload) -> float:
        size = workload.task.output.size
        items = Lines([workload.variant.inputs[0], workload.variant.output], self.block).items
        cycles: float = ceil_div(size, workload.target.lanes) * _VECTOR_CYCLES
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        is_far = workload.target.has_far_cache and FLOAT32.nbytes(size) > workload.target.l2_bytes / 4
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if self.prefetch and is_far else fitted.STREAM_HIDDEN
        cycles = cost.overlapped(cycles, cost.fetch(workload, size, size), hidden)
        return cost.on_threads(workload, cycles + items * fitted.WORK_ITEM, items)
