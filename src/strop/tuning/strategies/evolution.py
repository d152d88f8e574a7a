"""Breed schedules that the cost model likes, without measuring any."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from strop.codegen.space import Space
from strop.ir.loops import Array
from strop.templates import Schedule
from strop.templates.template import with_knobs

_GENERATIONS = 3
_CHILDREN = 48  # in each generation
_SURVIVORS = 24


def evolve(
    space: Space, parents: Sequence[Schedule], predict: Callable[[Sequence[Schedule]], Array], random: Random
) -> list[Schedule]:
    """The fittest descendants of `parents`. `predict` gives lower numbers for faster schedules."""
    population = list(parents)
    for _ in range(_GENERATIONS):
        children = (_mutated(space, _crossed(population, random), random) for _ in range(_CHILDREN))
        everyone = list(space.distinct([*population, *children]))
        population = [everyone[at] for at in predict(everyone).argsort(kind="stable")[:_SURVIVORS]]
    return population


def _crossed(population: Sequence[Schedule], random: Random) -> Schedule:
    """Each knob from either of two parents of one template."""
    first = random.choice(population)
    second = random.choice([other for other in population if type(other) is type(first)])
    return replace(first, **{name: value for name, value in second.knobs.items() if random.random() < 0.5})


def _mutated(space: Space, schedule: Schedule, random: Random) -> Schedule:
    free = [(name, values) for name, values in space.choices[type(schedule)].items() if len(values) > 1]
    changed = random.sample(free, min(random.randint(1, 2), len(free)))
    return with_knobs(schedule, {name: random.choice(values) for name, values in changed})
