"""The precisions of a model that has a tolerance, but was not tuned for it.

1. Estimates give the fastest mixture that a usual model would allow.
2. It is run beside the float32 model, on a few of the user's samples or else on noise.
3. That shows how much the model magnifies errors, and so which mixture to try next: one with less error if this one was
   not well within the tolerance, or else a faster one. The fastest that has passed is taken.

Where a run cannot show the error, the model is taken to magnify errors as much as the worst that are known.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Program
from strop.compiler.accuracy import relative_error
from strop.compiler.offers import site_kernels
from strop.compiler.precision_estimates import Costs, Mixture, estimated_costs, estimated_seconds, fastest_within
from strop.compiler.prepare import Options, Prepared
from strop.compiler.samples import Feeds
from strop.compiler.tolerance import Tolerance
from strop.errors import InputError, StoppedError
from strop.ir.dtypes import is_float_dtype
from strop.ir.loops import Array
from strop.ops.precision import FULL_PRECISION, PrecisionName
from strop.runtime import Model
from strop.runtime.model import repeat_draws, time_kernels
from strop.runtime.time_limit import TimeLimit
from strop.targets import can_run, default_threads, resolve_target

Compile: TypeAlias = Callable[[Prepared, Options], Program]
Outputs: TypeAlias = list[list[Array]]  # of each request

# A model's largest error over that of a mixture's sites.
_USUAL_MAGNIFICATION = 0.35
_LEAST_MAGNIFICATION = 0.1  # that a mixture may count on
_MOST_MAGNIFICATION = 30
_HIDDEN_MAGNIFICATION = 0.002  # below this the outputs are saturated, and other inputs may fare quite differently

_SHARE = 0.7  # of the tolerance, which the few requests may use; others will have more error
_AIM = 0.8  # the next mixture aims at this share of what is allowed
_MOST_TRIES = 4
_MOST_SAMPLES = 16
_LEAST_REQUESTS = 8  # noise makes up for missing samples
_LEAST_GAIN = 0.02  # of the model's time
_LONGEST_RUN_SECONDS = 30


class SafePrecisions(NamedTuple):
    precisions: dict[str, PrecisionName]
    error: float | None = None  # by the tolerance's metric, if runs have shown it
    samples: int = 0  # of the user's, among the requests that were run


def safe_precisions(model: Prepared, options: Options, compile: Compile) -> SafePrecisions:
    """Return precisions that need no calibration, should be faster, and keep well within the options' tolerance."""
    tolerance = options.tolerance
    assert tolerance
    # A quantised model turns any change into whole steps of a byte, so a few runs say little of the next.
    if model.signature.is_quantized:
        return SafePrecisions({})
    samples = _samples(model, options)
    allowed = _SHARE * tolerance.largest_error
    most_error = allowed / _LEAST_MAGNIFICATION
    costs = estimated_costs(model, options, most_error)
    least_saving = _LEAST_GAIN * sum(estimated_seconds(model.graph, options).values()) if costs else 0
    if fastest_within(costs, most_error).saved_seconds <= least_saving:
        return SafePrecisions({})

    unverified = fastest_within(costs, allowed / _MOST_MAGNIFICATION)
    cautious = SafePrecisions(unverified.precisions if unverified.saved_seconds > least_saving else {})
    runs = _Runs(model, options, compile, samples)
    if not runs.can_show_errors:
        return cautious
    costs = runs.of_reached_sites(costs)
    best = SafePrecisions({})
    best_saving = 0.0
    aim = allowed / _USUAL_MAGNIFICATION
    # The gentlest precisions come first. With others, one site that has outliers may spoil every mixture that is tried.
    for choices in (_gentlest(costs), *[costs] * (_MOST_TRIES - 1)):
        mixture = fastest_within(choices, min(aim, most_error))
        if mixture.saved_seconds <= best_saving + least_saving:
            continue
        outputs = runs.outputs(model.narrowed(mixture.precisions))
        largest = max(map(relative_error, outputs, runs.reference))
        if largest < _HIDDEN_MAGNIFICATION * mixture.error:
            return cautious
        error = tolerance.overall(map(tolerance.error, outputs, runs.reference))
        if largest <= allowed and _has_margin(tolerance, outputs, runs.reference):
            best = SafePrecisions(mixture.precisions, error, len(samples))
            best_saving = mixture.saved_seconds
        else:
            most_error = _AIM * mixture.error
        aim = _AIM * mixture.error * allowed / largest
    return best


def likely_mixture(costs: Costs, tolerance: float) -> Mixture:
    """Return the fastest mixture that a usual model keeps well within a tolerance."""
    return fastest_within(costs, _SHARE * tolerance / _USUAL_MAGNIFICATION)


def _gentlest(costs: Costs) -> Costs:
    """Keep for each site only float32, and the precision with the least error among those that are faster."""
    kept = {}
    for site, own in costs.items():
        faster = [name for name in own if own[name].seconds <= own[FULL_PRECISION].seconds]
        kept[site] = {name: own[name] for name in sorted(faster, key=lambda name: own[name].error)[:2]}
    return kept


def _has_margin(tolerance: Tolerance, outputs: Outputs, reference: Outputs) -> bool:
    """Whether the metric is within its limit even with errors so much larger as `_SHARE` leaves room for."""
    errors = []
    for got, want in zip(outputs, reference):
        with np.errstate(all="ignore"):
            enlarged = [np.where(a == b, b, b + (a - b) / _SHARE).astype(b.dtype) for a, b in zip(got, want)]
        errors.append(tolerance.error(enlarged, want))
    return tolerance.overall(errors) <= tolerance.limit


def _samples(model: Prepared, options: Options) -> list[Feeds]:
    if options.feeds is not None:
        return [options.feeds]
    samples = model.expected.samples
    return [model.expected.arrays_of(samples[number]) for number in _spread(len(samples), _MOST_SAMPLES)]


def _spread(count: int, most: int) -> list[int]:
    """Return at most so many of the numbers below `count`, evenly from the first to the last."""
    return [round(number) for number in np.linspace(0, count - 1, min(count, most))]


class _Runs:
    """Runs of one model in any precisions, in this process and on the same few requests."""

    def __init__(self, model: Prepared, options: Options, compile: Compile, samples: Sequence[Feeds]) -> None:
        self._model = model
        self._compile = compile
        # All processors round alike, so this one can stand in for another.
        is_here = can_run(options.target) or not back_end_of(options.target).can_cross_compile
        self._options = options if is_here else replace(options, target=resolve_target(None), other_device=None)
        self._requests: list[Feeds] = []
        self._segments = {0}  # that the requests reach
        self.reference: Outputs = []

        wide = self._loaded(model)
        self._has_late_outputs = bool(wide._program.manifest.late_outputs)
        for number, feeds in enumerate([*samples, *self._noise(_LEAST_REQUESTS - len(samples))]):
            try:
                self.reference.append(self._run(wide, feeds))
            except (InputError, StoppedError):
                if number < len(samples):
                    raise
                continue  # the values of its inputs matter, and noise does not suit it
            self._requests.append(feeds)
            if model.graph.sizes.decided:
                calls = zip(wide._program.manifest.calls, time_kernels(wide, feeds))
                self._segments.update(call.segment for call, seconds in calls if seconds)

    def _noise(self, count: int) -> list[Feeds]:
        expected = self._model.expected
        by_size = sorted(expected.lifelike_requests, key=expected.volume)
        numbers = np.linspace(0, len(by_size) - 1, max(count, 0))
        noise = (expected.noise(by_size[round(number)], seed) for seed, number in enumerate(numbers))
        return [expected.lifelike(feeds, seed) for seed, feeds in enumerate(noise)]

    def _loaded(self, model: Prepared) -> Model:
        loaded = Model(self._compile(model, self._options), min(self._options.threads, default_threads()))
        repeat_draws(loaded)
        return loaded

    def _run(self, loaded: Model, feeds: Feeds) -> list[Array]:
        return loaded._loaded_program.run(feeds, TimeLimit(_LONGEST_RUN_SECONDS))

    @property
    def can_show_errors(self) -> bool:
        """Whether the outputs move a little with a little error. A class, a token or a size stays, until it jumps."""
        are_floats = all(is_float_dtype(x.dtype) for outputs in self.reference for x in outputs)
        return bool(self.reference) and are_floats and not self._has_late_outputs

    def of_reached_sites(self, costs: Costs) -> Costs:
        kernels = site_kernels(self._model.precision_sites, self._model.graph)
        return {site: own for site, own in costs.items() if kernels[site].segment in self._segments}

    def outputs(self, model: Prepared) -> Outputs:
        """A request that now fails has outputs of NaN."""
        loaded = self._loaded(model)
        outputs = []
        for feeds, want in zip(self._requests, self.reference):
            try:
                outputs.append(self._run(loaded, feeds))
            except (InputError, StoppedError):
                outputs.append([np.full_like(x, np.nan) for x in want])
        return outputs
