"""The task scheduler: run rounds of trials, each where a second of tuning should save the most latency."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from strop.compiler.limits import Peaks
from strop.errors import StropError
from strop.measure.labs.lab import Lab
from strop.measure.labs.trials import Job, Outcome
from strop.templates import Space
from strop.templates.space import needs_trial
from strop.tuning.campaign import Campaign
from strop.tuning.noise import NoiseWatch
from strop.tuning.results import Stop
from strop.tuning.search.outlook import ROUND, Outlook, Prospect
from strop.tuning.search.strategy import Strategy
from strop.tuning.settings import Settings

_LONG_ROUND = 2.0  # seconds; slow trials come in smaller rounds, so that budgets are kept
_REMATCHES = 2
_GRACE = 1.0  # seconds past the deadline, after which a round is abandoned


class _Flight(NamedTuple):
    campaign: Campaign
    rematches: int  # that may still follow it


class SearchLoop:
    """A lab that streams gets new rounds whenever some have ended. Any other gets a batch when all have."""

    def __init__(self, settings: Settings, lab: Lab, make_strategy: Callable[[Space], Strategy]) -> None:
        self.settings, self.lab, self._make_strategy = settings, lab, make_strategy
        self.campaigns: list[Campaign] = []
        self.statuses: Counter[str] = Counter()
        self.watch = NoiseWatch()
        self._last_trial = settings.trials
        self._strategies: dict[Campaign, Strategy] = {}
        self._flights: dict[Job, _Flight] = {}
        self._drained: set[Campaign] = set()  # that have nothing to propose until one of their rounds ends
        self._failure: StropError | None = None
        self._worthwhile = math.inf  # seconds of searching
        self._searched = self._elapsed = 0.0
        self._load: dict[str, float] = dict.fromkeys(("build", "verify", "measure"), 0.0)

    @property
    def trials(self) -> int:
        return self.statuses.total()

    @property
    def spent(self) -> dict[str, float]:
        """Seconds that add up to the time taken. The wait for the lab is shared out by how busy each part was."""
        scale = max(self._elapsed - self._searched, 0) / max(sum(self._load.values()), 1e-9)
        return {"search": self._searched} | {activity: load * scale for activity, load in self._load.items()}

    def run(
        self,
        campaigns: Sequence[Campaign],
        peaks: Peaks,
        models: int,
        deadline: float,
        report: Callable[[str, float], None],
        most_trials: float = math.inf,
    ) -> Stop:
        """`report` gets the task in hand, and the seconds of searching that are left."""
        if self._failure:  # rounds from before it are unaccounted for
            raise self._failure
        self.campaigns, self._last_trial = list(campaigns), min(self.settings.trials, self.trials + most_trials)
        if not campaigns or time.monotonic() >= deadline:
            return "time" if campaigns else "exhausted"
        try:
            return self._play(peaks, models, deadline, report)
        except StropError as error:
            self._failure = error
            raise

    def _play(self, peaks: Peaks, models: int, deadline: float, report: Callable[[str, float], None]) -> Stop:
        prospects = {campaign: campaign.prospect(peaks) for campaign in self.campaigns}
        self.lab.deadline, began = deadline + _GRACE, time.monotonic()
        trials_before, clock_before = self.trials, self.lab.lock.clock()
        while True:
            with self.lab.lock.shared(deadline), self._searching():
                stop = self._launch(prospects, models, deadline)
            if stop and not self._flights:
                self._elapsed += self.lab.lock.clock() - clock_before
                return stop
            if not self._flights:  # the chosen campaigns turned out to be exhausted
                continue
            played = self._collect(deadline)
            with self._searching():
                prospects |= {campaign: campaign.prospect(peaks) for campaign in dict.fromkeys(played)}
            now = time.monotonic()
            left = min(self._worthwhile / self.lab.width("measure"), deadline - now)
            if made := self.trials - trials_before:
                left = min(left, (self.settings.trials - self.trials) * (now - began) / made)
            report(str(played[0].workload.task), max(left, 0))

    @contextmanager
    def _searching(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._searched += time.monotonic() - start

    def _launch(self, prospects: Mapping[Campaign, Prospect], models: int, deadline: float) -> Stop | None:
        """Submit the most promising rounds, or say why there are none."""
        if self._allowance <= 0:
            return "trials"
        seconds = deadline - time.monotonic()
        ended = set(filter(self._has_ended, prospects))
        standing = [replace(prospect, untried=0) if c in ended else prospect for c, prospect in prospects.items()]
        outlook = Outlook(standing, sum(prospect.seconds for prospect in standing), models)
        active = {c: prospect for c, prospect in zip(prospects, outlook.prospects) if c not in ended}
        if not active:
            return "exhausted" if all(campaign.is_exhausted for campaign in prospects) else "early_stopping"
        self._worthwhile = outlook.worthwhile_seconds() if self.settings.is_open_ended else math.inf
        ranked = sorted(active, key=lambda campaign: -active[campaign].priority(ROUND))
        rounds = self._named_rounds(ranked) or self._first_rounds(ranked, seconds)
        if not rounds and not self._worthwhile:
            return "converged"
        if not rounds:
            rounds = self._streamed_rounds(active, seconds) if self.lab.streams else self._later_rounds(ranked, seconds)
        if seconds <= 0 or not rounds:
            return "time"
        self._submit(rounds, deadline)
        return None

    @property
    def _allowance(self) -> float:
        return self._last_trial - self.trials - sum(len(job.candidates) for job in self._flights)

    def _submit(self, rounds: Sequence[tuple[Campaign, int]], deadline: float) -> None:
        for campaign in dict(rounds):
            if self._flights and self.lab.streams and time.monotonic() >= deadline:
                break  # choosing for a large lab takes long
            room, sizes = self._allowance, []
            if self.settings.early_stopping:
                fruitless = campaign.summary.trials_since_gain + len(campaign.pending)
                room = min(room, self.settings.early_stopping - fruitless)
            for size in (size for other, size in rounds if other is campaign):
                sizes.append(int(min(size, max(room, 0))))
                room -= size
            if campaign not in self._strategies:
                self._strategies[campaign] = self._make_strategy(campaign.space)
            jobs = campaign.next_jobs(self._strategies[campaign], sizes) if any(sizes) else []
            if len(jobs) < len(sizes) and campaign.pending:
                self._drained.add(campaign)
            for job in jobs:
                self._flights[job] = _Flight(campaign, _REMATCHES)
                self.lab.submit(job)

    def _collect(self, deadline: float) -> list[Campaign]:
        """Store rounds as they end, until the lab has room for more."""
        played: list[Campaign] = []
        while not played or len(self._flights) >= (self.lab.capacity if self.lab.streams else 1):
            for job, outcomes in self.lab.collect():
                with self._searching():
                    played.append(self._land(job, outcomes, deadline))
        return played

    def _land(self, job: Job, outcomes: Sequence[Outcome], deadline: float) -> Campaign:
        campaign, rematches = self._flights.pop(job)
        self._drained.discard(campaign)
        is_disturbed = self.watch.is_disturbed(
            (outcome.seconds, campaign.recent_times(outcome.schedule)) for outcome in outcomes if outcome.seconds
        )
        self.statuses.update(trial.status for trial in campaign.record(outcomes))
        for activity, seconds in (item for outcome in outcomes for item in outcome.spent.items()):
            self._load[activity] += seconds / self.lab.width(activity)
        is_last = all(flight.campaign is not campaign for flight in self._flights.values())
        if not rematches or time.monotonic() >= deadline:
            return campaign
        rematch = campaign.repeat(outcomes) if is_disturbed and job.candidates else None
        if not (rematch and self.watch.grants_repeat()):
            rematch = campaign.rematch() if is_last else None
        if rematch:
            self._flights[rematch] = _Flight(campaign, rematches - 1)
            self.lab.submit(rematch)
        return campaign

    def _has_ended(self, campaign: Campaign) -> bool:
        patience = self.settings.early_stopping
        return campaign.is_exhausted or (patience is not None and campaign.summary.trials_since_gain >= patience)

    def _named_rounds(self, ranked: Sequence[Campaign]) -> list[tuple[Campaign, int]]:
        """The knob values that the user named come before everything else, each beside its baseline."""
        due = [campaign for campaign in ranked if campaign.untried_named and not campaign.pending]
        return [(campaign, min(len(campaign.untried_named) + 1, ROUND)) for campaign in due[:1]]

    def _first_rounds(self, ranked: Sequence[Campaign], seconds: float) -> list[tuple[Campaign, int]]:
        """Every task gets a trial before any gets many, and then every variant.

        The heaviest go first, after those that a strict compilation wants.
        """
        untried = [campaign for campaign in ranked if not campaign.trials and not campaign.pending]
        if not untried:
            return []
        untried = [campaign for campaign in untried if needs_trial(campaign.workload.variant)] or untried
        tried = {campaign.workload.task for campaign in self.campaigns if campaign.trials or campaign.pending}
        firsts = {c.workload.task: c for c in reversed(untried) if c.workload.task not in tried}
        due = [c for c in untried if not firsts or firsts.get(c.workload.task) is c]
        due = [campaign for campaign in due if campaign.trial_cost <= seconds] or due[-1:]
        costs = accumulate(campaign.trial_cost for campaign in due)
        count = max(sum(cost <= _LONG_ROUND / 2 for cost in costs), self.lab.capacity)
        if self.lab.streams:
            count = self.lab.capacity - len(self._flights)
        return [(campaign, 1) for campaign in due[:count]]

    def _later_rounds(self, ranked: Sequence[Campaign], seconds: float) -> list[tuple[Campaign, int]]:
        """Two rounds at once, where trials are quick, leave the builders less time idle."""
        rounds: list[tuple[Campaign, int]] = []
        room = min(seconds, _LONG_ROUND)
        for campaign in ranked:
            cost = campaign.trial_cost
            if rounds and (len(rounds) == 2 or ROUND * cost > room):
                break
            if cost <= seconds:
                rounds.append((campaign, _round_size(cost, room, seconds)))
                room -= rounds[-1][1] * cost
        return rounds

    def _streamed_rounds(self, active: Mapping[Campaign, Prospect], seconds: float) -> list[tuple[Campaign, int]]:
        """Enough to fill the lab. A campaign competes as it should stand once its rounds under way have ended.

        Its first trial is awaited, since that is the rival which ties the later rounds together.
        """
        ahead = {
            campaign: prospect.after(len(campaign.pending))
            for campaign, prospect in active.items()
            if campaign.trials and campaign not in self._drained and prospect.trial_cost <= seconds
        }
        priorities = {campaign: prospect.priority(ROUND) for campaign, prospect in ahead.items()}
        rounds: list[tuple[Campaign, int]] = []
        while ahead and len(rounds) + len(self._flights) < self.lab.capacity:
            campaign = max(priorities, key=priorities.__getitem__)
            size = _round_size(ahead[campaign].trial_cost, min(seconds, _LONG_ROUND), seconds)
            rounds.append((campaign, size))
            ahead[campaign] = ahead[campaign].after(size)
            priorities[campaign] = ahead[campaign].priority(ROUND)
        return rounds


def _round_size(cost: float, room: float, seconds_left: float) -> int:
    return min(max(int(room / cost), 2 if 2 * cost <= seconds_left else 1), ROUND)
