"""`strop.tune`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from strop.api.extensions.knobs import Knobs, find_template, with_space
from strop.api.extensions.plugins import Parts, Plugins, options_of
from strop.api.models import ExampleInputs, with_exports
from strop.api.tasks import Sources, as_names, as_sources, checked_seconds
from strop.codegen.back_ends import back_end_named
from strop.compiler.prepare import Dims, Names, Shapes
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
    """Search for the fastest code for each distinct task, and record every trial as it ends.

    sources: models, folders, task files, AutoTVM logs, or what `tasks` and `task` return; one or many.
        In a folder that sessions have recorded, each model is tuned on its own requests, threads and overrides.
    time, trials: this run's budget, in seconds or in new trials. With neither, it stops when more would not pay.
    example_inputs, shapes, dims, outputs, opt_level, pipeline, plugins, target, threads, db, exact, tolerance:
        as for `compile`.
    device: one or several identical devices to measure on, such as "ssh://user@host". This machine builds.
    cluster: a Dask scheduler's address, "local:N", or a `Cluster`, which also takes certificates.
    inputs: arrays on which to check the whole model's accuracy; by default seeded noise. One request binds the
        shapes. Sample requests, as a list or a folder, leave them open and give the sizes to tune for.
    only, ops, top, min_share, skip_tuned: tune only the tasks with these names (of nodes, kernels or tasks, or
        globs), of these operators, that are the slowest, that take this share of a model, that have no trial yet.
    space: "wide" adds wider ranges of knobs, and automatic schedules beside the templates.
    knobs: one or several `extend.Knobs`, which set or extend knobs' values for chosen tasks. These are tried first.
    template: try only this template's schedules, on the tasks that it applies to.
    tuner: "xgb", "random" or "grid"; a `Strategy` class, or the name of a plugin's.
    transfer: whether "xgb" learns from other tasks' records.
    early_stopping: leave a variant after this many trials with no gain.
    number, repeat, min_repeat_ms: the least calls in a sample, the samples, and a sample's least length.
    timeout: seconds after which a candidate counts as hung, beyond what its size explains.
    progress: called whenever some rounds of trials have ended.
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
