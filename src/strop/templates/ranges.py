"""The values that a template's knobs take in one search: its own, wider ones, or the user's."""

from collections.abc import Hashable, Sequence
from functools import cache
from itertools import pairwise
from math import isqrt, prod
from typing import Any

from strop.targets.host import MOST_THREADS
from strop.templates.register_tile import RegisterTile, narrowest_first
from strop.templates.template import Schedule, Template, Workload, knob_fields

# These only count turns of a loop. Any other knob may multiply the length of the code, or a GPU's threads.
_LOOP_KNOBS = frozenset({"block", "band", "channels", "parts", "panels"})
_MOST_TURNS = 1 << 40
_MOST_COPIES = 4096
_MOST = {"levels": 4, "size": 512, "tile": 512}


def numbers_in(value: object) -> list[int]:
    """Return the whole numbers in a knob's value, which may be a tuple. A boolean is not one."""
    if isinstance(value, tuple):
        return [number for part in value for number in numbers_in(part)]
    return [value] if type(value) is int else []


@cache
def bounds_of(template: type[Template]) -> dict[str, tuple[int, int]]:
    """Return, for each knob, its least number and the greatest product of its numbers."""
    bounds = {}
    for knob in knob_fields(template):
        choices = knob.metadata["choices"]
        listed = [] if callable(choices) else numbers_in(tuple(choices))
        least = min([knob.metadata["least"], *listed])
        is_free = knob.name in _LOOP_KNOBS or not template.is_built_in()
        most = _MOST_TURNS if is_free else _MOST.get(knob.name, _MOST_COPIES)
        bounds[knob.name] = (least, most)
    return bounds


def is_within_bounds(value: object, least: int, most: int) -> bool:
    if type(value) is int:  # as most are, and every knob of every stored trial comes here
        return least <= value <= most
    numbers = numbers_in(value)
    return all(number >= least for number in numbers) and prod(numbers) <= most


def is_plausible(schedule: Schedule) -> bool:
    """Whether a search could have made it. Damaged knobs could make building divide by zero, or never end."""
    if not 0 <= schedule.launch_threads <= MOST_THREADS:
        return False
    if not schedule.is_built_in():  # it runs only once its code has been checked
        return True
    return all(is_within_bounds(getattr(schedule, name), *bounds) for name, bounds in bounds_of(type(schedule)).items())


def choices_in_scope(template: type[Template], workload: Workload) -> dict[str, Sequence[Hashable]]:
    choices = template.choices(workload.usual)
    if workload.scope.wide and template.is_built_in():
        # The first knob of an inexact template decides its error, so it keeps its values.
        fixed = [] if template.is_exact else list(choices)[:1]
        choices = {name: values if name in fixed else _widened(values) for name, values in choices.items()}
    for override in workload.scope.overrides:
        if override.template == template.template and override.covers(workload):
            kept = choices[override.knob] if override.extends else ()
            choices[override.knob] = list(dict.fromkeys((*kept, *override.values)))
    return choices


def _widened(values: Sequence[Any]) -> Sequence[Hashable]:
    """Add shorter tiles to tiles. Add sizes between and beyond sizes: [4, 16] becomes [2, 4, 8, 16, 32]."""
    if all(isinstance(value, RegisterTile) for value in values):
        tiles = set()
        for tallest, vectors in values:
            tiles |= {RegisterTile(rows, vectors) for rows in range(max(tallest // 2, 1), tallest + 1)}
        return narrowest_first(tiles)
    if len(values) > 1 and all(type(value) is int and value > 0 for value in values):
        between = (isqrt(low * high) for low, high in pairwise(values))
        return sorted({*values, *between, max(values[0] // 2, 1), 2 * values[-1]})
    return values
