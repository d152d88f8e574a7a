"""The accuracy that the final check asks of a model that has a tolerance."""

import time
from collections.abc import Sequence

from strop.compiler.plan import Plan
from strop.tuning.precisions.bench import Bench

# Other schedules round otherwise, which draws the errors afresh. Chance alone must not cost a plan its gain.
_MOST_LOAD = 1.08


class TolerableAccuracy:
    """The `Accuracy` that the user's tolerance asks for."""

    def __init__(self, bench: Bench, old: Plan, is_chaotic: bool) -> None:
        """A model `is_chaotic` if it came quantised and stays as it came. Its error then says nothing of a schedule."""
        self._bench = bench
        self._old = old
        self._is_chaotic = is_chaotic
        start = time.monotonic()
        bench.timer.load([old])
        self.load_seconds = time.monotonic() - start
        self.old_fits = self.fits(old)

    def fits(self, plan: Plan, keep: Sequence[Plan] = ()) -> bool:
        return self._is_chaotic or self._bench.verdict(plan, [self._old, *keep]).load <= _MOST_LOAD

    def error(self, plan: Plan) -> float:
        return self._bench.verdict(plan, [self._old]).error
