"""From sources and records to all that the page shows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from strop.codegen.space import default_schedule
from strop.compiler.choice import Choice
from strop.compiler.expected import open_dims_in_words
from strop.compiler.options import Options
from strop.compiler.survey import Survey, TaskSource
from strop.errors import InputError
from strop.graph.describe import describe, describe_task
from strop.graph.task import Task, Variant
from strop.measure.labs.devices import require_runnable
from strop.measure.process import Worker
from strop.records import RecordStore
from strop.report.explain import basis_of, differences, documentation
from strop.report.forecast import Budget, forecast_from_times
from strop.report.page.data import (
    Curve,
    KernelRow,
    LatencyBySize,
    Page,
    TaskRow,
    TemplateNote,
    TrialHistory,
    VariantRow,
)
from strop.report.page.history import TuningTimeline
from strop.report.page.timing import Timings
from strop.templates import Schedule, Workload
from strop.templates.template import knob_fields, knob_text

_POINTS = 40_000  # trials that are drawn on the whole page
_LEAST_POINTS = 16  # for one variant
_MOST_POINTS = 400
_LEAST_HORIZON = 60  # seconds; the forecast otherwise looks as far ahead as tuning has come
_BUDGETS = 12


def gather(
    sources: Sequence[TaskSource],
    options: Options,
    store: RecordStore,
    seconds: float | None,
    seed: int,
    worker: Worker | None,
) -> Page:
    if worker is None:
        require_runnable(options.target)
    timings = Timings(options, store, worker)
    found = timings.read(sources, seconds, seed)
    if not timings.kernels:
        reasons = "".join(f" Left out: {reason}." for reason in found.unusable)
        raise InputError(f"the sources hold no task to report on.{reasons} Give a model that computes something.")
    models = {name: number for number, name in enumerate(dict.fromkeys(k.use.model for k in timings.kernels))}
    kernels = tuple(
        KernelRow(
            name=k.use.kernel,
            nodes=tuple(node for node in k.use.nodes if node != k.use.kernel),
            model=models[k.use.model],
            variant=k.variant.id,
            seconds=k.seconds,
            limit_s=k.limit_s,
            timed=k.how,
            flops=k.flops,
            executed_flops=k.executed_flops,
        )
        for k in timings.kernels
    )
    history = TuningTimeline()
    tasks = tuple(_tasks(timings, models, history))
    ids = {task.id for task in tasks}
    own = options.device_for(*(variant.task for variant in timings.choices))
    others = {device for task, _, device, _ in store.series() if task in ids} - {options.device, own}
    schedules = {choice.schedule.template: choice.schedule for _, choice in timings.choices.values()}
    return Page(
        device=str(own),
        peaks=timings.peaks,
        models=tuple(models),
        kernels=kernels,
        tasks=tasks,
        templates={name: _note(schedule) for name, schedule in schedules.items()},
        curve=_curve(found, timings, history),
        causes=history.causes(),
        other_devices=tuple(sorted(map(str, others))),
        unusable=dict(found.unusable),
        failures=tuple(found.failures),
        by_size=tuple(
            LatencyBySize(
                name,
                profile.open_dims,
                open_dims_in_words(profile.open_dims),
                profile.requests,
                {speed.label: speed.rate for speed in profile.phases},
            )
            for name, profile in timings.open_profiles.items()
        ),
        trade_offs=tuple(timings.trade_offs),
    )


def _tasks(timings: Timings, models: dict[str, int], history: TuningTimeline) -> Iterator[TaskRow]:
    options = timings.options
    users = defaultdict[Task, set[int]](set)  # the numbers of the models that have each task
    for kernel in timings.kernels:
        for variant in (kernel.variant, *timings.joints.get(kernel.variant, ())):
            users[variant.task].add(models[kernel.use.model])
    variants: dict[Task, list[Variant]] = {joint.task: [] for joint in timings.joints}
    for variant in timings.choices:
        variants.setdefault(variant.task, []).append(variant)
    most_points = min(max(_POINTS // len(timings.choices), _LEAST_POINTS), _MOST_POINTS)
    for task, in_use in variants.items():
        trials = list(timings.store.trials(task=task.id, device=options.device_for(task)))
        history.count(trials)
        rows = []
        for variant in in_use:
            workload, choice = timings.choices[variant]
            default = default_schedule(workload, options.exact)
            rows.append(_variant(workload, choice, default, history.follow(workload, trials, default, most_points)))
        if rows or trials:  # a joint kernel that lost has only trials
            expected = timings.choices[in_use[0]][0].expected if in_use else timings.joint_sizes[task]
            yield TaskRow(task.id, describe_task(task, expected), tuple(sorted(users[task])), len(trials), tuple(rows))


def _variant(workload: Workload, choice: Choice, default: Schedule, trials: TrialHistory) -> VariantRow:
    variant = workload.variant
    schedule = choice.schedule
    return VariantRow(
        id=variant.id,
        description=describe(variant, workload.expected),
        flops=round(workload.mean(lambda point: point.task.flops)),
        nbytes=round(workload.mean(_operand_bytes)),
        state=_state(choice),
        basis=basis_of(choice),
        template=schedule.template,
        knobs={name: knob_text(value) for name, value in schedule.knobs.items()},
        changes=differences(default, schedule),
        seconds=choice.seconds,
        trials=trials,
    )


def _operand_bytes(point: Workload) -> int:
    return sum(operand.type.nbytes for operand in (*point.variant.inputs, point.variant.output))


def _state(choice: Choice) -> Literal["tuned", "untuned", "fixed"]:
    if not choice.is_tunable:
        return "fixed"
    return "tuned" if choice.is_tuned else "untuned"


def _note(schedule: Schedule) -> TemplateNote:
    algorithm = " ".join(documentation(schedule).partition("\n\n")[0].split())
    return TemplateNote(algorithm, {knob.name: knob.metadata["meaning"] for knob in knob_fields(type(schedule))})


def _curve(found: Survey, timings: Timings, history: TuningTimeline) -> Curve:
    today = defaultdict[Variant, float](float)
    for kernel in timings.kernels:
        today[kernel.variant] += kernel.seconds
    past = history.latencies(today, timings.joints)
    spent, now = past[-1]
    budgets = [max(spent, _LEAST_HORIZON) * (step / _BUDGETS) ** 2 for step in range(1, _BUDGETS + 1)]
    forecast = forecast_from_times(found, timings.by_variant, timings.peaks, timings.options, timings.store, budgets)
    floor = min(forecast.floor_s, now)
    # The scale is 1 unless several sources describe the same kernels, which the page counts once.
    scale = now / (forecast.current_s or now)

    def scaled(seconds: float) -> float:
        return max(scale * seconds, floor)

    future = tuple(
        Budget(b.budget_s, scaled(b.expected_s), scaled(b.low_s), scaled(b.high_s), b.trials) for b in forecast.budgets
    )
    return Curve(past, future, floor, forecast.advice, forecast.stalled)
