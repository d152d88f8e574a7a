#!/usr/bin/env python3
"""Run packages that wrap ONNX Runtime, as they are and with Strop swapped in. Compare their results and times.

    python benchmarks/packages.py                      every package that is installed
    python benchmarks/packages.py magika --tune 60     also after recording its requests and tuning for 60 s

Each engine has a process of its own, and they take turns. Times are medians of the package's whole work, with its own
Python code. "Start" is from importing the package to the first result. Strop begins with no tuning records.
The status is 1 if any results differ.
"""

import argparse
import gc
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from markdown_tables import hardware, heading, row
from package_jobs import JOBS, Results, Work

import strop

TOLERANCE = 2e-3  # of an array's largest magnitude
PAUSE_SECONDS = 0.2  # after a turn, in which that engine's threads stop spinning

_work: Work  # in an engine's process


def _start(package: str, is_swapped: bool, environment: dict[str, str]) -> tuple[Results, float]:
    global _work
    os.environ.update(environment, ORT_DISABLE_TELEMETRY="1")
    start = time.perf_counter()
    import onnxruntime

    original = onnxruntime.InferenceSession
    if is_swapped:
        onnxruntime.InferenceSession = strop.InferenceSession
    _work = JOBS[package]()
    results = _work()
    seconds = time.perf_counter() - start
    sessions = {type(held) for held in gc.get_objects() if issubclass(type(held), original)}
    if sessions != {onnxruntime.InferenceSession}:
        raise RuntimeError(f"{package} was to use {onnxruntime.InferenceSession}, and has made {sessions}")
    return results, seconds


def _time_work() -> float:
    start = time.perf_counter()
    _work()
    return time.perf_counter() - start


@dataclass
class Engine:
    name: str
    process: ProcessPoolExecutor
    results: Results
    start_seconds: float
    seconds: list[float] = field(default_factory=list)


def started(stack: ExitStack, name: str, package: str, **environment: str) -> Engine:
    process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    return Engine(name, process, *process.submit(_start, package, name != "ONNX Runtime", environment).result())


def difference(ours: Results, theirs: Results) -> float:
    """Return the largest error of any array, or infinity if anything else is not equal."""
    errors = [0.0]
    for name in ours | theirs:
        got, wanted = ours.get(name), theirs.get(name)
        if isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray):
            is_alike = got.shape == wanted.shape
            errors.append(np.abs(got - wanted).max() / np.abs(wanted).max() if is_alike else np.inf)
        elif got != wanted:
            errors.append(np.inf)
    return float(np.max(errors))


def compare(package: str, rounds: int, tune_seconds: float, folder: Path) -> bool:
    """Print a row for each engine, and return whether they agree."""
    with ExitStack() as stack:
        engines = [started(stack, "ONNX Runtime", package)]
        engines.append(started(stack, "Strop", package, STROP_DB=str(folder / "none.db")))
        if tune_seconds:
            db = str(folder / "tuned.db")
            with ExitStack() as recording:
                started(recording, "Strop", package, STROP_DB=db, STROP_RECORD=str(folder / "recorded"))
            strop.tune(folder / "recorded", time=tune_seconds, db=db)
            engines.append(started(stack, "Strop, tuned", package, STROP_DB=db))
        for _ in range(rounds):
            for engine in engines:
                time.sleep(PAUSE_SECONDS)
                engine.seconds.append(engine.process.submit(_time_work).result())

    peer = engines[0]
    errors = [difference(engine.results, peer.results) for engine in engines]
    for engine, error in zip(engines, errors):
        times = [f"{engine.start_seconds:.1f}", "", ""]
        if engine.seconds:
            seconds = statistics.median(engine.seconds)
            times[1:] = f"{seconds * 1e3:.1f}", f"{statistics.median(peer.seconds) / seconds:.2f}x"
        agreement = f"{error:.0e}" if error <= TOLERANCE else f"DIFFERS: {error:.0e}"
        print(row(package, engine.name, *times, "" if engine is peer else agreement), flush=True)
    return all(error <= TOLERANCE for error in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=7, help="timed turns of each engine; 0 only compares results")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="for each package")
    options = parser.parse_args()
    installed = list(filter(find_spec, JOBS))
    packages = options.packages or installed
    if not packages or not set(packages) <= set(installed):
        parser.error(f"name packages that are installed, among {', '.join(JOBS)}")

    print(hardware(), end="\n\n")
    print(*heading("Package", "Engine", "Start s", "Work ms", "Speed", "Difference"), sep="\n")
    agreements = []
    for package in packages:
        with TemporaryDirectory() as folder:
            agreements.append(compare(package, options.rounds, options.tune, Path(folder)))
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
