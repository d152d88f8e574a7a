"""Cheaper forms of activations, for the epilogue of a kernel whose precision is narrow anyway."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from strop.ir.expr import Expr, apply, constant, fma, maximum, minimum

# Minimax fits of the fourth root of GELU's weight at `-t`, highest power first. Each stays negative after its one root.
_GELU = (-0.00064337741, 0.0040118576, 0.0053023656, -0.050870896, -0.1675603, 0.84089011)
_GELU_TANH = (-0.00057784543, 0.0034455017, 0.0063692166, -0.051354815, -0.16748066, 0.84088832)
_PAST_THE_ROOTS = 5.0


def _gelu(coefficients: Sequence[float], x: Expr) -> Expr:
    """GELU is `max(x, 0) - t * weight(-t)`, where `t` is `abs(x)`. This weight is off by at most 2e-5.

    Only a positive `x` is clamped, so that infinities come out as they do from `x * weight(x)`.
    """
    t = apply("abs", minimum(x, _PAST_THE_ROOTS))
    root = constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        root = fma(root, t, coefficient)
    root = maximum(root, 0)
    square = root * root
    return fma(-t, square * square, maximum(x, 0))


ROUGH_FUNCTIONS: Mapping[str, Callable[[Expr], Expr]] = {
    "gelu": partial(_gelu, _GELU),
    "gelu_tanh": partial(_gelu, _GELU_TANH),
}
ROUGH_INSTRUCTIONS = 11  # that each takes
