"""The search of one variant: what it has tried, who leads, and what to run next."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from msgspec.structs import replace

from strop.compiler.build import generator_digest
from strop.compiler.plan import leaders
from strop.compiler.prepare import Options, timing_of
from strop.measure.local import Job, Outcome
from strop.records import Measurement, Store, Trial, standings
from strop.schedules import Schedule, Space, Workload, default_schedule, schedule_from_json
from strop.search.strategy import Strategy

_CLOSE = 1.04  # a runner-up within this of the leader is timed again until it has had...
_ROUNDS_TO_SETTLE = 3
_HINTS = 2  # leaders taken from each sibling variant, and from an earlier version of the compiler


class Campaign:
    def __init__(
        self,
        workload: Workload,
        uses: int,
        baselines: Sequence[Schedule],
        options: Options,
        store: Store,
        strategy: Callable[[Space], Strategy],
    ) -> None:
        """`baselines` are what compiling gave before this run, which no result may be slower than."""
        self.workload, self.uses, self.options, self.store = workload, uses, options, store
        self.baselines = list(baselines)
        self.space = Space(workload, options.exact)
        self._make_strategy = strategy
        self.trials: dict[Schedule, Trial] = {}  # whose code is what their schedule generates today
        self._outdated: dict[Schedule, Trial] = {}  # whose code may have changed
        for trial in store.trials(variant=workload.variant.id, device=options.device):
            schedule = schedule_from_json(trial.schedule)
            if schedule and self.space.allows(schedule):
                (self.trials if trial.generator == generator_digest() else self._outdated)[schedule] = trial
        self._twins: dict[Schedule, str] = {}  # schedules that generate the code of another
        self._retime: list[Schedule] = []
        self.new_trials, self.spent, self.is_exhausted = 0, 0.0, False
        self._rank()

    @cached_property
    def strategy(self) -> Strategy:
        return self._make_strategy(self.space)

    def _rank(self) -> None:
        schedules = {id(trial): schedule for schedule, trial in self.trials.items()}
        self.standings = {
            schedules[id(s.trial)]: s for s in standings(self.trials.values(), timing_of(self.workload))
        }

    @property
    def seconds(self) -> float | None:
        return next((standing.seconds for standing in self.standings.values()), None)

    @property
    def trials_since_gain(self) -> int:
        """Trials since the first that came within 1% of today's leader."""
        near = [s.trial.at for s in self.standings.values() if s.seconds <= 1.01 * (self.seconds or 0)]
        return sum(trial.at > min(near, default=0) for trial in self.trials.values())

    @property
    def baseline_seconds(self) -> float:
        timed = (
            self.standings[schedule].seconds for schedule in self.baselines if schedule in self.standings
        )
        return next(timed, self.seconds or 0)

    @property
    def trial_cost(self) -> float:
        """Seconds of tuning that one more trial should take."""
        return (
            statistics.median([trial.cost_s for trial in list(self.trials.values())[-15:]] or [0.1]) + 0.005
        )

    @cached_property
    def _hints(self) -> list[Schedule]:
        """What deserves a trial before any search: the baseline, and the leaders of near relatives."""
        families: dict[str, list[Trial]] = {"": list(self._outdated.values())}
        for trial in self.store.trials(task=self.workload.task.id, device=self.options.device):
            if trial.variant != self.workload.variant.id:
                families.setdefault(trial.variant, []).append(trial)
        best = [[schedule for schedule, *_ in leaders(self.space, f)][:_HINTS] for f in families.values()]
        ordered = [schedules[rank] for rank in range(_HINTS) for schedules in best if rank < len(schedules)]
        return [*self.baselines, *ordered[: 2 * _HINTS], default_schedule(self.workload, self.options.exact)]

    def next_job(self, count: int) -> Job | None:
        """A round with up to `count` new candidates, or None if the space is exhausted."""
        seconds = dict.fromkeys((*self.trials, *self._twins), math.inf)
        seconds |= {schedule: standing.seconds for schedule, standing in self.standings.items()}
        by_code = {standing.trial.code: standing.seconds for standing in self.standings.values()}
        seconds |= {schedule: by_code.get(code, math.inf) for schedule, code in self._twins.items()}
        candidates = [schedule for schedule in dict.fromkeys(self._hints) if schedule not in seconds][:count]
        if len(candidates) < count:
            self.strategy.learn(seconds)
            candidates = list(dict.fromkeys(candidates + self.strategy.propose(count)))[:count]
        if not candidates:
            self.is_exhausted = True
            return None
        known = {trial.code for trial in (*self.trials.values(), *self._outdated.values())}
        return Job(self.workload, candidates, self._rivals(), known - {""})

    def _rivals(self) -> list[Schedule]:
        ranked, timing = list(self.standings.items()), timing_of(self.workload)
        if not ranked:
            return self._retime[:2]
        # Trials timed only with weights at another temperature have no standing until they are timed at this one.
        others = standings(
            (t for t in self.trials.values() if all(m.timing != timing for m in t.measurements)), timing
        )
        untimed = [s for other in others[:2] for s, trial in self.trials.items() if trial is other.trial]
        untimed *= len(ranked) < 8 or not any(m.timing == timing for m in ranked[0][1].trial.measurements)
        unsettled = [
            schedule
            for schedule, standing in ranked[1:4]
            if standing.rounds < _ROUNDS_TO_SETTLE and standing.seconds < _CLOSE * ranked[0][1].seconds
        ]
        anchor = max(ranked[:2], key=lambda item: item[1].rounds)[0]  # ties this round to the earlier ones
        return list(dict.fromkeys([ranked[0][0], anchor, *self._retime, *untimed, *unsettled]))[:3]

    def record(self, outcomes: Sequence[Outcome]) -> list[Trial]:
        """Store a round, and return its new trials."""
        now, new = time.time(), []
        self._retime.clear()
        with self.store.transaction():
            self.store.add_variant(self.workload.variant)
            for outcome in outcomes:
                self.spent += sum(outcome.spent.values())
                if outcome.status == "duplicate":
                    self._note_duplicate(outcome)
                elif outcome.status != "abandoned":
                    trial = self._trial(outcome, now)
                    if self.store.add_trial(trial):
                        new.append(trial)
                    if earlier := self.trials.get(outcome.schedule):
                        measurements = earlier.measurements + trial.measurements
                        trial = replace(earlier, status=trial.status, measurements=measurements)
                    self.trials[outcome.schedule] = trial
        self.new_trials += len(new)
        self._rank()
        return new

    def _trial(self, outcome: Outcome, now: float) -> Trial:
        assert outcome.status not in ("duplicate", "abandoned")
        timed = (
            () if outcome.seconds is None else (Measurement(outcome.seconds, timing_of(self.workload), now),)
        )
        return Trial(
            task=self.workload.task.id,
            variant=self.workload.variant.id,
            device=self.options.device,
            schedule=outcome.schedule.to_json(),
            status=outcome.status,
            code=outcome.code,
            generator=generator_digest(),
            at=now,
            cost_s=sum(outcome.spent.values()),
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
