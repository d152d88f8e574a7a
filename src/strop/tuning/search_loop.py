"""The task scheduler: run rounds of trials, each where a second of tuning should save the most latency."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from strop.compiler.limits import Peaks
from strop.measure.local import Job, LocalDevice
from strop.schedules import Space
from strop.search.outlook import ROUND, Outlook
from strop.search.strategy import Strategy
from strop.tuning.campaign import Campaign
from strop.tuning.results import Stop
from strop.tuning.settings import Settings

_LONG_ROUND = 2.0  # seconds; slow trials come in smaller rounds, so that budgets are kept
_REMATCHES = 2
_GRACE = 1.0  # seconds past the deadline, after which a round is abandoned


class SearchLoop:
    def __init__(self, settings: Settings, device: LocalDevice, make_strategy: Callable[[Space], Strategy]) -> None:
        self.settings, self.device, self._make_strategy = settings, device, make_strategy
        self.campaigns: list[Campaign] = []
        self.statuses: Counter[str] = Counter()
        self.spent: dict[str, float] = dict.fromkeys(("search", "build", "verify", "measure"), 0.0)
        self._strategies: dict[Campaign, Strategy] = {}

    @property
    def trials(self) -> int:
        return self.statuses.total()

    def run(
        self,
        campaigns: Sequence[Campaign],
        peaks: Peaks,
        models: int,
        deadline: float,
        report: Callable[[str, float], None],
    ) -> Stop:
        """`report` gets the task in hand, and the seconds of searching that are left."""
        self.campaigns = list(campaigns)
        if not campaigns or time.monotonic() >= deadline:
            return "time" if campaigns else "exhausted"
        prospects = {campaign: campaign.prospect(peaks) for campaign in campaigns}
        self.device.deadline, began = deadline + _GRACE, time.monotonic()
        while True:
            start = time.monotonic()
            standing = {c: replace(p, untried=0) if self._has_ended(c) else p for c, p in prospects.items()}
            outlook = Outlook(list(standing.values()), sum(p.seconds for p in prospects.values()), models)
            active = {c: p for c, p in zip(prospects, outlook.prospects) if not self._has_ended(c)}
            if self.trials >= self.settings.trials:
                return "trials"
            if not active:
                return "exhausted" if all(campaign.is_exhausted for campaign in campaigns) else "early_stopping"
            worthwhile = outlook.worthwhile_seconds() if self.settings.is_open_ended else math.inf
            ranked = sorted(active, key=lambda campaign: -active[campaign].priority(ROUND))
            rounds = self._first_rounds(ranked, deadline - start)
            if not rounds and not worthwhile:
                return "converged"
            if start >= deadline or not (rounds := rounds or self._later_rounds(ranked, deadline - start)):
                return "time"
            jobs = self._jobs(rounds)
            self.spent["search"] += time.monotonic() - start
            self._play(jobs)
            for _ in range(_REMATCHES):
                if time.monotonic() < deadline:
                    self._play([(campaign, job) for campaign, _ in jobs if (job := campaign.rematch())])
            prospects |= {campaign: campaign.prospect(peaks) for campaign, _ in jobs}
            now = time.monotonic()
            left = min(worthwhile, deadline - now)
            if self.trials:
                left = min(left, (self.settings.trials - self.trials) * (now - began) / self.trials)
            report(str(rounds[0][0].workload.task), max(left, 0))

    def _play(self, jobs: Sequence[tuple[Campaign, Job]]) -> None:
        for (campaign, _), outcomes in zip(jobs, self.device.run([job for _, job in jobs])):
            self.statuses.update(trial.status for trial in campaign.record(outcomes))
            for activity, seconds in (item for outcome in outcomes for item in outcome.spent.items()):
                self.spent[activity] += seconds

    def _has_ended(self, campaign: Campaign) -> bool:
        patience = self.settings.early_stopping
        return campaign.is_exhausted or (patience is not None and campaign.trials_since_gain >= patience)

    def _first_rounds(self, ranked: Sequence[Campaign], seconds: float) -> list[tuple[Campaign, int]]:
        """Every task gets a trial before any gets many, and then every variant; the heaviest first."""
        untried = [campaign for campaign in ranked if not campaign.trials]
        if not untried:
            return []
        tried = {campaign.workload.task for campaign in self.campaigns if campaign.trials}
        firsts = {c.workload.task: c for c in reversed(untried) if c.workload.task not in tried}
        due = [c for c in untried if not firsts or firsts.get(c.workload.task) is c]
        due = [campaign for campaign in due if campaign.trial_cost <= seconds] or due[-1:]
        costs = accumulate(campaign.trial_cost for campaign in due)
        count = max(sum(cost <= _LONG_ROUND / 2 for cost in costs), len(self.device.workers))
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
                rounds.append((campaign, min(max(int(room / cost), 2 if 2 * cost <= seconds else 1), ROUND)))
                room -= rounds[-1][1] * cost
        return rounds

    def _jobs(self, rounds: Sequence[tuple[Campaign, int]]) -> list[tuple[Campaign, Job]]:
        jobs, allowed = [], self.settings.trials - self.trials
        for campaign, count in rounds:
            if campaign not in self._strategies:
                self._strategies[campaign] = self._make_strategy(campaign.space)
            if self.settings.early_stopping:
                count = min(count, self.settings.early_stopping - campaign.trials_since_gain)
            if allowed > 0 and (job := campaign.next_job(self._strategies[campaign], int(min(count, allowed)))):
                jobs.append((campaign, job))
                allowed -= len(job.candidates)
        return jobs
