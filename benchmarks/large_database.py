"""What does a large database cost `compile` and the start of `tune`? Its records are MADE UP.

    python benchmarks/large_database.py [MODEL] [--records 200000] [--db FILE]

A tenth of the trials belong to the model's own tasks, and the rest to thousands of convolutions, on three devices.
The second row is for a device on which the model has no trials, so it borrows from the nearest tasks.
Times are of this process's CPU, the lesser of two runs.
"""

import argparse
import random
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice, product
from pathlib import Path
from typing import TypeAlias

import msgspec

import strop
from strop.codegen.space import Space, is_tunable
from strop.compiler.build import generator_digest
from strop.compiler.options import Options, timing_of
from strop.compiler.prepare import prepare
from strop.graph.catalog import ModelTraits
from strop.graph.task import Json, Variant
from strop.records import Measurement, RecordStore, StoredPlan, Trial
from strop.targets import Device
from strop.templates import Workload
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.results import Progress

Timed: TypeAlias = list[tuple[Json, float]]  # schedules, and their seconds

TRIALS_A_TASK, RECORDS_A_PLAN, ROUND = 60, 500, 4


def other_convolutions() -> Iterator[Variant]:
    for size, channels, filters, kernel in product(range(7, 231), (16, 64, 128, 256), (32, 64, 128, 256), (1, 3)):
        task = strop.task("conv", (1, channels, size, size), (filters, channels, kernel, kernel), pads=kernel // 2)
        yield task._entries[0].variant


def drawn(workload: Workload, most: int) -> Timed:
    space, draws = Space(workload), random.Random(0)
    schedules = dict.fromkeys(space.draw(draws) for _ in range(2 * most))
    return [
        (schedule.to_json(), schedule.estimate(workload) / CYCLES_PER_SECOND) for schedule in islice(schedules, most)
    ]


def fill(path: Path, own: list[Workload], options: Options, records: int) -> int:
    """Returns the number of tasks. A round shares its moment with one more measurement of the first trial."""
    draws, moments, stored, tasks = random.Random(0), count(1_600_000_000), 0, set[str]()
    devices = [options.device] * 4 + [msgspec.structs.replace(options.device, threads=n) for n in (61, 62)]

    def add(workload: Workload, schedules: Timed, device: Device) -> None:
        nonlocal stored
        variant, timing = workload.variant, timing_of(workload)
        rounds = [next(moments) for _ in schedules[::ROUND]]
        store.add_variant(variant)
        tasks.add(variant.task.id)
        for number, (schedule, seconds) in enumerate(schedules[: records - stored]):
            ats = [rounds[number // ROUND]] if number else rounds
            times = tuple(Measurement(seconds * draws.lognormvariate(0, 0.1), timing, at) for at in ats)
            code = f"{draws.getrandbits(64):016x}"
            identity = variant.task.id, variant.id, device, schedule
            store.add_trial(Trial(*identity, "ok", code, generator_digest(), ats[0], cost_s=0.05, measurements=times))
            if (stored := stored + 1) % RECORDS_A_PLAN == 0:
                kernels = {f"{draws.getrandbits(48):012x}": (schedule, code) for _ in range(50)}
                store.add_plan(StoredPlan(code, False, device, ats[0], seconds, 1, kernels, generator_digest()))

    with RecordStore(path, writable=True) as store, store.transaction():
        for workload in own:
            add(workload, drawn(workload, min(records // 10 // len(own), 1000)), options.device)
        by_weights: dict[tuple[int, ...], Timed] = {}  # drawing for every size would take longer than all the rest
        for variant in other_convolutions():
            workload, weights = options.workload(variant, ModelTraits()), variant.task.inputs[1].shape
            by_weights[weights] = by_weights.get(weights) or drawn(workload, TRIALS_A_TASK)
            add(workload, by_weights[weights], draws.choice(devices))
            if stored >= records:
                break
    return len(tasks)


def workloads_of(model: str, options: Options) -> list[Workload]:
    return [workload for workload in options.workloads(prepare(model, options).graph) if is_tunable(workload.variant)]


class FirstTrial(Exception):
    pass


def start_tuning(model: str, db: Path) -> None:
    def stop(progress: Progress) -> None:
        if progress.trials:
            raise FirstTrial

    with suppress(FirstTrial):
        strop.tune(model, db=db, time=60, progress=stop)  # with no budget, it may find no trial worthwhile
        raise RuntimeError("Tuning ended without a trial.")


def created(path: Path) -> Path:
    RecordStore(path, writable=True).close()
    return path


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="zoo:resnet18")
    parser.add_argument("--records", type=int, default=200_000)
    parser.add_argument("--db", type=Path, help="keep the made-up database here, and use it again")
    arguments = parser.parse_args()
    options, model = Options.of(), arguments.model
    with tempfile.TemporaryDirectory() as folder:
        large = arguments.db or Path(folder, "large.db")
        if not large.exists():
            tasks = fill(large, workloads_of(model, options), options, arguments.records)
            print(f"{arguments.records:,} MADE-UP trials of {tasks:,} tasks: {large.stat().st_size >> 20} MiB.\n")
        with closing(sqlite3.connect(large)) as connection, connection:  # a kept one may be from older code
            connection.execute("UPDATE trials SET generator = ?1 WHERE generator != ?1", [generator_digest()])
        empty = (Path(folder, f"{number}.db") for number in count())
        print("| Command | No records, s | Large database, s | Added, s |\n|---|--:|--:|--:|")
        for name, work in {
            "compile": lambda db: strop.compile(model, db=db),
            "compile, no trials of its own": lambda db: strop.compile(model, db=db, threads=61),
            "tune, to the first trial": lambda db: start_tuning(model, db),
        }.items():
            few = min(cpu_seconds(partial(work, created(next(empty)))) for _ in range(2))
            many = min(cpu_seconds(partial(work, large)) for _ in range(2))
            print(f"| {name} | {few:.2f} | {many:.2f} | {many - few:.2f} |", flush=True)


if __name__ == "__main__":
    main()
