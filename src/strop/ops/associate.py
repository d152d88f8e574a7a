"""The recurrence of linear attention: a matrix that associates keys with values."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.expr import Expr
from strop.ir.tensor import Indices, Tensor, TensorType, compute, reduce, scan
from strop.ops.base import Op, broadcast_shapes, require


@dataclass(frozen=True)
class Associate(Op):
    """The state after each time step: `decay * state + outer(key, value)`.

    Inputs: the initial state (*heads, key size, value size); keys, values and decays, which broadcast to it after
    an axis of time; and optionally rates. With those, the delta rule replaces the value by
    `rate * (value - what the decayed state recalls for the key)`.
    """

    kind: ClassVar[str] = "associate"

    def define(self, *inputs: Tensor) -> Tensor:
        initial, keys, values, decays, *rates = inputs
        shape = (keys.shape[0], *initial.shape)
        fits = all(x.rank == len(shape) and broadcast_shapes(x.shape, shape) == shape for x in inputs[1:])
        require(fits, f"the inputs must broadcast to the states {list(shape)}")
        *heads, key_size, value_size = initial.shape

        def advance(state: Tensor, time: Expr) -> Tensor:
            decayed = compute(state.shape, lambda i: state[i] * decays[time, *i])

            def term(i: Indices, r: Indices) -> Expr:
                at = (*i[:-2], r[0], i[-1])
                return decayed[at] * keys[time, *at]

            recalled = reduce("sum", (*heads, 1, value_size), (key_size,), term, "recalled")

            def written(i: Indices) -> Expr:
                return rates[0][time, *i] * (values[time, *i] - recalled[i]) if rates else values[time, *i]

            return compute(state.shape, lambda i: decayed[i] + keys[time, *i] * written(i), "state")

        return scan(shape[0], initial, advance, "states")

    def flops(self, *inputs: TensorType) -> int:
        return 6 * self.output_type(*inputs).size
