"""Find mixtures of precisions that keep to the tolerance, and should be the fastest that do.

1. Time each precision at all its sites, and measure the variance that it adds.
2. Find out which sites the variance comes from, as far as that can change the choice.
3. Pick the fastest mixture within a variance, and verify it. Correct that variance by the verdict, and pick again.
4. With the time that is left, learn what users want to see: other precisions, and the chosen sites' own errors.
"""

import math
import time
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from strop.compiler.options import Options
from strop.compiler.plan import Plan, choose_plan
from strop.compiler.prepare import Prepared
from strop.ops.precision import PRECISIONS, PrecisionName
from strop.records import RecordStore
from strop.tuning.precisions.bench import Bench
from strop.tuning.precisions.costs import Group, Mixture
from strop.tuning.precisions.judge import Verdict
from strop.tuning.precisions.mixing import Mixer
from strop.tuning.precisions.savings import border_seconds
from strop.tuning.precisions.survey import SiteSurvey

_SURVEY_SHARE = 0.7  # of the time, the most for step 1
_EXTRA_SHARE = 0.12  # the most for each half of step 4
_ATTEMPTS = 6  # of step 3
_REFINING_SHARE = 0.5  # of the time left, the most for step 2 before each attempt
_AIMED_LOAD = 0.96
_WIDE_GAP = 2
_BLIND_RETREAT = 0.1  # of a variance, what is allowed after a verdict that tells no load
_LEAST_RETREAT = 0.8  # of a variance that did not fit, the most that is allowed from then on
_HASTY_RETREAT = 0.7  # of the variance that should just fit, what is tried once the time is spent
_LEAST_GAIN = 0.005  # of the sites' time, for which another probe or attempt is made
_LATE_GAIN = 0.08  # of the model's time, for which one is made late. Schedules would not gain more in that time
_OVERTIME_SHARE = 0.15  # of the time, the most for such attempts
_RIVAL = 0.85  # a mixture with no calibration is timed too if it should save this much of what the best one saves
_MISJUDGED = 4  # the factor by which the sum of a mixture's variances may be too high
_EVEN = 0.97  # of a mixture's saving, with which another is as good
_LOAD_OF_UNIT_ERROR = 8  # a first guess: the largest error over the root mean square, times the margin


class Candidate(NamedTuple):
    model: Prepared  # narrowed
    plan: Plan  # as compiling it would choose now
    verdict: Verdict

    @property
    def mixture(self) -> Mixture:
        return self.model.narrowing.precisions


class PrecisionSearch:
    def __init__(self, bench: Bench, survey: SiteSurvey, options: Options, store: RecordStore) -> None:
        self._bench = bench
        self._survey = survey
        self._costs = survey.costs
        self._options = options
        self._store = store
        self._borders = border_seconds(bench.model, options)
        self.tried: list[Candidate] = []
        self._first_estimates: list[float] = []  # of each one's variance, when it was tried
        self._overtime = 0.0
        tolerance = bench.tolerance
        guess = (tolerance.largest_error / _LOAD_OF_UNIT_ERROR) ** 2
        self._first_guess = guess if tolerance.is_built_in else math.inf  # of the variance that fits
        self.precision_seconds = 0.0  # that measuring the last one took

    def mixer(self, without: Container[str] = ()) -> Mixer:
        return Mixer(self._costs, self._borders, without)

    def candidate(self, model: Prepared) -> Candidate:
        """Verify a narrowed model on the samples."""
        plan = choose_plan(model, self._options, self._store)
        return Candidate(model, plan, self._bench.verdict(plan))

    def run(self, deadline: float) -> list[Candidate]:
        """Return the mixtures that fit and deserve to be timed. One precision is tried however short the time is."""
        survey = self._survey
        if not survey.precisions:
            return []
        seconds = deadline - time.monotonic()
        self._overtime = _OVERTIME_SHARE * seconds
        unknown = [name for name in survey.precisions if not self._costs.knows_errors(name)]
        recalled = [name for name in survey.precisions if name not in unknown]
        # `filter` is lazy, so the first timing already tells which of the others are worth one.
        self._measure(filter(survey.is_promising, unknown), time.monotonic() + _SURVEY_SHARE * seconds, deadline)
        finalists = self._finalists(deadline)

        def extra_deadline() -> float:
            return min(time.monotonic() + _EXTRA_SHARE * seconds, deadline)

        left = [name for name in unknown if not self._costs.knows_errors(name)]
        # An earlier run's times may have been disturbed.
        if self._measure([*left, *filter(survey.is_promising, recalled)], extra_deadline(), deadline):
            finalists = self._finalists(deadline)
        if finalists:
            survey.refine(lambda groups: _variances_in(finalists[0].mixture, groups), 0, extra_deadline())
        return finalists

    def may_be_beaten(self, finalists: Sequence[Candidate]) -> bool:
        """Whether a mixture without calibration, which the search has not tried, could fit and be faster."""
        survey = self._survey
        if not survey.precisions:
            return False
        if not finalists:
            return True
        calibrated = [name for name in survey.precisions if PRECISIONS[name].needs_calibration]
        unknown = (name for name in survey.precisions if name not in calibrated and name not in self._costs.savings)
        if any(map(survey.is_promising, unknown)):
            return True
        mixer = self.mixer(calibrated)
        at_best = mixer.saving(mixer.fastest(_MISJUDGED * self._allowed(calibrated)))
        return self.mixer().saving(finalists[0].mixture) < _EVEN * at_best

    @property
    def _least_gain(self) -> float:
        return _LEAST_GAIN * sum(self._costs.float_seconds.values())

    def _measure(self, precisions: Iterable[PrecisionName], until: float, deadline: float) -> int:
        """Measure as many of the precisions as fit before `until`, and return their number."""
        count = 0
        for name in precisions:
            start = time.monotonic()
            if self._survey.wide_seconds and start + self.precision_seconds > until:
                break
            self._survey.measure(name, deadline)
            count += 1
            if not PRECISIONS[name].needs_calibration:  # which takes longer
                self.precision_seconds = time.monotonic() - start
        return count

    def _worths(self, groups: list[Group]) -> list[float]:
        return self.mixer().worth_of_splitting(groups, self._allowed())

    def _finalists(self, deadline: float) -> list[Candidate]:
        """Step 3. What borders cost is only estimated, so a mixture without calibration may compete."""
        best = self._fastest_fitting((), deadline)
        calibrated = [name for name in self._costs.savings if PRECISIONS[name].needs_calibration]
        is_best_calibrated = best and set(calibrated) & set(best.mixture.values())
        rival = None
        if calibrated and (not best or (is_best_calibrated and time.monotonic() < deadline)):
            mixer = self.mixer(calibrated)
            to_beat = _RIVAL * self.mixer().saving(best.mixture) if best else 0
            if mixer.saving(mixer.fastest(self._allowed(calibrated))) > to_beat:
                rival = self._fastest_fitting(calibrated, deadline)
        return [candidate for candidate in (best, rival) if candidate]

    def _fastest_fitting(self, without: Container[str], deadline: float) -> Candidate | None:
        """Back off until a mixture fits, also past the deadline. Until then, go on while a faster one may fit."""

        def best() -> Candidate | None:
            mixer = self.mixer(without)
            fitting = [candidate for candidate in self._tried_without(without) if candidate.verdict.fits]
            return max(fitting, key=lambda candidate: mixer.saving(candidate.mixture), default=None)

        for attempt in range(2 * _ATTEMPTS):
            fitting = best()
            is_late = attempt >= _ATTEMPTS or time.monotonic() > deadline
            if fitting and time.monotonic() > deadline + self._overtime:
                break
            if self.tried and not without:  # only a verdict shows how much variance the tolerance allows
                now = time.monotonic()
                self._survey.refine(self._worths, self._least_gain, now + _REFINING_SHARE * (deadline - now))
            mixer = self.mixer(without)
            mixture = mixer.fastest(self._allowed(without) * (_HASTY_RETREAT if is_late else 1))
            to_beat = mixer.saving(fitting.mixture) if fitting else 0
            if fitting:
                to_beat += _LATE_GAIN * (self._survey.wide_seconds - to_beat) if is_late else self._least_gain
            if mixer.saving(mixture) <= to_beat or any(tried.mixture == mixture for tried in self.tried):
                break
            self.tried.append(self.candidate(self._survey.narrowed(mixture)))
            self._first_estimates.append(mixer.variance(mixture))
        return best()

    def _tried_without(self, precisions: Container[str]) -> list[Candidate]:
        return [tried for tried in self.tried if not any(name in precisions for name in tried.mixture.values())]

    def _allowed(self, without: Container[str] = ()) -> float:
        """Return the variance that should just fit, by the verdicts so far."""
        mixer = self.mixer()
        counted = self._tried_without(without) or self.tried
        loads = []
        for tried, first_estimate in zip(self.tried, self._first_estimates):
            if any(tried is other for other in counted):
                # A site that has fitted may since have come to share a small group with a fragile one.
                variance = mixer.variance(tried.mixture)
                loads.append((min(variance, first_estimate) if tried.verdict.fits else variance, tried.verdict.load))
        return allowed_variance(loads, self._first_guess)


def allowed_variance(loads: Sequence[tuple[float, float]], guess: float) -> float:
    """From the variance and the load of each mixture that was verified, return the variance to try next."""
    low, low_load = max(((variance, load) for variance, load in loads if load <= 1), default=(0, 0))
    high, high_load = min(((x, load) for x, load in loads if load > 1 and x >= low), default=(math.inf, 0))
    has_low = low > 0 and low_load > 0
    if high == math.inf:
        return max(low * (_AIMED_LOAD / low_load) ** 2 if has_low else guess, low)
    if high_load == math.inf:
        return math.sqrt(low * high) if has_low else _BLIND_RETREAT * high
    retreat = high * min((_AIMED_LOAD / high_load) ** 2, _LEAST_RETREAT)
    if not has_low or (low_load * high_load < 1 and retreat > _WIDE_GAP * low):  # the nearer verdict tells more
        return retreat
    # Between two verdicts the load may grow faster or slower than the estimates say.
    way = math.log(_AIMED_LOAD / low_load) / math.log(high_load / low_load)
    return float(low * (high / low) ** min(max(way, 0), _LEAST_RETREAT))


def _variances_in(mixture: Mixture, groups: list[Group]) -> list[float]:
    """Return the variance of each group that has a part in the mixture, and 0 for the others."""
    return [group.variance * any(mixture.get(site) == group.precision for site in group.sites) for group in groups]
