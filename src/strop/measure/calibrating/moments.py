"""Find the means and the correlations of the inputs that a product's weights meet, from a few of its windows."""

import numpy as np

from strop.graph.precision.calibrated.products import Product
from strop.graph.precision.calibration import SiteCalibration
from strop.ir.dtypes import INT8
from strop.ir.loops import Array
from strop.ir.sizes import is_open
from strop.ops import Conv, MatMul

_MOST_FACTORS = 16
_MOST_FACTORS_A_GROUP = 4  # more would take more room than the weights of a depthwise layer
_ROWS_A_FACTOR = 8  # with fewer, the statistics would be those of single rows, and give the samples away
_SPARE_FACTORS = 8  # that are searched for and then dropped, which makes the others more exact


def some_windows(product: Product, x: Array, count: int, random: np.random.Generator) -> Array:
    """Return up to `count` of a product's windows, as [window, channel, tap]. `x` has its channels last."""
    op = product.node.op
    if isinstance(op, MatMul):
        rows = x.reshape(-1, x.shape[-1], 1)
        return rows[random.choice(len(rows), min(count, len(rows)), replace=False)]
    if not isinstance(op, Conv) or not x.size:  # the outputs of a transposed one do not all use the same weights
        return np.empty((0, x.shape[-1], product.taps), x.dtype)
    reach = op.reach(product.window)
    rank = len(reach)
    # Pads are open where they keep the image's size.
    pads = [(size - at // rank) // 2 if is_open(pad) else pad for at, (pad, size) in enumerate(zip(op.pads, reach * 2))]
    spatial = x.shape[1:-1]
    room = (size + pads[axis] + pads[rank + axis] - reach[axis] for axis, size in enumerate(spatial))
    positions = (len(x), *(max(size, 0) // stride + 1 for size, stride in zip(room, op.strides)))
    total = int(np.prod(positions))
    images, *places = np.unravel_index(random.choice(total, min(count, total), replace=False), positions)
    taps = np.unravel_index(np.arange(product.taps), product.window)
    wanted = [places[i][:, None] * op.strides[i] + taps[i] * op.dilations[i] - pads[i] for i in range(rank)]
    inside = [np.clip(at, 0, size - 1) for at, size in zip(wanted, spatial)]
    is_inside = np.all(np.equal(wanted, inside), axis=0)
    return np.asarray(x[images[:, None], *inside] * is_inside[..., None]).swapaxes(1, 2)


def site_calibration(product: Product, grids: tuple[int, ...], windows: Array, steps: Array) -> SiteCalibration:
    """`windows` are those of `some_windows`, and `steps` has the step of each input channel."""
    count = len(windows)
    if count < _ROWS_A_FACTOR:
        return SiteCalibration(grids)
    rows = (windows / steps[:, None]).reshape(count, product.groups, -1).swapaxes(0, 1)  # group, window, term
    means = rows.mean(1, keepdims=True)
    rows -= means
    spreads = np.sqrt(np.einsum("gwt,gwt->gt", rows, rows) / count)
    most = _MOST_FACTORS if product.groups == 1 else _MOST_FACTORS_A_GROUP
    factors = min(most, count // _ROWS_A_FACTOR, rows.shape[2] // 2)
    if not factors:
        return SiteCalibration(grids, means.astype("<f2").tobytes())
    rows /= np.maximum(spreads[:, None], 1e-3) * count**0.5
    loadings = np.rint(_loadings(rows, factors) * INT8.max).astype(INT8.numpy)
    return SiteCalibration(grids, means.astype("<f2").tobytes(), spreads.astype("<f2").tobytes(), loadings.tobytes())


def _loadings(rows: Array, factors: int) -> Array:
    """Return the leading principal components of columns of length 1, as [group, term, factor].

    They are sought in the span of a few random mixtures of the columns, which one more product turns toward them.
    """
    terms = rows.shape[2]
    columns = rows.swapaxes(1, 2)
    mixtures = np.random.default_rng(0).standard_normal((terms, min(factors + _SPARE_FACTORS, terms)), np.float32)
    basis = np.linalg.qr(rows @ (columns @ (rows @ mixtures)))[0]
    projected = columns @ basis
    directions = np.linalg.eigh(projected.swapaxes(1, 2) @ projected)[1]
    return np.asarray(projected @ directions[..., -factors:])
