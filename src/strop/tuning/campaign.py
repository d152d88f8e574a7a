"""The search of one variant: what it has tried, who leads, and what to run next."""

import math
import time
import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, islice, zip_longest

from msgspec.structs import replace

from strop.compiler.build import generator_of
from strop.compiler.limits import Peaks, floor
from strop.compiler.plan import choose, leaders
from strop.compiler.prepare import Options, timing_of
from strop.measure.labs.trials import Job, Outcome
from strop.records import Measurement, Standing, Status, Store, Trial
from strop.templates import Schedule, Space, Workload, default_schedule
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.ledger import Ledger, Shelf
from strop.tuning.search.outlook import Prospect
from strop.tuning.search.strategy import Strategy

_CLOSE = 1.03  # a runner-up within this of the leader is timed again...
_ROUNDS_TO_SETTLE = 4  # ...until it has been in this many rounds
_ROUNDS_TO_LEAD = 3
_MOST_RIVALS = 3
_RECENT = 5  # measurements that say what time to expect of a rival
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
        shelf: Shelf | None = None,
        template: str | None = None,
    ) -> None:
        """`baselines` are what compiling gave before this run, which no result may be slower than.

        With a `template`, only its schedules and the baselines are tried.
        """
        self.workload, self.uses, self.options, self.store = workload, uses, options, store
        self.baselines, self.error_limit = list(baselines), error_limit
        whole = Space(workload, options.exact)
        self.space = (whole.of_template(template) if template else whole).within(error_limit)
        self._template = template
        self._shelf, self._read = shelf or Shelf(), partial(Ledger, whole, options.device, store)
        self._twins: dict[Schedule, str] = {}  # schedules that generate the code of another
        self.pending: set[Schedule] = set()  # candidates of rounds that have not ended
        self._hints: list[Schedule] = []
        self._hinted_at = -1  # trials
        self._floor: float | None = None
        self.new_trials, self.is_exhausted = 0, not self.space.choices
        ledger = self.ledger
        self.summary = ledger.summary(self.baselines)
        # Trials that were timed with weights at another temperature have no standing until they are timed again.
        others = [s for s, t in ledger.trials.items() if all(m.timing != ledger.timing for m in t.measurements)]
        self._retime = list(ledger.ranked(others))[:_MOST_RIVALS]

    @property
    def ledger(self) -> Ledger:
        return self._shelf.get(self, self._read)

    @property
    def standings(self) -> dict[Schedule, Standing]:
        return self.ledger.standings

    @property
    def trials(self) -> int:
        return self.summary.trials

    @property
    def trial_cost(self) -> float:
        """Seconds of tuning that one more trial should take."""
        gpu = self.workload.target.gpu
        guess = _UNKNOWN_TRIAL_COST + 20 * self._expected_seconds + (gpu.compile_seconds if gpu else 0)
        return (guess if self.summary.trial_cost is None else self.summary.trial_cost) + _SEARCH_COST

    @cached_property
    def _estimate(self) -> float:
        return self.space.estimate(default_schedule(self.workload, self.options.exact)) / CYCLES_PER_SECOND

    @property
    def _expected_seconds(self) -> float:
        return self.summary.seconds or self._estimate

    def prospect(self, peaks: Peaks) -> Prospect:
        self._floor = self._floor or floor(self.space if self.space.choices else Space(self.workload), peaks).seconds
        untried = 0 if self.is_exhausted else max(len(self.space) - self.trials - len(self._twins), 0)
        times = self.uses * self._expected_seconds, self.uses * self._floor, self.uses * self._estimate
        return Prospect(*times, self.trials, untried, self.trial_cost, self.summary.trials_since_gain)

    def _find_hints(self) -> list[Schedule]:
        """What deserves a trial before any search: baselines, relatives' leaders, each doubtful template."""
        families: dict[str, list[Trial]] = {"": list(self.ledger.outdated.values())}
        for sibling in self.store.tuned_variants(self.options.device, self.workload.task.id):
            if sibling != self.workload.variant.id:
                families[sibling] = list(self.store.trials(variant=sibling, device=self.options.device))
        best = (
            [schedule for schedule, *_ in leaders(self.space, trials, self.error_limit)] for trials in families.values()
        )
        relatives = [schedule for schedule in chain(*zip_longest(*best)) if schedule][:_HINTS]
        baselines = self.baselines or [choose(self.workload, self.options, self.store).schedule]
        tried = set(map(type, self.ledger.trials))
        doubtful = [t for t in self.space.choices if t not in tried and not t.has_good_estimates()]
        openers = [next(s for s in self.space.promising if type(s) is template) for template in doubtful]
        default = default_schedule(self.workload, self.options.exact)
        others = [s for s in (*relatives, default, *openers) if self._template in (None, s.template)]
        return list(dict.fromkeys([*baselines, *self.space.named, *others]))

    @property
    def untried_named(self) -> list[Schedule]:
        """The schedules with the user's knob values that are still to be tried."""
        return [s for s in self.space.named if s not in self.ledger.trials and s not in self._twins]

    def times(self) -> dict[Schedule, float]:
        """Of every schedule that needs no trial; infinite for those with no standing."""
        by_code = {standing.trial.code: standing.seconds for standing in self.standings.values()}
        codes = {schedule: trial.code for schedule, trial in self.ledger.trials.items()} | self._twins
        return {schedule: by_code.get(code, math.inf) for schedule, code in codes.items()}

    def next_jobs(self, strategy: Strategy, sizes: Sequence[int]) -> list[Job]:
        """Rounds with up to those numbers of new candidates, for as long as the space has any."""
        times, count = self.times(), sum(sizes)
        if self.trials > 2 * self._hinted_at:  # siblings move on too
            self._hints, self._hinted_at = self._find_hints(), self.trials
        candidates = [hint for hint in self._hints if hint not in times and hint not in self.pending][:count]
        if len(candidates) < count:
            strategy.learn(times)
            strategy.pending = frozenset(self.pending)
            candidates = list(dict.fromkeys(candidates + strategy.propose(count)))[:count]
            strategy.seconds.clear()  # it learns them all again in the next round
        self.pending.update(candidates)
        self.is_exhausted |= not self.pending
        known = {trial.code for trial in (*self.ledger.trials.values(), *self.ledger.outdated.values())} - {""}
        rivals, queue = self._rivals(), iter(candidates)
        return [Job(self.workload, group, rivals, known) for size in sizes if (group := list(islice(queue, size)))]

    def rematch(self) -> Job | None:
        """A round with no new candidates, if the fastest so far may only have been lucky."""
        fastest = min(self.standings.values(), key=lambda standing: standing.seconds, default=None)
        if fastest is None or fastest.rounds >= _ROUNDS_TO_LEAD or len(self.standings) < 2:
            return None
        return Job(self.workload, [], self._rivals())

    def repeat(self, outcomes: Sequence[Outcome]) -> Job | None:
        """A disturbed round once more, with nothing new."""
        timed = [outcome.schedule for outcome in outcomes if outcome.seconds and outcome.schedule in self.standings]
        return Job(self.workload, [], timed) if len(timed) > 1 else None

    def recent_times(self, schedule: Schedule) -> list[float]:
        known, timing = self.ledger.trials.get(schedule), timing_of(self.workload)
        return [m.seconds for m in known.measurements if m.timing == timing][-_RECENT:] if known else []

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
        now, new, ledger = time.time(), [], self.ledger
        self.pending.difference_update(outcome.schedule for outcome in outcomes)
        stored = {trial.code for trial in ledger.trials.values()} - {""}
        for outcome in outcomes:  # rounds that overlap cannot know of each other's code
            if outcome.code in stored and outcome.schedule not in ledger.trials:
                outcome.status = "duplicate"
        fresh = sum(o.status != "duplicate" and o.schedule not in ledger.trials for o in outcomes)
        cost = sum(sum(outcome.spent.values()) for outcome in outcomes) / max(fresh, 1)
        self._retime = [schedule for schedule in self._retime if all(o.schedule != schedule for o in outcomes)]
        with self.store.transaction():
            self.store.add_variant(self.workload.variant)
            for outcome in outcomes:
                if outcome.status == "duplicate":
                    self._note_duplicate(outcome, ledger)
                elif outcome.status == "unmeasurable":
                    if not self.is_exhausted:
                        warnings.warn(f"{self.workload.task} is left as it is: {outcome.detail}.", stacklevel=1)
                    self.is_exhausted = True
                elif outcome.status != "abandoned":
                    trial = self._trial(outcome, outcome.status, now, cost)
                    if self.store.add_trial(trial):
                        new.append(trial)
                    if earlier := ledger.trials.get(outcome.schedule):
                        measurements = earlier.measurements + trial.measurements
                        status = trial.status if earlier.status == "ok" else earlier.status
                        trial = replace(earlier, status=status, measurements=measurements)
                    ledger.trials[outcome.schedule] = trial
        self.new_trials += len(new)
        ledger.standings = ledger.ranked(ledger.trials)
        self.summary = ledger.summary(self.baselines)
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
            generator=generator_of(outcome.schedule),
            at=now,
            cost_s=cost,
            error=outcome.error,
            detail=outcome.detail,
            measurements=timed,
        )

    def _note_duplicate(self, outcome: Outcome, ledger: Ledger) -> None:
        earlier = ledger.outdated.pop(outcome.schedule, None)
        if earlier and earlier.code == outcome.code:  # the compiler has changed, but not this kernel
            self.store.confirm(earlier, generator_of(outcome.schedule))
            ledger.trials[outcome.schedule] = replace(earlier, generator=generator_of(outcome.schedule))
            self._retime += [outcome.schedule] * (earlier.status == "ok")
        else:
            self._twins[outcome.schedule] = outcome.code
