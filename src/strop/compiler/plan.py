"""Choose a schedule for each kernel from the records.

In order of preference: the plan that `tune` checked, unless the variant has been timed since; the
variant's best trial; the best of its siblings; a trial whose code has changed since; the best of the
nearest tuned task; the default.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Literal, TypeAlias

from strop.compiler.build import code_digest, generator_digest
from strop.compiler.neighbours import neighbours
from strop.compiler.prepare import Options, Prepared, timing_of
from strop.graph.task import Variant
from strop.records import Store, StoredPlan, Trial, standings
from strop.schedules import Schedule, Space, Workload, default_schedule, is_tunable, schedule_from_json
from strop.schedules.generic import Generic
from strop.schedules.space import UNCHECKED_ERROR

Basis: TypeAlias = Literal[
    "checked", "best", "sibling", "stale", "failed", "inexact", "nearest", "other_device", "no_trials", "not_tunable"
]
MISSES: dict[Basis, str] = {
    "stale": "the trials were made with code that has since changed",
    "failed": "all trials failed",
    "inexact": "the only trials use algorithms too inexact for this model or these options",
    "nearest": "there are no trials on this device, so the schedule comes from the nearest tuned task",
    "other_device": "the trials are from another processor, target or thread count",
    "no_trials": "there are no trials",
}
_MOST_CODE_CHECKS = 6  # for one variant, after an upgrade; each costs generating the code again
_CLEAR_GAIN = 0.95  # of a joint kernel over its members, when each was timed alone
_MOST_NEIGHBOURS = 3  # whose trials are read
_CLEARLY_WORSE = 1.1  # a neighbour's schedule over the default, by their estimates


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    basis: Basis
    seconds: float | None = None  # as measured alone

    @property
    def is_miss(self) -> bool:
        return self.basis in MISSES


def plan(model: Prepared, options: Options, store: Store) -> dict[Variant, Choice]:
    has_plans = any(stored.device == options.device for stored in store.plans())  # the key reads every weight
    stored = store.plan(model.key, options.exact, options.device) if has_plans else None
    choices = {w.variant: choose(w, options, store, stored) for w in model.workloads(options)}
    return choices | choose_joints(model, choices, options, store, stored)


def choose_joints(
    model: Prepared, members: Mapping[Variant, Choice], options: Options, store: Store, stored: StoredPlan | None
) -> dict[Variant, Choice]:
    """Those that were faster than their members inside the model or, if it was never checked, alone."""
    chosen, model_bytes = {}, model.graph.constant_bytes
    for variant, (joint, *_) in model.graph.joint_variants().items():
        apart = [members[kernel.variant].seconds or 0 for kernel in model.graph.kernels[joint.members]]
        if variant.id in stored.kernels if stored else all(apart):
            choice = choose(options.workload(variant, model_bytes), options, store, stored)
            if not choice.is_miss and (stored or (choice.seconds or math.inf) < _CLEAR_GAIN * sum(apart)):
                chosen[variant] = choice
    return chosen


def choose(workload: Workload, options: Options, store: Store, stored: StoredPlan | None = None) -> Choice:
    if not is_tunable(workload.variant):
        return Choice(default_schedule(workload), "not_tunable")
    evidence = _Evidence(workload, options, store, stored)
    if evidence.checked and evidence.has_own_trials:
        return Choice(evidence.checked, "checked", evidence.seconds_of(evidence.checked))
    choice = evidence.best_trial() or evidence.default()
    return replace(choice, schedule=evidence.checked) if evidence.checked else choice


def leaders(
    space: Space, trials: Iterable[Trial], error_limit: float = math.inf
) -> Iterator[tuple[Schedule, Trial, float]]:
    """One variant's verified schedules that the space and the limit allow, the fastest first."""
    for trial, seconds, _ in standings(trials, timing_of(space.workload)):
        schedule = schedule_from_json(trial.schedule)
        if schedule and space.allows(schedule) and schedule.is_within(space.workload, error_limit):
            yield schedule, trial, seconds


class _Evidence:
    """What the records say of one variant on one device."""

    def __init__(self, workload: Workload, options: Options, store: Store, stored: StoredPlan | None) -> None:
        self.workload, self.options, self.store = workload, options, store
        self.space = Space(workload, options.exact)
        self.trials = list(store.trials(task=workload.task.id, device=options.device))
        self.own = [trial for trial in self.trials if trial.variant == workload.variant.id]
        self.has_own_trials = any(trial.status == "ok" for trial in self.own)
        self.limit = min(stored.error_limit, UNCHECKED_ERROR) if stored else UNCHECKED_ERROR
        self.planned = self._planned(stored) if stored else None
        moments = (m.at for trial in self.own or self.trials for m in trial.measurements)
        self.checked = self.planned if stored and all(at <= stored.at for at in moments) else None

    def _planned(self, stored: StoredPlan) -> Schedule | None:
        """The stored plan's schedule, if it still generates the code that was checked."""
        variant = self.workload.variant
        definition, code = stored.kernels.get(variant.id, ({}, ""))
        schedule = schedule_from_json(definition) if code else None
        if schedule is None or not self.space.allows(schedule) or self._has_failed(schedule):
            return None
        is_current = (
            stored.generator == generator_digest() or code_digest(variant, schedule, self.options.target) == code
        )
        return schedule if is_current else None

    def _has_failed(self, schedule: Schedule) -> bool:
        """By its code, which other schedules may generate too, and which a later compiler may have mended."""
        failures = [trial for trial in self.own if trial.status != "ok"]
        if any(t.generator == generator_digest() and schedule_from_json(t.schedule) == schedule for t in failures):
            return True
        codes = {trial.code for trial in failures if trial.code}
        return bool(codes) and code_digest(self.workload.variant, schedule, self.options.target) in codes

    def _is_usable(self, schedule: Schedule) -> bool:
        return schedule == self.planned or (
            schedule.is_within(self.workload, self.limit) and not self._has_failed(schedule)
        )

    def seconds_of(self, wanted: Schedule) -> float | None:
        return next((seconds for schedule, _, seconds in leaders(self.space, self.own) if schedule == wanted), None)

    def best_trial(self) -> Choice | None:
        hint = None
        for tuned, group in self._by_kinship():
            checks = 0
            for schedule, trial, seconds in leaders(self.space, group):
                is_recent = trial.generator == generator_digest()
                if (is_recent or checks < _MOST_CODE_CHECKS) and self._is_usable(schedule):
                    if is_recent or code_digest(tuned, schedule, self.options.target) == trial.code:
                        return Choice(schedule, "best" if tuned == self.workload.variant else "sibling", seconds)
                    hint, checks = hint or schedule, checks + 1
        return Choice(hint, "stale") if hint else None

    def _by_kinship(self) -> list[tuple[Variant, list[Trial]]]:
        """The task's trials by variant: this one, then those that read the same layout, the most tried first."""
        variant, groups = self.workload.variant, []
        for name, same in groupby(sorted(self.trials, key=lambda t: t.variant), lambda t: t.variant):
            if tuned := variant if name == variant.id else self.store.variant(name):
                groups.append((tuned, list(same)))
        return sorted(groups, key=lambda g: (g[0] != variant, g[0].inputs[0] != variant.inputs[0], -len(g[1])))

    def default(self) -> Choice:
        schedule = default_schedule(self.workload, self.options.exact)
        if not self._is_usable(schedule):
            schedule = next(filter(self._is_usable, chain(self.space.promising, self.space)), Generic())
        if self.trials:
            return Choice(schedule, "inexact" if any(trial.status == "ok" for trial in self.trials) else "failed")
        if (borrowed := self._from_neighbour()) and (
            self.space.estimate(borrowed) <= _CLEARLY_WORSE * self.space.estimate(schedule)
        ):
            return Choice(borrowed, "nearest")
        elsewhere = list(islice(self.store.trials(task=self.workload.task.id), 1))
        return Choice(schedule, "other_device" if elsewhere else "no_trials")

    def _from_neighbour(self) -> Schedule | None:
        for other in neighbours(self.workload.variant, self.store, self.options.device)[:_MOST_NEIGHBOURS]:
            trials = self.store.trials(variant=other.id, device=self.options.device)
            adapted = (self.space.nearest(schedule) for schedule, _, _ in leaders(self.space, trials))
            if schedule := next(filter(self._is_usable, adapted), None):
                return schedule
        return None
