"""Tensor expressions: what an operator computes, with nothing about how.

a, b = placeholder((m, k)), placeholder((k, n))
product = reduce("sum", (m, n), (k,), lambda i, r: a[i[0], r[0]] * b[r[0], i[1]])
result = compute((m, n), lambda i: maximum(product[i], 0))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import force_setattr

from strop.ir.dtypes import BOOL, FLOAT32, INDEX, INT64, DType, DTypeLike
from strop.ir.expr import (
    Expr,
    Index,
    Value,
    Var,
    all_of,
    cast,
    clamp,
    constant,
    equal,
    maximum,
    minimum,
    variable,
    where,
    within,
)

Shape: TypeAlias = tuple[int, ...]
Indices: TypeAlias = tuple[Expr, ...]
Reducer: TypeAlias = Literal["sum", "product", "max", "min", "max_or_nan"]


class TensorType(Struct, frozen=True, forbid_unknown_fields=True):
    shape: Shape
    dtype: DType = FLOAT32

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", DType.of(self.dtype))  # a plugin may give a name or a NumPy type

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.size)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def stands_for_scalar(given: Sequence[int], declared: Sequence[int | str] | None) -> bool:
    """Whether an input that is declared as a scalar is given one element, in any shape, such as [1]."""
    return declared == () and math.prod(given) == 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """An input, or one stage: `body` at each point of `axes`, reduced over `reduced` if it has a reducer."""

    shape: Shape
    dtype: DType
    name: str
    axes: tuple[Var, ...] = ()
    body: Expr | None = None
    reducer: Reducer | None = None
    reduced: tuple[Var, ...] = ()

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Index | Sequence[Index]) -> Expr:
        """One element. The definition must keep the index in range."""
        parts = index if isinstance(index, Sequence) else (index,)
        if len(parts) != self.rank:
            raise TypeError(f"{self.name} has {self.rank} axes, not {len(parts)}")
        indices = tuple(constant(0 if size == 1 else part) for part, size in zip(parts, self.shape))
        return Read(self.dtype, 1, self, indices)

    def broadcast(self, index: Sequence[Index]) -> Expr:
        """The element that NumPy's broadcasting puts at `index` of a larger tensor."""
        return self[index[len(index) - self.rank :]]

    def padded(self, index: Sequence[Index], fill: Value) -> Expr:
        """One element, or `fill` where the index is out of range."""
        if 0 in self.shape:
            return constant(fill, self.dtype)
        inside = all_of(within(part, size) for part, size in zip(index, self.shape))
        return where(inside, self[[clamp(part, 0, size - 1) for part, size in zip(index, self.shape)]], fill)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Tensor):
    """A recurrence. Slice `t` is `step`, given that `time` holds `t` and `previous` the slice before, or `initial`."""

    initial: Tensor
    time: Tensor
    previous: Tensor
    step: Tensor


class Read(Expr, frozen=True):
    tensor: Tensor
    indices: Indices


def placeholder(shape: Sequence[int], dtype: DTypeLike = FLOAT32, name: str = "input") -> Tensor:
    return Tensor(tuple(shape), DType.of(dtype), name)


def _axes(prefix: str, extents: Sequence[int]) -> tuple[Var, ...]:
    return tuple(variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(extents))


def compute(shape: Sequence[int], element: Callable[[Indices], Expr], name: str = "stage") -> Tensor:
    """A stage whose element at index `i` is `element(i)`."""
    axes = _axes("i", shape)
    body = element(axes)
    return Tensor(tuple(shape), body.dtype, name, axes, body)


def reduce(
    reducer: Reducer,
    shape: Sequence[int],
    extents: Sequence[int],
    element: Callable[[Indices, Indices], Expr],
    name: str = "reduction",
) -> Tensor:
    """A stage whose element at index `i` combines `element(i, r)` over all `r` below `extents`."""
    axes, reduced = _axes("i", shape), _axes("r", extents)
    body = element(axes, reduced)
    return Tensor(tuple(shape), body.dtype, name, axes, body, reducer, reduced)


def scan(steps: int, initial: Tensor, step: Callable[[Tensor, Expr], Tensor], name: str = "scan") -> Tensor:
    """`steps` states along a new first axis, where state `t` is `step(the state before it, t)`."""
    time, previous = placeholder((), INT64, "time"), placeholder(initial.shape, initial.dtype, "previous")
    following = step(previous, clamp(cast(time[()], INDEX), 0, max(steps - 1, 0)))
    if following.type != initial.type:
        raise TypeError(f"a step turns {initial.type} into {following.type}")
    shape = (steps, *initial.shape)
    return Scan(shape, initial.dtype, name, initial=initial, time=time, previous=previous, step=following)


def identity(reducer: Reducer, dtype: DType) -> Expr:
    """The result of reducing nothing."""
    if reducer in ("sum", "product"):
        return constant(reducer == "product", dtype)
    if dtype == BOOL:
        return constant(reducer == "min", dtype)
    if dtype.is_float:
        return constant(math.inf if reducer == "min" else -math.inf, dtype)
    return constant(dtype.max if reducer == "min" else dtype.min, dtype)


def combine(reducer: Reducer, total: Expr, element: Expr) -> Expr:
    """One step of a reduction. `max` and `min` pass over NaN elements; `max_or_nan` is NaN if any element is."""
    match reducer:
        case "sum":
            return total + element
        case "product":
            return total * element
        case "max_or_nan" if element.dtype.is_float:
            return where(equal(element, element), maximum(total, element), element)
        case "max" | "max_or_nan":
            return maximum(total, element)
    return minimum(total, element)
