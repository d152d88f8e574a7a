"""Tensor expressions: what an operator computes, with nothing about how. This is a matrix product and a ReLU:

    a = placeholder((m, k))
    b = placeholder((k, n))
    product = reduce("sum", (m, n), (k,), lambda i, r: a[i[0], r[0]] * b[r[0], i[1]])
    result = compute((m, n), lambda i: maximum(product[i], 0))

A placeholder stands for an input. Every other tensor is computed from those before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import force_setattr

from strop.ir.dtypes import FLOAT32, INDEX, INT64, DType, DTypeLike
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
from strop.ir.sizes import Dim, greatest

Shape: TypeAlias = tuple[Dim, ...]
Indices: TypeAlias = tuple[Expr, ...]
Reducer: TypeAlias = Literal["sum", "product", "max", "min", "max_or_nan", "min_or_nan"]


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
    """A placeholder, which has no `body`, or a computed tensor, whose element at `axes` is `body`.

    In a reduction, `reducer` combines the values of `body` at all positions along the `reduced` axes.
    """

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
        """Read one element. The definition must keep the index in range."""
        parts = index if isinstance(index, Sequence) else (index,)
        if len(parts) != self.rank:
            raise TypeError(f"{self.name} has {self.rank} axes, not {len(parts)}")
        indices = tuple(constant(0 if size == 1 else part) for part, size in zip(parts, self.shape))
        return Read(self.dtype, 1, self, indices)

    def broadcast(self, index: Sequence[Index]) -> Expr:
        """Read the element that NumPy's broadcasting puts at `index` of a larger tensor."""
        return self[index[len(index) - self.rank :]]

    def padded(self, index: Sequence[Index], fill: Value) -> Expr:
        """Read one element, or give `fill` where the index is out of range."""
        if 0 in self.shape:
            return constant(fill, self.dtype)
        inside = all_of(within(part, size) for part, size in zip(index, self.shape))
        nearest = [clamp(part, 0, size - 1) for part, size in zip(index, self.shape)]  # `where` reads in any case
        return where(inside, self[nearest], fill)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Tensor):
    """A recurrence, whose states lie along its first axis.

    State `t` is `next_state`, computed with `t` in the placeholder `time`, and the state before it in the placeholder
    `previous`. Before the first state comes `initial`.
    """

    initial: Tensor
    time: Tensor
    previous: Tensor
    next_state: Tensor


class Read(Expr, frozen=True):
    """One element of a tensor."""

    tensor: Tensor
    indices: Indices


def placeholder(shape: Sequence[int], dtype: DTypeLike = FLOAT32, name: str = "input") -> Tensor:
    return Tensor(tuple(shape), DType.of(dtype), name)


def _axes(prefix: str, extents: Sequence[int]) -> tuple[Var, ...]:
    return tuple(variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(extents))


def compute(shape: Sequence[int], element: Callable[[Indices], Expr], name: str = "stage") -> Tensor:
    """Return the tensor whose element at index `i` is `element(i)`."""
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
    """Return the tensor whose element at index `i` combines `element(i, r)` over all `r` below `extents`."""
    axes = _axes("i", shape)
    reduced = _axes("r", extents)
    body = element(axes, reduced)
    return Tensor(tuple(shape), body.dtype, name, axes, body, reducer, reduced)


def scan(length: int, initial: Tensor, next_state: Callable[[Tensor, Expr], Tensor], name: str = "scan") -> Tensor:
    """Return `length` states along a new first axis. State `t` is `next_state(the state before it, t)`."""
    time = placeholder((), INT64, "time")
    previous = placeholder(initial.shape, initial.dtype, "previous")
    state = next_state(previous, clamp(cast(time[()], INDEX), 0, greatest(length - 1, 0)))
    if state.type != initial.type:
        raise TypeError(f"a recurrence turns {initial.type} into {state.type}")
    shape = (length, *initial.shape)
    return Scan(shape, initial.dtype, name, initial=initial, time=time, previous=previous, next_state=state)


def identity(reducer: Reducer, dtype: DType) -> Expr:
    """Return the result of reducing nothing, from which a reduction starts."""
    if reducer == "sum":
        return constant(0, dtype)
    if reducer == "product":
        return constant(1, dtype)
    is_minimum = reducer in ("min", "min_or_nan")
    if dtype.is_float:
        return constant(math.inf if is_minimum else -math.inf, dtype)
    return constant(dtype.max if is_minimum else dtype.min, dtype)


def combine(reducer: Reducer, total: Expr, element: Expr) -> Expr:
    """Take one more element into a reduction. `max` and `min` pass over NaN, and those with `_or_nan` keep it."""
    match reducer:
        case "sum":
            return total + element
        case "product":
            return total * element
        case "max_or_nan" if element.dtype.is_float:
            return where(equal(element, element), maximum(total, element), element)
        case "min_or_nan" if element.dtype.is_float:
            return where(equal(element, element), minimum(total, element), element)
        case "max" | "max_or_nan":
            return maximum(total, element)
    return minimum(total, element)
