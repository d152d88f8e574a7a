"""Analytic ranking, then descent."""

from collections.abc import Iterator
from itertools import chain, zip_longest

from strop.schedules import Schedule
from strop.search.strategy import Strategy

_RANKED_TRIALS = 8


class Descent(Strategy):
    def candidates(self) -> Iterator[Schedule]:
        estimates = self.space.promising
        if len(self.seconds) < _RANKED_TRIALS:
            kinds: dict[object, Schedule] = {}
            for schedule in estimates:
                kinds.setdefault((schedule.template, *list(schedule.knobs.values())[:2]), schedule)
            yield from kinds.values()
        steps = (
            sorted(self.space.neighbours(s), key=lambda n: n.estimate(self.space.workload))
            for s in self.leaders()
        )
        for pair in zip_longest(chain.from_iterable(steps), estimates):
            yield from filter(None, pair)
