"""Where the processor's special templates do badly, so that automatic schedules may beat them."""

from strop.ops import Conv, ConvTranspose, MatMul, Pool
from strop.templates import cost
from strop.templates.cpu.rows import Rows, row_count
from strop.templates.cpu.sliding import DepthwiseConv
from strop.templates.operands import CHANNEL
from strop.templates.template import Workload

_LONG_ROW = 32_768  # elements; a shorter row takes less time than the barriers of splitting it


def has_few_rows(workload: Workload) -> bool:
    """Return whether there are fewer long rows to normalise than many threads. `Rows` never splits a row."""
    if not cost.has_many_threads(workload) or not Rows.applies(workload.variant):
        return False
    rows = row_count(workload.variant)
    return rows < workload.threads and workload.task.output.size >= rows * _LONG_ROW


def has_poor_vectors(workload: Workload) -> bool:
    """Their vectors lie along channels or columns. Return whether those are too few, or far apart in memory."""
    variant = workload.variant
    op = workload.task.op
    lanes = workload.target.lanes
    if isinstance(op, MatMul):
        return variant.output.shape[-1] < lanes
    if not isinstance(op, Conv | ConvTranspose | Pool):
        return False
    groups = 1 if isinstance(op, Pool) or DepthwiseConv.applies(variant) else op.groups
    is_planar = all(x.strides[-1] == 1 and not x.block for x in (variant.inputs[0], variant.output))
    return is_planar or variant.output.shape[CHANNEL] // groups < lanes
