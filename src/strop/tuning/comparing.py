"""Compare plans of one model that have different kernels, from their times in turns."""

import numpy as np

from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.ir.loops import Array

_UNDISTURBED = 0.2  # the quantile of a kernel's times that counts


def undisturbed_seconds(times: Array) -> Array:
    """From seconds by round and kernel, return those of each kernel. Other programs can only add to a time."""
    seconds: Array = np.quantile(times, _UNDISTURBED, axis=0, method="lower") + 1e-12
    return seconds


def gains_by_variant(
    old: KernelGraph, old_seconds: Array, new: KernelGraph, new_seconds: Array
) -> dict[Variant, float]:
    """Return, for each new variant, the old time of the kernels that have its kernels' names, over their new time."""
    before = dict(zip((kernel.name for kernel in old.kernels), old_seconds))
    after = dict(zip((kernel.name for kernel in new.kernels), new_seconds))
    return {
        variant: float(sum(before.get(k.name, 0) for k in kernels) / sum(after[k.name] for k in kernels))
        for variant, kernels in new.variants().items()
    }
