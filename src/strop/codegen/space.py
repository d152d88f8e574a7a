"""A variant's search space: all the templates that apply to it, with all their settings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import product
from math import inf, log, prod
from random import Random
from typing import Annotated, Any, TypeVar

import msgspec

from strop.codegen.back_ends import back_end_of, built_in_templates
from strop.codegen.cpu.back_end import CpuBackEnd
from strop.errors import blaming
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Json, Variant
from strop.ir.sizes import LARGEST_SIZE
from strop.ir.substitution import has_open_sizes
from strop.ops.chain import Chain
from strop.ops.procedure import Procedure
from strop.ops.recurrent import Recurrent
from strop.templates.by_size import BySize, combined
from strop.templates.ranges import choices_in_scope, is_plausible
from strop.templates.ranking import Choices, algorithms, best_estimated, distinct, ranked
from strop.templates.template import Schedule, Scope, Template, Workload, with_knobs

T = TypeVar("T")

# The error allowed to one layer of a model that `tune` has not checked as a whole. It keeps inside the accuracy budget
# even if the model magnifies their errors thirty times, as an untrained Inception does.
UNCHECKED_ERROR = 3e-6

# A default takes another schedule for some sizes if its estimate there is this much lower, and by this many cycles.
_PART_RATIO = 0.8
_PART_CYCLES = 20_000


class _StoredParts(msgspec.Struct):
    parts: Annotated[list[Json], msgspec.Meta(min_length=2, max_length=8)]
    limits: list[Annotated[int, msgspec.Meta(gt=0, le=LARGEST_SIZE)]]


def is_tunable(variant: Variant) -> bool:
    """Return whether there is a choice. An operator that is written in loop IR has only that one schedule."""
    return not isinstance(variant.task.op, Procedure)


def has_template(variant: Variant) -> bool:
    """Whether a template is written for its operator. Processors have most, so theirs decide for every target."""
    if isinstance(variant.task.op, Recurrent):  # it magnifies rounding, and `--strict` has never asked for its trial
        return False
    special = (template for template in CpuBackEnd.templates if template is not CpuBackEnd.automatic_template)
    return any(_applies(template, variant) for template in special)


def needs_trial(variant: Variant) -> bool:
    """Return whether `--strict` demands a trial. The other operators mostly move data, which defaults do well."""
    return has_template(variant) or variant.task.op.kind == "custom"


def schedule_from_json(data: Json, extra: Iterable[type[Template]] = ()) -> Schedule | None:
    """Read a stored schedule. Returns None if its template is not built in or in `extra`, or its knobs are absurd."""
    for template in (*extra, *built_in_templates()):
        if template.template == data.get("template"):
            try:
                schedule = msgspec.convert(data.get("knobs"), template)
            except msgspec.ValidationError:
                return None
            return schedule if is_plausible(schedule) else None
    return _by_size_from_json(data.get("knobs")) if data.get("template") == BySize.template else None


def _by_size_from_json(knobs: object) -> BySize | None:
    try:
        stored = msgspec.convert(knobs, _StoredParts)
    except msgspec.ValidationError:
        return None
    plain = (schedule_from_json(part) for part in stored.parts if part.get("template") != BySize.template)
    parts = tuple(filter(None, plain))
    is_whole = len(parts) == len(stored.parts) == len(stored.limits) + 1
    return BySize(parts, tuple(stored.limits)) if is_whole and stored.limits == sorted(stored.limits) else None


def _ask(template: type[Template], question: Callable[[Any], T], subject: object) -> T:
    """Call a template's code. If a user's template fails, the error names it."""
    if template.is_built_in():
        return question(subject)
    with blaming(f"the template {template.template!r}"):
        return question(subject)


def _applies(template: type[Template], variant: Variant) -> bool:
    precision = variant.task.precision
    # An automatic schedule is the last resort, and computes in float32.
    if precision and precision.name not in template.precisions and template is not CpuBackEnd.automatic_template:
        return False
    return (template.handles_open_sizes or not variant.is_open) and _ask(template, template.applies, variant)


def _checked_estimate(schedule: Schedule, workload: Workload) -> float:
    cycles = schedule.estimate(workload)
    if not 0 < cycles < inf:
        raise ValueError(f"the estimate of {schedule} is {cycles}, and must be a positive number of cycles")
    return cycles


def _distance(wanted: Any, option: Any) -> float:
    """Return how unlike two values of a knob are. Sizes compare by their ratio, and tuples from their ends."""
    if isinstance(wanted, tuple):
        return sum(map(_distance, wanted[::-1], option[::-1]))
    if type(wanted) is int and wanted > 0 and option > 0:
        return abs(log(option / wanted))
    return 0 if option == wanted else 1


class Space:
    """The schedules that are searched for one workload.

    A template may apply and still not be searched: the automatic one is left out where special ones do well.
    """

    def __init__(self, workload: Workload, exact: bool = False, choices: Choices | None = None) -> None:
        """`exact` leaves out algorithms that add rounding error. `choices` takes the place of the templates' own."""
        self.workload = workload
        self._given_choices = choices
        self._back_end = back_end_of(workload.target)
        self._estimates: dict[Schedule, float] = {}
        self.estimates_by_size: dict[Schedule, list[float]] = {}  # of all schedules so far, at each of the points
        self._applicable = []
        users_names = {template.template for template in workload.scope.templates}
        built_in = [template for template in self._back_end.templates if template.template not in users_names]
        for template in (*built_in, *filter(self._back_end.accepts, workload.scope.templates)):
            is_too_inexact = exact and not template.is_exact
            mixes_samples = workload.batched and template.mixes_rows
            is_wanted = not is_too_inexact and not mixes_samples and _applies(template, workload.variant)
            if is_wanted and template.runs_on(workload.variant, workload.target):
                self._applicable.append(template)

    @cached_property
    def choices(self) -> Choices:
        """For each template that is searched, the values of each of its knobs."""
        if self._given_choices is not None:
            return self._given_choices
        automatic = self._back_end.automatic_template
        return self._choices_of(t for t in self._applicable if t is not automatic or self._searches_automatic())

    def _choices_of(self, templates: Iterable[type[Template]]) -> Choices:
        return {template: _ask(template, partial(choices_in_scope, template), self.workload) for template in templates}

    @property
    def has_special_template(self) -> bool:
        """Whether a built-in template other than the automatic one applies."""
        automatic = self._back_end.automatic_template
        return any(t is not automatic and t in self._back_end.templates for t in self._applicable)

    def _searches_automatic(self) -> bool:
        workload = self.workload
        if isinstance(workload.task.op, Chain):
            return False
        automatic = self._back_end.automatic_template
        is_asked_for = workload.scope.wide or any(
            override.template == automatic.template and override.covers(workload)
            for override in workload.scope.overrides
        )
        if is_asked_for or not self.has_special_template:
            return True
        # With open padding, finding the part that needs no bounds checks takes an automatic schedule many seconds.
        return not has_open_sizes(workload.task.op) and self._back_end.strains_templates(workload.usual)

    def __len__(self) -> int:
        return sum(prod(map(len, choices.values())) for choices in self.choices.values())

    def __iter__(self) -> Iterator[Schedule]:
        for template, choices in self.choices.items():
            for values in product(*choices.values()):
                yield template(*values)

    def __contains__(self, schedule: object) -> bool:
        """Whether its template is one that is searched."""
        return type(schedule) in self.choices

    def allows(self, schedule: Schedule) -> bool:
        """Return whether a schedule can compute this variant. It need not be one of those that are searched."""
        if isinstance(schedule, BySize):
            return self.workload.variant.is_open and all(map(self.allows, schedule.parts))
        return type(schedule) in self._applicable

    def is_usual(self, schedule: Schedule, sizes: Sequence[SymbolValues] | None = None) -> bool:
        """Whether each knob has one of its template's own values, every mix of which computes this variant.

        An open variant may have the values for any one of these `sizes`, by default the expected ones.
        """
        if isinstance(schedule, BySize):
            return all(self.is_usual(part, sizes) for part in schedule.parts)
        points = [point for point, _ in self.workload.points] if sizes is None else map(self.workload.point, sizes)
        for choices in map(type(schedule).choices, points):
            if all(value in choices[name] for name, value in schedule.knobs.items()):
                return True
        return False

    def parse(self, data: Json) -> Schedule | None:
        """Return a stored schedule, or None unless this space allows it."""
        schedule = schedule_from_json(data, self.workload.scope.templates)
        return schedule if schedule and self.allows(schedule) else None

    def distinct(self, schedules: Iterable[Schedule], known: Iterable[Schedule] = ()) -> Iterator[Schedule]:
        """Leave out the schedules that are sure to give the same code as an earlier or a known one."""
        return distinct(self.workload, schedules, known)

    @property
    def algorithms(self) -> Iterator[Schedule]:
        """One schedule for each algorithm."""
        return algorithms(self.choices)

    def estimate(self, schedule: Schedule) -> float:
        if schedule not in self._estimates:
            question = partial(_checked_estimate, schedule)
            cycles = [_ask(type(schedule), question, point) for point, _ in self.workload.points]
            self.estimates_by_size[schedule] = cycles
            self._estimates[schedule] = self.workload.weighted(cycles)
        return self._estimates[schedule]

    @cached_property
    def promising(self) -> list[Schedule]:
        """The schedules with the lowest estimates, the lowest first. A few such schedules may be missed."""
        return ranked(self.workload, self.choices, self.estimate)

    def within(self, error_limit: float) -> "Space":
        """Return the space without the algorithms that have more error than that."""
        choices = {template: knobs for template, knobs in self.choices.items() if template.is_exact}
        for template, knobs in self.choices.items():
            if template.is_exact:
                continue
            algorithms_within = [
                schedule.algorithm
                for schedule in self.algorithms
                if type(schedule) is template and schedule.is_within(self.workload, error_limit)
            ]
            if algorithms_within:
                first_knob = next(iter(knobs))  # it chooses the algorithm
                choices[template] = {**knobs, first_knob: algorithms_within}
        narrower = Space(self.workload, choices=choices)
        dropped = self.choices.keys() - choices.keys()
        narrower._applicable = [template for template in self._applicable if template not in dropped]
        return narrower

    def of_template(self, name: str) -> "Space":
        """Return the part of the space that uses one template. It is empty if that template does not apply."""
        templates = [template for template in self._applicable if template.template == name]
        if isinstance(self.workload.task.op, Chain):  # only its own template is ever searched
            templates = [template for template in templates if template in self.choices]
        narrower = Space(self.workload, choices=self._choices_of(templates))
        narrower._applicable = self._applicable
        return narrower

    @cached_property
    def named(self) -> list[Schedule]:
        """For each knob value that the user named, the schedule with the best estimate among those that have it."""
        schedules = []
        for override in self.workload.scope.overrides:
            for template, knobs in self.choices.items():
                if template.template != override.template or not override.covers(self.workload):
                    continue
                for value in override.values:
                    if value in knobs[override.knob]:
                        choices = {template: {**knobs, override.knob: [value]}}
                        schedules.append(ranked(self.workload, choices, self.estimate)[0])
        return list(dict.fromkeys(schedules))

    def draw(self, random: Random) -> Schedule:
        template, choices = random.choice(list(self.choices.items()))
        return template(*map(random.choice, choices.values()))

    def nearest(self, schedule: Schedule) -> Schedule:
        """Return the schedule of this space that is most like one of another space. Both must search its template."""

        knobs = zip(schedule.knobs.values(), self.choices[type(schedule)].values())
        return type(schedule)(*(min(options, key=partial(_distance, wanted)) for wanted, options in knobs))

    def neighbours(self, schedule: Schedule) -> list[Schedule]:
        """Return the schedules that differ from this one in one knob."""
        knobs = schedule.knobs
        return [
            with_knobs(schedule, {name: value})
            for name, values in self.choices[type(schedule)].items()
            for value in values
            if value != knobs[name]
        ]


def default_schedule(workload: Workload, exact: bool = False) -> Schedule:
    """Return the schedule for an untuned kernel: the best estimate among the built-in ones that are accurate enough."""
    return _default_schedule(replace(workload, scope=Scope()), exact)


@lru_cache(maxsize=1024)
def _default_schedule(workload: Workload, exact: bool) -> Schedule:
    choices = {template: knobs for template, knobs in Space(workload, exact).choices.items() if template.can_be_default}
    space = Space(workload, choices=choices)
    best = best_estimated(workload, choices, space.estimate, UNCHECKED_ERROR)
    return combined(workload, best, space.estimates_by_size, _PART_RATIO, _PART_CYCLES)
