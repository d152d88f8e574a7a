"""One tuning run: read the models, search, then check each model as a whole."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from strop.compiler.accuracy import seeded_inputs
from strop.compiler.link import Plan
from strop.compiler.plan import choose, plan
from strop.compiler.prepare import Options, Prepared, prepare
from strop.frontend import Source
from strop.graph.catalog import Catalog
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.local import LocalDevice
from strop.records import Store
from strop.runtime.model import checked_feeds
from strop.schedules import Schedule, is_tunable
from strop.schedules.cost import CYCLES_PER_SECOND
from strop.search.descent import Descent
from strop.tuning.campaign import Campaign
from strop.tuning.check import PLANS_LOADED, ModelCheck
from strop.tuning.results import KernelResult, ModelResult, Progress, TuneResult
from strop.tuning.search_loop import SearchLoop

_CHECK_SHARE = 0.4  # of a time budget, the most that whole-model checks may take


@dataclass(frozen=True)
class Settings:
    seconds: float = math.inf
    trials: float = math.inf
    seed: int = 0
    inputs: Mapping[str, Array] | None = None


@dataclass(frozen=True)
class _Subject:
    """What is remembered of a model while its weights are out of memory."""

    source: Source
    name: str
    before: Plan
    kernels: dict[Variant, list[str]]
    model_bytes: int
    read_seconds: float


class Session:
    def __init__(
        self,
        options: Options,
        settings: Settings,
        store: Store,
        device: LocalDevice,
        progress: Callable[[Progress], None],
    ) -> None:
        self.options, self.settings, self.store, self.device, self.progress = (
            options,
            settings,
            store,
            device,
            progress,
        )
        self.start = time.monotonic()
        self.end = self.start + settings.seconds
        self.campaigns: dict[Variant, Campaign] = {}
        self.loop = SearchLoop([], device, lambda subject: self._report("searching", subject))
        self._in_memory: tuple[_Subject, Prepared] | None = None

    def run(self, sources: Sequence[Source]) -> TuneResult:
        catalog = Catalog()
        subjects = [self._read(source, catalog) for source in sources]
        for entry in catalog:
            if is_tunable(entry.variant):
                workload = self.options.workload(entry.variant, entry.model_bytes)
                baselines = [
                    subject.before[entry.variant] for subject in subjects if entry.variant in subject.before
                ]
                self.campaigns[entry.variant] = Campaign(
                    workload,
                    entry.weight,
                    baselines,
                    self.options,
                    self.store,
                    lambda space: Descent(space, self.settings.seed),
                )
        self.loop.campaigns = list(self.campaigns.values())
        self.loop.spent["read"] = time.monotonic() - self.start

        checks = self._affordable_checks(subjects)
        stopped = self.loop.run(lambda: self.end - sum(checks.values()), self.settings.trials)

        start, results = time.monotonic(), {}
        for number in reversed(range(len(subjects))):  # the last one read is still in memory
            subject, seconds = subjects[number], checks.pop(number, None)
            if seconds is None:
                results[number] = self._unchecked(subject)
            else:
                deadline = min(time.monotonic() + 1.5 * seconds, self.end - sum(checks.values()))
                results[number] = self._checked(subject, deadline)
        self.loop.spent["check"] = time.monotonic() - start
        return TuneResult(
            device=str(self.options.device),
            trials=self.loop.trials,
            failed={status: count for status, count in self.loop.statuses.items() if status != "ok"},
            seconds=time.monotonic() - self.start,
            spent_s=dict(self.loop.spent),
            stopped=stopped,
            models=tuple(results[number] for number in sorted(results)),
        )

    def _read(self, source: Source, catalog: Catalog) -> _Subject:
        self._in_memory, start = None, time.monotonic()
        self._report("reading", "")
        model = prepare(source, self.options)
        if self.settings.inputs is not None:
            checked_feeds(self.settings.inputs, model.graph.inputs)
        seconds = time.monotonic() - start
        catalog.add_model(model.name, model.graph)
        before = {
            variant: choice.schedule for variant, choice in plan(model, self.options, self.store).items()
        }
        kernels = {
            variant: [kernel.name for kernel in uses] for variant, uses in model.graph.variants().items()
        }
        subject = _Subject(source, model.name, before, kernels, model.graph.constant_bytes, seconds)
        self._in_memory = subject, model
        return subject

    def _seconds(self, subject: _Subject, variant: Variant, schedule: Schedule) -> float:
        """For all of a model's uses of a variant: as timed alone, or else as estimated."""
        standing = self.campaigns[variant].standings.get(schedule) if variant in self.campaigns else None
        estimate = schedule.estimate(self.options.workload(variant, subject.model_bytes)) / CYCLES_PER_SECOND
        return len(subject.kernels[variant]) * (standing.seconds if standing else estimate)

    def _affordable_checks(self, subjects: Sequence[_Subject]) -> dict[int, float]:
        """The seconds to set aside for each model that the budget lets be checked."""
        checks, allowance = {}, _CHECK_SHARE * self.settings.seconds
        for number, subject in reversed(list(enumerate(subjects))):
            latency = sum(self._seconds(subject, *choice) for choice in subject.before.items())
            load = 0.02 + 5e-9 * subject.model_bytes + latency
            fixed = subject.read_seconds * (subject is not subjects[-1]) + 0.02 * len(subject.before)
            timing = min(0.05 * self.settings.seconds / len(subjects), 0.3 + 150 * latency, 5) + 10 * latency
            if fixed + 3 * load + 4 * latency <= allowance:
                checks[number] = min(fixed + PLANS_LOADED * load + timing, allowance)
                allowance -= checks[number]
        return checks

    def _checked(self, subject: _Subject, deadline: float) -> ModelResult:
        self._report("checking", subject.name)
        if self._in_memory is None or self._in_memory[0] is not subject:
            self._in_memory = None
            self._in_memory = subject, prepare(subject.source, self.options)
        model = self._in_memory[1]
        feeds = self.settings.inputs or seeded_inputs(model.graph.inputs, self.settings.seed)
        trials = {variant: list(campaign.trials.values()) for variant, campaign in self.campaigns.items()}
        checked = ModelCheck(model, self.options, self.device, self.store, trials).run(
            subject.before, feeds, deadline
        )
        kernels = tuple(
            self._kernel_result(subject, variant, *result) for variant, result in checked.kernels.items()
        )
        return ModelResult(
            subject.name, checked.before_s, checked.after_s, True, checked.error, checked.backed_off, kernels
        )

    def _unchecked(self, subject: _Subject) -> ModelResult:
        kernels = []
        for variant, old in subject.before.items():
            new = choose(
                self.options.workload(variant, subject.model_bytes), self.options, self.store
            ).schedule
            times = (self._seconds(subject, variant, schedule) for schedule in (old, new))
            kernels.append(self._kernel_result(subject, variant, new, *times))
        before, after = sum(k.before_s for k in kernels), sum(k.after_s for k in kernels)
        return ModelResult(subject.name, before, after, False, None, False, tuple(kernels))

    def _kernel_result(
        self, subject: _Subject, variant: Variant, schedule: Schedule, *times: float
    ) -> KernelResult:
        names, task = subject.kernels[variant], variant.task
        trials = self.campaigns[variant].new_trials if variant in self.campaigns else 0
        return KernelResult(names[0], len(names), task.id, str(task), str(schedule), trials, *times)

    def _report(self, stage: str, subject: str) -> None:
        now, trials = time.monotonic(), self.loop.trials
        remaining = self.end - now
        if trials:
            remaining = min(remaining, (self.settings.trials - trials) * (now - self.start) / trials)
        timed = [campaign for campaign in self.campaigns.values() if campaign.standings]
        self.progress(
            Progress(
                stage=stage,
                subject=subject,
                elapsed_s=now - self.start,
                remaining_s=max(remaining, 0) if remaining < math.inf else None,
                trials=trials,
                failed=trials - self.loop.statuses["ok"],
                before_s=sum(campaign.uses * campaign.baseline_seconds for campaign in timed),
                best_s=sum(campaign.uses * (campaign.seconds or 0) for campaign in timed),
            )
        )
