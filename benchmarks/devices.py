"""How well do N devices share a run? The devices are SIMULATED: they sleep, and make up their timings.

    python benchmarks/devices.py [MODEL] [--devices 1,2,4,8,16,32] [--latency 0.1] [--real-builds]

The coordinator is real: tuning loop, search, cost model, lab and database. A device sleeps for half the latency
to verify a candidate, and for the other half to time it or a control. Builders are simulated too, one for each device,
unless --real-builds uses this machine's cores. Efficiency is trials a second over N times those of one device.
The last row has no latency at all, so it shows the most that the coordinator can feed.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, cast

import strop
from strop.api.tasks import as_sources
from strop.compiler.build import BuiltKernel
from strop.compiler.limits import Peaks
from strop.compiler.options import Options
from strop.measure.labs.remote import RemoteLab, builders_for
from strop.measure.process import Worker
from strop.measure.work import kernels
from strop.measure.work.peaks import measure_peaks
from strop.records.exchange import open_to_write
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.run import TuningRun
from strop.tuning.settings import Settings

PEAKS = Peaks(200e9, 200e9, 60e9, 20e9)
MISJUDGED, NOISE = 0.15, 0.02  # how far a kernel's true time is from its estimate, and a timing from the true time


class Simulated:
    """In the place of a worker, as a builder or a device."""

    name = "a simulated device"

    def __init__(self, seconds: float, estimates: dict[str, float]) -> None:
        self.seconds, self.estimates, self.slept = seconds, estimates, 0.0

    def call(self, timeout: float, function: object, *args: Any) -> object:
        match function:
            case kernels.build_if_new:
                self.sleep(self.seconds)
                return BuiltKernel(f"{args[0].variant.id} {args[1]}", b"", (), {}, 0, 0)
            case kernels.verify:
                self.sleep(self.seconds / 2)
                workload, schedule, built = args
                self.estimates[built.digest] = schedule.estimate(workload) / CYCLES_PER_SECOND
                return kernels.KernelVerdict(0, "")
            case kernels.time_kernels:
                self.sleep(self.seconds / 2 * len(args[1]))
                return [self.true_seconds(built.digest) * random.lognormvariate(0, NOISE) for built in args[1]]
        return PEAKS if function is measure_peaks else None

    def true_seconds(self, code: str) -> float:
        return self.estimates[code] * random.Random(code).lognormvariate(0, MISJUDGED)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        self.slept += seconds

    def interrupt(self) -> None:
        pass

    close = renew_if_worn = interrupt


class Figures(NamedTuple):
    trials: int
    rate: float  # trials a second
    busy: float  # the share of their time in which the devices worked
    coordinator: float  # its seconds a trial


def run(tasks: strop.TaskList, devices: int, latency: float, build: float | None, seconds: float) -> Figures:
    options, estimates = Options.of(threads=4), dict[str, float]()
    workers = [Simulated(latency, estimates) for _ in range(devices)]
    builders = builders_for(devices) if build is None else [Simulated(build, estimates) for _ in workers]
    with (
        tempfile.TemporaryDirectory() as folder,
        open_to_write(Path(folder) / "tuning.db") as store,
        RemoteLab(options.target, cast(list[Worker], builders), cast(list[Worker], workers)) as lab,
    ):
        result = TuningRun(options, Settings(seconds=seconds), store, lab, lambda _: None).run(as_sources(tasks))
    searched = sum(result.spent_s[activity] for activity in ("search", "build", "verify", "measure"))
    busy = sum(worker.slept for worker in workers) / devices / searched
    return Figures(result.trials, result.trials / searched, busy, result.spent_s["search"] / max(result.trials, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="zoo:resnet18")
    parser.add_argument("--devices", default="1,2,4,8,16,32", type=lambda text: [int(n) for n in text.split(",")])
    parser.add_argument("--latency", type=float, default=0.1, help="simulated seconds a candidate on a device")
    parser.add_argument("--build-latency", type=float, default=0.05, help="simulated seconds to build a candidate")
    parser.add_argument("--real-builds", action="store_true")
    parser.add_argument("--seconds", type=float, default=10, help="of tuning, for each row")
    arguments = parser.parse_args()
    tasks = strop.tasks(arguments.model, ops="conv,conv_transpose,matmul")
    build = None if arguments.real_builds else arguments.build_latency
    run(tasks, 8, 0, 0, arguments.seconds / 4)  # or the first row alone would pay for filling the caches

    builds = "real builds" if build is None else f"SIMULATED builds of {build} s"
    print(f"{arguments.model}: SIMULATED devices at {arguments.latency} s a candidate, {builds}, real coordinator.\n")
    print("| Devices | Trials | Trials a second | Efficiency | Devices busy | Coordinator ms a trial |")
    print("|--:|--:|--:|--:|--:|--:|")
    single = 0.0
    for count in sorted({1, *arguments.devices}):
        trials, rate, busy, own = run(tasks, count, arguments.latency, build, arguments.seconds)
        single = single or rate
        print(f"| {count} | {trials} | {rate:.1f} | {rate / count / single:.0%} | {busy:.0%} | {own * 1e3:.1f} |")
    trials, rate, _, own = run(tasks, max(arguments.devices), 0, 0, arguments.seconds)
    print(f"| no latency | {trials} | {rate:.1f} | | | {own * 1e3:.1f} |")
    print(f"\nThe coordinator is the limit from about {rate / single:.0f} such devices.")


if __name__ == "__main__":
    main()
