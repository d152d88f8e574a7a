"""What each precision should save and cost at each site, by the templates' estimates. Nothing is run."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from strop.codegen.space import default_schedule
from strop.compiler.offers import site_kernels, with_precision
from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.graph.kernels import KernelGraph
from strop.ops.precision import FULL_PRECISION, PRECISIONS, PrecisionName
from strop.records.types import PrecisionCost
from strop.templates.cost import CYCLES_PER_SECOND

Costs: TypeAlias = Mapping[str, Mapping[str, PrecisionCost]]  # by site, then by precision, with float32 among them

_CLEAR_GAIN = 0.9  # a narrow kernel's estimate over the wide one's, above which it may well be no faster


class EstimatedMixture(NamedTuple):
    precisions: dict[str, PrecisionName]
    saved_seconds: float
    error: float  # of its sites, which are taken to be independent; a model may damp or magnify that


def estimated_seconds(graph: KernelGraph, options: Options) -> dict[str, float]:
    """Return each kernel's time in the mean request with its default schedule, by the kernel's name."""
    cycles = {w.variant: default_schedule(w).expected_cycles(w) for w in options.workloads(graph)}
    return {k.name: graph.calls(k) * cycles[k.variant] / CYCLES_PER_SECOND for k in graph.kernels}


def estimated_costs(model: Prepared, options: Options, most_error: float = math.inf) -> Costs:
    """Return the costs of the precisions that need no calibration, and that one kernel can keep within `most_error`.

    A site's error is that of its own result.
    """
    model = model.narrowed({})
    offers = model.offers(options.target)
    if not offers:
        return {}
    kernels = site_kernels(model.precision_sites, model.graph)
    workloads = {workload.variant: workload for workload in options.workloads(model.graph)}
    wide_seconds = estimated_seconds(model.graph, options)
    costs = {site: {FULL_PRECISION: PrecisionCost(wide_seconds[kernels[site].name])} for site in offers}
    for name, precision in PRECISIONS.items():
        sites = [site for site in offers if name in offers[site]]
        if not sites or precision.needs_calibration or precision.least_error > most_error:
            continue
        graph = model.narrowed(dict.fromkeys(sites, name)).graph
        seconds = estimated_seconds(graph, options)
        narrow_kernels = site_kernels(model.precision_sites, graph)
        for site in sites:
            usual = workloads[kernels[site].variant].usual.variant
            error = with_precision(usual, name).task.precision_error
            costs[site][name] = PrecisionCost(seconds[narrow_kernels[site].name], error)
    return costs


def mixtures(costs: Costs) -> Iterator[EstimatedMixture]:
    """Yield ever faster mixtures, from float32 on. Each narrows the one site that saves most for the error it adds."""
    chosen: dict[str, PrecisionName] = {}
    saved = 0.0
    squares = 0.0
    yield EstimatedMixture({}, saved, 0.0)
    steps = [(step, site) for site, own in costs.items() for step in _steps(own)]
    for step, site in sorted(steps, key=lambda entry: -entry[0].worth):
        chosen[site] = step.precision
        saved += step.saved_seconds
        squares += step.added_squares
        yield EstimatedMixture(dict(chosen), saved, math.sqrt(squares))


def fastest_within(costs: Costs, most_error: float) -> EstimatedMixture:
    """Return the last of the `mixtures` within that error, after leaving out what alone would exceed it."""
    within = {site: {name: x for name, x in own.items() if x.error <= most_error} for site, own in costs.items()}
    return [mixture for mixture in mixtures(within) if mixture.error <= most_error][-1]


class _Step(NamedTuple):
    precision: PrecisionName
    saved_seconds: float
    added_squares: float

    @property
    def worth(self) -> float:
        return self.saved_seconds / self.added_squares if self.added_squares > 0 else math.inf


def _steps(own: Mapping[str, PrecisionCost]) -> Iterator[_Step]:
    """Yield one site's changes from one precision to a faster one. Each is worth less than the one before."""
    now = own[FULL_PRECISION]
    while True:
        faster = [
            _Step(name, now.seconds - own[name].seconds, own[name].error ** 2 - now.error**2)
            for name in PRECISIONS
            if name in own and own[name].seconds < _CLEAR_GAIN * now.seconds
        ]
        if not faster:
            return
        step = max(faster, key=lambda x: x.worth)
        yield step
        now = own[step.precision]
