"""Choose a schedule for each kernel from the records.

In order of preference: the plan that `tune` checked, unless the variant has been timed since; the
variant's best trial; the best of its siblings; a trial whose code has changed since; the default.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Literal, TypeAlias

from strop.compiler.build import code_digest, generator_digest
from strop.compiler.prepare import Options, Prepared, timing_of
from strop.graph.task import Variant
from strop.records import Store, StoredPlan, Trial, standings
from strop.schedules import Schedule, Space, Workload, default_schedule, is_tunable, schedule_from_json
from strop.schedules.space import UNCHECKED_ERROR

Basis: TypeAlias = Literal[
    "checked", "best", "sibling", "stale", "failed", "inexact", "other_device", "no_trials", "not_tunable"
]
MISSES: dict[Basis, str] = {
    "stale": "the trials were made with code that has since changed",
    "failed": "all trials failed",
    "inexact": "the only trials use algorithms too inexact for this model or these options",
    "other_device": "the trials are from another processor, target or thread count",
    "no_trials": "there are no trials",
}
_MOST_CODE_CHECKS = 6  # for one variant, after an upgrade; each costs generating the code again


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    basis: Basis
    seconds: float | None = None  # as measured alone

    @property
    def is_miss(self) -> bool:
        return self.basis in MISSES


def plan(model: Prepared, options: Options, store: Store) -> dict[Variant, Choice]:
    stored = store.plan(model.key, options.exact, options.device)
    return {w.variant: choose(w, options, store, stored) for w in model.workloads(options)}


def choose(workload: Workload, options: Options, store: Store, stored: StoredPlan | None = None) -> Choice:
    variant = workload.variant
    if not is_tunable(variant):
        return Choice(default_schedule(workload), "not_tunable")
    trials = list(store.trials(task=variant.task.id, device=options.device))
    own = [trial for trial in trials if trial.variant == variant.id]
    if stored and (choice := _as_checked(workload, stored, own)):
        return choice

    space = Space(workload, options.exact)
    limit = min(stored.error_limit, UNCHECKED_ERROR) if stored else UNCHECKED_ERROR
    failed = {schedule_from_json(trial.schedule) for trial in own if trial.status != "ok"}
    hint = None
    for tuned, group in _by_kinship(variant, trials, store):
        usable = (c for c in leaders(space, group, limit) if c[0] not in failed)
        checks = 0
        for schedule, trial, seconds in usable:
            checks += trial.generator != generator_digest()
            if trial.generator == generator_digest() or (
                checks <= _MOST_CODE_CHECKS and code_digest(tuned, schedule, workload.target) == trial.code
            ):
                return Choice(schedule, "best" if tuned == variant else "sibling", seconds)
            hint = hint or schedule
    if hint:
        return Choice(hint, "stale")
    default = default_schedule(workload, options.exact)
    if default in failed or not default.is_within(workload, limit):
        safe = (s for s in space.promising if s not in failed and s.is_within(workload, limit))
        default = next(safe, default)
    return Choice(default, _why_untuned(variant, trials, store))


def leaders(
    space: Space, trials: Iterable[Trial], error_limit: float = math.inf
) -> Iterator[tuple[Schedule, Trial, float]]:
    """One variant's verified schedules that the space and the limit allow, the fastest first."""
    for trial, seconds, _ in standings(trials, timing_of(space.workload)):
        schedule = schedule_from_json(trial.schedule)
        if schedule and space.allows(schedule) and schedule.is_within(space.workload, error_limit):
            yield schedule, trial, seconds


def _as_checked(workload: Workload, stored: StoredPlan, own: list[Trial]) -> Choice | None:
    if workload.variant.id not in stored.kernels or not any(trial.status == "ok" for trial in own):
        return None
    if any(at > stored.at for trial in own for at in (trial.at, *(m.at for m in trial.measurements))):
        return None
    definition, code = stored.kernels[workload.variant.id]
    schedule = schedule_from_json(definition)
    if schedule is None or not schedule.applies(workload.variant):
        return None
    if stored.generator != generator_digest() and code_digest(workload.variant, schedule, workload.target) != code:
        return None
    if any(trial.code == code and trial.status != "ok" for trial in own):
        return None
    timed = (s.seconds for s in standings(own, timing_of(workload)) if s.trial.code == code)
    return Choice(schedule, "checked", next(timed, None))


def _by_kinship(variant: Variant, trials: list[Trial], store: Store) -> list[tuple[Variant, list[Trial]]]:
    """A task's trials by variant: this one, then those that read the same layout, the most tried first."""
    groups = []
    for name, same in groupby(sorted(trials, key=lambda t: t.variant), lambda t: t.variant):
        if tuned := variant if name == variant.id else store.variant(name):
            groups.append((tuned, list(same)))
    return sorted(groups, key=lambda g: (g[0] != variant, g[0].inputs[0] != variant.inputs[0], -len(g[1])))


def _why_untuned(variant: Variant, trials: list[Trial], store: Store) -> Basis:
    if trials:
        return "inexact" if any(trial.status == "ok" for trial in trials) else "failed"
    return "other_device" if list(islice(store.trials(task=variant.task.id), 1)) else "no_trials"
