"""The interface of a search strategy, and the two simplest ones."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from functools import cached_property
from itertools import islice

from strop.codegen.space import Space
from strop.templates import Schedule

_SMALL_SPACE = 2500


class Strategy(ABC):
    """The base class of a search. It proposes schedules from one variant's space, and learns their times.

    The tuner builds, checks and times the schedules. A subclass needs only `candidates`.
    """

    pending: Set[Schedule] = frozenset()  # proposed before and still being tried, where several devices share a search

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.random = random.Random(seed)
        self.seconds: dict[Schedule, float] = {}  # of all that has been tried; infinite where it failed

    @abstractmethod
    def candidates(self) -> Iterator[Schedule]:
        """Yield schedules in the order in which to try them, given the times so far.

        You may yield schedules that were tried or are pending. `propose` skips them.
        """

    def propose(self, count: int) -> list[Schedule]:
        """Return up to `count` schedules that have not been tried. An empty list means that none are left."""
        seen = {*self.seconds, *self.pending}

        def fresh() -> Iterator[Schedule]:
            for schedule in self.candidates():
                if schedule not in seen:
                    seen.add(schedule)
                    yield schedule

        return list(islice(fresh(), count))

    def learn(self, seconds: Mapping[Schedule, float]) -> None:
        """Record the measured time of each schedule. A schedule comes again if it was timed again."""
        self.seconds.update(seconds)

    def leaders(self) -> list[Schedule]:
        return sorted((s for s, seconds in self.seconds.items() if seconds < math.inf), key=self.seconds.__getitem__)


class GridSearch(Strategy):
    def candidates(self) -> Iterator[Schedule]:
        return iter(self.space)


class RandomSearch(Strategy):
    def candidates(self) -> Iterator[Schedule]:
        """Blind draws for as long as they mostly find something new, and then the rest in a random order."""
        while len(self.seconds) < len(self.space) / 2 - _SMALL_SPACE:
            yield self.space.draw(self.random)
        yield from self._order

    @cached_property
    def _order(self) -> list[Schedule]:
        order = list(self.space)
        self.random.shuffle(order)
        return order
