"""The process that streams.py measures: `stream_probe.py load|compile|onnxruntime MODEL THREADS`.

It imports only what a user of that one engine would, and gets the model ready. Then it runs one request for each line
of its input, which holds each array's shape and type as JSON. It prints its times and its resident bytes.
"""

import json
import sys
import time

import numpy as np
import psutil
from memory_probe import import_loader


def main() -> None:
    way, path, threads = sys.argv[1:]
    start = time.perf_counter()
    load = import_loader(way, int(threads))
    imported = time.perf_counter()
    before = psutil.Process().memory_info().rss
    model = load(path)
    ready = time.perf_counter()
    for line in sys.stdin:
        model.run(None, {name: np.ones(shape, dtype) for name, (shape, dtype) in json.loads(line).items()})
    after = psutil.Process().memory_info().rss
    print(json.dumps({"import_s": imported - start, "ready_s": ready - imported, "before": before, "after": after}))


if __name__ == "__main__":
    main()
