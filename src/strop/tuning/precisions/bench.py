"""Run a model in any mixture of precisions, on the samples and against exact float32."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from strop.compiler.accuracy import erratic_margin, relative_error
from strop.compiler.choice import choose
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.errors import StropError
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.model_timer import ModelTimer
from strop.measure.process import Crashed, Raised
from strop.measure.work.models import Answer
from strop.records import RecordStore
from strop.templates import Schedule
from strop.tuning.comparing import undisturbed_seconds
from strop.tuning.precisions.judge import USELESS, Outputs, Verdict, variance, verdict
from strop.tuning.precisions.margin import BYTES_SPREAD, CALIBRATED_SPREAD, ENOUGH_TO_COUNT, SPREAD, Spread
from strop.tuning.precisions.samples import Samples

_PROBE_SECONDS = 0.08  # of running requests, to see what some sites add to the error
_MOST_PROBES = 8  # requests, besides those that are needed to reach every branch
_TURN_SECONDS = 0.003  # that each turn of a plan in a timing takes besides its requests
_FEW_ROUNDS = 5  # of a timing, which it gets if they fit before the deadline
_OVERRUN = 0.7  # seconds that those may take in any case
_ENOUGH_ROUNDS = 15
_TIMING_SHARE = 0.06  # of the time left, the most for more than those few
_LEAST_TIMING_SECONDS = 0.1


class Bench:
    """The timer's requests are those to time, then those that verify, and then those that choose."""

    def __init__(
        self,
        model: Prepared,
        options: Options,
        store: RecordStore,
        timer: ModelTimer,
        samples: Samples,
        timed: int,
        report: Callable[[], None],
    ) -> None:
        """The first `timed` requests are timed. `report` is called before each plan is run."""
        assert options.tolerance
        self.model = model.narrowed({})
        self.timer = timer
        self.samples = samples
        self.tolerance = options.tolerance
        self.has_crashed = False  # in any narrow plan
        self._options = options
        self._store = store
        self._report = report
        self._schedules: dict[Variant, Schedule] = {}
        self._exact: dict[int, Answer] = {}  # by request
        self._hardest: set[int] = set()  # of the requests that choose, for any precision so far
        self._least_margin = 1.0  # for every plan, if noise has shown the model to be erratic
        self._exact_plan = self._plan_of_exact_schedules()
        self._first_choosing = timed + len(samples.verifying)

        timer.answers(self._exact_plan, [])
        start = time.perf_counter()  # on Windows, the monotonic clock may not move for 16 ms
        timer.load([self._exact_plan])
        timed_end = time.perf_counter()
        self._round_seconds = timed_end - start + _TURN_SECONDS  # of one plan's turn in a timing
        self.verifying = self._accepted(range(timed, self._first_choosing))
        self._request_seconds = (time.perf_counter() - timed_end) / len(self.verifying)

    @property
    def real_requests(self) -> int:
        """How many of the user's requests verify a plan."""
        return 0 if self.samples.is_noise else len(self.verifying)

    @property
    def verifying_seconds(self) -> float:
        """The time to run a float32 plan on all the requests that verify."""
        return self._request_seconds * len(self.verifying)

    def plain_plan(self, model: Prepared) -> Plan:
        """Return a narrowed model in its usual layouts, with no kernels joined. That is quick."""
        variants = model.graph.variants()
        if not self._schedules.keys() >= variants.keys():
            for workload in self._options.workloads(model.graph):
                if workload.variant not in self._schedules:
                    self._schedules[workload.variant] = choose(workload, self._options, self._store).schedule
        return Plan({}, model.graph, {variant: self._schedules[variant] for variant in variants})

    def _plan_of_exact_schedules(self) -> Plan:
        plan = self.plain_plan(self.model)
        exact = replace(self._options, exact=True)
        inexact = [w for w in self._options.workloads(plan.graph) if not plan.schedules[w.variant].is_exact]
        return plan.with_schedules({w.variant: choose(w, exact, self._store).schedule for w in inexact})

    def _accepted(self, numbers: Sequence[int]) -> list[int]:
        """Run requests in exact float32. Those that the model refuses on the way are left out."""
        refusal = None
        with suppress(Raised):  # all at once is quicker
            self.timer.answers(self._exact_plan, numbers)
        for number in numbers:
            try:
                (self._exact[number],) = self.timer.answers(self._exact_plan, [number])
            except Raised as failure:
                refusal = failure
        accepted = [number for number in numbers if number in self._exact]
        if not accepted:
            remedy = "Give real requests with --inputs" if self.samples.is_noise else "Correct the samples"
            raise StropError(f"it runs on none of the requests that were tried ({refusal}). {remedy}.")
        if refusal and not self.samples.is_noise:
            warnings.warn(f"{self.model.name} refuses some samples, which are left out: {refusal}", stacklevel=1)
        return accepted

    def time(self, plans: Sequence[Plan], deadline: float) -> list[Array]:
        """Time plans in turns, and return the seconds of each one's kernels."""
        self._report()
        self.timer.load(plans)
        now = time.monotonic()
        round_seconds = len(plans) * self._round_seconds
        few_rounds = min(_FEW_ROUNDS * round_seconds, max(deadline - now, _OVERRUN))
        affordable = max(_TIMING_SHARE * (deadline - now), few_rounds)
        seconds = max(min(_ENOUGH_ROUNDS * round_seconds, affordable), _LEAST_TIMING_SECONDS)
        return list(map(undisturbed_seconds, self.timer.time(plans, now + seconds)))

    # Choosing

    @cached_property
    def _choosing(self) -> list[int]:
        count = len(self.samples.choosing)
        if not self.samples.is_noise:  # of which every kind must be seen
            count = min(count, len(self.samples.verifying))
        return self._accepted(range(self._first_choosing, self._first_choosing + count))

    @property
    def seen_segments(self) -> set[int]:
        """The segments of the model that both kinds of request reach. What others add to the error cannot be seen."""
        return self._segments(self._choosing) & self.verified_segments

    @property
    def verified_segments(self) -> set[int]:
        return self._segments(self.verifying)

    def _segments(self, numbers: Sequence[int]) -> set[int]:
        courses = [self._exact[number].course for number in numbers]
        return {at for course in courses for at, visits in enumerate(course.visits if course else [1]) if visits}

    def hardest_requests(self, plan: Plan, keep: Sequence[Plan] = ()) -> list[int]:
        """Return a few of the requests that choose: those on which a plan errs most, since such requests limit it."""
        variances = dict(zip(self._choosing, self._variances(plan, self._choosing, keep)))
        if self.samples.is_noise and not self._hardest:
            # The safest precision comes first, and shows this best: the steady errors of bytes would hide it.
            self._least_margin = erratic_margin([math.sqrt(own) for own in variances.values()])
        hardest_first = sorted(variances, key=variances.__getitem__, reverse=True)
        count = min(max(round(_PROBE_SECONDS / self._request_seconds), 1), _MOST_PROBES)
        picked = hardest_first[:count]
        for number in hardest_first[count:]:
            if not self._segments([number]) <= self._segments(picked):
                picked.append(number)
        self._hardest.update(picked)
        return picked

    def variance(self, plan: Plan, numbers: Sequence[int], keep: Sequence[Plan] = ()) -> float:
        return fmean(self._variances(plan, numbers, keep))

    def largest_error(self, plan: Plan, numbers: Sequence[int], keep: Sequence[Plan] = ()) -> float:
        got = self._outputs(plan, numbers, keep)
        return math.inf if got is None else max(map(relative_error, got, self._right(numbers)))

    def _variances(self, plan: Plan, numbers: Sequence[int], keep: Sequence[Plan]) -> list[float]:
        got = self._outputs(plan, numbers, keep)
        return [USELESS] * len(numbers) if got is None else list(map(variance, got, self._right(numbers)))

    # Verifying

    def verdict(self, plan: Plan, keep: Sequence[Plan] = ()) -> Verdict:
        """The requests that verify give the load. Those that choose can only refute it, since they flatter a plan."""
        hardest = [] if self.tolerance.average or len(self.verifying) >= ENOUGH_TO_COUNT else sorted(self._hardest)
        got = self._outputs(plan, [*hardest, *self.verifying], keep)
        if got is None:
            return Verdict(load=math.inf, error=math.inf)
        right = self._right(self.verifying)
        judged = verdict(self.tolerance, got[len(hardest) :], right, _spread_of(plan), self.samples.is_noise)
        if not self.tolerance.average:
            errors = list(map(relative_error, got, [*self._right(hardest), *right]))
            margin = max(erratic_margin(errors), self._least_margin)
            judged = judged._replace(load=judged.load * margin, erratic_margin=margin)
        excess = max(map(self.tolerance.error, got, self._right(hardest)), default=0) / self.tolerance.limit
        return judged._replace(load=excess) if excess > max(judged.load, 1) else judged

    def _right(self, numbers: Sequence[int]) -> list[Outputs]:
        return [self._exact[number].outputs for number in numbers]

    def _outputs(self, plan: Plan, numbers: Sequence[int], keep: Sequence[Plan]) -> list[Outputs] | None:
        """Return None if a run fails, as when an error changes a size that data decides, or if a kernel crashes."""
        self._report()
        self.timer.answers(plan, [], keep)
        try:
            return [answer.outputs for answer in self.timer.answers(plan, numbers, keep)]
        except (Raised, Crashed) as failure:
            self.has_crashed |= isinstance(failure, Crashed)
            return None


def _spread_of(plan: Plan) -> Spread:
    tasks = [variant.task for variant in plan.schedules]
    if any(task.multiplies_integers for task in tasks):
        return CALIBRATED_SPREAD
    return BYTES_SPREAD if any(task.precision and task.precision.inputs.bits == 8 for task in tasks) else SPREAD
