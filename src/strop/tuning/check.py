"""The last stage of tuning: run the whole model, to see that its new schedules are accurate and really faster.

1. Run it with exact algorithms, for reference, and then with its old plan.
2. Give each variant its fastest trial. While the outputs are too far from the reference, allow less error.
3. Time those leaders in turns with the old schedules, the runners-up and the joint kernels. Keep the best of each.
4. Time the result in turns with the old plan, which stays unless it is slower or too inexact.
"""

import math
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.codegen.space import UNCHECKED_ERROR
from strop.compiler.choice import choose
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.model_timer import ModelTimer
from strop.measure.work.models import LEAST_ROUNDS
from strop.records import RecordStore
from strop.templates import Schedule
from strop.tuning.accuracy import AccuracyRule, DefaultAccuracy
from strop.tuning.noise import clear_ratio
from strop.tuning.requests import usual_runs
from strop.tuning.variant_search import VariantSearch

_RUNNERS_UP = 2
_CLOSE = 1.12  # how much slower alone a schedule may be, and still win inside the model
_CLOSE_RIVAL = 1.25  # the same for another template, since a busy machine slows two algorithms unequally
_CLEAR_GAIN = 0.985  # by which it must win there
_LEAST_QUIET_ROUNDS = 8  # with fewer, chance would matter more than the disturbances
_MIXING_SHARE = 0.65  # of the time for timing, which goes to step 3


@dataclass(frozen=True)
class CheckResult:
    plan: Plan
    before: dict[Variant, float]  # seconds over all uses
    after: dict[Variant, float]
    error: float  # against exact algorithms
    error_limit: float  # that schedules had to keep to
    requests_before: Sequence[float] = ()  # the seconds of each request that was timed
    requests_after: Sequence[float] = ()

    @property
    def backed_off(self) -> bool:
        return self.error_limit < math.inf


class ModelCheck:
    def __init__(
        self,
        timer: ModelTimer,
        old: Plan,
        searches: Mapping[Variant, VariantSearch],
        options: Options,
        store: RecordStore,
        unseen: Container[Variant] = (),
        is_quantized: bool = False,
        accuracy: AccuracyRule | None = None,
    ) -> None:
        """Only the variants of `searches` may get a new schedule. This does step 1, unless `accuracy` has done it.

        The `unseen` ones lie in branches that the timer's requests do not take, so their error cannot be measured.
        Nor can any in a model that `is_quantized`: one rounding that falls the other way changes its outputs by
        percents, even between exact schedules. Those variants keep to the error that an untuned model has.
        """
        self._timer = timer
        self._old = old
        self._options = options
        self._store = store
        self._workloads = {workload.variant: workload for workload in options.workloads(old.graph)}
        self._usual_runs = usual_runs(old.graph)
        # Each variant's schedules with their seconds alone, the leader first. A history may be slow to read again.
        self._ranked: dict[Variant, dict[Schedule, float]] = {}
        for variant in (*self._workloads, *old.graph.joint_variants()):
            standings = searches[variant].standings if variant in searches else {}
            if variant in self._workloads and (is_quantized or variant in unseen):
                workload = self._workloads[variant]
                standings = {s: standing for s, standing in standings.items() if s.is_within(workload, UNCHECKED_ERROR)}
            self._ranked[variant] = {schedule: standing.seconds for schedule, standing in standings.items()}

        self._accuracy = accuracy or DefaultAccuracy(timer, old, self._exact_plan(), is_quantized)
        self._old_is_accurate = self._accuracy.old_fits
        self._load_seconds = self._accuracy.load_seconds

    def run(self, error_limit: float, deadline: float) -> CheckResult:
        """Do steps 2 to 4. No new schedule may have more error than `error_limit`."""
        leaders, error_limit = self._accurate_leaders(error_limit)
        new = self._best_of_each(leaders, error_limit, deadline)

        old_times, new_times = self._timer.time([self._old, new], deadline)
        before, after = self._compare(new, old_times, new_times)
        is_faster = _is_faster(new_times, old_times) and sum(after.values()) <= sum(before.values())
        if self._old_is_accurate and not is_faster:
            new = self._old
            after = before
        by_request = [self._timer.request_seconds(plan) for plan in (self._old, new)]
        return CheckResult(new, before, after, self._accuracy.error(new), error_limit, *by_request)

    def _exact_plan(self) -> Plan:
        exact = {v: self._contenders(v, 0)[0] for v in self._workloads if not self._old.schedules[v].is_exact}
        return self._old.without_joints().with_schedules(exact)

    def _contenders(self, variant: Variant, error_limit: float) -> list[Schedule]:
        """Return the variant's leader among the schedules within the limit, and then its runners-up."""
        workload = self._workloads[variant]
        seconds = {s: time for s, time in self._ranked[variant].items() if s.is_within(workload, error_limit)}
        if not seconds:
            old = self._old.schedules[variant]
            if old.is_within(workload, error_limit):
                return [old]
            return [choose(workload, replace(self._options, exact=True), self._store).schedule]
        return contenders(seconds)

    def _proven_error(self, variant: Variant) -> float:
        """Return the error that a variant's schedule may have under any limit, as the old plan was accurate with it."""
        old = self._old.schedules[variant]
        return old.error(self._workloads[variant].usual) if self._old_is_accurate and not old.is_exact else 0

    def _ranked_plan(self, rank: int, error_limit: float) -> Plan:
        """Give each variant its leader (rank 0), or a runner-up if it has that many. No kernels are joined."""
        schedules = {}
        for variant in self._workloads:
            contenders = self._contenders(variant, max(error_limit, self._proven_error(variant)))
            schedules[variant] = contenders[min(rank, len(contenders) - 1)]
        return self._old.without_joints().with_schedules(schedules)

    def _accurate_leaders(self, error_limit: float) -> tuple[Plan, float]:
        """Step 2. Return the plan, and the limit that it keeps to."""
        while True:
            plan = self._ranked_plan(0, error_limit)
            if self._accuracy.fits(plan):
                return plan, error_limit
            # A schedule that is within any limit has no accuracy to give back.
            loose = {v: s for v, s in plan.schedules.items() if not s.is_within(self._workloads[v], 0)}
            errors = {variant: schedule.error(self._workloads[variant].usual) for variant, schedule in loose.items()}
            unproven = [error for variant, error in errors.items() if error > self._proven_error(variant)]
            if not unproven:
                return self._old.without_joints() if self._old_is_accurate else plan, error_limit
            error_limit = max(unproven) / 2

    def _best_of_each(self, leaders: Plan, error_limit: float, deadline: float) -> Plan:
        """Step 3, as far as the time reaches. Without it, the leaders keep the old plan's joint kernels."""
        untimed = leaders.with_schedules(self._old.joints)
        joints = {v: next(iter(self._ranked[v])) for v in leaders.graph.joint_variants() if self._ranked[v]}
        joined = untimed.with_schedules(joints)

        wanted = [self._old.without_joints()] if self._old_is_accurate else []
        wanted += [joined, *(self._ranked_plan(rank, error_limit) for rank in range(1, _RUNNERS_UP + 1))]
        plans = [leaders]
        for plan in wanted:
            if plan not in plans and self._has_time_for([*plans, plan], deadline):
                plans.append(plan)
        if len(plans) == 1:
            return untimed
        self._timer.load(plans)
        seconds = _MIXING_SHARE * (deadline - time.monotonic() - self._load_seconds)
        times = quiet_rounds(self._timer.time(plans, time.monotonic() + seconds))

        apart = [(plan, rounds) for plan, rounds in zip(plans, times) if not plan.joints]
        mixed, mixed_times = _mix(apart)
        if joined.joints and joined in plans:
            mixed = mixed.with_schedules(_faster_joints(joined, times[plans.index(joined)], mixed_times))
        else:
            mixed = mixed.with_schedules(self._old.joints)
        return mixed if self._accuracy.fits(mixed, keep=[untimed]) else untimed

    def _has_time_for(self, plans: Sequence[Plan], deadline: float) -> bool:
        """Return whether these plans can be loaded and timed, and then their mixture, beside the old plan."""
        loads = sum(plan != self._old for plan in plans)  # the leaders are loaded, but the mixture is not
        runs = LEAST_ROUNDS * (len(plans) + 2)
        graph = self._old.graph
        latency = sum(graph.calls(k) * next(iter(self._ranked[k.variant].values()), 0) for k in graph.kernels)
        run_seconds = min(self._usual_runs * latency, self._load_seconds)
        return loads * self._load_seconds + runs * run_seconds < deadline - time.monotonic()

    def _compare(
        self, new: Plan, old_times: Array, new_times: Array
    ) -> tuple[dict[Variant, float], dict[Variant, float]]:
        """Return each variant's seconds before and after. Only new code that is clearly different has a new time."""
        old = self._old
        changed = {variant for variant in self._workloads if old.schedules[variant] != new.schedules[variant]}
        for joint in old.graph.joints:
            if old.schedules.get(joint.kernel.variant) != new.schedules.get(joint.kernel.variant):
                changed.update(kernel.variant for kernel in old.graph.kernels[joint.members])
        was = by_variant(old.graph, old_times)
        now = by_variant(old.graph, new_times)
        before = {variant: float(np.median(rounds)) for variant, rounds in was.items()}
        after = before | {variant: before[variant] * clear_ratio(now[variant], was[variant]) for variant in changed}
        return before, after


def contenders(seconds: Mapping[Schedule, float]) -> list[Schedule]:
    """Return the leader, which is the first of `seconds`, and the schedules that might beat it inside the model.

    The best of each other template comes first, since the next fastest are mostly the leader with one knob changed.
    """
    leader, *others = seconds
    others.sort(key=seconds.__getitem__)
    best_of_template = {leader.template: leader}
    for schedule in others:
        best_of_template.setdefault(schedule.template, schedule)
    rivals = [best for best in best_of_template.values() if seconds[best] <= _CLOSE_RIVAL * seconds[leader]]
    close = [schedule for schedule in others if seconds[schedule] <= _CLOSE * seconds[leader]]
    return list(dict.fromkeys([leader, *rivals, *close]))[: 1 + _RUNNERS_UP]


def quiet_rounds(times: Sequence[Array]) -> list[Array]:
    """From each plan's seconds by round and kernel, keep the half of the rounds that other programs disturbed least."""
    totals = sum(rounds.sum(1) for rounds in times)
    count = max(len(times[0]) // 2, _LEAST_QUIET_ROUNDS)
    quietest = np.argsort(totals)[:count]
    return [rounds[quietest] for rounds in times]


def by_variant(graph: KernelGraph, times: Array) -> dict[Variant, Array]:
    """From seconds by round and kernel, return each variant's seconds by round."""
    sums: dict[Variant, Array] = {}
    for number, kernel in enumerate(graph.kernels):
        sums[kernel.variant] = sums.get(kernel.variant, 0) + times[:, number]
    return sums


def _is_faster(new_times: Array, old_times: Array) -> bool:
    return bool(np.median(new_times.sum(1) / old_times.sum(1)) < 1)


def _ratio(new: Array, old: Array) -> float:
    """Return the usual ratio of two times over the rounds. A kernel may be too short for the clock."""
    return float(np.median((new + 1e-9) / (old + 1e-9)))


def _mix(timed: Sequence[tuple[Plan, Array]]) -> tuple[Plan, Array]:
    """Give each variant the first plan's schedule, unless another plan's is clearly faster.

    Each plan comes with its seconds by round and kernel, and so does the mixture.
    """
    first, _ = timed[0]
    sums = [by_variant(first.graph, times) for _, times in timed]
    winners = {}
    for variant, first_sums in sums[0].items():
        ratios = [_CLEAR_GAIN] * len(timed)
        for number, (plan, _) in enumerate(timed):
            if plan.schedules[variant] != first.schedules[variant]:
                ratios[number] = _ratio(sums[number][variant], first_sums)
        winners[variant] = timed[int(np.argmin(ratios))]
    schedules = {variant: plan.schedules[variant] for variant, (plan, _) in winners.items()}
    columns = [winners[kernel.variant][1][:, number] for number, kernel in enumerate(first.graph.kernels)]
    return first.with_schedules(schedules), np.transpose(columns)


def _faster_joints(joined: Plan, joined_times: Array, apart_times: Array) -> dict[Variant, Schedule]:
    """Return the joint kernels of a plan that are clearly faster than their members."""
    faster = {}
    for variant, schedule in joined.joints.items():
        kernels = np.r_[tuple(joint.members for joint in joined.graph.joint_variants()[variant])]
        if _ratio(joined_times[:, kernels].sum(1), apart_times[:, kernels].sum(1)) < _CLEAR_GAIN:
            faster[variant] = schedule
    return faster
