"""Linear attention: a recurrence gives each token's state, and a matrix product reads it with the queries."""

from math import prod

import numpy as np

from strop.frontends.onnx.context import Held, NodeContext
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOAT32, converts, typed
from strop.frontends.onnx.refusals import invalid
from strop.graph.graph import Constant, Value
from strop.ir.expr import FLOAT
from strop.ops import MatMul
from strop.ops.associate import Associate
from strop.ops.base import require


def _head_counts(node: NodeContext) -> tuple[int, int, int]:
    """The heads of keys, and how many heads of values and of queries share each."""
    queries, keys = node.integer("q_num_heads"), node.integer("kv_num_heads")
    values = node.integer("v_num_heads", 0)
    fits = min(queries, keys) > 0 and (
        queries == keys and values > 0 and values % keys == 0 if values else queries % keys == 0
    )
    require(fits, f"{queries} heads of queries and {values or keys} of values cannot share {keys} of keys")
    return keys, values // keys or 1, queries // keys


@converts("LinearAttention", limit="no float64; every token's state is held in memory")
def linear_attention(node: NodeContext) -> list[Value | Held]:
    node.ignore("chunk_size")  # a hint
    rule = node.choice("update_rule", ("gated_delta", "linear", "gated", "delta"))
    past, decay, rate = map(node.optional, (3, 4, 5))
    if (decay is not None, rate is not None) != ("gated" in rule, "delta" in rule):
        raise invalid(f"the inputs decay and beta do not match update_rule={rule!r}")
    require(len(typed(node.input(0), FLOAT32).shape) == 3, f"the queries {node.input(0).type} must have three axes")
    batch, steps, _ = node.input(0).shape
    heads, writers, readers = _head_counts(node)
    key_size, value_size = node.input(1).shape[-1] // heads, node.input(2).shape[-1] // (heads * writers)

    def by_step(x: Value, *choices: tuple[int, int, int, int]) -> Value:
        """(batch, steps, packed) as (steps, batch, head, its value head, row, column), by the first choice to fit."""
        fitting = [axes for axes in choices if x.shape == (batch, steps, prod(axes))]
        require(bool(fitting), f"{x.type} does not hold heads of {list(choices[0])} for each token")
        return node.transpose(node.reshape(x, (batch, steps, *fitting[0])), (1, 0, 2, 3, 4, 5))

    shape = (batch, heads * writers, key_size, value_size)
    initial = past or Constant.of(np.zeros(shape, FLOAT))
    require(initial.shape == shape, f"past_state must have shape {list(shape)}, not {list(initial.shape)}")
    decays: Value = Constant.of(np.ones((1,) * 6, FLOAT))
    if decay is not None:
        decays = by_step(node.apply("exp", decay), (heads, writers, key_size, 1), (heads, writers, 1, 1))
    states = node.emit(
        Associate(),
        node.reshape(initial, (batch, heads, writers, key_size, value_size)),
        by_step(node.input(1), (heads, 1, key_size, 1)),
        by_step(node.input(2), (heads, writers, 1, value_size)),
        decays,
        *([] if rate is None else [by_step(rate, (heads, writers, 1, 1), (1, 1, 1, 1))]),
    )
    read = node.emit(MatMul(), by_step(node.input(0), (heads, 1, readers, key_size)), states)
    read = node.apply("mul", read, node.real("scale", 0) or key_size**-0.5)
    output = node.reshape(
        node.transpose(read, (1, 0, 2, 3, 4, 5)), (batch, steps, heads * writers * readers * value_size)
    )
    final = node.reshape(take_ranges(node, states, {0: range(steps - 1, steps)}), shape) if steps else initial
    history = node.transpose(node.reshape(states, (steps, *shape)), (1, 0, 2, 3, 4))
    return [output, *(Held(x, node.declared_type(0 if past is None else 3)) for x in (final, history))]
