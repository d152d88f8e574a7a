"""Compare plans of one model that have different kernels, from their times in turns."""

from collections.abc import Sequence

import numpy as np

from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.ir.loops import Array


def steady_seconds(times: Sequence[Array]) -> list[Array]:
    """From each plan's seconds by round and kernel, return those by kernel at the usual speed of the first plan."""
    first_totals = times[0].sum(1) + 1e-12
    scaled = []
    for rounds in times:
        total = np.median((rounds.sum(1) + 1e-12) / first_totals) * np.median(first_totals)
        kernels = np.median(rounds, axis=0) + 1e-12
        scaled.append(kernels * total / kernels.sum())
    return scaled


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
