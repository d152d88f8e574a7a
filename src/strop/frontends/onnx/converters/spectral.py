"""Fourier transforms, as products with constant tables, and the mel filter bank.

A last axis of 1 holds a real number, and one of 2 a complex number.
"""

from math import prod

import numpy as np

from strop.frontends.onnx.context import NodeContext, normalize_axis
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.graph import Constant, Value
from strop.ir.loops import Array
from strop.ops import Conv, MatMul
from strop.ops.base import require

_LONGEST = 8192  # a table grows with the square of the length
_LIMIT = f"up to {_LONGEST} points; constant lengths, step and axis"


def _signal(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    require(len(x.shape) >= 2 and x.shape[-1] in (1, 2), f"{x.type} must end in an axis of 1 (real) or 2 (complex)")
    return x


def _count(node: NodeContext, position: int, role: str, default: int | None = None) -> int:
    values = node.known_ints(position, role, None if default is None else [default])
    require(len(values) == 1 and values[0] > 0, f"its {role!r} must be one positive number, not {list(values)}")
    return values[0]


def _table(x: Value, length: int, sources: int, targets: int, sign: int) -> Array:
    """Multiplication by exp(sign 2 pi i s t / length), in real numbers: (sources, parts of x, targets, 2)."""
    if length > _LONGEST:
        raise unsupported(f"a transform of {length} points", f"Cut the signal into frames of at most {_LONGEST}")
    angles = np.arange(length) * (sign * 2 * np.pi / length)
    cos, sin = (np.where(abs(wave) < 1e-12, 0, wave) for wave in (np.cos(angles), np.sin(angles)))
    rotations = np.array([[cos, sin], [-sin, cos]], x.dtype)[: x.shape[-1]]
    turns = np.outer(np.arange(sources, dtype="int32"), np.arange(targets, dtype="int32")) % length
    return np.ascontiguousarray(rotations[:, :, turns].transpose(2, 0, 3, 1))


@converts("DFT", limit=_LIMIT)
def dft(node: NodeContext) -> Value:
    x, is_inverse, is_onesided = _signal(node), node.flag("inverse"), node.flag("onesided")
    rank, parts = len(x.shape), x.shape[-1]
    (axis,) = (node.integer("axis", 1),) if node.opset < 20 else node.known_ints(2, "axis", [-2])
    axis = normalize_axis(axis, rank)
    require(axis < rank - 1, "the last axis holds the parts of a number, and cannot be transformed")
    if is_onesided and parts != 1 + is_inverse:
        raise invalid(f"a one-sided transform in this direction needs {'complex' if is_inverse else 'real'} input")
    to_real = is_inverse and is_onesided
    length = _count(node, 1, "dft_length", 2 * (x.shape[axis] - 1) if to_real else x.shape[axis])
    sources = min(x.shape[axis], length // 2 + 1 if to_real else length)
    targets = length // 2 + 1 if is_onesided and not is_inverse else length
    table = _table(x, length, sources, targets, 1 if is_inverse else -1)
    if to_real:
        table = table[..., :1].copy()
        table[1 : (length + 1) // 2] *= 2  # these stand for their conjugates too
    if is_inverse:
        table /= length

    order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
    x = node.transpose(take_ranges(node, x, {axis: range(sources)}), order)
    rows = node.reshape(x, (prod(x.shape[:-2]), sources * parts))
    y = node.emit(MatMul(), rows, Constant.of(table.reshape(sources * parts, prod(table.shape[2:]))))
    return node.transpose(node.reshape(y, (*x.shape[:-2], *table.shape[2:])), np.argsort(order).tolist())


@converts("STFT", limit=_LIMIT)
def stft(node: NodeContext) -> Value:
    """A convolution, with one output channel for each part of each bin."""
    x, window, is_onesided = node.input(), node.optional(2), node.flag("onesided", True)
    # PyTorch exports a real signal without its last axis.
    x = node.reshape(typed(x, FLOATS), (*x.shape, 1)) if len(x.shape) == 2 else _signal(node)
    require(len(x.shape) == 3, f"the signal {x.type} must have 3 axes")
    if is_onesided and x.shape[-1] == 2:
        raise invalid("a one-sided transform needs real input")
    step = _count(node, 1, "frame_step")
    length = _count(node, 3, "frame_length", x.shape[1] if window is None else window.type.size)
    bins = length // 2 + 1 if is_onesided else length
    table = _table(x, length, length, bins, -1).reshape(length, x.shape[-1], 2 * bins)
    filters: Value = Constant.of(np.ascontiguousarray(table.T))
    if window is not None:
        require(window.shape == (length,), f"the window {window.type} must be as long as a frame, {length}")
        filters = node.apply("mul", filters, window)
    y = node.emit(Conv((step,), (1,), (0, 0)), node.transpose(x, (0, 2, 1)), filters)
    return node.reshape(node.transpose(y, (0, 2, 1)), (x.shape[0], y.shape[2], bins, 2))


@converts("MelWeightMatrix", limit="constant num_mel_bins and dft_length")
def mel_weight_matrix(node: NodeContext) -> Value:
    bands, length = _count(node, 0, "num_mel_bins"), _count(node, 1, "dft_length")
    rate, low, high = (node.reshape(node.cast(node.input(position), "float64"), ()) for position in (2, 3, 4))
    # Even steps in mels are even steps in log(700 + hertz).
    first, last = (node.apply("log1p", node.apply("div", edge, 700)) for edge in (low, high))
    steps = node.apply("mul", node.apply("sub", last, first), Constant.of(np.arange(bands + 2) / (bands + 2)))
    hertz = node.apply("mul", node.apply("expm1", node.apply("add", steps, first)), 700)
    edges = node.apply("floor", node.apply("div", node.apply("mul", hertz, length + 1), rate))
    left, peak, right = (take_ranges(node, edges, {0: range(start, start + bands)}) for start in range(3))
    bins = Constant.of(np.arange(length // 2 + 1.0)[:, None])
    foot = node.apply("where", node.apply("less", bins, peak), left, right)
    slope = node.apply("div", node.apply("sub", bins, foot), node.apply("sub", peak, foot))
    is_under = node.apply("and", node.apply("less", left, bins), node.apply("less", bins, right))
    at_peak = node.cast(node.apply("equal", bins, peak), "float64")
    weights = node.apply("where", is_under, slope, at_peak)
    return node.cast(weights, read_dtype(node.integer("output_datatype", 1), "its output"))
