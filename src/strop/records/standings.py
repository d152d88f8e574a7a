"""Rank one variant's trials although the machine's speed drifted while they were timed.

Candidates are timed in rounds, interleaved with the leader. Each measurement is taken to be its
trial's true time multiplied by its round's slowness, and the trials that appear in several rounds
tell the two apart.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from strop.graph.open_sizes import SymbolValues
from strop.ir.loops import Array
from strop.records.types import Timing, Trial, plausible_measurements

_USUAL_ERROR = 0.01  # of a measurement; those that fit worse count for less
# The best of many times was probably lucky. So each is ranked as if it were slower by this many mean errors, over the
# root of its number of measurements. The factor is large because the fit absorbs most of the real error.
_DOUBT = 8
_LEAST_NOISE = 0.0025
_ITERATIONS = 40
_PRIOR_WEIGHT = 0.02  # in measurements, of the belief that a round was neither slow nor fast
_QUIET_QUANTILE = 0.25  # of the rounds' slowness


class Standing(NamedTuple):
    """A trial with its estimated time."""

    trial: Trial
    seconds: float  # on a quiet machine
    rounds: int


def standings(
    trials: Iterable[Trial], timing: Timing, flops: int = 0, sizes: SymbolValues | None = None
) -> list[Standing]:
    """Rank the verified trials, the fastest first.

    Only plausible times count, and giving the task's `flops` makes that test stricter. Of those, it uses the ones of
    this `timing` if there are any. An open variant is ranked at the given `sizes`, or else by the mean over those
    that were timed; `compiler.judging` ranks it over the sizes that a user expects.
    """
    passed = [trial for trial in trials if trial.status == "ok"]
    every = [(number, m) for number, trial in enumerate(passed) for m in plausible_measurements(trial, flops, sizes)]
    chosen = [(number, m) for number, m in every if m.timing == timing] or every
    if not chosen:
        return []
    numbers, trial_of = np.unique([number for number, _ in chosen], return_inverse=True)
    _, round_of = np.unique([m.at for _, m in chosen], return_inverse=True)
    true_times, noise = _without_drift(np.log([m.seconds for _, m in chosen]), trial_of, round_of)
    counts = np.bincount(trial_of)
    order = np.argsort(true_times + _DOUBT * noise / np.sqrt(counts), kind="stable")
    seconds = np.exp(true_times)
    return [Standing(passed[numbers[at]], float(seconds[at]), int(counts[at])) for at in order]


def _without_drift(times: Array, trial_of: Array, round_of: Array) -> tuple[Array, float]:
    """Fit `times[i] = true_times[trial_of[i]] + slowness[round_of[i]]`, all in logarithms.

    Return `true_times` and the mean error of the fit. Each side is estimated from the other in turn.
    """
    counts = np.bincount(trial_of)
    true_times = np.bincount(trial_of, times) / counts
    is_repeated = counts[trial_of] > 1  # only a trial that was timed in several rounds says anything about them
    if not is_repeated.any():
        return true_times, _LEAST_NOISE
    weights = np.ones(len(times))
    for _ in range(_ITERATIONS):
        round_weights = np.where(is_repeated, weights, 0)
        evidence = np.bincount(round_of, round_weights)
        slowness = np.bincount(round_of, round_weights * (times - true_times[trial_of])) / (evidence + _PRIOR_WEIGHT)
        true_times = np.bincount(trial_of, weights * (times - slowness[round_of])) / np.bincount(trial_of, weights)
        errors = np.abs(times - true_times[trial_of] - slowness[round_of])
        weights = _USUAL_ERROR / np.maximum(errors, _USUAL_ERROR)  # as in a median, outliers count for little
    # Times are given as in a quiet round, where a trial's rounds can be compared with the others at all.
    quiet = np.quantile(slowness[evidence > 0], _QUIET_QUANTILE)
    is_comparable = np.bincount(trial_of, evidence[round_of]) > 0
    true_times += np.where(is_comparable, quiet, 0)
    return true_times, max(float(errors[is_repeated].mean()), _LEAST_NOISE)
