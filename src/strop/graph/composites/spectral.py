"""Fourier transforms, as products with tables, and the mel filter bank.

A table is a constant unless the length of the transform is open. Each run then computes it.

A last axis of 1 holds a real number, and one of 2 a complex number.
"""

from math import pi, prod

import numpy as np

from strop.errors import unsupported
from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64, INT32
from strop.ir.sizes import Dim, is_open, least, surely
from strop.ops import Conv, Gather
from strop.ops.base import require, require_equal

MOST_POINTS = 8192  # of a transform, whose table grows with the square of its length


def _rotations(g: GraphBuilder, x: Value, length: Dim, sources: Dim, targets: Dim, sign: int) -> Value:
    """Return the table that multiplies by exp(sign 2 pi i s t / length): (sources, parts of x, targets, 2)."""
    if surely(length > MOST_POINTS):
        raise unsupported(f"a transform of {length} points", f"Cut the signal into frames of at most {MOST_POINTS}")
    require(length <= MOST_POINTS, "the transform is too long")
    step = g.apply("div", g.scalar(sign * 2 * pi, FLOAT64), length)
    angles = g.apply("mul", g.cast(g.positions(length), FLOAT64), step)

    def wave(function: str) -> Value:
        values = g.apply(function, angles)
        exact = g.apply("where", g.apply("less", g.apply("abs", values), 1e-12), g.scalar(0, FLOAT64), values)
        return g.reshape(g.cast(exact, x.dtype), (length, 1))

    cos = wave("cos")
    sin = wave("sin")
    parts = x.shape[-1]
    matrices = g.reshape(g.concat([cos, sin, g.apply("neg", sin), cos], 1), (length, 2, 2))
    rows = g.reshape(g.cast(g.positions(sources), INT32), (sources, 1))
    turns = g.apply("remainder", g.apply("mul", rows, g.cast(g.positions(targets), INT32)), length)
    return g.transpose(g.emit(Gather(0), g.slice(matrices, {1: AxisRange(0, parts)}), turns), (0, 2, 1, 3))


def _off_the_real_axis(g: GraphBuilder, y: Value, length: Dim, axis: int) -> Value:
    """Make imaginary parts of exactly 0 barely positive. Along `axis`, counted from the end, the two parts alternate.

    Exporters write a phase as `atan(imag / real)`, plus pi if `imag > 0` and else minus pi where `real < 0`. An exact
    0 gives -pi where the model was trained on +pi, and NaN in the bins that a constant signal leaves empty. ONNX
    Runtime's rounding spares such models both, except in bin 0 of a power of two, which is exact there and here.
    """
    if is_open(length) or is_open(y.shape[axis]):
        return y
    barely = 8 * np.sqrt(np.finfo(y.dtype).tiny)  # even its square is a normal number, which is fast to compute with
    offsets = np.resize(np.array([0, barely], y.dtype), y.shape[axis])
    if length.bit_count() == 1:
        offsets[1] = 0
    return g.apply("add", y, g.constant(offsets.reshape(-1, *[1] * (-1 - axis))))


def dft(g: GraphBuilder, x: Value, axis: int, length: Dim, is_inverse: bool, is_onesided: bool) -> Value:
    """Transform one axis, cut or padded to `length` points. One-sided transforms are NumPy's `rfft` and `irfft`."""
    rank = len(x.shape)
    parts = x.shape[-1]
    to_real = is_inverse and is_onesided
    sources = least(x.shape[axis], length // 2 + 1 if to_real else length)
    targets = length // 2 + 1 if is_onesided and not is_inverse else length
    table = _rotations(g, x, length, sources, targets, 1 if is_inverse else -1)
    if to_real:
        table = g.slice(table, {3: range(1)})
        bins = g.reshape(g.positions(sources), (sources, 1, 1, 1))
        has_conjugate = g.apply("and", g.apply("less", g.sizes(0), bins), g.apply("less", bins, (length + 1) // 2))
        table = g.apply("where", has_conjugate, g.apply("mul", table, 2), table)
    if is_inverse:
        table = g.apply("div", table, length)

    order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
    x = g.transpose(g.slice(x, {axis: AxisRange(0, sources)}), order)
    rows = g.reshape(x, (prod(x.shape[:-2]), sources * parts))
    y = g.matmul(rows, g.reshape(table, (sources * parts, prod(table.shape[2:]))))
    if not is_inverse:
        y = _off_the_real_axis(g, y, length, -1)
    return g.transpose(g.reshape(y, (*x.shape[:-2], *table.shape[2:])), np.argsort(order).tolist())


def stft(g: GraphBuilder, x: Value, window: Value | None, length: Dim, hop: Dim, is_onesided: bool) -> Value:
    """Transform frames of (batch, time, parts) into (batch, frames, bins, 2).

    It is a convolution, with one output channel for each part of each bin. A convolution's stride must be a number,
    so with an open `hop` the frames are gathered and multiplied.
    """
    bins = length // 2 + 1 if is_onesided else length
    table = g.reshape(_rotations(g, x, length, length, bins, -1), (length, x.shape[-1], 2 * bins))
    filters = g.transpose(table, (2, 1, 0))
    if window is not None:
        require_equal(window.shape, (length,), f"the window {window.type} must be as long as a frame, {length}")
        filters = g.apply("mul", filters, window)
    if is_open(hop):
        frames = g.transpose(_frames(g, x, length, hop), (0, 1, 3, 2))
        terms = x.shape[-1] * length
        rows = g.reshape(frames, (*frames.shape[:2], terms))
        y = g.matmul(rows, g.transpose_matrices(g.reshape(filters, (2 * bins, terms))))
        return g.reshape(_off_the_real_axis(g, y, length, -1), (*frames.shape[:2], bins, 2))
    y = g.emit(Conv((hop,), (1,), (0, 0)), g.transpose(x, (0, 2, 1)), filters)
    y = _off_the_real_axis(g, y, length, -2)
    return g.reshape(g.transpose(y, (0, 2, 1)), (x.shape[0], y.shape[2], bins, 2))


def _frames(g: GraphBuilder, x: Value, length: Dim, hop: Dim) -> Value:
    """Cut (batch, time, parts) into (batch, frames, length, parts)."""
    g.require(length <= x.shape[1], f"a frame of {length} is longer than the signal {x.type}")
    count = (x.shape[1] - length) // hop + 1
    starts = g.reshape(g.positions(count, step=hop), (count, 1))
    return g.emit(Gather(1), x, g.apply("add", starts, g.positions(length)))


def mel_filters(g: GraphBuilder, bands: Dim, length: Dim, rate: Value, low: Value, high: Value) -> Value:
    """Return triangular filters, (bins, bands) in float64, from `low` to `high` hertz at this sample `rate`."""
    rate, low, high = (g.reshape(g.cast(x, FLOAT64), ()) for x in (rate, low, high))
    # Even steps in mels are even steps in log(700 + hertz).
    first, last = (g.apply("log1p", g.apply("div", edge, 700)) for edge in (low, high))
    shares = g.apply("div", g.cast(g.positions(bands + 2), FLOAT64), bands + 2)
    distances = g.apply("mul", g.apply("sub", last, first), shares)
    hertz = g.apply("mul", g.apply("expm1", g.apply("add", distances, first)), 700)
    edges = g.apply("floor", g.apply("div", g.apply("mul", hertz, length + 1), rate))
    left, peak, right = (g.slice(edges, {0: AxisRange(start, bands)}) for start in range(3))
    bins = g.reshape(g.cast(g.positions(length // 2 + 1), FLOAT64), (length // 2 + 1, 1))
    foot = g.apply("where", g.apply("less", bins, peak), left, right)
    slope = g.apply("div", g.apply("sub", bins, foot), g.apply("sub", peak, foot))
    is_under = g.apply("and", g.apply("less", left, bins), g.apply("less", bins, right))
    at_peak = g.cast(g.apply("equal", bins, peak), FLOAT64)
    return g.apply("where", is_under, slope, at_peak)
