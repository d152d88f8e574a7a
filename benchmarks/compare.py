#!/usr/bin/env python3
"""Tune ONNX models from an empty database, and time them untuned and tuned beside other engines.

Prints Markdown. Exits with status 1 if a model fails or its outputs are outside the accuracy budget.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx
import psutil

import strop
from strop.compiler.accuracy import BUDGET, seeded_inputs
from strop.errors import InputError, StropError
from strop.frontend import load_proto
from strop.ir.tensor import Shape, TensorType
from strop.report.bench import Comparison, compare_many
from strop.report.engines import check_peers
from strop.report.tables import milliseconds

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
    database, onnx_file = folder / "tuning.db", Path(source)
    if source.startswith("zoo:"):
        onnx_file = folder / "model.onnx"
        onnx.save(load_proto(source), onnx_file)
    shapes = open_shapes(onnx_file, dict(options.shapes))
    database.touch()
    builds: dict[str, Path] = {}
    compile_s: dict[str, float] = {}

    def build(name: str) -> dict[str, TensorType]:
        start = time.perf_counter()
        model = strop.compile(onnx_file, threads=threads, db=database, shapes=shapes)
        compile_s[name] = time.perf_counter() - start
        builds[name] = folder / f"{name}.strop"
        model.save(builds[name])
        return {value.name: TensorType(tuple(value.shape), value.dtype) for value in model.get_inputs()}

    feeds = seeded_inputs(build(UNTUNED), 0)
    tuning = None
    if options.time:
        tuning = tune(onnx_file, options.time, threads, database, shapes)
        build(TUNED)
    comparison = compare_many(builds, onnx_file, feeds, options.vs, threads, options.seconds)
    return Result(model_name(source), threads, compile_s, tuning, comparison)


def open_shapes(onnx_file: Path, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """Those of `shapes` that this model needs, since one set of options serves a whole folder."""
    if not shapes:
        return {}
    return {
        value.name: shapes[value.name]
        for value in onnx.load(onnx_file, load_external_data=False).graph.input
        if value.name in shapes and not min((d.dim_value for d in value.type.tensor_type.shape.dim), default=0) > 0
    }


def tune(onnx_file: Path, seconds: float, threads: int, database: Path, shapes: dict[str, Shape]) -> Tuning:
    """Tune through the command line, so that the wall time is what a user would wait."""
    command = [sys.executable, "-m", "strop", "tune", str(onnx_file.absolute()), "--json"]
    command += ["--time", f"{seconds:g}", "--threads", str(threads), "--db", str(database)]
    command += [f"--shapes={name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    wall_s = time.perf_counter() - start
    if done.returncode:
        last_lines = " ".join(done.stderr.strip().splitlines()[-3:])
        raise StropError(f"strop tune ended with status {done.returncode}: {last_lines}")
    summary = json.loads(done.stdout)
    return Tuning(summary["trials"], summary["seconds"], wall_s)


def speed_table(results: Sequence[Result], builds: Sequence[str], peers: Sequence[str]) -> Iterator[str]:
    """Latencies, then each build's speed over each peer, for results with the same thread count."""
    engines = [*builds, *peers]
    pairs = [(build, peer) for build in builds for peer in peers] + [(b, builds[0]) for b in builds[1:]]
    yield from heading(
        "Model",
        *(f"{engine} ms" for engine in engines),
        *(f"{build} vs {other}" for build, other in pairs),
        *(f"{build} error" for build in builds),
    )
    ratios: dict[tuple[str, str], list[float]] = {pair: [] for pair in pairs}
    for result in results:
        timings = [result.comparison.timing(engine) for engine in engines]
        matches = [result.comparison.match(other, build) for build, other in pairs]
        for match in filter(None, matches):
            ratios[match.name, match.peer].append(match.speedup)
        yield row(
            result.model,
            *(milliseconds(timing.median_s) if timing else "refused" for timing in timings),
            *(f"{match.speedup:.2f}x" if match else "" for match in matches),
            *(error_cell(result.comparison, build, peers) for build in builds),
        )
    means = [mean_cell(values, len(results)) for values in ratios.values()]
    yield row("Geometric mean", *[""] * len(engines), *means, *[""] * len(builds))


def error_cell(comparison: Comparison, build: str, peers: Sequence[str]) -> str:
    errors = [match.error for peer in peers if (match := comparison.match(peer, build))]
    return f"{max(errors):.1e}" if errors else "unchecked"


def mean_cell(ratios: Sequence[float], models: int) -> str:
    if not ratios:
        return ""
    coverage = f" ({len(ratios)} of {models})" if len(ratios) < models else ""
    return f"**{statistics.geometric_mean(ratios):.2f}x**{coverage}"


def cost_table(results: Sequence[Result], builds: Sequence[str]) -> Iterator[str]:
    """What it took to get each build."""
    yield from heading(
        "Model",
        *(f"{build} {step} s" for build in builds for step in ("compile", "load")),
        *(("Trials", "Trials/s", "Tune command s") if TUNED in builds else ()),
    )
    for result in results:
        load_s = {timing.name: timing.load_s for timing in result.comparison.timings}
        cells = [f"{times[build]:.2f}" for build in builds for times in (result.compile_s, load_s)]
        if tuning := result.tuning:
            rate = tuning.trials / tuning.seconds if tuning.trials else 0
            cells += [str(tuning.trials), f"{rate:.1f}", f"{tuning.wall_s:.1f}"]
        yield row(result.model, *cells)


def heading(first: str, *numeric: str) -> Iterator[str]:
    yield row(first, *numeric)
    yield "|---|" + "--:|" * len(numeric)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def problems(results: Sequence[Result], failures: Sequence[Failure]) -> Iterator[str]:
    for failure in failures:
        yield f"- {failure.model}, threads={failure.threads}: FAILED: {failure.reason}"
    for result in results:
        where = f"- {result.model}, threads={result.threads}"
        for refusal in result.comparison.refusals:
            yield f"{where}: {refusal.name} refused the model: {refusal.reason}"
        for match in result.comparison.matches:
            if not match.within_budget:
                yield f"{where}: OVER BUDGET: {match.name} differs from {match.peer} by {match.error:.1e}"


def markdown(results: Sequence[Result], failures: Sequence[Failure], options: argparse.Namespace) -> Iterator[str]:
    builds = [UNTUNED, TUNED] if options.time else [UNTUNED]
    for threads in options.threads:
        if group := [result for result in results if result.threads == threads]:
            yield f"## {threads} thread{'s' * (threads != 1)}\n"
            yield from speed_table(group, builds, options.vs)
            yield ""
            yield from cost_table(group, builds)
            yield ""
    if lines := list(problems(results, failures)):
        yield from ["## Problems\n", *lines, ""]
    tuned = f"Tuned for {options.time:g} s from an empty database. " if options.time else ""
    yield f"{tuned}A ratio above 1 means that the first is faster; it is a median over interleaved rounds."
    yield f"Error is the worst against any peer, as a share of the largest output (budget {BUDGET:.0e}).\n"
    yield f"{hardware()}. " + ", ".join(f"{name} {version}" for name, version in versions(results).items())


def hardware() -> str:
    processor = platform.machine()
    with suppress(OSError, StopIteration, subprocess.CalledProcessError):
        if platform.system() == "Darwin":
            processor = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            processor = next(line.partition(":")[2] for line in lines if line.startswith("model name"))
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} hardware threads"
    return f"{processor.strip()} ({cores}), {platform.system()} {platform.machine()}"


def versions(results: Sequence[Result]) -> dict[str, str]:
    return {"Python": platform.python_version()} | {
        "strop" if timing.name in result.compile_s else timing.name: timing.version
        for result in results
        for timing in result.comparison.timings
    }


def model_name(source: str) -> str:
    return source if source.startswith("zoo:") else Path(source).stem


def find_models(sources: Sequence[str], only: Sequence[str]) -> list[str]:
    models = []
    for source in sources:
        if Path(source).is_dir():
            models += sorted(map(str, Path(source).glob("*.onnx")))
        elif source.startswith("zoo:") or Path(source).is_file():
            models.append(source)
        else:
            raise InputError(f"{source}: no such file or folder")
    if not models:
        raise InputError(f"no .onnx files in {', '.join(sources)}")
    known = list(map(model_name, models))
    if unknown := [name for name in only if name not in known]:
        raise InputError(f"no model is called {', '.join(unknown)}: choose from {', '.join(known)}")
    return [model for model in models if not only or model_name(model) in only]


def name_list(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def thread_list(text: str) -> list[int]:
    counts = list(map(int, name_list(text)))
    if min(counts) < 1:
        raise ValueError(text)
    return counts


def duration(text: str) -> float:
    seconds = float(text.removesuffix("s"))
    if not 0 <= seconds < math.inf:
        raise ValueError(text)
    return seconds


def named_shape(text: str) -> tuple[str, Shape]:
    name, sizes = text.rsplit(":", 1)
    return name, tuple(map(int, sizes.split("x")))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help="an .onnx file, a folder of them, or zoo:NAME")
    add("--time", type=duration, default="60", help="seconds of tuning each; 0 skips it (%(default)s)")
    add("--threads", type=thread_list, default="1,2", help="thread counts (%(default)s)")
    add("--vs", type=name_list, default="onnxruntime,openvino", help="peers (%(default)s)")
    add("--only", type=name_list, default="", metavar="NAME,...", help="just the models of these names")
    add(
        "--shapes",
        type=named_shape,
        action="append",
        default=[],
        metavar="NAME:1x3x224x224",
        help="for each model whose input of this name has open dimensions; repeatable",
    )
    add("--seconds", type=duration, default="15", help="seconds for each comparison (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after every model")
    return parser


def save(path: Path | None, results: Sequence[Result], failures: Sequence[Failure]) -> None:
    if path:
        data = {"hardware": hardware(), "versions": versions(results), "results": results}
        path.write_bytes(msgspec.json.format(msgspec.json.encode(data | {"failures": failures})) + b"\n")


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    os.environ["STROP_CACHE"] = "off"  # compile times are those of a first meeting
    results: list[Result] = []
    failures: list[Failure] = []
    try:
        check_peers(options.vs)
        models = find_models(options.sources, options.only)
        save(options.json, results, failures)  # a bad path should not wait for the first model
    except (InputError, OSError) as error:
        parser.error(str(error))

    interrupted = False
    for model, threads in [(model, threads) for model in models for threads in options.threads]:
        print(f"{model_name(model)}, threads={threads}", file=sys.stderr, flush=True)
        try:
            with tempfile.TemporaryDirectory(prefix="strop-bench-") as folder:
                results.append(measure(model, threads, options, Path(folder)))
        except KeyboardInterrupt:
            interrupted = True
            break
        except Exception as error:  # one bad model must not cost the results of the others
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"  failed: {reason}", file=sys.stderr)
            failures.append(Failure(model_name(model), threads, reason))
        save(options.json, results, failures)

    print("\n".join(markdown(results, failures, options)))
    if interrupted:
        return 130
    return 1 if failures or not all(result.comparison.within_budget for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
