"""The default strategy: a learnt ranking chooses what to try, and descent finishes the job.

The ranking model is trained now and then, on everything. Between trainings, this space's own
times correct it: schedules that share knob values are taken to share the model's error. What is
tried next is what looks fastest once credit is given for being unlike anything tried.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, tee, zip_longest

import numpy as np

from strop.codegen.space import Space
from strop.ir.loops import Array
from strop.templates import Schedule
from strop.tuning.strategies.cost_model import CostModel
from strop.tuning.strategies.evolution import evolve
from strop.tuning.strategies.strategy import Strategy

# The pool of candidates: the best estimates, random draws, and the neighbours of the leaders.
_PROMISING = 120
_DRAWN = 60
_LEADERS = 3
_LARGE_SPACE = 5000  # schedules, from which candidates are also bred...
_PARENTS = 8  # ...from this many leaders, and as many of the best estimates
_MOST_EVIDENCE = 100  # trials that correct the ranking
_MODEL_ERROR = 0.06  # the standard deviation of a prediction, as a share of the time
_TIMING_ERROR = 0.025  # the same for a measurement
_ROUGH = 6  # times a prediction's variance, for a template whose estimates are not known to be good
_DOUBT = 0.4  # standard deviation of the share of a predicted difference that is real...
_DOUBTED_SPREAD = 0.5  # ...up to this logarithm; what is predicted to be slower still is believed to be
_CURIOSITY = 1.5  # standard deviations of credit
_FIRST_ROUND = 4  # trials; it begins with the best schedule of the most similar task
_DESCENT_AFTER = 24  # trials; from then on, every other candidate is one step from the leader


class GuidedSearch(Strategy):
    def __init__(self, space: Space, seed: int, cost_model: CostModel) -> None:
        super().__init__(space, seed)
        self.cost_model = cost_model

    def learn(self, seconds: Mapping[Schedule, float]) -> None:
        super().learn(seconds)
        self.cost_model.observe(self.space.workload, self.seconds)

    def candidates(self) -> Iterator[Schedule]:
        space = self.space
        leaders = self.leaders()
        searched_leaders = [leader for leader in leaders if leader in space]
        neighbours = [space.neighbours(leader) for leader in searched_leaders[:_LEADERS]]
        drawn = (space.draw(self.random) for _ in range(_DRAWN))
        suggested = self.cost_model.suggestions(space)
        pool = chain(space.promising[:_PROMISING], suggested, *neighbours, drawn, self._bred(leaders))
        ranked = self._ranked(list(space.distinct(pool, known=self.seconds)), leaders[:_MOST_EVIDENCE])
        if len(self.seconds) >= _DESCENT_AFTER and neighbours:
            ranked, again = tee(ranked)
            descent = (schedule for schedule in again if schedule in neighbours[0])
            ranked = filter(None, chain.from_iterable(zip_longest(descent, ranked)))  # one of each in turn
        if 0 < len(self.seconds) <= _FIRST_ROUND:
            yield from islice((s for s in self.cost_model.suggestions(space) if s not in self.seconds), 1)
        yield from ranked
        yield from space.distinct(space, known=self.seconds)

    def _bred(self, leaders: Sequence[Schedule]) -> list[Schedule]:
        """In a large space, single steps and blind draws reach too little."""
        if len(self.space) < _LARGE_SPACE or len(self.seconds) < _FIRST_ROUND:
            return []
        parents = [*filter(self.space.__contains__, leaders[:_PARENTS]), *self.space.promising[:_PARENTS]]
        return evolve(self.space, parents, partial(self.cost_model.predict, self.space.workload), self.random)

    def _ranked(self, pool: Sequence[Schedule], tried: Sequence[Schedule]) -> Iterator[Schedule]:
        """Gaussian-process regression of the model's error. Each pick lowers the credit of those like it."""
        if not pool:
            return
        everything = [*tried, *pool]
        count = len(tried)
        mean = self.cost_model.predict(self.space.workload, everything)
        # The ranking's constant is unknown, and so, in part, is how much of its spread is real.
        spread = np.minimum(mean - mean.min(), _DOUBTED_SPREAD)
        covariance = _MODEL_ERROR**2 * self._likeness(everything) + 1 + _DOUBT**2 * np.outer(spread, spread)
        if tried:
            noisy = covariance[:count, :count] + _TIMING_ERROR**2 * np.eye(count)
            weights = np.linalg.solve(noisy, covariance[:count]).T
            mean = mean + weights @ (np.log([self.seconds[schedule] for schedule in tried]) - mean[:count])
            covariance = covariance - weights @ covariance[:count]
        mean = mean[count:]
        covariance = covariance[count:, count:]
        for _ in pool:
            at = int(np.argmin(mean - _CURIOSITY * np.sqrt(np.diag(covariance))))
            yield pool[at]
            mean[at] = np.inf
            covariance = covariance - np.outer(covariance[at], covariance[at]) / (covariance[at, at] + _TIMING_ERROR**2)

    def _likeness(self, schedules: Sequence[Schedule]) -> Array:
        """1 for equal schedules, falling with each knob that differs, and 0 across templates.

        Where estimates are rough it is larger, and all of the template may be off by one factor.
        """
        likeness = np.eye(len(schedules))
        for template, choices in self.space.choices.items():
            members = [at for at, schedule in enumerate(schedules) if type(schedule) is template]
            block = np.ones((len(members), len(members)))
            for name, values in choices.items():
                order = {value: at / len(values) for at, value in enumerate(values)}
                places = np.array([order.get(getattr(schedules[at], name), 2) for at in members])
                gaps = np.abs(places[:, None] - places)
                block *= 0.6 + 0.3 * np.exp(-3 * gaps) + 0.1 * (gaps == 0)
            likeness[np.ix_(members, members)] = block if template.has_good_estimates() else _ROUGH * (block + 1)
        return likeness
