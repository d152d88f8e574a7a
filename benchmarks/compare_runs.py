"""The measurements behind compare.py: one model, on one number of threads."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from arguments import as_file, binding_for, model_name

import strop
from strop.api.compiling import seeded_feeds
from strop.errors import StropError
from strop.frontends.onnx import Binding
from strop.ir.loops import Array
from strop.report.peers.bench import Comparison, compare_many

UNTUNED, TUNED = "untuned", "tuned"


@dataclass(frozen=True)
class Tuning:
    trials: int
    seconds: float  # by the command's own account
    wall_s: float  # from its start to its exit


@dataclass(frozen=True)
class Result:
    model: str
    threads: int
    compile_s: dict[str, float]  # by build
    tuning: Tuning | None
    comparison: Comparison


@dataclass(frozen=True)
class Failure:
    model: str
    threads: int
    reason: str


def measure(source: str, threads: int, options: argparse.Namespace, folder: Path) -> Result:
    """Compile, tune, compile again and compare one model, keeping its files in an empty folder."""
    onnx_file = as_file(source, folder)
    binding = binding_for(onnx_file, options)
    database = kept_database(options.keep if options.keep and options.time else folder, source, threads)
    database.touch(exist_ok=False)
    builds: dict[str, Path] = {}
    compile_s: dict[str, float] = {}

    def build(name: str) -> dict[str, Array]:
        start = time.perf_counter()
        model = strop.compile(onnx_file, threads=threads, db=database, shapes=binding.shapes, dims=binding.dims)
        compile_s[name] = time.perf_counter() - start
        builds[name] = folder / f"{name}.strop"
        model.save(builds[name])
        return seeded_feeds(model, 0)

    feeds = build(UNTUNED)
    tuning = None
    if options.time:
        tuning = tune(onnx_file, options.time, threads, database, binding)
        build(TUNED)
    comparison = compare_many(builds, onnx_file, feeds, options.vs, threads, options.seconds)
    return Result(model_name(source), threads, compile_s, tuning, comparison)


def kept_database(folder: Path, source: str, threads: int) -> Path:
    return folder / f"{model_name(source).replace(':', '-')}-{threads}.db"


def tune(onnx_file: Path, seconds: float, threads: int, database: Path, binding: Binding, *flags: str) -> Tuning:
    """Tune through the command line, so that the wall time is what a user would wait."""
    command = [sys.executable, "-m", "strop", "tune", str(onnx_file.absolute()), "--json", *flags]
    command += ["--time", f"{seconds:g}", "--threads", str(threads), "--db", str(database)]
    command += [f"--shapes={name}:{'x'.join(map(str, shape))}" for name, shape in binding.shapes.items()]
    command += [f"--dim={name}={size}" for name, size in binding.dims.items()]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    wall_s = time.perf_counter() - start
    if done.returncode:
        last_lines = " ".join(done.stderr.strip().splitlines()[-3:])
        raise StropError(f"strop tune ended with status {done.returncode}: {last_lines}")
    summary = json.loads(done.stdout)
    return Tuning(summary["trials"], summary["seconds"], wall_s)
