"""Find float32 weights that 16 bits hold exactly.

Some models declare float16 or bfloat16, and many more are trained in one and exported as float32. A product of a few
rows is limited by memory, so it is twice as fast if such weights are stored narrow, and its results stay the same.
"""

import math
from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from strop.graph.deferred import before_widening, deferred
from strop.graph.graph import Constant
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32, DType
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.system.memory import release_pages

NARROW_DTYPES = (BFLOAT16, FLOAT16)  # the first is widened quickly on every target

LEAST_ELEMENTS = 1 << 16  # fewer stay in the cache anyway
_CHUNK = 1 << 16  # elements; ordinary weights are ruled out by the first chunk
_known: WeakKeyDictionary[Constant, DType | None] = WeakKeyDictionary()
_peaks: WeakKeyDictionary[Constant, float] = WeakKeyDictionary()
_LEAST_PEAK = 2.0**-9  # of weights in float16. Below it, too many of them would be subnormal, and lose bits


def narrow_dtype(constant: Constant, searches: bool) -> DType | None:
    """Return a type of 16 bits that holds every element of a large float32 constant, if there is one.

    Unless it `searches` the elements, that is only the type which the model declares. Models with open axes search.
    Those with fixed shapes in float32 keep the kernels of their stored plans.
    """
    if constant.dtype != FLOAT32 or constant.type.size < LEAST_ELEMENTS:
        return None
    declared = before_widening(constant).dtype
    if declared in NARROW_DTYPES:
        return declared
    if not searches:
        return None
    if constant not in _known:
        array = constant.array
        fitting = (dtype for dtype in NARROW_DTYPES if holds(dtype, array))
        _known[constant] = next(fitting, None)
        release_pages(array)
    return _known[constant]


def in_narrow_dtype(constant: Constant, dtype: DType) -> Constant:
    """Return a constant rounded to a narrow type."""
    return deferred(TensorType(constant.shape, dtype), partial(np.asarray, dtype=dtype.numpy), [constant])


def suits_float16(constant: Constant) -> bool:
    """Whether weights lie in the range in which float16 has its full accuracy."""
    return _LEAST_PEAK <= _peak(constant) <= FLOAT16.max


def is_finite(constant: Constant) -> bool:
    return math.isfinite(_peak(constant))


def _peak(constant: Constant) -> float:
    """Return the largest magnitude of some floats, or NaN if they have one."""
    if constant not in _peaks:
        array = constant.array
        peaks = [np.abs(chunk.astype(np.float32, copy=False)).max() for chunk in _chunks(array)]
        _peaks[constant] = float(np.max(peaks))
        release_pages(array)
    return _peaks[constant]


def rounded_to(dtype: DType, values: Array) -> Array:
    """Return the nearest values that a narrow type holds, in the array's own type."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype.numpy).astype(values.dtype)


def holds(dtype: DType, values: Array) -> bool:
    """Whether a narrow type holds all these values exactly."""
    if dtype == BFLOAT16 and values.dtype == FLOAT32:  # the upper half of a float32
        return not any(np.bitwise_or.reduce(chunk.view(UINT32)) % 2**BFLOAT16.bits for chunk in _chunks(values))
    return all(np.array_equal(rounded_to(dtype, chunk), chunk) for chunk in _chunks(values))


def _chunks(array: Array) -> Iterator[Array]:
    for chunk in np.nditer(array, ("external_loop", "buffered"), buffersize=_CHUNK):
        yield np.asarray(chunk)
