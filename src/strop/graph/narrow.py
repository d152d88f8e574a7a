"""Find float32 weights that 16 bits hold exactly.

Some models declare float16 or bfloat16, and many more are trained in one and exported as float32. A product of a few
rows is limited by memory, so it is twice as fast if such weights are stored narrow, and its results stay the same.
"""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from strop.graph.deferred import before_widening
from strop.graph.graph import Constant
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32, DType
from strop.ir.loops import Array
from strop.system.memory import release_pages

NARROW_DTYPES = (BFLOAT16, FLOAT16)  # the first is widened quickly on every target

LEAST_ELEMENTS = 1 << 16  # fewer stay in the cache anyway
_CHUNK = 1 << 16  # elements; ordinary weights are ruled out by the first chunk
_known: WeakKeyDictionary[Constant, DType | None] = WeakKeyDictionary()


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
