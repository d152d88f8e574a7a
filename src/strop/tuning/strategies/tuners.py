"""The strategies by name, and the guard around one that a user wrote."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeAlias

from strop.codegen.space import Space
from strop.errors import InputError, PluginError, blaming
from strop.records import RecordStore
from strop.templates import Schedule
from strop.tuning.strategies.cost_model import CostModel
from strop.tuning.strategies.guided import GuidedSearch
from strop.tuning.strategies.strategy import GridSearch, RandomSearch, Strategy

Tuner: TypeAlias = str | type[Strategy]

_NAMES = {"xgb": "xgb", "xgb-rank": "xgb", "xgb_rank": "xgb", "random": "random", "grid": "grid", "gridsearch": "grid"}
_PATIENCE = 50  # repeats for each schedule that was tried, after which a strategy has nothing new to offer


def tuner_name(tuner: Tuner) -> str:
    """tvmc's spellings are accepted too."""
    if isinstance(tuner, str):
        return _NAMES[str(find_tuner(tuner, ())).lower()]
    if not isinstance(tuner, type) or not issubclass(tuner, Strategy) or inspect.isabstract(tuner):
        raise InputError(f"{tuner!r} is not a tuner. Give a name, or a subclass of Strategy that defines candidates.")
    return str(vars(tuner).get("name", tuner.__name__))


def check_names(strategies: Sequence[type[Strategy]]) -> None:
    names = [tuner_name(strategy).lower() for strategy in strategies]
    for name in names:
        if name in _NAMES or names.count(name) > 1:
            raise PluginError(f"two strategies are called {name!r}. Give yours another `name`.")


def find_tuner(tuner: Tuner, offered: Sequence[type[Strategy]]) -> Tuner:
    """`offered` are the strategies of plugins."""
    if not isinstance(tuner, str) or tuner.lower() in _NAMES:
        return tuner
    for strategy in offered:
        if tuner_name(strategy).lower() == tuner.lower():
            return strategy
    *others, last = *map(tuner_name, offered), "xgb", "random", "grid"
    raise InputError(f"there is no tuner {tuner!r}. Choose {', '.join(others)} or {last}.")


def strategy_maker(tuner: Tuner, seed: int, records: RecordStore | None) -> Callable[[Space], Strategy]:
    """With `records`, what is learnt from them and in any one space is used in all."""
    if not isinstance(tuner, str):
        return lambda space: _UsersStrategy(space, seed, tuner)
    if tuner_name(tuner) == "xgb":
        shared = CostModel(seed, records) if records else None
        return lambda space: GuidedSearch(space, seed, shared or CostModel(seed))
    simple = RandomSearch if tuner_name(tuner) == "random" else GridSearch
    return lambda space: simple(space, seed)


class _UsersStrategy(Strategy):
    """Wraps a user's strategy. Its errors name it, it may propose only members of the space, and it cannot loop."""

    def __init__(self, space: Space, seed: int, strategy: type[Strategy]) -> None:
        super().__init__(space, seed)
        self._label = f"the strategy {tuner_name(strategy)!r}"
        self._count = 1  # of the schedules that were last asked for
        with blaming(self._label):
            self._inner = strategy(space, seed)

    def learn(self, seconds: Mapping[Schedule, float]) -> None:
        super().learn(seconds)
        with blaming(self._label):
            self._inner.learn(dict(seconds))

    def propose(self, count: int) -> list[Schedule]:
        self._count = count
        self._inner.pending = self.pending
        with blaming(self._label):
            return super().propose(count)

    def candidates(self) -> Iterator[Schedule]:
        proposes_itself = type(self._inner).propose is not Strategy.propose
        offers = self._proposals() if proposes_itself else self._inner.candidates()
        for offer in islice(offers, _PATIENCE * (len(self.seconds) + len(self.pending) + self._count)):
            if not self._is_member(offer):
                raise PluginError(
                    f"it proposed {offer!r}, which is not in the space of {self.space.workload.task}. "
                    "Take schedules from self.space, or build them from its choices."
                )
            yield offer

    def _proposals(self) -> Iterator[Schedule]:
        yield from self._inner.propose(self._count)
        if self.pending:  # which it may have offered again
            yield from self._inner.propose(self._count + len(self.pending))

    def _is_member(self, offer: object) -> bool:
        if not isinstance(offer, Schedule) or not self.space.allows(offer):
            return False
        # A neighbour of a schedule from an earlier, wider search keeps that one's other values.
        choices = self.space.choices.get(type(offer), {})
        tried = [schedule for schedule in self.seconds if type(schedule) is type(offer)]
        return all(
            value in choices.get(name, ()) or any(getattr(s, name) == value for s in tried)
            for name, value in offer.knobs.items()
        )
