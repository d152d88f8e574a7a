"""`strop.tune`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from strop.api.extensions.knobs import Knobs, find_template, with_space
from strop.api.extensions.plugins import Parts, Plugins, options_of
from strop.api.models import ExampleInputs, with_exports
from strop.api.tasks import Sources, as_names, as_sources, checked_seconds
from strop.codegen.back_ends import back_end_named
from strop.compiler.options import Dims, Names, Shapes
from strop.compiler.samples import Inputs
from strop.compiler.survey import TaskSource, by_recorded_threads
from strop.compiler.tolerance import ToleranceLike
from strop.graph.pipeline import Pipeline
from strop.measure.labs.cluster.address import Cluster
from strop.measure.labs.devices import as_specs
from strop.measure.labs.opening import open_lab
from strop.measure.work.stopwatch import Timer
from strop.records import database_path
from strop.records.exchange import open_to_write
from strop.system.files import PathLike
from strop.templates import Template
from strop.tuning.groups import OnProgress, tune_groups
from strop.tuning.results import Progress, TuneResult
from strop.tuning.run import TuningRun
from strop.tuning.selection import Selection
from strop.tuning.settings import Settings
from strop.tuning.strategies.strategy import Strategy
from strop.tuning.strategies.tuners import find_tuner


def tune(
    sources: Sources,
    *,
    example_inputs: ExampleInputs = None,
    time: float | None = None,
    trials: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    device: str | Sequence[str] | None = None,
    cluster: str | Cluster | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    inputs: Inputs = None,
    only: str | Sequence[str] = (),
    ops: str | Sequence[str] = (),
    top: int | None = None,
    min_share: float = 0,
    skip_tuned: bool = False,
    space: str = "default",
    knobs: Knobs | Sequence[Knobs] = (),
    template: str | type[Template] | None = None,
    tuner: str | type[Strategy] = "xgb",
    transfer: bool = True,
    early_stopping: int | None = None,
    number: int = Timer.number,
    repeat: int = Timer.repeat,
    min_repeat_ms: float = Timer.min_repeat_ms,
    timeout: float = Timer.timeout,
    seed: int = 0,
    progress: Callable[[Progress], None] | None = None,
) -> TuneResult:
    """Search for the fastest code for each operator, and save the results in the tuning database.

    Each distinct operator is a task, and one way to compute it is a schedule. A trial compiles one schedule, checks its
    result and times it. Every trial is saved at once, so a later call carries on. See docs/explanation/tuning.md.

    Example:
        result = strop.tune("zoo:tiny", time=10)
        print(result.models[0].before_s, result.models[0].after_s)

    sources: One source or a list. A source is a model, a folder of models, a task file, an AutoTVM log, or what `tasks`
        or `task` returns. In a folder that `STROP_RECORD` has filled, each model is tuned for the requests, sizes and
        threads that were recorded.
    time: Stop after this many seconds. Without `time` or `trials`, tuning stops when more would not pay.
    trials: Stop after this many new trials, counted over all tasks.
    device: The machine to measure on, such as `"ssh://user@host"`, or a list of identical ones. This machine builds the
        code.
    cluster: The address of a Dask scheduler, `"local:N"`, or a `Cluster`, which also takes certificates.
    inputs: The requests on which the whole model's accuracy is checked. By default it is checked on noise. They fix or
        suggest the sizes as they do for `compile`.
    only: Tune only the nodes, kernels or tasks with these names. Globs work too.
    ops: Tune only the tasks of these operators, such as `"conv"`.
    top: Tune only this many of the slowest tasks.
    min_share: Tune only the tasks that take at least this share of some model's time, such as `0.02`.
    skip_tuned: Tune only the tasks for which `compile` would find no trial.
    space: `"wide"` adds more values for each knob, and automatic schedules beside the templates.
    knobs: One or several `extend.Knobs`, with values of your own to try first. See docs/extending/knobs.md.
    template: Try only the schedules of this template, on the tasks that it applies to.
    tuner: How to choose the next schedule: `"xgb"` (a learned cost model), `"random"`, `"grid"`, a `Strategy` class, or
        the name of a plugin's strategy.
    transfer: Whether the cost model learns from the records of other tasks.
    early_stopping: Stop tuning a kernel after this many trials in a row that gained less than 1%.
    number: Call a candidate at least this many times in one timing sample.
    repeat: Take this many timing samples of each candidate.
    min_repeat_ms: Make each timing sample last at least this many milliseconds.
    timeout: Count a candidate as hung when it takes this many seconds longer than its size explains.
    seed: The seed of the search and of the noise.
    progress: A function that is called with a `Progress` whenever some trials have ended.

    The other arguments are those of `strop.compile`.
    """
    parts = Parts.of(plugins)
    here = target
    if (cluster or device) and not back_end_named(target).can_cross_compile:
        here = None  # the name picks a device of another machine
    options = options_of(shapes, here, threads, exact, dims, outputs, opt_level, pipeline, parts, inputs, tolerance)
    options = with_space(options, space, knobs)
    only_template = None if template is None else find_template(template, options).template
    listed = as_sources(sources)
    settings = Settings(
        seconds=math.inf if time is None else checked_seconds(time),
        trials=math.inf if trials is None else trials,
        selection=Selection(as_names(only), as_names(ops, ","), skip_tuned, min_share, top, only_template),
        tuner=find_tuner(tuner, parts.strategies),
        transfer=transfer,
        early_stopping=early_stopping,
        seed=seed,
        timer=Timer(number, repeat, min_repeat_ms, timeout),
    )
    listed = with_exports(listed, example_inputs, options)
    cluster = cluster if isinstance(cluster, Cluster | None) else Cluster(cluster)
    groups: dict[int | None, list[TaskSource]] = {threads: listed} if threads else by_recorded_threads(listed)

    def tune_group(group: Sequence[TaskSource], count: int | None, own: Settings, report: OnProgress) -> TuneResult:
        with_threads = replace(options, threads=count or options.threads)
        with open_lab(with_threads, as_specs(device), cluster, target, count) as (lab, on_device):
            return TuningRun(on_device, own, store, lab, report).run(group)

    with open_to_write(database_path(db)) as store:
        return tune_groups(groups, settings, progress or (lambda _: None), tune_group)
