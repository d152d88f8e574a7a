"""Run and time a whole model on a lab's device, under several plans."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, ParamSpec, TypeVar

from strop.codegen.back_ends import back_end_of
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import Prepared
from strop.errors import StropError
from strop.graph.kernels import KernelGraph
from strop.ir.loops import Array
from strop.measure.labs.lab import Lab
from strop.measure.process import CallFailed, Crashed
from strop.measure.sent_graphs import GraphSender
from strop.measure.work import models
from strop.measure.work.models import Answer, Request
from strop.templates.cost import CYCLES_PER_SECOND

P = ParamSpec("P")
T = TypeVar("T")

_LEAST_SECONDS = 0.2  # of the timing that was asked for, which a wait for the machine does not take away


class _PlanInWorker(NamedTuple):
    plan: Plan
    name: str  # by which the worker knows it
    answers: dict[int, Answer]  # by the number of each request that it has run

    def holds(self, plan: Plan) -> bool:
        """Equal plans may still differ in which of two equal layers is the narrow one."""
        return self.plan.graph is plan.graph and self.plan == plan


class ModelTimer:
    """A worker holds the model's requests and weights. Each plan that it has loaded holds a copy of the weights.

    If a plan crashes the worker, that call raises `Crashed`, and the next starts afresh.
    """

    def __init__(
        self, lab: Lab, graph: KernelGraph, requests: Sequence[Request], options: Options, keeps_packings: bool
    ) -> None:
        self._lab = lab
        self._device = lab.device()
        self._requests = requests
        self._options = options
        self._keeps_packings = keeps_packings
        self._is_open = False
        self._graphs = GraphSender()
        self._loaded: list[_PlanInWorker] = []
        self._numbers = itertools.count()
        # Only a run that hangs should meet this: it allows minutes, a slow machine, and a slow driver.
        uses = graph.variants()
        flops = sum(len(uses[w.variant]) * point.task.flops for w in options.workloads(graph) for point, _ in w.points)
        driver_seconds = back_end_of(options.target).load_seconds * len(uses)
        self._timeout = 300 + 100 * flops / CYCLES_PER_SECOND + 20 * driver_seconds

    def close(self) -> None:
        if self._is_open:
            self._device.call(self._timeout, models.close_model)

    def answers(self, plan: Plan, numbers: Sequence[int], keep: Sequence[Plan] = ()) -> list[Answer]:
        """Run some requests under a plan. If that has to be loaded, all plans but those to `keep` are dropped."""
        loaded = self._load(plan, keep)
        new = [number for number in numbers if number not in loaded.answers]
        if new:
            loaded.answers.update(zip(new, self._call(self._timeout, models.run_plan, loaded.name, new)))
        return [loaded.answers[number] for number in numbers]

    def outputs(self, plan: Plan, keep: Sequence[Plan] = ()) -> list[Array]:
        """Run every request. Return the outputs of the first that is compared, then those of the second, and so on."""
        return [output for answer in self.answers(plan, range(len(self._requests)), keep) for output in answer.outputs]

    def load(self, plans: Sequence[Plan]) -> None:
        """Load plans and run them once ahead of `time`, so that this does not use up the time for timing."""
        timed = [number for number, request in enumerate(self._requests) if request.share]
        for plan in plans:
            self.answers(plan, timed, keep=plans)

    def time(self, plans: Sequence[Plan], until: float) -> list[Array]:
        """Time the plans in turns, until a moment on the monotonic clock.

        Return for each its seconds by round and by kernel of `plan.graph`, as the mean over the requests. A joint
        kernel's seconds are shared among its members.
        """
        self.load(plans)
        names = [self._load(plan, keep=plans).name for plan in plans]
        distinct = list(dict.fromkeys(names))
        least_seconds = min(until - time.monotonic(), _LEAST_SECONDS)
        with self._lab.timing() as is_turn:
            if not is_turn:
                raise StropError("another run of Strop kept the machine busy until the time was spent.")
            seconds = max(until - time.monotonic(), least_seconds, 0)
            times = self._call(seconds + self._timeout, models.time_plans, distinct, seconds)
        return [times[distinct.index(name)] for name in names]

    def request_seconds(self, plan: Plan) -> list[float]:
        """Return the time of each request that has a share, as it was in the last call of `time`."""
        name = next(loaded.name for loaded in self._loaded if loaded.holds(plan))
        return self._call(self._timeout, models.request_seconds, name)

    def _load(self, plan: Plan, keep: Sequence[Plan]) -> _PlanInWorker:
        for loaded in self._loaded:
            if loaded.holds(plan):
                return loaded
        self._loaded = [loaded for loaded in self._loaded if any(map(loaded.holds, keep))]
        kept_names = [loaded.name for loaded in self._loaded]
        name = f"plan{next(self._numbers)}"
        built = self._lab.build(plan.schedules)
        graph = self._graphs.send(plan.graph)
        self._call(self._timeout, models.load_plan, name, graph, plan.schedules, built, kept_names)
        self._loaded.append(_PlanInWorker(plan, name, {}))
        return self._loaded[-1]

    def _call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if not self._is_open:
            options = self._options
            self._device.call(
                self._timeout, models.open_model, self._requests, options.target, options.threads, self._keeps_packings
            )
            self._is_open = True
        try:
            return self._device.call(timeout, function, *args, **kwargs)
        except Crashed:
            self._is_open = False
            self._graphs = GraphSender()
            self._loaded = []
            raise


@contextmanager
def open_timer(
    lab: Lab, model: Prepared, requests: Sequence[Request], options: Options, keeps_packings: bool = False
) -> Iterator[ModelTimer]:
    """Its plans may be in any layouts and precisions. With `keeps_packings` they load faster, and need more memory."""
    try:
        timer = ModelTimer(lab, model.graph, requests, options, keeps_packings)
        yield timer
        timer.close()
    except CallFailed as failure:
        raise StropError(f"{model.name} could not be run as a whole: {failure}.") from None
