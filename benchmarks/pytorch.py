#!/usr/bin/env python3
"""Measure `torch.compile(backend="strop")` beside eager PyTorch and Inductor, and print the tables in Markdown.

    python benchmarks/pytorch.py resnet18.a1_in1k regnety_008 distilbert --threads 1,2

A model is one of timm's, on one image, or `distilbert`, on one text at each of several lengths. They need timm or
transformers, and Inductor needs a C++ compiler. Trained weights come from the Hugging Face Hub. A model of timm's
with no tag after a dot gets seeded weights instead.

Strop is untuned. Each engine has a process of its own and the same threads, and is stopped while another is timed.
They take turns, and a ratio is the median of those within each round. Eager PyTorch and Inductor are each run in
several ways, and the ratio is against the fastest of those.
"""

import argparse
import statistics
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from arguments import duration, name_list, thread_list
from engine_process import EngineProcess
from markdown_tables import hardware, heading, row

from strop.report.peers.comparison import speedup

ENGINE = Path(__file__).with_name("pytorch_engine.py")
TEXT_MODEL = "distilbert"
MODELS = ("resnet18.a1_in1k", "regnety_008", TEXT_MODEL)
WAYS = (
    "eager",
    "eager+channels_last",
    "inductor",
    "inductor+channels_last",
    "inductor+freezing",
    "inductor+freezing+channels_last",
    "strop",
)


class Race(NamedTuple):
    """One model on one number of threads."""

    model: str
    threads: int
    warm_ups: Mapping[str, Mapping[str, Any]]  # what each way reports of its first calls
    rounds: Mapping[str, list[list[float]]]  # the seconds of each way's turns, in each round

    def milliseconds(self, way: str) -> float:
        return 1e3 * statistics.median(map(statistics.median, self.rounds[way]))

    def fastest(self, engine: str) -> str | None:
        return min((way for way in self.rounds if way.startswith(engine)), key=self.milliseconds, default=None)


def race(model: str, threads: int, options: argparse.Namespace, database: Path) -> Race:
    ways = [way for way in options.ways if model != TEXT_MODEL or "channels_last" not in way]
    variables = {"OMP_NUM_THREADS": str(threads), "TORCHINDUCTOR_COMPILE_THREADS": "1", "STROP_DB": str(database)}
    with ExitStack() as stack:
        engines = {}
        warm_ups = {}
        for way in ways:
            command = [sys.executable, str(ENGINE), way, model, str(threads), *options.lengths]
            engines[way] = stack.enter_context(closing(EngineProcess(way, command, variables)))
            warm_ups[way] = engines[way].answer()
        rounds: dict[str, list[list[float]]] = {way: [] for way in ways}
        order = deque(ways)
        for _ in range(options.rounds):
            for way in order:
                rounds[way].append(engines[way].ask(options.turn))
            order.rotate()
    return Race(model, threads, warm_ups, rounds)


def summary(races: list[Race]) -> Iterator[str]:
    yield from heading("Model", "Threads", "Eager, ms", "Inductor, ms", "Strop, ms", "Over eager", "Over Inductor")
    for each in races:
        eager, inductor, ours = map(each.fastest, ("eager", "inductor", "strop"))
        times = (f"{each.milliseconds(way):.2f}" if way else "-" for way in (eager, inductor, ours))
        ratios = (
            f"{speedup(each.rounds[ours], each.rounds[way]):.2f}x" if ours and way else "-" for way in (eager, inductor)
        )
        yield row(each.model, str(each.threads), *times, *ratios)


def details(each: Race) -> Iterator[str]:
    for way, first in each.warm_ups.items():
        cells = (f"{first['error']:.1e}", str(first["graphs"]), str(first["warnings"]), f"{first['seconds']:.1f}")
        yield row(each.model, str(each.threads), way, f"{each.milliseconds(way):.2f}", *cells)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, metavar="MODEL", help="(those above)")
    add("--threads", type=thread_list, default=[1, 2], metavar="N,...", help="(1,2)")
    add("--ways", type=name_list, default=list(WAYS), metavar="WAY,...", help=f"({', '.join(WAYS)})")
    add("--lengths", type=name_list, default=["16", "37", "64", "128"], metavar="N,...", help="(16,37,64,128)")
    add("--rounds", type=int, default=7, metavar="N", help="(7)")
    add("--turn", type=duration, default=0.3, metavar="SECONDS", help="of one engine in one round (0.3)")
    options = parser.parse_args()
    if not options.ways or not set(options.ways) <= set(WAYS):
        parser.error(f"the ways are {', '.join(WAYS)}")
    if options.rounds < 1 or not options.lengths or not all(x.isdigit() and int(x) > 1 for x in options.lengths):
        parser.error("--rounds must be at least 1, and each of --lengths at least 2")
    return options


def main() -> None:
    options = parse_options()
    races = []
    print(*heading("Model", "Threads", "Way", "ms", "Error", "Graphs", "Strop's warnings", "First calls, s"), sep="\n")
    with TemporaryDirectory(prefix="strop-pytorch-") as folder:
        database = Path(folder, "empty.db")
        database.touch()
        for model in options.models:
            for threads in options.threads:
                races.append(race(model, threads, options, database))
                print(*details(races[-1]), sep="\n", flush=True)
    print("", *summary(races), "", sep="\n")
    print(f"The time of {TEXT_MODEL} is the mean over the lengths {', '.join(options.lengths)}.")
    print("An error is the largest difference from eager PyTorch, as a share of the result's largest magnitude.")
    print("The first calls include compiling, with whatever each compiler has in its cache on disk.")
    print(f"{hardware()}.")


if __name__ == "__main__":
    main()
