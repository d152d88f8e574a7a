"""What the operators mean, in plain NumPy and double precision. Nothing here uses Strop's definitions."""

import math
from functools import partial

import numpy as np

from strop import ops
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.epilogue import Scalar, StepResult
from strop.ops.packed import PackedMatMul
from strop.ops.quantization import QuantizationParameters
from strop.ops.recurrent import Gru, Lstm, Rnn
from strop.ops.rotary import Rotate


def _padded(x, before, after, fill):
    """A negative amount crops."""
    x = np.pad(x, [(0, 0), (0, 0), *((max(b, 0), max(a, 0)) for b, a in zip(before, after))], constant_values=fill)
    return x[:, :, *(slice(max(-b, 0), size - max(-a, 0)) for b, a, size in zip(before, after, x.shape[2:]))]


def _taps(x, kernel, op, counts):
    """Each tap, with the elements of `x` that it meets at `counts` positions."""
    for tap in np.ndindex(kernel):
        axes = zip(tap, op.dilations, op.strides, counts)
        yield tap, x[:, :, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]


def _halves(pads):
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def conv(op, x, weights):
    x, kernel = _padded(x, *_halves(op.pads), 0), weights.shape[2:]
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(x.shape[2:], kernel, op.dilations, op.strides)]
    total = 0
    for tap, met in _taps(x, kernel, op, counts):
        matrices = weights[:, :, *tap].reshape(op.groups, -1, weights.shape[1])
        total += matrices @ met.reshape(len(x), op.groups, weights.shape[1], -1)
    return total.reshape(len(x), -1, *counts)


def conv_transpose(op, x, weights):
    kernel, counts = weights.shape[2:], x.shape[2:]
    extents = [(n - 1) * s + (k - 1) * d + 1 for n, k, d, s in zip(counts, kernel, op.dilations, op.strides)]
    if not x.size:
        cropped = (n - before - after for n, before, after in zip(extents, *_halves(op.pads)))
        return np.zeros((len(x), weights.shape[1] * op.groups, *cropped))
    total = np.zeros((len(x), weights.shape[1] * op.groups, *extents))
    for tap, met in _taps(total, kernel, op, counts):
        matrices = weights[:, :, *tap].reshape(op.groups, -1, weights.shape[1]).transpose(0, 2, 1)
        met += (matrices @ x.reshape(len(x), op.groups, matrices.shape[2], -1)).reshape(met.shape)
    return _padded(total, *_halves([-pad for pad in op.pads]), 0)


def pool(op, x):
    before, after = _halves(op.pads)
    counts = []
    for n, k, d, s, b, a in zip(x.shape[2:], op.kernel, op.dilations, op.strides, before, after):
        count = (math.ceil if op.ceil_mode else math.floor)((n + b + a - (k - 1) * d - 1) / s) + 1
        counts.append(count - (op.ceil_mode and (count - 1) * s >= n + b))

    def windows(values, padding, overhang):
        values = _padded(_padded(values, before, after, padding), [0] * len(counts), op.strides, overhang)
        return np.stack([met for _, met in _taps(values, op.kernel, op, counts)])

    if isinstance(op, ops.MaxPool):
        return windows(x, -np.inf, -np.inf).max(0)
    return windows(x, 0, 0).sum(0) / windows(np.ones_like(x), float(op.count_pads), 0).sum(0)


def softmax(op, x):
    powers = np.exp(x - x.max(op.axes, keepdims=True, initial=-np.inf))
    return powers / powers.sum(op.axes, keepdims=True)


def normalize(op, x):
    deviation = x - x.mean(op.axes, keepdims=True) * op.centred
    return deviation / np.sqrt((deviation**2).mean(op.axes, keepdims=True) + op.epsilon)


def step_by_step(steps, first, inputs):
    results = [first]

    def resolve(arg):
        if isinstance(arg, Scalar):
            return np.array(arg.value)
        return (results if isinstance(arg, StepResult) else inputs)[arg.number]

    for step in steps:
        results.append(apply(ops.Elementwise(step.function), *map(resolve, step.args)))
    return results


def attention(op, q, k, v, *masks):
    scores = step_by_step(op.steps, q @ k, (q, k, v, *masks))[-1]
    if not op.has_sink:
        return softmax(ops.Softmax((-1,)), scores) @ v
    sinks = np.broadcast_to(masks[-1], (*scores.shape[:-1], 1))
    return softmax(ops.Softmax((-1,)), np.concatenate([sinks, scores], -1))[..., 1:] @ v


def rotate(op, x, cos, sin):
    halves = np.arange(2 * op.pairs).reshape(-1, 2).T if op.interleaved else np.arange(2 * op.pairs).reshape(2, -1)
    result = x.copy()
    for own, other, sign in ((*halves, -1), (*halves[::-1], 1)):
        cosines, sines = (table if table.shape[-1] == op.pairs else table[..., own] for table in (cos, sin))
        result[..., own] = x[..., own] * cosines + sign * x[..., other] * sines
    return result


def attention_weights(op, q, k, *masks):
    return softmax(ops.Softmax((-1,)), step_by_step(op.steps, q @ k, (q, k, *masks))[-1])


def _packed_matrix(encoding, codes, scales=None, zeros=None):
    if encoding.has_floats:
        return codes.astype(np.float64).transpose(1, 2, 0, 3).reshape(encoding.blocks, encoding.block, -1)
    fields = np.stack([codes >> shift & 2**encoding.bits - 1 for shift in range(0, 8, encoding.bits)], axis=3)
    fields = fields.transpose(1, 2, 3, 5, 0, 4).reshape(encoding.blocks, -1, len(codes) * 16)[:, : encoding.block]

    def by_block(values):
        return values.transpose(1, 0, 2).reshape(encoding.blocks, 1, -1).astype(np.float64)

    zeros = by_block(zeros) if encoding.zero is None else float(encoding.zero)
    return (np.take(encoding.levels, fields) if encoding.levels else fields - zeros) * by_block(scales)


def packed_product(op, x, *others):
    encoding = op.encoding
    depth, block = encoding.depth, encoding.block
    matrix = _packed_matrix(encoding, *others[: encoding.tensors])
    matrix = matrix.reshape(-1, matrix.shape[-1])[:depth, : encoding.columns]

    left = np.float32(x if op.epsilon is None else x * others[-1]).copy()
    for first in range(0, depth if op.rounds else 0, block):  # in float32, which decides the ties
        part = left[..., first : first + block]
        peak = np.maximum(np.abs(part).max(-1, keepdims=True), np.float32(2.0**-100))
        part[...] = np.rint(part * (np.float32(127) / peak)) * (peak / 127)
    sums = left @ matrix
    if op.epsilon is not None:
        sums /= np.sqrt((x * x).mean(-1, keepdims=True) + op.epsilon)
    if not op.gate:
        return sums
    pairs = sums.reshape(*x.shape[:-1], encoding.columns // 32, 2, 16)
    return step_by_step(op.gate, pairs[..., 0, :], [pairs[..., 1, :]])[-1].reshape(*x.shape[:-1], op.columns)


def recurrence(op, projected, weights, initial, counts, own=None):
    def gate(number, x):
        clipped = x if op.clip is None else np.clip(x, -op.clip, op.clip)
        return FUNCTIONS[op.activations[number][0]](clipped)

    def advance(given, state):
        given = np.split(given, op.gates, axis=-1)
        fed = np.split(state[0] @ weights, op.gates, axis=-1)
        totals = [a + b for a, b in zip(given, fed)]
        if isinstance(op, Rnn):
            return [gate(0, totals[0])]
        if isinstance(op, Gru):
            update = gate(0, totals[0])
            return [(1 - update) * gate(1, given[2] + gate(0, totals[1]) * (fed[2] + own)) + update * state[0]]
        peepholes = (0, 0, 0) if own is None else np.split(own, 3)
        admit = gate(0, totals[0] + peepholes[0] * state[1])
        keep = 1 - admit if op.input_forget else gate(0, totals[2] + peepholes[2] * state[1])
        cell = keep * state[1] + admit * gate(1, totals[3])
        return [gate(0, totals[1] + peepholes[1] * cell) * FUNCTIONS[op.activations[2][0]](cell), cell]

    states, state = np.empty((len(projected), *initial.shape)), initial
    for time in range(len(projected))[:: -1 if op.reverse else 1]:
        states[time] = state = np.where(counts[time, :, None], advance(projected[time], state), state)
    return states


def pad(op, x, fill=None):
    settings = {} if fill is None else {"constant_values": fill}
    return np.pad(x, list(zip(*_halves(op.pads))), op.mode, **settings)


def interpolate(op, x, indices, weights):
    samples = np.moveaxis(x, op.axis, -1)[..., indices]
    return np.moveaxis((samples * weights).sum(-1), -1, op.axis)


def slice_(op, x):
    return x[np.ix_(*(start + step * np.arange(size) for start, step, size in zip(op.starts, op.steps, op.sizes)))]


FUNCTIONS = {
    "identity": lambda x: x,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "tanh": np.tanh,
    "less": np.less,
    "where": np.where,
    "to_uint8": lambda x: x.astype(np.uint8),
}
_REDUCERS = {
    "sum": np.sum,
    "mean": np.mean,
    "product": np.prod,
    "max": partial(np.max, initial=-np.inf),
    "min": partial(np.min, initial=np.inf),
}


def quantization_parameters(op, x):
    """In float32, as the specification has it."""
    low, high = np.float32(x.min(initial=0)), np.float32(x.max(initial=0))
    scale = np.float32(1) if low == high else (high - low) / np.float32(255)
    return np.array([scale, np.clip(np.nan_to_num(np.rint(-low / scale)), 0, 255)])


_OPERATORS = {
    QuantizationParameters: quantization_parameters,
    ops.Conv: conv,
    ops.ConvTranspose: conv_transpose,
    ops.MaxPool: pool,
    ops.AveragePool: pool,
    ops.MatMul: lambda op, a, b: a @ b,
    PackedMatMul: packed_product,
    ops.Softmax: softmax,
    ops.Normalize: normalize,
    Attention: attention,
    AttentionWeights: attention_weights,
    Rotate: rotate,
    ops.Reduce: lambda op, x: _REDUCERS[op.reducer](x, op.axes, keepdims=True),
    ops.Elementwise: lambda op, *operands: FUNCTIONS[op.function](*operands),
    **dict.fromkeys((Rnn, Gru, Lstm), recurrence),
    ops.Pad: pad,
    ops.Gather: lambda op, x, indices: np.take(x, indices, op.axis),
    ops.Interpolate: interpolate,
    ops.Concat: lambda op, *parts: np.concatenate(parts, op.axis),
    ops.Reshape: lambda op, x: x.reshape(op.shape),
    ops.Transpose: lambda op, x: x.transpose(op.order),
    ops.Slice: slice_,
    ops.Expand: lambda op, x: np.broadcast_to(x, np.broadcast_shapes(x.shape, op.shape)),
}


def apply(op, *arrays):
    precise = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays]
    with np.errstate(all="ignore"):
        return np.asarray(_OPERATORS[type(op)](op, *precise))


def error(got, want):
    """The largest error as a share of the largest magnitude. NaN and infinities must match exactly."""
    assert got.shape == want.shape
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert np.isfinite(got[finite]).all()
    return np.abs(got[finite] - want[finite]).max(initial=0) / max(np.abs(want[finite]).max(initial=0), 1)
