"""Choose a schedule for each kernel from the records.

In order of preference: the plan that `tune` checked, unless the variant has been timed since; the
variant's best trial; the best of its siblings; a trial whose code has changed since; the best of the
nearest tuned task; the default.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice
from random import Random
from typing import Literal, TypeAlias

from strop.compiler.build import code_digest, fits, generator_of
from strop.compiler.neighbours import neighbours
from strop.compiler.prepare import Options, Prepared, timing_of
from strop.graph.catalog import ModelTraits
from strop.graph.layout.sites import LAYOUTS
from strop.graph.task import Variant
from strop.records import Store, StoredPlan, Trial, standings
from strop.records.types import is_mistimed
from strop.targets import Device
from strop.templates import Schedule, Space, Workload, default_schedule, is_tunable
from strop.templates.space import UNCHECKED_ERROR, automatic
from strop.templates.template import Scope

Basis: TypeAlias = Literal[
    "checked", "best", "sibling", "stale", "failed", "inexact", "unusable", "nearest", "other_device", "no_trials",
    "not_tunable",
]  # fmt: skip
MISSES: dict[Basis, str] = {
    "stale": "the trials were made with code that has since changed",
    "failed": "all trials failed",
    "inexact": "the only trials use algorithms too inexact for this model or these options",
    "unusable": "the trials' schedules do not suit this kernel, are damaged, or need a plugin that is gone or changed",
    "nearest": "there are no trials on this device, so the schedule comes from the nearest tuned task",
    "other_device": "there are no trials on this device",
    "no_trials": "there are no trials",
}
_MOST_CODE_CHECKS = 6  # for one variant, after an upgrade; each costs generating the code again
_CLEAR_GAIN = 0.95  # of a joint kernel over its members, when each was timed alone
_MOST_FALLBACKS = 2000
_GPU_FALLBACKS = 16  # of each kind; every one is rendered to see whether it fits the device
_MOST_NEIGHBOURS = 3  # whose trials are read
_CLEARLY_WORSE = 1.1  # a neighbour's schedule over the default, by their estimates
_FAR_WORSE = 1.5  # likewise, a sibling's


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    basis: Basis
    seconds: float | None = None  # as measured alone
    elsewhere: str = ""  # if only other devices have trials of the task: how the most similar differs from this one

    @property
    def why_missed(self) -> str:
        """To follow "because". Only a miss has it."""
        if not self.elsewhere:
            return MISSES[self.basis]
        borrowed = ", so the schedule comes from the nearest tuned task" if self.basis == "nearest" else ""
        return f"the trials are from another {self.elsewhere}{borrowed}"

    @property
    def is_miss(self) -> bool:
        return self.basis in MISSES


def _stored_plan(model: Prepared, options: Options, store: Store) -> StoredPlan | None:
    has_plans = store.has_plans(options.device)  # the key reads every weight
    return store.plan(model.key, options.exact, options.device) if has_plans else None


def laid_out(model: Prepared, options: Options, store: Store) -> Prepared:
    """In the layouts that `tune` chose for it."""
    stored = _stored_plan(model, options, store) if model.open_sites else None
    named = {site: stored.layouts.get(str(number)) for number, site in enumerate(model.open_sites)} if stored else {}
    chosen = {site: layout for site, name in named.items() for layout in LAYOUTS if layout == name}
    return model.relaid(chosen) if chosen else model


def plan(model: Prepared, options: Options, store: Store) -> dict[Variant, Choice]:
    """For a model that is `laid_out`."""
    stored = _stored_plan(model, options, store)
    choices = {w.variant: choose(w, options, store, stored) for w in model.workloads(options)}
    return choices | choose_joints(model, choices, options, store, stored)


def warn_of_other_pipeline(model: Prepared, options: Options, store: Store) -> None:
    """Warn if the model was tuned only with other passes or layouts, which gave it other kernels."""
    plans = store.plans_like(model.structure, options.device)
    flags = options.recipe.flags
    if not plans or any(stored.pipeline == flags or stored.model == model.key for stored in plans):
        return
    tuned_with = " ".join(plans[-1].pipeline) or "the default pipeline"
    given = " ".join(flags) or "the default pipeline"
    warnings.warn(
        f"{model.name} was tuned with {tuned_with}, but is now read with {given}, which gives other kernels. "
        "Use the same passes, plugins and layouts as for tuning, or tune again with these.",
        stacklevel=2,
    )


def choose_joints(
    model: Prepared, members: Mapping[Variant, Choice], options: Options, store: Store, stored: StoredPlan | None
) -> dict[Variant, Choice]:
    """Those that were faster than their members inside the model or, if it was never checked, alone."""
    chosen = {}
    traits = ModelTraits.of(model.graph)
    for variant, (joint, *_) in model.graph.joint_variants().items():
        apart = [members[kernel.variant].seconds or 0 for kernel in model.graph.kernels[joint.members]]
        if variant.id in stored.kernels if stored else all(apart):
            choice = choose(options.workload(variant, traits), options, store, stored)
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


def _differences(theirs: Device, ours: Device) -> list[str]:
    """Each is to follow "another", as in "another thread count (8, not 4)"."""
    fields = (
        ("processor", repr(theirs.processor), repr(ours.processor)),
        ("target", theirs.target, ours.target),
        ("thread count", theirs.threads, ours.threads),
    )
    return [f"{name} ({there}, not {here})" for name, there, here in fields if there != here]


def leaders(
    space: Space, trials: Iterable[Trial], error_limit: float = math.inf
) -> Iterator[tuple[Schedule, Trial, float]]:
    """One variant's verified schedules that the space and the limit allow, the fastest first."""
    for trial, seconds, _ in standings(trials, timing_of(space.workload), space.workload.task.flops):
        schedule = space.parse(trial.schedule)
        if schedule and schedule.is_within(space.workload, error_limit):
            yield schedule, trial, seconds


class _Evidence:
    """What the records say of one variant on one device."""

    def __init__(self, workload: Workload, options: Options, store: Store, stored: StoredPlan | None) -> None:
        self.workload, self.options, self.store = workload, options, store
        self.space = Space(workload, options.exact)
        self.own = list(store.trials(variant=workload.variant.id, device=options.device))
        self.has_own_trials = any(trial.status == "ok" for trial in self.own)
        self.limit = min(stored.error_limit, UNCHECKED_ERROR) if stored else UNCHECKED_ERROR
        self.planned = self._planned(stored) if stored else None
        moments = (m.at for trial in self.own or self.trials for m in trial.measurements)
        self.checked = self.planned if stored and all(at <= stored.at for at in moments) else None

    @cached_property
    def trials(self) -> list[Trial]:
        """Of the whole task. A variant that has been tuned seldom needs them."""
        return list(self.store.trials(task=self.workload.task.id, device=self.options.device))

    def _planned(self, stored: StoredPlan) -> Schedule | None:
        """The stored plan's schedule, if it still generates the code that was checked."""
        variant = self.workload.variant
        definition, code = stored.kernels.get(variant.id, ({}, ""))
        schedule = self.space.parse(definition) if code else None
        if schedule is None or not self._is_genuine(variant, schedule, code) or self._has_failed(schedule):
            return None
        if any(trial.code == code and is_mistimed(trial, variant.task.flops) for trial in self.own):
            return None  # it came into the plan by a broken clock
        is_current = (
            stored.generator == generator_of(schedule) or code_digest(variant, schedule, self.options.target) == code
        )
        return schedule if is_current else None

    def _is_genuine(self, tuned: Variant, schedule: Schedule, code: str) -> bool:
        """Unusual knobs may be damaged ones, so they count only if they generate the very code that was verified."""
        if not schedule.is_built_in() or self.space.is_usual(schedule):
            return True
        try:
            return bool(code) and code_digest(tuned, schedule, self.options.target) == code
        except Exception:
            return False

    def _has_failed(self, schedule: Schedule) -> bool:
        """By its code, which other schedules may generate too, and which a later compiler may have mended."""
        failures = [trial for trial in self.own if trial.status != "ok"]
        if any(t.generator == generator_of(schedule) and self.space.parse(t.schedule) == schedule for t in failures):
            return True
        codes = {trial.code for trial in failures if trial.code}
        return bool(codes) and code_digest(self.workload.variant, schedule, self.options.target) in codes

    def _is_usable(self, schedule: Schedule) -> bool:
        return schedule == self.planned or (
            schedule.is_within(self.workload, self.limit)
            and not self._has_failed(schedule)
            and fits(self.workload.variant, schedule, self.options.target)
        )

    def seconds_of(self, wanted: Schedule) -> float | None:
        return next((seconds for schedule, _, seconds in leaders(self.space, self.own) if schedule == wanted), None)

    def best_trial(self) -> Choice | None:
        hint = None
        for tuned, group in self._by_kinship():
            checks = 0
            for schedule, trial, seconds in leaders(self.space, group):
                is_recent, is_own = trial.generator == generator_of(schedule), tuned == self.workload.variant
                if not is_own and not schedule.is_built_in():  # a user's code runs only where it has been verified
                    continue
                if not is_recent and checks >= _MOST_CODE_CHECKS:
                    continue
                if not self._is_genuine(tuned, schedule, trial.code):
                    near = self.space.nearest(schedule) if schedule in self.space else None
                    hint, checks = hint or (near if near and self._is_usable(near) else None), checks + 1
                elif self._is_usable(schedule):
                    if is_recent or code_digest(tuned, schedule, self.options.target) == trial.code:
                        return Choice(schedule, "best", seconds) if is_own else self._from_sibling(schedule, seconds)
                    hint, checks = hint or (schedule if schedule.is_built_in() else None), checks + 1
        return Choice(hint, "stale") if hint else None

    def _from_sibling(self, schedule: Schedule, seconds: float) -> Choice:
        """What is best in another layout may be very slow in this one."""
        default = default_schedule(self.workload, self.options.exact)
        if self.space.estimate(schedule) > _FAR_WORSE * self.space.estimate(default) and self._is_usable(default):
            return Choice(default, "sibling")
        return Choice(schedule, "sibling", seconds)

    def _by_kinship(self) -> Iterator[tuple[Variant, list[Trial]]]:
        """The task's trials by variant: this one, then those that read the same layout, the most tried first."""
        variant, groups = self.workload.variant, []
        yield variant, self.own
        for name, same in groupby(sorted(self.trials, key=lambda t: t.variant), lambda t: t.variant):
            if name != variant.id and (tuned := self.store.variant(name)):
                groups.append((tuned, list(same)))
        yield from sorted(groups, key=lambda g: (g[0].inputs[0] != variant.inputs[0], -len(g[1])))

    def default(self) -> Choice:
        schedule = default_schedule(self.workload, self.options.exact)
        if not self._is_usable(schedule):
            schedule = self._fallback()
        if self.trials:
            return Choice(schedule, self._why_no_trial_serves())
        others = [_differences(device, self.options.device) for device in self.store.devices(self.workload.task.id)]
        most_similar: list[str] = min(others, key=len, default=[])
        elsewhere = " and ".join(most_similar)
        if (borrowed := self._from_neighbour()) and (
            self.space.estimate(borrowed) <= _CLEARLY_WORSE * self.space.estimate(schedule)
        ):
            return Choice(borrowed, "nearest", elsewhere=elsewhere)
        return Choice(schedule, "other_device" if elsewhere else "no_trials", elsewhere=elsewhere)

    def _why_no_trial_serves(self) -> Basis:
        passed = [trial.schedule for trial in self.trials if trial.status == "ok"]
        known = filter(None, map(Space(self.workload).parse, passed))  # with those that `exact` leaves out
        if any(not s.is_exact if self.options.exact else not s.is_within(self.workload, self.limit) for s in known):
            return "inexact"
        return "unusable" if passed else "failed"

    def _fallback(self) -> Schedule:
        usual = replace(self.workload, scope=Scope())
        auto = automatic(usual.target)
        space, last = Space(usual, self.options.exact), Space(usual, choices={auto: auto.choices(usual)})
        others = chain(space.promising, islice(space, _MOST_FALLBACKS), last.promising)
        if usual.target.gpu:  # the best estimates are much alike, and tend to exceed the same limit
            random, few = Random(0), range(_GPU_FALLBACKS)
            samples = (
                [*x.promising[: len(few)], *sorted((x.draw(random) for _ in few), key=x.estimate)]
                for x in (space, last)
            )
            others = chain.from_iterable(samples)
        return next(filter(self._is_usable, others), last.promising[0])

    def _from_neighbour(self) -> Schedule | None:
        for other in neighbours(self.workload.variant, self.store, self.options.device)[:_MOST_NEIGHBOURS]:
            trials = self.store.trials(variant=other.id, device=self.options.device)
            adapted = (
                self.space.nearest(s) for s, _, _ in leaders(self.space, trials) if s in self.space and s.is_built_in()
            )
            if schedule := next(filter(self._is_usable, adapted), None):
                return schedule
        return None
