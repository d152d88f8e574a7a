"""The values that a template's knobs take in one search: its own, wider ones, or the user's."""

from collections.abc import Hashable, Sequence
from dataclasses import fields
from functools import cache
from itertools import pairwise
from math import isqrt, prod
from typing import Any

from strop.templates.register_tile import RegisterTile
from strop.templates.template import Schedule, Template, Workload

# These only count turns of a loop. Any other knob may multiply the length of the code, or a GPU's threads.
_LOOP_KNOBS = frozenset({"block", "band", "channels", "parts", "panels"})
_MOST_TURNS, _MOST_COPIES = 1 << 40, 4096
_MOST = {"levels": 4, "size": 512, "tile": 512}


def numbers_in(value: object) -> list[int]:
    if isinstance(value, tuple):
        return [number for part in value for number in numbers_in(part)]
    return [value] if type(value) is int else []


@cache
def bounds_of(template: type[Template]) -> dict[str, tuple[int, int]]:
    """For each knob, its least number and the greatest product of its numbers."""
    bounds = {}
    for knob in fields(template):
        own = () if callable(choices := knob.metadata["choices"]) else tuple(choices)
        is_free = knob.name in _LOOP_KNOBS or not template.is_built_in()
        most = _MOST_TURNS if is_free else _MOST.get(knob.name, _MOST_COPIES)
        bounds[knob.name] = min([knob.metadata["least"], *numbers_in(own)]), most
    return bounds


def is_within_bounds(value: object, least: int, most: int) -> bool:
    if type(value) is int:  # as most are, and every knob of every stored trial comes here
        return least <= value <= most
    return min(numbers := numbers_in(value), default=least) >= least and prod(numbers) <= most


def is_plausible(schedule: Schedule) -> bool:
    """Whether a search could have made it. Damaged knobs could make building divide by zero, or never end."""
    if not schedule.is_built_in():  # it runs only once its code has been checked
        return True
    return all(is_within_bounds(getattr(schedule, name), *bounds) for name, bounds in bounds_of(type(schedule)).items())


def choices_in_scope(template: type[Template], workload: Workload) -> dict[str, Sequence[Hashable]]:
    choices = template.choices(workload)
    if workload.scope.wide and template.is_built_in():
        algorithms = list(choices)[: not template.is_exact]  # these decide the error, and have no neighbours
        choices = {name: values if name in algorithms else _widened(values) for name, values in choices.items()}
    for override in workload.scope.overrides:
        if override.template == template.template and override.covers(workload):
            kept = choices[override.knob] if override.extends else ()
            choices[override.knob] = list(dict.fromkeys((*kept, *override.values)))
    return choices


def _widened(values: Sequence[Any]) -> Sequence[Hashable]:
    """Sizes gain those between them and one beyond each end; tiles gain shorter ones."""
    if all(isinstance(value, RegisterTile) for value in values):
        tiles = {RegisterTile(rows, t.vectors) for t in values for rows in range(max(t.rows // 2, 1), t.rows + 1)}
        return sorted(tiles, key=lambda tile: tile[::-1])
    if len(values) > 1 and all(type(value) is int and value > 0 for value in values):
        between = (isqrt(low * high) for low, high in pairwise(values))
        return sorted({*values, *between, max(values[0] // 2, 1), 2 * values[-1]})
    return values
