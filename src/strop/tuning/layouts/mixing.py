"""Mix several layouts of a whole graph, taking at each site the one that serves it best."""

import math
from collections.abc import Container, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.graph.catalog import ModelTraits
from strop.graph.kernels import KernelGraph
from strop.graph.layout.sites import Layout
from strop.ir.loops import Array
from strop.ir.sizes import value_of
from strop.templates.cost import CYCLES_PER_SECOND, fetch

_MIXING = 0.03  # of a kernel's time, for reading blocks and writing channels-last or the reverse


class TimedLayouts(NamedTuple):
    layouts: Mapping[str, Layout]
    seconds: Array  # by site


def by_site(graph: KernelGraph, seconds: Sequence[float], sites: Sequence[str]) -> Array:
    """Each kernel's time goes to the last site before it, and a copy's to the next site, which it is made for."""
    numbers = {site: number for number, site in enumerate(sites)}
    totals = np.zeros(len(sites))
    last = -1
    for kernel, spent in zip(graph.kernels, seconds, strict=True):
        last = numbers.get(kernel.name, last)
        owner = last + 1 if ":copy" in kernel.name else last
        totals[min(max(owner, 0), len(sites) - 1)] += spent
    return totals


def conversion_seconds(model: Prepared, options: Options) -> dict[str, float]:
    """Estimate, for each open site in order, what it costs to copy its input into another layout."""
    workload = options.workload(model.graph.kernels[0].variant, ModelTraits())
    seconds = {}
    for site, (main, *_) in model.open_sites.items():
        elements = main.inputs[0].type.size if main.inputs else 0
        size = fmean(max(value_of(elements, course.values), 0) for course in model.graph.courses)
        cycles = size + fetch(workload, 2 * size, 2 * size)
        seconds[site] = cycles / options.threads / CYCLES_PER_SECOND
    return seconds


def mixed(timed: Sequence[TimedLayouts], conversions: Mapping[str, float], tied: Container[str]) -> dict[str, Layout]:
    """Return the cheapest path through the timed layouts, site by site. Ties go to the first.

    `conversions` is from `conversion_seconds`. A site that is `tied` runs in one kernel with the site before it.
    The sites are taken to form a chain, which is not always so. The result therefore has to be measured.
    """
    sites = list(conversions)

    def price(position: int, previous: TimedLayouts, this: TimedLayouts) -> float:
        """What a site costs in `this`, if the site before it is as in `previous`."""
        site = sites[position]
        seconds = float(this.seconds[position])
        given = previous.layouts.get(sites[position - 1])
        expected = this.layouts.get(sites[position - 1])
        if site in tied:
            return seconds if previous is this else math.inf
        if given == expected:
            return seconds
        return seconds + (conversions[site] if "planar" in (given, expected) else _MIXING * seconds)

    # For each entry of `timed`, the cheapest path that ends in it: its cost, and the entry that it takes at each site.
    paths = [(float(entry.seconds[0]), [number]) for number, entry in enumerate(timed)]
    for position in range(1, len(sites)):
        paths = [
            min((cost + price(position, timed[path[-1]], entry), [*path, number]) for cost, path in paths)
            for number, entry in enumerate(timed)
        ]
    _, cheapest = min(paths)
    return {site: timed[number].layouts[site] for site, number in zip(sites, cheapest) if site in timed[number].layouts}
