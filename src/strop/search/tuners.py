"""The strategies by name."""

from collections.abc import Callable

from strop.errors import InputError
from strop.records import Store
from strop.schedules import Space
from strop.search.experience import Experience
from strop.search.guided import GuidedSearch
from strop.search.strategy import GridSearch, RandomSearch, Strategy

_NAMES = {"xgb": "xgb", "xgb-rank": "xgb", "xgb_rank": "xgb", "random": "random", "grid": "grid", "gridsearch": "grid"}


def tuner_name(name: str) -> str:
    """tvmc's spellings are accepted too."""
    if name.lower() not in _NAMES:
        raise InputError(f"there is no tuner {name!r}. Choose xgb, random or grid.")
    return _NAMES[name.lower()]


def strategy_maker(name: str, seed: int, records: Store | None) -> Callable[[Space], Strategy]:
    """With `records`, what is learnt from them and in any one space is used in all."""
    if tuner_name(name) == "xgb":
        shared = Experience(seed, records) if records else None
        return lambda space: GuidedSearch(space, seed, shared or Experience(seed))
    simple = RandomSearch if tuner_name(name) == "random" else GridSearch
    return lambda space: simple(space, seed)
