"""One direction of a recurrent layer, after its inputs have been projected."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from strop.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from strop.ir.expr import Expr, cast, clamp, constant, where
from strop.ir.tensor import Indices, Tensor, TensorType, compute, reduce, scan
from strop.ops.base import Op, require, require_equal
from strop.ops.elementwise import FUNCTIONS
from strop.ops.quantization import QuantizationParameters

Activation: TypeAlias = tuple[str, tuple[float, ...]]  # a function's name and its parameters
Gate: TypeAlias = Callable[[int, Expr, Expr], Expr]  # by the gate's number, the sample and the unit

_OWN_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "affine": lambda x, slope, offset: x * slope + offset,
    "scaled_tanh": lambda x, outer, inner: FUNCTIONS["tanh"](x * inner) * outer,
}


@dataclass(frozen=True)
class Recurrent(Op, ABC):
    """The state after each time step, (steps, parts, batch, hidden), where part 0 is the layer's output.

    Inputs: the projected inputs (steps, batch, gates * hidden), the recurrent weights (hidden, gates * hidden),
    the initial state (parts, batch, hidden), whether each step counts (steps, batch), and any of the cell's own.
    A step that does not count keeps the state.
    """

    gates: ClassVar[int]
    parts: ClassVar[int] = 1

    activations: tuple[Activation, ...]
    reverse: bool = False
    clip: float | None = None  # of each gate, before its activation

    @abstractmethod
    def cell(self, given: Gate, weights: Tensor, state: Tensor, *own: Tensor) -> Tensor:
        """Return the next state."""

    def define(self, *inputs: Tensor) -> Tensor:
        projected, weights, initial, counts, *own = inputs
        steps = projected.shape[0]
        _, batch, hidden = initial.shape
        width = self.gates * hidden
        shapes = ((steps, batch, width), (hidden, width), (self.parts, batch, hidden), (steps, batch))
        for x, shape in zip(inputs, shapes):
            require_equal(x.shape, shape, f"the inputs must have shapes {shapes}")

        def ordered(time: Expr) -> Expr:
            return steps - 1 - time if self.reverse else time

        def advance(state: Tensor, time: Expr) -> Tensor:
            at = ordered(time)
            new = self.cell(lambda gate, n, unit: projected[at, n, unit + gate * hidden], weights, state, *own)
            return compute(state.shape, lambda i: where(counts[at, i[1]], new[i], state[i]), "state")

        states = scan(steps, initial, advance, "states")
        return compute(states.shape, lambda i: states[ordered(i[0]), *i[1:]])

    def flops(self, *inputs: TensorType) -> int:
        return 2 * inputs[0].size * inputs[1].shape[0]

    def activate(self, number: int, x: Expr) -> Expr:
        name, parameters = self.activations[number]
        return (_OWN_ACTIVATIONS.get(name) or FUNCTIONS[name])(x, *(constant(p, x.dtype) for p in parameters))

    def gate(self, number: int, x: Expr) -> Expr:
        return self.activate(number, x if self.clip is None else clamp(x, -self.clip, self.clip))


def _fed_back(state: Tensor, weights: Tensor, gates: range) -> Gate:
    """Return the product of the state's first part with the weights of some gates."""
    _, batch, hidden = state.shape

    def term(i: Indices, r: Indices) -> Expr:
        return state[0, i[0], r[0]] * weights[r[0], i[1] + gates.start * hidden]

    product = reduce("sum", (batch, len(gates) * hidden), (hidden,), term, "gates")
    return lambda gate, n, unit: product[n, unit + (gate - gates.start) * hidden]


@dataclass(frozen=True)
class Rnn(Recurrent):
    kind: ClassVar[str] = "rnn"
    gates: ClassVar[int] = 1

    def cell(self, given: Gate, weights: Tensor, state: Tensor, *own: Tensor) -> Tensor:
        fed = _fed_back(state, weights, range(1))
        return compute(state.shape, lambda i: self.gate(0, given(0, *i[1:]) + fed(0, *i[1:])))


@dataclass(frozen=True)
class Gru(Recurrent):
    """Gates: update, reset, candidate. If `linear_before_reset`, it takes the candidate's recurrent bias (hidden)."""

    kind: ClassVar[str] = "gru"
    gates: ClassVar[int] = 3

    linear_before_reset: bool = False

    def cell(self, given: Gate, weights: Tensor, state: Tensor, *own: Tensor) -> Tensor:
        fed = _fed_back(state, weights, range(3 if self.linear_before_reset else 2))
        update = compute(state.shape, lambda i: self.gate(0, given(0, *i[1:]) + fed(0, *i[1:])))
        reset = compute(state.shape, lambda i: self.gate(0, given(1, *i[1:]) + fed(1, *i[1:])))
        if self.linear_before_reset:
            recalled = compute(state.shape, lambda i: reset[i] * (fed(2, *i[1:]) + own[0][i[2]]))
        else:
            # A sum of one term is stored, where a plain stage would be computed again for every column of the product.
            kept = reduce("sum", state.shape, (1,), lambda i, _: reset[i] * state[i], "kept")
            fed_after_reset = _fed_back(kept, weights, range(2, 3))
            recalled = compute(state.shape, lambda i: fed_after_reset(2, *i[1:]))
        candidate = compute(state.shape, lambda i: self.gate(1, given(2, *i[1:]) + recalled[i]))
        return compute(state.shape, lambda i: (1 - update[i]) * candidate[i] + update[i] * state[i])


@dataclass(frozen=True)
class Lstm(Recurrent):
    """Gates: input, output, forget, candidate. Part 1 of the state is the cell. It may take peepholes (3 * hidden)."""

    kind: ClassVar[str] = "lstm"
    gates: ClassVar[int] = 4
    parts: ClassVar[int] = 2

    input_forget: bool = False  # forget as much as is let in

    def cell(self, given: Gate, weights: Tensor, state: Tensor, *own: Tensor) -> Tensor:
        return self.next_state(given, _fed_back(state, weights, range(4)), state, *own)

    def next_state(self, given: Gate, fed: Gate, state: Tensor, *own: Tensor) -> Tensor:
        hidden = state.shape[2]

        def element(i: Indices) -> Expr:
            part, n, unit = i

            def opening(gate: int, cell: Expr) -> Expr:
                total = given(gate, n, unit) + fed(gate, n, unit)
                return self.gate(0, total + own[0][unit + gate * hidden] * cell if own else total)

            old = state[1, n, unit]
            admit = opening(0, old)
            keep = 1 - admit if self.input_forget else opening(2, old)
            new = keep * old + admit * self.gate(1, given(3, n, unit) + fed(3, n, unit))
            return where(part < 1, opening(1, new) * self.activate(2, new), new)

        return compute(state.shape, element)


@dataclass(frozen=True)
class IntegerLstm(Lstm):
    """An LSTM with int8 recurrent weights. Each step quantises the hidden state of the whole batch by its range.

    Its own inputs are a scale for each column of the weights, their zero points if it has any, and then any peepholes.
    """

    kind: ClassVar[str] = "integer_lstm"

    has_zero_points: bool = False

    @property
    def parameter_count(self) -> int:
        """How many of its own inputs are about the weights."""
        return 2 if self.has_zero_points else 1

    @property
    def in_floats(self) -> Lstm:
        """The cell that does the same with its gates."""
        return Lstm(self.activations, self.reverse, self.clip, self.input_forget)

    def cell(self, given: Gate, weights: Tensor, state: Tensor, *own: Tensor) -> Tensor:
        require(weights.dtype == INT8, f"the recurrent weights must be int8, not {weights.dtype}")
        _, batch, hidden = state.shape
        output = compute((batch, hidden), lambda i: state[0, *i])
        parameters = QuantizationParameters().define(output)
        scale = parameters[0]
        zero = cast(parameters[1], UINT8)

        def centred(i: Indices, _: Indices) -> Expr:
            return FUNCTIONS["centre"](FUNCTIONS["quantize"](output[i], scale, zero), zero)

        def term(i: Indices, r: Indices) -> Expr:
            weight = cast(weights[r[0], i[1]], INT32)
            return integers[i[0], r[0]] * (weight - cast(own[1][i[1]], INT32) if self.has_zero_points else weight)

        def fed(gate: int, n: Expr, unit: Expr) -> Expr:
            column = unit + gate * hidden
            return cast(sums[n, column], FLOAT32) * (scale * own[0][column])

        integers = reduce("sum", output.shape, (1,), centred, "integers")  # a sum of one term, so that it is stored
        sums = reduce("sum", (batch, self.gates * hidden), (hidden,), term, "gates")
        return self.next_state(given, fed, state, *own[self.parameter_count :])
