"""Combine trial layouts of a whole graph, taking for each heavy kernel the one that serves it best."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.graph.kernels import KernelGraph
from strop.graph.layout.sites import Layout
from strop.ir.loops import Array

_MIXING = 0.03  # of a kernel's time, for reading blocks and writing channels-last or the reverse


class Sample(NamedTuple):
    layouts: Mapping[str, Layout]
    seconds: Array  # by site


def by_site(graph: KernelGraph, seconds: Sequence[float], sites: Sequence[str]) -> Array:
    """Each kernel's time goes to the last site before it, and a copy's to the next, which it is made for."""
    numbers, totals, at = {site: number for number, site in enumerate(sites)}, np.zeros(len(sites)), -1
    for kernel, spent in zip(graph.kernels, seconds, strict=True):
        at = numbers.get(kernel.name, at)
        totals[min(max(at + (":copy" in kernel.name), 0), len(sites) - 1)] += spent
    return totals


def combined(samples: Sequence[Sample], conversions: Mapping[str, float], tied: Container[str]) -> dict[str, Layout]:
    """The cheapest path through the samples, site by site. Ties go to the first sample.

    `conversions` has each site, in order, and what converting its input would cost. A site that is `tied` runs in
    one kernel with the site before it. The sites are taken to form a chain, so the result has to be measured.
    """
    sites = list(conversions)
    paths = [(float(sample.seconds[0]), [number]) for number, sample in enumerate(samples)]
    for at, site in list(enumerate(sites))[1:]:

        def price(old: int, new: int) -> float:
            given, assumed = (samples[number].layouts.get(sites[at - 1]) for number in (old, new))
            own = float(samples[new].seconds[at])
            if old == new or (given == assumed and site not in tied):
                return own
            if site in tied:
                return np.inf
            return own + (conversions[site] if "planar" in (given, assumed) else _MIXING * own)

        paths = [
            min((cost + price(path[-1], new), [*path, new]) for cost, path in paths) for new in range(len(samples))
        ]
    chosen = zip(sites, (samples[number].layouts for number in min(paths)[1]))
    return {site: layouts[site] for site, layouts in chosen if site in layouts}
