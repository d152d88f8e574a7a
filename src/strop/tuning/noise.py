"""Noticing a noisy machine. Each round times known kernels again, and on a quiet machine their times repeat."""

import math
import statistics
from collections.abc import Iterable

import numpy as np

from strop.ir.loops import Array
from strop.tuning.results import Noise

_DISTURBED = 1.25  # the factor by which a known kernel's time must be off...
_RESOLUTION = 1e-6  # ...and the seconds, since the smallest kernels vary by more on any machine
_NOISY_SHARE, _LEAST_DISTURBED = 0.2, 3  # of the rounds
_REPEATED_SHARE, _FREE_REPEATS = 0.2, 3  # where noise never ends, repeating everything would only halve the search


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
    def __init__(self) -> None:
        self._rounds = self._disturbed = self._repeated = 0

    def is_disturbed(self, rivals: Iterable[tuple[float, list[float]]]) -> bool:
        """Note a round, given each rival's time in it and its times before."""
        pairs = [sorted((now, statistics.median(earlier))) for now, earlier in rivals if earlier]
        is_off = any(slower > _DISTURBED * faster + _RESOLUTION for faster, slower in pairs)
        self._rounds += bool(pairs)
        self._disturbed += is_off
        return is_off

    def grants_repeat(self) -> bool:
        is_granted = self._repeated < _FREE_REPEATS + _REPEATED_SHARE * self._rounds
        self._repeated += is_granted
        return is_granted

    @property
    def noise(self) -> Noise:
        is_noisy = self._disturbed >= max(_LEAST_DISTURBED, _NOISY_SHARE * self._rounds)
        return Noise(is_noisy, self._rounds, self._disturbed, self._repeated)
