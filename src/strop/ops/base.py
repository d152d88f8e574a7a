"""What every operator provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, ClassVar

from strop.errors import ShapeError
from strop.ir.evaluate import evaluate
from strop.ir.loops import Array
from strop.ir.sizes import Condition, equals, surely
from strop.ir.tensor import Shape, Tensor, TensorType, placeholder

KINDS: dict[str, type["Op"]] = {}

_conditions: ContextVar[list[Condition] | None] = ContextVar("conditions", default=None)  # those that `require` has met


@dataclass(frozen=True)
class Op(ABC):
    """An operator with one output. Its fields are its attributes, in one canonical spelling.

    The kind and the fields are stored in tuning records and decide a task's id, so they are part
    of the database format. A new field needs a default, which is then left out of the id.

    A subclass needs only `kind` and `define`. The shape rule, constant folding, the reference for trials and a
    fallback kernel all follow from `define`. `ops/matmul.py` is a short example.

    Sizes in the inputs and the fields may be open (see `ir.sizes`), except in `flops` and `evaluate`.
    """

    kind: ClassVar[str]
    prefers_channels_last: ClassVar[bool] = False
    is_task: ClassVar[bool] = True  # whether it computes something, unlike those of `ops/control.py`

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        if "kind" in vars(cls) and cls.is_task:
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
        return _shape_rule(self, inputs)[0]

    def conditions(self, *inputs: TensorType) -> tuple[Condition, ...]:
        """Return what open sizes must satisfy for the inputs to fit."""
        return _shape_rule(self, inputs)[1]

    def evaluate(self, *arrays: Array) -> Array:
        """Compute the output in NumPy."""
        inputs = [placeholder(array.shape, array.dtype) for array in arrays]
        return evaluate(self.define(*inputs), dict(zip(inputs, arrays)))


@lru_cache(maxsize=4096)
def _shape_rule(op: Op, inputs: tuple[TensorType, ...]) -> tuple[TensorType, tuple[Condition, ...]]:
    with noting_conditions() as conditions:
        output = op.define(*(placeholder(tensor.shape, tensor.dtype) for tensor in inputs))
    return output.type, tuple(conditions)


@contextmanager
def noting_conditions() -> Iterator[list[Condition]]:
    """Yield a list, to which `require` adds each condition that only a run can decide."""
    conditions: list[Condition] = []
    token = _conditions.set(conditions)
    try:
        yield conditions
    finally:
        _conditions.reset(token)


def require(condition: bool, problem: str) -> None:
    """Raise `ShapeError(problem)` unless the condition holds.

    A comparison of open sizes may be undecided. Each run of the model then checks it first.
    """
    if isinstance(condition, Condition):
        noted = _conditions.get()
        if noted is not None:
            noted.append(condition)
    elif not condition:
        raise ShapeError(problem)


def require_equal(shape: Shape, other: Shape, problem: str) -> None:
    """Require that two shapes are the same."""
    require(len(shape) == len(other), problem)
    for size, other_size in zip(shape, other):
        require(equals(size, other_size), problem)


def require_one_type(inputs: Sequence[Tensor]) -> None:
    dtypes = sorted({tensor.dtype for tensor in inputs})
    require(len(dtypes) == 1, f"the inputs must have one type, not {' and '.join(dtypes)}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that these broadcast to, as in NumPy: (3, 1) and (2, 1, 4) give (2, 3, 4).

    An open size broadcasts only against 1 and against itself. `GraphBuilder` expands the operands for any other case.
    """
    sizes = [set(axis) - {1} for axis in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(options) > 1 or any(surely(size < 0) for size in options) for options in sizes):
        raise ShapeError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} cannot be broadcast together")
    return tuple(next(iter(options), 1) for options in reversed(sizes))
