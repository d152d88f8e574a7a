"""Running sums, products and log-sum-exps along an axis."""

from dataclasses import dataclass
from math import inf
from typing import ClassVar, Literal, TypeAlias

from strop.ir.expr import Expr, apply, constant, equal, maximum, where
from strop.ir.tensor import Indices, Tensor, combine, compute, identity, scan
from strop.ops.base import Op, require

Accumulator: TypeAlias = Literal["sum", "product", "log_sum_exp"]


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    distance = where(equal(a, b), 0, apply("abs", a - b))  # equal infinities have no difference
    return maximum(a, b) + apply("log1p", apply("exp", -distance))


@dataclass(frozen=True)
class Cumulative(Op):
    kind: ClassVar[str] = "cumulative"

    accumulator: Accumulator
    axis: int
    exclusive: bool = False  # each result leaves out its own element
    reverse: bool = False

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        axis = self.axis
        accumulator = self.accumulator
        require(0 <= axis < x.rank, f"{x.type} has no axis {axis}")
        length = x.shape[axis]
        others = x.shape[:axis] + x.shape[axis + 1 :]
        nothing = constant(-inf, x.dtype) if accumulator == "log_sum_exp" else identity(accumulator, x.dtype)

        def in_order(position: Expr) -> Expr:
            return length - 1 - position if self.reverse else position

        def join(total: Expr, element: Expr) -> Expr:
            if accumulator == "log_sum_exp":
                return _log_add_exp(total, element)
            return combine(accumulator, total, element)

        def advance(total: Tensor, time: Expr) -> Tensor:
            return compute(others, lambda i: join(total[i], x[*i[:axis], in_order(time), *i[axis:]]))

        totals = scan(length, compute(others, lambda _: nothing), advance, "totals")

        def result(i: Indices) -> Expr:
            time = in_order(i[axis]) - 1 if self.exclusive else in_order(i[axis])
            return totals.padded((time, *i[:axis], *i[axis + 1 :]), nothing)

        return compute(x.shape, result)
