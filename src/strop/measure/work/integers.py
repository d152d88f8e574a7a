"""Integer inputs for verifying a kernel: how large each may be, and values that cover that range.

Integer arithmetic wraps, and division and shifts are defined for every operand, so most inputs can take any value of
their type. The exceptions are inputs that become indices or floats, on which a right kernel could differ from the
definition: a GPU's indices have 32 bits, and float arithmetic on huge numbers magnifies its rounding.
"""

import math
from collections.abc import Sequence

import numpy as np

from strop.ir.dtypes import BOOL, INDEX
from strop.ir.expr import Call, Expr
from strop.ir.loops import Array
from strop.ir.rewrite import children
from strop.ir.tensor import Read, Scan, Tensor, TensorType

SMALL = 7  # such values often meet as equals, and are harmless in any function
_BYTE = 255  # float32 sums and products of a few such values are exact
_MILD_ON_FLOATS = frozenset({"add", "sub", "mul", "fma", "neg", "abs", "min", "max", "sum", "select"})

_Sources = frozenset[Tensor]


def small_integers(tensor: TensorType, random: np.random.Generator) -> Array:
    """On 0 and 1 alone, a product would pass for a minimum, and a table's first two rows for all of it."""
    least = int(max(tensor.dtype.min, -SMALL))
    return np.asarray(random.integers(least, SMALL + 1, tensor.shape), tensor.dtype)


def wide_integers(tensor: TensorType, random: np.random.Generator, magnitude: float = math.inf) -> Array:
    """Values of the whole type, up to that magnitude. A quarter of them are of each kind:

    - uniform, so that sums and products overflow
    - the two extremes
    - of any number of bits, so that quotients and remainders are not all trivial
    - small, which gives counts for shifts and the divisors 0 and -1
    """
    least = int(max(tensor.dtype.min, -magnitude))
    most = int(min(tensor.dtype.max, magnitude))
    uniform = random.integers(least, most, tensor.size, tensor.dtype, endpoint=True)
    extremes = np.array([most, least], tensor.dtype)
    shifts = random.integers(0, most.bit_length(), tensor.size, tensor.dtype)
    small = small_integers(tensor, random).reshape(-1)

    # Dealing the kinds in turn puts both extremes into any tensor of five elements or more.
    turns = random.permutation(tensor.size)
    kinds = [extremes[turns // 4 % 2], uniform, uniform >> shifts, small]
    return np.asarray(np.choose(turns % 4, kinds)).reshape(tensor.shape)


def safe_magnitudes(inputs: Sequence[Tensor], output: Tensor) -> dict[Tensor, float]:
    """For each integer input, the largest magnitude at which every right kernel agrees with the definition."""
    flow = _Flow(inputs)
    flow.sources_of(output)
    return flow.magnitudes


class _Flow:
    """Follows the integer inputs through a definition, and limits each by the operations that it reaches."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.magnitudes = {x: math.inf for x in inputs if x.dtype.is_integer}
        self._longest_axis = max([SMALL, *(extent for x in inputs for extent in x.shape)])
        self._of_tensors = {x: _Sources([x]) for x in self.magnitudes}
        self._of_expressions: dict[int, _Sources] = {}

    def sources_of(self, tensor: Tensor) -> _Sources:
        """The integer inputs on which the size of a tensor's values depends."""
        if tensor in self._of_tensors:
            return self._of_tensors[tensor]
        sources = _Sources()
        if isinstance(tensor, Scan):
            self._of_tensors[tensor.previous] = _Sources(self.magnitudes)  # any input may reach a later state
            sources = self.sources_of(tensor.initial) | self.sources_of(tensor.next_state)
        elif tensor.body is not None:
            sources = self._sources_in(tensor.body)
            if tensor.reducer and tensor.dtype.is_float:
                self._limit_for_floats(sources, tensor.reducer)
        self._of_tensors[tensor] = sources
        return sources

    def _sources_in(self, expr: Expr) -> _Sources:
        if id(expr) not in self._of_expressions:
            self._of_expressions[id(expr)] = self._follow(expr)
        return self._of_expressions[id(expr)]

    def _follow(self, expr: Expr) -> _Sources:
        sources = _Sources().union(*map(self._sources_in, children(expr)))
        if isinstance(expr, Read):  # its indices choose a value, and do not make it larger
            return self.sources_of(expr.tensor)
        if not isinstance(expr, Call):
            return sources
        if expr.dtype == INDEX:
            self._limit(sources, self._longest_axis)
        is_on_floats = expr.args[-1].dtype.is_float
        is_making_floats_of_bits = expr.name == "bitcast" and expr.dtype.is_float
        if is_on_floats or is_making_floats_of_bits:
            self._limit_for_floats(sources, expr.name)
        return _Sources() if expr.dtype == BOOL else sources

    def _limit_for_floats(self, sources: _Sources, operation: str) -> None:
        self._limit(sources, _BYTE if operation in _MILD_ON_FLOATS else SMALL)

    def _limit(self, sources: _Sources, magnitude: int) -> None:
        for source in sources:
            self.magnitudes[source] = min(self.magnitudes[source], magnitude)
