"""One tuning run: read the sources, search, then check each model as a whole."""

import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from strop.compiler.accuracy import seeded_inputs
from strop.compiler.build import fits
from strop.compiler.driver import build_all
from strop.compiler.prepare import Options, Prepared, prepare
from strop.compiler.survey import Member, TaskSource, survey
from strop.errors import DatabaseError, InputError, StropError
from strop.frontends.onnx.source import load_source
from strop.graph.catalog import Catalog, Entry
from strop.graph.task import Variant
from strop.measure.labs.lab import Lab
from strop.ops.chain import Chain
from strop.records import Store
from strop.runtime.model import checked_feeds
from strop.templates import Space, is_tunable
from strop.templates.space import UNCHECKED_ERROR
from strop.tuning.advice import about_trials, about_waiting, warn_of_untried_values
from strop.tuning.campaign import Campaign
from strop.tuning.check import ModelCheck
from strop.tuning.layout_stage import LayoutStage, head_start
from strop.tuning.layouts import Prospects
from strop.tuning.ledger import Shelf
from strop.tuning.rehearsal import Rehearsal
from strop.tuning.results import ModelResult, Progress, Stage, Stop, TuneResult
from strop.tuning.search.tuners import strategy_maker
from strop.tuning.search_loop import SearchLoop
from strop.tuning.selection import with_task_ids
from strop.tuning.settings import Settings
from strop.tuning.subject import Subject
from strop.tuning.time_plan import TimePlan

_PROFILE_SECONDS = 0.7
_GRACE = 1.0  # seconds past the budget, for which a turn on the machine is still awaited


class Session:
    def __init__(
        self, options: Options, settings: Settings, store: Store, lab: Lab, progress: Callable[[Progress], None]
    ) -> None:
        self.options, self.settings, self.store, self.lab, self.progress = options, settings, store, lab, progress
        self.plan = TimePlan(settings)
        self.lab.lock.deadline, self._clock = self.plan.end + _GRACE, lab.lock.clock
        self.subjects: list[Subject] = []
        self.campaigns: dict[Variant, Campaign] = {}
        self._shelf = Shelf()
        self.loop = SearchLoop(
            settings, lab, strategy_maker(settings.tuner, settings.seed, store if settings.transfer else None)
        )
        self._only_model: Prepared | None = None  # several are read again for their checks, to bound memory
        self._promising: set[Subject] = set()  # that have other layouts worth trying
        self._active: list[Campaign] = []  # those of the models as they are now laid out
        self._stage: Stage = "reading"
        self._spent: dict[str, float] = {}

    def run(self, sources: Sequence[TaskSource]) -> TuneResult:
        self._report("reading", "", self.settings.seconds)
        try:
            # A lab that streams mostly waits for other machines, so it takes the lock only for its work.
            with nullcontext() if self.lab.streams else self.lab.lock.shared():
                return self._run(sources)
        except KeyboardInterrupt:
            self.progress(self._progress_at(self._stage, "", math.inf))  # rounds may have ended since the last
            raise

    def _run(self, sources: Sequence[TaskSource]) -> TuneResult:
        with self.lab.lock.shared():
            found = survey(sources, self.options, self.store, self._take_in)
        for subject in self.subjects:
            found.catalog.merge(subject.joint_catalog)
        overrides = with_task_ids(self.options.scope.overrides, found.catalog)
        self.options = replace(self.options, scope=replace(self.options.scope, overrides=overrides))
        selected = self._selected(found.catalog)
        self._reserve_checks({entry.variant for entry in selected})
        self._peaks = self.lab.peaks(self.options.threads)
        self._models = len({use.model for entry in found.catalog for use in entry.uses})
        campaigns, read_seconds = self._campaigns_for(selected), self._clock() - self.plan.start

        if is_gpu := bool(self.options.target.gpu):
            self._reserve_after_first_trials(campaigns)
        deadline = self.plan.search_deadline
        if self._choose_layouts(campaigns, deadline):
            catalog = Catalog()
            for subject in self.subjects:
                catalog.merge([*subject.member.catalog, *subject.joint_catalog])
            campaigns = self._campaigns_for([entry for entry in catalog if is_tunable(entry.variant)])
        stopped = self._search(campaigns, deadline)
        warn_of_untried_values(self.options.scope.overrides, self.campaigns.values())

        searched, results = self._clock(), []
        # Not after the deadline: a worker that it ended would first have to start.
        if self.plan.checks and time.monotonic() < self.plan.end:
            self.lab.release_memory()
        for subject in self.subjects:
            seconds = self.plan.checks.pop(subject, None)
            if seconds is None or time.monotonic() > self.plan.end:
                why = self.plan.why_unchecked[subject] if seconds is None else "the time ran out first"
                results.append(subject.summed_result(self.campaigns, why))
            else:
                self._report("checking", subject.member.name, seconds + self.plan.reserved)
                deadline = min(time.monotonic() + 1.5 * seconds, self.plan.search_deadline)
                results.append(self._checked(subject, deadline))
        tasks = {campaign.workload.task for campaign in campaigns}
        listed = {variant for subject in self.subjects for variant in subject.workloads}
        tried = {variant.task for variant, campaign in self.campaigns.items() if campaign.trials}
        spent = {"read": read_seconds, **self.loop.spent, **self._spent, "check": self._clock() - searched}
        return TuneResult(
            device=self.options.device,
            trials=self.loop.trials,
            failed={status: count for status, count in self.loop.statuses.items() if status != "ok"},
            tasks=len(tasks),
            untried_tasks=len(tasks - tried),
            seconds=time.monotonic() - self.plan.start,
            spent_s=spent | ({"wait": self.lab.lock.waited} if self.lab.lock.waited else {}),
            stopped=stopped,
            advice=about_waiting(self.lab.lock.waited, sum(spent.values()))
            or about_trials(self.loop.spent, self.loop.trials, ran_out=stopped == "time", is_gpu=is_gpu),
            models=tuple(results),
            unusable=dict(found.unusable),
            failures=tuple(found.failures),
            noise=self.loop.watch.noise,
            other_trials=sum(c.new_trials for v, c in self.campaigns.items() if v not in listed),
        )

    def _take_in(self, member: Member, model: Prepared | None) -> None:
        if model and self.settings.inputs is not None:
            checked_feeds(self.settings.inputs, model.graph.inputs)
        subject, target = Subject(member, model, self.options, self.store), self.options.target
        if model:  # refuse now what compiling would refuse
            build_all(model, {v: s for v, s in subject.before.items() if not fits(v, s, target)}, target)
        self.subjects.append(subject)
        if model and self.settings.selection.is_everything and Prospects(model, self.options).worth_trying:
            self._promising.add(self.subjects[-1])
        if member.options and not member.options.shapes_are_shared:
            self._only_model = model
        self._report("reading", member.name, self.plan.end - time.monotonic())

    def _selected(self, catalog: Catalog) -> list[Entry]:
        selection, times = self.settings.selection, [subject.times() for subject in self.subjects]
        subject = self.subjects[0]
        if selection.needs_times and self._only_model and self.plan.can_profile(subject, self.options.target.gpu):
            # Measured, so that the selection agrees with `profile`.
            self.plan.compiled.update(subject.before)
            (rounds,) = self._check(subject).profile([subject.sound_plan({})], _PROFILE_SECONDS)
            times = [dict(zip(subject.before, np.median(rounds, axis=0).tolist()))]
        times = [subject.as_run(spent) for subject, spent in zip(self.subjects, times)]
        missed = {task for subject in self.subjects for task in subject.missed()} if selection.skip_tuned else set()
        if selection.template:
            catalog = self._served_by(selection.template, catalog)
        return selection.entries(catalog, times, is_tuned=lambda task: task not in missed)

    def _served_by(self, template: str, catalog: Catalog) -> Catalog:
        served = Catalog()
        for entry in catalog:
            space = Space(self.options.workload(entry.variant, entry.traits), self.options.exact)
            if space.of_template(template).choices:
                served.merge([entry])
        if not served.entries:
            exactly = " under --exact" if self.options.exact else ""
            raise InputError(f"the template {template!r} applies to none of these tasks{exactly}. Choose another.")
        return served

    def _campaigns_for(self, entries: Iterable[Entry]) -> list[Campaign]:
        self._active = list(map(self._campaign, entries))
        return self._active

    def _search(self, campaigns: Sequence[Campaign], deadline: float, most_trials: float = math.inf) -> Stop:
        later = self.plan.end - deadline if self.plan.end < math.inf else self.plan.reserved

        def report(task: str, left: float) -> None:
            self._report("searching", task, left + later)

        return self.loop.run(campaigns, self._peaks, self._models, deadline, report, most_trials)

    def _reserve_checks(self, selected: Collection[Variant]) -> None:
        self.plan.reserve_checks(self.subjects, selected, self.campaigns, in_memory=self._only_model is not None)

    def _reserve_after_first_trials(self, campaigns: Sequence[Campaign]) -> None:
        """They compile most of what a check needs, and show how fast the GPU is, which estimates do not."""
        self._search(campaigns, self.plan.search_deadline, sum(not c.trials for c in campaigns))
        self.plan.compiled.update(campaign.workload.variant for campaign in campaigns if campaign.new_trials)
        self._reserve_checks({campaign.workload.variant for campaign in campaigns})

    def _choose_layouts(self, campaigns: Sequence[Campaign], deadline: float) -> bool:
        """True if any model is now laid out in another way."""
        shares = self.plan.layout_shares(self._promising, len(campaigns), in_memory=self._only_model is not None)
        if not shares:
            return False
        self._search(campaigns, *head_start(deadline, self.settings.trials, len(campaigns)))
        start, before, changed = self._clock(), sum(self.loop.spent.values()), False
        stage = LayoutStage(self.options, self.campaigns, self._rehearse, self._try_out)
        for subject, found in stage.run(shares, deadline):
            self.subjects[self.subjects.index(subject)] = relaid = subject.relaid(found)
            self.plan.checks[relaid], changed = self.plan.checks.pop(subject), True
            self._only_model = self._only_model and found.model
        self._spent["layouts"] = self._clock() - start - (sum(self.loop.spent.values()) - before)
        return changed

    def _try_out(self, entries: Sequence[Entry], until: float, trials_each: int) -> None:
        campaigns = list(dict.fromkeys(map(self._campaign, entries)))
        left = self.settings.trials - self.loop.trials
        self._search(campaigns, until, int(min(trials_each * len(campaigns), left / 2)))

    def _campaign(self, entry: Entry) -> Campaign:
        """It tries only schedules that some model will be allowed to use."""
        if known := self.campaigns.get(entry.variant):
            known.uses = entry.weight
            return known
        users = [subject for subject in self.subjects if entry.variant in subject.before]
        limit = max((self._error_limit(user) for user in users if user in self.plan.checks), default=UNCHECKED_ERROR)
        workload = self.options.workload(entry.variant, entry.traits)
        baselines = [user.before[entry.variant] for user in users]
        template = self.settings.selection.template
        campaign = Campaign(workload, entry.weight, self.options, self.store, baselines, limit, self._shelf, template)
        self.campaigns[entry.variant] = campaign
        return campaign

    def _error_limit(self, subject: Subject) -> float:
        """An earlier check may have seen real inputs, so only real inputs can lift its limit."""
        is_limited = subject.stored and subject.stored.error_limit < 1 and self.settings.inputs is None
        return subject.stored.error_limit if subject.stored and is_limited else math.inf

    def _rehearse(self, subject: Subject) -> tuple[Prepared, Rehearsal]:
        model = self._read_again(subject)
        feeds = self.settings.inputs or seeded_inputs(model.graph.inputs, self.settings.seed)
        return model, Rehearsal(feeds, self.options, self.lab)

    def _check(self, subject: Subject) -> ModelCheck:
        return ModelCheck(*self._rehearse(subject), self.store)

    def _read_again(self, subject: Subject) -> Prepared:
        if self._only_model:
            return self._only_model
        assert subject.member.model is not None and subject.member.options
        with self.lab.lock.shared():
            model = prepare(load_source(subject.member.model).detached(), subject.member.options)
            return model.relaid(subject.layouts) if subject.layouts else model

    def _checked(self, subject: Subject, deadline: float) -> ModelResult:
        member = subject.member
        try:
            check = self._check(subject)
            checked = check.run(
                subject.sound_plan(self.campaigns), self.campaigns, self._error_limit(subject), deadline
            )
        except DatabaseError:
            raise
        except StropError as error:
            warnings.warn(f"{member.name} was not checked, but its trials are kept: {error}", stacklevel=1)
            return subject.summed_result(self.campaigns, "the run failed")
        return subject.checked_result(checked, self.campaigns)

    def _report(self, stage: Stage, subject: str, remaining: float) -> None:
        self._stage, progress = stage, self._progress_at(stage, subject, remaining)
        with self.lab.lock.released():  # others get a turn, and a slow callback holds nobody up
            self.progress(progress)

    def _progress_at(self, stage: Stage, subject: str, remaining: float) -> Progress:
        timed = [c for c in self._active if c.summary.seconds and not isinstance(c.workload.task.op, Chain)]
        return Progress(
            stage=stage,
            subject=subject,
            elapsed_s=time.monotonic() - self.plan.start,
            remaining_s=max(remaining, 0) if remaining < math.inf else None,
            trials=self.loop.trials,
            failed=self.loop.trials - self.loop.statuses["ok"],
            before_s=sum(campaign.uses * campaign.summary.baseline_seconds for campaign in timed),
            best_s=sum(campaign.uses * (campaign.summary.seconds or 0) for campaign in timed),
        )
