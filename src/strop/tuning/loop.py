"""The one loop that shares out a budget: fill the lab with rounds, wait for some, store them, and repeat."""

import heapq
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from strop.codegen.space import Space
from strop.compiler.limits import Peaks
from strop.errors import StropError
from strop.graph.task import Task
from strop.measure.labs.lab import Lab
from strop.measure.trial import ACTIVITIES, Outcome, Round
from strop.templates import Schedule, Workload
from strop.tuning.gain import ROUND, GainForecast
from strop.tuning.noise import NoiseWatch
from strop.tuning.results import Stop
from strop.tuning.settings import Settings
from strop.tuning.strategies.strategy import Strategy
from strop.tuning.variant_search import VariantSearch

_LONG_ROUND = 2.0  # seconds; slow trials come in smaller rounds, so that budgets are kept
_BOOKED_SHARE = 0.8  # of the time left. Costs are uncertain, and what is under way at the deadline is lost
_GRACE = 1.0  # seconds past the deadline, after which a round is abandoned

# The constants of `priority`. `benchmarks/replay.py` judges them.
_HEAD_START = 5  # in trials, times a logarithm: a variant that promises twice as much is 3.5 trials ahead
_LEAST_SCATTER = 0.02
_UNKNOWN_SCATTER = 0.1  # added before the second trial, and less with each


def priority(seconds: float, scatter: float, trials: int, trial_cost: float, usual_cost: float) -> float:
    """Return how soon a variant should have its next round. The highest goes first.

    A variant promises more if the models spend more `seconds` in it, if its trials are cheap, and if its times
    scatter around their estimates, for then the search needs longer to find the best. What promises more gets a head
    start in tuning time. So a short budget goes to the heavy variants, and a long one reaches them all.
    """
    doubt = max(scatter, _LEAST_SCATTER) + _UNKNOWN_SCATTER / max(trials, 1)
    promise = seconds * doubt**2 / trial_cost
    head_start = _HEAD_START * usual_cost * math.log(promise)
    return head_start - trials * trial_cost


class TrialLoop:
    def __init__(self, settings: Settings, lab: Lab, make_strategy: Callable[[Space], Strategy]) -> None:
        self.statuses: Counter[str] = Counter()  # of the new trials
        self.noise = NoiseWatch()
        self._settings = settings
        self._lab = lab
        self._make_strategy = make_strategy
        self._peaks: Peaks | None = None
        self._models = 1
        self._failure: StropError | None = None
        self._strategies: dict[VariantSearch, Strategy] = {}
        self._under_way: dict[Round, VariantSearch] = {}
        self._worthwhile_seconds = math.inf  # of more searching
        self._elapsed = 0.0
        self._own_seconds = 0.0  # of those, in choosing and storing rounds
        self._lab_seconds: dict[str, float] = dict.fromkeys(ACTIVITIES, 0.0)

    def stop_when_converged(self, peaks: Peaks, models: int) -> None:
        """For a run with no budget: end each search when more of its trials would not pay."""
        self._peaks = peaks
        self._models = models

    @property
    def trials(self) -> int:
        return self.statuses.total()

    @property
    def spent(self) -> dict[str, float]:
        """Seconds that add up to the time taken. The wait for the lab is shared out by how busy each part was."""
        waited = max(self._elapsed - self._own_seconds, 0)
        busy = sum(self._lab_seconds.values()) or 1
        shares = {activity: waited * seconds / busy for activity, seconds in self._lab_seconds.items()}
        return {"search": self._own_seconds, **shares}

    def run(
        self,
        searches: Sequence[VariantSearch],
        deadline: float,
        most_trials: float,
        report: Callable[[Workload, float], None],
    ) -> Stop:
        """Make trials until the deadline, or `most_trials` more, and return why it stopped.

        `report` is given the workload in hand, and the seconds of searching that are left.
        """
        if self._failure:  # rounds were lost with it, so they must not be waited for, even if the caller carried on
            raise self._failure
        try:
            return self._run(searches, deadline, min(self._settings.trials, self.trials + most_trials), report)
        except StropError as error:
            self._failure = error
            raise

    def _run(
        self,
        searches: Sequence[VariantSearch],
        deadline: float,
        last_trial: float,
        report: Callable[[Workload, float], None],
    ) -> Stop:
        trials_before = self.trials
        start = self._lab.lock.clock()
        while True:
            with self._lab.lock.shared(deadline), self._own_work():
                self._fill_lab(searches, deadline, last_trial)
            if not self._under_way:
                self._elapsed += self._lab.lock.clock() - start
                return self._why_stopped(searches, last_trial)
            for round in self._lab.collect():
                with self._own_work():
                    self._record(round)
            seconds_a_trial = (self._lab.lock.clock() - start) / max(self.trials - trials_before, 1)
            report(round.workload, self._seconds_left(deadline, seconds_a_trial))

    def verify(self, schedules: Mapping[VariantSearch, Schedule], deadline: float) -> set[VariantSearch]:
        """Give each of these schedules a trial, unless it has one. Return the searches of those that have not passed.

        This goes on when the budget of trials is spent, but then stores only failures.
        """
        known = {search: search.history.trials.get(schedule) for search, schedule in schedules.items()}
        passed = {search for search, trial in known.items() if trial and trial.status == "ok"}
        waiting = [search for search, trial in known.items() if not trial]
        built = self._lab.build({search.workload.variant: schedules[search] for search in waiting})
        start = self._lab.lock.clock()
        try:
            while waiting or self._under_way:
                while waiting and len(self._under_way) < self._lab.capacity:
                    search = waiting.pop()
                    code = built[search.workload.variant]
                    outcome = Outcome(schedules[search], built=code, digest=code.digest)
                    round = Round(search.workload, [outcome], self._settings.timer, deadline=deadline)
                    self._under_way[round] = search
                    self._lab.submit(round)
                for round in self._lab.collect():
                    (outcome,) = round.outcomes
                    if outcome.status == "ok":
                        passed.add(self._under_way[round])
                    if outcome.status == "ok" and self.trials >= self._settings.trials:
                        del self._under_way[round]
                    else:
                        self._record(round)
        except StropError as error:
            self._failure = error
            raise
        self._elapsed += self._lab.lock.clock() - start
        return schedules.keys() - passed

    def _active(self, searches: Sequence[VariantSearch]) -> list[VariantSearch]:
        """Return the searches that should go on."""
        active = [search for search in searches if not self._has_ended(search)]
        if self._peaks is None or not active:
            return active
        states = [search.state(self._peaks) for search in searches]
        forecast = GainForecast(states, sum(state.seconds for state in states), self._models)
        self._worthwhile_seconds = forecast.worthwhile_seconds() / self._lab.parallelism("measure")
        paying = {search for search, state in zip(searches, forecast.states) if forecast.is_worthwhile(state)}
        return [search for search in active if search in paying or search.trials <= ROUND or search.untried_named]

    def _has_ended(self, search: VariantSearch) -> bool:
        patience = self._settings.early_stopping
        return search.is_exhausted or (patience is not None and search.trials_since_gain >= patience)

    def _fill_lab(self, searches: Sequence[VariantSearch], deadline: float, last_trial: float) -> None:
        """Submit a round of the most urgent search, for as long as the lab and the budget have room."""
        active = self._active(searches)
        if not active:
            return
        usual_cost = statistics.fmean(search.trial_cost for search in active)
        tried = {search.workload.task for search in searches if search.trials or search.pending}
        queue = [(_place(search, tried, usual_cost), number) for number, search in enumerate(active)]
        heapq.heapify(queue)
        while queue and len(self._under_way) < self._lab.capacity:
            allowance = last_trial - self.trials - self._pending
            if allowance <= 0 or time.monotonic() >= deadline:
                return
            place, number = heapq.heappop(queue)
            search = active[number]
            # If a sibling has been started since it joined the queue, its place has changed, and it queues again.
            if place == _place(search, tried, usual_cost):
                size = int(min(self._round_size(search, deadline), allowance))
                if size <= 0 or not self._submit(search, size, deadline):
                    continue
                tried.add(search.workload.task)
            heapq.heappush(queue, (_place(search, tried, usual_cost), number))
        # The cost of a first trial is only a guess. So a run attempts one, even if none seems to fit.
        untried = [search for search in active if not search.trials and not search.is_exhausted]
        if untried and not self._under_way and not self.trials:
            self._submit(min(untried, key=lambda search: search.trial_cost), 1, deadline)

    @property
    def _pending(self) -> int:
        return sum(len(search.pending) for search in set(self._under_way.values()))

    def _round_size(self, search: VariantSearch, deadline: float) -> int:
        """Return how many candidates a search may start now."""
        seconds = deadline - time.monotonic()
        if self._under_way:
            booked = sum(len(other.pending) * other.trial_cost for other in set(self._under_way.values()))
            seconds = _BOOKED_SHARE * seconds - booked / self._lab.parallelism("measure")
        within_budget = seconds / search.trial_cost
        within_long_round = max(_LONG_ROUND / search.trial_cost, 2)
        size = min(ROUND, within_budget, within_long_round)
        if search.untried_named and not search.pending:
            return int(min(size, len(search.untried_named) + 1))  # with the baseline
        if not search.trials:  # its first trial is the control of the next round, which must wait for it
            return 0 if search.pending else int(min(size, 1))
        if self._settings.early_stopping:
            size = min(size, self._settings.early_stopping - search.trials_since_gain - len(search.pending))
        return int(size)

    def _submit(self, search: VariantSearch, size: int, deadline: float) -> bool:
        """Return False if the search has nothing to propose."""
        if search not in self._strategies:
            self._strategies[search] = self._make_strategy(search.space)
        candidates = search.next_candidates(self._strategies[search], size)
        if not candidates:
            return False
        outcomes = [Outcome(schedule) for schedule in candidates]
        outcomes += [Outcome(schedule, is_control=True) for schedule in search.controls()]
        known = search.known_digests(candidates)
        round = Round(search.workload, outcomes, self._settings.timer, known, deadline + _GRACE)
        self._under_way[round] = search
        self._lab.submit(round)
        return True

    def _record(self, round: Round) -> None:
        search = self._under_way.pop(round)
        self.noise.note(round.outcomes, search.history)
        new_trials = search.record(round.outcomes)
        self.statuses.update(trial.status for trial in new_trials)
        for outcome in round.outcomes:
            for activity, seconds in outcome.spent.items():
                self._lab_seconds[activity] += seconds / self._lab.parallelism(activity)

    def _why_stopped(self, searches: Sequence[VariantSearch], last_trial: float) -> Stop:
        if searches and self.trials >= last_trial:
            return "trials"
        if all(search.is_exhausted for search in searches):
            return "exhausted"
        if all(self._has_ended(search) for search in searches):
            return "early_stopping"
        return "converged" if self._peaks else "time"

    def _seconds_left(self, deadline: float, seconds_a_trial: float) -> float:
        by_trials = (self._settings.trials - self.trials) * seconds_a_trial
        return max(min(deadline - time.monotonic(), by_trials, self._worthwhile_seconds), 0)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._own_seconds += time.monotonic() - start


def _place(search: VariantSearch, tried: set[Task], usual_cost: float) -> tuple[float, ...]:
    """Return what orders the queue, the least first.

    The user's knob values come first. Then every task gets a trial, and every variant, before any gets many.
    """
    trials = search.trials + len(search.pending)
    has_named_values = bool(search.untried_named) and not search.pending
    is_missed = trials == 0 and search.needs_trial  # by a strict compilation
    return (
        not has_named_values,
        not is_missed,
        trials > 0,
        search.workload.task in tried,
        -priority(search.uses * search.seconds, search.scatter, trials, search.trial_cost, usual_cost),
    )
