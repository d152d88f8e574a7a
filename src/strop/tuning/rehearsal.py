"""A whole model on the device, loaded under several plans that are timed in turns."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strop.compiler.build import BuiltKernel
from strop.compiler.link import Plan
from strop.compiler.prepare import Options, Prepared
from strop.errors import StropError
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.labs.lab import Lab
from strop.measure.process import CallFailed
from strop.measure.work import models
from strop.templates import Schedule
from strop.templates.cost import CYCLES_PER_SECOND

_LEAST_SECONDS = 0.2  # of timing, however long the wait for the machine was


class Loaded(NamedTuple):
    plan: Plan
    outputs: list[Array]
    number: int  # of the model's layout


class Rehearsal:
    def __init__(self, feeds: Mapping[str, Array], options: Options, lab: Lab) -> None:
        self.feeds, self.options, self.lab = feeds, options, lab
        self.built: dict[tuple[Variant, Schedule], BuiltKernel] = {}
        self.loaded: dict[str, Loaded] = {}
        self._patience = 300.0

    @contextmanager
    def of(self, *layouts: Prepared) -> Iterator[None]:
        """One model, in any number of layouts, on one device."""
        self._device, options = self.lab.timekeeper(), self.options
        work = sum(kernel.variant.task.flops for kernel in layouts[0].graph.kernels)
        self._patience, self.loaded = 300 + 100 * work / CYCLES_PER_SECOND, {}
        if gpu := options.target.gpu:
            self._patience += 20 * gpu.compile_seconds * len(layouts[0].graph.variants())
        try:
            graphs = [model.graph for model in layouts]
            self._device.call(self._patience, models.open_model, graphs, self.feeds, options.target, options.threads)
            yield
            self._device.call(self._patience, models.close_model)
        except CallFailed as failure:
            raise StropError(f"{layouts[0].name} could not be run as a whole: {failure}.") from None

    def load(self, plan: Plan, keep: Sequence[str], number: int = 0) -> str:
        """Load a plan unless it is among those to keep, drop all others, and return its name."""
        if same := [name for name in keep if (self.loaded[name].plan, self.loaded[name].number) == (plan, number)]:
            return same[0]
        name, built = f"plan{time.monotonic_ns()}", self.lab.built(plan, self.built)
        outputs = self._device.call(self._patience, models.load_plan, name, number, plan, built, keep)
        self.loaded = {kept: self.loaded[kept] for kept in keep} | {name: Loaded(plan, outputs, number)}
        return name

    def time(self, names: Sequence[str], seconds: float) -> list[Array]:
        """For each name, seconds by round and kernel."""
        distinct, until = list(dict.fromkeys(names)), time.monotonic() + seconds
        with self.lab.undisturbed() as is_turn:
            if not is_turn:
                raise StropError("another run of Strop kept the machine busy until the time was spent.")
            seconds = max(until - time.monotonic(), min(seconds, _LEAST_SECONDS))
            times = self._device.call(seconds + self._patience, models.time_plans, distinct, seconds)
        return [times[distinct.index(name)] for name in names]
