"""What each site comes to in each precision: the time that it saves, and the variance that it adds to the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from strop.ops.precision import FULL_PRECISION, PrecisionName
from strop.records.types import PrecisionCost
from strop.tuning.precisions.judge import USELESS

Mixture: TypeAlias = Mapping[str, PrecisionName]  # by site; the others stay in float32

_SURE_REST = 0.4  # of a group's variance: if one half leaves less than this, the other is measured too
_LEAST_TIME = 0.05  # of float32's, as a site's time is stored; a saving includes what its neighbours save


@dataclass(frozen=True)
class Group:
    """Neighbouring sites whose variance in one precision was measured together. It is taken to be spread evenly."""

    precision: PrecisionName
    sites: tuple[str, ...]
    variance: float


class SiteCosts:
    """Errors are learnt from coarse to fine: a precision starts as one group, which is halved where that matters."""

    def __init__(self, sites: Sequence[str]) -> None:
        self.sites = list(sites)  # in the order in which they run
        self.float_seconds = dict.fromkeys(sites, 0.0)
        self.savings: dict[PrecisionName, dict[str, float]] = {}  # in seconds, by site
        self.groups: list[Group] = []

    def knows_errors(self, precision: PrecisionName) -> bool:
        return any(group.precision == precision for group in self.groups)

    def variances(self) -> dict[tuple[str, PrecisionName], float]:
        return {(site, g.precision): g.variance / len(g.sites) for g in self.groups for site in g.sites}

    def split(self, group: Group, measure: Callable[[PrecisionName, Sequence[str]], float]) -> None:
        """Replace a group by its halves. One probe usually tells both."""
        middle = len(group.sites) // 2
        first, second = group.sites[:middle], group.sites[middle:]
        first_variance = measure(group.precision, first)
        rest = group.variance - first_variance
        if rest < _SURE_REST * group.variance or group.variance >= USELESS:
            rest = measure(group.precision, second)
        at = self.groups.index(group)
        self.groups[at : at + 1] = [Group(group.precision, first, first_variance), Group(group.precision, second, rest)]

    def to_stored(self, all_sites: Sequence[str], scale: float = 1) -> list[dict[str, PrecisionCost]]:
        """`all_sites` are the model's, whose order gives the numbers. Times are multiplied by `scale`."""
        stored: dict[str, dict[str, PrecisionCost]] = {site: {} for site in all_sites}
        for site, seconds in self.float_seconds.items():
            stored[site][FULL_PRECISION] = PrecisionCost(scale * seconds)
        for number, group in enumerate(self.groups):
            error = math.sqrt(group.variance / len(group.sites))
            for site in group.sites:
                wide = self.float_seconds[site]
                seconds = max(wide - self.savings[group.precision][site], _LEAST_TIME * wide)
                stored[site][group.precision] = PrecisionCost(scale * seconds, error, number)
        return list(stored.values())

    def recall(self, stored: Mapping[str, Mapping[str, PrecisionCost]], precision: PrecisionName) -> None:
        """Take over what an earlier run has found for a precision. `stored` has the sites that can have it now."""
        if not all(precision in costs for costs in stored.values()):
            return
        members: dict[int, list[str]] = {}
        self.savings[precision] = {}
        for site, costs in stored.items():
            members.setdefault(costs[precision].group, []).append(site)
            self.savings[precision][site] = costs[FULL_PRECISION].seconds - costs[precision].seconds
        for sites in members.values():
            variance = sum(stored[site][precision].error ** 2 for site in sites)
            self.groups.append(Group(precision, tuple(sites), variance))
