"""Find the values of an input for which a calibration holds. A sample outside them is computed in float32."""

from collections.abc import Sequence

import numpy as np

from strop.graph.precision.calibration import InputBand
from strop.ir.dtypes import FLOAT32
from strop.ir.loops import Array

_LEAST_MARGIN = 0.1  # beyond the highest peak, as a share of it
_MOST_MARGIN = 0.5
_LEAST_PEAK_SHARE = 0.5  # of the lowest peak


def input_band(number: int, arrays: Sequence[Array]) -> InputBand:
    """`arrays` are the finite values of that input in each request."""
    batches = [np.atleast_1d(array).astype(np.float64) for array in arrays]
    samples = [sample for batch in batches for sample in batch]
    highs = [float(sample.max(initial=0)) for sample in samples]
    depths = [-float(sample.min(initial=0)) for sample in samples]
    least_peak = min(filter(None, map(max, highs, depths)), default=0.0)
    return InputBand(number, -_limit(depths), _limit(highs), min(_LEAST_PEAK_SHARE * least_peak, FLOAT32.max))


def _limit(peaks: Sequence[float]) -> float:
    """Leave more margin if the highest peak stands alone. Other inputs will then pass it, as the grids allow."""
    *_, second, highest = sorted([0.0, 0.0, *peaks])
    margin = min(max(2 * (highest - second), _LEAST_MARGIN * highest), _MOST_MARGIN * highest)
    return min(highest + margin, FLOAT32.max)
