"""Operators that work element by element, with broadcasting. These are what fuse after a kernel.

Parameters such as a slope or a bound are inputs like any other; fusion turns scalar constants
into literals. The names in `FUNCTIONS` are stored in tuning records.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from strop.errors import ShapeError
from strop.ir.expr import Expr, apply, cast, clamp, equal, fma, maximum, minimum, where
from strop.ir.tensor import Tensor, compute
from strop.ops.base import Op, broadcast_shapes

DTYPES = (
    *("float16", "float32", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def _keeping_nan(extreme: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    return where(equal(b, b), extreme(a, b), b) if a.dtype.startswith("float") else extreme(a, b)


def _hard_sigmoid(x: Expr, slope: Expr | float, offset: Expr | float) -> Expr:
    return clamp(fma(x, slope, offset), 0, 1)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "identity": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "min": partial(_keeping_nan, minimum),
    "max": partial(_keeping_nan, maximum),
    "less": operator.lt,
    "less_or_equal": operator.le,
    "equal": equal,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": where,
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope: where(x < 0, x * slope, x),
    "clip": clamp,
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "gelu": lambda x: x * 0.5 * (apply("erf", x * 0.5**0.5) + 1),
    "gelu_tanh": lambda x: x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * 0.7978845608028654) + 1),
    "is_nan": lambda x: ~equal(x, x),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    **{name: partial(apply, name) for name in ("abs", "sqrt", "floor", "ceil", "round", "exp", "tanh", "erf")},
    **{f"to_{dtype}": partial(cast, dtype=dtype) for dtype in DTYPES},
}


@dataclass(frozen=True)
class Elementwise(Op):
    kind: ClassVar[str] = "elementwise"

    function: str

    def element(self, *operands: Expr) -> Expr:
        return FUNCTIONS[self.function](*operands)

    def define(self, *inputs: Tensor) -> Tensor:
        shape = broadcast_shapes(*(tensor.shape for tensor in inputs))
        try:
            return compute(shape, lambda i: self.element(*(x.broadcast(i) for x in inputs)), self.function)
        except TypeError as error:
            raise ShapeError(str(error)) from None
