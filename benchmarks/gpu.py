#!/usr/bin/env python3
"""Tune ONNX models for a GPU from an empty database, and time them beside eager PyTorch on the same GPU.

PyTorch runs on CUDA or MPS, in float32, with cuDNN's own search on and TF32 off. Each engine has a process, they take
turns, and both are timed from arrays on the host to arrays on the host. Open dimensions need --shapes or --dim.
Prints Markdown. Exits with status 1 if a model fails or the outputs disagree beyond the accuracy budget.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from arguments import add_shape_options, as_file, binding_for, duration, model_name, name_list
from compare import find_models
from markdown_tables import heading, row

import strop
from strop.api.compiling import seeded_feeds
from strop.compiler.accuracy import BUDGET, relative_error
from strop.errors import InputError, StropError
from strop.report.peers.comparison import speedup
from strop.report.peers.rotation import MAX_TURN_S, MIN_ROUNDS
from strop.targets import resolve_target


class Engine:
    def __init__(self, name: str, process: "subprocess.Popen[str]", folder: Path) -> None:
        self.name, self.process, self.folder = name, process, folder
        self.description: str = self._reply()
        self.outputs = list(np.load(folder / f"{name}.npz").values())
        self.rounds: list[list[float]] = []

    def _reply(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            last_words = (self.folder / f"{self.name}.log").read_text().strip().rpartition("\n")[2]
            raise StropError(f"{self.name} ended with status {self.process.wait()}: {last_words}")
        return json.loads(line)

    def take_turn(self) -> None:
        print(MAX_TURN_S, file=self.process.stdin, flush=True)
        self.rounds.append(self._reply())

    @property
    def milliseconds(self) -> str:
        return f"{1e3 * statistics.median(map(statistics.median, self.rounds)):.2f}"


@contextmanager
def started(name: str, python: str, model: Path, device: str, folder: Path) -> Iterator[Engine]:
    command: list[str | Path] = [python, Path(__file__).with_name("gpu_engine.py"), name, model, device]
    command += [folder / "inputs.npz", folder / f"{name}.npz"]
    with (
        (folder / f"{name}.log").open("w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Engine(name, process, folder)
        finally:
            process.kill()


def measure(source: str, options: argparse.Namespace, folder: Path) -> tuple[Engine, Engine]:
    onnx_file, compiled, database = as_file(source, folder), folder / "model.strop", folder / "tuning.db"
    binding = binding_for(onnx_file, options)
    settings: dict[str, Any] = {
        "target": options.target,
        "db": database,
        "shapes": binding.shapes,
        "dims": binding.dims,
    }
    database.touch()
    model = strop.compile(onnx_file, **settings)
    np.savez(folder / "inputs.npz", allow_pickle=False, **seeded_feeds(model, 0))
    with ExitStack() as stack:  # PyTorch first, so that no tuning is spent on a model that it cannot run
        theirs = stack.enter_context(started("torch", options.torch_python, onnx_file, options.torch_device, folder))
        if options.time:
            strop.tune(onnx_file, time=options.time, **settings)
            model = strop.compile(onnx_file, **settings)
        model.save(compiled)
        ours = stack.enter_context(started("strop", sys.executable, compiled, options.target, folder))
        deadline = time.monotonic() + options.seconds
        while len(ours.rounds) < MIN_ROUNDS or time.monotonic() < deadline:
            for engine in (ours, theirs)[:: 1 if len(ours.rounds) % 2 else -1]:
                engine.take_turn()
    return ours, theirs


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sources", nargs="+", metavar="MODEL", help="an .onnx file, a folder of them, or zoo:NAME")
    add("--target", default="metal" if sys.platform == "darwin" else "opencl", help="Strop's (%(default)s)")
    add(
        "--torch-device",
        default="gpu",
        help="such as cuda:1; `cpu` allows processors on both sides, to try this script",
    )
    add("--torch-python", default=sys.executable, metavar="FILE", help="a Python that has torch and onnx (this one)")
    add("--time", type=duration, default="120", help="seconds of tuning each; 0 skips it (%(default)s)")
    add("--seconds", type=duration, default="10", help="seconds for each comparison (%(default)s)")
    add("--only", type=name_list, default="", metavar="NAME,...", help="just the models of these names")
    add_shape_options(parser)
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    is_rehearsal, status, rows, peer = options.torch_device == "cpu", 0, [], "PyTorch"
    try:
        models, gpu = find_models(options.sources, options.only), resolve_target(options.target).gpu
        if not gpu or (gpu.is_cpu and not is_rehearsal):
            raise InputError(f"--target {options.target} is no GPU here. To try the script, add --torch-device cpu")
    except InputError as error:
        parser.error(str(error))
    for source in models:
        print(model_name(source), file=sys.stderr, flush=True)
        try:
            with tempfile.TemporaryDirectory(prefix="strop-bench-") as folder:
                ours, theirs = measure(source, options, Path(folder))
        except (StropError, OSError) as error:  # one bad model must not cost the results of the others
            rows.append(row(model_name(source), f"failed: {error}", "", "", ""))
            status = 1
            continue
        disagreement, ratio = relative_error(ours.outputs, theirs.outputs), speedup(ours.rounds, theirs.rounds)
        rows.append(
            row(model_name(source), ours.milliseconds, theirs.milliseconds, f"{ratio:.2f}x", f"{disagreement:.0e}")
        )
        status, peer = status if disagreement <= BUDGET else 1, theirs.description
    print(f"Strop on {gpu.name} ({options.target}), tuned for {options.time:g} s a model, and {peer}.")
    if is_rehearsal:
        print("PyTorch ran on the processor, so these times mean nothing: they only show that the script works.")
    print("", *heading("Model", "Strop, ms", "PyTorch, ms", "Speed-up", "Disagreement"), *rows, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
