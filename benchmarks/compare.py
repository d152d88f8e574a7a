#!/usr/bin/env python3
"""Tune ONNX models from an empty database, and time them untuned and tuned beside other engines.

Prints Markdown. Exits with status 1 if a model fails or its outputs are outside the accuracy budget.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from arguments import add_shape_options, as_file, binding_for, duration, model_name, name_list, thread_list
from markdown_tables import hardware, heading, row
from programs import Recipe, Tuning
from speed_tables import label, mean_cell, ratio_cell, speed_tables
from speeds import BUILDS, TUNED, UNTUNED, Failure, Speeds, speeds_of_comparison

from strop.api.compiling import seeded_feeds
from strop.compiler.accuracy import BUDGET
from strop.errors import InputError
from strop.ir.loops import Array
from strop.report.peers.bench import SideBySide
from strop.report.peers.comparison import Comparison
from strop.report.peers.engines import check_peers


@dataclass(frozen=True)
class Result:
    model: str
    threads: int
    compile_s: dict[str, float]  # by build
    tuning: Tuning | None
    comparison: Comparison

    @property
    def speeds(self) -> Speeds:
        return speeds_of_comparison(self.model, self.comparison)


def measure(source: str, threads: int, options: argparse.Namespace, folder: Path, database: Path) -> Result:
    """Compile, tune, compile again and compare one model. Its files go in `folder`, and its `database` is new."""
    onnx_file = as_file(source, folder)
    recipe = Recipe(onnx_file, threads, binding_for(onnx_file, options))
    builds: dict[str, Path] = {}
    compile_s: dict[str, float] = {}

    def build(name: str) -> dict[str, Array]:
        start = time.perf_counter()
        model = recipe.compile(database)
        compile_s[name] = time.perf_counter() - start
        builds[name] = folder / f"{name}.strop"
        model.save(builds[name])
        return seeded_feeds(model, 0)

    feeds = build(UNTUNED)
    tuning = None
    if options.time:
        tuning = recipe.tune(options.time, database)
        build(TUNED)
    comparison = SideBySide(builds, onnx_file, options.vs, threads, options.seconds).repeat(feeds)
    return Result(model_name(source), threads, compile_s, tuning, comparison)


# The tables


def markdown(results: Sequence[Result], failures: Sequence[Failure], options: argparse.Namespace) -> Iterator[str]:
    builds = [UNTUNED, TUNED] if options.time else [UNTUNED]
    speeds = [result.speeds for result in results]
    yield from speed_tables(speeds)
    if results:
        yield from cost_table(results, builds)
    yield from scaling_table(speeds, [*builds, *options.vs])
    yield from (f"{failure}\n" for failure in failures)
    tuned = f"Tuned for {options.time:g} s from an empty database. " if options.time else ""
    yield f"{tuned}A ratio above 1 means that the first is faster; it is a median over interleaved rounds."
    yield f"Error is the worst against any peer, as a share of the largest output (budget {BUDGET:.0e};"
    yield "for a quantised model, three times as much as ONNX Runtime differs from itself).\n"
    yield f"{hardware()}. " + ", ".join(f"{name} {version}" for name, version in versions(results).items())


def cost_table(results: Sequence[Result], builds: Sequence[str]) -> Iterator[str]:
    """What it took to get each build."""
    yield from heading(
        "Model",
        "Threads",
        *(f"{label(build)} {step} s" for build in builds for step in ("compile", "load")),
        *(("Trials", "Trials/s", "Tune command s") if TUNED in builds else ()),
    )
    for result in results:
        load_s = {timing.name: timing.load_s for timing in result.comparison.timings}
        cells = [f"{times[build]:.2f}" for build in builds for times in (result.compile_s, load_s)]
        if tuning := result.tuning:
            rate = tuning.trials / tuning.seconds if tuning.trials else 0
            cells += [str(tuning.trials), f"{rate:.1f}", f"{tuning.wall_s:.1f}"]
        yield row(result.model, str(result.threads), *cells)
    yield ""


def scaling_table(results: Sequence[Speeds], engines: Sequence[str]) -> Iterator[str]:
    """Each engine's speed on two threads over its speed on one; nothing unless some model has both."""
    single = {result.model: result.seconds for result in results if result.threads == 1}
    gains = {}
    for result in results:
        if result.threads == 2 and result.model in single:
            one, two = single[result.model], result.seconds
            gains[result.model] = [one[x] / two[x] if x in one and x in two else None for x in engines]
    if gains:
        yield from heading("Two threads over one", *map(label, engines))
        yield from (row(model, *map(ratio_cell, values)) for model, values in gains.items())
        yield row("Geometric mean", *map(mean_cell, zip(*gains.values())))
        yield "\nThe two thread counts are timed at different moments, so these include the machine's drift.\n"


def versions(results: Sequence[Result]) -> dict[str, str]:
    return {"Python": platform.python_version()} | {
        "strop" if timing.name in BUILDS else timing.name: timing.version
        for result in results
        for timing in result.comparison.timings
    }


# The command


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


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help="an .onnx file, a folder of them, or zoo:NAME")
    add("--time", type=duration, default="60", help="seconds of tuning each; 0 skips it (%(default)s)")
    add("--threads", type=thread_list, default="1,2", help="thread counts (%(default)s)")
    add("--vs", type=name_list, default="onnxruntime,openvino", help="peers; ncnn is another (%(default)s)")
    add("--only", type=name_list, default="", metavar="NAME,...", help="just the models of these names")
    add_shape_options(parser)
    add("--seconds", type=duration, default="15", help="seconds for each comparison (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after every model")
    add("--keep", type=Path, metavar="FOLDER", help="keep the tuning databases here, as MODEL-THREADS.db")
    return parser


def kept_database(folder: Path, source: str, threads: int) -> Path:
    return folder / f"{model_name(source).replace(':', '-')}-{threads}.db"


def prepare_folder(folder: Path, runs: Sequence[tuple[str, int]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for model, threads in runs:
        if (database := kept_database(folder, model, threads)).exists():
            raise InputError(f"{database} exists, and tuning must start from nothing: remove it or change --keep")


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
        runs = [(model, threads) for model in models for threads in options.threads]
        if options.keep and options.time:
            prepare_folder(options.keep, runs)
        save(options.json, results, failures)  # a bad path should not wait for the first model
    except (InputError, OSError) as error:
        parser.error(str(error))

    interrupted = False
    for model, threads in runs:
        print(f"{model_name(model)}, threads={threads}", file=sys.stderr, flush=True)
        try:
            with tempfile.TemporaryDirectory(prefix="strop-bench-") as folder:
                database_folder = options.keep if options.keep and options.time else Path(folder)
                database = kept_database(database_folder, model, threads)
                results.append(measure(model, threads, options, Path(folder), database))
        except KeyboardInterrupt:
            interrupted = True
            break
        except Exception as error:  # one bad model must not cost the results of the others
            failures.append(Failure.of(model_name(model), threads, error))
            print(failures[-1], file=sys.stderr)
        save(options.json, results, failures)

    print("\n".join(markdown(results, failures, options)))
    if interrupted:
        return 130
    return 1 if failures or not all(result.comparison.within_budget for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
