"""A variant's search space: all the templates that apply to it, with all their settings."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import product
from math import log, prod
from random import Random
from typing import Any, TypeAlias

import msgspec

from strop.graph.task import Json, Variant
from strop.schedules.attention import BlockedAttention
from strop.schedules.direct import DirectConv
from strop.schedules.generic import Generic
from strop.schedules.matmul import TiledMatMul
from strop.schedules.rows import Rows
from strop.schedules.sliding import DepthwiseConv, Pooling
from strop.schedules.strassen import Strassen
from strop.schedules.strips import Strips
from strop.schedules.template import Schedule, Workload
from strop.schedules.winograd import Winograd

TEMPLATES: tuple[type[Schedule], ...] = (
    DirectConv,
    Winograd,
    DepthwiseConv,
    Pooling,
    TiledMatMul,
    Strassen,
    BlockedAttention,
    Rows,
    Strips,
)

Choices: TypeAlias = Mapping[type[Schedule], Mapping[str, Sequence[Hashable]]]

# The layers of a model that `tune` has not checked as a whole keep inside the accuracy budget,
# even if the model magnifies their errors thirty times, as an untrained Inception does.
UNCHECKED_ERROR = 3e-6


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
        self.choices = choices or {template: template.choices(workload) for template in templates or [Generic]}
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

    @property
    def algorithms(self) -> Iterator[Schedule]:
        """A schedule for each value of each template's first knob."""
        for template, choices in self.choices.items():
            knobs = list(choices.values())
            for first in product(*knobs[:1]):
                yield template(*first, *(options[len(options) // 2] for options in knobs[1:]))

    def estimate(self, schedule: Schedule) -> float:
        if schedule not in self._estimates:
            self._estimates[schedule] = schedule.estimate(self.workload)
        return self._estimates[schedule]

    @cached_property
    def promising(self) -> list[Schedule]:
        """The lowest estimates first, of those met while descending from each of `algorithms`.

        That finds nearly all of the space's best for a fraction of the cost of estimating everything.
        """
        met: dict[Schedule, None] = {}
        for best in self.algorithms:
            template, values, previous = type(best), list(best.knobs.values()), None
            met[best] = None
            while best != previous:
                previous = best
                for at, options in list(enumerate(self.choices[template].values()))[1:]:
                    line = [template(*[*values[:at], option, *values[at + 1 :]]) for option in options]
                    met |= dict.fromkeys(line)
                    best = min(line, key=self.estimate)
                    values[at] = options[line.index(best)]
        return sorted(met, key=self.estimate)

    def within(self, error_limit: float) -> "Space":
        """Without the algorithms that have more error than that."""
        choices = {template: knobs for template, knobs in self.choices.items() if template.is_exact}
        for template in [template for template in self.choices if not template.is_exact]:
            kept = [
                s.algorithm for s in self.algorithms if type(s) is template and s.is_within(self.workload, error_limit)
            ]
            if kept:
                choices[template] = {**self.choices[template], next(iter(self.choices[template])): kept}
        return Space(self.workload, choices=choices)

    def draw(self, random: Random) -> Schedule:
        template, choices = random.choice(list(self.choices.items()))
        return template(*map(random.choice, choices.values()))

    def nearest(self, schedule: Schedule) -> Schedule:
        """The member most like an allowed schedule of another space."""

        def gap(wanted: Any, option: Any) -> float:
            if isinstance(wanted, tuple):
                return sum(map(gap, wanted[::-1], option[::-1]))
            return abs(log(option / wanted)) if type(wanted) is int and wanted > 0 < option else option != wanted

        knobs = zip(schedule.knobs.values(), self.choices[type(schedule)].values())
        return type(schedule)(*(min(options, key=partial(gap, wanted)) for wanted, options in knobs))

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
    choices = {template: knobs for template, knobs in Space(workload, exact).choices.items() if template.can_be_default}
    return next(s for s in Space(workload, choices=choices).promising if s.is_within(workload, UNCHECKED_ERROR))
