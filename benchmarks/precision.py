#!/usr/bin/env python3
"""Time models at a tolerance beside Strop's own float32 and beside peers in narrow numbers, and measure their errors.

Errors are against ONNX Runtime's float32, on inputs that tuning never saw. Prints Markdown.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from time import monotonic
from types import SimpleNamespace

import numpy as np
import onnx
from arguments import MODEL_HELP, add_shape_options, as_file, binding_for, duration, model_name, name_list, thread_list
from compare_runs import tune
from markdown_tables import hardware, heading, row

import strop
from strop.api.compiling import seeded_feeds
from strop.errors import StropError
from strop.report.peers.agreement import Outputs, disagreement, referee_outputs
from strop.report.peers.bench import MAX_TURN_S, MIN_ROUNDS, speedup
from strop.report.peers.engines import STROP, EngineSetup, Feeds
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

FLOAT32, UNTUNED, TUNED = "float32", "untuned", "tuned"
PEERS = ("openvino", "onnxruntime-static", "onnxruntime-dynamic")
OPSET_BY_CHANNEL = 13  # the first with a scale for each channel
NOISE_INPUTS = 20
UNUSED_SEED = 1000  # tuning draws its noise from lower ones


@dataclass
class Engine:
    """One engine's error on each input, and the times of its runs in each round."""

    errors: list[float]
    rounds: list[list[float]] = field(default_factory=list)


def read_inputs(folder: Path) -> list[Feeds]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def varying_axes(inputs: Sequence[Feeds]) -> set[tuple[str, int]]:
    axes = {(name, axis) for name, x in inputs[0].items() for axis in range(x.ndim)}
    return {(name, axis) for name, axis in axes if len({feeds[name].shape[axis] for feeds in inputs}) > 1}


def built(onnx_file: Path, threads: int, options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """Return Strop's programs. Each is tuned from an empty database of its own."""
    binding = binding_for(onnx_file, options)
    flags = [f"--target={options.target}"]
    flags += [f"--inputs={options.inputs / 'tune'}"] if options.inputs else []
    builds = {FLOAT32: (None, options.float_time), UNTUNED: (options.tolerance, 0)}
    if options.time:
        builds[TUNED] = (options.tolerance, options.time)
    files = {}
    for name, (tolerance, seconds) in builds.items():
        database = folder / f"{name}.db"
        database.touch(exist_ok=False)
        if seconds:
            tolerance_flags = [f"--tolerance={tolerance}"] if tolerance else []
            tuning = tune(onnx_file, seconds, threads, database, binding, *flags, *tolerance_flags)
            print(f"  {name}: {tuning.trials} trials in {tuning.wall_s:.0f} s", file=sys.stderr)
        model = strop.compile(
            onnx_file,
            threads=threads,
            target=options.target,
            db=database,
            shapes=binding.shapes,
            dims=binding.dims,
            inputs=options.inputs and options.inputs / "tune",
            tolerance=tolerance,
        )
        files[name] = folder / f"{name}.strop"
        model.save(files[name])
    return files


def peer_job(peer: str, setup: EngineSetup, inputs: Path | None, folder: Path) -> LoadRequest:
    """OpenVINO picks its own precision. ONNX Runtime runs the int8 file that its quantiser makes."""
    if peer == "openvino":
        return LoadRequest(peer, replace(setup, keeps_float32=False))
    from onnxruntime import quantization

    path = folder / f"{peer}.onnx"
    if peer == "onnxruntime-dynamic":
        quantization.quantize_dynamic(setup.path, path, ["MatMul", "Gemm", "Gather"], per_channel=True)
    else:
        samples = iter(read_inputs(inputs / "tune") if inputs else [setup.feeds])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        unsigned = quantization.QuantType.QUInt8
        model = onnx.load(setup.path)
        if max(entry.version for entry in model.opset_import) < OPSET_BY_CHANNEL:
            model = onnx.version_converter.convert_version(model, OPSET_BY_CHANNEL)
        quantization.quantize_static(model, path, reader, per_channel=True, activation_type=unsigned)
    return LoadRequest("onnxruntime", replace(setup, path=str(path)))


def ask(process: EngineProcess, request: LoadRequest | RunRequest | TimeRequest, expected: type[Reply]) -> Reply:
    reply = process.ask(request, expected)
    if isinstance(reply, FailureReply):
        raise StropError(reply.reason)
    return reply


def measure(source: str, threads: int, options: argparse.Namespace, folder: Path) -> dict[str, Engine]:
    onnx_file = as_file(source, folder)
    files = built(onnx_file, threads, options, folder)
    if options.inputs:
        unseen = read_inputs(options.inputs / "unseen")
    else:
        model = strop.load(files[FLOAT32])
        unseen = [seeded_feeds(model, UNUSED_SEED + number) for number in range(NOISE_INPUTS)]
    setup = EngineSetup(str(onnx_file), unseen[0], threads, varying_axes(unseen))
    references = referee_outputs(setup, unseen)

    jobs = {name: LoadRequest(STROP, replace(setup, path=str(path))) for name, path in files.items()}
    jobs |= {peer: peer_job(peer, setup, options.inputs, folder) for peer in options.vs}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(engine_process()) for name in jobs}
        engines = {}
        for name, process in processes.items():
            ask(process, jobs[name], LoadReply)
            outputs = ask(process, RunRequest(unseen, keep=True), RunReply).outputs
            engines[name] = Engine([error_of(*pair) for pair in zip(outputs, references, strict=True)])
        time_in_turns(processes, engines, len(unseen), options.seconds)
    return engines


def error_of(outputs: Outputs, reference: Outputs) -> float:
    """OpenVINO may know an output by further names."""
    return disagreement({name: outputs[name] for name in reference}, reference)


def time_in_turns(
    processes: Mapping[str, EngineProcess], engines: Mapping[str, Engine], inputs: int, seconds: float
) -> None:
    """Each round has the next input, and another engine goes first."""
    order = deque(processes)
    deadline = monotonic() + seconds
    rounds = 0
    while rounds < MIN_ROUNDS or monotonic() < deadline:
        for name in order:
            reply = ask(processes[name], TimeRequest(MAX_TURN_S, rounds % inputs), TimeReply)
            engines[name].rounds.append(reply.seconds)
        order.rotate()
        rounds += 1


def tables(results: Mapping[tuple[str, int], Mapping[str, Engine]], options: argparse.Namespace) -> Iterator[str]:
    ours = TUNED if options.time else UNTUNED
    pairs = {"Untuned over float32": (UNTUNED, FLOAT32)}
    pairs |= {f"{ours.title()} over {other}": (ours, other) for other in (FLOAT32, *options.vs)}
    yield from heading("Model", "Threads", "ms", *pairs)
    for threads in options.threads:
        ratios = []
        for (model, count), engines in results.items():
            if count == threads:
                ratios.append([speedup(engines[a].rounds, engines[b].rounds) for a, b in pairs.values()])
                milliseconds = 1e3 * np.median([np.median(turn) for turn in engines[ours].rounds])
                yield row(model, str(threads), f"{milliseconds:.3g}", *(f"{ratio:.2f}x" for ratio in ratios[-1]))
        yield row("Geometric mean", str(threads), "", *(f"{geometric_mean(column):.2f}x" for column in zip(*ratios)))

    yield ""
    names = list(dict.fromkeys((UNTUNED, ours, *options.vs)))
    yield from heading("Model", "Threads", *names)
    for (model, threads), engines in results.items():
        yield row(model, str(threads), *(error_text(engines[name].errors, options.tolerance) for name in names))
    yield ""
    yield f"Each error is the median, the largest, and how many inputs are within {options.tolerance:g}. {hardware()}."


def error_text(errors: Sequence[float], tolerance: float) -> str:
    within = sum(error <= tolerance for error in errors)
    return f"{np.median(errors):.1e}, {max(errors):.1e}, {within}/{len(errors)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add("--tolerance", type=float, default=2e-3, help="the error that is allowed (%(default)s)")
    add("--inputs", type=Path, metavar="FOLDER", help="what real_inputs.py wrote; without it, inputs are noise")
    add("--time", type=duration, default="60", help="seconds of tuning at the tolerance; 0 skips it (%(default)s)")
    add("--float-time", type=duration, default="60", help="the same for float32 (%(default)s)")
    add("--threads", type=thread_list, default="1,2", help="thread counts (%(default)s)")
    add("--target", default="native", help="of Strop's programs (%(default)s)")
    add("--vs", type=name_list, default="openvino", help=f"any of {', '.join(PEERS)} (%(default)s)")
    add_shape_options(parser)
    add("--seconds", type=duration, default="10", help="seconds for each comparison (%(default)s)")
    add("--keep", type=Path, metavar="FOLDER", help="keep the databases and programs in new folders here")
    options = parser.parse_args()
    if unknown := set(options.vs) - set(PEERS):
        parser.error(f"unknown peer {unknown.pop()!r}: choose from {', '.join(PEERS)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.disable(logging.WARNING)  # the quantiser's advice

    results = {}
    with tempfile.TemporaryDirectory(prefix="strop-bench-") as scratch:
        for source in options.sources:
            for threads in options.threads:
                print(f"{model_name(source)}, threads={threads}", file=sys.stderr, flush=True)
                folder = Path(options.keep or scratch) / f"{model_name(source).replace(':', '-')}-{threads}"
                folder.mkdir(parents=True)
                results[model_name(source), threads] = measure(source, threads, options, folder)
    print("\n".join(tables(results, options)))


if __name__ == "__main__":
    main()
