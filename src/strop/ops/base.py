"""What every operator provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, ClassVar

from strop.errors import ShapeError
from strop.ir.evaluate import evaluate
from strop.ir.loops import Array
from strop.ir.tensor import Shape, Tensor, TensorType, placeholder

KINDS: dict[str, type["Op"]] = {}


@dataclass(frozen=True)
class Op(ABC):
    """An operator with one output. Its fields are its attributes, in one canonical spelling.

    The kind and the fields are stored in tuning records and decide a task's id, so they are part
    of the database format. A new field needs a default, which is then left out of the id.

    A subclass needs only `kind` and `define`. The shape rule, constant folding, the reference for trials and a
    fallback kernel all follow from `define`. `ops/matmul.py` is a short example.
    """

    kind: ClassVar[str]
    prefers_channels_last: ClassVar[bool] = False

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @property
    def is_exact(self) -> bool:
        """Whether algorithms that trade rounding error for speed are ruled out."""
        return False

    @abstractmethod
    def define(self, *inputs: Tensor) -> Tensor:
        """Return the output as a tensor expression. Raise `ShapeError` if the inputs do not fit."""

    def flops(self, *inputs: TensorType) -> int:
        """Return the number of arithmetic operations of the plain algorithm."""
        return max(tensor.size for tensor in (self.output_type(*inputs), *inputs))

    def output_type(self, *inputs: TensorType) -> TensorType:
        return _output_type(self, inputs)

    def evaluate(self, *arrays: Array) -> Array:
        """Compute the output in NumPy."""
        inputs = [placeholder(array.shape, array.dtype) for array in arrays]
        return evaluate(self.define(*inputs), dict(zip(inputs, arrays)))


@lru_cache(maxsize=4096)
def _output_type(op: Op, inputs: tuple[TensorType, ...]) -> TensorType:
    return op.define(*(placeholder(tensor.shape, tensor.dtype) for tensor in inputs)).type


def require(condition: bool, problem: str) -> None:
    """Raise `ShapeError(problem)` unless the condition holds."""
    if not condition:
        raise ShapeError(problem)


def require_one_type(inputs: Sequence[Tensor]) -> None:
    dtypes = sorted({tensor.dtype for tensor in inputs})
    require(len(dtypes) == 1, f"the inputs must have one type, not {' and '.join(dtypes)}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to, as in NumPy: (3, 1) and (2, 1, 4) give (2, 3, 4)."""
    sizes = [set(axis) - {1} for axis in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(options) > 1 or min(options, default=0) < 0 for options in sizes):
        raise ShapeError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} cannot be broadcast together")
    return tuple(max(options, default=1) for options in reversed(sizes))
