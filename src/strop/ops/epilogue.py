"""A kernel's epilogue: elementwise functions that are applied, step by step, to a value that is still in registers.

`relu(value + bias)`, where the bias is the kernel's input 2:

    EpilogueStep("add", (StepResult(0), Argument(2)))
    EpilogueStep("relu", (StepResult(1),))

The fields and tags below are stored in tuning records, and decide a variant's id.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from strop.ir.dtypes import DType
from strop.ir.expr import Expr, constant
from strop.ops.elementwise import Elementwise


class StepResult(Struct, frozen=True, tag="result"):
    """The value that the epilogue starts from (0), or that of an earlier step (from 1)."""

    number: int


class Argument(Struct, frozen=True, tag="input"):
    """One of the kernel's inputs, broadcast to the value's shape."""

    number: int


class Scalar(Struct, frozen=True, tag="scalar"):
    """A number that is written into the code."""

    value: float | int
    dtype: DType


class EpilogueStep(Struct, frozen=True):
    """One call of a function in `ops.elementwise.FUNCTIONS`."""

    function: str
    args: tuple[StepResult | Argument | Scalar, ...]


def apply_epilogue(
    steps: Sequence[EpilogueStep],
    value: Expr,
    read: Callable[[int], Expr],
    substitutes: Mapping[str, Callable[..., Expr]] | None = None,
) -> Expr:
    """Return the last step's result for one element. `read(n)` gives the matching element of input n.

    `substitutes` take the place of the functions that have their names.
    """
    results = [value]

    def resolve(arg: StepResult | Argument | Scalar) -> Expr:
        if isinstance(arg, Scalar):
            return constant(arg.value, arg.dtype)
        return results[arg.number] if isinstance(arg, StepResult) else read(arg.number)

    for step in steps:
        function = (substitutes or {}).get(step.function) or Elementwise(step.function).element
        results.append(function(*map(resolve, step.args)))
    return results[-1]
