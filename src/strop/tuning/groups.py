"""Tune sources that need different thread counts, as recorded sessions may: one run for each count, and one result."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import msgspec

from strop.compiler.survey import Failure, TaskSource, label_of
from strop.errors import InputError
from strop.tuning.results import Noise, Progress, TuneResult
from strop.tuning.settings import Settings

Number = TypeVar("Number", int, float)
OnProgress: TypeAlias = Callable[[Progress], None]
# Tunes some sources for a thread count, or with None for the default.
TuneGroup: TypeAlias = Callable[[Sequence[TaskSource], int | None, Settings, OnProgress], TuneResult]

_LEAST_SECONDS = 0.01  # of a group for which the earlier ones have left no time


def tune_groups(
    groups: Mapping[int | None, Sequence[TaskSource]], settings: Settings, progress: OnProgress, tune: TuneGroup
) -> TuneResult:
    """Each group gets a part of what is left of the budget, by its number of sources."""
    if len(groups) == 1:
        ((threads, sources),) = groups.items()
        return tune(sources, threads, settings, progress)

    start = time.monotonic()
    sources_left = sum(map(len, groups.values()))
    results: list[TuneResult] = []
    errors: list[tuple[Sequence[TaskSource], InputError]] = []
    for threads, sources in groups.items():
        share = len(sources) / sources_left
        sources_left -= len(sources)
        elapsed = time.monotonic() - start
        seconds_left = max(settings.seconds - elapsed, _LEAST_SECONDS)
        trials_left = settings.trials - sum(result.trials for result in results)
        trials = math.ceil(share * trials_left) if trials_left < math.inf else math.inf
        own = replace(settings, seconds=share * seconds_left, trials=trials)
        seconds_after = seconds_left - own.seconds if seconds_left < math.inf else 0
        try:
            results.append(tune(sources, threads, own, _overall(progress, results, elapsed, seconds_after)))
        except InputError as error:  # as within one run, bad sources do not stop the others
            errors.append((sources, error))
    if not results:
        raise errors[0][1]

    failures = []
    for sources, cause in errors:
        labels = list(map(label_of, sources))
        warnings.warn(f"{', '.join(labels)} could not be tuned: {cause}", stacklevel=3)
        failures += [Failure(label, cause.details) for label in labels]
    return _joined(results, failures, time.monotonic() - start)


def _overall(progress: OnProgress, earlier: Sequence[TuneResult], elapsed: float, seconds_after: float) -> OnProgress:
    """Return a function that reports a group's progress as that of the whole."""
    trials = sum(result.trials for result in earlier)
    failed = sum(sum(result.failed.values()) for result in earlier)

    def report(own: Progress) -> None:
        remaining = None if own.remaining_s is None else own.remaining_s + seconds_after
        counts = {"trials": trials + own.trials, "failed": failed + own.failed}
        progress(msgspec.structs.replace(own, elapsed_s=elapsed + own.elapsed_s, remaining_s=remaining, **counts))

    return report


def _joined(results: Sequence[TuneResult], failures: Sequence[Failure], seconds: float) -> TuneResult:
    noises = [result.noise for result in results]
    cut_short = [result.stopped for result in results if result.stopped in ("time", "trials")]
    return TuneResult(
        device=results[0].device,
        other_devices=tuple(result.device for result in results[1:]),
        trials=sum(result.trials for result in results),
        failed=_summed([result.failed for result in results]),
        tasks=sum(result.tasks for result in results),
        untried_tasks=sum(result.untried_tasks for result in results),
        seconds=seconds,
        spent_s=_summed([result.spent_s for result in results]),
        stopped=cut_short[-1] if cut_short else results[-1].stopped,
        advice=next((result.advice for result in results if result.advice), ""),
        models=tuple(model for result in results for model in result.models),
        unusable=_summed([result.unusable for result in results]),
        failures=(*(failure for result in results for failure in result.failures), *failures),
        noise=Noise(
            is_noisy=any(noise.is_noisy for noise in noises),
            rounds=sum(noise.rounds for noise in noises),
            disturbed=sum(noise.disturbed for noise in noises),
        ),
        other_trials=sum(result.other_trials for result in results),
    )


def _summed(counts: Sequence[Mapping[str, Number]]) -> dict[str, Number]:
    keys = dict.fromkeys(key for own in counts for key in own)
    return {key: sum(own.get(key, 0) for own in counts) for key in keys}
