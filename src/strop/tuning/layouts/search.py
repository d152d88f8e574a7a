"""Choose a model's layouts by timing it in each.

Layouts are compared inside the running model, in turns, so conversions and the cache are part of every figure.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import UNCHECKED_ERROR, Space, default_schedule, needs_trial
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.graph.catalog import Catalog, Entry
from strop.graph.kernels import KernelGraph
from strop.graph.layout.sites import Layout
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.labs.lab import Lab
from strop.measure.model_timer import open_timer
from strop.measure.work.models import Request
from strop.templates import Schedule, Workload
from strop.tuning.comparing import gains_by_variant
from strop.tuning.layouts.mixing import TimedLayouts, by_site, conversion_seconds, mixed
from strop.tuning.variant_search import VariantSearch

_CLEAR_GAIN = 0.985  # by which other layouts must win
_JOINT_GAIN = 0.97  # by which a joint kernel must beat its members alone, to take part
_FIRST_TIMING_SHARE = 0.2  # of the time left, for timing all candidates...
_FINAL_TIMING_SHARE = 0.5  # ...and then for the best of them and their mixture


class BetterLayouts(NamedTuple):
    plan: Plan
    gain: float  # the model's time before this run, over its time with `plan`
    gains: dict[Variant, float]  # the same for each variant of `plan`


class LayoutSearch:
    def __init__(
        self,
        model: Prepared,
        baseline: Plan,
        candidates: Sequence[Mapping[str, Layout]],
        searches: Mapping[Variant, VariantSearch],
        options: Options,
        error_limit: float,
    ) -> None:
        """`baseline` is the plan from before this run, in the current layouts.

        A winner takes its place before any check. So each kernel keeps to the error of its baseline, or else to what
        is safe unchecked and within `error_limit`.
        """
        self._model = model
        self._baseline = baseline
        self._candidates = [(layouts, model.laid_out(layouts)) for layouts in candidates]
        self._searches = searches
        self._options = options
        self._safe_error = min(error_limit, UNCHECKED_ERROR)
        self._baseline_variants = {kernel.name: kernel.variant for kernel in baseline.graph.kernels}

    def variants_to_try(self) -> list[Entry]:
        """Return the new variants that need some trials before they can compete.

        Only those with automatic schedules do. A template does well with what the same kernel has found so far.
        """
        automatic = back_end_of(self._options.target).automatic_template
        entries = [entry for _, graph in self._candidates for entry in Catalog.of(self._model.name, graph)]
        new = [e for e in entries if e.variant not in self._baseline.schedules and needs_trial(e.variant)]
        return [e for e in new if automatic in Space(self._options.workload(e.variant, e.traits)).choices]

    def run(self, lab: Lab, requests: Sequence[Request], deadline: float) -> BetterLayouts | None:
        """Return None if the current layouts stay."""
        current = self._best_plan(self._baseline.layouts, self._baseline.graph)
        plans = [current, *(self._best_plan(layouts, graph) for layouts, graph in self._candidates)]
        times = self._time(plans, lab, requests, _FIRST_TIMING_SHARE * (deadline - time.monotonic()))

        fastest = plans[int(np.argmin([kernels.sum() for kernels in times]))]
        finalists = [] if fastest is current else [fastest]
        mixture = self._mixture(plans, times)
        if mixture not in (current.layouts, fastest.layouts):
            finalists.append(self._best_plan(mixture, self._model.laid_out(mixture)))
        if not finalists:
            return None

        seconds = _FINAL_TIMING_SHARE * (deadline - time.monotonic())
        current_times, baseline_times, *times = self._time(
            [current, self._baseline, *finalists], lab, requests, seconds
        )
        winner_times, winner = min(zip(times, finalists), key=lambda pair: pair[0].sum())
        if winner_times.sum() > _CLEAR_GAIN * min(current_times.sum(), baseline_times.sum()):
            return None
        gains = gains_by_variant(self._baseline.graph, baseline_times, winner.graph, winner_times)
        return BetterLayouts(winner, float(baseline_times.sum() / winner_times.sum()), gains)

    def _mixture(self, plans: Sequence[Plan], times: Sequence[Array]) -> dict[str, Layout]:
        """`plans[0]` is in the current layouts."""
        sites = list(self._model.open_sites)
        timed = [TimedLayouts(p.layouts, by_site(p.graph, kernels.tolist(), sites)) for p, kernels in zip(plans, times)]
        tied = set()
        for joint in plans[0].graph.joints:
            if joint.kernel.variant in plans[0].schedules:
                members = [kernel.name for kernel in plans[0].graph.kernels[joint.members] if kernel.name in sites]
                tied.update(members[1:])
        return mixed(timed, conversion_seconds(self._model, self._options), tied)

    def _time(self, plans: Sequence[Plan], lab: Lab, requests: Sequence[Request], seconds: float) -> list[Array]:
        """Return each plan's seconds by kernel, with every round scaled to the usual speed of the first plan."""
        with open_timer(lab, self._model, requests, self._options) as timer:
            timer.load(plans)
            times = timer.time(plans, time.monotonic() + seconds)
        first_totals = times[0].sum(1)
        scaled = []
        for rounds in times:
            total = np.median(rounds.sum(1) / first_totals) * np.median(first_totals)
            kernels = np.median(rounds, axis=0) + 1e-12
            scaled.append(kernels * total / kernels.sum())
        return scaled

    def _best_plan(self, layouts: Mapping[str, Layout], graph: KernelGraph) -> Plan:
        """Return the best schedules that are known for the model in these layouts."""
        schedules = {}
        for workload, (kernel, *_) in zip(self._options.workloads(graph), graph.variants().values()):
            schedules[workload.variant] = self._best_schedule(workload, kernel.name, layouts.get(kernel.name))
        for variant, (joint, *_) in graph.joint_variants().items():
            leader = self._leader(variant, self._safe_error)
            apart = sum(self._leader_seconds(kernel.variant) for kernel in graph.kernels[joint.members])
            is_faster = self._leader_seconds(variant) < _JOINT_GAIN * apart
            if leader and (is_faster or variant in self._baseline.schedules):
                schedules[variant] = leader
        return Plan(layouts, graph, schedules)

    def _best_schedule(self, workload: Workload, kernel_name: str, layout: Layout | None) -> Schedule:
        """Return the variant's leader. Failing that, borrow the leader of the same kernel in its current layout."""
        variant = workload.variant
        current = self._baseline_variants.get(kernel_name)
        baseline = self._baseline.schedules[current] if current and current.task == variant.task else None
        error_limit = self._safe_error
        if baseline and not baseline.is_exact:
            error_limit = max(error_limit, baseline.error(workload.usual))
        own = self._leader(variant, error_limit) or self._baseline.schedules.get(variant)
        if own:
            return own
        if current and baseline and layout != "planar":
            borrowed = self._leader(current, error_limit)
            if borrowed and borrowed.has_good_estimates() and Space(workload).allows(borrowed):
                return borrowed
        default = default_schedule(workload, self._options.exact)
        return default if default.is_within(workload, error_limit) else default_schedule(workload, exact=True)

    def _leader(self, variant: Variant, error_limit: float) -> Schedule | None:
        search = self._searches.get(variant)
        if search is None:
            return None
        return next((s for s in search.standings if s.is_within(search.workload, error_limit)), None)

    def _leader_seconds(self, variant: Variant) -> float:
        return self._searches[variant].leader_seconds if variant in self._searches else 0
