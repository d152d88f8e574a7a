"""All that a tolerance adds to a tuning run: choosing each model's precisions first, and judging its plan last."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from strop.codegen.space import is_tunable
from strop.compiler.driver import narrowed_on_record
from strop.compiler.options import Options
from strop.compiler.plan import Plan, allowed_plans, choose_plan, to_stored
from strop.compiler.prepare import Prepared
from strop.errors import StropError
from strop.graph.catalog import ModelTraits
from strop.graph.task import Variant
from strop.measure.labs.lab import Lab
from strop.measure.model_timer import open_timer
from strop.measure.work.models import Request
from strop.records import RecordStore
from strop.records.types import PrecisionFindings
from strop.templates import Schedule
from strop.tuning.budget import TimeBudget
from strop.tuning.check import CheckResult, ModelCheck
from strop.tuning.loop import TrialLoop
from strop.tuning.precisions.bench import Bench
from strop.tuning.precisions.final import TolerableAccuracy
from strop.tuning.precisions.front import counted_precisions
from strop.tuning.precisions.samples import divided
from strop.tuning.precisions.stage import PrecisionStage
from strop.tuning.results import ModelResult, PrecisionResult, Stage
from strop.tuning.settings import Settings
from strop.tuning.source import TunedSource
from strop.tuning.summary import checked_result
from strop.tuning.variant_search import VariantSearch

_GRACE_SHARE = 0.1  # of a time budget, by which verifying the kernels of a mixture may exceed it
_CHECK_SHARE = 0.8  # of a check's time; the rest is for timing float32
_LAYER_SHARE = 0.5  # of what is left of the tolerance, the most error that one layer's schedule may have
_FULLEST_LOAD = 0.98


@dataclass
class _Searched:
    """What is remembered of a model whose precisions have been chosen."""

    affordable: int  # requests, to verify a plan on
    findings: PrecisionFindings
    result: PrecisionResult


class PrecisionTuner:
    def __init__(
        self,
        options: Options,
        settings: Settings,
        store: RecordStore,
        lab: Lab,
        loop: TrialLoop,
        budget: TimeBudget,
        report: Callable[[Stage, str, float], None],
    ) -> None:
        self._options = options
        self._seed = settings.seed
        self._store = store
        self._lab = lab
        self._loop = loop
        self._budget = budget
        self._report = report
        self._searched: dict[TunedSource, _Searched] = {}
        self._passed: set[tuple[Variant, Schedule]] = set()  # which need not have a trial on record
        self.trials: Counter[Variant] = Counter()  # that verified narrow kernels

    def __contains__(self, source: TunedSource) -> bool:
        return source in self._searched

    def choose(self, source: TunedSource, model: Prepared, requests: Sequence[Request], models_left: int) -> Prepared:
        """Give a source its precisions, and return its model in them.

        If they cannot be searched, they are those that compiling gives it, and it is not checked either.
        """
        share = None
        if self._would_lose_evidence(model):
            self._budget.refuse_check(source, "its plan was checked on real inputs, and --inputs is not given")
        else:
            share = self._budget.precision_seconds(source, models_left)
        if share is None:
            model = narrowed_on_record(model, self._options, self._store)
            source.start_in_precisions(model, choose_plan(model, self._options, self._store))
            return model

        seconds, affordable = share
        deadline = time.monotonic() + seconds
        with self._bench(model, requests, affordable, "searching", f"the precisions of {source.name}") as bench:
            chosen = PrecisionStage(bench, self._options, self._store, self._lab, self._verify).run(deadline)
        self._budget.verifying_seconds[source] = bench.verifying_seconds / chosen.gain_over_float32
        source.start_in_precisions(chosen.model, chosen.plan)
        source.add_gains(chosen.plan.graph, chosen.gain, chosen.gains)
        room = math.sqrt(1 - min(chosen.verdict.load, _FULLEST_LOAD) ** 2)  # errors add up in squares
        source.error_room = _LAYER_SHARE * room * bench.tolerance.largest_error
        result = _result(bench, chosen.model, chosen.gain_over_float32, chosen.verdict.error)
        self._searched[source] = _Searched(affordable, chosen.findings, result)
        return chosen.model

    def _would_lose_evidence(self, model: Prepared) -> bool:
        """Whether noise would overrule what real inputs have shown."""
        if model.hints.samples or self._options.feeds:
            return False
        in_use = allowed_plans(model, self._options, self._store)[:1]
        return any(stored.tolerated and stored.tolerated.samples for stored in in_use)

    def _verify(self, plan: Plan, variants: set[Variant]) -> set[Variant]:
        """Return those of the variants whose schedules in the plan do not pass a trial."""
        traits = ModelTraits.by_variant(plan.graph, for_trials=True)
        new = {
            v: s for v, s in plan.schedules.items() if v in variants and is_tunable(v) and (v, s) not in self._passed
        }
        searches = {v: VariantSearch(self._options.workload(v, traits[v]), 1, self._options, self._store) for v in new}
        deadline = self._budget.end + _GRACE_SHARE * (self._budget.end - self._budget.start)
        failed = self._loop.verify({searches[variant]: schedule for variant, schedule in new.items()}, deadline)
        self.trials.update({variant: search.new_trials for variant, search in searches.items()})
        self._passed.update(pair for pair in new.items() if searches[pair[0]] not in failed)
        if failed and time.monotonic() > deadline:
            raise StropError("the time ran out before its narrow kernels were verified. Give more --time.")
        return {search.workload.variant for search in failed}

    def check(
        self,
        source: TunedSource,
        model: Prepared,
        requests: Sequence[Request],
        searches: Mapping[Variant, VariantSearch],
        error_limit: float,
        deadline: float,
    ) -> ModelResult:
        """Check a model's new schedules and store its plan. If float32 turns out to be faster, that is the plan."""
        searched = self._searched[source]
        check_deadline = deadline - (1 - _CHECK_SHARE) * (deadline - time.monotonic())
        with self._bench(model, requests, searched.affordable, "checking", source.name) as bench:
            check = self._checked(bench, source, model, searches, error_limit, check_deadline)
            gain = 1.0
            if model.narrowing.precisions:
                wide = choose_plan(bench.model, self._options, self._store)
                gain = _gain_over(bench, wide, check.plan, deadline)
                if gain < 1 and bench.verdict(wide).fits:
                    model = bench.model
                    source.start_in_precisions(model, wide)
                    source.add_gains(wide.graph, 1 / gain, dict.fromkeys(wide.schedules, 1 / gain))
                    check = self._checked(bench, source, model, searches, error_limit, deadline)
                    gain = 1.0

        built = self._lab.build(check.plan.schedules)
        stored = to_stored(
            model,
            check.plan,
            built,
            self._options,
            sum(check.after.values()),
            check.error_limit,
            error=check.error,
            samples=bench.real_requests,
            findings=searched.findings,
        )
        self._store.add_plan(stored)
        searched.result = _result(bench, model, gain, check.error)
        result = checked_result(source, model, requests, check, searches)
        return msgspec.structs.replace(result, backed_off=check.error_limit < error_limit)

    def _checked(
        self,
        bench: Bench,
        source: TunedSource,
        model: Prepared,
        searches: Mapping[Variant, VariantSearch],
        error_limit: float,
        deadline: float,
    ) -> CheckResult:
        old = source.baseline_plan(model, searches)
        is_narrow = bool(model.narrowing.precisions)
        narrow = {variant for variant in old.schedules if variant.task.precision or variant.task.multiplies_integers}
        if is_narrow and self._verify(old, narrow):  # other layouts may have brought kernels that had no trial
            raise StropError("a narrow kernel in its new layouts is faulty, so it keeps the plan from before them.")
        is_chaotic = model.signature.is_quantized and not is_narrow
        accuracy = TolerableAccuracy(bench, old, is_chaotic)
        unseen = {kernel.variant for kernel in old.graph.kernels if kernel.segment not in bench.verified_segments}
        check = ModelCheck(bench.timer, old, searches, self._options, self._store, unseen, is_chaotic, accuracy)
        result = check.run(error_limit, deadline)
        if is_narrow and not accuracy.fits(result.plan):
            raise StropError("its new layouts take it beyond the tolerance, so it keeps the plan from before them.")
        return result

    def completed(self, source: TunedSource, result: ModelResult) -> ModelResult:
        """Add what came of the tolerance to a model's result."""
        if source not in self._searched:
            return result
        return msgspec.structs.replace(result, precision=self._searched[source].result)

    @contextmanager
    def _bench(
        self, model: Prepared, requests: Sequence[Request], affordable: int, stage: Stage, subject: str
    ) -> Iterator[Bench]:
        def report() -> None:
            self._report(stage, subject, self._budget.end - time.monotonic())

        samples = divided(model, self._options.feeds, self._seed, affordable)
        timed = [request for request in requests if request.share]
        others = [Request(feeds, share=0) for feeds in (*samples.verifying, *samples.choosing)]
        with open_timer(self._lab, model, [*timed, *others], self._options, keeps_packings=True) as timer:
            yield Bench(model, self._options, self._store, timer, samples, len(timed), report)


def _gain_over(bench: Bench, wide: Plan, narrow: Plan, deadline: float) -> float:
    """Time two plans in turns. The narrow one has won before, so a defeat counts only if it is repeated."""
    for _ in range(2):
        wide_seconds, narrow_seconds = (float(own.sum()) for own in bench.time([wide, narrow], deadline))
        if narrow_seconds < wide_seconds:
            break
    return wide_seconds / narrow_seconds


def _result(bench: Bench, model: Prepared, gain: float, error: float) -> PrecisionResult:
    samples = bench.samples
    return PrecisionResult(
        tolerance=str(bench.tolerance),
        precisions=counted_precisions(model, model.narrowing.precisions),
        gain=gain,
        error=error,
        checked_on="noise" if samples.is_noise else "samples",
        requests=len(bench.verifying),
        chosen_by=0 if samples.choosing is samples.verifying else len(samples.choosing),
    )
