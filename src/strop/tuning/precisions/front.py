"""The front of speed against error: the fastest mixture that is known for each tolerance."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from strop.compiler.prepare import Prepared
from strop.ops.precision import FULL_PRECISION
from strop.records.types import FrontPoint
from strop.tuning.precisions.costs import Mixture
from strop.tuning.precisions.mixing import Mixer
from strop.tuning.precisions.search import Candidate

_POINTS = 40
_RANGE = 1e-9  # the least variance that is tried, over that of the fastest mixture
_LEAST_STEP = 0.99  # of the time of the point before, which one that is only predicted must be under


def counted_precisions(model: Prepared, mixture: Mixture) -> dict[str, int]:
    """Return how many of a model's sites have each precision, the commonest first."""
    return dict(Counter(mixture.get(site, FULL_PRECISION) for site in model.precision_sites).most_common())


def front_of(
    model: Prepared, mixer: Mixer, tried: Sequence[Candidate], limit: float, float_seconds: float, scale: float
) -> list[FrontPoint]:
    """The mixtures that were `tried` at a tolerance of `limit` tell what tolerance a variance needs.

    In float32 the model takes `float_seconds`. The mixer's savings count `scale` times.
    """
    anchors = [(mixer.variance(candidate.mixture), candidate.verdict) for candidate in tried]
    anchors = [(variance, verdict) for variance, verdict in anchors if variance and 0 < verdict.load < math.inf]

    def point(mixture: Mixture, tolerance: float, is_measured: bool) -> FrontPoint:
        seconds = max(float_seconds - scale * mixer.saving(mixture), 0)
        return FrontPoint(counted_precisions(model, mixture), seconds, tolerance, is_measured)

    points = [
        point(x.mixture, limit * x.verdict.load**x.verdict.power, True) for x in tried if x.verdict.load < math.inf
    ]
    largest = mixer.variance(mixer.fastest(math.inf)) if anchors else 0
    for allowed in np.geomspace(_RANGE * largest, 1.01 * largest, _POINTS) if largest else ():
        mixture = mixer.fastest(allowed)
        variance = mixer.variance(mixture)
        if variance and all(mixture != candidate.mixture for candidate in tried):
            near, verdict = min(anchors, key=lambda anchor: abs(math.log(anchor[0] / variance)))
            points.append(point(mixture, limit * (verdict.load * math.sqrt(variance / near)) ** verdict.power, False))

    front = [point({}, 0, True)]
    for own in sorted(points, key=lambda own: own.tolerance):
        if own.seconds < front[-1].seconds * (1 if own.is_measured else _LEAST_STEP):
            front.append(own)
    return front
