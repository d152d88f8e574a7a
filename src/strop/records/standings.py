"""Rank one variant's trials although the machine's speed drifted while they were timed.

Candidates are timed in rounds, interleaved with the leader. Each measurement is taken to be its
trial's true time multiplied by its round's slowness, and the trials that appear in several rounds
tell the two apart.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from strop.records.types import Timing, Trial

_DOUBT = 0.015  # a trial with one measurement must lead by this share, since luck may have helped it
_ITERATIONS = 30


class Standing(NamedTuple):
    trial: Trial
    seconds: float  # on a quiet machine
    rounds: int


def standings(trials: Iterable[Trial], timing: Timing) -> list[Standing]:
    """The verified trials that were timed in that way, or failing that in the other; the fastest first."""
    passed = [trial for trial in trials if trial.status == "ok"]
    every = [(number, m) for number, trial in enumerate(passed) for m in trial.measurements]
    chosen = [entry for entry in every if entry[1].timing == timing] or every
    if not chosen:
        return []
    numbers, trial_of = np.unique([number for number, _ in chosen], return_inverse=True)
    round_of = np.unique([m.at for _, m in chosen], return_inverse=True)[1]
    times = np.log([m.seconds for _, m in chosen])
    counts = np.bincount(trial_of)
    links = (counts[trial_of] > 1).astype(float)
    evidence = np.bincount(round_of, links)
    slowness = np.zeros(len(evidence))
    for _ in range(_ITERATIONS if links.any() else 0):
        true = np.bincount(trial_of, times - slowness[round_of]) / counts
        slowness = np.bincount(round_of, links * (times - true[trial_of])) / (evidence + 0.05)
    if links.any():
        slowness[evidence > 0] -= np.quantile(slowness[evidence > 0], 0.25)
    seconds = np.exp(np.bincount(trial_of, times - slowness[round_of]) / counts)
    order = np.argsort(seconds * (1 + _DOUBT / counts), kind="stable")
    return [Standing(passed[numbers[at]], float(seconds[at]), int(counts[at])) for at in order]
