"""How a run's time is divided between the search, other layouts, and the checks of whole models."""

import math
import time
from collections.abc import Collection, Mapping, Sequence

from strop.codegen.interface import BackEnd
from strop.graph.task import Variant
from strop.tuning.settings import Settings
from strop.tuning.source import TunedSource
from strop.tuning.variant_search import VariantSearch

_CHECK_SHARE = 0.35  # of a time budget, the most that checks may take
_TIMING_SHARE = 0.1  # of a time budget, for timing whole models in their checks
_TIMING_SECONDS_A_TRIAL = 0.01  # the same, for a budget in trials
_MOST_TIMING_SECONDS = 6  # for one model
_LAYOUT_SHARE = 0.3  # of the search's time, the most that other layouts may take
_TRIALS_FOR_LAYOUTS = 12  # a variant: the least budget with which other layouts are tried
_LAYOUT_TRIAL_SECONDS = 8  # for trials of the variants that other layouts bring
_PRECISION_SHARE = 0.65  # of the time, the most that choosing precisions may take
_UNHURRIED = 15  # with no time budget, it may take this many times the least that it needs
_VERIFYING_SHARE = 0.025  # of the time, for running one plan on the samples
_LEAST_VERIFYING_SECONDS = 0.5  # the same, for a budget in trials
_MOST_VERIFYING_SECONDS = 5

# Rough costs in seconds. They only decide how much time is set aside.
_BUILD_SECONDS = 0.08  # of a kernel
_CHECK_BUILD_SECONDS = 0.015  # the same in a check, where most kernels are at hand from their trials
_LOAD_SECONDS = 0.02  # of a plan, besides its weights and its first run
_PACK_SECONDS = 4e-9  # of a byte of weights
_PRECISION_BUILDS = 1.5  # for each variant: in float32 and in one precision, on two cores
_LEAST_REQUEST_SECONDS = 1e-3  # of reading, sending, running and judging one
_TIMED_REQUESTS = 2  # a sample takes up to the time of all timed requests over this


class TimeBudget:
    """Its moments are on the monotonic clock."""

    def __init__(self, settings: Settings, back_end: BackEnd) -> None:
        self._settings = settings
        self._back_end = back_end
        self.start = time.monotonic()
        self.end = self.start + settings.seconds
        self.check_seconds: dict[TunedSource, float] = {}  # set aside for each check that is still to come
        self.why_unchecked: dict[TunedSource, str] = {}
        self.verifying_seconds: dict[TunedSource, float] = {}  # with a tolerance, of running a plan on the samples
        self.loaded: set[Variant] = set()  # whose code the device's driver has already compiled
        self._refused: dict[TunedSource, str] = {}  # why these are never to be checked

    @property
    def reserved(self) -> float:
        return sum(self.check_seconds.values())

    @property
    def search_deadline(self) -> float:
        return self.end - self.reserved

    def can_profile(self, source: TunedSource) -> bool:
        """A driver may have to compile the whole model first, and a simulated device may take a minute to run it."""
        if self._settings.seconds == math.inf:
            return True
        is_quick_to_load = self._driver_seconds(source) <= _CHECK_SHARE * self._settings.seconds
        return is_quick_to_load and not self._back_end.is_simulated

    def reserve_checks(
        self, sources: Sequence[TunedSource], selected: Collection[Variant], searches: Mapping[Variant, VariantSearch]
    ) -> None:
        """Set time aside, afresh, for each model that the budget lets be checked."""
        settings = self._settings
        allowance = _CHECK_SHARE * min(settings.seconds, 2 * (self.end - time.monotonic()))
        timing = min(_TIMING_SHARE * settings.seconds, _TIMING_SECONDS_A_TRIAL * settings.trials) / len(sources)
        self.check_seconds = {}
        for source in sources:
            least, most = self._check_needs(source, source.runs * source.latency(searches), timing)
            variants = [*source.catalog.entries, *source.joint_catalog.entries]
            has_inputs = source.info.options is not None and source.info.options.has_inputs
            has_reason = has_inputs or source in self.verifying_seconds  # to be checked with nothing new
            if source in self._refused:
                self.why_unchecked[source] = self._refused[source]
            elif source.info.model is None:
                self.why_unchecked[source] = "it holds only tasks"
            elif not has_reason and not any(variant in selected for variant in variants):
                self.why_unchecked[source] = "none of its tasks was selected"
            elif least > allowance:
                more = math.ceil((least - allowance) / _CHECK_SHARE)
                self.why_unchecked[source] = f"that needs about {more} s more of --time"
            else:
                self.check_seconds[source] = min(most, allowance)
                allowance -= self.check_seconds[source]

    def refuse_check(self, source: TunedSource, reason: str) -> None:
        self._refused[source] = reason
        self.verifying_seconds.pop(source, None)

    def precision_seconds(self, source: TunedSource, models_left: int) -> tuple[float, int] | None:
        """Return the time for a model's precisions, and on how many requests there is time to verify each plan.

        It is one of `models_left`. If the time is too short, the model is not checked either, and this returns None.
        """
        settings = self._settings
        latency = source.runs * sum(source.times().values())
        request = max(latency / min(max(source.runs, 1), _TIMED_REQUESTS), _LEAST_REQUEST_SECONDS)
        building = _PRECISION_BUILDS * _BUILD_SECONDS * len(source.choices)
        least = _read_seconds(source) + building + 4 * _load_seconds(source, latency) + 24 * latency
        left = (self.end - time.monotonic()) / models_left
        if least > _PRECISION_SHARE * left:
            more = math.ceil(models_left * (least / _PRECISION_SHARE - left))
            self.refuse_check(source, f"choosing its precisions needs about {more} s more of --time")
            return None
        by_trials = max(_TIMING_SECONDS_A_TRIAL * settings.trials, _LEAST_VERIFYING_SECONDS)
        verifying = min(_VERIFYING_SHARE * left, by_trials, _MOST_VERIFYING_SECONDS)
        most = _PRECISION_SHARE * left if left < math.inf else _UNHURRIED * (least + verifying)
        self.verifying_seconds[source] = verifying
        return most, int(verifying / request)

    def layout_seconds(self, variants: int) -> dict[TunedSource, float]:
        """Return the time for each model's other layouts, as far as the budget reaches. Only a check stores them."""
        if self._settings.trials < _TRIALS_FOR_LAYOUTS * variants:
            return {}
        allowance = _LAYOUT_SHARE * (self.search_deadline - time.monotonic())
        shares = {}
        for source in self.check_seconds:
            if not source.layouts_to_try:
                continue
            latency = source.runs * sum(source.times().values())
            building = _BUILD_SECONDS * len(source.choices)
            least = _read_seconds(source) + building + 6 * _load_seconds(source, latency) + 16 * latency
            if least <= allowance:
                shares[source] = min(allowance, 3 * least + _LAYOUT_TRIAL_SECONDS)
                allowance -= shares[source]
        return shares

    def _check_needs(self, source: TunedSource, latency: float, timing: float) -> tuple[float, float]:
        """Return the seconds that a check needs at least, and those that it can use.

        At the least it loads three plans (exact, old and new), and times two of them twice. `latency` is the
        time of all the requests that are timed.
        """
        load = _load_seconds(source, latency)
        building = _CHECK_BUILD_SECONDS * len(source.choices) + self._driver_seconds(source)
        least = _read_seconds(source) + building + 3 * load + 4 * latency
        if source in self.verifying_seconds:  # the exact, the old and two new plans run them; float32 is timed
            least += 4 * self.verifying_seconds[source] + load + 4 * latency
        more_loads = 4 if source.joint_catalog.entries else 2
        timing = min(timing, 0.3 + 200 * latency, _MOST_TIMING_SECONDS)
        return least, least + more_loads * load + 8 * latency + timing

    def _driver_seconds(self, source: TunedSource) -> float:
        return self._back_end.load_seconds * len(source.choices.keys() - self.loaded)


def _read_seconds(source: TunedSource) -> float:
    """A run's only model stays in memory. Each of several is read again."""
    info = source.info
    return info.read_seconds if info.options and info.options.shapes_are_shared else 0


def _load_seconds(source: TunedSource, latency: float) -> float:
    weight_bytes = max((entry.traits.weight_bytes for entry in source.catalog), default=0)
    return _LOAD_SECONDS + latency + _PACK_SECONDS * weight_bytes
