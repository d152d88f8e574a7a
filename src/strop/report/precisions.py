"""What precisions save and cost in one model: as tuning measured it, or else by estimates."""

import math
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from strop.compiler.offers import site_kernels
from strop.compiler.options import Options
from strop.compiler.plan import tolerated_plans
from strop.compiler.precision_estimates import Costs, estimated_costs, estimated_seconds
from strop.compiler.prepare import Prepared
from strop.compiler.safe_precisions import likely_mixture
from strop.compiler.tolerance import DEFAULT_TOLERANCE, USUAL_METRIC, is_share, tolerance_text
from strop.graph.kernels import KernelGraph
from strop.ops.precision import FULL_PRECISION
from strop.records import RecordStore
from strop.records.types import FrontPoint, Tolerated

_ESTIMATED_TOLERANCES = (5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 1e-1)
_LOOSEST_SHARE = 0.9  # any more would be rounded up to 1, which allows any answer
_LEAST_STEP = 0.98  # a point's time over that of the one before, above which it is not worth showing


class KernelPrecision(Struct, frozen=True):
    """One kernel that does not compute in float32."""

    kernel: str
    precision: str
    gain: float | None  # its time in float32, over its time now
    error_share: float | None  # of the squared error that all precisions add to the outputs
    is_measured: bool  # whether tuning measured those two, or else they are estimates


class TradePoint(Struct, frozen=True):
    tolerance: float  # the least that admits it
    flag: str  # that, rounded up and with its metric, as `--tolerance` takes it
    seconds: float  # of a run
    speedup: float  # over float32
    precisions: dict[str, int]  # how many products have each
    is_verified: bool  # whether this very mixture was run, or else its error is predicted


class TradeOff(Struct, frozen=True):
    """One model's speed against its tolerance."""

    model: str
    metric: str
    is_measured: bool  # whether the points come from tuning, or else from estimates
    samples: int  # the real requests that tuning ran; 0 if it was noise
    float32_s: float
    current_s: float
    tolerance: float | None  # that the model was compiled with, if it is by this metric
    points: tuple[TradePoint, ...]  # ever looser and faster


def kernel_precisions(
    model: Prepared, graph: KernelGraph, options: Options, store: RecordStore
) -> tuple[KernelPrecision, ...]:
    """Return the narrow kernels of a model in their order. `graph` has them in the layouts that they run in."""
    precisions = model.precisions
    if not precisions:
        return ()
    chosen = {site: name for site, name in precisions.items() if site in model.precision_sites}
    costs = _measured_costs(model, _last_search(model, options, store))
    is_measured = _covers(costs, chosen)
    if not is_measured:
        costs = estimated_costs(model, options)
    squares = sum(costs[site][name].error ** 2 for site, name in chosen.items() if name in costs.get(site, ()))
    kernels = site_kernels(model.all_precision_sites, graph)
    rows = []
    for site, name in precisions.items():
        cost = costs.get(site, {}).get(name)
        gain = costs[site][FULL_PRECISION].seconds / cost.seconds if cost and cost.seconds > 0 else None
        share = cost.error**2 / squares if cost and squares else None
        rows.append(KernelPrecision(kernels[site].name if site in kernels else site, name, gain, share, is_measured))
    return tuple(rows)


def trade_off(name: str, model: Prepared, seconds: float, options: Options, store: RecordStore) -> TradeOff | None:
    """Return what each tolerance would buy a model that now takes `seconds`, or None if none would buy anything."""
    if options.exact:
        return None
    search = _last_search(model, options, store)
    if search and search.findings and search.findings.front:
        costs = _measured_costs(model, search)
        front = search.findings.front
    else:
        search = None
        costs = {} if model.signature.is_quantized else estimated_costs(model, options)
        front = _estimated_front(model, costs, options)
    wide, *narrow = front
    if wide.seconds <= 0:
        return None
    # The front's times compare only with each other, so they are scaled to today's.
    own = {site: x for site, x in model.narrowing.precisions.items() if x in costs.get(site, ())}
    saved = sum(costs[site][FULL_PRECISION].seconds - costs[site][x].seconds for site, x in own.items())
    scale = seconds / max(wide.seconds - saved, min(point.seconds for point in front))
    metric = search.measure if search else USUAL_METRIC
    loosest = _LOOSEST_SHARE if is_share(metric) else math.inf
    points: list[TradePoint] = []
    for point in narrow:
        to_beat = points[-1].seconds if points else wide.seconds * scale
        if 0 < point.tolerance < loosest and 0 < point.seconds * scale < _LEAST_STEP * to_beat:
            counts = {x: count for x, count in point.precisions.items() if x != FULL_PRECISION}
            speedup = wide.seconds / point.seconds
            flag = tolerance_text(_rounded_up(point.tolerance), metric)
            points.append(TradePoint(point.tolerance, flag, point.seconds * scale, speedup, counts, point.is_measured))
    if not points:
        return None
    tolerance = options.tolerance.limit if options.tolerance and options.tolerance.measure == metric else None
    samples = search.samples if search else 0
    return TradeOff(name, metric, search is not None, samples, wide.seconds * scale, seconds, tolerance, tuple(points))


def _rounded_up(number: float) -> float:
    """Return the least number of one digit that is no smaller: 2e-3 for 1.3e-3."""
    power = math.floor(math.log10(number))
    return float(f"{math.ceil(round(number / 10**power, 6))}e{power}")


def _last_search(model: Prepared, options: Options, store: RecordStore) -> Tolerated | None:
    """Return what the latest tuning found. One by the options' metric is preferred."""
    found = [x.tolerated for x in tolerated_plans(model, options, store) if x.tolerated and x.tolerated.findings]
    measure = (options.tolerance or DEFAULT_TOLERANCE).measure
    alike = [tolerated for tolerated in found if tolerated.measure == measure]
    return (alike or found)[-1] if found else None


def _measured_costs(model: Prepared, search: Tolerated | None) -> Costs:
    by_number = search.findings.sites if search and search.findings else []
    return {site: own for site, own in zip(model.precision_sites, by_number) if FULL_PRECISION in own}


def _covers(costs: Costs, precisions: Mapping[str, str]) -> bool:
    return bool(costs) and all(name in costs.get(site, ()) for site, name in precisions.items())


def _estimated_front(model: Prepared, costs: Costs, options: Options) -> list[FrontPoint]:
    total = sum(estimated_seconds(model.narrowed({}).graph, options).values()) if costs else 0.0
    front = [FrontPoint({}, total, 0.0)]
    for tolerance in _ESTIMATED_TOLERANCES:
        mixture = likely_mixture(costs, tolerance)
        front.append(FrontPoint(dict(Counter(mixture.precisions.values())), total - mixture.saved_seconds, tolerance))
    return front
