"""The accuracy budget of a whole model, and inputs to check it on."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from strop.ir.dtypes import is_float_dtype
from strop.ir.loops import Array
from strop.ir.tensor import TensorType

BUDGET = 2e-4  # of an output's largest magnitude
ALLOWANCE = 1e-6  # absolute, for outputs that are all near zero

_ERRATIC_SPREAD = 5  # times the median's error
_MOST_ERRATIC_MARGIN = 50
_ERRATIC_REQUESTS = 400  # so many show even the rare errors, and need no margin


def relative_error(got: Sequence[Array], want: Sequence[Array]) -> float:
    """The worst output's largest error beyond the allowance, as a share of its largest magnitude."""
    return max((_error(a, b) for a, b in zip(got, want, strict=True)), default=0.0)


def _error(got: Array, want: Array) -> float:
    if got.shape != want.shape:
        return math.inf
    if not is_float_dtype(want.dtype):
        return 0.0 if np.array_equal(got, want) else math.inf
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    excess = float(np.abs(got[finite].astype(np.float64) - want[finite]).max(initial=0)) - ALLOWANCE
    return max(excess, 0.0) / max(float(np.abs(want[finite]).max(initial=0)), 1e-30)


def erratic_margin(errors: Sequence[float]) -> float:
    """Return the further margin that a model needs, given its errors on some requests. For most models it is 1.

    If one request has far more error than their median, the model is *erratic*, and rare inputs will be worse still.
    """
    if not _ERRATIC_SPREAD * median(errors) < max(errors) < math.inf:
        return 1
    return min(max(_ERRATIC_REQUESTS / len(errors), 1), _MOST_ERRATIC_MARGIN)


def seeded_inputs(types: Mapping[str, TensorType], seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    return {name: seeded_array(tensor, random) for name, tensor in types.items()}


def seeded_array(tensor: TensorType, random: np.random.Generator) -> Array:
    """Normal noise; for other types 0 and 1, which are valid as indices and as masks."""
    if tensor.dtype.is_float:
        return np.asarray(random.standard_normal(tensor.shape, np.float32), tensor.dtype)
    return np.asarray(random.integers(0, 2, tensor.shape), tensor.dtype)
