"""The interface of a search strategy, and the two simplest ones."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice

from strop.schedules import Schedule, Space


class Strategy(ABC):
    """Searches one variant's space. It only proposes and learns."""

    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.random = space, random.Random(seed)
        self.seconds: dict[Schedule, float] = {}  # of all that has been tried; infinite where it failed

    @abstractmethod
    def candidates(self) -> Iterator[Schedule]:
        """Schedules in the order in which to try them, as things stand. Those already tried are skipped."""

    def propose(self, count: int) -> list[Schedule]:
        """Up to `count` untried schedules; none when the space is exhausted."""
        seen = set(self.seconds)
        fresh = (s for s in self.candidates() if s not in seen and not seen.add(s))  # type: ignore[func-returns-value]
        return list(islice(fresh, count))

    def learn(self, seconds: Mapping[Schedule, float]) -> None:
        """Take in new times. A schedule that was timed again may come again."""
        self.seconds.update(seconds)

    def leaders(self) -> list[Schedule]:
        return sorted((s for s, seconds in self.seconds.items() if seconds < math.inf), key=self.seconds.__getitem__)


class GridSearch(Strategy):
    def candidates(self) -> Iterator[Schedule]:
        return iter(self.space)


class RandomSearch(Strategy):
    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._order = list(space)
        self.random.shuffle(self._order)

    def candidates(self) -> Iterator[Schedule]:
        return iter(self._order)
