"""The search of one variant: what it has tried, who leads, and what to run next."""

import math
import statistics
import time
import warnings
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, zip_longest

from msgspec.structs import replace

from strop.compiler.build import generator_digest
from strop.compiler.limits import Peaks, floor
from strop.compiler.plan import choose, leaders
from strop.compiler.prepare import Options, timing_of
from strop.measure.local import Job, Outcome
from strop.records import Measurement, Standing, Status, Store, Trial, standings
from strop.schedules import Schedule, Space, Workload, default_schedule, schedule_from_json
from strop.schedules.cost import CYCLES_PER_SECOND
from strop.search.outlook import Prospect
from strop.search.strategy import Strategy

_CLOSE = 1.03  # a runner-up within this of the leader is timed again...
_ROUNDS_TO_SETTLE = 4  # ...until it has been in this many rounds
_ROUNDS_TO_LEAD = 3
_MOST_RIVALS = 3
_HINTS = 3  # leaders taken from sibling variants, and from an earlier version of the compiler
_UNKNOWN_TRIAL_COST = 0.06
_SEARCH_COST = 0.005  # seconds a trial, for choosing and storing it


class Campaign:
    def __init__(
        self,
        workload: Workload,
        uses: int,
        options: Options,
        store: Store,
        baselines: Sequence[Schedule] = (),
        error_limit: float = math.inf,
    ) -> None:
        """`baselines` are what compiling gave before this run, which no result may be slower than."""
        self.workload, self.uses, self.options, self.store = workload, uses, options, store
        self.baselines, self.error_limit = list(baselines), error_limit
        whole = Space(workload, options.exact)
        self.space = whole.within(error_limit)
        self.trials: dict[Schedule, Trial] = {}  # whose code is what their schedule generates today
        self._outdated: dict[Schedule, Trial] = {}  # whose code may have changed
        for trial in store.trials(variant=workload.variant.id, device=options.device):
            schedule = schedule_from_json(trial.schedule)
            if schedule and whole.allows(schedule):
                (self.trials if trial.generator == generator_digest() else self._outdated)[schedule] = trial
        self._twins: dict[Schedule, str] = {}  # schedules that generate the code of another
        self._hints: list[Schedule] = []
        self._hinted_at = -1  # trials
        self._floor: float | None = None
        self.new_trials, self.is_exhausted = 0, False
        self.standings = self._ranked(list(self.trials))
        # Trials that were timed with weights at another temperature have no standing until they are timed again.
        timing = timing_of(workload)
        others = [s for s, trial in self.trials.items() if all(m.timing != timing for m in trial.measurements)]
        self._retime = list(self._ranked(others))[:_MOST_RIVALS]

    def _ranked(self, schedules: Sequence[Schedule]) -> dict[Schedule, Standing]:
        by_trial = {id(self.trials[schedule]): schedule for schedule in schedules}
        ranked = standings((self.trials[schedule] for schedule in schedules), timing_of(self.workload))
        return {by_trial[id(standing.trial)]: standing for standing in ranked}

    @property
    def seconds(self) -> float | None:
        return next((standing.seconds for standing in self.standings.values()), None)

    @property
    def baseline_seconds(self) -> float:
        timed = (self.standings[schedule].seconds for schedule in self.baselines if schedule in self.standings)
        return next(timed, self.seconds or 0)

    @property
    def trials_since_gain(self) -> int:
        """Trials since the first that came within 1% of today's leader."""
        near = [s.trial.at for s in self.standings.values() if s.seconds <= 1.01 * (self.seconds or 0)]
        first = min(near, default=0)
        return sum(trial.at > first for trial in self.trials.values())

    @property
    def trial_cost(self) -> float:
        """Seconds of tuning that one more trial should take. The first also paid for the reference output."""
        costs = [trial.cost_s for trial in list(self.trials.values())[1:][-16:]]
        return (statistics.mean(costs) if costs else _UNKNOWN_TRIAL_COST + 20 * self._expected_seconds) + _SEARCH_COST

    @cached_property
    def _estimate(self) -> float:
        return self.space.estimate(default_schedule(self.workload, self.options.exact)) / CYCLES_PER_SECOND

    @property
    def _expected_seconds(self) -> float:
        return self.seconds or self._estimate

    def prospect(self, peaks: Peaks) -> Prospect:
        self._floor = self._floor or floor(self.space, peaks).seconds
        untried = 0 if self.is_exhausted else max(len(self.space) - len(self.trials) - len(self._twins), 0)
        times = self.uses * self._expected_seconds, self.uses * self._floor, self.uses * self._estimate
        return Prospect(*times, len(self.trials), untried, self.trial_cost, self.trials_since_gain)

    def _find_hints(self) -> list[Schedule]:
        """What deserves a trial before any search: the baselines, and the leaders of near relatives."""
        families: dict[str, list[Trial]] = {"": list(self._outdated.values())}
        for trial in self.store.trials(task=self.workload.task.id, device=self.options.device):
            if trial.variant != self.workload.variant.id:
                families.setdefault(trial.variant, []).append(trial)
        best = (
            [schedule for schedule, *_ in leaders(self.space, trials, self.error_limit)] for trials in families.values()
        )
        relatives = [schedule for schedule in chain(*zip_longest(*best)) if schedule][:_HINTS]
        baselines = self.baselines or [choose(self.workload, self.options, self.store).schedule]
        return list(dict.fromkeys([*baselines, *relatives, default_schedule(self.workload, self.options.exact)]))

    def has_failed(self, schedule: Schedule) -> bool:
        return schedule in self.trials and self.trials[schedule].status != "ok"

    def times(self) -> dict[Schedule, float]:
        """Of every schedule that needs no trial; infinite for those with no standing."""
        by_code = {standing.trial.code: standing.seconds for standing in self.standings.values()}
        codes = {schedule: trial.code for schedule, trial in self.trials.items()} | self._twins
        return {schedule: by_code.get(code, math.inf) for schedule, code in codes.items()}

    def next_job(self, strategy: Strategy, count: int) -> Job | None:
        """A round with up to `count` new candidates, or None if the space is exhausted."""
        times = self.times()
        if len(self.trials) > 2 * self._hinted_at:  # siblings move on too
            self._hints, self._hinted_at = self._find_hints(), len(self.trials)
        candidates = [schedule for schedule in self._hints if schedule not in times][:count]
        if len(candidates) < count:
            strategy.learn(times)
            candidates = list(dict.fromkeys(candidates + strategy.propose(count)))[:count]
        if not candidates:
            self.is_exhausted = True
            return None
        known = {trial.code for trial in (*self.trials.values(), *self._outdated.values())}
        return Job(self.workload, candidates, self._rivals(), known - {""})

    def rematch(self) -> Job | None:
        """A round with no new candidates, if the fastest so far may only have been lucky."""
        fastest = min(self.standings.values(), key=lambda standing: standing.seconds, default=None)
        if fastest is None or fastest.rounds >= _ROUNDS_TO_LEAD or len(self.standings) < 2:
            return None
        return Job(self.workload, [], self._rivals())

    def _rivals(self) -> list[Schedule]:
        ranked = list(self.standings.items())[:8]
        anchor = sorted(ranked[:4], key=lambda item: -item[1].rounds)[:1]  # ties this round to the earlier ones
        unsettled = [
            schedule
            for schedule, standing in sorted(ranked, key=lambda item: item[1].seconds)
            if standing.rounds < _ROUNDS_TO_SETTLE and standing.seconds < _CLOSE * ranked[0][1].seconds
        ]
        rivals = [*(schedule for schedule, _ in ranked[:1] + anchor), *self._retime, *unsettled]
        return list(dict.fromkeys(rivals))[:_MOST_RIVALS]

    def record(self, outcomes: Sequence[Outcome]) -> list[Trial]:
        """Store a round, and return its new trials."""
        now, new = time.time(), []
        fresh = sum(o.status != "duplicate" and o.schedule not in self.trials for o in outcomes)
        cost = sum(sum(outcome.spent.values()) for outcome in outcomes) / max(fresh, 1)
        self._retime = [schedule for schedule in self._retime if all(o.schedule != schedule for o in outcomes)]
        with self.store.transaction():
            self.store.add_variant(self.workload.variant)
            for outcome in outcomes:
                if outcome.status == "duplicate":
                    self._note_duplicate(outcome)
                elif outcome.status == "unmeasurable":
                    if not self.is_exhausted:
                        warnings.warn(f"{self.workload.task} is left as it is: {outcome.detail}.", stacklevel=1)
                    self.is_exhausted = True
                elif outcome.status != "abandoned":
                    trial = self._trial(outcome, outcome.status, now, cost)
                    if self.store.add_trial(trial):
                        new.append(trial)
                    if earlier := self.trials.get(outcome.schedule):
                        measurements = earlier.measurements + trial.measurements
                        trial = replace(earlier, status=trial.status, measurements=measurements)
                    self.trials[outcome.schedule] = trial
        self.new_trials += len(new)
        self.standings = self._ranked(list(self.trials))
        return new

    def _trial(self, outcome: Outcome, status: Status, now: float, cost: float) -> Trial:
        timed = () if outcome.seconds is None else (Measurement(outcome.seconds, timing_of(self.workload), now),)
        return Trial(
            task=self.workload.task.id,
            variant=self.workload.variant.id,
            device=self.options.device,
            schedule=outcome.schedule.to_json(),
            status=status,
            code=outcome.code,
            generator=generator_digest(),
            at=now,
            cost_s=cost,
            error=outcome.error,
            detail=outcome.detail,
            measurements=timed,
        )

    def _note_duplicate(self, outcome: Outcome) -> None:
        earlier = self._outdated.pop(outcome.schedule, None)
        if earlier and earlier.code == outcome.code:  # the compiler has changed, but not this kernel
            self.store.confirm(earlier, generator_digest())
            self.trials[outcome.schedule] = replace(earlier, generator=generator_digest())
            self._retime += [outcome.schedule] * (earlier.status == "ok")
        else:
            self._twins[outcome.schedule] = outcome.code
