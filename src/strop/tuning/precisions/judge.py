"""Judge a plan's outputs against those of exact float32.

There are two measures. The *variance* is smooth, and a mixture's is near the sum of its sites', so it ranks them.
The *load* is how much of the user's tolerance a plan takes, with a margin for new requests. Up to 1 is accepted.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.compiler.tolerance import Tolerance
from strop.ir.dtypes import is_float_dtype
from strop.ir.loops import Array
from strop.tuning.precisions.margin import Spread, error_bound, margin_of_mean

Outputs: TypeAlias = Sequence[Array]  # of one request

USELESS = 1.0  # the variance of outputs that have nothing to do with the right ones
_NOISE_MARGIN = 1.2  # real requests may fare worse than noise, and scatter more
_MOST_MAGNIFICATION = 256
_BISECTIONS = 8
_STEP = _MOST_MAGNIFICATION ** (2 / 2**_BISECTIONS)  # the factor to within which they find a magnification


class Verdict(NamedTuple):
    load: float  # it grows in proportion to the rounding errors, whatever the metric
    error: float  # by the tolerance's measure, with no margin
    power: int = 1  # of the rounding errors, with which that measure grows
    erratic_margin: float = 1  # the factor of the load that is there because a few requests had far more error

    @property
    def fits(self) -> bool:
        return self.load <= 1


def variance(got: Outputs, want: Outputs) -> float:
    """Return one request's mean square error as a share of the largest magnitude, summed over its outputs."""
    return min(sum(_output_variance(own, right) for own, right in zip(got, want, strict=True)), USELESS)


def _output_variance(got: Array, want: Array) -> float:
    if got.shape != want.shape:
        return USELESS
    if not want.size:
        return 0.0
    if not is_float_dtype(want.dtype):
        return float(np.mean(got != want))
    finite = np.isfinite(want)
    if not np.array_equal(np.isfinite(got), finite):
        return USELESS
    right = want[finite].astype(np.float64)
    differences = (got[finite] - right) / max(float(np.abs(right).max(initial=0)), 1e-30)
    return float(np.square(differences).sum()) / want.size


def verdict(
    tolerance: Tolerance, got: Sequence[Outputs], want: Sequence[Outputs], spread: Spread, is_noise: bool
) -> Verdict:
    """Judge the outputs of some requests.

    A user's metric may be coarse: the top class either changes or does not. So the differences from float32 are
    magnified until the metric objects. A request that could bear errors four times as large has a load of a quarter.
    """

    def error(number: int, factor: float) -> float:
        return tolerance.error(_magnified(got[number], want[number], factor), want[number])

    def errors(factor: float) -> list[float]:
        return [error(number, factor) for number in range(len(want))]

    def load_of(number: int) -> float:
        return 1 / _bearable(lambda factor: error(number, factor) > tolerance.limit)

    seen = errors(1)
    power = 1
    if tolerance.is_usual:
        load = error_bound(seen, spread) / tolerance.limit
    else:
        if tolerance.average:
            factor = _bearable(lambda factor: tolerance.overall(errors(factor)) > tolerance.limit)
            failing = errors(_STEP * factor)
            # With few requests, a coarse metric leaps far beyond the limit at its first objection.
            load = margin_of_mean(failing) * max(tolerance.overall(failing) / tolerance.limit, 1) / factor
            if not all(is_float_dtype(output.dtype) for output in want[0]):  # integers cannot be magnified
                load = max(load, margin_of_mean(seen) * tolerance.overall(seen) / tolerance.limit)
        else:
            load = error_bound([load_of(number) for number in range(len(want))], spread)
        if np.median(seen) > 0 and sum(errors(2)) > 3 * sum(seen):
            power = 2
    return Verdict(load * _NOISE_MARGIN if is_noise else load, tolerance.overall(seen), power)


def _magnified(got: Outputs, want: Outputs, factor: float) -> Outputs:
    """Return outputs that differ from the right ones by that many times as much. Integers stay as they are."""
    if factor == 1:
        return got
    magnified = []
    for own, right in zip(got, want, strict=True):
        if own.shape == right.shape and is_float_dtype(right.dtype):
            with np.errstate(all="ignore"):
                moved = right + factor * (own.astype(np.float64) - right)
                magnified.append(np.where(np.isfinite(moved), moved, own).astype(own.dtype))
        else:
            magnified.append(own)
    return magnified


def _bearable(fails: Callable[[float], bool]) -> float:
    """Return the largest magnification that does not fail, by bisection. It is below 1 if 1 fails."""
    low = 1 / _MOST_MAGNIFICATION
    high = float(_MOST_MAGNIFICATION)
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        if fails(middle):
            high = middle
        else:
            low = middle
    return low
