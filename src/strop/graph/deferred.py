"""Large constants that are computed whenever they are read, and never stored.

Converters and passes replace weights: they widen float16, transpose, and fold batch norm in. To store each result
would take as much memory as the packed weights do. A deferred constant keeps only the way to compute it, so that
packing computes one weight, writes it, and lets it go.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from strop.graph.graph import Constant, Node, Value
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import TensorType
from strop.ops import Elementwise, Reshape, Transpose
from strop.ops.movement import Movement
from strop.system.memory import release_pages

_LEAST_BYTES = 1 << 16  # smaller constants are stored, since passes read them often
_MOST_CALLS = 16  # of functions, to read one constant; a longer chain is computed once and stored


class DeferredConstant(Constant):
    function: Callable[..., Array]
    operands: tuple[Constant, ...]
    calls: int

    def __init__(self, type: TensorType, function: Callable[..., Array], operands: Sequence[Constant]) -> None:
        calls = 1 + sum(x.calls for x in operands if isinstance(x, DeferredConstant))
        vars(self).update(type=type, function=function, operands=tuple(operands), calls=calls)

    @property
    def array(self) -> Array:
        return computed(self.function, self.operands).array

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the result, as it packs the same weights many times."""
        return Constant.of, (self.array,)


def computed(function: Callable[..., Array], operands: Sequence[Constant]) -> Constant:
    """Call `function` on the operands' arrays now, and return the result as a constant."""
    arrays = [operand.array for operand in operands]
    result = function(*arrays)
    for array in arrays:
        release_pages(array)
    return Constant.of(result)


def deferred(type: TensorType, function: Callable[..., Array], operands: Sequence[Constant] = ()) -> Constant:
    """As `computed`, but a large result is not stored. The function must be quick, and give a result of `type`."""
    constant = DeferredConstant(type, function, operands)
    if type.nbytes < _LEAST_BYTES or constant.calls > _MOST_CALLS:
        return computed(function, operands)
    return constant


def widened(constant: Constant, dtype: DType) -> Constant:
    """Return the same values in a wider type. `before_widening` gives the constant back, unless it is small."""
    return deferred(TensorType(constant.shape, dtype), partial(_widen, dtype), [constant])


def _widen(dtype: DType, array: Array) -> Array:
    return array.astype(dtype.numpy)


def before_widening(constant: Constant) -> Constant:
    """Return what `widened` was given, or else the constant itself."""
    if isinstance(constant, DeferredConstant) and getattr(constant.function, "func", None) is _widen:
        return constant.operands[0]
    return constant


def as_constant(value: Value) -> Constant | None:
    """Return a constant, or one that nodes have only moved or converted, as a deferred constant. Else return None."""
    if not isinstance(value, Node):
        return value if isinstance(value, Constant) else None
    op = value.op
    source = as_constant(value.inputs[0]) if isinstance(op, Movement | Elementwise) and len(value.inputs) == 1 else None
    if source is None or has_open_sizes(op):
        return None
    if isinstance(op, Reshape):
        return deferred(value.type, lambda array: array.reshape(op.shape), [source])
    if isinstance(op, Transpose):
        return deferred(value.type, lambda array: array.transpose(op.order), [source])
    return deferred(value.type, op.evaluate, [source])
