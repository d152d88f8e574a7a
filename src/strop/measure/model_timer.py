"""Run and time a whole model on a lab's device, under several plans."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strop.codegen.back_ends import back_end_of
from strop.compiler.plan import Plan
from strop.compiler.prepare import Options
from strop.errors import StropError
from strop.graph.kernels import KernelGraph
from strop.ir.loops import Array
from strop.measure.labs.lab import Lab
from strop.measure.process import CallFailed
from strop.measure.work import models
from strop.measure.work.models import Request
from strop.templates.cost import CYCLES_PER_SECOND

_LEAST_SECONDS = 0.2  # of the timing that was asked for, which a wait for the machine does not take away


class _PlanInWorker(NamedTuple):
    plan: Plan
    name: str  # by which the worker knows it
    outputs: list[Array]


class ModelTimer:
    """A worker holds the model's graphs and requests. Each plan that it has loaded holds a copy of the weights."""

    def __init__(self, lab: Lab, graphs: Sequence[KernelGraph], options: Options) -> None:
        self._lab = lab
        self._device = lab.device()
        self._graphs = graphs
        self._options = options
        self._loaded: list[_PlanInWorker] = []
        self._numbers = itertools.count()
        # Only a run that hangs should meet this: it allows minutes, a slow machine, and a slow driver.
        uses = graphs[0].variants()
        flops = sum(
            len(uses[w.variant]) * point.task.flops for w in options.workloads(graphs[0]) for point, _ in w.points
        )
        driver_seconds = back_end_of(options.target).load_seconds * len(uses)
        self._timeout = 300 + 100 * flops / CYCLES_PER_SECOND + 20 * driver_seconds

    def open(self, requests: Sequence[Request]) -> None:
        options = self._options
        self._device.call(self._timeout, models.open_model, self._graphs, requests, options.target, options.threads)

    def close(self) -> None:
        self._device.call(self._timeout, models.close_model)

    def outputs(self, plan: Plan, keep: Sequence[Plan] = ()) -> list[Array]:
        """Run every request under a plan. If that has to be loaded, all plans but those to `keep` are dropped."""
        return self._load(plan, keep).outputs

    def load(self, plans: Sequence[Plan]) -> None:
        """Load plans ahead of `time`, so that loading them does not use up the time for timing."""
        for plan in plans:
            self._load(plan, keep=plans)

    def time(self, plans: Sequence[Plan], until: float) -> list[Array]:
        """Time the plans in turns, until a moment on the monotonic clock.

        Return for each its seconds by round and by kernel of `plan.graph`, as the mean over the requests. A joint
        kernel's seconds are shared among its members.
        """
        names = [self._load(plan, keep=plans).name for plan in plans]
        distinct = list(dict.fromkeys(names))
        least_seconds = min(until - time.monotonic(), _LEAST_SECONDS)
        with self._lab.timing() as is_turn:
            if not is_turn:
                raise StropError("another run of Strop kept the machine busy until the time was spent.")
            seconds = max(until - time.monotonic(), least_seconds, 0)
            times = self._device.call(seconds + self._timeout, models.time_plans, distinct, seconds)
        return [times[distinct.index(name)] for name in names]

    def request_seconds(self, plan: Plan) -> list[float]:
        """Return the time of each request that has a share, as it was in the last call of `time`."""
        name = next(loaded.name for loaded in self._loaded if loaded.plan == plan)
        return self._device.call(self._timeout, models.request_seconds, name)

    def _load(self, plan: Plan, keep: Sequence[Plan]) -> _PlanInWorker:
        for loaded in self._loaded:
            if loaded.plan == plan:
                return loaded
        self._loaded = [loaded for loaded in self._loaded if loaded.plan in keep]
        kept_names = [loaded.name for loaded in self._loaded]
        name = f"plan{next(self._numbers)}"
        graph_number = next(number for number, graph in enumerate(self._graphs) if graph is plan.graph)
        built = self._lab.build(plan.schedules)
        outputs = self._device.call(
            self._timeout, models.load_plan, name, graph_number, plan.schedules, built, kept_names
        )
        self._loaded.append(_PlanInWorker(plan, name, outputs))
        return self._loaded[-1]


@contextmanager
def open_timer(
    lab: Lab, name: str, graphs: Sequence[KernelGraph], requests: Sequence[Request], options: Options
) -> Iterator[ModelTimer]:
    """`graphs` are one model in any number of layouts. Every plan that is timed must be for one of them."""
    try:
        timer = ModelTimer(lab, graphs, options)
        timer.open(requests)
        yield timer
        timer.close()
    except CallFailed as failure:
        raise StropError(f"{name} could not be run as a whole: {failure}.") from None
