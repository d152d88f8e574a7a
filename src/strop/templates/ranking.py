"""Find the schedules with the best estimates, without estimating them all."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import TypeAlias

from strop.templates.template import Schedule, Template, Workload

Choices: TypeAlias = Mapping[type[Template], Mapping[str, Sequence[Hashable]]]


def algorithms(choices: Choices) -> Iterator[Schedule]:
    """A schedule for each value of each template's first knob."""
    for template, knobs in choices.items():
        values = list(knobs.values())
        for first in product(*values[:1]):
            yield template(*first, *(options[len(options) // 2] for options in values[1:]))


def distinct(workload: Workload, schedules: Iterable[Schedule], known: Iterable[Schedule] = ()) -> Iterator[Schedule]:
    """Without those that are sure to generate the code of an earlier one, or of one that is `known`."""
    seen = {schedule.essence(workload) for schedule in known}
    for schedule in schedules:
        if (essence := schedule.essence(workload)) not in seen:
            seen.add(essence)
            yield schedule


def ranked(workload: Workload, choices: Choices, estimate: Callable[[Schedule], float] | None = None) -> list[Schedule]:
    """The lowest estimates first, of those met while descending from each of the `algorithms`."""
    estimate = estimate or cache(lambda schedule: schedule.estimate(workload))
    met: dict[Schedule, None] = {}
    for best in algorithms(choices):
        template, values, previous = type(best), list(best.knobs.values()), None
        met[best] = None
        while best != previous:
            previous = best
            for at, options in list(enumerate(choices[template].values()))[1:]:
                line = [template(*[*values[:at], option, *values[at + 1 :]]) for option in options]
                met |= dict.fromkeys(line)
                best = min(line, key=estimate)
                values[at] = options[line.index(best)]
    return list(distinct(workload, sorted(met, key=estimate)))
