"""One tuning run, from its sources to its result.

1. Read each source. With a tolerance, choose each model's precisions. Select the variants to tune.
2. Search their schedules. Part of the way through, try other layouts, and go on with those that win.
3. Check each model as a whole, and store its plan.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.feeds import checked_feeds
from strop.codegen.program import Program
from strop.codegen.space import UNCHECKED_ERROR, is_tunable
from strop.compiler.build import fits
from strop.compiler.driver import build_all
from strop.compiler.limits import need_integer_peaks
from strop.compiler.options import Options
from strop.compiler.plan import to_stored
from strop.compiler.prepare import Prepared, prepare
from strop.compiler.samples import Feeds
from strop.compiler.survey import SourceInfo, Survey, TaskSource, survey
from strop.errors import DatabaseError, InputError, PluginError, ShapeError, StropError
from strop.frontends.sources import load_model
from strop.graph.catalog import Catalog, Entry
from strop.graph.courses import Course
from strop.graph.describe import describe_task
from strop.graph.task import Variant
from strop.measure.labs.lab import Lab
from strop.measure.model_timer import open_timer
from strop.measure.process import CallFailed
from strop.measure.tracing import traced
from strop.measure.work.models import Request, trace_program
from strop.ops.chain import Chain
from strop.records import RecordStore
from strop.templates import Workload
from strop.tuning.advice import about_trials, about_waiting, warn_of_untried_values
from strop.tuning.budget import TimeBudget
from strop.tuning.check import ModelCheck, by_variant
from strop.tuning.layouts.candidates import promising_layouts
from strop.tuning.layouts.search import LayoutSearch
from strop.tuning.loop import TrialLoop
from strop.tuning.precisions.tuner import PrecisionTuner
from strop.tuning.requests import requests_for, unseen
from strop.tuning.results import ModelResult, Progress, Stage, Stop, TuneResult
from strop.tuning.selection import served_by, with_task_ids
from strop.tuning.settings import Settings
from strop.tuning.source import TunedSource
from strop.tuning.strategies.tuners import strategy_maker
from strop.tuning.summary import checked_result, summed_result
from strop.tuning.variant_search import SearchLimits, VariantSearch, history_cache

_PROFILE_SECONDS = 0.7
_TRACE_SECONDS = 120  # for all requests; noise may keep a loop from ending
_GRACE = 1.0  # seconds past the budget, for which a turn on the machine is still awaited
_CHECK_OVERRUN = 1.5  # times its reserve, which a check may take if the search has ended early
_FIRST_SHARE = 0.35  # of the search's budget, which goes to the current layouts before others are tried
_TRIALS_TO_COMPETE = 24  # a variant, with which a layout is near its best
_NEW_VARIANTS_SHARE = 0.4  # of a model's time for layouts, which goes to trials of the variants that they bring


class TuningRun:
    def __init__(
        self, options: Options, settings: Settings, store: RecordStore, lab: Lab, progress: Callable[[Progress], None]
    ) -> None:
        self._options = options
        self._settings = settings
        self._store = store
        self._lab = lab
        self._progress = progress
        self._back_end = back_end_of(options.target)
        self._budget = TimeBudget(settings, self._back_end)
        lab.lock.deadline = self._budget.end + _GRACE
        make_strategy = strategy_maker(settings.tuner, settings.seed, store if settings.transfer else None)
        self._loop = TrialLoop(settings, lab, make_strategy)
        self._precisions = PrecisionTuner(options, settings, store, lab, self._loop, self._budget, self._report)
        self._sources: list[TunedSource] = []
        self._only_model: Prepared | None = None  # each of several is read again when needed, to bound memory
        self._searches: dict[Variant, VariantSearch] = {}  # all that this run has begun
        self._selected: list[VariantSearch] = []  # those of the models as they are now laid out
        self._histories = history_cache()
        self._stage: Stage = "reading"
        self._spent: dict[str, float] = {}  # seconds outside the loop

    def run(self, sources: Sequence[TaskSource]) -> TuneResult:
        self._report("reading", "", self._settings.seconds)
        try:
            with self._lab.working():
                found = self._read(sources)
                self._tune_layouts()
                stopped = self._search(self._selected, self._budget.search_deadline)
                warn_of_untried_values(self._options.scope.overrides, self._searches.values())
                return self._result(found, stopped, self._check_models())
        except KeyboardInterrupt:
            self._progress(self._progress_now("", math.inf))  # rounds may have ended since the last report
            raise

    # Reading

    def _read(self, sources: Sequence[TaskSource]) -> Survey:
        with self._lab.lock.shared():
            found = survey(sources, self._options, self._store, self._add_source, self._traced)
        catalog = self._choose_precisions() if self._options.tolerance else found.catalog
        for source in self._sources:
            catalog.merge(source.joint_catalog)
        scope = replace(self._options.scope, overrides=with_task_ids(self._options.scope.overrides, catalog))
        self._options = replace(self._options, scope=scope)

        entries = self._select(catalog)
        variants = {entry.variant for entry in entries}
        self._budget.reserve_checks(self._sources, variants, self._searches)
        # This also shows that generated code runs there.
        peaks = self._lab.peaks(self._options.threads, need_integer_peaks(entry.variant for entry in catalog))
        if self._settings.is_open_ended:
            self._loop.stop_when_converged(peaks, models=len({use.model for entry in catalog for use in entry.uses}))
        self._selected = self._searches_for(entries)
        self._spent["read"] = self._clock_outside_loop() - self._budget.start - self._spent.get("precisions", 0)

        if self._back_end.load_seconds:
            # First trials load most of what a check needs. They also show the device's speed, which is unknown.
            untried = [search for search in self._selected if not search.trials]
            self._search(self._selected, self._budget.search_deadline, most_trials=len(untried))
            self._budget.loaded.update(search.workload.variant for search in self._selected if search.new_trials)
            self._budget.reserve_checks(self._sources, variants, self._searches)
        return found

    def _traced(self, model: Prepared, options: Options) -> Prepared:
        """Noise shows which requests can run. Only real inputs show which sizes and branches are usual."""

        def call(program: Program, threads: int, feeds: Sequence[Feeds]) -> list[Course | ShapeError]:
            try:
                return self._lab.device().call(_TRACE_SECONDS, trace_program, program, threads, feeds)
            except CallFailed as failure:
                raise StropError(f"{failure}. If the values of its inputs matter, give --inputs.") from None

        if options.feeds is not None:
            checked_feeds(options.feeds, model.graph.inputs, model.signature)
        try:
            observed = traced(model, options, self._store, call, self._settings.seed)
        except StropError as error:
            if options.has_inputs and isinstance(error, InputError):
                raise
            warnings.warn(f"{model.name} is tuned for sizes that are guessed: {error}", stacklevel=1)
            return model
        return observed if options.has_inputs else replace(observed, graph=model.graph)

    def _add_source(self, info: SourceInfo, model: Prepared | None) -> None:
        source = TunedSource(info, model, self._options, self._store)
        if model:
            # Refuse now what compiling would refuse.
            target = self._options.target
            doubtful = {
                v: choice.schedule for v, choice in source.choices.items() if not fits(v, choice.schedule, target)
            }
            build_all(model.laid_out(source.layouts), doubtful, target)
            self._find_layouts(source, model)
        if info.options and not info.options.shapes_are_shared:
            self._only_model = model
        self._sources.append(source)
        self._report("reading", info.name, self._budget.end - time.monotonic())

    def _find_layouts(self, source: TunedSource, model: Prepared) -> None:
        if self._settings.selection.is_everything:
            source.layouts_to_try = promising_layouts(model, source.layouts, self._options)

    def _select(self, catalog: Catalog) -> list[Entry]:
        selection = self._settings.selection
        if selection.needs_times and self._only_model and self._budget.can_profile(self._sources[0]):
            times = [self._profile(self._sources[0], self._only_model)]  # so that the selection agrees with `profile`
        else:
            times = [source.times() for source in self._sources]
        times = [source.with_joints(spent) for source, spent in zip(self._sources, times)]
        untuned = {task for source in self._sources for task in source.untuned_tasks()} if selection.skip_tuned else ()
        if selection.template:
            catalog = served_by(selection.template, catalog, self._options)
        return selection.entries(catalog, times, is_tuned=lambda task: task not in untuned)

    def _profile(self, source: TunedSource, model: Prepared) -> dict[Variant, float]:
        plan = source.baseline_plan(model, self._searches)
        with open_timer(self._lab, model, self._requests(source, model), self._options) as timer:
            timer.load([plan])
            (times,) = timer.time([plan], time.monotonic() + _PROFILE_SECONDS)
        self._budget.loaded.update(plan.schedules)
        return {variant: float(np.median(rounds)) for variant, rounds in by_variant(plan.graph, times).items()}

    def _model_of(self, source: TunedSource) -> Prepared:
        if self._only_model:
            return self._only_model
        info = source.info
        narrowing = source.narrowing
        assert info.model is not None and info.options
        with self._lab.lock.shared():
            model = prepare(load_model(info.model).detached(), info.options)
            return self._traced(model, info.options).narrowed(narrowing.precisions, narrowing.calibration)

    def _requests(self, source: TunedSource, model: Prepared) -> list[Request]:
        return requests_for(model, self._options.feeds, self._settings.seed, source.latency(self._searches))

    # Precisions

    def _choose_precisions(self) -> Catalog:
        """Return the kernels of all sources, in the precisions that they then have."""
        start = self._clock_outside_loop()
        models = [source for source in self._sources if source.info.model is not None]
        for done, source in enumerate(models):
            if time.monotonic() > self._budget.end:
                self._budget.refuse_check(source, "the time ran out first")
                continue
            if not self._choose_precisions_of(source, models_left=len(models) - done):
                self._budget.refuse_check(source, "the run failed")
        self._spent["precisions"] = self._clock_outside_loop() - start
        catalog = Catalog()
        for source in self._sources:
            catalog.merge(source.catalog)
        return catalog

    def _choose_precisions_of(self, source: TunedSource, models_left: int) -> bool:
        """Return whether that succeeded."""
        with _warning_of_failure(f"the precisions of {source.name} were not chosen", fatal=PluginError):
            model = self._model_of(source)
            model = self._precisions.choose(source, model, self._requests(source, model), models_left)
            self._find_layouts(source, model)
            if self._only_model:
                self._only_model = model
            return True
        return False

    # Searching

    def _searches_for(self, entries: Iterable[Entry]) -> list[VariantSearch]:
        searches = {}
        for entry in entries:
            if entry.variant not in self._searches:
                self._searches[entry.variant] = self._new_search(entry)
                self._searches[entry.variant].new_trials = self._precisions.trials[entry.variant]
            searches[entry.variant] = self._searches[entry.variant]
            searches[entry.variant].uses = entry.calls
        return list(searches.values())

    def _new_search(self, entry: Entry) -> VariantSearch:
        """It tries only schedules that some model will be allowed to use."""
        users = [source for source in self._sources if entry.variant in source.choices]
        checked = [source for source in users if source in self._budget.check_seconds]
        error_limit = max(map(self._error_limit, checked), default=UNCHECKED_ERROR)
        return VariantSearch(
            self._options.workload(entry.variant, entry.traits),
            entry.calls,
            self._options,
            self._store,
            baselines=[source.baseline[entry.variant] for source in users],
            limits=SearchLimits(error_limit, self._settings.selection.template),
            histories=self._histories,
        )

    def _error_limit(self, source: TunedSource) -> float:
        """An earlier check may have seen real inputs, so only real inputs can lift its limit."""
        has_inputs = (source.info.options or self._options).has_inputs  # a recording brings its own
        if source.stored and source.stored.error_limit < 1 and not has_inputs:
            return min(source.stored.error_limit, source.error_room)
        return source.error_room

    def _search(self, searches: Sequence[VariantSearch], deadline: float, most_trials: float = math.inf) -> Stop:
        seconds_after = self._budget.end - deadline if self._budget.end < math.inf else self._budget.reserved

        def report(workload: Workload, seconds_left: float) -> None:
            self._report("searching", describe_task(workload.task, workload.expected), seconds_left + seconds_after)

        return self._loop.run(searches, deadline, most_trials, report)

    # Layouts

    def _tune_layouts(self) -> None:
        shares = self._budget.layout_seconds(len(self._selected))
        if not shares:
            return
        # The current layouts are tuned first, so that they compete at their best.
        deadline = self._budget.search_deadline
        first_seconds = _FIRST_SHARE * (deadline - time.monotonic())
        first_trials = min(_FIRST_SHARE * self._settings.trials, _TRIALS_TO_COMPETE * len(self._selected))
        self._search(self._selected, time.monotonic() + first_seconds, int(first_trials))

        start = self._clock_outside_loop()
        for source, seconds in shares.items():
            if time.monotonic() + seconds < deadline:
                self._try_layouts(source, time.monotonic() + seconds)
        self._spent["layouts"] = self._clock_outside_loop() - start

        catalog = Catalog()
        for source in self._sources:
            catalog.merge([*source.catalog, *source.joint_catalog])
        self._selected = self._searches_for(entry for entry in catalog if is_tunable(entry.variant))

    def _try_layouts(self, source: TunedSource, deadline: float) -> None:
        with _warning_of_failure(f"{source.name} keeps its layouts"):
            model = self._model_of(source)
            baseline = source.baseline_plan(model, self._searches)
            layout_search = LayoutSearch(
                model, baseline, source.layouts_to_try, self._searches, self._options, self._error_limit(source)
            )

            new = self._searches_for(layout_search.variants_to_try())
            seconds = _NEW_VARIANTS_SHARE * (deadline - time.monotonic())
            trials = min(_TRIALS_TO_COMPETE * len(new), (self._settings.trials - self._loop.trials) / 2)
            self._search(new, time.monotonic() + seconds, int(trials))

            better = layout_search.run(self._lab, self._requests(source, model), deadline)
            if better:
                source.start_from(better.plan)
                source.add_gains(better.plan.graph, better.gain, better.gains)

    def _clock_outside_loop(self) -> float:
        return self._lab.lock.clock() - sum(self._loop.spent.values())

    # Checking

    def _check_models(self) -> list[ModelResult]:
        budget = self._budget
        start = self._lab.lock.clock()
        # Not after the deadline: a worker that it ended would first have to start.
        if budget.check_seconds and time.monotonic() < budget.end:
            self._lab.release_memory()
        results = []
        for source in self._sources:
            seconds = budget.check_seconds.pop(source, None)
            if seconds is None:
                results.append(summed_result(source, self._searches, budget.why_unchecked[source]))
            elif time.monotonic() > budget.end:
                results.append(summed_result(source, self._searches, "the time ran out first"))
            else:
                self._report("checking", source.name, seconds + budget.reserved)
                deadline = min(time.monotonic() + _CHECK_OVERRUN * seconds, budget.end - budget.reserved)
                results.append(self._check(source, deadline))
        self._spent["check"] = self._lab.lock.clock() - start
        return list(map(self._precisions.completed, self._sources, results))

    def _check(self, source: TunedSource, deadline: float) -> ModelResult:
        with _warning_of_failure(f"{source.name} was not checked, but its trials are kept"):
            model = self._model_of(source)
            requests = self._requests(source, model)
            if source in self._precisions:
                error_limit = self._error_limit(source)
                return self._precisions.check(source, model, requests, self._searches, error_limit, deadline)
            old = source.baseline_plan(model, self._searches)
            with open_timer(self._lab, model, requests, self._options) as timer:
                unmeasured = unseen(old.graph, requests)
                is_quantized = model.signature.is_quantized
                check = ModelCheck(timer, old, self._searches, self._options, self._store, unmeasured, is_quantized)
                result = check.run(self._error_limit(source), deadline)
            built = self._lab.build(result.plan.schedules)
            seconds = sum(result.after.values())
            self._store.add_plan(to_stored(model, result.plan, built, self._options, seconds, result.error_limit))
            return checked_result(source, model, requests, result, self._searches)
        return summed_result(source, self._searches, "the run failed")

    # Reporting

    def _report(self, stage: Stage, subject: str, seconds_left: float) -> None:
        self._stage = stage
        progress = self._progress_now(subject, seconds_left)
        with self._lab.lock.released():  # others get a turn, and a slow callback holds nobody up
            self._progress(progress)

    def _progress_now(self, subject: str, seconds_left: float) -> Progress:
        # A joint kernel would count its members twice.
        searches = [search for search in self._selected if not isinstance(search.workload.task.op, Chain)]
        return Progress(
            stage=self._stage,
            subject=subject,
            elapsed_s=time.monotonic() - self._budget.start,
            remaining_s=max(seconds_left, 0) if seconds_left < math.inf else None,
            trials=self._loop.trials,
            failed=self._loop.trials - self._loop.statuses["ok"],
            before_s=sum(search.uses * search.baseline_seconds for search in searches),
            best_s=sum(search.uses * search.leader_seconds for search in searches),
        )

    def _result(self, found: Survey, stopped: Stop, models: Sequence[ModelResult]) -> TuneResult:
        loop = self._loop
        tasks = {search.workload.task for search in self._selected}
        tried = {variant.task for variant, search in self._searches.items() if search.trials}
        listed = {variant for source in self._sources for variant in source.choices}
        spent = {"read": self._spent.pop("read"), **loop.spent, **self._spent}
        waited = self._lab.lock.waited
        advice = about_waiting(waited, sum(spent.values()))
        advice = advice or about_trials(loop.spent, loop.trials, stopped == "time", self._back_end.slow_build_advice)
        if waited:
            spent["wait"] = waited
        return TuneResult(
            device=self._options.device_for(*tasks),
            trials=loop.trials,
            failed={status: count for status, count in loop.statuses.items() if status != "ok"},
            tasks=len(tasks),
            untried_tasks=len(tasks - tried),
            seconds=time.monotonic() - self._budget.start,
            spent_s=spent,
            stopped=stopped,
            advice=advice,
            models=tuple(models),
            unusable=dict(found.unusable),
            failures=tuple(found.failures),
            noise=loop.noise.result(),
            other_trials=loop.trials - sum(search.new_trials for v, search in self._searches.items() if v in listed),
        )


@contextmanager
def _warning_of_failure(consequence: str, fatal: type[StropError] = DatabaseError) -> Iterator[None]:
    """One model that cannot be read again or run does not end the run."""
    try:
        yield
    except (DatabaseError, fatal):
        raise
    except StropError as error:
        warnings.warn(f"{consequence}: {error}", stacklevel=1)
