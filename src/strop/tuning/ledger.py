"""A variant's trials in memory. The database has them all, so only those in use need to be here."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from strop.compiler.build import generator_of
from strop.compiler.prepare import timing_of
from strop.records import Standing, Store, Trial, standings
from strop.records.types import is_mistimed
from strop.targets import Device
from strop.templates import Schedule, Space

_MOST_HELD = 4000  # trials of 1.5 KB each; a run of a few minutes reads none twice
_LEAST_LEDGERS = 3  # however long: two take turns in each batch of rounds


class Ledger:
    def __init__(self, space: Space, device: Device, store: Store) -> None:
        self.timing = timing_of(space.workload)
        self._flops = space.workload.task.flops
        self.trials: dict[Schedule, Trial] = {}  # whose code is what their schedule generates today
        self.outdated: dict[Schedule, Trial] = {}  # whose code may have changed
        for trial in store.trials(variant=space.workload.variant.id, device=device):
            if is_mistimed(trial, self._flops):  # its schedule counts as untried
                continue
            if schedule := space.parse(trial.schedule):
                (self.trials if trial.generator == generator_of(schedule) else self.outdated)[schedule] = trial
        self.standings = self.ranked(self.trials)

    def __len__(self) -> int:
        return len(self.trials) + len(self.outdated)

    def ranked(self, schedules: Iterable[Schedule]) -> dict[Schedule, Standing]:
        by_trial = {id(self.trials[schedule]): schedule for schedule in schedules}
        ranked = standings((self.trials[schedule] for schedule in by_trial.values()), self.timing, self._flops)
        return {by_trial[id(standing.trial)]: standing for standing in ranked}

    def summary(self, baselines: Iterable[Schedule]) -> "Summary":
        seconds = next((standing.seconds for standing in self.standings.values()), None)
        baseline = next((self.standings[s].seconds for s in baselines if s in self.standings), seconds or 0)
        near = [s.trial.at for s in self.standings.values() if s.seconds <= 1.01 * (seconds or 0)]
        first, trials = min(near, default=0), list(self.trials.values())
        costs = [trial.cost_s for trial in trials[1:][-16:]]  # the first also paid for the reference output
        cost = sum(costs) / len(costs) if costs else None
        failed = frozenset(schedule for schedule, trial in self.trials.items() if trial.status != "ok")
        return Summary(len(trials), seconds, baseline, sum(trial.at > first for trial in trials), cost, failed)


class Summary(NamedTuple):
    """What is asked of every variant in turn, which would otherwise read each ledger again."""

    trials: int
    seconds: float | None  # of the leader
    baseline_seconds: float
    trials_since_gain: int  # since the first that came within 1% of the leader
    trial_cost: float | None
    failed: frozenset[Schedule]


class Shelf:
    """The ledgers that were used last."""

    def __init__(self) -> None:
        self._ledgers: dict[Hashable, Ledger] = {}

    def get(self, owner: Hashable, read: Callable[[], Ledger]) -> Ledger:
        ledger = self._ledgers.pop(owner) if owner in self._ledgers else read()
        held = len(ledger) + sum(map(len, self._ledgers.values()))
        while held > _MOST_HELD and len(self._ledgers) >= _LEAST_LEDGERS:
            held -= len(self._ledgers.pop(next(iter(self._ledgers))))
        self._ledgers[owner] = ledger
        return ledger
