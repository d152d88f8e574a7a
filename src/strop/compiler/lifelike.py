"""Make noise more like real inputs, on which narrow precisions can have quite another error than on plain noise."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strop.compiler.samples import Feeds
from strop.ir.dtypes import UINT8, is_float_dtype
from strop.ir.loops import Array


class _Texture(NamedTuple):
    slope: float  # how fast amplitudes fall with frequency; photographs have about 1, and their plain parts more
    contrast: float = 1
    offset: float = 0
    has_edges: bool = False  # then it has plain areas of two values


# Seeds take these in turn.
_TEXTURES = (
    _Texture(1),
    _Texture(2),
    _Texture(1.5, contrast=0.3, offset=-1.5),
    _Texture(2, contrast=2, has_edges=True),
    _Texture(0),
    _Texture(3),
    _Texture(1.5),
    _Texture(1.5, contrast=2, has_edges=True),
)
KINDS_OF_NOISE = len(_TEXTURES)
_MIDDLE_BYTE = 128
_BYTE_SPREAD = 56  # the standard deviation of a photograph's bytes
_LEAST_LENGTH = 16  # of an axis that is taken for space or time


def lifelike(noise: Feeds, table_rows: Mapping[str, int], seed: int) -> Feeds:
    """Return noise with varied images, tokens from whole vocabularies, and masks that hide nothing.

    On only the tokens 0 and 1, a trained text model can have twenty times its real error. On images with no plain
    parts or edges, a trained classifier can have a hundredth of it.
    """
    random = np.random.default_rng(seed)
    texture = _TEXTURES[seed % len(_TEXTURES)]
    feeds = dict(noise)
    for name, array in noise.items():
        if name in table_rows:
            feeds[name] = np.asarray(random.integers(0, table_rows[name], array.shape), array.dtype)
        elif table_rows and name.lower().endswith("attention_mask") and array.ndim == 2:
            feeds[name] = np.ones_like(array)
        elif is_float_dtype(array.dtype) and array.ndim > 2 and array.size:
            feeds[name] = np.asarray(_textured(array.astype(np.float32), texture), array.dtype, order="C")
        elif array.dtype == np.uint8 and array.ndim == 4 and array.size and sorted(array.shape)[-2] >= _LEAST_LENGTH:
            image = _MIDDLE_BYTE + _BYTE_SPREAD * _textured(random.standard_normal(array.shape, np.float32), texture)
            feeds[name] = np.asarray(image.clip(0, UINT8.max), array.dtype, order="C")
    return feeds


def _textured(noise: Array, texture: _Texture) -> Array:
    values = _smoothed(noise, texture.slope)
    return texture.contrast * (np.sign(values) if texture.has_edges else values) + texture.offset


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
    smooth = np.fft.ifftn(np.fft.fftn(noise, axes=axes) * gains, axes=axes).real
    return np.asarray(smooth / np.sqrt(np.mean(smooth**2)))
