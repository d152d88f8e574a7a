"""The search of one variant: it chooses each round's schedules, and stores what comes of them.

A verified trial has a *standing*: its time with the machine's drift divided out, and its rank. The first is the
*leader*. A search begins with its *openers*, such as the schedule in use today, and then asks its strategy.
"""

from __future__ import annotations

import heapq
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import TypeAlias, TypeVar

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import Space, default_schedule, needs_trial
from strop.compiler.build import generator_of
from strop.compiler.choice import choose, fastest_first
from strop.compiler.limits import Peaks, floor
from strop.compiler.options import Options, timing_of
from strop.graph.describe import describe_task
from strop.measure.trial import Outcome
from strop.records import Measurement, RecordStore, Standing, Status, Trial
from strop.templates import Schedule, Workload
from strop.templates.by_size import BySize, combined
from strop.templates.cost import CYCLES_PER_SECOND
from strop.templates.threads import has_own_count, with_other_counts
from strop.tuning.gain import SearchState
from strop.tuning.history import History
from strop.tuning.strategies.strategy import Strategy

T = TypeVar("T")
HistoryCache: TypeAlias = LRUCache["VariantSearch", History]

_MOST_CONTROLS = 3
_CLOSE = 1.03  # a runner-up within this of the leader's time is timed again...
_ROUNDS_TO_SETTLE = 4  # ...until it has been in this many rounds
_LEAST_GAIN = 1.01  # by which a new leader must be faster to count as progress
_MOST_BORROWED = 3  # leaders of sibling variants, and of an earlier version of the compiler
# The leader takes another schedule for some sizes if that is this much faster there, and by this many seconds.
_PART_RATIO = 0.9
_PART_SECONDS = 3e-6
_TRIALS_BEFORE_THREADS = 4  # other thread counts are not worth trying on a leader that will soon be beaten
_JUDGED_TRIALS = 48  # the fastest, by which the estimate is judged
_RECENT_TRIALS = 16  # whose cost says what the next will cost
# A guess at the seconds of a trial, until there is one: building, some runs of the kernel, and choosing and storing.
_BUILD_COST = 0.06
_RUNS_A_TRIAL = 20
_SEARCH_COST = 0.005
_TRIALS_IN_MEMORY = 4000  # of 1.5 KB each; a run of a few minutes reads none twice


def history_cache() -> HistoryCache:
    """Return a cache for the searches of one run to share. It holds at least four histories, however long."""
    return LRUCache(_TRIALS_IN_MEMORY, getsizeof=lambda history: min(len(history), _TRIALS_IN_MEMORY // 4) or 1)


def scatter(space: Space, seconds: Mapping[Schedule, float]) -> float:
    """Return how far the best times scatter around their estimates, as a share. It is 0 if they are in proportion."""
    fastest = heapq.nsmallest(_JUDGED_TRIALS, seconds, key=seconds.__getitem__)
    ratios = [seconds[schedule] / space.estimate(schedule) for schedule in fastest]
    return float(np.std(np.log(ratios))) if ratios else 0.0


def _only_listed(times: Mapping[Schedule, T]) -> dict[Schedule, T]:
    return {schedule: time for schedule, time in times.items() if _is_listed(schedule)}


def _is_listed(schedule: Schedule) -> bool:
    """Strategies know only what a space lists: no schedule that consists of others, or has its own thread count."""
    return not isinstance(schedule, BySize) and not schedule.launch_threads


@dataclass(frozen=True)
class SearchLimits:
    """What narrows a variant's search."""

    error: float = math.inf  # no schedule may have more
    template: str | None = None  # if given, only its schedules and the baselines are tried

    def allows_template_of(self, schedule: Schedule) -> bool:
        parts = schedule.parts if isinstance(schedule, BySize) else (schedule,)
        return all(self.template in (None, part.template) for part in parts)


class VariantSearch:
    def __init__(
        self,
        workload: Workload,
        uses: float,
        options: Options,
        store: RecordStore,
        baselines: Sequence[Schedule] = (),
        limits: SearchLimits = SearchLimits(),
        histories: HistoryCache | None = None,
    ) -> None:
        """`baselines` are what compiling gave before this run. They are tried first."""
        self.workload = workload
        self.uses = uses
        self.needs_trial = needs_trial(workload.variant)
        self._options = options
        self._store = store
        self._baselines = list(baselines)
        self._limits = limits
        self._histories = history_cache() if histories is None else histories
        self._whole_space = Space(workload, options.exact)
        self.space = self._whole_space.of_template(limits.template) if limits.template else self._whole_space
        self.space = self.space.within(limits.error)

        self.pending: set[Schedule] = set()  # candidates of rounds that have not ended
        self.new_trials = 0
        self.is_exhausted = not self.space.choices
        self._duplicates: dict[Schedule, str] = {}  # schedules that generate the code of another, and its hash
        self._floor_seconds: float | None = None
        self._openers: list[Schedule] = []
        self._openers_found_at = -1  # trials

        history = self.history
        # A trial may have been timed with weights in the cache, where they now come from memory, or the reverse.
        # It has no standing until it is timed again. One that was timed at other sizes has only a predicted one.
        stale = [schedule for schedule in history.trials if not history.times_of(schedule)]
        self._to_time_again = list(history.ranked(stale))[:_MOST_CONTROLS]
        self._summarise(history)

    # Where the search stands

    @property
    def history(self) -> History:
        if self not in self._histories:
            self._histories[self] = History(
                self._whole_space, self._options.device_for(self.workload.task), self._store
            )
        return self._histories[self]

    @property
    def standings(self) -> dict[Schedule, Standing]:
        return self.history.standings

    def _summarise(self, history: History) -> None:
        """Keep what the loop asks of every search in turn, so that a history can leave memory."""
        ranked = history.standings
        trials = list(history.trials.values())
        self.trials = len(trials)
        self._known_promise: float | None = None
        self.failed = {schedule for schedule, trial in history.trials.items() if trial.status != "ok"}
        # The schedules with the user's own knob values that are still to be tried.
        self.untried_named = [s for s in self.space.named if s not in history.trials and s not in self._duplicates]
        self.leader_seconds = next((standing.seconds for standing in ranked.values()), 0.0)  # 0 if there is none
        self.baseline_seconds = next((ranked[s].seconds for s in self._baselines if s in ranked), self.leader_seconds)

        as_good = [s.trial.at for s in ranked.values() if s.seconds <= _LEAST_GAIN * self.leader_seconds]
        last_gain_at = min(as_good, default=0)
        self.trials_since_gain = sum(trial.at > last_gain_at for trial in trials)

        self.scatter = scatter(self.space, {schedule: standing.seconds for schedule, standing in ranked.items()})

        costs = [trial.cost_s for trial in trials[1:][-_RECENT_TRIALS:]]  # the first also paid for the reference
        load_seconds = back_end_of(self.workload.target).load_seconds
        cost = sum(costs) / len(costs) if costs else _BUILD_COST + load_seconds + _RUNS_A_TRIAL * self.seconds
        self.trial_cost = cost + _SEARCH_COST  # the seconds of tuning that one more trial should take

    @property
    def seconds(self) -> float:
        """The time of one use: the leader's, or else the default's estimate."""
        return self.leader_seconds or self._default_estimate

    @cached_property
    def _default_estimate(self) -> float:
        return self.space.estimate(default_schedule(self.workload, self._options.exact)) / CYCLES_PER_SECOND

    def state(self, peaks: Peaks) -> SearchState:
        """Return what the gain of more trials is forecast from."""
        if self._floor_seconds is None:  # a run with no budget asks every search again after each round
            self._floor_seconds = floor(self.space if self.space.choices else Space(self.workload), peaks).seconds
        if self._known_promise is None:
            self._known_promise = self._promise()
        untried = len(self.space) - self.trials - len(self._duplicates)
        return SearchState(
            seconds=self.uses * self.seconds,
            floor=self.uses * self._floor_seconds,
            estimate=self.uses * self._default_estimate,
            trials=self.trials,
            untried=0 if self.is_exhausted else max(untried, 0),
            trial_cost=self.trial_cost,
            multiplies_integers=self.workload.task.multiplies_integers,
            promise=self._known_promise,
        )

    def _promise(self) -> float:
        """Return the logarithm of how far the best estimate is below the leader's, or 0 once it has been tried."""
        if self.is_exhausted:
            return 0
        best = self.space.promising[0]
        if best in self.history.trials or best in self._duplicates:
            return 0
        leader = next(iter(self.standings), None) or default_schedule(self.workload, self._options.exact)
        return max(math.log(self.space.estimate(leader) / self.space.estimate(best)), 0)

    # Choosing a round

    def next_candidates(self, strategy: Strategy, count: int) -> list[Schedule]:
        """Return up to `count` new schedules, which are `pending` from now until they are recorded."""
        times = self._known_times()
        # Siblings find new leaders too, so look again whenever the number of trials has doubled.
        if self.trials > 2 * self._openers_found_at:
            self._openers = self._find_openers()
            self._openers_found_at = self.trials
        candidates = [s for s in self._openers if s not in times and s not in self.pending][:count]
        if len(candidates) < count:
            strategy.learn(_only_listed(times))
            strategy.pending = frozenset(filter(_is_listed, self.pending))
            candidates = list(dict.fromkeys(candidates + strategy.propose(count)))[:count]
            strategy.seconds.clear()  # it learns them all again for the next round
        if not candidates and not self.pending:  # the last leader, or that of a small space, has not had its turn
            candidates = [s for s in self._leader_on_other_threads() if s not in times][:count]
        self.pending.update(candidates)
        if not self.pending:
            self.is_exhausted = True
        return candidates

    def controls(self) -> list[Schedule]:
        """Return the known schedules to time beside new ones: the leader, and those whose place is still in doubt."""
        best = list(islice(self.standings.items(), 8))
        if not best:
            return []
        leader, leading = best[0]
        # Of the first few, the one that was timed most often ties this round best to the earlier ones.
        anchor, _ = max(best[:4], key=lambda item: item[1].rounds)
        unsettled = [
            schedule
            for schedule, standing in sorted(self.standings.items(), key=lambda item: item[1].seconds)
            if standing.rounds < _ROUNDS_TO_SETTLE and standing.seconds < _CLOSE * leading.seconds
        ]
        return list(dict.fromkeys([leader, anchor, *self._to_time_again, *unsettled]))[:_MOST_CONTROLS]

    def known_digests(self, candidates: Sequence[Schedule]) -> set[str]:
        """Return the digests that spare a candidate its trial. An outdated trial speaks only for its own schedule."""
        history = self.history
        outdated = [history.outdated[schedule] for schedule in candidates if schedule in history.outdated]
        return {trial.code for trial in chain(history.trials.values(), outdated) if trial.code}

    def _known_times(self) -> dict[Schedule, float]:
        """Return the time of every schedule that needs no trial. It is infinite for those that failed."""
        by_code = {standing.trial.code: standing.seconds for standing in self.standings.values()}
        codes = {schedule: trial.code for schedule, trial in self.history.trials.items()} | self._duplicates
        return {schedule: by_code.get(code, math.inf) for schedule, code in codes.items()}

    def _find_openers(self) -> list[Schedule]:
        """Return what deserves a trial before the strategy is asked."""
        baselines = self._baselines or [choose(self.workload, self._options, self._store).schedule]
        default = default_schedule(self.workload, self._options.exact)
        # A template whose estimates are rough might never be proposed.
        tried = {type(schedule) for schedule in self.history.trials}
        rough = [t for t in self.space.choices if t not in tried and not t.has_good_estimates()]
        best_of_rough = [next(s for s in self.space.promising if type(s) is template) for template in rough]
        others = [*self._borrowed_leaders(), default, *best_of_rough, *self._leaders_by_size()]
        if self.trials >= _TRIALS_BEFORE_THREADS:
            others += self._leader_on_other_threads()
        others = list(filter(self._limits.allows_template_of, others))
        return list(dict.fromkeys([*baselines, *self.space.named, *others]))

    def _leaders_by_size(self) -> list[Schedule]:
        """Combine the leader with the schedules that clearly beat it at some sizes. The result needs its own trial."""
        if len(self.workload.points) == 1:
            return []
        times = _only_listed(self.history.seconds_by_size())
        times = {s: row for s, row in times.items() if s.is_within(self.workload, self._limits.error)}
        return [combined(self.workload, leader, times, _PART_RATIO, _PART_SECONDS) for leader in islice(times, 1)]

    def _leader_on_other_threads(self) -> list[Schedule]:
        """Take the best schedule whose thread count follows the estimate, and give it other counts."""
        if not back_end_of(self.workload.target).launches_on_threads:
            return []
        limits = self._limits
        allowed = filter(limits.allows_template_of, self.standings)
        usable = (s for s in allowed if not has_own_count(s) and s.is_within(self.workload, limits.error))
        return [other for leader in islice(usable, 1) for other in with_other_counts(self.workload, leader)]

    def _borrowed_leaders(self) -> list[Schedule]:
        """Take the best outdated trial and each sibling's leader, then their runners-up, and so on."""
        device = self._options.device_for(self.workload.task)
        groups = {self.workload.variant: list(self.history.outdated.values())}
        for name in self._store.tuned_variants(device, self.workload.task.id):
            sibling = self._store.variant(name) if name != self.workload.variant.id else None
            if sibling:
                groups[sibling] = list(self._store.trials(variant=name, device=device))
        rankings = [fastest_first(self.space, trials, self._limits.error, tuned) for tuned, trials in groups.items()]
        in_turns = filter(None, chain.from_iterable(zip_longest(*rankings)))
        return [timed.schedule for timed in islice(in_turns, _MOST_BORROWED)]

    # Storing a round

    def record(self, outcomes: Sequence[Outcome]) -> list[Trial]:
        """Store a round in one transaction, and return its new trials."""
        history = self.history
        schedules = {outcome.schedule for outcome in outcomes}
        self.pending -= schedules
        self._to_time_again = [schedule for schedule in self._to_time_again if schedule not in schedules]

        stored_digests = {trial.code for trial in history.trials.values() if trial.code}
        candidates = [outcome for outcome in outcomes if not outcome.is_control]
        for outcome in candidates:
            if outcome.digest in stored_digests:  # rounds that overlap cannot know of each other's code
                outcome.status = "duplicate"
        count = sum(outcome.status != "duplicate" for outcome in candidates)
        cost = sum(sum(outcome.spent.values()) for outcome in outcomes) / max(count, 1)

        now = time.time()
        new_trials = []
        with self._store.transaction():
            self._store.add_variant(self.workload.variant)
            for outcome in outcomes:
                if outcome.status == "duplicate":
                    self._note_duplicate(outcome, history)
                elif outcome.status == "unmeasurable":
                    self._give_up(outcome.detail)
                elif outcome.is_control and not outcome.built:  # a failure to build it again says nothing of its code
                    continue
                elif outcome.status != "abandoned":
                    trial = self._trial(outcome, outcome.status, now, cost)
                    history.add(outcome.schedule, trial)
                    if self._store.add_trial(trial):
                        new_trials.append(trial)
        self.new_trials += len(new_trials)
        history.standings = history.ranked(history.trials)
        self._histories[self] = history  # so that the cache sees how it has grown
        self._summarise(history)
        return new_trials

    def _trial(self, outcome: Outcome, status: Status, now: float, cost: float) -> Trial:
        timing = timing_of(self.workload)
        timed = tuple(Measurement(seconds, timing, now, sizes) for sizes, seconds in outcome.seconds_by_size.items())
        return Trial(
            task=self.workload.task.id,
            variant=self.workload.variant.id,
            device=self._options.device_for(self.workload.task),
            schedule=outcome.schedule.to_json(),
            status=status,
            code=outcome.digest,
            generator=generator_of(outcome.schedule),
            at=now,
            cost_s=cost,
            error=outcome.error,
            detail=outcome.detail,
            measurements=timed,
        )

    def _note_duplicate(self, outcome: Outcome, history: History) -> None:
        schedule = outcome.schedule
        earlier = history.outdated.pop(schedule, None)
        if earlier and earlier.code == outcome.digest:  # the compiler has changed, but not this kernel
            self._store.confirm(earlier, generator_of(schedule))
            history.trials[schedule] = replace(earlier, generator=generator_of(schedule))
            if earlier.status == "ok":
                self._to_time_again.append(schedule)
        else:
            self._duplicates[schedule] = outcome.digest

    def _give_up(self, reason: str) -> None:
        if not self.is_exhausted:
            task = describe_task(self.workload.task, self.workload.expected)
            warnings.warn(f"{task} is left as it is: {reason}.", stacklevel=1)
        self.is_exhausted = True
