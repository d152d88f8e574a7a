"""Telling noise from a real difference."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from strop.ir.loops import Array
from strop.measure.trial import Outcome
from strop.tuning.history import History
from strop.tuning.results import Noise

_RECENT = 5  # measurements, which say what time to expect of a control
_DISTURBED = 1.25  # the factor by which its time must be off...
_RESOLUTION = 1e-6  # ...and the seconds, since the smallest kernels vary by more on any machine
_NOISY_SHARE = 0.2  # of the rounds, which must be disturbed for a machine to count as noisy...
_LEAST_DISTURBED = 3  # ...and at least this many


def clear_ratio(new: Array, old: Array) -> float:
    """Return the new time over the old one, given both for each round; or 1.0 if chance could explain the difference.

    This is a sign test: one side must win more rounds than a fair coin would, by two standard deviations.
    """
    rounds = len(old)
    wins = max(np.count_nonzero(new < old), np.count_nonzero(new > old))
    if wins < min(rounds, rounds / 2 + math.sqrt(rounds)):
        return 1.0
    return float(np.median(new / np.maximum(old, 1e-12)))


class NoiseWatch:
    """Each round times known kernels again. On a quiet machine their times repeat."""

    def __init__(self) -> None:
        self._rounds = 0
        self._disturbed = 0

    def note(self, outcomes: Sequence[Outcome], history: History) -> None:
        """Judge a round that has not yet been recorded, by the control whose time is known best."""
        controls = [(o.seconds, history.times_of(o.schedule)) for o in outcomes if o.is_control and o.seconds]
        seconds, earlier = max(controls, key=lambda control: len(control[1]), default=(0, []))
        if not earlier:
            return
        self._rounds += 1
        faster, slower = sorted((seconds, statistics.median(earlier[-_RECENT:])))
        if slower > _DISTURBED * faster + _RESOLUTION:
            self._disturbed += 1

    def result(self) -> Noise:
        is_noisy = self._disturbed >= max(_LEAST_DISTURBED, _NOISY_SHARE * self._rounds)
        return Noise(is_noisy, self._rounds, self._disturbed)
