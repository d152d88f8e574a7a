"""What a tuning run reports of each source: the time of its kernels before and after."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from strop.compiler.choice import Choice
from strop.compiler.decoders import PhaseSpeed
from strop.compiler.prepare import Prepared
from strop.graph.describe import describe_task
from strop.graph.task import Variant
from strop.measure.work.models import Request
from strop.templates import Schedule
from strop.tuning.check import CheckResult
from strop.tuning.results import KernelResult, ModelResult
from strop.tuning.source import TunedSource
from strop.tuning.variant_search import VariantSearch

_LEAST_GAIN = 1.02  # kernels that were timed alone differ by this much by chance


def checked_result(
    source: TunedSource,
    model: Prepared,
    requests: Sequence[Request],
    check: CheckResult,
    searches: Mapping[Variant, VariantSearch],
) -> ModelResult:
    """For a model that was run as a whole, on those requests."""

    def speeds(seconds: Sequence[float], factor: float = 1) -> tuple[PhaseSpeed, ...]:
        timed = zip((request for request in requests if request.share), seconds)
        expected = model.expected
        return expected.speeds((expected.request_of(x.feeds), factor * spent, x.share) for x, spent in timed)

    kernels = []
    uses = check.plan.graph.variants()
    for variant, after in check.after.items():
        before = check.before[variant] * fmean(source.earlier_gains.get(kernel.name, 1) for kernel in uses[variant])
        kernels.append(_kernel(source, variant, searches.get(variant), check.plan.schedules[variant], before, after))
    return ModelResult(
        name=source.name,
        before_s=sum(check.before.values()) * source.earlier_gain,
        after_s=sum(check.after.values()),
        checked=True,
        error=check.error,
        backed_off=check.backed_off,
        kernels=tuple(kernels),
        open_dims=source.info.open_dims,
        declared=source.declared,
        phases_before=speeds(check.requests_before, source.earlier_gain),
        phases_after=speeds(check.requests_after),
        rounds_activations=model.signature.is_quantized,
    )


def summed_result(source: TunedSource, searches: Mapping[Variant, VariantSearch], why_unchecked: str) -> ModelResult:
    """For a source that was not run. Its times are sums of kernels, each timed alone or estimated."""
    kernels = [_unchecked_kernel(source, v, searches.get(v), choice) for v, choice in source.choices.items()]
    return ModelResult(
        name=source.name,
        before_s=sum(kernel.before_s for kernel in kernels),
        after_s=sum(kernel.after_s for kernel in kernels),
        checked=False,
        error=None,
        backed_off=False,
        kernels=tuple(kernels),
        open_dims=source.info.open_dims,
        declared=source.declared,
        why_unchecked=why_unchecked,
    )


def _unchecked_kernel(source: TunedSource, variant: Variant, search: VariantSearch | None, old: Choice) -> KernelResult:
    new = source.choice_now(variant) if search else old
    standings = search.standings if search else {}
    new_seconds = standings[new.schedule].seconds if new.schedule in standings else new.seconds
    after = source.seconds_in(variant, new.schedule, new_seconds)
    before = after
    if search and search.new_trials and old.schedule in standings and new.schedule in standings:
        measured = source.seconds_in(variant, old.schedule, standings[old.schedule].seconds)
        if measured > _LEAST_GAIN * after:
            before = measured
    return _kernel(source, variant, search, new.schedule, before, after)


def _kernel(
    source: TunedSource, variant: Variant, search: VariantSearch | None, schedule: Schedule, before: float, after: float
) -> KernelResult:
    entry = source.catalog.entries[variant]
    description = describe_task(variant.task, entry.traits.expected)
    return KernelResult(
        name=next((use.kernel for use in entry.uses), description),
        uses=entry.weight,
        task=variant.task.id,
        description=description,
        schedule=str(schedule),
        trials=search.new_trials if search else 0,
        before_s=before,
        after_s=after,
    )
