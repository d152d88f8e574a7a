"""The stage of tuning that gives a model its precisions, before its layouts and schedules are searched.

The mixtures that `search` finds are timed in turns with float32, with the plan of an earlier run, and with the
untuned mixture if that may be faster. The fastest whose kernels pass their trials is stored at once, so that a run
which is ended early leaves a plan. Until then, each measurement is stored by itself, and the next run goes on from it.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import msgspec

from strop.compiler.build import generator_digest
from strop.compiler.driver import untuned_precisions
from strop.compiler.offers import site_kernels
from strop.compiler.options import Options
from strop.compiler.plan import Plan, allowed_plans, choose_plan, stored_narrowing, to_stored, tolerated_plans
from strop.compiler.prepare import Prepared
from strop.errors import InputError, StoppedError
from strop.graph.task import Variant
from strop.measure.labs.lab import Lab
from strop.records import RecordStore
from strop.records.types import FrontPoint, PrecisionFindings
from strop.tuning.comparing import gains_by_variant
from strop.tuning.precisions.bench import Bench
from strop.tuning.precisions.costs import Mixture
from strop.tuning.precisions.front import front_of
from strop.tuning.precisions.judge import Verdict
from strop.tuning.precisions.savings import guard_seconds
from strop.tuning.precisions.search import Candidate, PrecisionSearch
from strop.tuning.precisions.survey import SiteSurvey

# Gives some of a plan's variants a trial of their schedules, and returns those that did not pass.
VerifyKernels: TypeAlias = Callable[[Plan, set[Variant]], set[Variant]]

_CLEAR_GAIN = 0.98  # of float32's time, which a mixture must be under
_RESOLUTION = 1e-6  # seconds that it must save besides, since the smallest models vary by that much
_FINAL_SHARE = 0.1  # of the time, for timing the finalists
_UNTUNED_COST = 3  # times as long as measuring one precision, to find the mixture that the model has without tuning
_UNTUNED_OVERTIME = 0.25  # of the time, by which that may exceed it


class ChosenPrecisions(NamedTuple):
    model: Prepared  # narrowed
    plan: Plan
    gain: float  # the time in float32, or with the plan of an earlier run, over the time with `plan`
    gains: dict[Variant, float]  # the same for each variant of `plan`
    gain_over_float32: float
    verdict: Verdict
    findings: PrecisionFindings


class PrecisionStage:
    def __init__(self, bench: Bench, options: Options, store: RecordStore, lab: Lab, verify: VerifyKernels) -> None:
        self._bench = bench
        self._model = bench.model
        self._options = options
        self._store = store
        self._lab = lab
        self._verify = verify
        # Narrow kernels are other code with each set of extensions.
        self._narrow_device = msgspec.structs.replace(options.device, target=options.target.full_name)
        self._survey = SiteSurvey(bench, options, on_measured=self._store_interim_findings)
        self._search = PrecisionSearch(bench, self._survey, options, store)

    def run(self, deadline: float) -> ChosenPrecisions:
        self._recall()
        allowance = deadline - time.monotonic()
        finalists = self._search.run(deadline - _FINAL_SHARE * allowance)
        untuned_end = time.monotonic() + _UNTUNED_COST * self._search.precision_seconds
        if untuned_end < deadline + _UNTUNED_OVERTIME * allowance and self._search.may_be_beaten(finalists):
            untuned = self._untuned()
            if untuned and all(finalist.mixture != untuned for finalist in finalists):
                finalists += self._if_fitting(untuned)

        wide_plan = choose_plan(self._model, self._options, self._store)
        before_plan = wide_plan
        earlier = self._model_on_record()
        if earlier.narrowing.precisions:
            same = (tried for tried in self._search.tried if tried.model.narrowing == earlier.narrowing)
            incumbent = next(same, None) or self._search.candidate(earlier)
            before_plan = incumbent.plan
            finalists = [incumbent, *finalists] if incumbent.verdict.fits else finalists

        while True:
            wide, before, *narrow = self._bench.time([wide_plan, before_plan, *(x.plan for x in finalists)], deadline)
            totals = [own.sum() + guard_seconds(finalist.model) for own, finalist in zip(narrow, finalists)]
            if min(totals, default=math.inf) >= _CLEAR_GAIN * wide.sum() - _RESOLUTION:
                seconds, winner = wide, Candidate(self._model, wide_plan, self._bench.verdict(wide_plan))
                break
            fastest = totals.index(min(totals))
            seconds, winner = narrow[fastest], finalists[fastest]
            faulty = self._verify(winner.plan, winner.plan.schedules.keys() - wide_plan.schedules.keys())
            if not faulty:
                break
            finalists = [x for x in finalists if x is not winner] + self._without(faulty, winner)

        findings = self._final_findings(float(wide.sum()))
        if winner.verdict.fits:  # float32 may not, under a tight tolerance; the final check then takes exact schedules
            self._store_plan(winner, float(seconds.sum()), findings)
        gains = gains_by_variant(before_plan.graph, before, winner.plan.graph, seconds)
        gain, over_float32 = (float(other.sum() / seconds.sum()) for other in (before, wide))
        return ChosenPrecisions(winner.model, winner.plan, gain, gains, over_float32, winner.verdict, findings)

    def _recall(self) -> None:
        """Errors carry over from the latest run on the same samples, at any tolerance, while the code is the same."""
        key = (generator_digest(), self._bench.samples.digest)
        plans = tolerated_plans(self._model, self._options, self._store)
        of_plans = [stored.tolerated.findings for stored in reversed(plans) if stored.tolerated]
        interim = self._store.interim_findings(self._model.key, self._narrow_device)
        for findings in (interim, *of_plans):
            if findings and (findings.generator, findings.samples) == key:
                self._survey.recall(findings)
                return

    def _store_interim_findings(self) -> None:
        only_float32 = FrontPoint({}, self._survey.wide_seconds, tolerance=0)
        findings = self._findings([only_float32], scale=1)
        self._store.set_interim_findings(self._model.key, self._narrow_device, findings)

    def _untuned(self) -> Mixture:
        """Return the mixture that compiling would choose with no plan. Tuning must not end with a slower one."""
        if self._bench.has_crashed:  # finding it runs kernels in this process
            return {}
        try:
            precisions = untuned_precisions(self._model, self._options, self._store).precisions
        except (InputError, StoppedError):  # the model refuses a sample, of which the bench has warned
            return {}
        return {site: name for site, name in precisions.items() if self._survey.is_offered(site, name)}

    def _if_fitting(self, mixture: Mixture) -> list[Candidate]:
        candidate = self._search.candidate(self._survey.narrowed(mixture))
        return [candidate] if candidate.verdict.fits else []

    def _model_on_record(self) -> Prepared:
        """Return the model in the precisions of the stored plan that compiling would use, or else in float32."""
        for stored in allowed_plans(self._model, self._options, self._store)[:1]:
            narrowing = stored_narrowing(self._model, stored)
            return self._model.narrowed(narrowing.precisions, narrowing.calibration)
        return self._model

    def _without(self, faulty: set[Variant], candidate: Candidate) -> list[Candidate]:
        """Return the candidate with float32 at the sites of these kernels, if that is another one and fits."""
        kernels = site_kernels(self._model.precision_sites, candidate.plan.graph)
        mixture = {site: name for site, name in candidate.mixture.items() if kernels[site].variant not in faulty}
        if not mixture or mixture == candidate.mixture:
            return []
        return self._if_fitting(mixture)

    def _final_findings(self, float_seconds: float) -> PrecisionFindings:
        search = self._search
        # The machine's speed may have drifted since the sites were timed.
        scale = float_seconds / (self._survey.wide_seconds or float_seconds)
        limit = self._bench.tolerance.limit
        return self._findings(front_of(self._model, search.mixer(), search.tried, limit, float_seconds, scale), scale)

    def _findings(self, front: list[FrontPoint], scale: float) -> PrecisionFindings:
        sites = self._survey.costs.to_stored(list(self._model.precision_sites), scale)
        return PrecisionFindings(sites, front, generator_digest(), self._bench.samples.digest)

    def _store_plan(self, winner: Candidate, seconds: float, findings: PrecisionFindings) -> None:
        built = self._lab.build(winner.plan.schedules)
        stored = to_stored(
            winner.model,
            winner.plan,
            built,
            self._options,
            seconds,
            error_limit=math.inf,
            error=winner.verdict.error,
            samples=self._bench.real_requests,
            findings=findings,
        )
        self._store.add_plan(stored)
        self._store.set_interim_findings(self._model.key, self._narrow_device, None)
