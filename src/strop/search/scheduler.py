"""Which variant gets the next trials: the one where a second of tuning should save the most latency."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prospect:
    """Where the search of one variant stands."""

    uses: float
    seconds: float  # the best so far
    trials: int
    trial_cost: float  # seconds of tuning

    @property
    def priority(self) -> float:
        return self.uses * self.seconds / (self.trials + 4) ** 1.5 / self.trial_cost
