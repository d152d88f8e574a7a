"""Check the dtypes and the axes that an operator is given."""

from collections.abc import Sequence

from strop.errors import unsupported
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, TENSOR_DTYPES, DType
from strop.ir.tensor import Shape
from strop.ops.base import require

BOOLS = (BOOL,)
FLOATS = (FLOAT32, FLOAT64)  # float16 is computed as float32: see `ModelValue`
INTEGERS = tuple(dtype for dtype in TENSOR_DTYPES if dtype.is_integer)
NUMBERS = tuple(dtype for dtype in TENSOR_DTYPES if dtype != BOOL)


def require_dtype(value: Value, dtypes: Sequence[DType]) -> Value:
    """Return `value`, or refuse the model if it has none of these dtypes."""
    if value.dtype not in dtypes:
        raise unsupported(f"this operator on {value.dtype}", f"Cast its input to {dtypes[0]}")
    return value


def normalize_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front: of 4 axes, -1 is 3."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> Shape:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    require(len(set(normal)) == len(normal), f"axes {list(axes)} name an axis twice")
    return normal
