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
    """Searches one variant's space. It only proposes and learns."""

    pending: Set[Schedule] = frozenset()  # proposed before and still being tried, where several devices share a search

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.random = random.Random(seed)
        self.seconds: dict[Schedule, float] = {}  # of all that has been tried; infinite where it failed

    @abstractmethod
    def candidates(self) -> Iterator[Schedule]:
        """Schedules in the order in which to try them, as things stand. Tried and pending ones are skipped."""

    def propose(self, count: int) -> list[Schedule]:
        """Up to `count` untried schedules; none when the space is exhausted."""
        seen = {*self.seconds, *self.pending}

        def fresh() -> Iterator[Schedule]:
            for schedule in self.candidates():
                if schedule not in seen:
                    seen.add(schedule)
                    yield schedule

        return list(islice(fresh(), count))

    def learn(self, seconds: Mapping[Schedule, float]) -> None:
        """Take in new times. A schedule that was timed again may come again."""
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
