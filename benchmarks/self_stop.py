"""Tune a model until it stops by itself, tune it again for a long time, and time the two side by side.

python benchmarks/self_stop.py MODEL.onnx [--time 600]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import strop
from strop.api.compiling import seeded_feeds
from strop.report.peers.bench import SideBySide

TIMING_SECONDS = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--time", type=float, default=600)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        builds = {}
        for name, budget in (("no budget", None), ("long", arguments.time)):
            database, builds[name] = Path(folder, f"{name}.db"), Path(folder, f"{name}.strop")
            result = strop.tune(arguments.model, time=budget, db=database)
            print(f"{name}: {result.trials} trials in {result.seconds:.0f} s ({result.stopped})", flush=True)
            model = strop.compile(arguments.model, db=database, strict=True)
            model.save(builds[name])
        comparison = SideBySide(builds, None, [], model.threads, TIMING_SECONDS).repeat(seeded_feeds(model, 0))
    print(*(f"{timing.name}: {timing.median_s * 1e3:.1f} ms" for timing in comparison.timings), sep="\n")
    print(f"The long run's model is {comparison.matches[0].speedup:.3f} times as fast, on {result.device}.")


if __name__ == "__main__":
    main()
