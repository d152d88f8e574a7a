"""Gradient-boosted trees that learn to rank, in NumPy.

The method is that of XGBoost's pairwise objective: each tree takes one Newton step on a logistic loss over random
pairs of rows, and finds its splits in histograms. A search has at most a few thousand rows, so this is fast enough,
and Strop needs no native library that could clash with a user's own. `benchmarks/replay.py` judges the constants.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.ir.loops import Array

_TREES = 80
_DEPTH = 3
_LEAVES = 2**_DEPTH
_LEARNING_RATE = 0.3
_PAIRS = 4  # that each row draws for each tree
_MOST_BINS = 32  # of one feature
_PENALTY = 1.0  # on the square of a leaf's value
_LEAST_WEIGHT = 1.0  # the sum of the loss's second derivatives that each side of a split needs
_LEAST_GAIN = 1e-6  # more than rounding can give


@dataclass(frozen=True)
class Forest:
    """Complete binary trees, one to a row of each array. Node 1 is the root, and node n has children 2n and 2n + 1.

    A row goes right if its feature reaches the threshold. A missing value is NaN. A node that does not split sends
    every row left.
    """

    features: Array
    thresholds: Array
    missing_goes_right: Array
    leaves: Array

    def predict(self, rows: Array) -> Array:
        """Return what the trees add to each row's score."""
        trees = np.arange(len(self.leaves))
        nodes = np.ones((len(rows), len(trees)), np.intp)
        for _ in range(_DEPTH):
            nodes = self.children(rows, trees, nodes)
        return np.asarray(self.leaves[trees, nodes - _LEAVES].sum(axis=1))

    def children(self, rows: Array, trees: Array | int, nodes: Array) -> Array:
        """Return where each row goes next from `nodes`, which has a column for each of `trees`."""
        values = rows[np.arange(len(rows))[:, None], self.features[trees, nodes]]
        reaches = values >= self.thresholds[trees, nodes]
        goes_right = np.where(np.isnan(values), self.missing_goes_right[trees, nodes], reaches)
        return np.where(goes_right, 2 * nodes + 1, 2 * nodes)


def fit_ranking(rows: Array, merits: Array, scores: Array, group_sizes: Sequence[int], seed: int) -> Forest:
    """Return trees that correct `scores`, so that within each group a row of more merit scores higher.

    `rows` has a column for each feature. The groups are consecutive runs of rows, of at least two each.
    """
    forest = Forest(
        features=np.zeros((_TREES, _LEAVES), np.intp),
        thresholds=np.full((_TREES, _LEAVES), np.inf),
        missing_goes_right=np.zeros((_TREES, _LEAVES), bool),
        leaves=np.zeros((_TREES, _LEAVES)),
    )
    splits = _Splits(rows)
    if not len(splits.features):  # no feature tells any rows apart
        return forest
    random = np.random.default_rng(seed)
    for tree in range(_TREES):
        better, worse = _draw_pairs(merits, group_sizes, random)
        gradients, weights = _derivatives(scores, better, worse)
        leaf_of_row = _grow(forest, tree, rows, splits, gradients, weights)
        steps = -np.bincount(leaf_of_row, gradients, _LEAVES) / (np.bincount(leaf_of_row, weights, _LEAVES) + _PENALTY)
        forest.leaves[tree] = _LEARNING_RATE * steps
        scores = scores + forest.leaves[tree, leaf_of_row]
    return forest


def _draw_pairs(merits: Array, group_sizes: Sequence[int], random: np.random.Generator) -> tuple[Array, Array]:
    """Pair each row with a few others of its group. Return the better and the worse row of each pair."""
    sizes = np.repeat(group_sizes, group_sizes)
    starts = np.repeat(np.cumsum(group_sizes) - group_sizes, group_sizes)
    own = np.tile(np.arange(len(merits)), (_PAIRS, 1))
    other = starts + (own - starts + random.integers(1, sizes, own.shape)) % sizes
    differ = merits[own] != merits[other]
    own, other = own[differ], other[differ]
    is_better = merits[own] > merits[other]
    return np.where(is_better, own, other), np.where(is_better, other, own)


def _derivatives(scores: Array, better: Array, worse: Array) -> tuple[Array, Array]:
    """Return the loss's first and second derivatives by each row's score."""
    lead = scores[better] - scores[worse]
    doubt = 0.5 - 0.5 * np.tanh(lead / 2)  # the chance of the wrong order: a logistic curve that cannot overflow
    curvature = 2 * doubt * (1 - doubt)
    count = len(scores)
    gradients = np.bincount(worse, doubt, count) - np.bincount(better, doubt, count)
    weights = np.bincount(worse, curvature, count) + np.bincount(better, curvature, count)
    return gradients, weights


class _Splits:
    """Every way in which a node may divide its rows.

    A feature's values fall into bins, and all features' bins are numbered in one sequence. Each bin's upper limit is a
    threshold, which gives two splits: missing values may go either way. A feature's last bin has no limit, so its
    split divides the rows that have the feature from those that lack it.
    """

    def __init__(self, rows: Array) -> None:
        features: list[int] = []
        limits: list[float] = []
        first_bins: list[int] = []
        last_bins: list[int] = []
        # An entry is a value that is present. Most are not, as each template has knobs of its own.
        entry_rows: list[Array] = [np.zeros(0, np.intp)]
        entry_bins: list[Array] = [np.zeros(0, np.intp)]
        for feature, column in enumerate(rows.T):
            present = np.flatnonzero(~np.isnan(column))
            own_limits = _limits(column[present])
            if len(own_limits) == 1 and len(present) in (0, len(rows)):  # it tells no rows apart
                continue
            entry_rows.append(present)
            entry_bins.append(len(limits) + np.searchsorted(own_limits, column[present], side="right"))
            first_bins += [len(limits)] * len(own_limits)
            limits += list(own_limits)
            last_bins += [len(limits) - 1] * len(own_limits)
            features += [feature] * len(own_limits)
        self.entry_rows = np.concatenate(entry_rows)
        self._entry_bins = np.concatenate(entry_bins)
        self._first_bins = np.array(first_bins)
        self._last_bins = np.array(last_bins)
        self.features = np.tile(features, 2)
        self.thresholds = np.tile(limits, 2)
        self.missing_goes_right = np.repeat([True, False], len(limits))

    def cells(self, node_of_row: Array) -> Array:
        """Return each entry's place in a histogram by node and bin."""
        return np.asarray((node_of_row * len(self._first_bins))[self.entry_rows] + self._entry_bins)

    def left_sums(self, cells: Array, entry_amounts: Array, totals: Array) -> Array:
        """Return by node and split the sum of an amount over the rows that go left. `totals` are the nodes' own."""
        shape = len(totals), len(self._first_bins)
        histogram = np.bincount(cells, entry_amounts, shape[0] * shape[1]).reshape(shape)
        running = histogram.cumsum(axis=1)
        below = running - (running - histogram)[:, self._first_bins]
        missing = totals - below[:, self._last_bins]
        return np.hstack([below, below + missing])


def _limits(values: Array) -> Array:
    """Return the value before which each bin ends. Each distinct value has a bin, unless they are too many."""
    limits = np.unique(values)[1:]
    if len(limits) >= _MOST_BINS:
        limits = np.unique(np.sort(values)[np.arange(1, _MOST_BINS) * len(values) // _MOST_BINS])
    return np.append(limits, np.inf)


def _grow(forest: Forest, tree: int, rows: Array, splits: _Splits, gradients: Array, weights: Array) -> Array:
    """Choose one tree's splits, a level at a time. Return the leaf of each row."""
    entry_gradients = gradients[splits.entry_rows]
    entry_weights = weights[splits.entry_rows]
    node_of_row = np.zeros(len(rows), np.intp)  # counted within its level
    for depth in range(_DEPTH):
        nodes = 2**depth
        gradient = np.bincount(node_of_row, gradients, nodes)[:, None]
        weight = np.bincount(node_of_row, weights, nodes)[:, None]
        cells = splits.cells(node_of_row)
        left_gradient = splits.left_sums(cells, entry_gradients, gradient)
        left_weight = splits.left_sums(cells, entry_weights, weight)
        right_weight = weight - left_weight
        gains = _gain(left_gradient, left_weight) + _gain(gradient - left_gradient, right_weight)
        gains[np.minimum(left_weight, right_weight) < _LEAST_WEIGHT] = 0
        splitting = np.flatnonzero(gains.max(axis=1) > _gain(gradient, weight)[:, 0] + _LEAST_GAIN)
        if not len(splitting):
            return np.asarray(node_of_row * (_LEAVES // nodes))
        best = gains[splitting].argmax(axis=1)
        forest.features[tree, nodes + splitting] = splits.features[best]
        forest.thresholds[tree, nodes + splitting] = splits.thresholds[best]
        forest.missing_goes_right[tree, nodes + splitting] = splits.missing_goes_right[best]
        node_of_row = forest.children(rows, tree, nodes + node_of_row[:, None])[:, 0] - 2 * nodes
    return node_of_row


def _gain(gradient: Array, weight: Array) -> Array:
    """Twice the fall in the loss if rows with these sums share a leaf."""
    return np.asarray(gradient**2 / (weight + _PENALTY))
