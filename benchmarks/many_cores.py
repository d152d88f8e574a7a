"""How well models would use many cores. The figures are simulated, from work items that are timed on one core.

python benchmarks/many_cores.py resnet50.onnx minilm.onnx --dim batch_size=1 --dim sequence_length=128
python benchmarks/many_cores.py resnet50.onnx --threads 16 --kernels 20
python benchmarks/many_cores.py resnet50.onnx --check

Each model is compiled for each thread count. `many_cores_timing.py` times its work items in real runs,
`many_cores_pool.py` replays the pool's policy on them, and `many_cores_losses.py` adds the limit of memory.
Efficiency is the real time of the program for one thread, over the thread count times the simulated time.
In brackets is the same if every activation went through memory too, and no weight stayed in a cache.

Two things are assumed in a model's favour. Within a stage, reading memory overlaps fully with arithmetic. And what
another core wrote is as near as this machine's shared cache. Run it on an idle machine: a busy one has a slower core,
on which the fixed costs of barriers and memory weigh less.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from arguments import MODEL_HELP, model_name, named_size, thread_list
from many_cores_losses import CAUSES, KernelTime, Stage, compare, kernel_times, total_losses
from many_cores_programs import Compiled, compile_for, given_sizes, read, requests_of, save
from many_cores_timing import ItemTimer
from markdown_tables import hardware, heading, row

from strop.codegen.program import KernelCall
from strop.compiler.driver import model_on_record
from strop.compiler.options import Options
from strop.compiler.prepare import Prepared, prepare
from strop.compiler.tolerance import Tolerance
from strop.ir.loops import Array
from strop.runtime import Model
from strop.targets import resolve_target

_SETTLING_SECONDS = 0.1  # a thread that wakes may share a core with the caller, until the system moves it


class Programs:
    """One model's programs for each thread count. With a `folder`, each is compiled only if it is not yet there."""

    def __init__(self, source: str, db: Path, args: argparse.Namespace) -> None:
        self.name = model_name(source)
        self._source = source
        self._db = db
        self._folder: Path | None = args.programs
        self._dims = dict(args.dim)
        self._binds: bool = args.bind
        self._tolerance: float | None = args.tolerance

    @cached_property
    def _prepared(self) -> Prepared:
        options = Options.of(threads=1)
        model = prepare(self._source, options)
        dims = given_sizes(model.graph.sizes, self._dims)
        if self._binds and dims and not model.graph.caches:
            model = prepare(self._source, Options.of(threads=1, dims=dims))
        return model_on_record(model, replace(options, tolerance=Tolerance.of(self._tolerance)), self._db)

    def compiled(self, threads: int) -> Compiled:
        path = self._folder / f"{self.name}-{threads}.strop" if self._folder else None
        if path and path.exists():
            return read(path)
        compiled = compile_for(self._prepared, replace(Options.of(), threads=threads), self._db, self._dims)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            save(compiled, path)
        return compiled


class Replay(NamedTuple):
    """One request on one thread count. Times are in nanoseconds."""

    threads: int
    one_thread: float
    calls: tuple[KernelCall, ...]
    kernels: list[KernelTime]
    real: float  # on that many real threads, if it was checked

    @property
    def time(self) -> float:
        return sum(kernel.time for kernel in self.kernels)

    @property
    def efficiencies(self) -> str:
        ideal = self.one_thread / self.threads
        worst = self.time + sum(kernel.more_memory for kernel in self.kernels)
        return f"{ideal / self.time:.0%} ({ideal / worst:.0%})"


def real_times(model: Model, run: Callable[[], object]) -> Array:
    """Return each kernel's nanoseconds on the model's own pool, in a run that follows others."""
    settled = time.monotonic() + (_SETTLING_SECONDS if model.threads > 1 else 0)
    run()
    while time.monotonic() < settled:
        run()
    workspaces: Any = model._workspaces
    with workspaces.idle[-1].pool.timing(len(model._program.manifest.calls)) as nanoseconds:
        run()
    return np.array(nanoseconds)


def replay(alone: Compiled, shared: Compiled, threads: int, args: argparse.Namespace) -> dict[str, Replay]:
    """Return a replay of each request. The programs are timed in turns, so that the machine's drift cancels."""
    calls = shared.model._program.manifest.calls
    keys = [(call.name, call.nodes) for call in calls]
    keys_alone = [(call.name, call.nodes) for call in alone.model._program.manifest.calls]
    real_model = Model(shared.model._program, threads) if args.check else None
    dims = dict(args.dim)
    real_runs = requests_of(real_model, dims) if real_model else {}
    runs_alone = requests_of(alone.model, dims)
    replays = {}
    for name, run in requests_of(shared.model, dims).items():
        timer = ItemTimer(shared.model, run, threads)
        times_alone = []
        times_real = []
        for _ in range(args.repeats):
            times_alone.append(real_times(alone.model, runs_alone[name]))
            if real_model:
                times_real.append(real_times(real_model, real_runs[name]))
            run()  # so that the shared cache holds this program's weights, if they fit
            timer.time_run()
        one_thread = np.median(times_alone, axis=0)
        real = np.median(times_real, axis=0).sum() if real_model else 0
        stages = [
            Stage(stage.kernel, stage.threads, stage.item_times(), stage.cycles, stage.siblings)
            for stage in timer.stages
        ]
        kernels = kernel_times(stages, shared.traffic[name], threads, resolve_target().l2_bytes)
        compare(dict(zip(keys, kernels)), dict(zip(keys_alone, one_thread)), threads)
        replays[name] = Replay(threads, one_thread.sum(), calls, kernels, real)
    return replays


def kernel_table(result: Replay, count: int) -> Iterator[str]:
    """Kernels with the same task and schedule share a row. Those that lose most come first."""
    groups: dict[tuple[str, str], list[tuple[KernelCall, KernelTime]]] = {}
    for call, kernel in zip(result.calls, result.kernels):
        groups.setdefault((call.task, call.schedule), []).append((call, kernel))

    def cells(kernels: list[KernelTime]) -> list[str]:
        times = [sum(x.time for x in kernels), sum(x.ideal for x in kernels), *total_losses(kernels).values()]
        return [str(len(kernels)), *(f"{nanoseconds / 1e3:.1f}" for nanoseconds in times)]

    yield from heading(
        "Kernel", "Count", "Time us", "Ideal us", *map(str.capitalize, CAUSES), "Items/threads", "Schedule"
    )
    yield row("all", *cells(result.kernels), "", "")
    for members in sorted(groups.values(), key=lambda members: sum(x.ideal - x.time for _, x in members))[:count]:
        call, first = members[0]
        shapes = Counter(f"{len(stage.item_times)}/{stage.threads}" for stage in first.stages)
        stages = " + ".join(shape if times == 1 else f"{times} x {shape}" for shape, times in shapes.items())
        yield row(call.name, *cells([kernel for _, kernel in members]), stages, call.schedule)


def check_cells(result: Replay) -> list[str]:
    return [f"{result.real / 1e6:.2f}", f"{result.time / 1e6:.2f}", f"{result.time / result.real - 1:+.0%}"]


def main() -> None:
    causes = "\n".join(f"{cause}: {meaning}" for cause, meaning in CAUSES.items())
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=causes, formatter_class=formatter)
    add = parser.add_argument
    add("models", nargs="+", help=MODEL_HELP)
    add("--threads", type=thread_list, default=[4, 8, 16, 32, 64])
    add(
        "--dim",
        type=named_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help="the size of an open axis in a run",
    )
    add("--bind", action="store_true", help="compile for those sizes alone. A decoder's always stay open")
    add("--tolerance", type=float, help="as for `strop compile`; every thread count gets the same precisions")
    add("--kernels", type=int, default=0, metavar="N", help="also show the N kernels that lose most time, by cause")
    add("--check", action="store_true", help="compare the simulated time of two threads with their real time")
    add("--repeats", type=int, default=5, help="timed runs; each time is their median")
    add("--db", type=Path, help="tuning records; by default there are none")
    add(
        "--programs",
        type=Path,
        metavar="FOLDER",
        help="keep the programs here, and use any that are here, whatever they were compiled with",
    )
    add("--compile-only", action="store_true", help="only fill the folder of --programs")
    args = parser.parse_args()
    counts = [2] if args.check else args.threads

    if not args.compile_only:
        columns = ["Two threads ms", "Simulated ms", "Error"] if args.check else [f"{n} threads" for n in counts]
        print(f"Simulated from timings on {hardware()}.\n")
        print(*heading("Model", "One thread ms", *columns), sep="\n")
    details = []
    with tempfile.TemporaryDirectory() as folder:
        no_records = Path(folder, "empty.db")
        no_records.touch()
        for source in args.models:
            programs = Programs(source, args.db or no_records, args)
            alone = programs.compiled(1)
            if args.compile_only:
                for threads in counts:
                    programs.compiled(threads)
                continue
            by_count = [replay(alone, programs.compiled(n), n, args) for n in counts]
            for request in alone.traffic:
                name = f"{programs.name} {request}".strip()
                results = [replays[request] for replays in by_count]
                cells = check_cells(results[0]) if args.check else [result.efficiencies for result in results]
                print(row(name, f"{np.median([x.one_thread for x in results]) / 1e6:.2f}", *cells), flush=True)
                for result in results if args.kernels else ():
                    details += [f"\n{name} on {result.threads} threads:\n", *kernel_table(result, args.kernels)]
    print(*details, sep="\n")


if __name__ == "__main__":
    main()
