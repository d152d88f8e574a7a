"""Choose the step with which each channel of a tensor is rounded to bytes.

A step that is too small cuts off the peaks of inputs that were not among the samples, and a large one rounds coarsely.
A few rules for the steps are tried, and the one with the least expected error in the products wins. What a rule cuts
off is found by leaving out each channel's highest sample. So a layer with few pixels, whose peaks vary, gets much
headroom, and an early layer gets little.

That is not enough after a rectifier. There a channel is a detector, and its peak only says how much of its pattern the
samples happened to have. On another input it may fire as strongly as any other channel, so it gets room for that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.graph.graph import Input
from strop.graph.precision.calibrated.products import Product
from strop.graph.precision.calibrated.routes import Channels, by_channel
from strop.graph.precision.calibration import Grid
from strop.ir.dtypes import INT8, UINT8
from strop.ir.loops import Array

_HEADROOMS = (1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 4.0)
# A peak that is cut off does more harm than rounding errors of the same energy, since its neighbours are cut too, and
# all in one direction. And the fewer rows (pixels or tokens) a sample has, the less a few samples show of its peaks.
# These numbers were fitted on image classifiers and a sentence encoder.
_CUT_WEIGHTS = (30, 10_000)  # the least and the most
_MANY_ROWS = 800  # with fewer, the weight grows by the square
_FEW_ROWS = 200  # with these or fewer, the headroom is at least `1 + _DOUBT / samples`
_DOUBT = 8
_RECTIFIED_ZERO = 48  # the highest zero point of a tensor that has been through ReLU, GELU or the like
_UNSTEADY_POWER = 4  # a channel whose usual peak is half its highest gets room for 1/2 ** 4 of its tensor's
_FEWEST_ROWS = 50  # with these or fewer, even the peak of the whole tensor is in doubt
_WEIGHTS_SHARE = 0.25  # of the weights' rounding error, which is left after `graph.precision.calibrated.weights`
_STEP_LIMITS = (1e-20, 1e20)  # so that no scale leaves the range of float32


class _Blend(NamedTuple):
    """How far a channel's step follows its own peak, and not the highest peak of its tensor."""

    power: float
    floor: float  # the share of the highest peak that every channel gets

    def of(self, peaks: Array) -> Array:
        highest = peaks.max() or 1.0
        return np.asarray((peaks + self.floor * highest) ** self.power * highest ** (1 - self.power))


_BLENDS = (_Blend(1, 1e-7), _Blend(1, 0.01), _Blend(0.75, 0.01), _Blend(0.5, 0.01), _Blend(0, 0))
_BLEND_FOR_ONE_SAMPLE = _Blend(0.5, 0.01)
_HEADROOM_FOR_ONE_SAMPLE = 1.5


class Ranges:
    """What the samples have shown of each channel of a root."""

    def __init__(self, channels: int) -> None:
        # Of the samples' peaks above 0 and below it, as magnitudes: the second highest, and the highest.
        self.peaks = np.zeros((2, 2, channels))
        self.peak_sums = np.zeros(channels)  # of each sample's largest magnitude
        self.nonzero = np.zeros(channels)
        self.squares = np.zeros(channels)
        self.rows = 0
        self.samples = 0

    def add(self, rows: Array) -> None:
        """Note one sample's tensor, as [row, channel]."""
        peaks = np.array([rows.max(0, initial=0), -rows.min(0, initial=0)])
        self.peaks = np.sort([*self.peaks, peaks], axis=0)[1:]
        self.peak_sums += peaks.max(0)
        self.nonzero += np.count_nonzero(rows, axis=0)
        self.squares += np.einsum("rc,rc->c", rows, rows)
        self.rows += len(rows)
        self.samples += 1

    @property
    def cut_weight(self) -> float:
        return float(np.clip(_CUT_WEIGHTS[0] * (_MANY_ROWS * self.samples / self.rows) ** 2, *_CUT_WEIGHTS))

    @property
    def least_headroom(self) -> float:
        doubt = _DOUBT / self.samples * min(_FEW_ROWS * self.samples / self.rows, 1)
        return min(round(1 + doubt, 1), _HEADROOMS[-2])

    @property
    def surprise(self) -> Array:
        """For each channel, the share of its tensor's peak that it may reach on other inputs, whatever its own was.

        It is about 1 if a sample has few rows, or if the channel has fired on only a few samples.
        """
        highest = self.peaks[1].max(0)
        usual = (self.peak_sums - highest) / max(self.samples - 1, 1)
        steadiness = np.divide(usual, highest, out=np.zeros_like(usual), where=highest > 0)
        rows = self.rows / self.samples
        beyond_peak = (self.least_headroom - 1) * min(_FEWEST_ROWS / rows, 1) ** 2
        of_few_rows = min(_FEW_ROWS / rows, 1) ** 2 + beyond_peak
        return np.asarray(np.maximum((1 - steadiness) ** _UNSTEADY_POWER, of_few_rows))

    @property
    def is_usable(self) -> bool:
        return bool(self.rows and np.isfinite(self.squares).all() and self.peaks.max() < _STEP_LIMITS[1])


def choose_grids(
    ranges: Mapping[Channels, Ranges], products: Sequence[Product], has_residual: bool
) -> dict[Channels, Grid]:
    """Return the grids of some roots that share a zero point, given all the products that read them.

    With `has_residual`, a channel matters even if these products have no use for it.
    """
    zero = _best_zero(np.concatenate([each.peaks[1] for each in ranges.values()], axis=1))
    needed = {root: _least_steps(each.peaks, zero) for root, each in ranges.items()}
    least_headroom = max(each.least_headroom for each in ranges.values())
    blend = _BLEND_FOR_ONE_SAMPLE
    headroom = max(least_headroom, _HEADROOM_FOR_ONE_SAMPLE)
    if all(each.samples > 1 for each in ranges.values()):
        errors = np.sum([_expected_errors(product, ranges, needed, has_residual) for product in products], axis=0)
        errors[:, np.less(_HEADROOMS, least_headroom)] = np.inf
        row, column = np.unravel_index(np.argmin(errors), errors.shape)
        blend = _BLENDS[row]
        headroom = _HEADROOMS[column]
    grids = {}
    for root, (_, own) in needed.items():
        steps = headroom * blend.of(own)
        if _holds_detectors(root, zero):
            steps = np.maximum(steps, ranges[root].surprise * own.max())
        grids[root] = Grid(np.clip(steps, *_STEP_LIMITS).astype("<f4").tobytes(), zero)
    return grids


def _holds_detectors(root: Channels, zero: int) -> bool:
    """Not in sequences, whose channels come last: there a few stand far above the rest, and tokens vary far more."""
    return zero <= _RECTIFIED_ZERO and root.axis == 1 and not isinstance(root.value, Input)


def _least_steps(peaks: Array, zero: int) -> Array:
    """Return the steps with which bytes just reach these peaks, given as [..., side, channel]."""
    return np.asarray(np.maximum(peaks[..., 0, :] / (UINT8.max - zero), peaks[..., 1, :] / max(zero, 1)))


def _best_zero(peaks: Array) -> int:
    """Return the zero point that gives the least geometric mean of the channels' steps."""
    if not peaks[1].any():
        return 0
    used = peaks[:, peaks.any(0)]
    return min(range(1, int(UINT8.max)), key=lambda zero: np.log(_least_steps(used, zero)).sum())


def _expected_errors(
    product: Product, ranges: Mapping[Channels, Ranges], needed: Mapping[Channels, Array], has_residual: bool
) -> Array:
    """Return for each blend and headroom the variance of the error in a product, as a share of its result's."""
    x = product.input
    weights = product.matrices(product.weights.array)
    largest = np.abs(weights).max(3)
    importance = np.einsum("goct,goct->gc", weights, weights).astype(np.float64).ravel()
    importance += importance.mean() * has_residual
    mean_squares = by_channel(x, {root: each.squares / each.rows for root, each in ranges.items()})
    active = by_channel(x, {root: each.nonzero / each.rows for root, each in ranges.items()})
    cut_costs = by_channel(x, {root: np.full(root.count, each.cut_weight / each.rows) for root, each in ranges.items()})
    highest = by_channel(x, {root: own[1] for root, own in needed.items()})
    headrooms = np.array(_HEADROOMS)[:, None]
    uniform = 1 / 12  # the variance of a rounding error, in steps squared

    errors = []
    for blend in _BLENDS:
        steps = by_channel(x, {root: blend.of(own[1]) for root, own in needed.items()})
        steps_without_highest = by_channel(x, {root: blend.of(own[0]) for root, own in needed.items()})
        cut = UINT8.max * np.maximum(highest - headrooms * steps_without_highest, 0)
        of_inputs = uniform * active * (headrooms * steps) ** 2 + cut_costs * cut**2
        grouped_steps = steps.astype(np.float32).reshape(product.groups, 1, -1)
        scales = (largest * grouped_steps).max(2).astype(np.float64) / INT8.max
        energies = product.taps * (mean_squares / steps**2).reshape(product.groups, -1).sum(1, keepdims=True)
        of_weights = _WEIGHTS_SHARE * uniform * (scales**2 * energies).sum()
        errors.append(of_inputs @ importance + of_weights)
    return np.asarray(np.array(errors) / (mean_squares @ importance or 1))
