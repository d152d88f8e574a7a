#!/usr/bin/env python3
"""The resident memory that a loaded, untuned model holds after a few runs, each engine in a fresh process."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from arguments import MODEL_HELP, add_shape_options, as_file, binding_for
from markdown_tables import hardware, heading, row

import strop
from strop.api.compiling import seeded_feeds

PROBE = Path(__file__).with_name("memory_probe.py")
MEGABYTE = 1e6


def resident_bytes(way: str, model: Path, feeds: Path, threads: int) -> tuple[int, int]:
    """After the imports, and after the runs."""
    before, after = json.loads(subprocess.check_output([sys.executable, PROBE, way, model, feeds, str(threads)]))
    return before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--threads", type=int, default=2, help="(%(default)s)")
    add_shape_options(parser)
    options = parser.parse_args()
    with TemporaryDirectory(prefix="strop-memory-") as name:
        folder = Path(name)
        onnx_file = as_file(options.model, folder)
        binding = binding_for(onnx_file, options)
        (database := folder / "empty.db").touch()
        os.environ["STROP_DB"] = str(database)
        exact, default, feeds = folder / "exact.strop", folder / "default.strop", folder / "feeds.npz"
        for path in (exact, default):
            model = strop.compile(
                onnx_file, shapes=binding.shapes, dims=binding.dims, threads=options.threads, exact=path == exact
            )
            model.save(path)
        np.savez(feeds, allow_pickle=False, **seeded_feeds(model, 0))

        os.environ["STROP_CACHE"] = "off"  # code generation leaves the most behind
        cases = {
            "Strop, from an `--exact` file": ("load", exact),
            "Strop, from a default file": ("load", default),
            "Strop, after `compile(exact=True)`": ("compile", onnx_file),
            "ONNX Runtime": ("onnxruntime", onnx_file),
        }
        print(*heading("Engine", "MB over the imports", "MB in all"), sep="\n")
        for label, (way, path) in cases.items():
            before, after = resident_bytes(way, path, feeds, options.threads)
            print(row(label, f"{(after - before) / MEGABYTE:.0f}", f"{after / MEGABYTE:.0f}"), flush=True)
        print(f"\nThe ONNX file has {onnx_file.stat().st_size / MEGABYTE:.0f} MB. {hardware()}.")


if __name__ == "__main__":
    main()
