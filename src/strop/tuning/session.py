"""One tuning run: read the sources, search, then check each model as a whole."""

import math
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from strop.compiler.accuracy import seeded_inputs
from strop.compiler.prepare import Options, Prepared, prepare
from strop.compiler.survey import Member, TaskSource, survey
from strop.errors import DatabaseError, StropError
from strop.graph.catalog import Catalog, Entry
from strop.graph.task import Variant
from strop.measure.local import LocalDevice
from strop.ops.chain import Chain
from strop.records import Store
from strop.runtime.model import checked_feeds
from strop.schedules.space import UNCHECKED_ERROR
from strop.search.tuners import strategy_maker
from strop.tuning.campaign import Campaign
from strop.tuning.check import ModelCheck
from strop.tuning.results import ModelResult, Progress, Stage, TuneResult
from strop.tuning.search_loop import SearchLoop
from strop.tuning.settings import Settings
from strop.tuning.subject import Subject

_CHECK_SHARE = 0.35  # of a time budget, the most that whole-model checks may take
_TIMING_SHARE = 0.06  # of a time budget, for timing whole models
_PROFILE_SECONDS = 0.7
_SLOW_TRIAL = 0.3  # seconds
_REMEDIES = {
    "search": "choosing them. Try --no-transfer, or `strop db prune`",
    "build": "building them. Give Strop more cores, or stop other programs",
    "verify": "checking large outputs. Narrow the search with --top, or tune a smaller input first, which transfers",
    "measure": "timing them. Lower --repeat, --number and --min-repeat-ms, or narrow the search with --top",
}


class Session:
    def __init__(
        self,
        options: Options,
        settings: Settings,
        store: Store,
        device: LocalDevice,
        progress: Callable[[Progress], None],
    ) -> None:
        self.options, self.settings, self.store, self.device, self.progress = options, settings, store, device, progress
        self.start = time.monotonic()
        self.end = self.start + settings.seconds
        self.subjects: list[Subject] = []
        self.campaigns: dict[Variant, Campaign] = {}
        self.loop = SearchLoop(
            settings, device, strategy_maker(settings.tuner, settings.seed, store if settings.transfer else None)
        )
        self._only_model: Prepared | None = None  # several are read again for their checks, to bound memory

    def run(self, sources: Sequence[TaskSource]) -> TuneResult:
        self._report("reading", "", self.settings.seconds)
        found = survey(sources, self.options, self._take_in)
        for subject in self.subjects:
            found.catalog.merge(subject.joint_catalog)
        selected = self._selected(found.catalog)
        checks = self._affordable_checks({entry.variant for entry in selected})
        for entry in selected:
            self.campaigns[entry.variant] = self._campaign(entry, checks)
        peaks = self.device.peaks(self.options.threads)
        read_seconds = time.monotonic() - self.start

        stopped = self.loop.run(
            list(self.campaigns.values()),
            peaks,
            models=len({use.model for entry in found.catalog for use in entry.uses}),
            deadline=self.end - sum(checks.values()),
            report=lambda task, left: self._report("searching", task, left + sum(checks.values())),
        )

        searched, results = time.monotonic(), []
        self.device.release_memory()
        for subject in self.subjects:
            seconds = checks.pop(subject, None)
            if seconds is None or time.monotonic() > self.end:
                results.append(subject.summed_result(self.campaigns))
            else:
                self._report("checking", subject.member.name, seconds + sum(checks.values()))
                deadline = min(time.monotonic() + 1.5 * seconds, self.end - sum(checks.values()))
                results.append(self._checked(subject, deadline))
        tasks = {variant.task for variant in self.campaigns}
        tried = {variant.task for variant, campaign in self.campaigns.items() if campaign.trials}
        return TuneResult(
            device=self.options.device,
            trials=self.loop.trials,
            failed={status: count for status, count in self.loop.statuses.items() if status != "ok"},
            tasks=len(tasks),
            untried_tasks=len(tasks - tried),
            seconds=time.monotonic() - self.start,
            spent_s={"read": read_seconds, **self.loop.spent, "check": time.monotonic() - searched},
            stopped=stopped,
            advice=_advice(self.loop.spent, self.loop.trials, stopped == "time"),
            models=tuple(results),
            unusable=dict(found.unusable),
            failures=tuple(found.failures),
        )

    def _take_in(self, member: Member, model: Prepared | None) -> None:
        if model and self.settings.inputs is not None:
            checked_feeds(self.settings.inputs, model.graph.inputs)
        self.subjects.append(Subject(member, model, self.options, self.store))
        if member.options and not member.options.shapes_are_shared:
            self._only_model = model
        self._report("reading", member.name, self.end - time.monotonic())

    def _selected(self, catalog: Catalog) -> list[Entry]:
        selection, times = self.settings.selection, [subject.times() for subject in self.subjects]
        if selection.needs_times and self._only_model:  # so that the choice agrees with `profile`
            subject = self.subjects[0]
            (rounds,) = self._check(self._only_model).profile([subject.sound_plan({})], _PROFILE_SECONDS)
            times = [dict(zip(subject.before, np.median(rounds, axis=0).tolist()))]
        times = [subject.as_run(spent) for subject, spent in zip(self.subjects, times)]
        missed = {task for subject in self.subjects for task in subject.missed()} if selection.skip_tuned else set()
        return selection.entries(catalog, times, is_tuned=lambda task: task not in missed)

    def _campaign(self, entry: Entry, checked: Collection[Subject]) -> Campaign:
        """It tries only schedules that some model will be allowed to use."""
        users = [subject for subject in self.subjects if entry.variant in subject.before]
        limit = max((self._error_limit(user) for user in users if user in checked), default=UNCHECKED_ERROR)
        workload = self.options.workload(entry.variant, entry.model_bytes)
        baselines = [user.before[entry.variant] for user in users]
        return Campaign(workload, entry.weight, self.options, self.store, baselines, limit)

    def _error_limit(self, subject: Subject) -> float:
        """An earlier check may have seen real inputs, so only real inputs can lift its limit."""
        is_limited = subject.stored and subject.stored.error_limit < 1 and self.settings.inputs is None
        return subject.stored.error_limit if subject.stored and is_limited else math.inf

    def _affordable_checks(self, selected: Collection[Variant]) -> dict[Subject, float]:
        """The seconds to set aside for each model that the budget lets be checked."""
        checks, allowance = {}, _CHECK_SHARE * min(self.settings.seconds, 2 * (self.end - time.monotonic()))
        share = _TIMING_SHARE * self.settings.seconds / len(self.subjects)
        if self.settings.trials < math.inf:
            share = min(share, 0.01 * self.settings.trials / len(self.subjects))
        for subject in self.subjects:
            least, most = subject.check_seconds(share, in_memory=self._only_model is not None)
            is_touched = self.settings.inputs is not None or any(
                variant in selected for variant in (*subject.before, *subject.joint_catalog.entries)
            )
            if subject.member.model is not None and is_touched and least <= allowance:
                checks[subject] = min(most, allowance)
                allowance -= checks[subject]
        return checks

    def _check(self, model: Prepared) -> ModelCheck:
        feeds = self.settings.inputs or seeded_inputs(model.graph.inputs, self.settings.seed)
        return ModelCheck(model, feeds, self.options, self.device, self.store)

    def _checked(self, subject: Subject, deadline: float) -> ModelResult:
        member = subject.member
        assert member.model is not None and member.options
        try:
            check = self._check(self._only_model or prepare(member.model, member.options))
            checked = check.run(
                subject.sound_plan(self.campaigns), self.campaigns, self._error_limit(subject), deadline
            )
        except DatabaseError:
            raise
        except StropError as error:
            warnings.warn(f"{member.name} was not checked, but its trials are kept: {error}", stacklevel=1)
            return subject.summed_result(self.campaigns)
        return subject.checked_result(checked, self.campaigns)

    def _report(self, stage: Stage, subject: str, remaining: float) -> None:
        timed = [c for v, c in self.campaigns.items() if c.standings and not isinstance(v.task.op, Chain)]
        self.progress(
            Progress(
                stage=stage,
                subject=subject,
                elapsed_s=time.monotonic() - self.start,
                remaining_s=max(remaining, 0) if remaining < math.inf else None,
                trials=self.loop.trials,
                failed=self.loop.trials - self.loop.statuses["ok"],
                before_s=sum(campaign.uses * campaign.baseline_seconds for campaign in timed),
                best_s=sum(campaign.uses * (campaign.seconds or 0) for campaign in timed),
            )
        )


def _advice(spent: Mapping[str, float], trials: int, ran_out: bool) -> str:
    if ran_out and not trials:
        return "The time ran out before any trial ended. Give more, or save reading time with `strop tasks -o`."
    each = sum(spent.values()) / max(trials, 1)
    if not trials or each < _SLOW_TRIAL:
        return ""
    return f"Trials took {each:.2g} s each, mostly in {_REMEDIES[max(spent, key=spent.__getitem__)]}."
