"""This process as a `Machine`."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from strop.codegen.back_ends import back_end_of, target_of
from strop.codegen.guarded import Guarded
from strop.codegen.interface import TimedCalls, TracedProgram
from strop.codegen.program import Program
from strop.compiler.build import BuiltKernel
from strop.graph.courses import Course
from strop.ir.loops import Array
from strop.measure.machines.machine import Machine
from strop.runtime.model import Model, repeat_draws, time_kernels
from strop.runtime.time_limit import TimeLimit
from strop.system.host import on_fastest_cores
from strop.targets import Target
from strop.targets.facts import Facts
from strop.targets.host import host_facts


class LocalMachine:
    def facts(self) -> Facts:
        return host_facts()

    def begin_call(self, timeout: float, on_wait: Callable[[float], None]) -> None:
        """Hung code ends with the worker."""

    def run_guarded(
        self, target: Target, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded
    ) -> bool:
        with _placed(target, threads):  # it may start the threads that later time the kernel
            return back_end_of(target).runner.run_guarded(threads, kernel, inputs, output)

    def time_calls(self, target: Target, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        with _placed(target, threads):
            return back_end_of(target).runner.time_calls(threads, series)

    def load_model(self, program: Program, threads: int, feeds: Mapping[str, Array]) -> "LocalModel":
        placed = partial(_placed, target_of(program.manifest), threads)
        with placed():
            return LocalModel(Model(program, threads), feeds, placed)


def _placed(target: Target, threads: int) -> AbstractContextManager[None]:
    """A GPU's driver is left alone, since it may start any number of threads."""
    return on_fastest_cores(threads) if back_end_of(target).launches_on_threads else nullcontext()


class LocalModel:
    def __init__(
        self, model: Model, feeds: Mapping[str, Array], placed: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._placed = placed
        repeat_draws(model)  # so that runs can be compared, in their outputs and in their times
        self._model = model
        self._feeds = feeds

    def feed(self, feeds: Mapping[str, Array]) -> None:
        self._feeds = feeds

    def seed(self, seed: int) -> None:
        self._model.seed(seed)

    def run(self, is_checked: bool) -> list[Array]:
        may_loop = bool(self._model._program.manifest.sizes.decided)
        with self._placed():
            return self._model._loaded_program.run(self._feeds, TimeLimit() if may_loop else None, is_checked)

    def course(self) -> Course:
        loaded = self._model._loaded_program
        assert isinstance(loaded, TracedProgram)
        return loaded.last_course()

    def time_kernels(self, warm_up: float = 0) -> Array:
        with self._placed():
            until = time.monotonic() + warm_up
            while time.monotonic() < until:
                self.run(is_checked=False)
            return time_kernels(self._model, self._feeds)

    def time_runs(self, count: int) -> Array:
        seconds = np.empty(count)
        with self._placed():
            for at in range(count):
                start = time.perf_counter()
                self._model._loaded_program.run(self._feeds, is_checked=False)
                seconds[at] = time.perf_counter() - start
        return seconds


_machine: Machine = LocalMachine()


def machine() -> Machine:
    """Return where this process runs code: in itself, unless it is a worker that has been attached to a device."""
    return _machine


def use_machine(other: Machine) -> None:
    global _machine
    _machine = other
