"""Make noise more like real inputs, on which narrow precisions can have quite another error than on plain noise."""

from collections.abc import Mapping

import numpy as np

from strop.compiler.samples import Feeds
from strop.ir.dtypes import is_float_dtype
from strop.ir.loops import Array

# By a request's seed: how fast amplitudes fall with frequency. Photographs have about 1, and their plain parts more.
_SLOPES = (1, 2, 0, 3, 1.5, 2, 1, 2.5)
_LEAST_LENGTH = 16  # of an axis that is taken for space or time


def lifelike(noise: Feeds, table_rows: Mapping[str, int], seed: int) -> Feeds:
    """Return noise with smooth images, tokens from whole vocabularies, and masks that hide nothing.

    On only the tokens 0 and 1, a trained text model can have twenty times its real error. On images with no smooth
    parts, a trained classifier can have a hundredth of it.
    """
    random = np.random.default_rng(seed)
    feeds = dict(noise)
    for name, array in noise.items():
        if name in table_rows:
            feeds[name] = np.asarray(random.integers(0, table_rows[name], array.shape), array.dtype)
        elif table_rows and name.lower().endswith("attention_mask") and array.ndim == 2:
            feeds[name] = np.ones_like(array)
        elif is_float_dtype(array.dtype) and array.ndim > 2 and array.size:
            feeds[name] = _smoothed(array, _SLOPES[seed % len(_SLOPES)])
    return feeds


def _smoothed(noise: Array, slope: float) -> Array:
    """Filter noise along its long axes, but not across samples. Its root mean square stays 1."""
    axes = [axis for axis in range(1, noise.ndim) if noise.shape[axis] >= _LEAST_LENGTH]
    if not axes or not slope:
        return noise
    lengths = [size if axis in axes else 1 for axis, size in enumerate(noise.shape)]
    squares = sum(grid**2 for grid in np.ix_(*map(np.fft.fftfreq, lengths)))
    frequencies = np.maximum(np.sqrt(squares), 1 / max(lengths))
    # Along one axis, half the slope spreads the energy over the scales in the same way.
    gains = frequencies ** -(slope * min(len(axes), 2) / 2)
    smooth = np.fft.ifftn(np.fft.fftn(noise.astype(np.float32), axes=axes) * gains, axes=axes).real
    return np.asarray(smooth / np.sqrt(np.mean(smooth**2)), noise.dtype, order="C")
