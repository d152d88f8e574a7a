"""The last stage of tuning: try the leaders inside the whole model, check its accuracy, and store the plan."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from strop.compiler.accuracy import BUDGET, relative_error
from strop.compiler.build import BuiltKernel, generator_digest
from strop.compiler.link import Plan
from strop.compiler.plan import choose
from strop.compiler.prepare import Options, Prepared
from strop.errors import StropError
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure import models
from strop.measure.local import LocalDevice
from strop.measure.process import CallFailed
from strop.records import Store, StoredPlan
from strop.schedules import Schedule, default_schedule
from strop.schedules.cost import CYCLES_PER_SECOND
from strop.tuning.campaign import Campaign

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
    def __init__(
        self, model: Prepared, feeds: Mapping[str, Array], options: Options, device: LocalDevice, store: Store
    ) -> None:
        self.model, self.feeds, self.options, self.device, self.store = model, feeds, options, device, store
        self.workloads = {workload.variant: workload for workload in model.workloads(options)}
        self.campaigns: Mapping[Variant, Campaign] = {}
        estimates = (
            default_schedule(w, options.exact).estimate(w) * len(uses)
            for w, uses in zip(self.workloads.values(), model.graph.variants().values())
        )
        self._patience = 300 + 500 * sum(estimates) / CYCLES_PER_SECOND
        self._built: dict[tuple[Variant, Schedule], BuiltKernel] = {}
        self._loaded: dict[str, tuple[Plan, list[Array]]] = {}

    @contextmanager
    def _opened(self) -> Iterator[None]:
        worker, options = self.device.timekeeper, self.options
        try:
            worker.call(
                self._patience, models.open_model, self.model.graph, self.feeds, options.target, options.threads
            )
            yield
            worker.call(self._patience, models.close_model)
        except CallFailed as failure:
            raise StropError(f"{self.model.name} could not be run as a whole: {failure}.") from None

    def profile(self, plans: Sequence[Plan], seconds: float) -> Array:
        """The seconds that the running model spends, by plan, round and variant."""
        names: list[str] = []
        with self._opened():
            for plan in plans:
                names.append(self._load(plan, keep=names))
            times = self._by_variant(self._time(names, seconds))
        return times[[list(dict.fromkeys(names)).index(name) for name in names]]

    def run(self, before: Plan, campaigns: Mapping[Variant, Campaign], limit: float, deadline: float) -> Checked:
        """Only the variants of `campaigns` may gain a new schedule, and none may have more error than `limit`."""
        self.campaigns = campaigns
        with self._opened():
            return self._run(before, limit, deadline)

    def _run(self, earlier: Plan, limit: float, deadline: float) -> Checked:
        started, before = time.monotonic(), {variant: earlier[variant] for variant in self.workloads}
        exact = {v: s if s.is_exact else self._contenders(v, s, 0)[0] for v, s in before.items()}
        name = self._load(exact, keep=())
        reference = self._loaded[name][1]
        load_seconds = time.monotonic() - started

        def error_of(name: str) -> float:
            return relative_error(self._loaded[name][1], reference)

        old = self._load(before, keep=[name] if exact == before else ())
        while True:
            contenders = {variant: self._contenders(variant, schedule, limit) for variant, schedule in before.items()}
            best = self._load({variant: ranked[0] for variant, ranked in contenders.items()}, keep=[old])
            inexact = [s.error(self.workloads[v]) for v, s in self._loaded[best][0].items() if not s.is_exact]
            if error_of(best) <= _ALLOWED_ERROR or not inexact:
                break
            limit = max(inexact) / 2

        names = list(dict.fromkeys([best, old] if error_of(old) <= _ALLOWED_ERROR else [best]))
        for rank in range(1, _CONTENDERS):
            if deadline - time.monotonic() > 4 * load_seconds:
                plan = {variant: ranked[min(rank, len(ranked) - 1)] for variant, ranked in contenders.items()}
                names = list(dict.fromkeys([*names, self._load(plan, keep=[*names, old])]))
        joints = {variant: schedule for variant, schedule in earlier.items() if variant not in before}
        contending = joints | {
            variant: next(iter(self.campaigns[variant].standings))
            for variant in self.model.graph.joint_variants()
            if variant in self.campaigns and self.campaigns[variant].standings
        }
        if deadline - time.monotonic() > 2 * load_seconds and len(names) > 1:
            share = 0.4 if contending else 0.65
            mixed = self._best_of_each(names, share * (deadline - time.monotonic() - load_seconds))
            candidate = self._load(mixed, keep=[best, old])
            best = candidate if error_of(candidate) <= _ALLOWED_ERROR else best

        if contending and deadline - time.monotonic() > 2 * load_seconds:
            joined = self._load({**self._loaded[best][0], **contending}, keep=[best, old])
            faster = self._faster_joints(best, joined, 0.4 * (deadline - time.monotonic() - load_seconds))
            joints = {variant: contending[variant] for variant in faster}
        best = self._load({**self._loaded[best][0], **joints}, keep=[best, old])
        old = self._load(earlier, keep=[old, best])

        old_times, new_times = self._time([old, best], deadline - time.monotonic())[[0, -1]]
        if self._is_no_faster(new_times, old_times) and error_of(old) <= _ALLOWED_ERROR:
            best, new_times = old, old_times
        before_s = float(np.median(old_times.sum(1)))
        after_s = before_s * float(np.median(new_times.sum(1) / old_times.sum(1)))
        final = self._loaded[best][0]
        self._store(final, after_s, limit)
        shares = zip(
            ((v, final[v]) for v in self.workloads), self._by_variant(old_times).T, self._by_variant(new_times).T
        )
        kernels = {v: (s, float(np.median(old)), float(np.median(new))) for (v, s), old, new in shares}
        return Checked(before_s, after_s, error_of(best), limit < math.inf, kernels)

    def _is_no_faster(self, new: Array, old: Array) -> bool:
        return bool(np.median(new.sum(1) / old.sum(1)) >= 1)

    def _contenders(self, variant: Variant, previous: Schedule, error_limit: float) -> list[Schedule]:
        workload, standings = (
            self.workloads[variant],
            self.campaigns[variant].standings if variant in self.campaigns else {},
        )
        allowed = [(s, standing.seconds) for s, standing in standings.items() if s.is_within(workload, error_limit)]
        if not allowed:
            is_allowed = previous.is_within(workload, error_limit)
            return [
                previous if is_allowed else choose(workload, replace(self.options, exact=True), self.store).schedule
            ]
        return [schedule for schedule, seconds in allowed[:_CONTENDERS] if seconds <= _CLOSE * allowed[0][1]]

    def _load(self, plan: Plan, keep: Sequence[str]) -> str:
        """Load a plan unless it is among those to keep, drop all others, and return its name."""
        if same := [name for name in keep if self._loaded[name][0] == plan]:
            return same[0]
        name, built = f"plan{time.monotonic_ns()}", self.device.built(plan, self._built)
        outputs = self.device.timekeeper.call(self._patience, models.load_plan, name, plan, built, keep)
        self._loaded = {kept: self._loaded[kept] for kept in keep} | {name: (plan, outputs)}
        return name

    def _time(self, names: Sequence[str], seconds: float) -> Array:
        return self.device.timekeeper.call(
            seconds + self._patience, models.time_plans, list(dict.fromkeys(names)), seconds
        )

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
        return {v: self._loaded[names[winner]][0][v] for v, winner in zip(self.workloads, ratios.argmin(0))}

    def _faster_joints(self, apart: str, joined: str, seconds: float) -> list[Variant]:
        times, faster = self._time([apart, joined], seconds), []
        for variant, joints in self.model.graph.joint_variants().items():
            alone, together = np.sum([times[..., joint.members].sum(-1) for joint in joints], axis=0)
            if variant in self._loaded[joined][0] and np.median(together / alone) < _CLEAR_GAIN:
                faster.append(variant)
        return faster

    def _store(self, plan: Plan, seconds: float, error_limit: float) -> None:
        kernels = {v.id: (schedule.to_json(), self._built[v, schedule].digest) for v, schedule in plan.items()}
        identity = self.model.key, self.options.exact, self.options.device
        self.store.add_plan(
            StoredPlan(*identity, time.time(), seconds, min(error_limit, 1), kernels, generator_digest())
        )
