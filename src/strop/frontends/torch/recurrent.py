"""Keep recurrent layers whole.

To learn the shapes of a layer's results, PyTorch traces each of its steps. That is slow, and fixes the length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset23 as op
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake

from strop.errors import unsupported

aten = torch.ops.aten

_ACTIVATIONS = {aten.rnn_tanh.input: "Tanh", aten.rnn_relu.input: "Relu"}
_LAYERS = (aten.lstm.input, aten.gru.input, *_ACTIVATIONS)  # each has a translation, so none is ever taken apart
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """PyTorch looks for a layer's steps in two tables. For the time of the block, both give only the shapes."""
    places = [
        (table, key)
        for layer in _LAYERS
        for table, key in ((layer.py_kernels, _COMPOSITE), (decomposition_table, layer))
    ]
    originals = [table[key] for table, key in places]

    def put(rules: Sequence[Callable[..., Any]]) -> None:
        for (table, key), rule in zip(places, rules):
            table[key] = rule
        for layer in _LAYERS:
            layer._dispatch_cache.clear()

    try:
        put([partial(_shapes_only, original) for original in originals])
        yield
    finally:
        put(originals)


def _shapes_only(original: Callable[..., Any], x: torch.Tensor, first: Any, *others: Any) -> Any:
    if not is_fake(x):
        return original(x, first, *others)
    states = list(first) if isinstance(first, list | tuple) else [first]
    width = states[0].shape[2]
    if states[-1].shape[2] != width:
        raise unsupported("an LSTM with proj_size", 'Use torch.compile(module, backend="strop")')
    *_, is_bidirectional, is_batch_first = others
    features = 2 * width if is_bidirectional else width
    if is_batch_first:  # the same strides as in a real call, since they decide whether a reshape is a view
        output = x.new_empty((x.shape[1], x.shape[0], features)).transpose(0, 1)
    else:
        output = x.new_empty((*x.shape[:2], features))
    return output, *(state.new_empty(state.shape) for state in states)


def plain_rnn_translations() -> dict[Any, Callable[..., Any]]:
    """The exporter translates LSTM and GRU, but unrolls `nn.RNN`."""
    return {layer: partial(_plain_rnn, activation) for layer, activation in _ACTIVATIONS.items()}


def _plain_rnn(
    activation: str,
    x: ir.Value,
    first: ir.Value,
    parameters: Sequence[ir.Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[ir.Value, ir.Value]:
    if train and dropout:
        raise unsupported("a recurrent layer with dropout", "Call .eval() on the module")
    directions = 2 if bidirectional else 1
    kinds = 4 if has_biases else 2  # of parameters: the input's and the state's weights, and then their biases
    width = first.shape[2]
    attributes = {"direction": "bidirectional" if bidirectional else "forward", "hidden_size": width}
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    lasts = []
    for start in range(0, layers * directions, directions):
        own = parameters[start * kinds : (start + directions) * kinds]
        stacked = [op.Concat(*(op.Unsqueeze(p, [0]) for p in own[kind::kinds]), axis=0) for kind in range(kinds)]
        biases = op.Concat(*stacked[2:], axis=1) if has_biases else None
        state = op.Slice(first, [start], [start + directions])
        steps, last = op.RNN(x, *stacked[:2], biases, None, state, activations=[activation] * directions, **attributes)
        x = op.Reshape(op.Transpose(steps, perm=[0, 2, 1, 3]), [0, 0, directions * width])
        lasts.append(last)
    return op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, op.Concat(*lasts, axis=0)
