"""RNN, GRU and LSTM: one matrix product projects the inputs of all steps, and a recurrence runs each direction."""

from collections.abc import Sequence

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.constants import positions, scalar
from strop.frontends.onnx.converters.indexing import check_between
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.graph.graph import Constant, Value
from strop.ops import Concat, MatMul
from strop.ops.base import require
from strop.ops.recurrent import Activation, Gru, Lstm, Recurrent, Rnn

_CELLS: dict[str, tuple[type[Recurrent], tuple[str, ...]]] = {
    "RNN": (Rnn, ("Tanh",)),
    "GRU": (Gru, ("Sigmoid", "Tanh")),
    "LSTM": (Lstm, ("Sigmoid", "Tanh", "Tanh")),
}
# Each one's function, and the defaults of the alpha and beta that it takes: None where runtimes disagree on one.
_ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "affine": ("affine", (None, None)),
    "elu": ("elu", (1,)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "leakyrelu": ("leaky_relu", (0.01,)),
    "relu": ("relu", ()),
    "scaledtanh": ("scaled_tanh", (None, None)),
    "sigmoid": ("sigmoid", ()),
    "softplus": ("softplus", ()),
    "softsign": ("softsign", ()),
    "tanh": ("tanh", ()),
    "thresholdedrelu": ("thresholded_relu", (None,)),
}


def _activations(node: NodeContext, defaults: tuple[str, ...], directions: int) -> list[tuple[Activation, ...]]:
    names, each = node.texts("activations") or defaults * directions, len(defaults)
    # RNN's default names two activations even for one direction, so exporters do too.
    if len(names) != each * directions and (node.op_type, len(names)) != ("RNN", 2):
        raise invalid(f"it needs {each * directions} activations, not {len(names)}")
    supplies = (iter(node.reals("activation_alpha", ())), iter(node.reals("activation_beta", ())))

    def read(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise unsupported(f"the activation {name!r}")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        given = [next(supply, fallback) for supply, fallback in zip(supplies, fallbacks)]
        if None in given:
            raise unsupported(f"{name} without its parameters", "Give them in activation_alpha and activation_beta")
        return function, tuple(float(value) for value in given if value is not None)

    return [tuple(map(read, names[number * each :][:each])) for number in range(directions)]


def _recurrences(node: NodeContext) -> list[Recurrent]:
    cell, defaults = _CELLS[node.op_type]
    direction = node.choice("direction", ("forward", "reverse", "bidirectional"))
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    clip = node.real("clip", np.inf)
    require(clip > 0, f"clip must be positive, not {clip:g}")
    own = {
        name: node.flag(name)
        for name in {"GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}.get(node.op_type, ())
    }
    return [
        cell(activations, reverse, None if clip == np.inf else clip, **own)
        for activations, reverse in zip(_activations(node, defaults, len(reversals)), reversals)
    ]


def _shaped(node: NodeContext, position: int, role: str, shape: tuple[int, ...]) -> Value:
    """An input that is zeros if left out."""
    dtype = node.input(0).dtype
    x = node.optional(position) or Constant.of(np.zeros(shape, dtype))
    require(x.shape == shape, f"{role} must have shape {list(shape)}, not {list(x.shape)}")
    return typed(x, (dtype,))


def _cut(node: NodeContext, x: Value, axis: int, number: int, size: int = 1) -> Value:
    return take_ranges(node, x, {axis: range(number * size, (number + 1) * size)})


def _pick(node: NodeContext, x: Value, number: int) -> Value:
    return node.reshape(_cut(node, x, 0, number), x.shape[1:])


def _joined(node: NodeContext, axis: int, parts: Sequence[Value]) -> Value:
    return parts[0] if len(parts) == 1 else node.emit(Concat(axis), *parts)


def _counted_steps(node: NodeContext, steps: int, batch: int) -> Value:
    if (lengths := node.optional(4)) is None:
        return Constant.of(np.ones((steps, batch), bool))
    require(lengths.shape == (batch,), f"sequence_lens {lengths.type} needs one length for each of {batch} samples")
    check_between(node, lengths, 0, steps, "sequence length")
    return node.apply("less", node.reshape(positions(steps), (steps, 1)), node.cast(lengths, "int64"))


def _zero_unless(node: NodeContext, counted: Value, x: Value) -> Value:
    if (known := node.contents(counted)) is not None and known.all():
        return x
    return node.apply("where", counted, x, scalar(0, x.dtype))


def _bias_and_own_inputs(node: NodeContext, op: Recurrent, directions: int, hidden: int) -> tuple[Value, list[Value]]:
    """What is added to the projection, and what only the cell can apply. Each has a row for each direction."""
    width = op.gates * hidden
    both = _shaped(node, 3, "B", (directions, 2 * width))
    outer, inner = _cut(node, both, 1, 0, width), _cut(node, both, 1, 1, width)
    own = []
    if isinstance(op, Gru) and op.linear_before_reset:
        own = [_cut(node, inner, 1, 2, hidden)]
        inner = _zero_unless(node, Constant.of(np.arange(width) < 2 * hidden), inner)
    elif isinstance(op, Lstm) and node.optional(7) is not None:
        own = [_shaped(node, 7, "P", (directions, 3 * hidden))]
    return node.apply("add", outer, inner), own


@converts(*_CELLS, limit="Affine, ScaledTanh and ThresholdedRelu need their alpha and beta given")
def recurrent(node: NodeContext) -> list[Value]:
    x, ops, batch_first = typed(node.input(0), FLOATS), _recurrences(node), node.flag("layout")
    node.ignore("output_sequence")  # before opset 7, it said whether Y is wanted
    fits = len(x.shape) == len(node.input(1).shape) == len(node.input(2).shape) == 3
    require(fits, "X, W and R must have three axes each")
    order = (1, 0, 2) if batch_first else (0, 1, 2)  # between the model's layout and (steps, batch, ...)
    steps, batch, features = (x.shape[axis] for axis in order)
    require(steps > 0, "the sequence is empty")
    directions, hidden = len(ops), node.integer("hidden_size", node.input(2).shape[2])
    width = ops[0].gates * hidden

    bias, own = _bias_and_own_inputs(node, ops[0], directions, hidden)
    weights = node.reshape(_shaped(node, 1, "W", (directions, width, features)), (directions * width, features))
    product = node.emit(MatMul(), node.reshape(x, (steps * batch, features)), node.transpose(weights, (1, 0)))
    product = node.apply("add", product, node.reshape(bias, (1, directions * width)))
    projected = node.transpose(node.reshape(product, (*x.shape[:2], directions * width)), order)

    feedback = node.transpose(_shaped(node, 2, "R", (directions, width, hidden)), (0, 2, 1))
    state_shape = tuple((directions, batch, hidden)[axis] for axis in order)
    roles = ("initial_h", "initial_c")[: ops[0].parts]
    initial = [node.transpose(_shaped(node, 5 + part, role, state_shape), order) for part, role in enumerate(roles)]
    counted = _counted_steps(node, steps, batch)
    sequences, finals = [], []
    for number, op in enumerate(ops):
        start = _joined(node, 0, [_cut(node, part, 0, number) for part in initial])
        inputs = (_cut(node, projected, 2, number, width), _pick(node, feedback, number), start, counted)
        states = node.emit(op, *inputs, *(_pick(node, values, number) for values in own))
        sequences.append(_cut(node, states, 1, 0))
        finals.append(_pick(node, states, 0 if op.reverse else steps - 1))

    y = _zero_unless(node, node.reshape(counted, (steps, 1, batch, 1)), _joined(node, 1, sequences))
    # ONNX is silent on a sample of length 0. ONNX Runtime gives it a final state of zeros.
    began = node.reshape(_pick(node, counted, 0), (batch, 1))
    last = [_joined(node, 0, [_cut(node, final, 0, part) for final in finals]) for part in range(len(roles))]
    last = [node.transpose(_zero_unless(node, began, state), order) for state in last]
    return [node.transpose(y, (2, 0, 1, 3)) if batch_first else y, *last]
