"""Does memory stay flat in a long run?

    python benchmarks/long_run.py real|simulated|runs [--count 20000] [--tuner xgb]

`real` tunes small convolutions. `simulated` tunes them with the real coordinator, and builders and devices that make up
their results. `runs` runs a compiled model. Each prints resident memory at every tenth of the way.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from devices import Simulated

import strop
from strop.api.extensions.knobs import with_space
from strop.api.tasks import as_sources
from strop.compiler.options import Options
from strop.measure.labs.remote import RemoteLab
from strop.records.exchange import open_to_write
from strop.tuning.run import TuningRun
from strop.tuning.settings import Settings


class Forgetful(Simulated):
    """It keeps nothing, and so adds no memory of its own."""

    def true_seconds(self, code: str) -> float:
        return 1e-5 * (1 + hash(code) % 1000 / 1000)

    def sleep(self, seconds: float) -> None:
        self.estimates.clear()


def small_tasks() -> strop.TaskList:
    shapes = [(size, filters) for size in range(6, 16) for filters in (16, 24, 32, 40)]
    return strop.tasks([strop.task("conv", (1, 8, n, n), (filters, 8, 3, 3), pads=1) for n, filters in shapes])


def watcher(count: int) -> Callable[[int], None]:
    marks, process = list(range(count, 0, -max(count // 10, 1))), psutil.Process()
    print("| Done | This process, MiB | Largest worker, MiB |\n|--:|--:|--:|")

    def note(done: int) -> None:
        if marks and done >= marks[-1]:
            marks.pop()
            worker = max((child.memory_info().rss for child in process.children()), default=0)
            print(f"| {done} | {process.memory_info().rss / 2**20:.1f} | {worker / 2**20:.1f} |", flush=True)

    return note


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["real", "simulated", "runs"])
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--tuner", default="xgb")
    arguments = parser.parse_args()
    count, tuner, note = arguments.count, arguments.tuner, watcher(arguments.count)
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuning.db")
        if arguments.what == "runs":
            model = strop.compile("zoo:tiny", threads=1)
            feeds = {x.name: np.ones(x.shape, np.float32) for x in model.get_inputs()}
            for done in range(1, count + 1):
                model.run(None, feeds)
                note(done)
        elif arguments.what == "real":
            quick = {"repeat": 1, "min_repeat_ms": 0.1, "threads": 1, "space": "wide", "tuner": tuner}
            strop.tune(small_tasks(), trials=count, db=db, progress=lambda now: note(now.trials), **quick)
        else:
            options = with_space(Options.of(threads=1), "wide", ())
            lab = RemoteLab(options.target, [Forgetful(0, {})], [Forgetful(0, {})])  # type: ignore[list-item]
            with open_to_write(db) as store, lab:
                run = TuningRun(options, Settings(trials=count, tuner=tuner), store, lab, lambda now: note(now.trials))
                run.run(as_sources(small_tasks()))


if __name__ == "__main__":
    main()
