"""What a worker does for a whole model: hold it under several plans, run them, and time them in turns."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from strop.compiler.build import BuiltKernel
from strop.compiler.link import Plan, link
from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.runtime.model import Model, run_unchecked, time_kernels
from strop.targets import Target

_LEAST_ROUNDS, _MOST_ROUNDS = 2, 200
_WARM_UP_BELOW = 0.05  # seconds; a slower model has outgrown the caches that a warm-up would fill


@dataclass
class _Bench:
    graph: KernelGraph
    feeds: Mapping[str, Array]
    target: Target
    threads: int
    models: dict[str, Model] = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)


_open: list[_Bench] = []


def open_model(graph: KernelGraph, feeds: Mapping[str, Array], target: Target, threads: int) -> None:
    _open[:] = [_Bench(graph, feeds, target, threads)]


def close_model() -> None:
    _open.clear()


def load_plan(name: str, plan: Plan, built: Mapping[Variant, BuiltKernel], keep: Sequence[str]) -> list[Array]:
    """Returns the model's outputs. Loaded plans other than `keep` are dropped first."""
    (bench,) = _open
    bench.models = {key: bench.models[key] for key in keep}
    bench.plans = {key: bench.plans[key] for key in keep} | {name: plan}
    bench.models[name] = Model(link(bench.graph.joined(plan), plan, built, bench.target, bench.threads), bench.threads)
    return run_unchecked(bench.models[name], bench.feeds)


def time_plans(names: Sequence[str], seconds: float) -> Array:
    """Seconds by plan, round and kernel. A joint kernel's time is shared among its members."""
    (bench,) = _open
    rounds: list[list[Array]] = []
    start, warm_up = time.monotonic(), True
    while len(rounds) < _LEAST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and (time.monotonic() - start) * (1 + 1 / len(rounds)) < seconds
    ):
        times = {}
        for name in random.sample(names, len(names)):  # so that no plan always follows the same other
            if warm_up:
                _warm_up(bench.models[name], bench.feeds)
            times[name] = np.array(
                bench.graph.apart(bench.plans[name], time_kernels(bench.models[name], bench.feeds).tolist())
            )
            warm_up = times[name].sum() < _WARM_UP_BELOW
        rounds.append([times[name] for name in names])
    return np.array(rounds).transpose(1, 0, 2)


def _warm_up(model: Model, feeds: Mapping[str, Array]) -> None:
    """For long enough, too, that the last model's threads have stopped spinning."""
    until = time.monotonic() + 0.002
    while time.monotonic() < until:
        run_unchecked(model, feeds)
