"""One variant's trials on one device, in memory."""

from collections.abc import Iterable

from msgspec.structs import replace

from strop.codegen.space import Space
from strop.compiler.build import generator_of
from strop.compiler.judging import standings_of, weighted_seconds
from strop.compiler.options import timing_of
from strop.records import RecordStore, Standing, Trial, standings
from strop.records.types import is_mistimed, rounds_of
from strop.targets import Device
from strop.templates import Schedule


class History:
    """It is read from the database, and then kept equal to it."""

    def __init__(self, space: Space, device: Device, store: RecordStore) -> None:
        self.timing = timing_of(space.workload)
        self._workload = space.workload
        self.trials: dict[Schedule, Trial] = {}
        self.outdated: dict[Schedule, Trial] = {}  # made by another version of the compiler, so their code may differ
        for trial in store.trials(variant=space.workload.variant.id, device=device):
            schedule = space.parse(trial.schedule)
            if schedule is None or is_mistimed(trial, space.workload.least_flops):  # then it counts as untried
                continue
            if trial.generator == generator_of(schedule):
                self.trials[schedule] = trial
            else:
                self.outdated[schedule] = trial
        self.standings = self.ranked(self.trials)  # of the verified trials, the leader first

    def __len__(self) -> int:
        return len(self.trials) + len(self.outdated)

    def ranked(self, schedules: Iterable[Schedule]) -> dict[Schedule, Standing]:
        by_trial = {id(self.trials[schedule]): schedule for schedule in schedules}
        trials = [self.trials[schedule] for schedule in by_trial.values()]
        return {by_trial[id(standing.trial)]: standing for standing in standings_of(self._workload, trials)}

    def seconds_by_size(self) -> dict[Schedule, list[float]]:
        """Return the time at each expected size, of the schedules that were timed at all of them; the leader first."""
        trials = [self.trials[schedule] for schedule in self.standings]
        columns = [
            {id(standing.trial): standing.seconds for standing in standings(trials, self.timing, sizes=values)}
            for values in self._workload.sizes
        ]
        return {
            schedule: [column[id(trial)] for column in columns]
            for schedule, trial in zip(self.standings, trials)
            if all(id(trial) in column for column in columns)
        }

    def add(self, schedule: Schedule, trial: Trial) -> None:
        """A known trial gains the new measurements, and stays failed once it has failed."""
        earlier = self.trials.get(schedule)
        if earlier:
            status = trial.status if earlier.status == "ok" else earlier.status
            trial = replace(earlier, status=status, measurements=earlier.measurements + trial.measurements)
        self.trials[schedule] = trial

    def times_of(self, schedule: Schedule) -> list[float]:
        """Return a schedule's time in each round that had this timing and these sizes, the oldest first."""
        measurements = self.trials[schedule].measurements if schedule in self.trials else ()
        rounds = [by_size for (_, timing), by_size in rounds_of(measurements).items() if timing == self.timing]
        return list(filter(None, (weighted_seconds(self._workload, by_size) for by_size in rounds)))
