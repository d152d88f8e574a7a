"""`strop.profile`, `strop.explain`, `strop.forecast` and `strop.doctor`."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from strop.api.devices import Devices, building_for, place_of
from strop.api.extensions.knobs import with_space
from strop.api.extensions.plugins import Plugins, options_of
from strop.api.models import ExampleInputs, TorchModel, as_source, with_exports
from strop.api.tasks import Sources, TaskInfo, TaskList, as_sources, checked_seconds
from strop.compiler.driver import model_on_record, narrowed_on_record, plan_on_record
from strop.compiler.options import Dims, Names, Options, Shapes
from strop.compiler.plan import choose_plan, warn_of_other_pipeline
from strop.compiler.prepare import prepare
from strop.compiler.samples import Inputs
from strop.compiler.survey import recorded_threads, survey
from strop.compiler.tolerance import ToleranceLike
from strop.errors import InputError
from strop.frontends.kinds import kind_of
from strop.frontends.onnx import Source
from strop.graph.pipeline import Pipeline
from strop.measure.labs.devices import as_specs
from strop.records import RecordStore
from strop.records.exchange import open_records
from strop.report.doctor import Diagnosis, diagnose
from strop.report.explain import Explainer, KernelExplanation, ModelExplanation
from strop.report.forecast import BUDGETS, Forecast, forecast_sources
from strop.report.profile import Profile, profile_model, traced_on
from strop.system.files import PathLike


def profile(
    model: Source | TorchModel,
    *,
    example_inputs: ExampleInputs = None,
    time: float = 2,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    seed: int = 0,
    device: Devices = None,
) -> Profile:
    """Time each kernel inside the running model.

    A kernel is the code for one operator and the nodes that were fused into it.

    time: How many seconds to run the model for.
    seed: The seed of the noise that stands in for missing `inputs`.
    device: The machine to run on, such as `"ssh://user@host"`.

    The other arguments are those of `strop.compile`.
    """
    options = options_of(shapes, target, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    model = as_source(model, example_inputs, options)
    with place_of(options, device, target, threads) as place:
        options = place.options
        prepared = model_on_record(prepare(model, options), options, db)
        plan = plan_on_record(prepared, options, db)
        with open_records(db) as store:
            prepared = traced_on(place.worker, store, seed, prepared, options, plan)
        return profile_model(prepared, plan, options, checked_seconds(time), seed, place.worker)


def explain(
    model: Source | TorchModel | TaskInfo | TaskList,
    name: str | None = None,
    *,
    example_inputs: ExampleInputs = None,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    device: Devices = None,
    records_of: str | None = None,
) -> KernelExplanation | ModelExplanation:
    """Describe what tuning changed in a model, or how one kernel works.

    Nothing is timed, so `target` need not be one that this machine runs.

    model: A model, a task file, an AutoTVM log, or what `tasks` or `task` returns.
    name: The kernel to describe: its name, the name of one of its nodes, or its task's id. Without a name, the result
        describes the whole model. Tasks that hold only one kernel need no name.

    The other arguments are those of `strop.compile`.
    """
    options = options_of(shapes, target, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    if not isinstance(model, TaskInfo | TaskList):
        model = as_source(model, example_inputs, options)
    options = building_for(options, device, records_of, target, threads, db)
    with open_records(db) as store:
        if isinstance(model, TaskInfo | TaskList) or _holds_tasks(model):
            explainer = _explainer_of_tasks(model, options, store)
            if name is None and len(explainer.choices) == 1:
                (variant,) = explainer.choices
                name = variant.task.id
        else:
            prepared = narrowed_on_record(prepare(model, options), options, store)
            warn_of_other_pipeline(prepared, options, store)
            explainer = Explainer.of_model(prepared, choose_plan(prepared, options, store), options, store)
        return explainer.whole() if name is None else explainer.kernel(name)


def _holds_tasks(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and kind_of(Path(source)) != "model"


def _explainer_of_tasks(source: Sources, options: Options, store: RecordStore) -> Explainer:
    found = survey(as_sources(source), options)
    if not found.catalog.entries:
        reasons = "".join(f" Left out: {reason}." for reason in found.unusable)
        raise InputError(f"{found.sources[0].name} holds no task to explain.{reasons} Give the ONNX model.")
    return Explainer.of_tasks(found.sources[0].name, found.catalog, options, store)


def forecast(
    sources: Sources,
    *,
    example_inputs: ExampleInputs = None,
    time: float | Sequence[float] | None = None,
    trials: int | Sequence[int] = (),
    space: str = "default",
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    device: Devices = None,
) -> Forecast:
    """Predict the gain from more tuning, and from a looser tolerance.

    sources: One source or a list, as for `strop.tune`.
    time: One budget or several, in seconds. Without `time` or `trials`, it takes a few from 30 seconds to 30 minutes.
    trials: One budget or several, in trials over all tasks.
    space: The space that the tuning would search, as for `strop.tune`.

    The other arguments are those of `strop.compile`.
    """
    counts = [_checked_trials(count) for count in (trials if isinstance(trials, Sequence) else [trials])]
    if time is None:
        time = () if counts else BUDGETS
    budgets = [checked_seconds(seconds) for seconds in (time if isinstance(time, Sequence) else [time])]
    listed = as_sources(sources)
    threads = recorded_threads(listed) if threads is None else threads
    options = options_of(shapes, target, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    listed = with_exports(listed, example_inputs, options)
    with open_records(db) as store, place_of(with_space(options, space), device, target, threads) as place:
        return forecast_sources(listed, place.options, store, budgets, place.worker, counts)


def _checked_trials(count: object) -> int:
    if not isinstance(count, Integral) or int(count) < 1:
        raise InputError(f"{count!r} is not a number of trials. Give a whole number from 1 up.")
    return int(count)


def doctor(
    *, device: Devices = None, target: str | None = None, threads: int | None = None, db: PathLike | None = None
) -> Diagnosis:
    """Check the installation, and this machine or each `device`.

    A problem raises no error. It is a finding in the result, with its remedy. The arguments are those of
    `strop.compile`.
    """
    return diagnose(as_specs(device), target, threads, db)
