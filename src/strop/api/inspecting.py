"""`strop.profile`, `strop.explain` and `strop.forecast`."""

from collections.abc import Mapping, Sequence

from strop.api.tasks import Sources, as_sources, checked_seconds
from strop.compiler.accuracy import seeded_inputs
from strop.compiler.plan import plan
from strop.compiler.prepare import Dims, Names, Options, Shapes, prepare, with_shapes_of
from strop.files import PathLike
from strop.frontend import Source
from strop.ir.loops import Array
from strop.records.exchange import open_records
from strop.report.explain import Explainer, KernelExplanation, ModelExplanation
from strop.report.forecast import BUDGETS, Forecast, forecast_sources
from strop.report.profile import Profile, profile_model


def profile(
    model: Source,
    *,
    time: float = 2,
    inputs: Mapping[str, Array] | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int = 3,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    seed: int = 0,
) -> Profile:
    """Compile a model as `compile` would, run it for `time` seconds, and report on each kernel."""
    options = Options.of(with_shapes_of(inputs, shapes), target, threads, exact, dims, outputs, opt_level)
    prepared = prepare(model, options)
    with open_records(db) as store:
        choices = plan(prepared, options, store)
    feeds = seeded_inputs(prepared.graph.inputs, seed) if inputs is None else inputs
    return profile_model(prepared.joined(choices), choices, options, feeds, checked_seconds(time))


def explain(
    model: Source,
    name: str | None = None,
    *,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int = 3,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
) -> KernelExplanation | ModelExplanation:
    """One kernel's schedule, found by node, kernel or task; or with no name, what tuning changed in the model.

    Nothing is run, so `target` need not be one that this machine has.
    """
    options = Options.of(shapes, target, threads, exact, dims, outputs, opt_level)
    prepared = prepare(model, options)
    with open_records(db) as store:
        choices = plan(prepared, options, store)
        explainer = Explainer(prepared.joined(choices), choices, options, store)
        return explainer.whole() if name is None else explainer.kernel(name)


def forecast(
    sources: Sources,
    *,
    time: float | Sequence[float] = BUDGETS,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int = 3,
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
) -> Forecast:
    """Today's latency, the hardware's floor, and what each budget in `time` (seconds) would buy."""
    budgets = sorted(map(checked_seconds, time if isinstance(time, Sequence) else [time]))
    with open_records(db) as store:
        return forecast_sources(
            as_sources(sources), Options.of(shapes, target, threads, exact, dims, outputs, opt_level), store, budgets
        )
