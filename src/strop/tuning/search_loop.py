"""Run rounds of trials until the budget is spent, each where it should gain the most."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

from strop.measure.local import Job, LocalDevice
from strop.search.scheduler import Prospect
from strop.tuning.campaign import Campaign

_ROUND = 4  # candidates that are timed together with the leader
_LONG_ROUND = 2.0  # seconds; slow trials come in smaller rounds, so that budgets are kept


class SearchLoop:
    def __init__(
        self, campaigns: Sequence[Campaign], device: LocalDevice, report: Callable[[str], None]
    ) -> None:
        self.campaigns, self.device, self.report = campaigns, device, report
        self.statuses: Counter[str] = Counter()
        self.spent: Counter[str] = Counter()

    @property
    def trials(self) -> int:
        return self.statuses.total()

    def run(
        self, deadline: Callable[[], float], most_trials: float
    ) -> Literal["time", "trials", "exhausted"]:
        while True:
            start, left = time.monotonic(), deadline() - time.monotonic()
            if self.trials >= most_trials:
                return "trials"
            active = [campaign for campaign in self.campaigns if not campaign.is_exhausted]
            if not active:
                return "exhausted"
            rounds = self._next_rounds(active, left, int(min(most_trials - self.trials, _ROUND)))
            if not rounds:
                return "time"
            jobs = [(campaign, job) for campaign, count in rounds if (job := campaign.next_job(count))]
            self.spent["search"] += time.monotonic() - start
            self.device.deadline = deadline() + 1
            self._run(jobs)

    def _next_rounds(
        self, active: Sequence[Campaign], seconds: float, trials: int
    ) -> list[tuple[Campaign, int]]:
        if seconds <= 0:
            return []
        # Every task gets a trial before any gets many, and then every variant; the heaviest first.
        tried = {campaign.workload.task for campaign in self.campaigns if campaign.trials}
        if untried := [campaign for campaign in active if not campaign.trials]:
            untried.sort(key=lambda c: -c.uses * c.workload.task.flops)
            firsts = {c.workload.task: c for c in reversed(untried) if c.workload.task not in tried}
            return [(c, 1) for c in untried if not firsts or firsts.get(c.workload.task) is c][:trials]
        affordable = [campaign for campaign in active if campaign.trial_cost <= seconds]
        if not affordable:
            return []
        chosen = max(affordable, key=lambda campaign: _prospect(campaign).priority)
        fitting = int(min(seconds, _LONG_ROUND) / chosen.trial_cost)
        return [(chosen, min(trials, max(fitting, 2 if 2 * chosen.trial_cost <= seconds else 1)))]

    def _run(self, jobs: Sequence[tuple[Campaign, Job]]) -> None:
        for (campaign, _), outcomes in zip(jobs, self.device.run([job for _, job in jobs])):
            self.statuses.update(trial.status for trial in campaign.record(outcomes))
            for outcome in outcomes:
                self.spent.update(outcome.spent)
            self.report(str(campaign.workload.task))


def _prospect(campaign: Campaign) -> Prospect:
    return Prospect(campaign.uses, campaign.seconds or math.inf, len(campaign.trials), campaign.trial_cost)
