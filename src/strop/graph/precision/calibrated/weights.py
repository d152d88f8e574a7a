"""Round a product's weights to int8, so that the errors in its result are small for inputs like the samples.

Each input channel's step is folded into its weights, and each output channel gets a scale. Two things then make up
for the rounding. What it adds to the mean result is taken out of the bias. And each weight's error is passed on to the
weights that are still to be rounded, as far as their inputs rise and fall with its own.

All arithmetic here goes element by element. A matrix library would give other last bits on other processors, and so
other integers.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from strop.graph.graph import Constant
from strop.graph.precision.calibrated.products import Product
from strop.graph.precision.calibration import SiteCalibration
from strop.ir.dtypes import FLOAT32, INT8, INT32
from strop.ir.loops import Array

_LARGEST_BIAS = 1 << 20  # in units of the sums, which leaves them room in int32
_LEAST_OWN_SHARE = 0.05  # of a term's variance counts as its own, since unseen inputs follow the factors less
_LEAST_VARIANCE = 1.0  # in steps squared, for terms that hardly moved in the samples


class RoundedWeights(NamedTuple):
    """The product is about `(sum((x - zero) * integers) + bias) * scales`."""

    integers: Constant
    bias: Constant  # int32
    scales: Constant


# The search narrows one model many times, and compares constants by identity.
_cache: WeakKeyDictionary[Constant, dict[object, RoundedWeights]] = WeakKeyDictionary()


def rounded_weights(product: Product, bias: Array, steps: Array, statistics: SiteCalibration) -> RoundedWeights:
    """`bias` goes by output channel, and `steps` by input channel."""
    known = _cache.setdefault(product.weights, {})
    key = (product.node.op, len(product.node.shape), bias.tobytes(), steps.tobytes(), statistics)
    if key not in known:
        known[key] = _rounded(product, bias, steps, statistics)
    return known[key]


def _rounded(product: Product, bias: Array, steps: Array, statistics: SiteCalibration) -> RoundedWeights:
    groups = product.groups
    folded = product.matrices(product.weights.array) * steps.reshape(groups, 1, -1, 1)
    exact = np.ascontiguousarray(folded.reshape(groups, folded.shape[1], -1).transpose(2, 0, 1))  # term, group, output
    bias = bias.reshape(groups, -1)
    scales = np.maximum(np.abs(exact).max(0) / INT8.max, np.abs(bias) / _LARGEST_BIAS)
    scales = np.maximum(scales, FLOAT32.smallest_normal)
    exact /= scales

    def by_term(data: bytes, dtype: str) -> Array:
        return np.frombuffer(data, dtype).astype(np.float32).reshape(groups, len(exact), -1).transpose(1, 0, 2)

    if statistics.loadings:
        integers = _with_feedback(exact, by_term(statistics.spreads, "<f2"), by_term(statistics.loadings, "i1"))
    else:
        integers = np.rint(exact)
    drift = ((integers - exact) * by_term(statistics.means, "<f2")).sum(0) if statistics.means else 0
    whole_bias = np.rint(bias / scales - drift).astype(INT32.numpy)
    matrices = integers.astype(INT8.numpy).transpose(1, 2, 0).reshape(folded.shape)
    weights = Constant.of(np.ascontiguousarray(product.as_weights(matrices)))
    return RoundedWeights(weights, product.output.constant(whole_bias), product.output.constant(scales))


def _with_feedback(exact: Array, spreads: Array, loadings: Array) -> Array:
    """Round weights term by term, each after a shift that cancels what it can of the errors so far.

    An input is taken to be a sum of a few shared factors and of noise of its own. So the errors so far matter only
    through what they have added along each factor.
    """
    correlations = loadings / INT8.max
    own_share = np.maximum(1 - np.square(correlations).sum(2, keepdims=True), 0) + _LEAST_OWN_SHARE
    shared = (correlations * spreads)[..., None]  # term, group, factor, 1
    gains = _gains(shared, (own_share * np.square(spreads) + _LEAST_VARIANCE)[..., None])
    integers = np.empty_like(exact)
    along_factors = np.zeros((*shared.shape[1:3], exact.shape[2]), np.float32)  # group, factor, output
    for term, weights in enumerate(exact):
        shifted = weights - (gains[term] * along_factors).sum(1)
        integers[term] = np.minimum(np.maximum(np.rint(shifted), -INT8.max), INT8.max)
        along_factors += shared[term] * (integers[term] - weights)[:, None]
    return integers


def _gains(shared: Array, own_variances: Array) -> Array:
    """Return how far each term should shift for an error of 1 along each factor, if all later terms help too.

    This solves that least-squares problem for every term at once, from the last to the first.
    """
    terms, groups, factors, _ = shared.shape
    inverse = np.tile(np.eye(factors), (groups, 1, 1))
    gains = np.empty_like(shared)
    for term in reversed(range(terms)):
        direction = (inverse * shared[term]).sum(1)[..., None]
        gain = direction / (own_variances[term] + (direction * shared[term]).sum(1, keepdims=True))
        inverse -= gain * direction.swapaxes(1, 2)
        gains[term] = gain
    return gains
