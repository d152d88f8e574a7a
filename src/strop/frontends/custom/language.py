"""What a custom operator is written in: tensor expressions, with Python's operators and NumPy's promotions.

The compiler's own expressions trust their author. These refuse a read that can leave its tensor, on the line that
makes it. The functions take a template's expressions too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.ir import expr as ir
from strop.ir import tensor as tensors
from strop.ir.dtypes import BOOL, FLOAT32, HALF_DTYPES, INDEX, INT64, TENSOR_DTYPES, UINT64, DType, DTypeLike
from strop.ir.expr import Call, Expr
from strop.ir.rewrite import walk
from strop.ir.sizes import Dim, Size, is_open, maybe, surely
from strop.ir.tensor import Indices, Read, Reducer, Shape
from strop.ops.definition import LARGEST_INDEX, PaddedRead
from strop.ops.elementwise import FUNCTIONS

Operand: TypeAlias = "Element | Expr | float"
Extents: TypeAlias = Dim | Sequence[Dim]

_REDUCERS = ("sum", "product", "max", "min")
_HAVE_EXACT_LIMITS = ("floordiv", "mod", "min", "max")
_MOST_FACTORS = 8  # a power up to this is a product


def _promoted(values: Sequence[Operand], to_float: bool = False) -> list[Expr]:
    """Return the operands in one dtype: the widest float among them, or else the widest integer.

    An index that meets data counts as 64 bits.
    """
    plain = [value.expr if isinstance(value, Element) else value for value in values]
    for value in plain:
        if not isinstance(value, Expr | Real | Size):
            raise InputError(f"{type(value).__name__} is not an element or a number. Index each tensor, as in x[i, j].")
    types = {value.dtype for value in plain if isinstance(value, Expr)}
    numbers = [value for value in plain if not isinstance(value, Expr)]
    has_fractions = not all(isinstance(number, Integral | Size) for number in numbers)
    if to_float or has_fractions or types.intersection(HALF_DTYPES):
        types.add(FLOAT32)
    if types <= {BOOL}:
        types.add(BOOL if all(isinstance(number, bool) for number in numbers) else INDEX)
    if floats := [dtype for dtype in types if dtype.is_float]:
        dtype = max(floats, key=lambda dtype: dtype.bits)
    elif INDEX in types:  # an index has a limit, which data need not keep to
        dtype = INDEX if types <= {INDEX, BOOL} else UINT64 if UINT64 in types else INT64
    else:
        dtype = DType.of(np.result_type(*types))
    return [ir.cast(x, dtype) if isinstance(x, Expr) else ir.constant(x, dtype) for x in plain]


def _like(result: Expr, *operands: object) -> Any:
    return result if any(isinstance(x, Expr) for x in operands) else Element(result)


def _lifted(function: Callable[..., Expr], to_float: bool = False) -> Callable[..., Any]:
    return lambda *operands: _like(function(*_promoted(operands, to_float)), *operands)


def _arithmetic(function: Callable[[Expr, Expr], Expr], to_float: bool = False) -> tuple[Any, Any]:
    """Return a method and its reflection. Bools count as 0 and 1."""
    lifted = _lifted(lambda *args: function(*(ir.cast(x, INDEX) if x.dtype == BOOL else x for x in args)), to_float)
    return lifted, lambda self, other: lifted(other, self)


def _multiply(a: Expr, b: Expr) -> Expr:
    if a.dtype != INDEX or ir.as_dim(a) is not None or ir.as_dim(b) is not None:
        return a * b
    is_index = math.prod(max(map(abs, ir.bounds(x))) for x in (a, b)) <= LARGEST_INDEX
    return a * b if is_index else ir.cast(a, INT64) * ir.cast(b, INT64)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype == INDEX:
        return a // _divisor(b)
    whole = (a - _modulo(a, b)) / b
    return ir.where(ir.equal(b, 0), a / b, ir.apply("round", whole)) if a.dtype.is_float else whole


def _modulo(a: Expr, b: Expr) -> Expr:
    return a % _divisor(b) if a.dtype == INDEX else FUNCTIONS["modulo"](a, b)


def _divisor(index: Expr) -> Dim:
    divisor = ir.as_dim(index) or 0
    if surely(divisor < 1):
        raise InputError("an index can be divided only by a positive constant. Cast both to int64.")
    return divisor


class Element:
    """An index, or one element of a tensor. It stands for a value that exists only when the kernel runs."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to this class

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, to_float=True)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide)
    __mod__, __rmod__ = _arithmetic(_modulo)
    __lt__, __le__, __gt__, __ge__ = (_arithmetic(x)[0] for x in (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = (_lifted(partial(ir.apply, name)) for name in ("eq", "ne"))
    __and__ = __rand__ = _lifted(operator.and_)
    __or__ = __ror__ = _lifted(operator.or_)
    __xor__ = __rxor__ = _lifted(partial(ir.apply, "xor"))
    __neg__ = _lifted(operator.neg)
    __invert__ = _lifted(operator.invert)
    __abs__ = _lifted(partial(ir.apply, "abs"))

    def __pow__(self, exponent: Operand) -> Any:
        if isinstance(exponent, int | float) and exponent in range(1, _MOST_FACTORS + 1):
            base = self if isinstance(exponent, int) else self * 1.0
            return math.prod([base] * (int(exponent) - 1), start=base)
        if isinstance(exponent, int) and exponent >= 0 and not self.dtype.is_float:
            return (self * self) ** (exponent // 2) * self ** (exponent % 2) if exponent else self * 0 + 1
        return power(self, exponent)

    def __rpow__(self, base: Operand) -> Any:
        return power(base, self)

    def __bool__(self) -> NoReturn:
        raise InputError("an element has no value yet. Use where, maximum, &, | and ~ for if, max, and, or and not.")

    def __float__(self) -> NoReturn:
        raise InputError("an element has no value yet. Use the functions of strop.extend, such as exp and cast.")


class Tensor:
    """An operator's input, or what `compute` or `reduce` made."""

    def __init__(self, stage: tensors.Tensor) -> None:
        self.stage = stage
        self.shape = stage.shape
        self.dtype = stage.dtype
        self.rank = stage.rank

    def __getitem__(self, index: Operand | Sequence[Operand]) -> Element:
        """Return one element. An index that depends on data is clamped; any other has to stay in range."""
        parts = self._indices(index)
        for axis, (part, size) in enumerate(zip(parts, self.shape)):
            low, high = ir.limits(part)
            nodes = list(walk(part))
            is_computed = not any(isinstance(x, ir.Var) and surely(x.high < 0) for x in nodes)
            if not all(map(_has_exact_limits, nodes)):
                parts[axis] = ir.clamp(part, 0, size - 1)
            elif is_computed and (surely(low < 0) or surely(high >= size)):
                raise InputError(
                    f"index {axis} of {self.stage.type} runs from {low} to {high}, outside 0 to {size - 1}. "
                    "Read it with .padded(index, fill), or clamp the index."
                )
        return Element(self.stage[parts])

    def padded(self, index: Operand | Sequence[Operand], fill: Operand = 0) -> Element:
        """Return one element, or `fill` where the index is out of range."""
        value = cast(fill, self.dtype)
        if any(map(is_open, self.shape)):
            return Element(PaddedRead(self.dtype, 1, self.stage, (*self._indices(index), value.expr)))
        return Element(self.stage.padded(self._indices(index), value.expr))

    def _indices(self, index: Operand | Sequence[Operand]) -> list[Expr]:
        parts = list(index) if isinstance(index, Sequence) else [index]
        if len(parts) != self.rank:
            raise InputError(f"{self.stage.type} has {self.rank} axes, not {len(parts)}. Give an index for each.")
        exprs = [_promoted([part])[0] for part in parts]
        if any(expr.dtype.is_float for expr in exprs):
            raise InputError('an index must be a whole number. Divide with //, or write cast(floor(x), "int64").')
        return [ir.cast(expr, INDEX) for expr in exprs]

    def __iter__(self) -> NoReturn:
        raise InputError("a tensor cannot be iterated over. Use compute or reduce.")


def _has_exact_limits(part: Expr) -> bool:
    """Whether `ir.limits` knows exactly what this part of an index can be."""
    if not isinstance(part, Call):
        return not isinstance(part, Read)
    return part.name in _HAVE_EXACT_LIMITS and not (part.name == "floordiv" and is_open(ir.as_dim(part.args[1])))


def _extents(given: Extents) -> Shape:
    sizes = tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(isinstance(size, Integral | Size) and maybe(size >= 0) for size in sizes):
        raise InputError(f"{given!r} is not a shape. Give whole numbers from 0 up.")
    return tuple(size if is_open(size) else int(size) for size in sizes)


def _body(element: Callable[..., Operand], i: Indices, r: Indices = ()) -> Expr:
    (body,) = _promoted([element(*map(Element, i + r))])
    return ir.cast(body, INT64) if body.dtype == INDEX else body


def compute(shape: Extents, element: Callable[..., Operand]) -> Tensor:
    """Return the tensor whose element at `i, j, ...` is `element(i, j, ...)`."""
    return Tensor(tensors.compute(_extents(shape), partial(_body, element)))


def reduce(reducer: Reducer, shape: Extents, over: Extents, element: Callable[..., Operand]) -> Tensor:
    """Return the tensor whose element `i, j, ...` combines `element(i, j, ..., r, s, ...)` over `r, s, ...`.

    reducer: "sum", "product", "max" or "min".
    """
    if reducer not in _REDUCERS:
        raise InputError(f"there is no reducer {reducer!r}. Choose from {', '.join(_REDUCERS)}.")

    def body(i: Indices, r: Indices) -> Expr:
        value = _body(element, i, r)
        return ir.cast(value, INT64) if value.dtype == BOOL and reducer in ("sum", "product") else value

    return Tensor(tensors.reduce(reducer, _extents(shape), _extents(over), body))


def cast(value: Operand, dtype: DTypeLike) -> Any:
    """Convert to a NumPy type. A float is cut toward zero, and held within the integer type's range."""
    name = DType.of(dtype)
    if name not in (*TENSOR_DTYPES, INDEX):
        raise InputError(f"there is no type {name}. Choose from {', '.join(TENSOR_DTYPES)}.")
    plain = value.expr if isinstance(value, Element) else value
    if isinstance(plain, Size):
        return Element(ir.constant(plain, name))
    if not isinstance(plain, Expr):
        _promoted([plain])  # refuses what is no number
        return Element(ir.constant(bool(plain) if name == BOOL else plain, name))
    return _like(ir.cast(plain, name), value)


def where(condition: Operand, yes: Operand, no: Operand) -> Any:
    """Choose between two values. Both are computed, so it cannot guard a read: use `padded` for that."""
    (test,) = _promoted([condition])
    return _like(ir.where(ir.cast(test, BOOL), *_promoted([yes, no])), condition, yes, no)


maximum = _lifted(ir.maximum)
minimum = _lifted(ir.minimum)
clamp = _lifted(ir.clamp)
fma = _lifted(ir.fma)
absolute = _lifted(partial(ir.apply, "abs"))
power, exp, log, sqrt, floor, ceil, rint, sin, cos, tanh, erf, sigmoid = (
    _lifted(partial(ir.apply, name), to_float=True)
    for name in ("pow", "exp", "log", "sqrt", "floor", "ceil", "round", "sin", "cos", "tanh", "erf", "sigmoid")
)
