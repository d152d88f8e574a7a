"""The parameters of dynamic quantisation, for a tensor whose own kernel does not find them, such as a model's input."""

from dataclasses import dataclass
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import ceil_div
from strop.ops.quantization import QuantizationParameters
from strop.templates import cost, fitted
from strop.templates.lines import ITEM_SIZES
from strop.templates.operands import Operands
from strop.templates.template import Template, Workload, knob
from strop.templates.value_range import scan

_VECTOR_CYCLES = 2  # for its two comparisons


@dataclass(frozen=True)
class RangeScan(Template):
    """The scale and the zero point that cover a tensor, from one pass over it in the order of memory.

    for each block of elements (parallel): find its least and its greatest
    find the range of the blocks, and from it the scale and the zero point
    """

    template: ClassVar[str] = "range"
    handles_open_sizes: ClassVar[bool] = True

    block: int = knob(ITEM_SIZES, "elements in one work item")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return isinstance(variant.task.op, QuantizationParameters) and not variant.steps

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        lanes = io.target.lanes
        ranges = scan(k, io.inputs[0], lanes, self.block)
        ranges.store_parameters(k, lanes, io.output.start, io.output.strides[0])

    def estimate(self, workload: Workload) -> float:
        size = max(workload.task.inputs[0].size, 1)
        items = ceil_div(size, self.block)
        comparing = ceil_div(size, workload.target.lanes) * _VECTOR_CYCLES
        cycles = cost.overlapped(comparing, cost.fetch(workload, size, size), fitted.STREAM_HIDDEN)
        return cost.on_threads(workload, cycles + items * (fitted.WORK_ITEM + fitted.ROW_TOTAL), items)
