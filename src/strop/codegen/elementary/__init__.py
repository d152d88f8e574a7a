"""Elementary functions of float32 and float64, in primitives that every vector unit has. Kernels call no library.

None of them counts on `fma` rounding only once, as some targets have no such instruction.
"""

from collections.abc import Callable

from strop.codegen.elementary import (
    exponential,
    gaussian,
    hyperbolic,
    logarithm,
    power,
    quantizing,
    remainder,
    trigonometric,
)
from strop.ir.expr import Expr

EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp_of_negative": exponential.exp_of_negative,
    "rough_exp_of_negative": exponential.rough_exp_of_negative,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "pow": power.power,
    "fmod": remainder.fmod,
    "round_to": quantizing.round_to,
    "erf": gaussian.erf,
    "gelu": gaussian.gelu,
    "gelu_tanh": gaussian.gelu_tanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
}
