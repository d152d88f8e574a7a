"""What the check of a whole model asks of its accuracy, and the rule that holds if the user names no tolerance."""

import math
import time
from collections.abc import Sequence
from typing import Protocol

from strop.compiler.accuracy import BUDGET, relative_error
from strop.compiler.plan import Plan
from strop.measure.model_timer import ModelTimer

_ALLOWED_ERROR = BUDGET / 2  # other inputs than those checked may fare worse


class AccuracyRule(Protocol):
    """A plan that has to be loaded takes the place of all but the old one and those to `keep`."""

    old_fits: bool  # whether the plan that is to be beaten is accurate enough to stay
    load_seconds: float  # that loading and running a plan took

    def fits(self, plan: Plan, keep: Sequence[Plan] = ()) -> bool: ...

    def error(self, plan: Plan) -> float: ...


class DefaultAccuracy:
    """Keep to the default budget, against the same kernels with exact algorithms."""

    def __init__(self, timer: ModelTimer, old: Plan, exact: Plan, is_quantized: bool) -> None:
        self._timer = timer
        self._old = old
        start = time.monotonic()
        self._reference = timer.outputs(exact)
        self.load_seconds = time.monotonic() - start

        # Tuning must not make a model slower for the sake of a margin that it did not have before.
        old_error = self.error(old)
        self.old_fits = old_error <= BUDGET or is_quantized
        self._allowed_error = max(_ALLOWED_ERROR, old_error) if self.old_fits else _ALLOWED_ERROR
        if is_quantized:
            self._allowed_error = math.inf

    def fits(self, plan: Plan, keep: Sequence[Plan] = ()) -> bool:
        return self.error(plan, keep) <= self._allowed_error

    def error(self, plan: Plan, keep: Sequence[Plan] = ()) -> float:
        return relative_error(self._timer.outputs(plan, [self._old, *keep]), self._reference)
