"""Layers that carry a state from token to token: RNN, GRU, LSTM and linear attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.composites.arithmetic import inverse_root
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL, FLOAT32, INT64
from strop.ir.sizes import Dim, equals, is_open, least, maybe
from strop.ops.associate import Associate
from strop.ops.base import require, require_equal
from strop.ops.recurrent import Gru, Recurrent


@dataclass(frozen=True)
class RecurrentWeights:
    """The weights of all directions. `width` is the number of gates times the hidden size."""

    input: Value  # (directions, width, features)
    hidden: Value  # (directions, width, hidden size)
    bias: Value  # (directions, 2 * width): that of the input, then that of the hidden state
    peepholes: Value | None = None  # (directions, 3 * hidden size), for an LSTM
    hidden_parameters: Sequence[Value] = ()  # each (directions, width): an `IntegerLstm`'s scales and zero points


def recurrent_layer(
    g: GraphBuilder,
    cells: Sequence[Recurrent],
    x: Value,
    weights: RecurrentWeights,
    initial: Sequence[Value],
    lengths: Value | None = None,
    batch_first: bool = False,
) -> list[Value]:
    """Run one cell for each direction. One matrix product first projects the inputs of all time steps.

    `x` is (time, batch, features), and each initial state (directions, batch, hidden size). Return the hidden state
    at every time, (time, directions, batch, hidden size), and then each final state. With `batch_first`, the batch
    axis comes first in all of these.
    """
    order = (1, 0, 2) if batch_first else (0, 1, 2)  # between the caller's order of axes and (time, batch, ...)
    steps, batch, features = (x.shape[axis] for axis in order)
    directions, width, hidden = weights.hidden.shape

    bias, cell_inputs = _split_bias(g, cells[0], weights, hidden)
    matrix = g.reshape(weights.input, (directions * width, features))
    product = g.matmul(g.reshape(x, (steps * batch, features)), g.transpose(matrix, (1, 0)))
    product = g.apply("add", product, g.reshape(bias, (1, directions * width)))
    projected = g.transpose(g.reshape(product, (*x.shape[:2], directions * width)), order)

    feedback = g.transpose(weights.hidden, (0, 2, 1))
    initial = [g.transpose(state, order) for state in initial]
    is_valid = _valid_steps(g, lengths, steps, batch)
    sequences = []
    finals = []
    for direction, cell in enumerate(cells):
        start = g.concat([_part(g, state, 0, direction) for state in initial], 0)
        inputs = (_part(g, projected, 2, direction, width), g.pick(feedback, 0, direction), start, is_valid)
        states = g.emit(cell, *inputs, *(g.pick(values, 0, direction) for values in cell_inputs))
        sequences.append(_part(g, states, 1, 0))
        finals.append(g.pick(states, 0, 0 if cell.reverse else steps - 1))

    y = g.concat(sequences, 1)
    last = [g.concat([_part(g, final, 0, number) for final in finals], 0) for number in range(len(initial))]
    if lengths is not None:
        y = _zero_unless(g, g.reshape(is_valid, (steps, 1, batch, 1)), y)
        # A sample of length 0 ends in a state of zeros, as in ONNX Runtime.
        has_begun = g.reshape(g.pick(is_valid, 0, 0), (batch, 1))
        last = [_zero_unless(g, has_begun, state) for state in last]
    return [g.transpose(y, (2, 0, 1, 3)) if batch_first else y, *(g.transpose(state, order) for state in last)]


def _part(g: GraphBuilder, x: Value, axis: int, number: int, size: Dim = 1) -> Value:
    """Return one of the parts of `size` positions that an axis consists of."""
    return g.slice(x, {axis: AxisRange(number * size, size)})


def _valid_steps(g: GraphBuilder, lengths: Value | None, steps: Dim, batch: Dim) -> Value:
    """Return (time, batch) bools that are true within each sample's length."""
    if lengths is None:
        return g.broadcast(g.scalar(True, BOOL), (steps, batch))
    g.check_between(lengths, 0, steps, "sequence length")
    return g.apply("less", g.reshape(g.positions(steps), (steps, 1)), g.cast(lengths, INT64))


def _zero_unless(g: GraphBuilder, condition: Value, x: Value) -> Value:
    return x if g.is_all_true(condition) else g.apply("where", condition, x, g.scalar(0, x.dtype))


def _split_bias(g: GraphBuilder, cell: Recurrent, weights: RecurrentWeights, hidden: Dim) -> tuple[Value, list[Value]]:
    """Return what is added to the projection, and the parameters that only the cell can apply."""
    width = cell.gates * hidden
    input_bias = _part(g, weights.bias, 1, 0, width)
    hidden_bias = _part(g, weights.bias, 1, 1, width)
    cell_inputs = [*weights.hidden_parameters, *filter(None, [weights.peepholes])]
    if isinstance(cell, Gru) and cell.linear_before_reset:
        cell_inputs = [_part(g, hidden_bias, 1, 2, hidden)]
        hidden_bias = _zero_unless(g, g.apply("less", g.positions(width), 2 * hidden), hidden_bias)
    return g.apply("add", input_bias, hidden_bias), cell_inputs


def linear_attention(
    g: GraphBuilder,
    inputs: tuple[Value, Value, Value],
    head_counts: tuple[int, int, int],
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    """Return the output, the final state and every token's state.

    A recurrence gives each token's state (see `Associate`), and a matrix product reads it with the queries.

    inputs: queries, keys and values, each (batch, sequence, heads * size).
    head_counts: the heads of keys, and how many heads of values and of queries share each of them.
    decay: the logarithm of the factor by which the state shrinks at each token.
    rate: that of the delta rule.
    """
    queries, keys, values = inputs
    heads, writers, readers = head_counts
    batch, steps, _ = queries.shape
    key_size = keys.shape[-1] // heads
    value_size = values.shape[-1] // (heads * writers)

    def by_token(x: Value, *choices: tuple[int, int, int, int]) -> Value:
        """Return `x` as (sequence, batch, head, its value head, row, column), by the first choice that fits.

        A second choice has one value for a run of those in the first.
        """
        problem = f"{x.type} does not hold heads of {list(choices[0])} for each token"
        require_equal(x.shape[:-1], (batch, steps), problem)
        fitting = [axes for axes in choices if maybe(equals(x.shape[2], prod(axes)))]
        require(bool(fitting), problem)
        if len(fitting) > 1 and x.shape[2] != prod(fitting[0]):  # only a run can tell which it is
            all_values, runs = map(prod, fitting)
            by_run = g.reshape(x, (batch, steps, runs, x.shape[2] // runs))
            x = g.broadcast_to(by_run, (batch, steps, runs, all_values // runs), problem)
        else:
            require(equals(x.shape[2], prod(fitting[0])), problem)
        return g.transpose(g.reshape(x, (batch, steps, *fitting[0])), (1, 0, 2, 3, 4, 5))

    shape = (batch, heads * writers, key_size, value_size)
    initial = past or g.broadcast(g.scalar(0, FLOAT32), shape)
    require_equal(initial.shape, shape, f"past_state must have shape {list(shape)}, not {list(initial.shape)}")
    decays = g.constant(np.ones((1,) * 6, FLOAT32))
    if decay is not None:
        decays = by_token(g.apply("exp", decay), (heads, writers, key_size, 1), (heads, writers, 1, 1))
    operands = [
        g.reshape(initial, (batch, heads, writers, key_size, value_size)),
        by_token(keys, (heads, 1, key_size, 1)),
        by_token(values, (heads, writers, 1, value_size)),
        decays,
    ]
    if rate is not None:
        operands.append(by_token(rate, (heads, writers, 1, 1), (1, 1, 1, 1)))
    states = g.emit(Associate(), *operands)
    read = g.matmul(by_token(queries, (heads, 1, readers, key_size)), states)
    read = g.apply("mul", read, inverse_root(key_size) if scale is None else scale)
    output = g.reshape(g.transpose(read, (1, 0, 2, 3, 4, 5)), (batch, steps, heads * writers * readers * value_size))
    count = least(steps, 1)
    last = g.reshape(g.slice(states, {0: AxisRange(steps - count, count)}), (count, *shape))
    if is_open(count):  # a run with no tokens ends in the initial state
        final = g.pick(g.concat([g.reshape(initial, (1, *shape)), last], 0), 0, count)
    else:
        final = g.reshape(last, shape) if count else initial
    history = g.transpose(g.reshape(states, (steps, *shape)), (1, 0, 2, 3, 4))
    return output, final, history
