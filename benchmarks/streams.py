#!/usr/bin/env python3
"""Measure models with open sizes on streams of requests, and print the tables in Markdown.

    python benchmarks/streams.py models/minilm.onnx models/reader.onnx --threads 1,2 --tune 60

A model's requests are the .npz files in the folder of the same name (models/minilm/), or else those that --generator
returns, or else noise at the sizes that Strop picks. Strop is never told their sizes before it runs them.

The parts:
    peers    total time against other engines, untuned and tuned, with first calls counted
    first    the first call at a new size over the second call
    exact    the open program over one that is compiled for the very size, both untuned
    startup  compiling with no cache, compiling in a second process, and loading a saved file
    memory   resident memory after many sizes, against ONNX Runtime
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from arguments import duration, name_list, thread_list
from markdown_tables import hardware, heading, row
from programs import Recipe
from speed_tables import speed_tables
from speeds import TUNED, UNTUNED, Speeds, speeds_of_comparison

import strop
from strop.compiler.expected import ExpectedSizes, SizeHints
from strop.compiler.expecting import expected_of_program
from strop.compiler.samples import Feeds, Sample, read_arrays, request_files
from strop.compiler.size_ranges import draw_requests
from strop.ir.substitution import at_sizes
from strop.report.peers.bench import SideBySide
from strop.report.peers.engines import check_peers
from strop.runtime import read_program

PROBE = Path(__file__).with_name("stream_probe.py")
MEGABYTE = 1e6
NO_TIME_LIMIT = 86400  # seconds
FIRST_CALL_REQUESTS = 16
FIRST_CALL_REPEATS = 3
DRAWS_PER_SIZE = 10  # since many draws repeat a size


@dataclass
class Stream:
    """One model with its requests. What is built or tuned for it is kept in `folder`."""

    path: Path
    folder: Path
    requests: list[Feeds]

    @property
    def name(self) -> str:
        return self.path.stem

    def built(self, threads: int, tune_seconds: float = 0) -> Path:
        """Return the open program's file. A database that is in the folder already is not tuned further."""
        label = f"{self.name}-{threads}-{tune_seconds:g}s"
        database = self.folder / f"{label}.db"
        recipe = Recipe(self.path, threads)
        if tune_seconds and not database.exists():
            recipe.tune(tune_seconds, database)
        saved = self.folder / f"{label}.strop"
        recipe.compile(database).save(saved)
        return saved

    def expected(self, saved: Path) -> ExpectedSizes:
        """Return the requests' sizes, with the ranges that they span."""
        samples = tuple(Sample(f"request {number} of {self.name}", feeds) for number, feeds in enumerate(self.requests))
        return expected_of_program(read_program(saved).manifest, SizeHints(samples=samples))


def load_stream(path: Path, folder: Path, options: argparse.Namespace) -> Stream:
    stream = Stream(path, folder, [])
    if path.with_suffix("").is_dir():
        stream.requests += map(read_arrays, request_files(path.with_suffix(""))[: options.requests])
    elif options.generator:
        file, _, function = options.generator.rpartition(":")
        stream.requests += runpy.run_path(file)[function](stream.name, options.requests)
    else:
        expected = expected_of_program(read_program(stream.built(1)).manifest, SizeHints())
        stream.requests += islice(expected.noise_stream(seed=0), options.requests)
    return stream


def beside_peers(stream: Stream, threads: int, options: argparse.Namespace) -> Speeds:
    files = {UNTUNED: stream.built(threads)}
    if options.tune:
        files[TUNED] = stream.built(threads, options.tune)
    sizes = stream.expected(files[UNTUNED])
    comparison = SideBySide(files, stream.path, options.vs, threads, NO_TIME_LIMIT).stream(stream.requests, sizes)
    return speeds_of_comparison(stream.name, comparison, is_stream=True)


def peers_table(streams: Sequence[Stream], options: argparse.Namespace) -> Iterator[str]:
    results = [beside_peers(stream, threads, options) for stream in streams for threads in options.threads]
    yield from speed_tables(results)
    yield f"Times are means over up to {options.requests} requests. Tuning had {options.tune:g} s and no sizes."


def first_call_table(streams: Sequence[Stream], options: argparse.Namespace) -> Iterator[str]:
    yield from heading("Model", "Threads", "Sizes", "Median", "Worst", "The model's very first call")
    for threads in options.threads:
        for stream in streams:
            by_shapes = {tuple(x.shape for x in feeds.values()): feeds for feeds in stream.requests}
            requests = list(by_shapes.values())[:FIRST_CALL_REQUESTS]
            saved = stream.built(threads)
            repeats = [first_call_ratios(strop.load(saved), requests) for _ in range(FIRST_CALL_REPEATS)]
            very_first, *later = map(statistics.median, zip(*repeats))
            ratios = (statistics.median(later or [very_first]), max(later or [very_first]), very_first)
            yield row(stream.name, str(threads), str(len(requests)), *(f"{ratio:.2f}x" for ratio in ratios))
    yield f"\nThe first call at each size over the second; the median of {FIRST_CALL_REPEATS} loads of the model."


def first_call_ratios(model: strop.Model, requests: Sequence[Feeds]) -> list[float]:
    def seconds(feeds: Feeds) -> float:
        start = time.perf_counter()
        model.run(None, feeds)
        return time.perf_counter() - start

    return [seconds(feeds) / seconds(feeds) for feeds in requests]


def exact_table(streams: Sequence[Stream], options: argparse.Namespace) -> Iterator[str]:
    yield from heading("Model", "Threads", "Small", "Middling", "Large")
    for threads in options.threads:
        for stream in streams:
            saved = stream.built(threads)
            exact = saved.with_name("exact.strop")
            ordered = sorted(stream.requests, key=lambda feeds: sum(x.size for x in feeds.values()))
            cells = []
            for feeds in (ordered[0], ordered[len(ordered) // 2], ordered[-1]):
                strop.compile(stream.path, inputs=feeds, threads=threads, db=saved.with_suffix(".db")).save(exact)
                result = SideBySide({"open": saved, "exact": exact}, None, [], threads, options.seconds).repeat(feeds)
                shape = max(feeds.values(), key=lambda x: x.size).shape
                cells.append(f"{result.matches[0].speedup:.2f}x at {'x'.join(map(str, shape))}")
            yield row(stream.name, str(threads), *cells)
    yield "\nThe open program's time over that of a program for the one size."


def startup_table(streams: Sequence[Stream], options: argparse.Namespace) -> Iterator[str]:
    yield from heading("Model", "Compile, no cache", "Compile, second process", "Load a saved file")
    threads = max(options.threads)
    for stream in streams:
        saved = stream.built(threads)
        with TemporaryDirectory() as cache:
            environment = {"STROP_CACHE": cache, "STROP_DB": str(saved.with_suffix(".db"))}
            ways = (("compile", stream.path), ("compile", stream.path), ("load", saved))
            results = [probe(way, path, threads, [], environment) for way, path in ways]
        yield row(stream.name, *(f"{x['ready_s']:.2f} s + {x['import_s']:.2f} s" for x in results))
    yield "\nEach is the call, and then the imports before it."


def memory_table(streams: Sequence[Stream], options: argparse.Namespace) -> Iterator[str]:
    yield from heading("Model", "Distinct sizes", "Strop MB", "ONNX Runtime MB", "Strop's packing adds MB")
    threads = max(options.threads)
    for stream in streams:
        saved = stream.built(threads)
        database = saved.with_suffix(".db")
        distinct = distinct_shapes(stream.expected(saved), options.sizes)
        ways = ("compile", "onnxruntime")
        results = [probe(way, stream.path, threads, distinct, {"STROP_DB": str(database)}) for way in ways]
        cells = (f"{(x['after'] - x['before']) / MEGABYTE:.0f} ({x['after'] / MEGABYTE:.0f})" for x in results)
        explained = strop.explain(stream.path, threads=threads, db=database)
        assert isinstance(explained, strop.ModelExplanation)
        packing = max(explained.packed_bytes - explained.weight_bytes, 0)
        yield row(stream.name, str(len(distinct)), *cells, f"{packing / MEGABYTE:.0f}")
    yield "\nResident memory after the last request, over that after the imports. In brackets, the whole process."


def distinct_shapes(expected: ExpectedSizes, count: int) -> list[str]:
    """Return the inputs of that many different requests, or of all that the ranges hold, as lines for the probe."""
    drawn = draw_requests(expected.sizes, expected.ranges, DRAWS_PER_SIZE * count)
    lines = []
    for request in list(dict.fromkeys(drawn or expected.requests))[:count]:
        inputs = {name: [at_sizes(x.shape, request), str(x.dtype)] for name, x in expected.inputs.items()}
        lines.append(json.dumps(inputs))
    return lines


def probe(way: str, path: Path, threads: int, shapes: Sequence[str], environment: dict[str, str]) -> Any:
    command: list[str | Path] = [sys.executable, PROBE, way, path, str(threads)]
    return json.loads(
        subprocess.check_output(command, input="\n".join(shapes), text=True, env=os.environ | environment)
    )


PARTS: dict[str, Callable[[Sequence[Stream], argparse.Namespace], Iterator[str]]] = {
    "peers": peers_table,
    "first": first_call_table,
    "exact": exact_table,
    "startup": startup_table,
    "memory": memory_table,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL.onnx")
    add("--parts", type=name_list, default=list(PARTS), metavar="PART,...", help="(all)")
    add("--threads", type=thread_list, default=[1, 2], metavar="N,...", help="(1,2)")
    add("--vs", type=name_list, default=["onnxruntime", "openvino"], metavar="PEER,...", help="(onnxruntime,openvino)")
    add("--tune", type=duration, default=60, metavar="SECONDS", help="for each model and thread count; 0 for none (60)")
    add("--generator", metavar="FILE.py:FUNCTION", help="takes a model's name and a count, and returns dicts of arrays")
    add("--requests", type=int, default=100, metavar="N", help="the most in a stream (100)")
    add("--sizes", type=int, default=1000, metavar="N", help="distinct sizes for `memory`, if there are so many (1000)")
    add("--seconds", type=duration, default=1.5, help="of timing at each size, for `exact` (1.5)")
    add("--keep", type=Path, metavar="FOLDER", help="keep the databases here, so that a later run need not tune again")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if not PARTS.keys() >= set(options.parts):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if min(options.requests, options.sizes) < 1:
        parser.error("--requests and --sizes must be at least 1")

    with TemporaryDirectory(prefix="strop-streams-") as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if "peers" in options.parts:
                check_peers(options.vs)
            streams = [load_stream(path, folder, options) for path in options.models]
            for part in options.parts:
                for line in PARTS[part](streams, options):
                    print(line, flush=True)
                print()
        except strop.StropError as error:
            sys.exit(f"error: {error}")
    print(f"{hardware()}.")


if __name__ == "__main__":
    main()
