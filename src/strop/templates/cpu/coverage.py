"""Where the processor's special templates do badly, so that automatic schedules may beat them."""

from strop.ops import Conv, ConvTranspose, MatMul, Pool
from strop.templates.cpu.sliding import DepthwiseConv
from strop.templates.operands import CHANNEL
from strop.templates.template import Workload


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
