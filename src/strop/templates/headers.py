"""Have a kernel fill the header of its output: with the range of floats, or with the channels' totals of bytes."""

from dataclasses import replace
from math import prod

from strop.ir.builder import KernelBuilder
from strop.ir.loops import LoopKernel
from strop.ir.sizes import least
from strop.templates.channel_totals import clear_totals, scan_totals
from strop.templates.operands import Operands
from strop.templates.value_range import clear_range, stages_with_range


def with_header(
    k: KernelBuilder, io: Operands, kernel: LoopKernel, stores_only_results: bool, finds_totals: bool
) -> LoopKernel:
    """Return the kernel that `k` has built, with the code that fills the header of its output."""
    is_range = io.variant.output.dtype.is_float
    if is_range:
        stages = stages_with_range(k, io, kernel, stores_only_results)
    else:
        if not finds_totals:
            scan_totals(k, io)
        stages = list(k.finish().stages)

    # An empty output has a header too, so this kernel is always run. All other stages then have no work.
    exists = least(prod(io.output.shape), 1)
    stages = [replace(stage, items=stage.items * exists) for stage in stages]
    clear = clear_range if is_range else clear_totals
    for _ in k.parallel(1 - exists):
        clear(k, io)
    whole = k.finish(kernel.reaches)
    return replace(whole, stages=(*stages, *whole.stages[len(stages) :]))
