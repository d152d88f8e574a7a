"""Fourier transforms, as products with constant tables, and the mel filter bank.

A last axis of 1 holds a real number, and one of 2 a complex number.
"""

from math import prod

import numpy as np

from strop.errors import unsupported
from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64, INT32
from strop.ir.loops import Array
from strop.ops import Conv
from strop.ops.base import require

MOST_POINTS = 8192  # of a transform, whose table grows with the square of its length


def _rotations(x: Value, length: int, sources: int, targets: int, sign: int) -> Array:
    """Return the table that multiplies by exp(sign 2 pi i s t / length): (sources, parts of x, targets, 2)."""
    if length > MOST_POINTS:
        raise unsupported(f"a transform of {length} points", f"Cut the signal into frames of at most {MOST_POINTS}")
    angles = np.arange(length) * (sign * 2 * np.pi / length)
    cos, sin = (np.where(abs(wave) < 1e-12, 0, wave) for wave in (np.cos(angles), np.sin(angles)))
    rotations = np.array([[cos, sin], [-sin, cos]], x.dtype)[: x.shape[-1]]
    turns = np.outer(np.arange(sources, dtype=INT32), np.arange(targets, dtype=INT32)) % length
    return np.ascontiguousarray(rotations[:, :, turns].transpose(2, 0, 3, 1))


def dft(g: GraphBuilder, x: Value, axis: int, length: int, is_inverse: bool, is_onesided: bool) -> Value:
    """Transform one axis, cut or padded to `length` points. One-sided transforms are NumPy's `rfft` and `irfft`."""
    rank = len(x.shape)
    parts = x.shape[-1]
    to_real = is_inverse and is_onesided
    sources = min(x.shape[axis], length // 2 + 1 if to_real else length)
    targets = length // 2 + 1 if is_onesided and not is_inverse else length
    table = _rotations(x, length, sources, targets, 1 if is_inverse else -1)
    if to_real:
        table = table[..., :1].copy()
        table[1 : (length + 1) // 2] *= 2  # these stand for their conjugates too
    if is_inverse:
        table /= length

    order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
    x = g.transpose(g.slice(x, {axis: range(sources)}), order)
    rows = g.reshape(x, (prod(x.shape[:-2]), sources * parts))
    y = g.matmul(rows, g.constant(table.reshape(sources * parts, prod(table.shape[2:]))))
    return g.transpose(g.reshape(y, (*x.shape[:-2], *table.shape[2:])), np.argsort(order).tolist())


def stft(g: GraphBuilder, x: Value, window: Value | None, length: int, hop: int, is_onesided: bool) -> Value:
    """Transform frames of (batch, time, parts) into (batch, frames, bins, 2).

    It is a convolution, with one output channel for each part of each bin.
    """
    bins = length // 2 + 1 if is_onesided else length
    table = _rotations(x, length, length, bins, -1).reshape(length, x.shape[-1], 2 * bins)
    filters = g.constant(np.ascontiguousarray(table.T))
    if window is not None:
        require(window.shape == (length,), f"the window {window.type} must be as long as a frame, {length}")
        filters = g.apply("mul", filters, window)
    y = g.emit(Conv((hop,), (1,), (0, 0)), g.transpose(x, (0, 2, 1)), filters)
    return g.reshape(g.transpose(y, (0, 2, 1)), (x.shape[0], y.shape[2], bins, 2))


def mel_filters(g: GraphBuilder, bands: int, length: int, rate: Value, low: Value, high: Value) -> Value:
    """Return triangular filters, (bins, bands) in float64, from `low` to `high` hertz at this sample `rate`."""
    rate, low, high = (g.reshape(g.cast(x, FLOAT64), ()) for x in (rate, low, high))
    # Even steps in mels are even steps in log(700 + hertz).
    first, last = (g.apply("log1p", g.apply("div", edge, 700)) for edge in (low, high))
    distances = g.apply("mul", g.apply("sub", last, first), g.constant(np.arange(bands + 2) / (bands + 2)))
    hertz = g.apply("mul", g.apply("expm1", g.apply("add", distances, first)), 700)
    edges = g.apply("floor", g.apply("div", g.apply("mul", hertz, length + 1), rate))
    left, peak, right = (g.slice(edges, {0: range(start, start + bands)}) for start in range(3))
    bins = g.constant(np.arange(length // 2 + 1.0)[:, None])
    foot = g.apply("where", g.apply("less", bins, peak), left, right)
    slope = g.apply("div", g.apply("sub", bins, foot), g.apply("sub", peak, foot))
    is_under = g.apply("and", g.apply("less", left, bins), g.apply("less", bins, right))
    at_peak = g.cast(g.apply("equal", bins, peak), FLOAT64)
    return g.apply("where", is_under, slope, at_peak)
