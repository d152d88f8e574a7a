"""The precisions of a model that has a tolerance, but was not tuned for it.

1. Estimates give each site its gentlest precision that is faster than float32.
2. That mixture is run beside the float32 model, on a few of the user's samples or else on noise.
3. That shows how much the model magnifies errors, and so which mixture to try next: one with less error if this one was
   not well within the tolerance, or else a faster one. The fastest that has passed is taken.

Where a run cannot show the error, the model is taken to magnify errors as much as the worst that are known.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import Program
from strop.compiler.accuracy import erratic_margin, relative_error
from strop.compiler.lifelike import KINDS_OF_NOISE
from strop.compiler.offers import site_kernels
from strop.compiler.options import Options
from strop.compiler.precision_estimates import (
    Costs,
    EstimatedMixture,
    estimated_costs,
    estimated_seconds,
    fastest_within,
)
from strop.compiler.prepare import Prepared
from strop.compiler.samples import Feeds
from strop.compiler.tolerance import USUAL_METRIC, Tolerance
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
_USUAL_MAGNIFICATION = 0.5
_LEAST_MAGNIFICATION = 0.1  # that a mixture may count on
_MOST_MAGNIFICATION = 30
_HIDDEN_MAGNIFICATION = 0.002  # below this the outputs are saturated, and other inputs may fare quite differently

# The shares of the tolerance that the worst of the few requests may use, and their median. Others will have more error.
_WORST_SHARE = 0.85
_MEDIAN_SHARE = 0.45

_ALIKE_ERROR = 4  # times another precision's
_FIRST_SITE_FACTOR = 1.6  # by which the first layer alone may have raised the error
_AIM = 0.9  # the next mixture aims at this share of what is allowed
_MOST_TRIES = 4
_MOST_SAMPLES = 16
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
    limit = tolerance.largest_error
    # A language model's many steps wait for memory, and would hide what its few prompts gain.
    courses = tuple(course._replace(weight=1) for course in model.graph.expected)
    weighed = replace(model, graph=replace(model.graph, expected=courses))
    costs = estimated_costs(weighed, options, limit / _LEAST_MAGNIFICATION)
    least_saving = _LEAST_GAIN * sum(estimated_seconds(weighed.graph, options).values()) if costs else 0
    if fastest_within(costs, limit / _LEAST_MAGNIFICATION).saved_seconds <= least_saving:
        return SafePrecisions({})
    runs = _Runs(model, options, compile, _samples(model, options))
    verified = _fastest_verified(runs, costs, tolerance, least_saving) if runs.can_show_errors else None
    if verified is not None:
        return verified
    cautious = fastest_within(costs, _MEDIAN_SHARE * limit / _MOST_MAGNIFICATION)
    return SafePrecisions(cautious.precisions if cautious.saved_seconds > least_saving else {})


def likely_mixture(costs: Costs, tolerance: float) -> EstimatedMixture:
    """Return the fastest mixture that a usual model keeps well within a tolerance."""
    return fastest_within(costs, _MEDIAN_SHARE * tolerance / _USUAL_MAGNIFICATION)


def _fastest_verified(runs: "_Runs", costs: Costs, tolerance: Tolerance, least_saving: float) -> SafePrecisions | None:
    """Try a few mixtures. Return None if the outputs turn out to hide errors."""
    costs = runs.of_reached_sites(costs)
    limit = tolerance.largest_error
    best = SafePrecisions({})
    best_saving = 0.0
    most_error = limit / _LEAST_MAGNIFICATION
    aim = most_error
    margin = 1.0
    for attempt in range(_MOST_TRIES):
        # The gentlest precisions come first. With others, one site that has outliers may spoil every mixture.
        mixture = fastest_within(_gentlest(costs), min(aim, most_error))
        if best.precisions or mixture.saved_seconds <= least_saving:
            mixture = fastest_within(costs, min(aim, most_error))
        if mixture.saved_seconds <= best_saving + least_saving:
            break
        outputs = runs.outputs(mixture.precisions)
        errors = list(map(relative_error, outputs, runs.reference))
        worst, middle = max(errors), median(errors)
        if worst < _HIDDEN_MAGNIFICATION * mixture.error:
            return None
        margin = max(margin, erratic_margin(errors))
        used = margin * max(worst / _WORST_SHARE, middle / _MEDIAN_SHARE) / limit
        aim = _AIM * mixture.error / used
        if used <= 1 and _passes_with_margin(tolerance, outputs, runs.reference):
            error = tolerance.overall(map(tolerance.error, outputs, runs.reference))
            best = SafePrecisions(mixture.precisions, error, runs.samples)
            best_saving = mixture.saved_seconds
        elif attempt == 0:
            # The first layer finds small differences in a smooth input, so it often has the most error by far.
            costs = dict(list(costs.items())[1:])
            aim *= _FIRST_SITE_FACTOR
        else:
            most_error = (_AIM if used > 1 else _MEDIAN_SHARE) * mixture.error
    return best


def _gentlest(costs: Costs) -> Costs:
    """Keep for each site only float32, and the precisions that have about the least error."""
    kept = {}
    for site, own in costs.items():
        least = min((cost.error for name, cost in own.items() if name != FULL_PRECISION), default=0)
        kept[site] = {name: cost for name, cost in own.items() if cost.error <= _ALIKE_ERROR * least}
    return kept


def _passes_with_margin(tolerance: Tolerance, outputs: Outputs, reference: Outputs) -> bool:
    """Whether the metric is within its limit even if each error is enlarged, as on other inputs it may be."""
    if tolerance.name == USUAL_METRIC:
        return True  # the caller has judged the largest errors already
    errors = []
    for got, want in zip(outputs, reference):
        with np.errstate(all="ignore"):
            enlarged = [np.where(a == b, b, b + (a - b) / _MEDIAN_SHARE).astype(b.dtype) for a, b in zip(got, want)]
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
        self.samples = len(samples)

        wide = self._loaded(model)
        self._has_late_outputs = bool(wide._program.manifest.late_outputs)
        noise = model.expected.lifelike_noise(max(KINDS_OF_NOISE - len(samples), 0))
        for number, feeds in enumerate([*samples, *noise]):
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

    def outputs(self, precisions: dict[str, PrecisionName]) -> Outputs:
        """A request that now fails has outputs of NaN."""
        loaded = self._loaded(self._model.narrowed(precisions))
        outputs = []
        for feeds, want in zip(self._requests, self.reference):
            try:
                outputs.append(self._run(loaded, feeds))
            except (InputError, StoppedError):
                outputs.append([np.full_like(x, np.nan) for x in want])
        return outputs
