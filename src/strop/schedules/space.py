"""A variant's search space: all the templates that apply to it, with all their settings."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from math import prod
from typing import TypeAlias

import msgspec

from strop.graph.task import Json, Variant
from strop.schedules.direct import DirectConv
from strop.schedules.generic import Generic
from strop.schedules.matmul import TiledMatMul
from strop.schedules.sliding import DepthwiseConv, Pooling
from strop.schedules.template import Schedule, Workload
from strop.schedules.winograd import Winograd

TEMPLATES: tuple[type[Schedule], ...] = (DirectConv, Winograd, DepthwiseConv, Pooling, TiledMatMul)

Choices: TypeAlias = Mapping[type[Schedule], Mapping[str, Sequence[Hashable]]]

# The layers of a model that `tune` has not checked as a whole keep well inside the accuracy budget.
UNCHECKED_ERROR = 1e-5


def is_tunable(variant: Variant) -> bool:
    return any(template.applies(variant) for template in TEMPLATES)


def schedule_from_json(data: Json) -> Schedule | None:
    """None for a schedule that this version has no template for."""
    known: tuple[type[Schedule], ...] = (*TEMPLATES, Generic)
    for template in known:
        if template.template == data["template"]:
            try:
                return msgspec.convert(data["knobs"], template)
            except msgspec.ValidationError:
                return None
    return None


class Space:
    def __init__(self, workload: Workload, exact: bool = False, choices: Choices | None = None) -> None:
        """`choices` takes the place of the templates' own."""
        self.workload = workload
        templates = [t for t in TEMPLATES if t.applies(workload.variant) and (t.is_exact or not exact)]
        self.choices = choices or {
            template: template.choices(workload) for template in templates or [Generic]
        }
        self._estimates: dict[Schedule, float] = {}

    def __len__(self) -> int:
        return sum(prod(map(len, choices.values())) for choices in self.choices.values())

    def __iter__(self) -> Iterator[Schedule]:
        for template, choices in self.choices.items():
            for values in product(*choices.values()):
                yield template(*values)

    def allows(self, schedule: Schedule) -> bool:
        """Whether a schedule, perhaps of a sibling variant, computes this one."""
        return type(schedule) in self.choices

    def estimate(self, schedule: Schedule) -> float:
        if schedule not in self._estimates:
            self._estimates[schedule] = schedule.estimate(self.workload)
        return self._estimates[schedule]

    @cached_property
    def promising(self) -> list[Schedule]:
        """The lowest estimates first: those met while descending from each value of each template's first knob.

        That finds nearly all of the space's best for a fraction of the cost of estimating everything.
        """
        met: dict[Schedule, None] = {}
        for template, choices in self.choices.items():
            knobs = list(choices.values())
            for first in product(*knobs[:1]):
                values = [*first, *(options[len(options) // 2] for options in knobs[1:])]
                best, previous = template(*values), None
                met[best] = None
                while best != previous:
                    previous = best
                    for at, options in enumerate(knobs[1:], 1):
                        line = [template(*values[:at], option, *values[at + 1 :]) for option in options]
                        met |= dict.fromkeys(line)
                        best = min(line, key=self.estimate)
                        values[at] = options[line.index(best)]
        return sorted(met, key=self.estimate)

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """The schedules that differ in one knob."""
        knobs = schedule.knobs
        return [
            replace(schedule, **{name: value})
            for name, values in self.choices[type(schedule)].items()
            for value in values
            if value != knobs[name]
        ]


@lru_cache(maxsize=1024)
def default_schedule(workload: Workload, exact: bool = False) -> Schedule:
    """The best estimate among the schedules that are safely accurate."""
    return next(s for s in Space(workload, exact).promising if s.is_within(workload, UNCHECKED_ERROR))
