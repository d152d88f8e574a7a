"""Find the schedules with the best estimates, without estimating them all."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import TypeAlias

from strop.templates.template import Schedule, Template, Workload

Choices: TypeAlias = Mapping[type[Template], Mapping[str, Sequence[Hashable]]]

_LEADERS = 3


def algorithms(choices: Choices) -> Iterator[Schedule]:
    """Yield a schedule for each value of each template's first knob. Its other knobs have their middle values."""
    for template, knobs in choices.items():
        values = list(knobs.values())
        middle = [options[len(options) // 2] for options in values[1:]]
        for first in product(*values[:1]):  # once, with no value, for a template that has no knobs
            yield template(*first, *middle)


def _starts(workload: Workload, choices: Choices) -> Iterator[Schedule]:
    """Yield each of the `algorithms` in each of its forms, as far as the choices allow them."""
    for algorithm in algorithms(choices):
        knobs = choices[type(algorithm)]
        forms = algorithm._forms(workload)
        yield from [x for x in forms if all(value in knobs[name] for name, value in x.knobs.items())] or [algorithm]


def distinct(workload: Workload, schedules: Iterable[Schedule], known: Iterable[Schedule] = ()) -> Iterator[Schedule]:
    """Leave out the schedules that are sure to generate the code of an earlier one, or of one that is `known`."""
    seen = {_code_key(schedule, workload) for schedule in known}
    for schedule in schedules:
        key = _code_key(schedule, workload)
        if key not in seen:
            seen.add(key)
            yield schedule


def _code_key(schedule: Schedule, workload: Workload) -> Hashable:
    """Schedules of an open variant count as one if they do the same at all its expected sizes."""
    # `essence` calls `code_key`, unless a user's template has overridden it.
    return tuple(schedule.essence(point) for point, _ in workload.points)


def ranked(workload: Workload, choices: Choices, estimate: Callable[[Schedule], float] | None = None) -> list[Schedule]:
    """Return the schedules that are met while descending from each of the `algorithms`, the lowest estimate first."""
    estimate = estimate or cache(lambda schedule: schedule.expected_cycles(workload))
    return list(distinct(workload, _met_from(_starts(workload, choices), choices, estimate)))


def best_estimated(
    workload: Workload, choices: Choices, estimate: Callable[[Schedule], float], error_limit: float
) -> Schedule:
    """Return the schedule with the lowest estimate among those within the error limit.

    With open sizes, each algorithm descends at the usual size alone. Only the leaders go on at all the sizes.
    """
    starts = [start for start in _starts(workload, choices) if start.is_within(workload, error_limit)]
    if len(workload.points) > 1:
        usual_estimate = cache(lambda schedule: schedule.estimate(workload.usual))
        ends = [_met_from([start], choices, usual_estimate)[0] for start in starts]
        starts = sorted(ends, key=estimate)[:_LEADERS]
    return _met_from(starts, choices, estimate)[0]


def _met_from(starts: Iterable[Schedule], choices: Choices, estimate: Callable[[Schedule], float]) -> list[Schedule]:
    """Descend from each start. Return all that was tried, the lowest estimate first."""
    met: dict[Schedule, None] = {}  # an ordered set
    for start in starts:
        met |= dict.fromkeys(_descend(start, choices[type(start)], estimate))
    return sorted(met, key=estimate)


def _descend(
    start: Schedule, knobs: Mapping[str, Sequence[Hashable]], estimate: Callable[[Schedule], float]
) -> list[Schedule]:
    """Give each knob but the first its best value in turn, until nothing changes. Return all that was tried."""
    template = type(start)
    values = list(start.knobs.values())
    later_knobs = list(knobs.values())[1:]
    tried = [start]
    previous = None
    while values != previous:
        previous = list(values)
        for position, options in enumerate(later_knobs, start=1):
            candidates = [template(*[*values[:position], option, *values[position + 1 :]]) for option in options]
            estimates = list(map(estimate, candidates))
            values[position] = options[estimates.index(min(estimates))]
            tried += candidates
    return tried
