"""Time every work item of a real run on one core, as if many threads took turns on it.

The program's host function runs on a pool whose `launch` is replaced. For each stage, that makes the very calls that
the threads would make, one thread after the other, each with its own scratch. So a thread's first call does its
preparing, and items that share work within a call do so here too.

Between two threads, the core's own caches are filled with other data. So each thread finds its inputs and its weights
no nearer than the shared cache, even those that a real core would still hold from the stage before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int64, c_void_p, cast
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from many_cores_pool import Items, allowed_threads, simulate

from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.machine import object_code
from strop.codegen.cpu.native import LoadedObjects
from strop.codegen.cpu.pool import PoolInterface
from strop.codegen.cpu.systems import SystemBuilder, system_builder
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, constant, equal, maximum, where
from strop.ir.functions import build_functions, moved, routine
from strop.ir.host import MORE_KERNELS
from strop.ir.loops import Array, Pointer
from strop.runtime import Model
from strop.system.memory import address, allocate
from strop.targets import resolve_target

_LINE = 64  # bytes
_CALL_WORDS = 4  # the thread, the first item, the end, and the nanoseconds that the call took
_LAUNCH = CFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_int64, c_int64, c_int64)


@routine(POINTER, POINTER, POINTER, INDEX, POINTER, INDEX, POINTER, INDEX)
def _make_calls(
    f: SystemBuilder,
    pool_address: Expr,
    stage: Expr,
    arguments: Expr,
    scratch_stride: Expr,
    calls: Expr,
    count: Expr,
    filler: Expr,
    lines: Expr,
) -> None:
    """Before each thread's first call, this reads `lines` cache lines of `filler`."""
    pool = PoolInterface(pool_address)
    last_thread = f.register(constant(-1))
    for number in f.loop(count):
        call = Pointer(calls, INDEX) + number * _CALL_WORDS
        thread, first, end = (f.let((call + word).load()) for word in range(3))
        is_first = f.let(where(equal(thread, last_thread), 0, 1))
        f.assign(last_thread, thread)
        for line in f.loop(f.let(is_first * lines)):
            f.atomic_load(Pointer(moved(filler, line * _LINE), INDEX), "acquire")  # which LLVM may not leave out
        scratch = f.let(moved(pool.scratch.load(), thread * scratch_stride))
        before = f.nanoseconds()
        start = f.nanoseconds()
        f.call_address(stage, None, arguments, scratch, first, end, pool.must_stop.load(), pool_address, is_first)
        f.store(call + 3, maximum(f.nanoseconds() - start - (start - before), 0))  # less the clock's own time


@routine(POINTER, POINTER, INDEX, returns=POINTER)
def _replace_launch(f: SystemBuilder, pool_address: Expr, launch: Expr, threads: Expr) -> None:
    """Give a pool that has no workers another `launch` and thread count. Return the `launch` that it had."""
    pool = PoolInterface(pool_address)
    own = f.let(pool.launch.load())
    f.store(pool.launch, launch)
    f.store(pool.threads, threads)
    f.return_(own)


@routine(POINTER, returns=INDEX)
def _scratch_stride(f: SystemBuilder, pool_address: Expr) -> None:
    f.return_(PoolInterface(pool_address).scratch_stride.load())


class _Native:
    def __init__(self) -> None:
        target = resolve_target()
        routines = (_make_calls, _replace_launch, _scratch_stride)
        text = render_functions(build_functions(routines, partial(system_builder, target)), target)
        self._code = LoadedObjects([object_code(text, target)], [x.name for x in routines])
        make_calls_type = CFUNCTYPE(None, *[c_void_p] * 3, c_int64, c_void_p, c_int64, c_void_p, c_int64)
        self.make_calls = make_calls_type(self._code[_make_calls.name])
        self.replace_launch = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int64)(self._code[_replace_launch.name])
        self.scratch_stride = CFUNCTYPE(c_int64, c_void_p)(self._code[_scratch_stride.name])
        self.filler = allocate(2 * target.l2_bytes)
        self.filler[:] = 1  # untouched pages would all be the same one


_native = cache(_Native)


@dataclass
class TimedStage:
    """One launch of a run."""

    kernel: int
    siblings: int  # the later kernels that it runs too
    items: int
    threads: int  # that take part
    cycles: int  # as the launch estimates them
    calls: Array = field(init=False)  # a row of `_CALL_WORDS` for each
    samples: list[Array] = field(init=False)  # the time of each call, in each run since the calls were set

    def set_calls(self, by_thread: list[list[Items]]) -> None:
        """The last thread goes first. Otherwise each would prefetch the weights on which the next one starts."""
        threads = reversed(range(len(by_thread)))
        self.calls = np.array([(me, *call, 0) for me in threads for call in by_thread[me]], np.int64)
        self.samples = []

    def item_times(self, summary: Callable[..., Any] = np.median) -> list[float]:
        """The items of one call share its time evenly."""
        order = np.argsort(self.calls[:, 1])
        counts = (self.calls[:, 2] - self.calls[:, 1])[order]
        return list(np.repeat(summary(self.samples, axis=0)[order] / counts, counts).tolist())


class ItemTimer:
    """Times the runs of a model that was loaded for one thread. Every run must launch the same stages."""

    def __init__(self, model: Model, run: Callable[[], object], threads: int) -> None:
        self.stages: list[TimedStage] = []
        self._model = model
        self._run = run
        self._threads = threads
        self._position = 0
        self._was_shared = False

        # Threads first keep to their own items. That tells which items they would steal, and those are then timed as
        # stolen: on a core that has not seen their neighbours.
        run()
        for _ in range(2):
            self.time_run()
        for stage in self.stages:
            stage.set_calls(simulate(stage.item_times(np.min), stage.threads, stage.cycles).calls)

    def time_run(self) -> None:
        self._position = 0
        with self._launching_here():
            self._run()

    @contextmanager
    def _launching_here(self) -> Iterator[None]:
        workspaces: Any = self._model._workspaces
        pool = workspaces.idle[-1].pool.address
        launch = _LAUNCH(self._launch)
        own = _native().replace_launch(pool, cast(launch, c_void_p), self._threads)
        try:
            yield
        finally:
            _native().replace_launch(pool, own, 1)

    def _launch(
        self,
        pool: int,
        kernel: int,
        function: int,
        items: int,
        arguments: int,
        cycles: int,
        threads: int,
        private_bytes: int,
    ) -> None:
        if items <= 0:
            return
        native = _native()
        width = min(allowed_threads(self._threads, cycles, threads), items)
        stride = native.scratch_stride(pool)
        if private_bytes > stride:  # then fewer threads divide the scratch of all
            width = max(min(width, self._threads * stride // private_bytes), 1)
            stride = private_bytes
        if self._position == len(self.stages):
            siblings, first_kernel = divmod(kernel, MORE_KERNELS)
            self.stages.append(TimedStage(first_kernel, siblings, items, width, cycles))
            self.stages[-1].set_calls(simulate([1.0] * items, width, cycles, may_steal=False).calls)
        stage = self.stages[self._position]
        self._position += 1

        # From one serial stage to the next, the caller's core keeps what it has.
        is_shared = stage.threads > 1
        lines = native.filler.size // _LINE if is_shared or self._was_shared else 0
        self._was_shared = is_shared
        calls = stage.calls
        native.make_calls(pool, function, arguments, stride, address(calls), len(calls), address(native.filler), lines)
        stage.samples.append(calls[:, 3].copy())
