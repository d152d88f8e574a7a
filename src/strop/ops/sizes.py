"""Open sizes as data. These operators have no inputs: their elements follow from their fields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar, TypeAlias

from strop.ir.dtypes import INT64, DType
from strop.ir.expr import Expr, cast, constant, ravel, where
from strop.ir.size_code import real_code
from strop.ir.sizes import REAL_FUNCTIONS, Dim, Real, maybe
from strop.ir.tensor import Shape, Tensor, compute
from strop.ops.base import Op, require

Formula: TypeAlias = Dim | Real | float  # one element of a tensor that follows from sizes

_UNARY = ("float32", "sqrt", "floor", "ceil", "round")  # the other functions of a `Real` take two arguments


@dataclass(frozen=True)
class FromSizes(Op):
    """A small tensor with a formula for each element, such as a shape or `1 / sqrt(n)`.

    The formulas are in postfix order, one after the other, as in `(1.0, n, "sqrt", "div")`. So each dim stands by
    itself, where a kernel can rename it.
    """

    kind: ClassVar[str] = "from_sizes"

    shape: Shape
    dtype: DType
    postfix: tuple[Dim | float | str, ...]

    @classmethod
    def of(cls, shape: Shape, dtype: DType, formulas: Iterable[Formula]) -> "FromSizes":
        return cls(shape, dtype, tuple(item for formula in formulas for item in _postfix(formula)))

    @property
    def formulas(self) -> list[Formula]:
        """The elements, in row-major order."""
        stack: list[Formula] = []
        for item in self.postfix:
            if isinstance(item, str):
                count = 1 if item in _UNARY else 2
                require(item in REAL_FUNCTIONS and len(stack) >= count, f"{item!r} has no place in a formula")
                stack[-count:] = [Real.of(item, *stack[-count:])]
            else:
                stack.append(item)
        return stack

    def define(self, *inputs: Tensor) -> Tensor:
        formulas = self.formulas
        require(len(formulas) == prod(self.shape) > 0, f"shape {list(self.shape)} needs one formula for each element")
        elements = [cast(self._code(formula), self.dtype) for formula in formulas]

        def pick(position: Expr) -> Expr:
            result = elements[-1]
            for number in reversed(range(len(elements) - 1)):
                result = where(position <= number, elements[number], result)
            return result

        return compute(self.shape, lambda i: pick(ravel(i, self.shape)), self.kind)

    def _code(self, formula: Formula) -> Expr:
        if self.dtype.is_float or isinstance(formula, Real):
            return real_code(formula, constant)
        return constant(formula, INT64)


def _postfix(formula: Formula) -> Iterator[Dim | float | str]:
    if isinstance(formula, Real):
        for argument in formula.args:
            yield from _postfix(argument)
        yield formula.name
    else:
        yield formula


@dataclass(frozen=True)
class Progression(Op):
    """The int64 vector of `count` numbers that begins at `start` and goes on by `step`."""

    kind: ClassVar[str] = "progression"

    count: Dim
    start: Dim = 0
    step: Dim = 1

    def define(self, *inputs: Tensor) -> Tensor:
        require(maybe(self.count >= 0), f"a progression cannot have {self.count} elements")
        return compute((self.count,), lambda i: cast(i[0] * self.step + self.start, INT64), self.kind)
