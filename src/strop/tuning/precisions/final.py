"""The accuracy that the final check asks of a model that has a tolerance."""

import time
from collections.abc import Sequence

from strop.compiler.plan import Plan
from strop.tuning.precisions.bench import Bench

# Other schedules round otherwise, which draws the errors afresh. Chance alone must not cost a plan its gain.
_MOST_LOAD = 1.08
# Chance may also make a model look erratic only now. A plan with about the errors of the old one then still fits.
_ALIKE_LOAD = 1.25


class TolerableAccuracy:
    """The `AccuracyRule` that the user's tolerance asks for."""

    def __init__(self, bench: Bench, old: Plan, is_chaotic: bool) -> None:
        """A model `is_chaotic` if it came quantised and stays as it came. Its error then says nothing of a schedule."""
        self._bench = bench
        self._old = old
        self._is_chaotic = is_chaotic
        start = time.monotonic()
        bench.timer.load([old])
        self.load_seconds = time.monotonic() - start
        verdict = bench.verdict(old, [old])
        old_load = verdict.load / verdict.erratic_margin
        self._load_without_margin = min(_ALIKE_LOAD * old_load, _MOST_LOAD)
        self.old_fits = is_chaotic or old_load <= _MOST_LOAD

    def fits(self, plan: Plan, keep: Sequence[Plan] = ()) -> bool:
        if self._is_chaotic:
            return True
        verdict = self._bench.verdict(plan, [self._old, *keep])
        return verdict.load <= _MOST_LOAD or verdict.load / verdict.erratic_margin <= self._load_without_margin

    def error(self, plan: Plan) -> float:
        return self._bench.verdict(plan, [self._old]).error
