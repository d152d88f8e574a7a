"""Rank one variant's trials although the machine's speed drifted while they were timed.

Candidates are timed in rounds, interleaved with the leader. Each measurement is taken to be its
trial's true time multiplied by its round's slowness, and the trials that appear in several rounds
tell the two apart.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from strop.records.types import Timing, Trial, plausible_measurements

_LEAST_NOISE = 0.01
_DOUBT = 2  # standard errors that are added to each time, since the best of many was probably lucky
_ITERATIONS = 40


class Standing(NamedTuple):
    trial: Trial
    seconds: float  # on a quiet machine
    rounds: int


def standings(trials: Iterable[Trial], timing: Timing, flops: int = 0) -> list[Standing]:
    """The verified trials that were timed in that way, or failing that in the other; the fastest first.

    Only plausible times count. Giving the task's `flops` makes that test stricter.
    """
    passed = [trial for trial in trials if trial.status == "ok"]
    every = [(number, m) for number, trial in enumerate(passed) for m in plausible_measurements(trial, flops)]
    chosen = [entry for entry in every if entry[1].timing == timing] or every
    if not chosen:
        return []
    numbers, trial_of = np.unique([number for number, _ in chosen], return_inverse=True)
    round_of = np.unique([m.at for _, m in chosen], return_inverse=True)[1]
    times = np.log([m.seconds for _, m in chosen])
    counts = np.bincount(trial_of)
    links = counts[trial_of] > 1
    slowness, weights, noise = np.zeros(round_of.max() + 1), np.ones(len(times)), _LEAST_NOISE
    true = np.bincount(trial_of, times) / counts
    if links.any():
        for _ in range(_ITERATIONS):
            evidence = np.bincount(round_of, links * weights)
            slowness = np.bincount(round_of, links * weights * (times - true[trial_of])) / (evidence + 0.02)
            true = np.bincount(trial_of, weights * (times - slowness[round_of])) / np.bincount(trial_of, weights)
            misfit = np.abs(times - true[trial_of] - slowness[round_of])
            weights = _LEAST_NOISE / np.maximum(misfit, _LEAST_NOISE)  # as in a median, outliers count for little
        true += np.where(np.bincount(trial_of, evidence[round_of]) > 0, np.quantile(slowness[evidence > 0], 0.25), 0)
        noise = max(float(misfit[links].mean()), _LEAST_NOISE)
    seconds = np.exp(true)
    order = np.argsort(true + _DOUBT * noise / np.sqrt(counts), kind="stable")
    return [Standing(passed[numbers[at]], float(seconds[at]), int(counts[at])) for at in order]
