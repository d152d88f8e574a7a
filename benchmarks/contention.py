#!/usr/bin/env python3
"""Latency on two threads when they cannot have a core each, beside one thread and ONNX Runtime. Linux only."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from arguments import MODEL_HELP, add_shape_options, as_file, binding_for, duration, name_list
from markdown_tables import hardware, heading, row

import strop
from strop.api.compiling import seeded_feeds
from strop.report.peers.bench import SideBySide
from strop.report.peers.comparison import Comparison
from strop.report.peers.engines import check_peers
from strop.report.tables import milliseconds

PEER = "onnxruntime"
SPIN = "import os\nwhile os.getppid() == {parent}: sum(range(100_000))"  # ends by itself if this script is killed


@contextmanager
def busy(core: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN.format(parent=os.getpid())]) as spinner:
        try:
            psutil.Process(spinner.pid).cpu_affinity([core])
            yield
        finally:
            spinner.kill()


def cells(comparison: Comparison, baseline: Comparison) -> Iterator[str]:
    """For each engine: its latency, its upper quartile, and its latency as a multiple of that on one thread."""
    for timing, single in zip(comparison.timings, baseline.timings, strict=True):
        yield milliseconds(timing.median_s)
        yield milliseconds(timing.upper_quartile_s)
        yield f"{timing.median_s / single.median_s:.2f}x"


def core_list(text: str) -> Sequence[int]:
    return list(map(int, name_list(text)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=MODEL_HELP)
    add("--seconds", type=duration, default="6", help="seconds for each of the four comparisons (%(default)s)")
    add("--cores", type=core_list, metavar="A,B", help="two processors that share no core; by default the first two")
    add("--db", type=Path, help="a tuning database; by default the model is untuned")
    add_shape_options(parser)
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux can confine a process to a core")
    allowed = psutil.Process().cpu_affinity() or []
    cores = options.cores or allowed[:2]
    if len(cores) != 2 or len(set(cores).intersection(allowed)) != 2:
        parser.error(f"two of the processors {allowed} are needed")
    check_peers([PEER])

    cases = [
        ("1 thread", 1, cores, False),
        ("2 threads", 2, cores, False),
        ("2 threads, one core busy", 2, cores, True),
        ("2 threads on one core", 2, cores[:1], False),
    ]
    with TemporaryDirectory(prefix="strop-contention-") as name:
        folder = Path(name)
        onnx_file = as_file(options.model, folder)
        binding = binding_for(onnx_file, options)
        (empty := folder / "empty.db").touch()
        for threads in (1, 2):
            model = strop.compile(
                onnx_file, shapes=binding.shapes, dims=binding.dims, threads=threads, db=options.db or empty
            )
            model.save(folder / f"{threads}.strop")
        feeds, results = seeded_feeds(model, 0), {}
        for label, threads, usable, is_disturbed in cases:
            psutil.Process().cpu_affinity(list(usable))  # the engines' processes inherit it
            with busy(cores[1]) if is_disturbed else nullcontext():
                result = SideBySide(
                    {"strop": folder / f"{threads}.strop"}, onnx_file, [PEER], threads, options.seconds
                ).repeat(feeds)
            if result.refusals or not result.within_budget:
                sys.exit(f"{label}: {PEER} refused the model or disagrees: {result.refusals or result.matches}")
            results[label] = result

    columns = [
        text for engine in ("Strop", "ONNX Runtime") for text in (f"{engine} ms", "Upper quartile", "Of 1 thread")
    ]
    print(*heading("Case", *columns), sep="\n")
    for label, result in results.items():
        print(row(label, *cells(result, results["1 thread"])))
    print(f"\n{hardware()}.")


if __name__ == "__main__":
    main()
