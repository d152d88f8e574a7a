#!/usr/bin/env python3
"""Time models at a tolerance beside Strop's own float32 and beside peers in narrow numbers, and measure their errors.

Errors are against ONNX Runtime's float32, on inputs that tuning never saw. Prints Markdown.
"""

import argparse
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import onnx
from arguments import MODEL_HELP, add_shape_options, as_file, binding_for, duration, model_name, name_list, thread_list
from markdown_tables import hardware
from programs import Recipe
from speed_tables import speed_tables
from speeds import (
    BUILDS,
    FLOAT32,
    ONNX_RUNTIME,
    ONNX_RUNTIME_INT8,
    OPENVINO,
    OPENVINO_NARROW,
    TUNED,
    UNTUNED,
    Errors,
    Speeds,
    in_turns,
    speeds_of_rounds,
)

import strop
from strop.api.compiling import seeded_feeds
from strop.compiler.samples import read_arrays, request_files
from strop.errors import StropError
from strop.report.peers.agreement import Outputs, disagreement
from strop.report.peers.engines import STROP, EngineSetup, Feeds
from strop.report.peers.rotation import MAX_TURN_S, MIN_ROUNDS
from strop.report.peers.worker import (
    EngineProcess,
    FailureReply,
    LoadReply,
    LoadRequest,
    Reply,
    RunReply,
    RunRequest,
    TimeReply,
    TimeRequest,
    engine_process,
)

NARROW_PEERS = {OPENVINO_NARROW: OPENVINO, ONNX_RUNTIME_INT8: ONNX_RUNTIME}  # with their packages
OPSET_BY_CHANNEL = 13  # the first with a scale for each channel
NOISE_INPUTS = 20
UNUSED_SEED = 1000  # tuning draws its noise from lower ones
WORST_ERROR = 1e9  # stands for infinity, which JSON lacks


def read_inputs(folder: Path) -> list[Feeds]:
    return list(map(read_arrays, request_files(folder)))


def varying_axes(inputs: Sequence[Feeds]) -> set[tuple[str, int]]:
    axes = {(name, axis) for name, x in inputs[0].items() for axis in range(x.ndim)}
    return {(name, axis) for name, axis in axes if len({feeds[name].shape[axis] for feeds in inputs}) > 1}


def built(onnx_file: Path, threads: int, options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """Return Strop's programs. Each has a database of its own, which starts empty unless --float-db is given."""
    inputs = options.inputs and options.inputs / "tune"
    wide = Recipe(onnx_file, threads, binding_for(onnx_file, options), options.target, inputs)
    narrow = replace(wide, tolerance=options.tolerance)
    if options.float_db:
        shutil.copy(options.float_db, folder / f"{FLOAT32}.db")
    builds = {FLOAT32: (wide, 0 if options.float_db else options.float_time), UNTUNED: (narrow, 0)}
    if options.time:
        builds[TUNED] = (narrow, options.time)
    files = {}
    for name, (recipe, seconds) in builds.items():
        database = folder / f"{name}.db"
        if seconds:
            tuning = recipe.tune(seconds, database)
            print(f"  {name}: {tuning.trials} trials in {tuning.wall_s:.0f} s", file=sys.stderr)
        files[name] = folder / f"{name}.strop"
        recipe.compile(database).save(files[name])
    return files


def peer_job(peer: str, setup: EngineSetup, inputs: Path | None, folder: Path) -> LoadRequest:
    if peer == OPENVINO_NARROW:  # it picks its own precision
        return LoadRequest(OPENVINO, replace(setup, keeps_float32=False))
    path = folder / f"{peer}.onnx"
    quantize(setup.path, path, read_inputs(inputs / "tune") if inputs else [setup.feeds])
    return LoadRequest(ONNX_RUNTIME, replace(setup, path=str(path)))


def quantize(source: str, path: Path, samples: Sequence[Feeds]) -> None:
    """Run ONNX Runtime's quantiser. A transformer is faster and more accurate if it is quantised dynamically."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.disable(logging.WARNING)  # the quantiser's advice
    from onnxruntime import quantization

    model = onnx.load(source)
    if not any(node.op_type == "Conv" for node in model.graph.node):
        quantization.quantize_dynamic(source, path, ["MatMul", "Gemm", "Gather"], per_channel=True)
        return
    if max(entry.version for entry in model.opset_import) < OPSET_BY_CHANNEL:
        model = onnx.version_converter.convert_version(model, OPSET_BY_CHANNEL)
    remaining = iter(samples)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    quantization.quantize_static(model, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8)


def ask(process: EngineProcess, request: LoadRequest | RunRequest | TimeRequest, expected: type[Reply]) -> Reply:
    reply = process.ask(request, expected)
    if isinstance(reply, FailureReply):
        raise StropError(reply.reason)
    return reply


def measure(source: str, threads: int, options: argparse.Namespace, folder: Path) -> Speeds:
    onnx_file = as_file(source, folder)
    files = built(onnx_file, threads, options, folder)
    if options.inputs:
        unseen = read_inputs(options.inputs / "unseen")
    else:
        model = strop.load(files[FLOAT32])
        unseen = [seeded_feeds(model, UNUSED_SEED + number) for number in range(NOISE_INPUTS)]
    setup = EngineSetup(str(onnx_file), unseen[0], threads, varying_axes(unseen))

    jobs = {name: LoadRequest(STROP, replace(setup, path=str(path))) for name, path in files.items()}
    jobs[ONNX_RUNTIME] = LoadRequest(ONNX_RUNTIME, setup)
    jobs |= {peer: peer_job(peer, setup, options.inputs, folder) for peer in options.vs}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(engine_process()) for name in jobs}
        versions = {name: ask(processes[name], job, LoadReply).version for name, job in jobs.items()}
        outputs = {name: ask(processes[name], RunRequest(unseen, keep=True), RunReply).outputs for name in jobs}

        def turn(name: str, number: int) -> list[float]:
            """Each round has the next input."""
            return ask(processes[name], TimeRequest(MAX_TURN_S, number % len(unseen)), TimeReply).seconds

        rounds = in_turns(list(jobs), turn, MIN_ROUNDS, options.seconds)

    speeds = speeds_of_rounds(model_name(source), threads, rounds)
    speeds.versions = {jobs[name].engine: version for name, version in versions.items() if name not in BUILDS}
    for name in jobs:
        if name not in (FLOAT32, ONNX_RUNTIME):
            speeds.errors[name] = errors_of(outputs[name], outputs[ONNX_RUNTIME], options.tolerance)
    return speeds


def errors_of(outputs: Sequence[Outputs], references: Sequence[Outputs], tolerance: float) -> Errors:
    errors = []
    for got, want in zip(outputs, references, strict=True):
        shared = {name: got[name] for name in want}  # OpenVINO may know an output by further names
        errors.append(min(disagreement(shared, want), WORST_ERROR))
    return Errors(median(errors), max(errors), sum(error <= tolerance for error in errors), len(errors))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add("--tolerance", type=float, default=2e-3, help="the error that is allowed (%(default)s)")
    add("--inputs", type=Path, metavar="FOLDER", help="what real_inputs.py wrote; without it, inputs are noise")
    add("--time", type=duration, default="60", help="seconds of tuning at the tolerance; 0 skips it (%(default)s)")
    add("--float-time", type=duration, default="60", help="the same for float32 (%(default)s)")
    add("--float-db", type=Path, metavar="FILE", help="take float32's tuning from this database instead")
    add("--threads", type=thread_list, default="1,2", help="thread counts (%(default)s)")
    add("--target", default="native", help="of Strop's programs (%(default)s)")
    add("--vs", type=name_list, default=OPENVINO_NARROW, help=f"any of {', '.join(NARROW_PEERS)} (%(default)s)")
    add_shape_options(parser)
    add("--seconds", type=duration, default="10", help="seconds for each comparison (%(default)s)")
    add("--keep", type=Path, metavar="FOLDER", help="keep the databases and programs in new folders here")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if unknown := set(options.vs) - set(NARROW_PEERS):
        parser.error(f"unknown peer {unknown.pop()!r}: choose from {', '.join(NARROW_PEERS)}")

    results = []
    with tempfile.TemporaryDirectory(prefix="strop-bench-") as scratch:
        for source in options.sources:
            for threads in options.threads:
                print(f"{model_name(source)}, threads={threads}", file=sys.stderr, flush=True)
                folder = Path(options.keep or scratch) / f"{model_name(source).replace(':', '-')}-{threads}"
                folder.mkdir(parents=True)
                results.append(measure(source, threads, options, folder))
    print(*speed_tables(results), f"The tolerance is {options.tolerance:g}. {hardware()}.", sep="\n")


if __name__ == "__main__":
    main()
