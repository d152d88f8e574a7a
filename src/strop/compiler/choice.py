"""Choose one variant's schedule from the records.

It is the first of these that exists:

1. plan     the schedule with which `tune` checked the whole model, unless the variant has been timed since
2. trial    the variant's fastest trial
3. sibling  the fastest trial of another variant of the same task
4. guess    a schedule that has no valid trial: one from outdated or similar records, or else the default

An open variant's trials are judged over the sizes that are expected now. Its plan gives way only if the user has named
other sizes than those that were timed, and another schedule is clearly better for them.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from random import Random
from typing import Literal, NamedTuple, TypeAlias

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import UNCHECKED_ERROR, Space, default_schedule, is_tunable
from strop.compiler.accuracy import BUDGET
from strop.compiler.build import code_digest, fits, generator_of
from strop.compiler.judging import loss_at_other_sizes, standings_of, was_timed_as_expected
from strop.compiler.neighbours import neighbours
from strop.compiler.options import Options
from strop.errors import ShapeError
from strop.graph.task import Variant
from strop.records import RecordStore, StoredPlan, Trial
from strop.records.types import is_mistimed
from strop.targets import Device
from strop.templates import Schedule, Workload
from strop.templates.template import Scope

Origin: TypeAlias = Literal["plan", "trial", "sibling", "guess"]

# Why a tunable variant has only a guess. The keys appear in the output of `strop compile --json`.
MISSES = {
    "stale": "the trials were made with code that has since changed",
    "failed": "all trials failed",
    "inexact": "the only trials use algorithms too inexact for this model or these options",
    "unusable": "the trials' schedules do not suit this kernel, are damaged, or need a plugin that is gone or changed",
    "nearest": "there are no trials on this device, so the schedule comes from the nearest tuned task",
    "other_device": "there are no trials on this device",
    "other_sizes": "the trials were timed at other sizes, and their schedules do not suit these",
    "no_trials": "there are no trials",
}
_BASES: dict[Origin, str] = {"plan": "checked", "trial": "best", "sibling": "sibling", "guess": "not_tunable"}

_MOST_CODE_CHECKS = 6  # for one variant, after an upgrade; each costs generating the code again
_MOST_FALLBACKS = 2000
_SAMPLED_FALLBACKS = 16  # of each kind, where each must be rendered to see whether it fits the device
_MOST_NEIGHBOURS = 3  # whose trials are read
# A borrowed schedule is refused if its estimate is this many times the default's.
_WORST_FROM_NEIGHBOUR = 1.1
_WORST_FROM_SIBLING = 1.5
_WORST_FROM_OTHER_SIZES = 1.25
_GAIN_AT_OTHER_SIZES = 0.9  # a trial's time over the planned schedule's, below which it takes that one's place


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    origin: Origin
    seconds: float | None = None  # as measured alone
    miss: str = ""  # a key of MISSES, if the variant could be tuned and is not
    other_device: str = ""  # if only other devices have trials of the task: how the most similar differs from this one

    @property
    def is_tunable(self) -> bool:
        return self.is_tuned or bool(self.miss)

    @property
    def is_tuned(self) -> bool:
        return self.origin != "guess"

    @property
    def basis(self) -> str:
        """The origin or the miss in one word, as `strop compile` lists it."""
        return self.miss or _BASES[self.origin]

    @property
    def why_missed(self) -> str:
        """The miss, in words that can follow "because"."""
        if not self.other_device:
            return MISSES[self.miss]
        borrowed = ", so the schedule comes from the nearest tuned task" if self.miss == "nearest" else ""
        return f"the trials are from another {self.other_device}{borrowed}"


class TimedSchedule(NamedTuple):
    schedule: Schedule
    trial: Trial
    seconds: float


def fastest_first(
    space: Space, trials: Iterable[Trial], error_limit: float = math.inf, tuned: Variant | None = None
) -> Iterator[TimedSchedule]:
    """Rank one variant's verified trials, leaving out those that the space or the error limit does not allow.

    `tuned` is that variant, if it is not the space's own.
    """
    workload = space.workload
    for standing in standings_of(workload, trials, tuned):
        schedule = space.parse(standing.trial.schedule)
        if schedule and schedule.is_within(workload, error_limit):
            yield TimedSchedule(schedule, standing.trial, standing.seconds)


def choose(workload: Workload, options: Options, store: RecordStore, stored: StoredPlan | None = None) -> Choice:
    """`stored` is the plan on record for the model that the variant is in."""
    if not is_tunable(workload.variant):
        return Choice(default_schedule(workload), "guess")
    records = _VariantRecords(workload, options, store, stored)
    planned = records.planned if records.is_plan_current() else None
    if planned and any(trial.status == "ok" for trial in records.own_trials):
        choice = Choice(planned, "plan", records.seconds_of(planned))
        has_named_sizes = options.hints.ranges or options.hints.samples
        return records.at_expected_sizes(choice) if has_named_sizes else choice
    choice = records.at_expected_sizes(records.from_trials() or records.guess())
    # The variant has no trial of its own. Keep the plan's schedule all the same, since it passed the accuracy check.
    return replace(choice, schedule=planned) if planned else choice


class _VariantRecords:
    """What the records say of one variant on one device."""

    def __init__(self, workload: Workload, options: Options, store: RecordStore, stored: StoredPlan | None) -> None:
        self.workload = workload
        self.variant = workload.variant
        self.options = options
        self.store = store
        self.stored = stored
        self.device = options.device_for(workload.task)
        self.space = Space(workload, options.exact)
        self.own_trials = list(store.trials(variant=self.variant.id, device=self.device))
        self.error_limit = UNCHECKED_ERROR
        if options.tolerance and not options.tolerance.allows_default:
            self.error_limit *= options.tolerance.largest_error / BUDGET
        if stored:
            self.error_limit = min(stored.error_limit, self.error_limit)

    @cached_property
    def task_trials(self) -> list[Trial]:
        """The trials of all the task's variants. A variant that has been tuned seldom needs them."""
        return list(self.store.trials(task=self.workload.task.id, device=self.device))

    def seconds_of(self, schedule: Schedule) -> float | None:
        trials = self.own_trials
        if self._has_other_sizes:  # scaling every trial's times would slow down compiling
            trials = [trial for trial in trials if self.space.parse(trial.schedule) == schedule]
        ranked = fastest_first(self.space, trials)
        return next((timed.seconds for timed in ranked if timed.schedule == schedule), None)

    # Trials at other sizes

    @cached_property
    def _has_other_sizes(self) -> bool:
        return self.variant.is_open and not was_timed_as_expected(self.workload, self.own_trials)

    def at_expected_sizes(self, choice: Choice) -> Choice:
        """Replace a schedule that was tuned for other sizes, if another should be clearly faster at these."""
        if choice.origin not in ("plan", "trial") or not self._has_other_sizes:
            return choice
        fastest = self.from_trials() if choice.origin == "plan" else None
        if fastest and (fastest.seconds or math.inf) < _GAIN_AT_OTHER_SIZES * (choice.seconds or 0):
            choice = fastest
        default = default_schedule(self.workload, self.options.exact)
        loss = loss_at_other_sizes(self.workload, choice.schedule, default, self.own_trials)
        if loss > _WORST_FROM_OTHER_SIZES and self._is_usable(default):
            return Choice(default, "guess", miss="other_sizes")
        return choice

    # The stored plan

    @cached_property
    def planned(self) -> Schedule | None:
        """The stored plan's schedule, if it still generates the code that was checked."""
        if self.stored is None or self.variant.id not in self.stored.kernels:
            return None
        definition, code = self.stored.kernels[self.variant.id]
        schedule = self.space.parse(definition)
        if schedule is None or not code or self._may_be_damaged(self.variant, schedule, code):
            return None
        if self._has_failed(schedule):
            return None
        if any(trial.code == code and is_mistimed(trial, self.workload.least_flops) for trial in self.own_trials):
            return None  # it came into the plan by a broken clock
        if self.stored.generator == generator_of(schedule) or self._digest(self.variant, schedule) == code:
            return schedule
        return None

    def is_plan_current(self) -> bool:
        """Whether there is a plan, and no measurement is newer."""
        if self.stored is None:
            return False
        trials = self.own_trials or self.task_trials
        return all(measurement.at <= self.stored.at for trial in trials for measurement in trial.measurements)

    # Trials

    def from_trials(self) -> Choice | None:
        """The fastest trial whose code is still what its schedule generates. Failing that, the fastest outdated one."""
        outdated = None
        for tuned, trials in self._trials_by_variant():
            is_own = tuned == self.variant
            code_checks = 0
            for schedule, trial, seconds in fastest_first(self.space, trials, tuned=tuned):
                if not is_own and not schedule.is_built_in():  # a user's code runs only where it has been verified
                    continue
                is_same_compiler = trial.generator == generator_of(schedule)
                if not is_same_compiler and code_checks >= _MOST_CODE_CHECKS:
                    continue
                if self._may_be_damaged(tuned, schedule, trial.code):
                    code_checks += 1
                    outdated = outdated or self._adapted(schedule)
                elif self._is_usable(schedule):
                    if is_same_compiler or self._digest(tuned, schedule) == trial.code:
                        return Choice(schedule, "trial", seconds) if is_own else self._from_sibling(schedule, seconds)
                    code_checks += 1
                    if schedule.is_built_in():
                        outdated = outdated or schedule
        return Choice(outdated, "guess", miss="stale") if outdated else None

    def _trials_by_variant(self) -> Iterator[tuple[Variant, list[Trial]]]:
        """This variant's come first. Then siblings that read the same layout, and the most tried of those first."""
        yield self.variant, self.own_trials
        by_id: dict[str, list[Trial]] = {}
        for trial in self.task_trials:
            by_id.setdefault(trial.variant, []).append(trial)
        by_id.pop(self.variant.id, None)
        siblings = filter(None, map(self.store.variant, sorted(by_id)))
        for sibling in sorted(siblings, key=lambda s: (s.inputs[:1] != self.variant.inputs[:1], -len(by_id[s.id]))):
            yield sibling, by_id[sibling.id]

    def _from_sibling(self, schedule: Schedule, seconds: float) -> Choice:
        """What is best in another layout may be very slow in this one."""
        default = default_schedule(self.workload, self.options.exact)
        is_far_worse = self.space.estimate(schedule) > _WORST_FROM_SIBLING * self.space.estimate(default)
        if is_far_worse and self._is_usable(default):
            return Choice(default, "sibling")
        return Choice(schedule, "sibling", seconds)

    # Guesses

    def guess(self) -> Choice:
        default = default_schedule(self.workload, self.options.exact)
        if not self._is_usable(default):
            default = self._fallback()
        if self.task_trials:
            return Choice(default, "guess", miss=self._why_no_trial_serves())
        other_device = _nearest_difference(self.store.devices(self.workload.task.id), self.device)
        borrowed = self._from_neighbour()
        if borrowed and self.space.estimate(borrowed) <= _WORST_FROM_NEIGHBOUR * self.space.estimate(default):
            return Choice(borrowed, "guess", miss="nearest", other_device=other_device)
        miss = "other_device" if other_device else "no_trials"
        return Choice(default, "guess", miss=miss, other_device=other_device)

    def _why_no_trial_serves(self) -> str:
        passed = [trial for trial in self.task_trials if trial.status == "ok"]
        if not passed:
            return "failed"
        whole_space = Space(self.workload)  # with the algorithms that `exact` leaves out
        error_limit = 0 if self.options.exact else self.error_limit
        for trial in passed:
            schedule = whole_space.parse(trial.schedule)
            if schedule and not schedule.is_within(self.workload, error_limit):
                return "inexact"
        return "unusable"

    def _from_neighbour(self) -> Schedule | None:
        for other in neighbours(self.workload, self.store, self.device)[:_MOST_NEIGHBOURS]:
            trials = self.store.trials(variant=other.id, device=self.device)
            for timed in fastest_first(self.space, trials, tuned=other):
                adapted = self._adapted(timed.schedule) if timed.schedule.is_built_in() else None
                if adapted:
                    return adapted
        return None

    def _fallback(self) -> Schedule:
        """A schedule for when the default has failed, is too inexact, or does not fit the device."""
        usual = replace(self.workload, scope=Scope())
        back_end = back_end_of(usual.target)
        own_space = Space(usual, self.options.exact)
        automatic = back_end.automatic_template
        automatic_space = Space(usual, choices={automatic: automatic.choices(usual.usual)})
        if back_end.may_refuse_kernels:
            random = Random(0)
            others = chain(_varied_sample(own_space, random), _varied_sample(automatic_space, random))
        else:
            others = chain(own_space.promising, islice(own_space, _MOST_FALLBACKS), automatic_space.promising)
        return next(filter(self._is_usable, others), automatic_space.promising[0])

    # Whether a schedule may be compiled

    def _adapted(self, schedule: Schedule) -> Schedule | None:
        """The member of this variant's space that is most like the schedule, if it is usable."""
        if schedule not in self.space:
            return None
        nearest = self.space.nearest(schedule)
        return nearest if self._is_usable(nearest) else None

    def _is_usable(self, schedule: Schedule) -> bool:
        if schedule == self.planned:
            return True
        return (
            schedule.is_within(self.workload, self.error_limit)
            and not self._changes_checked_error(schedule)
            and not self._has_failed(schedule)
            and fits(self.variant, schedule, self.options.target)
        )

    def _changes_checked_error(self, schedule: Schedule) -> bool:
        """Whether a narrow kernel would round otherwise than in the plan, which may have used up its tolerance.

        Only a check can tell which of two algorithms has less error on the model's own inputs.
        """
        if not self.variant.task.precision or not self.planned:
            return False
        usual = self.workload.usual
        return schedule.error(usual) != self.planned.error(usual)

    def _may_be_damaged(self, tuned: Variant, schedule: Schedule, code: str) -> bool:
        """Unusual knobs are trusted only if they generate the very code that was verified."""
        if not schedule.is_built_in() or self.space.is_usual(schedule):
            return False
        if tuned == self.variant and self._was_usual(schedule):
            return False
        try:
            return not code or self._digest(tuned, schedule) != code
        except Exception:
            return True

    def _was_usual(self, schedule: Schedule) -> bool:
        """Whether the knobs are the template's own at some size that was timed. Their choices follow the sizes."""
        timed = {measurement.sizes for trial in self.own_trials for measurement in trial.measurements} - {()}
        with suppress(LookupError, ShapeError):  # the sizes may be damaged too
            return self.space.is_usual(schedule, sorted(timed, reverse=True))
        return False

    def _has_failed(self, schedule: Schedule) -> bool:
        """A failure belongs to the code: other schedules may generate it too, and a later compiler may not."""
        failures = [trial for trial in self.own_trials if trial.status != "ok"]
        for trial in failures:
            if trial.generator == generator_of(schedule) and self.space.parse(trial.schedule) == schedule:
                return True
        codes = {trial.code for trial in failures if trial.code}
        return bool(codes) and self._digest(self.variant, schedule) in codes

    def _digest(self, variant: Variant, schedule: Schedule) -> str:
        return code_digest(variant, schedule, self.options.target)


def _varied_sample(space: Space, random: Random) -> Iterator[Schedule]:
    """The best estimates are much alike, and tend to exceed the same limit. So some random schedules follow them."""
    drawn = [space.draw(random) for _ in range(_SAMPLED_FALLBACKS)]
    yield from space.promising[:_SAMPLED_FALLBACKS]
    yield from sorted(drawn, key=space.estimate)


def _nearest_difference(others: Iterable[Device], ours: Device) -> str:
    """How the most similar device differs, in words that can follow "another": "thread count (8, not 4)"."""

    def differences(theirs: Device) -> list[str]:
        fields = (
            ("processor", repr(theirs.processor), repr(ours.processor)),
            ("target", theirs.target, ours.target),
            ("thread count", theirs.threads, ours.threads),
        )
        return [f"{name} ({there}, not {here})" for name, there, here in fields if there != here]

    fewest: list[str] = min(map(differences, others), key=len, default=[])
    return " and ".join(fewest)
