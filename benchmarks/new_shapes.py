"""Time the first run of an open model at new sizes, with no kernel cache and then in a process that finds it filled.

python benchmarks/new_shapes.py minilm.onnx sequence_length 17 64 200

Other open dimensions are 1.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import strop


def first_runs(path: str, dimension: str, sizes: Sequence[int]) -> list[float]:
    model, seconds = strop.compile(path), []
    for size in sizes:
        shapes = (
            [size if d == dimension else d if isinstance(d, int) else 1 for d in x.shape] for x in model.get_inputs()
        )
        feeds = {x.name: np.ones(shape, x.dtype) for x, shape in zip(model.get_inputs(), shapes)}
        start = time.perf_counter()
        model.run(None, feeds)
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("dimension")
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STROP_CACHE"] = cache
        for state in ("empty", "filled"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds = pool.submit(first_runs, args.model, args.dimension, args.sizes).result()
            print(f"Cache {state}: " + ", ".join(f"{size}: {spent:.2f} s" for size, spent in zip(args.sizes, seconds)))


if __name__ == "__main__":
    main()
