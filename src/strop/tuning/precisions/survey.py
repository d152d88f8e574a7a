"""Measure what each site saves and what it adds to the error, in the precisions that are offered."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property

from strop.compiler.offers import site_kernels
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.graph.precision.calibration import Calibration
from strop.measure.calibrating.calibrate import calibrate
from strop.measure.process import Crashed
from strop.ops.precision import FULL_PRECISION, PRECISIONS, PrecisionName
from strop.records.types import PrecisionFindings
from strop.tuning.precisions.bench import Bench
from strop.tuning.precisions.costs import Group, Mixture, SiteCosts
from strop.tuning.precisions.margin import FEWEST_TO_SEE_A_MISS
from strop.tuning.precisions.savings import site_savings, site_seconds

_FEWEST_TO_CALIBRATE = 4  # samples that choose
_ERROR_FOR_DECISIONS = 3e-4  # the most that a precision may have, where too few requests show how often outputs flip
_WHOLE_MODEL = 3  # about how many times a kernel's error a whole model has
_WORST_MODEL = 30  # the same for the most sensitive models
_SATURATED = 0.01  # and for one whose outputs hide their errors
_FAIR_PART = 0.04


class SiteSurvey:
    def __init__(self, bench: Bench, options: Options, on_measured: Callable[[], None]) -> None:
        """`on_measured` is called whenever `costs` has learnt something."""
        self._on_measured = on_measured
        self._bench = bench
        self._options = options
        self._model = bench.model
        self._wide_plan = bench.plain_plan(self._model)
        self._offers = self._visible_offers()
        bench.timer.load([self._wide_plan])
        self.costs = SiteCosts(list(self._offers))
        self.wide_seconds = 0.0  # of the whole model in float32, when it was first timed
        self._probes: dict[PrecisionName, list[int]] = {}  # the requests on which its variances are measured

    # What may be chosen

    def _visible_offers(self) -> dict[str, list[PrecisionName]]:
        """Leave out the sites that the samples do not reach, and the precisions that they cannot vouch for."""
        model = self._model
        offers = model.offers(self._options.target)
        segments = self._bench.seen_segments if offers else set()
        kernels = site_kernels(model.precision_sites, model.graph)
        allowed = {site: list(filter(self._can_vouch_for, names)) for site, names in offers.items()}
        return {site: names for site, names in allowed.items() if names and kernels[site].segment in segments}

    def is_offered(self, site: str, name: PrecisionName) -> bool:
        return name in self._offers.get(site, ())

    def _can_vouch_for(self, name: PrecisionName) -> bool:
        precision = PRECISIONS[name]
        samples = self._bench.samples
        if precision.needs_calibration and (samples.is_noise or len(samples.choosing) < _FEWEST_TO_CALIBRATE):
            return False
        # An output that is a decision shows no error until it flips, so a few requests cannot tell its margin.
        is_counted = not samples.is_noise and len(self._bench.verifying) >= FEWEST_TO_SEE_A_MISS
        return precision.least_error <= _ERROR_FOR_DECISIONS or is_counted or not self._has_decisions

    @cached_property
    def _has_decisions(self) -> bool:
        graph = self._model.graph
        outputs = graph.outputs.values()
        return bool(graph.sizes.decided_among(outputs)) or not all(tensor.dtype.is_float for tensor in outputs)

    @cached_property
    def precisions(self) -> list[PrecisionName]:
        """Those that some site is offered. The safest arithmetic comes first, and then what promises most."""
        offered = [x for x in PRECISIONS.values() if any(x.name in names for names in self._offers.values())]
        safest = min(offered, key=lambda x: (x.narrows_only_weights, x.least_error), default=None)
        fitting = [x for x in offered if _WHOLE_MODEL * x.least_error <= self._error_limit]
        fitting.sort(key=lambda x: (x.narrows_only_weights, -x.least_error))
        others = sorted(offered, key=lambda x: x.least_error)
        return list(dict.fromkeys(x.name for x in (safest, *fitting, *others) if x))

    def is_promising(self, name: PrecisionName) -> bool:
        """Whether its sites take a fair part of the time, and some are likely to keep to the tolerance with it."""
        may_fit = name == self.precisions[0] or PRECISIONS[name].least_error <= self._error_limit
        seconds = sum(self.costs.float_seconds[site] for site, names in self._offers.items() if name in names)
        return may_fit and seconds >= _FAIR_PART * self.wide_seconds

    @property
    def _error_limit(self) -> float:
        tolerance = self._bench.tolerance
        return tolerance.largest_error if tolerance.is_built_in else math.inf

    @cached_property
    def _calibration(self) -> Calibration:
        return calibrate(self._model, self._options, self._bench.samples.choosing)

    def narrowed(self, mixture: Mixture) -> Prepared:
        is_calibrated = any(PRECISIONS[name].needs_calibration for name in mixture.values())
        return self._model.narrowed(mixture, self._calibration if is_calibrated else None)

    # Measuring

    def recall(self, findings: PrecisionFindings) -> None:
        """Take over an earlier run's findings, if they are of the same samples."""
        stored = dict(zip(self._model.precision_sites, findings.sites))
        if not all(FULL_PRECISION in stored.get(site, ()) for site in self._offers):
            return
        self.wide_seconds = findings.front[0].seconds
        self.costs.float_seconds = {site: stored[site][FULL_PRECISION].seconds for site in self._offers}
        for name in self.precisions:
            sites = [site for site, names in self._offers.items() if name in names]
            if PRECISIONS[name].needs_calibration:  # which may have left some out
                sites = [site for site in sites if name in stored[site]]
            if sites:
                self.costs.recall({site: stored[site] for site in sites}, name)

    def measure(self, name: PrecisionName, deadline: float) -> None:
        """Give a precision to all sites that can have it, and time that model in turns with the float32 one."""
        narrow = self._all_in(name)
        sites = tuple(narrow.narrowing.precisions)
        if not sites:
            return
        plans = [self._wide_plan, self._bench.plain_plan(narrow)]
        try:
            wide_seconds, narrow_seconds = self._bench.time(plans, deadline)
        except Crashed as crash:
            self._bench.has_crashed = True
            warnings.warn(f"{self._model.name} crashed in {name}, so that is left out: {crash}.", stacklevel=1)
            self._offers = {site: [x for x in names if x != name] for site, names in self._offers.items()}
            return

        if not self.wide_seconds:
            self.wide_seconds = float(wide_seconds.sum())
            own_seconds = site_seconds(self._model, wide_seconds)
            self.costs.float_seconds = {site: own_seconds[site] for site in self.costs.sites}
        drift = float(wide_seconds.sum()) / self.wide_seconds  # of the machine's speed, since the first precision
        self._probes[name] = self._bench.hardest_requests(plans[1], keep=plans)
        if self._is_hidden(name, plans[1]) and not self.costs.knows_errors(name):
            return
        self.costs.savings[name] = site_savings(self._model, wide_seconds / drift, narrow, narrow_seconds / drift)
        if not self.costs.knows_errors(name):
            self.costs.groups.append(Group(name, sites, self._bench.variance(plans[1], self._probes[name], plans)))
        self._on_measured()

    def _is_hidden(self, name: PrecisionName, plan: Plan) -> bool:
        """Whether noise saturates the outputs, as with a detector that finds nothing, so that it proves nothing.

        A precision that would fit even the most sensitive models needs no proof.
        """
        usual = PRECISIONS[name].least_error
        if not self._bench.samples.is_noise or _WORST_MODEL * usual <= self._bench.tolerance.largest_error:
            return False
        return self._bench.largest_error(plan, self._probes[name]) < _SATURATED * usual

    def _all_in(self, name: PrecisionName) -> Prepared:
        sites = [site for site, names in self._offers.items() if name in names]
        if PRECISIONS[name].needs_calibration:
            sites = [site for site in sites if site in self._calibration.sites]
        return self.narrowed(dict.fromkeys(sites, name))

    def refine(self, worths: Callable[[list[Group]], list[float]], least_worth: float, deadline: float) -> None:
        """Keep halving the group that is worth most."""
        while time.monotonic() < deadline:
            groups = [group for group in self.costs.groups if len(group.sites) > 1]
            worth, group = max(zip(worths(groups), groups), key=lambda pair: pair[0], default=(0, None))
            if group is None or worth <= least_worth:
                return
            self.costs.split(group, self._variance)
            self._on_measured()

    def _variance(self, name: PrecisionName, sites: Sequence[str]) -> float:
        bench = self._bench
        if name not in self._probes:
            self._probes[name] = bench.hardest_requests(bench.plain_plan(self._all_in(name)), [self._wide_plan])
        plan = bench.plain_plan(self.narrowed(dict.fromkeys(sites, name)))
        return bench.variance(plan, self._probes[name], [self._wide_plan])
