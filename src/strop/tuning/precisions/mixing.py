"""Pick the mixture of precisions that should be fastest within a variance, from the costs of single sites.

Variance is given a *price* in seconds. At any price each site has a cheapest precision, and bisection finds the lowest
price at which the mixture is within the variance.
"""

import math
from collections.abc import Container, Mapping

import numpy as np

from strop.ir.loops import Array
from strop.ops.precision import PRECISIONS, PrecisionName
from strop.tuning.precisions.costs import Group, Mixture, SiteCosts

_LEAST_SAVING = 0.03  # of a site's time. Less may be the clock's noise, and is not worth any error
_LOWEST_PRICE = 1e-12  # seconds for a variance of 1
_HIGHEST_PRICE = 1e24
_BISECTIONS = 14
_UNEVENNESS = 0.75  # if a group's variance is n times too large, n to minus this power of its sites may still fit
_ODD_EXCESS = 4


class Mixer:
    """It holds tables with a row for each site, and a column for float32 and then for each precision."""

    def __init__(self, costs: SiteCosts, borders: Mapping[str, float], without: Container[str] = ()) -> None:
        """`borders` has the seconds to convert each site's input to or from calibrated integers."""
        self._sites = costs.sites
        self._rows = {site: row for row, site in enumerate(costs.sites)}
        self._precisions: list[PrecisionName] = [name for name in costs.savings if name not in without]
        self._columns = {name: column for column, name in enumerate(self._precisions, 1)}
        self._is_calibrated = np.array([False, *(PRECISIONS[name].needs_calibration for name in self._precisions)])

        shape = (len(self._sites), len(self._precisions) + 1)
        self._seconds = np.full(shape, np.inf)  # more than in float32
        self._seconds[:, 0] = 0
        self._variances = np.zeros(shape)
        for (site, name), variance in costs.variances().items():
            if name in self._columns:
                cell = self._rows[site], self._columns[name]
                self._seconds[cell] = -costs.savings[name][site]
                self._variances[cell] = variance
        least = _LEAST_SAVING * np.array([costs.float_seconds[site] for site in self._sites])
        self._handicaps = np.outer(least, np.arange(shape[1]) > 0)

        # Next to a site that is never calibrated, the border is part of the measured time already.
        can_be = np.isfinite(self._seconds[:, self._is_calibrated]).any(1)
        self._borders = np.array([borders[site] for site in self._sites]) * can_be * np.r_[False, can_be[:-1]]

    def saving(self, mixture: Mixture) -> float:
        """Return the seconds by which a mixture should be faster than float32."""
        columns = self._columns_of(mixture)
        changes = np.diff(self._is_calibrated[columns], prepend=False)
        return -float(_picked(self._seconds, columns).sum() + self._borders[changes].sum())

    def variance(self, mixture: Mixture) -> float:
        return float(_picked(self._variances, self._columns_of(mixture)).sum())

    def fastest(self, allowed: float) -> Mixture:
        """Return the mixture that should be fastest, of those within a variance."""
        columns = self._filled(self._cheapest(self._price(allowed)), allowed)
        return {site: self._precisions[column - 1] for site, column in zip(self._sites, columns) if column}

    def worth_of_splitting(self, groups: list[Group], allowed: float) -> list[float]:
        """Return, for each group, the seconds that knowing its sites' own variances may gain.

        That is little if the group is so exact that all its sites are taken, or so inexact that none can be.
        """
        price = self._price(allowed)
        if price == _LOWEST_PRICE or not allowed:  # the fastest mixture of all fits, or none does
            return [0.0] * len(groups)
        priced = self._priced(price)
        worths = []
        for group in groups:
            rows = [self._rows[site] for site in group.sites]
            column = self._columns[group.precision]
            otherwise = np.delete(priced[rows], column, axis=1).min(1)
            gain = float(np.maximum(otherwise - self._seconds[rows, column] - self._handicaps[rows, column], 0).sum())
            cost = price * group.variance
            excess = max(cost / gain, group.variance / allowed, 1) if gain else 1
            # Far more error than its precision usually has probably comes from one site.
            usual_excess = max(PRECISIONS[group.precision].least_error ** 2 / allowed, 1)
            worths.append(min(cost, gain * min(excess, _ODD_EXCESS * usual_excess) ** -_UNEVENNESS))
        return worths

    def _columns_of(self, mixture: Mixture) -> Array:
        return np.array([self._columns[mixture[site]] if site in mixture else 0 for site in self._sites], int)

    def _priced(self, price: float) -> Array:
        priced: Array = self._seconds + self._handicaps + price * self._variances
        return priced

    def _price(self, allowed: float) -> float:
        def is_within(price: float) -> bool:
            return bool(_picked(self._variances, self._cheapest(price)).sum() <= allowed)

        low, high = _LOWEST_PRICE, _HIGHEST_PRICE
        if is_within(low):
            return low
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if is_within(middle) else (middle, high)
        return high

    def _cheapest(self, price: float) -> Array:
        """Return each site's column. The sites are taken to form a chain, whose cheapest path this finds."""
        priced = self._priced(price)
        # Kind 0 stands for floats between the kernels, and kind 1 for calibrated integers.
        by_kind = np.array([np.where(self._is_calibrated == kind, priced, np.inf) for kind in (False, True)])
        totals = [0.0, 0.0]  # of the cheapest paths that end in each kind
        previous_kinds = []
        for own, border in zip(by_kind.min(2).T.tolist(), self._borders.tolist()):
            previous = [kind if totals[kind] <= totals[1 - kind] + border else 1 - kind for kind in (0, 1)]
            totals = [totals[before] + border * abs(before - kind) + own[kind] for kind, before in enumerate(previous)]
            previous_kinds.append(previous)
        kinds = [int(np.argmin(totals))]
        for previous in reversed(previous_kinds[1:]):
            kinds.append(previous[kinds[-1]])
        columns: Array = by_kind.argmin(2)[kinds[::-1], np.arange(len(kinds))]
        return columns

    def _filled(self, columns: Array, allowed: float) -> Array:
        """Spend the variance that is left, one site at a time. At one price, equal sites would all change at once."""
        seconds = self._seconds + self._handicaps
        while True:
            kinds = self._is_calibrated[columns]
            with_previous = self._borders[:, None] * (self._is_calibrated != np.roll(kinds, 1)[:, None])
            with_next = np.roll(self._borders, -1)[:, None] * (self._is_calibrated != np.roll(kinds, -1)[:, None])
            total = seconds + with_previous + with_next
            gains = _picked(total, columns)[:, None] - total
            own = _picked(self._variances, columns)
            added = self._variances - own[:, None]
            is_possible = (gains > 0) & (added <= allowed - own.sum())
            if not is_possible.any():
                return columns
            rates = np.where(is_possible, gains / np.maximum(added, 1e-30), 0)
            row, column = np.unravel_index(rates.argmax(), rates.shape)
            columns[row] = column


def _picked(table: Array, columns: Array) -> Array:
    picked: Array = table[np.arange(len(columns)), columns]
    return picked
