"""The time that each site saves in a precision, from the times of a model's kernels with and without it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean

from strop.compiler.offers import site_kernels
from strop.compiler.options import Options
from strop.compiler.prepare import Prepared
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.ir.sizes import value_of
from strop.templates.cost import CYCLES_PER_SECOND

_BORDER_CYCLES = 0.25  # for each element that passes between floats and calibrated integers
_GUARD_CYCLES = 0.6  # for each element of an input that the guard of a calibrated model checks


def site_seconds(model: Prepared, seconds: Array) -> dict[str, float]:
    """From the seconds of each kernel, return those of each site's own kernel."""
    by_name = {kernel.name: float(own) for kernel, own in zip(model.graph.kernels, seconds, strict=True)}
    return {site: by_name[kernel.name] for site, kernel in site_kernels(model.precision_sites, model.graph).items()}


def site_savings(wide: Prepared, wide_seconds: Array, narrow: Prepared, narrow_seconds: Array) -> dict[str, float]:
    """Return the saving of each site that is narrow. Equal layers get their mean, which has less noise."""
    sites = narrow.narrowing.precisions
    kernels = [{(kernel.name, kernel.variant) for kernel in model.graph.kernels} for model in (wide, narrow)]
    unchanged = kernels[0] & kernels[1]
    before = _with_conversions(wide, wide_seconds, sites, unchanged)
    after = _with_conversions(narrow, narrow_seconds, sites, unchanged)

    own_kernels = site_kernels(wide.precision_sites, wide.graph)
    alike: dict[Variant, list[float]] = defaultdict(list)
    for site in sites:
        alike[own_kernels[site].variant].append(before[site] - after[site])
    return {site: fmean(alike[own_kernels[site].variant]) for site in sites}


def _with_conversions(
    model: Prepared, seconds: Array, sites: Mapping[str, object], unchanged: Collection[tuple[str, Variant]]
) -> dict[str, float]:
    """Any other kernel that has changed, such as a norm that now rounds its result, counts for the next site."""
    kernels = site_kernels(model.precision_sites, model.graph)
    owners = {kernel.name: site for site, kernel in kernels.items() if site in sites}
    totals = dict.fromkeys(sites, 0.0)
    owner = list(sites)[-1]
    for kernel, own in reversed(list(zip(model.graph.kernels, seconds, strict=True))):
        owner = owners.get(kernel.name, owner)
        if (kernel.name, kernel.variant) not in unchanged:
            totals[owner] += float(own)
    return totals


def border_seconds(model: Prepared, options: Options) -> dict[str, float]:
    """Estimate, for each site, what it costs if only one of it and the site before it is calibrated."""
    graph = model.graph
    seconds = {}
    for site, kernel in site_kernels(model.precision_sites, graph).items():
        size = kernel.inputs[0].operand.type.size
        elements = fmean(x.weight * x.visits[kernel.segment] * max(value_of(size, x.values), 0) for x in graph.courses)
        seconds[site] = _BORDER_CYCLES * elements / options.threads / CYCLES_PER_SECOND
    return seconds


def guard_seconds(model: Prepared) -> float:
    """Estimate what its guard adds to a calibrated model's mean request. No plan that tuning runs has the guard."""
    inputs = model.wide.graph.inputs
    sizes = [inputs[band.input].type.size for band in model.narrowing.calibration.bands]
    elements = fmean(x.weight * sum(value_of(size, x.values) for size in sizes) for x in model.graph.courses)
    return _GUARD_CYCLES * elements / CYCLES_PER_SECOND
