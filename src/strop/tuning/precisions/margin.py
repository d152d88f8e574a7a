"""From a model's errors on a few requests to the error that it should stay within on nearly all others."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

# Of new requests, the share that may exceed the bound. With it, 95 of 100 are within the bound nearly every time.
_MISSES = 0.015
_LARGEST_EXCESS = 1.5  # no request that was seen may exceed the bound by more, so that new ones stay below twice it
ENOUGH_TO_COUNT = 200  # requests, from which their own order tells the bound
_MEAN_DEVIATIONS = 1.5  # by which a mean over requests is taken to be too low
_LEAST_VARIATION = 0.7  # of one request's error, as a share of the mean

FEWEST_TO_SEE_A_MISS = math.ceil(1 / _MISSES) - 1  # the largest error of that many is itself such a bound


class Spread(NamedTuple):
    """How far the logarithms of errors usually scatter from request to request."""

    deviation: float
    weight: int  # the requests for which it counts, beside those that were seen


SPREAD = Spread(0.35, 6)
BYTES_SPREAD = Spread(0.6, 6)  # eight bits suit some requests far less than others
CALIBRATED_SPREAD = Spread(0.5, 12)  # and the few that fixed ranges suit badly are easily missed


def error_bound(errors: Sequence[float], usual: Spread = SPREAD) -> float:
    """Return the error that nearly all new requests should stay within. The fewer the errors, the wider the margin.

    For errors that scatter as usual, it is 3.8 times the only one, or 2.2 times the median of 20.
    """
    largest_first = sorted(errors, reverse=True)
    if not 0 < largest_first[0] < math.inf:
        return largest_first[0]
    rank = max(int(_MISSES * (len(errors) + 1)), 1)
    seen = max(largest_first[rank - 1], largest_first[0] / _LARGEST_EXCESS)
    return seen if len(errors) >= ENOUGH_TO_COUNT else max(seen, _predicted(errors, usual))


def _predicted(errors: Sequence[float], usual: Spread) -> float:
    """Return the upper end of the prediction interval of a log-normal distribution."""
    # Unusually small errors, as of a blank image, say nothing of the large ones but would widen the spread.
    floor = max(float(np.quantile(errors, 0.75)), max(errors) / 10) / 3
    logs = np.log(np.maximum(errors, floor))
    freedom = len(errors) - 1 + usual.weight
    squares = len(errors) * float(logs.var())
    with_usual = (squares + usual.weight * usual.deviation**2) / freedom
    spread = math.sqrt(max(with_usual, squares / max(len(errors) - 1, 1)))
    normal = NormalDist().inv_cdf(1 - _MISSES)
    student = normal + (normal**3 + normal) / (4 * freedom)
    return math.exp(logs.mean() + student * spread * math.sqrt(1 + 1 / len(errors)))


def margin_of_mean(errors: Sequence[float]) -> float:
    """Return the factor by which the mean error of new requests may exceed the mean of these."""
    mean = float(np.mean(errors))
    variation = float(np.std(errors)) / mean if 0 < mean < math.inf else 0
    return 1 + _MEAN_DEVIATIONS * max(variation, _LEAST_VARIATION) / math.sqrt(len(errors))
