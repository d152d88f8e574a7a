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
from strop.ir.dtypes import BOOL, INT32, TENSOR_DTYPES, DType
from strop.ir.expr import Expr, apply, bitcast, cast, clamp, constant, equal, fma, maximum, minimum, where
from strop.ir.narrow_numbers import bounded, look_up, round_to
from strop.ir.tensor import Tensor, compute
from strop.ops.base import Op, broadcast_shapes

_PRIMITIVES = (
    *("abs", "sqrt", "floor", "ceil", "round", "xor", "exp", "expm1", "log", "log1p", "erf", "gelu", "gelu_tanh"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sigmoid"),
)


def _keeping_nan(extreme: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    return where(equal(b, b), extreme(a, b), b) if a.dtype.is_float else extreme(a, b)


def _hard_sigmoid(x: Expr, slope: Expr | float, offset: Expr | float) -> Expr:
    return clamp(fma(x, slope, offset), 0, 1)


def _mish(x: Expr) -> Expr:
    """Return x * tanh(softplus(x)), with one exponential. Beyond 20 the second factor is 1."""
    power = apply("exp", minimum(x, 20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


def _power(base: Expr, exponent: Expr) -> Expr:
    """An integer base may have an exponent of another integer type. Its negative powers round toward zero."""
    if base.dtype.is_float:
        return apply("pow", base, exponent)
    # Only the powers of 0, 1 and -1 fit beyond 63, and those depend on nothing but the exponent's last bit.
    short = where((exponent < 0) | (exponent > 63), apply("or", exponent, 62), exponent)
    result = constant(1, base.dtype)
    square = base
    for bit in range(6):
        result = where(equal(apply("and", short, 1 << bit), 0), result, result * square)
        square = square * square
    return where((exponent < 0) & ~equal(base / 2, 0), 0, result)


def _remainder(a: Expr, b: Expr) -> Expr:
    """Return the remainder with the sign of `a`. An integer's remainder by 0 is 0."""
    return apply("fmod", a, b) if a.dtype.is_float else where(equal(b, 0), 0, a - a / b * b)


def _modulo(a: Expr, b: Expr) -> Expr:
    """Return the remainder with the sign of `b`."""
    rest = _remainder(a, b)
    rest = where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return where(equal(rest, 0), where(b < 0, -constant(0, b.dtype), 0), rest)


def _shift_left(x: Expr, count: Expr) -> Expr:
    last = x.dtype.bits - 1
    return where((count < 0) | (count > last), 0, apply("shl", x, apply("and", count, last)))


def _shift_right(x: Expr, count: Expr) -> Expr:
    """Shift right. A count that is out of range leaves nothing but copies of the sign."""
    last = x.dtype.bits - 1
    return where((count < 0) | (count > last), -cast(x < 0, x.dtype), apply("shr", x, apply("and", count, last)))


def _dequantize(x: Expr, scale: Expr, zero: Expr) -> Expr:
    return (cast(x, scale.dtype) - cast(zero, scale.dtype)) * scale


def _flip_sign(x: Expr) -> Expr:
    """Change between a signed and an unsigned type, and keep the order: -128 to 127 become 0 to 255, and back."""
    signed = DType.integer(x.dtype.bits)
    flipped = apply("xor", bitcast(x, signed), signed.min)
    return bitcast(flipped, DType.integer(x.dtype.bits, not x.dtype.is_signed))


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
    "softplus": lambda x: maximum(x, 0) + apply("log1p", apply("exp", -apply("abs", x))),
    "softsign": lambda x: x / (1 + apply("abs", x)),
    "mish": _mish,
    "elu": lambda x, alpha: where(x < 0, alpha * apply("expm1", x), x),
    "celu": lambda x, alpha: where(x < 0, alpha * apply("expm1", x / alpha), x),
    "thresholded_relu": lambda x, threshold: where(x > threshold, x, 0),
    "shrink": lambda x, threshold, bias: where(x < -threshold, x + bias, where(x > threshold, x - bias, 0)),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -constant(1, x.dtype), x)),
    "pow": _power,
    "remainder": _remainder,
    "modulo": _modulo,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "is_nan": lambda x: ~equal(x, x),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "multiply_add": fma,
    "round_to": round_to,
    "round_bounded_to": lambda x, zero: round_to(bounded(x), zero),
    "quantize": lambda x, scale, zero: round_to(x / scale, zero),
    "dequantize": _dequantize,
    "centre": lambda x, zero: cast(x, INT32) - cast(zero, INT32),
    "flip_sign": _flip_sign,
    "look_up": look_up,
    **{name: partial(apply, name) for name in _PRIMITIVES},
    **{f"bits_as_{dtype}": partial(bitcast, dtype=dtype) for dtype in TENSOR_DTYPES if dtype != BOOL},
    **{f"to_{dtype}": partial(cast, dtype=dtype) for dtype in TENSOR_DTYPES},
}


@dataclass(frozen=True)
class Elementwise(Op):
    """One of `FUNCTIONS`, such as `Elementwise("add")`, on inputs that broadcast."""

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
