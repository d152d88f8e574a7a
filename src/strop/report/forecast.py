"""What more tuning would buy."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import Space, is_tunable
from strop.compiler.choice import choose
from strop.compiler.decoders import PhaseSpeed
from strop.compiler.expected import OpenDim
from strop.compiler.limits import Peaks, floor
from strop.compiler.options import Options
from strop.compiler.plan import Plan, choose_plan
from strop.compiler.prepare import Prepared
from strop.compiler.survey import Failure, SourceInfo, Survey, TaskSource, survey
from strop.errors import InputError
from strop.graph.catalog import Catalog, Entry
from strop.graph.describe import describe_task
from strop.graph.task import Variant
from strop.measure.labs.devices import require_runnable
from strop.measure.process import Worker
from strop.records import RecordStore
from strop.report.precisions import TradeOff, trade_off
from strop.report.profile import Profile, peaks_for, profile_model, traced_on
from strop.targets import Device
from strop.templates.cost import CYCLES_PER_SECOND
from strop.templates.operands import CHANNEL
from strop.tuning.gain import GainForecast, SearchState
from strop.tuning.variant_search import VariantSearch

BUDGETS = (30, 60, 300, 1800)
_PROFILE_SECONDS = 2  # for a single model; each of several gets a tenth
_FAR_ABOVE = 1.5  # times the floor
_TINY_KERNEL_SECONDS = 2e-5
_STALLED_SHOWN = 5
SEARCH_SHARE = 0.85  # of a budget; reading and checking the models take the rest


class Budget(Struct, frozen=True):
    budget_s: float
    expected_s: float
    low_s: float  # with `high_s`, an 80% interval
    high_s: float
    trials: int = 0  # about as many as `budget_s` has time for, over all tasks


class Stalled(Struct, frozen=True):
    """The kernels of one variant that are far above their floor, which more trials will not change."""

    name: str
    task: str
    seconds: float
    floor_s: float
    suggestion: str


class Forecast(Struct, frozen=True):
    """What `strop.forecast` predicts. Latencies are summed over the models.

    trials: The number of trials so far.
    current_s: The latency with the trials so far. With open sizes, it is the mean over the expected requests.
    floor_s: The latency of the cheapest algorithms at the machine's peak rates.
    budgets: For each budget, the expected latency and an 80% interval.
    recommended_s: How long to tune for. It is 0 if more tuning would not pay.
    recommended_trials: About how many trials fit into that time.
    failures: The sources that could not be read.
    open_dims: The open dimensions of each model that has any.
    phases: The present speeds of each language model.
    trade_offs: What each tolerance would gain, for each model that a tolerance could make faster.
    """

    device: Device
    trials: int
    current_s: float
    floor_s: float
    budgets: tuple[Budget, ...]
    recommended_s: float
    advice: str
    stalled: tuple[Stalled, ...]
    failures: tuple[Failure, ...]
    recommended_trials: int = 0
    open_dims: dict[str, tuple[OpenDim, ...]] = {}
    phases: dict[str, tuple[PhaseSpeed, ...]] = {}
    trade_offs: tuple[TradeOff, ...] = ()


def forecast_sources(
    sources: Sequence[TaskSource],
    options: Options,
    store: RecordStore,
    budgets: Sequence[float],
    worker: Worker | None = None,
    trials: Sequence[int] = (),
) -> Forecast:
    if worker is None:
        require_runnable(options.target)
    times = Counter[Variant]()
    phases = {}
    trade_offs = []

    def time_today(info: SourceInfo, model: Prepared | None) -> None:
        if model:
            plan = choose_plan(model, options, store)
            profile = profile_model(model, plan, options, profile_seconds(info), 0, worker)
            times.update(times_in_model(plan, profile))
            if profile.phases:
                phases[info.name] = profile.phases
            if trade := trade_off(info.name, model, profile.total_s, options, store):
                trade_offs.append(trade)
        else:
            times.update(times_alone(info, options, store))

    found = survey(sources, options, store, time_today, partial(traced_on, worker, store, 0))
    if not times:
        raise InputError(f"the sources hold no task to forecast. {' '.join(f'Left out: {r}.' for r in found.unusable)}")
    peaks = peaks_for(times, options, worker)
    forecast = forecast_from_times(found, times, peaks, options, store, budgets, trials)
    return replace(forecast, phases=phases, trade_offs=tuple(trade_offs))


def profile_seconds(info: SourceInfo) -> float:
    return _PROFILE_SECONDS / (10 if info.options and info.options.shapes_are_shared else 1)


def times_in_model(plan: Plan, profile: Profile) -> Counter[Variant]:
    """Return each variant's seconds in one run. A joint kernel's is divided among its members."""
    by_name = {kernel.name: kernel.seconds * profile.total_s / profile.sum_s for kernel in profile.kernels}
    shares = plan.graph.apart(plan.schedules, [by_name[kernel.name] for kernel in plan.joined.kernels])
    times = Counter[Variant]()
    for kernel, share in zip(plan.graph.kernels, shares):
        times.update({kernel.variant: share})
    return times


def times_alone(info: SourceInfo, options: Options, store: RecordStore) -> Counter[Variant]:
    """For a source with no model to run, return each variant's best trial, or else an estimate."""
    times = Counter[Variant]()
    for entry in info.catalog:
        workload = options.workload(entry.variant, entry.traits)
        choice = choose(workload, options, store)
        alone = choice.seconds or choice.schedule.expected_cycles(workload) / CYCLES_PER_SECOND
        times.update({entry.variant: entry.calls * alone})
    return times


def forecast_from_times(
    found: Survey,
    times: Counter[Variant],
    peaks: Peaks,
    options: Options,
    store: RecordStore,
    budgets: Sequence[float],
    trials: Sequence[int] = (),
) -> Forecast:
    """`times` are today's seconds in each variant, summed over the sources. Nothing is measured here.

    `budgets` are in seconds, and `trials` are more budgets, in trials.
    """
    states = search_states(found.catalog, times, peaks, options, store)
    floors = {}
    for entry in found.catalog:
        workload = options.workload(entry.variant, entry.traits)
        least = floor(Space(workload, options.exact), peaks)
        floors[entry.variant] = least._replace(seconds=min(least.seconds * entry.calls, times[entry.variant]))

    current = float(times.total())
    lowest = sum(limit.seconds for limit in floors.values())
    gains = GainForecast(list(states.values()), current, models=len(found.sources))
    recommended = gains.worthwhile_seconds() / SEARCH_SHARE
    recommended_trials = 0
    stalled = []
    if recommended:
        recommended = _round_budget(recommended)
        gain = 1 - gains.after(recommended * SEARCH_SHARE).expected / current
        recommended_trials = gains.trials_in(recommended * SEARCH_SHARE)
        advice = (
            f"Tune for about {recommended} s more, or {recommended_trials:,} trials, to gain about {gain:.1%}: "
            f"strop tune ... --time {recommended}"
        )
    elif current > _FAR_ABOVE * lowest:
        wider = "" if options.scope.wide else " --space wide has more schedules and layouts to try."
        advice = f"Progress has stalled well above the floor.{wider} Most of the gap is in these kernels:"
        far = [entry for entry in found.catalog if times[entry.variant] > _FAR_ABOVE * floors[entry.variant].seconds]
        for entry in sorted(far, key=lambda e: floors[e.variant].seconds - times[e.variant])[:_STALLED_SHOWN]:
            variant = entry.variant
            name = next((use.kernel for use in entry.uses), describe_task(variant.task, entry.traits.expected))
            suggestion = _suggestion(entry, floors[variant].bound, states.get(variant), options)
            stalled.append(Stalled(name, variant.task.id, times[variant], floors[variant].seconds, suggestion))
    else:
        advice = "More tuning would not pay: the search has settled, near the floor."
    in_seconds = sorted([*budgets, *(gains.seconds_for(count) / SEARCH_SHARE for count in trials)])
    return Forecast(
        device=options.device_for(*(entry.variant.task for entry in found.catalog)),
        trials=sum(state.trials for state in states.values()),
        current_s=current,
        floor_s=lowest,
        budgets=tuple(_budget(seconds, gains, lowest) for seconds in in_seconds),
        recommended_s=recommended,
        advice=advice,
        stalled=tuple(stalled),
        failures=tuple(found.failures),
        recommended_trials=recommended_trials,
        open_dims=found.open_dims,
    )


def search_states(
    catalog: Catalog, times: Mapping[Variant, float], peaks: Peaks, options: Options, store: RecordStore
) -> dict[Variant, SearchState]:
    """Return where the search of each tunable variant stands, with the seconds that it takes inside its models."""
    states = {}
    for entry in catalog:
        if is_tunable(entry.variant):
            search = VariantSearch(options.workload(entry.variant, entry.traits), entry.calls, options, store)
            states[entry.variant] = search.state(peaks).timed_in_model(times[entry.variant])
    return states


def _round_budget(seconds: float) -> int:
    """Return a budget that people would type: 10, 20, 30 or 45 seconds, or else whole minutes."""
    for budget in (10, 20, 30, 45):
        if budget >= seconds:
            return budget
    return 60 * max(round(seconds / 60), 1)


def _budget(seconds: float, gains: GainForecast, floor_s: float) -> Budget:
    searching = seconds * SEARCH_SHARE
    expected, low, high = (max(latency, floor_s) for latency in gains.after(searching))
    return Budget(seconds, expected, low, high, gains.trials_in(searching))


def _suggestion(entry: Entry, bound: str, state: SearchState | None, options: Options) -> str:
    variant = entry.variant
    back_end = back_end_of(options.target)
    lanes = back_end.channel_multiple
    if state is None:
        return "It has only one schedule, so tuning cannot change it. See whether the model can do without it."
    if state.seconds / entry.calls < _TINY_KERNEL_SECONDS:
        return f"It is too small to keep the cores busy. {back_end.small_kernel_advice}."
    if variant.task.op.prefers_channels_last:
        channels = variant.output.shape[CHANNEL] // getattr(variant.task.op, "groups", 1)
        if 1 < channels < 4 * lanes and channels % lanes:
            return f"Its {channels} output channels leave vectors of {lanes} part empty. A multiple costs no more."
    if bound == "memory":
        return "Memory limits it. Stop other programs that use memory heavily, or batch inputs to reuse its weights."
    if not all(template.is_exact for template in Space(options.workload(variant, entry.traits), options.exact).choices):
        return "The floor counts an algorithm's products and not its transforms, which weigh most with few channels."
    if not options.scope.wide:
        return f"Its usual schedules may not suit it. Try --space wide --only {variant.task.id}."
    return f"Make sure that the machine is idle, then try --only {variant.task.id} --tuner random."
