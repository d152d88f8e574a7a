"""The speed of two threads over one, timed in turns so that the machine's drift cancels.

python benchmarks/thread_scaling.py resnet50.onnx --db tuning.db
"""

import argparse
import time

import numpy as np

import strop
from strop.api.compiling import seeded_feeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--db", help="with records for both thread counts")
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    models = [strop.compile(args.model, threads=threads, db=args.db) for threads in (1, 2)]
    feeds, end = seeded_feeds(models[0], 0), time.monotonic() + args.seconds

    def latency(model: strop.Model) -> float:
        model.run(None, feeds)
        start = time.perf_counter()
        model.run(None, feeds)
        return time.perf_counter() - start

    rounds = [[latency(model) for model in models]]
    while time.monotonic() < end:
        rounds.append([latency(model) for model in models])
    one, two = np.transpose(rounds)
    low, median, high = np.quantile(one / two, [0.25, 0.5, 0.75])
    print(f"{np.median(one) * 1e3:.3g} ms on one thread, {np.median(two) * 1e3:.3g} ms on two")
    print(f"{median:.2f}x over {len(rounds)} rounds (quartiles {low:.2f}x and {high:.2f}x)")


if __name__ == "__main__":
    main()
