"""Elementwise functions applied one after another to a value that is still in registers."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from strop.ir.dtypes import DType
from strop.ir.expr import Expr, constant
from strop.ops.elementwise import Elementwise


class Result(Struct, frozen=True, tag="result"):
    """The value that the steps start from (0), or that of an earlier step (from 1)."""

    number: int


class Argument(Struct, frozen=True, tag="input"):
    """One of the inputs, broadcast to the value's shape."""

    number: int


class Scalar(Struct, frozen=True, tag="scalar"):
    value: float | int
    dtype: DType


class Step(Struct, frozen=True):
    function: str
    args: tuple[Result | Argument | Scalar, ...]


def apply_steps(steps: Sequence[Step], value: Expr, read: Callable[[int], Expr]) -> Expr:
    """`read` gives an input's matching element."""
    results = [value]

    def resolve(arg: Result | Argument | Scalar) -> Expr:
        if isinstance(arg, Scalar):
            return constant(arg.value, arg.dtype)
        return results[arg.number] if isinstance(arg, Result) else read(arg.number)

    for step in steps:
        results.append(Elementwise(step.function).element(*map(resolve, step.args)))
    return results[-1]
