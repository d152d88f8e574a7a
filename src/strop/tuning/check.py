"""The last stage of tuning: try the leaders inside the whole model, check its accuracy, and store the plan."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import msgspec
import numpy as np

from strop.compiler.accuracy import BUDGET, relative_error
from strop.compiler.build import generator_digest
from strop.compiler.link import Plan
from strop.compiler.plan import choose
from strop.compiler.prepare import Prepared
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.work import models
from strop.records import Store, StoredPlan
from strop.templates import Schedule
from strop.tuning.campaign import Campaign
from strop.tuning.noise import clear_ratio
from strop.tuning.rehearsal import Rehearsal

_CONTENDERS = 3
_CLOSE = 1.12  # how much slower alone a schedule may be, and still win inside the model
_CLEAR_GAIN = 0.985  # by which a runner-up must win there
_ALLOWED_ERROR = BUDGET / 2  # other inputs than those checked may fare worse


@dataclass(frozen=True)
class Checked:
    before_s: float
    after_s: float
    error: float  # against exact algorithms
    backed_off: bool
    kernels: dict[Variant, tuple[Schedule, float, float]]  # the schedule; seconds before and after, over all uses


class ModelCheck:
    def __init__(self, model: Prepared, rehearsal: Rehearsal, store: Store) -> None:
        self.model, self.rehearsal, self.options, self.store = model, rehearsal, rehearsal.options, store
        self.workloads = {workload.variant: workload for workload in model.workloads(self.options)}
        self.campaigns: Mapping[Variant, Campaign] = {}
        self._ranked: dict[Variant, dict[Schedule, float]] = {}  # seconds alone; a ledger may be slow to read again

    def profile(self, plans: Sequence[Plan], seconds: float) -> Array:
        """The seconds that the running model spends, by plan, round and variant."""
        names: list[str] = []
        with self.rehearsal.of(self.model):
            for plan in plans:
                names.append(self.rehearsal.load(plan, keep=names))
            return self._by_variant(self._time(names, seconds))

    def run(self, before: Plan, campaigns: Mapping[Variant, Campaign], limit: float, deadline: float) -> Checked:
        """Only the variants of `campaigns` may gain a new schedule, and none may have more error than `limit`."""
        self.campaigns = campaigns
        for variant in (*self.workloads, *self.model.graph.joint_variants()):
            standings = campaigns[variant].standings if variant in campaigns else {}
            self._ranked[variant] = {schedule: standing.seconds for schedule, standing in standings.items()}
        with self.rehearsal.of(self.model):
            return self._run(before, limit, deadline)

    def _run(self, earlier: Plan, limit: float, deadline: float) -> Checked:
        started, before = time.monotonic(), {variant: earlier[variant] for variant in self.workloads}
        exact = {v: s if s.is_exact else self._contenders(v, s, 0)[0] for v, s in before.items()}
        name = self.rehearsal.load(exact, keep=())
        reference = self.rehearsal.loaded[name].outputs
        load_seconds = time.monotonic() - started

        def affords(loads: int, plans: int) -> bool:
            """Loading and timing that many plans, before the last two are timed. A slow model's runs are the cost."""
            runs = models.LEAST_ROUNDS * (plans + 2)
            return deadline - time.monotonic() > loads * load_seconds + runs * min(self._latency, load_seconds)

        def error_of(name: str) -> float:
            return relative_error(self.rehearsal.loaded[name].outputs, reference)

        old = self.rehearsal.load(before, keep=[name] if exact == before else ())
        while True:
            contenders = {variant: self._contenders(variant, schedule, limit) for variant, schedule in before.items()}
            best = self.rehearsal.load({variant: ranked[0] for variant, ranked in contenders.items()}, keep=[old])
            inexact = [s.error(self.workloads[v]) for v, s in self._plan(best).items() if not s.is_exact]
            if error_of(best) <= _ALLOWED_ERROR or not inexact:
                break
            limit = max(inexact) / 2

        names = list(dict.fromkeys([best, old] if error_of(old) <= _ALLOWED_ERROR else [best]))
        for rank in range(1, _CONTENDERS):
            if affords(4, len(names) + 1):
                plan = {variant: ranked[min(rank, len(ranked) - 1)] for variant, ranked in contenders.items()}
                names = list(dict.fromkeys([*names, self.rehearsal.load(plan, keep=[*names, old])]))
        joints = {variant: schedule for variant, schedule in earlier.items() if variant not in before}
        contending = joints | {
            variant: next(iter(self._ranked[variant]))
            for variant in self.model.graph.joint_variants()
            if self._ranked[variant]
        }
        if len(names) > 1 and affords(2, len(names)):
            share = 0.4 if contending else 0.65
            mixed = self._best_of_each(names, share * (deadline - time.monotonic() - load_seconds))
            candidate = self.rehearsal.load(mixed, keep=[best, old])
            best = candidate if error_of(candidate) <= _ALLOWED_ERROR else best

        if contending and affords(2, 2):
            joined = self.rehearsal.load({**self._plan(best), **contending}, keep=[best, old])
            faster = self._faster_joints(best, joined, 0.4 * (deadline - time.monotonic() - load_seconds))
            joints = {variant: contending[variant] for variant in faster}
        best = self.rehearsal.load({**self._plan(best), **joints}, keep=[best, old])
        old = self.rehearsal.load(earlier, keep=[old, best])

        old_times, new_times = self._time([old, best], deadline - time.monotonic())
        if self._is_no_faster(new_times, old_times) and error_of(old) <= _ALLOWED_ERROR:
            best, new_times = old, old_times
        kernels = self._compare(earlier, self._plan(best), old_times, new_times)
        if sum(after - before for _, before, after in kernels.values()) > 0 and error_of(old) <= _ALLOWED_ERROR:
            best, kernels = old, self._compare(earlier, earlier, old_times, old_times)
        before_s = sum(before for _, before, _ in kernels.values())
        after_s = sum(after for _, _, after in kernels.values())
        self._store(self._plan(best), after_s, limit)
        return Checked(before_s, after_s, error_of(best), limit < math.inf, kernels)

    def _compare(
        self, old: Plan, new: Plan, old_times: Array, new_times: Array
    ) -> dict[Variant, tuple[Schedule, float, float]]:
        """Each variant's new schedule, and its seconds before and after. Only new code can have a new time."""
        changed = {variant for variant in self.workloads if old[variant] != new[variant]}
        for variant, joints in self.model.graph.joint_variants().items():
            if old.get(variant) != new.get(variant):
                changed |= {kernel.variant for joint in joints for kernel in self.model.graph.kernels[joint.members]}
        kernels = {}
        for variant, was, now in zip(self.workloads, self._by_variant(old_times).T, self._by_variant(new_times).T):
            before = float(np.median(was))
            ratio = clear_ratio(now, was) if variant in changed else 1.0
            kernels[variant] = new[variant], before, before * ratio
        return kernels

    @property
    def _latency(self) -> float:
        """Of the kernels that have been timed alone."""
        kernels = (self.campaigns.get(kernel.variant) for kernel in self.model.graph.kernels)
        return sum(campaign.summary.seconds or 0 for campaign in kernels if campaign)

    def _is_no_faster(self, new: Array, old: Array) -> bool:
        return bool(np.median(new.sum(1) / old.sum(1)) >= 1)

    def _contenders(self, variant: Variant, previous: Schedule, error_limit: float) -> list[Schedule]:
        workload = self.workloads[variant]
        within = ((s, seconds) for s, seconds in self._ranked[variant].items() if s.is_within(workload, error_limit))
        allowed = list(islice(within, _CONTENDERS))
        if not allowed:
            is_allowed = previous.is_within(workload, error_limit)
            return [
                previous if is_allowed else choose(workload, replace(self.options, exact=True), self.store).schedule
            ]
        return [schedule for schedule, seconds in allowed if seconds <= _CLOSE * allowed[0][1]]

    def _plan(self, name: str) -> Plan:
        return self.rehearsal.loaded[name].plan

    def _time(self, names: Sequence[str], seconds: float) -> Array:
        return np.array(self.rehearsal.time(names, seconds))

    def _by_variant(self, times: Array) -> Array:
        """Sum the last axis, which is of kernels, for each variant."""
        position = {variant: number for number, variant in enumerate(self.workloads)}
        sums = np.zeros((*times.shape[:-1], len(position)))
        for number, kernel in enumerate(self.model.graph.kernels):
            sums[..., position[kernel.variant]] += times[..., number]
        return sums

    def _best_of_each(self, names: Sequence[str], seconds: float) -> Plan:
        """For each variant, the schedule of the first plan, unless another plan's is clearly faster."""
        times = self._by_variant(self._time(names, seconds)) + 1e-9
        ratios = np.median(times / times[0], axis=1)
        ratios[0] = _CLEAR_GAIN
        return {v: self._plan(names[winner])[v] for v, winner in zip(self.workloads, ratios.argmin(0))}

    def _faster_joints(self, apart: str, joined: str, seconds: float) -> list[Variant]:
        times, faster = self._time([apart, joined], seconds), []
        for variant, joints in self.model.graph.joint_variants().items():
            alone, together = np.sum([times[..., joint.members].sum(-1) for joint in joints], axis=0)
            if variant in self._plan(joined) and np.median(together / alone) < _CLEAR_GAIN:
                faster.append(variant)
        return faster

    def _store(self, plan: Plan, seconds: float, error_limit: float) -> None:
        kernels = {v.id: (schedule.to_json(), self.rehearsal.built[v, schedule].digest) for v, schedule in plan.items()}
        sites = enumerate(self.model.open_sites)
        layouts = {str(number): str(self.model.layouts[site]) for number, site in sites if site in self.model.layouts}
        identity = self.model.key, self.options.exact, self.options.device
        stored = StoredPlan(*identity, time.time(), seconds, min(error_limit, 1), kernels, generator_digest(), layouts)
        self.store.add_plan(
            msgspec.structs.replace(stored, structure=self.model.structure, pipeline=self.options.recipe.flags)
        )
