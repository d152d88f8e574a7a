"""What a worker does for a whole model: hold it under several plans, run them, and time them in turns."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from strop.codegen.program import Program
from strop.compiler.build import BuiltKernel, fitted
from strop.compiler.link import Plan, link
from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.machines.loaded import machine
from strop.measure.machines.machine import LoadedModel
from strop.targets import Target

LEAST_ROUNDS, _MOST_ROUNDS = 2, 200
_MOST_PROFILED, _MOST_RUNS, _BATCH_SECONDS = 5000, 100_000, 0.1
_WARM_UP = 0.002  # seconds; long enough, too, that the last model's threads have stopped spinning
_WARM_UP_BELOW = 0.05  # seconds; a slower model has outgrown the caches that a warm-up would fill


@dataclass(frozen=True)
class _Loaded:
    model: LoadedModel
    graph: KernelGraph
    plan: Plan

    def kernel_seconds(self, warm_up: float) -> Array:
        return np.array(self.graph.apart(self.plan, self.model.time_kernels(warm_up).tolist()))


@dataclass
class _Bench:
    graphs: Sequence[KernelGraph]  # of one model, in different layouts
    feeds: Mapping[str, Array]
    target: Target
    threads: int
    loaded: dict[str, _Loaded] = field(default_factory=dict)


_open: list[_Bench] = []


def open_model(graphs: Sequence[KernelGraph], feeds: Mapping[str, Array], target: Target, threads: int) -> None:
    _open[:] = [_Bench(graphs, feeds, target, threads)]


def close_model() -> None:
    _open.clear()


def load_plan(
    name: str, number: int, plan: Plan, built: Mapping[Variant, BuiltKernel], keep: Sequence[str]
) -> list[Array]:
    """For the graph of that number. Returns its outputs. Loaded plans other than `keep` are dropped first."""
    (bench,) = _open
    bench.loaded, graph = {key: bench.loaded[key] for key in keep}, bench.graphs[number]
    joined = graph.joined(plan)
    fitting = {v: fitted(built[v], v, plan[v], bench.target) for v in joined.variants()}
    program = link(joined, plan, fitting, bench.target, bench.threads)
    model = machine().load_model(program, bench.threads, bench.feeds)
    bench.loaded[name] = _Loaded(model, graph, plan)
    return model.run(is_checked=False)


def time_plans(names: Sequence[str], seconds: float) -> list[Array]:
    """For each plan, seconds by round and kernel. A joint kernel's time is shared among its members."""
    (bench,) = _open
    rounds: list[dict[str, Array]] = []
    start, warm_up = time.monotonic(), True
    while len(rounds) < LEAST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and (time.monotonic() - start) * (1 + 1 / len(rounds)) < seconds
    ):
        times = {}
        for name in random.sample(names, len(names)):  # so that no plan always follows the same other
            times[name] = bench.loaded[name].kernel_seconds(_WARM_UP * warm_up)
            warm_up = times[name].sum() < _WARM_UP_BELOW
        rounds.append(times)
    return [np.array([times[name] for times in rounds]) for name in names]


def run_program(program: Program, threads: int, feeds: Mapping[str, Array]) -> list[Array]:
    return machine().load_model(program, threads, feeds).run(is_checked=True)


def profile_program(program: Program, threads: int, feeds: Mapping[str, Array], seconds: float) -> tuple[Array, Array]:
    """Seconds by round and kernel; and by round, those of a whole run."""
    model = machine().load_model(program, threads, feeds)
    model.run(is_checked=True)
    rounds: list[tuple[Array, float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) <= LEAST_ROUNDS or (len(rounds) < _MOST_PROFILED and time.monotonic() < deadline):
        rounds.append((model.time_kernels(), model.time_runs(1)[0]))
    return np.array([parts for parts, _ in rounds]), np.array([whole for _, whole in rounds])


def time_program(
    program: Program, threads: int, feeds: Mapping[str, Array], seconds: float
) -> tuple[float, list[Array]]:
    """Seconds until the first result; and those of each later run, in batches."""
    start = time.monotonic()
    model = machine().load_model(program, threads, feeds)
    model.run(is_checked=True)
    ready, batches = time.monotonic(), [model.time_runs(1)]
    while len(batches) <= LEAST_ROUNDS or time.monotonic() < ready + seconds:
        count = min(_BATCH_SECONDS, seconds) / max(float(np.median(batches[-1])), 1e-9)
        batches.append(model.time_runs(min(int(count) + 1, _MOST_RUNS)))
    return ready - start, batches[1:]
