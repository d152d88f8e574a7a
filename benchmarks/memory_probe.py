"""The process that memory.py measures: `memory_probe.py load|compile|onnxruntime MODEL FEEDS.npz THREADS`.

It imports only what a user of that one engine would, and prints its resident bytes before and after.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil

RUNS = 5


def import_loader(way: str, threads: int, **compiling: Any) -> Callable[[str], Any]:
    if way == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return partial(onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
    import strop

    if way == "load":
        return partial(strop.load, threads=threads)
    return partial(strop.compile, threads=threads, **compiling)


def main() -> None:
    way, path, feeds_file, threads = sys.argv[1:]
    feeds = dict(np.load(feeds_file))
    load = import_loader(way, int(threads), shapes={name: array.shape for name, array in feeds.items()}, exact=True)
    before = psutil.Process().memory_info().rss
    model = load(path)
    for _ in range(RUNS):
        model.run(None, feeds)
    print(json.dumps([before, psutil.Process().memory_info().rss]))


if __name__ == "__main__":
    main()
