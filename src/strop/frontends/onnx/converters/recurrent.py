"""RNN, GRU and LSTM, and ONNX Runtime's LSTM with quantised weights."""

from collections.abc import Sequence

import numpy as np

from strop.errors import unsupported
from strop.frontends.onnx.converters.quantization import BYTES
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, GraphBuilder, require_dtype
from strop.graph.composites.quantization import dequantize, quantize_dynamically
from strop.graph.composites.recurrent import RecurrentWeights, recurrent_layer
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, INT8, INT64, DType
from strop.ir.tensor import Shape
from strop.ops import Reduce
from strop.ops.base import require, require_equal
from strop.ops.recurrent import Activation, Gru, IntegerLstm, Lstm, Recurrent, Rnn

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


def _activations(node: OnnxNode, defaults: tuple[str, ...], directions: int) -> list[tuple[Activation, ...]]:
    names = node.texts("activations") or defaults * directions
    each = len(defaults)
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


def _recurrences(node: OnnxNode) -> list[Recurrent]:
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


def _shaped(
    g: GraphBuilder, node: OnnxNode, position: int, role: str, shape: Shape, dtype: DType | None = None
) -> Value:
    """Return an input that is zeros if left out. By default it must have the type of X."""
    dtype = dtype or node.input(0).dtype
    x = node.optional(position) or g.broadcast(g.scalar(0, dtype), shape)
    require_equal(x.shape, shape, f"{role} must have shape {list(shape)}, not {list(x.shape)}")
    return require_dtype(x, (dtype,))


def _layer(
    g: GraphBuilder, node: OnnxNode, ops: Sequence[Recurrent], hidden_parameters: Sequence[Value] = ()
) -> list[Value]:
    x = require_dtype(node.input(0), FLOATS)
    batch_first = node.flag("layout")
    node.ignore("output_sequence")  # before opset 7, it said whether Y is wanted
    fits = len(x.shape) == len(node.input(1).shape) == len(node.input(2).shape) == 3
    require(fits, "X, W and R must have three axes each")
    steps, batch, features = (x.shape[1], x.shape[0], x.shape[2]) if batch_first else x.shape
    require(steps > 0, "the sequence is empty")
    directions = len(ops)
    hidden = node.integer("hidden_size") if node.has("hidden_size") else node.input(2).shape[2]
    width = ops[0].gates * hidden
    has_peepholes = isinstance(ops[0], Lstm) and node.optional(7) is not None
    weights = RecurrentWeights(
        bias=_shaped(g, node, 3, "B", (directions, 2 * width)),
        peepholes=_shaped(g, node, 7, "P", (directions, 3 * hidden)) if has_peepholes else None,
        input=_shaped(g, node, 1, "W", (directions, width, features)),
        hidden=_shaped(g, node, 2, "R", (directions, width, hidden), INT8 if hidden_parameters else None),
        hidden_parameters=hidden_parameters,
    )
    state_shape = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    roles = ("initial_h", "initial_c")[: ops[0].parts]
    initial = [_shaped(g, node, 5 + number, role, state_shape) for number, role in enumerate(roles)]
    lengths = node.optional(4)
    if lengths is not None:
        problem = f"sequence_lens {lengths.type} needs one length for each of {batch} samples"
        require_equal(lengths.shape, (batch,), problem)
    return recurrent_layer(g, ops, x, weights, initial, lengths, batch_first)


@converts(*_CELLS, limit="Affine, ScaledTanh and ThresholdedRelu need their alpha and beta given")
def convert_recurrent(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    return _layer(g, node, _recurrences(node))


def _quantized_weights(g: GraphBuilder, node: OnnxNode, position: int, scale: int) -> tuple[Value, Value, Value]:
    """Return int8 weights as (directions, width, depth), and their scales and zero points as (directions, width)."""
    stored = require_dtype(node.input(position), BYTES)
    require(len(stored.shape) == 3, "X, W and R must have three axes each")
    directions, _, width = stored.shape

    def for_each_column(parameter: Value) -> Value:
        problem = f"a scale or zero point of {stored.type} must be {[directions]} or {[directions, width]}"
        require(parameter.shape in ((directions,), (directions, width)), problem)
        return g.broadcast(g.reshape(parameter, (*parameter.shape, 1)[:2]), (directions, width))

    weights = g.transpose(stored, (0, 2, 1))
    scales = for_each_column(require_dtype(node.input(scale), (FLOAT32,)))
    zeros = for_each_column(require_dtype(node.input(scale + 1), (stored.dtype,)))
    if stored.dtype == INT8:
        return weights, scales, zeros
    return g.apply("flip_sign", weights), scales, g.apply("flip_sign", zeros)


def _until_longest(g: GraphBuilder, x: Value, lengths: Value | None) -> Value:
    """Zero the steps that no sample reaches, so that they do not widen the range."""
    if lengths is None or len(lengths.shape) != 1 or len(x.shape) != 3:
        return x
    longest = g.cast(g.emit(Reduce("max", (0,)), lengths), INT64)
    is_reached = g.apply("less", g.reshape(g.positions(x.shape[0]), (x.shape[0], 1, 1)), longest)
    return g.apply("where", is_reached, x, g.scalar(0, x.dtype))


@converts("com.microsoft.DynamicQuantizeLSTM", limit="those of LSTM")
def convert_dynamic_quantize_lstm(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = _until_longest(g, require_dtype(node.input(0), (FLOAT32,)), node.optional(4))
    integers, *parameters = _quantized_weights(g, node, 1, scale=8)
    weights = dequantize(g, integers, *(g.reshape(values, (*values.shape, 1)) for values in parameters))
    feedback, scales, zeros = _quantized_weights(g, node, 2, scale=10)
    has_zero_points = not g.is_all_true(g.apply("equal", zeros, 0))
    inputs = [dequantize(g, *quantize_dynamically(g, x)), weights, feedback, *map(node.optional, range(3, 8))]
    lstm = node.standing_for("LSTM", inputs, node.opset)
    cells = [IntegerLstm(**vars(cell), has_zero_points=has_zero_points) for cell in _recurrences(lstm)]
    return _layer(g, lstm, cells, (scales, zeros) if has_zero_points else (scales,))
