"""Measure every schedule of some varied tasks, so that search strategies can be replayed on them.

    python benchmarks/record_spaces.py FILE.json [--set fitted|held-out|test] [--tasks 0 1 2]

Large spaces are thinned evenly, with no regard to estimates or times, to a few hundred schedules. The spaces are
added to the file, so a recording can be made a few tasks at a time.
"""

import argparse
import math
import random
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path

import msgspec
import numpy as np
from spaces import RecordedSpace, Recording

from strop.codegen.space import Space
from strop.compiler.options import Options
from strop.graph.standard import make_task, standard_variant
from strop.ir.tensor import TensorType
from strop.measure.labs.local import LocalLab
from strop.measure.trial import Outcome, Round
from strop.measure.work.stopwatch import Timer
from strop.records import RecordStore
from strop.templates import Schedule, Workload
from strop.tuning.variant_search import VariantSearch

MOST_SCHEDULES = 280  # of one template; the direct one gets fewer where Winograd competes
MOST_HELD_OUT_SCHEDULES = 160
TEMPLATES = ("direct", "winograd", "depthwise", "matmul")
ROUND, REPEATS = 8, 2
FINALISTS, FINAL_ROUNDS = 20, 12

# Operator, input, weights, attributes, and whether the weights are cold.
TASKS = [
    ("conv", (1, 3, 224, 224), (64, 3, 7, 7), {"strides": 2, "pads": 3}, True),
    ("conv", (1, 64, 56, 56), (64, 64, 3, 3), {"pads": 1}, True),
    ("conv", (1, 256, 14, 14), (256, 256, 3, 3), {"pads": 1}, True),
    ("conv", (1, 128, 28, 28), (256, 128, 3, 3), {"strides": 2, "pads": 1}, True),
    ("conv", (1, 76, 80, 80), (47, 76, 3, 3), {"pads": 1}, False),
    ("conv", (1, 256, 56, 56), (64, 256, 1, 1), {}, True),
    ("conv", (1, 16, 112, 112), (96, 16, 1, 1), {}, False),
    ("conv", (1, 512, 14, 14), (1024, 512, 1, 1), {}, True),
    ("conv", (1, 144, 56, 56), (144, 1, 3, 3), {"pads": 1, "groups": 144}, False),
    ("conv", (1, 240, 56, 56), (240, 1, 5, 5), {"pads": 2, "strides": 2, "groups": 240}, False),
    ("conv_transpose", (1, 67, 40, 40), (67, 152, 4, 4), {"strides": 2, "pads": 1}, False),
    ("matmul", (1, 197, 192), (192, 768), {}, True),
]
# No constant of the estimates may be chosen with these in view.
HELD_OUT_TASKS = [
    ("conv", (1, 112, 20, 20), (336, 112, 1, 1), {}, False),
    ("conv", (1, 96, 38, 38), (96, 1, 3, 3), {"pads": 1, "groups": 96}, False),
    ("conv", (1, 192, 28, 28), (192, 1, 7, 7), {"pads": 3, "groups": 192}, False),
    ("conv", (1, 128, 64, 64), (128, 1, 3, 3), {"pads": 1, "strides": 2, "groups": 128}, False),
    ("matmul", (1, 77, 320), (320, 640), {}, False),
    ("conv", (1, 48, 30, 30), (80, 48, 3, 3), {"pads": 1}, False),
]
# No constant of the search may be chosen with these in view: the tests judge it on them.
TEST_TASKS = [
    ("conv", (1, 160, 17, 17), (480, 160, 1, 1), {}, False),
    ("conv", (1, 32, 60, 60), (64, 32, 3, 3), {"pads": 1, "strides": 2}, False),
    ("conv", (1, 96, 22, 22), (112, 96, 3, 3), {"pads": 1}, True),
    ("conv", (1, 288, 30, 30), (288, 1, 5, 5), {"pads": 2, "groups": 288}, False),
    ("conv", (1, 64, 80, 80), (64, 1, 3, 3), {"pads": 1, "groups": 64}, False),
    ("conv", (1, 176, 44, 44), (176, 1, 3, 3), {"pads": 1, "strides": 2, "groups": 176}, False),
    ("matmul", (1, 50, 512), (512, 384), {}, True),
    ("conv_transpose", (1, 48, 24, 24), (48, 32, 4, 4), {"strides": 2, "pads": 1}, False),
]
TASK_SETS = {"fitted": TASKS, "held-out": HELD_OUT_TASKS, "test": TEST_TASKS}


def thinned(choices: dict[str, Sequence[Hashable]], most: int) -> dict[str, Sequence[Hashable]]:
    counts = {name: len(values) for name, values in choices.items()}
    while math.prod(counts.values()) > most:
        counts[max(counts, key=counts.__getitem__)] -= 1
    picks = {name: (np.arange(count) + 0.5) * len(choices[name]) / count for name, count in counts.items()}
    return {name: [choices[name][int(at)] for at in positions] for name, positions in picks.items()}


def record(workload: Workload, options: Options, lab: LocalLab, most: int) -> RecordedSpace:
    full = {template: knobs for template, knobs in Space(workload).choices.items() if template.template in TEMPLATES}
    shares = {template: most // (3 if template.is_exact and len(full) > 1 else 1) for template in full}
    space = Space(workload, choices={t: thinned(dict(choices), shares[t]) for t, choices in full.items()})
    search = VariantSearch(workload, 1, options, RecordStore(None))
    codes: dict[Schedule, str] = {}

    def run(candidates: Sequence[Schedule], controls: Sequence[Schedule]) -> None:
        outcomes = [Outcome(schedule) for schedule in candidates]
        outcomes += [Outcome(schedule, is_control=True) for schedule in controls]
        lab.submit(Round(workload, outcomes, Timer(), search.known_digests(candidates)))
        (_,) = lab.collect()
        search.record(outcomes)
        codes.update({outcome.schedule: outcome.digest for outcome in outcomes})

    schedules = list(space)
    for first in range(0, len(schedules), ROUND):
        run(schedules[first : first + ROUND], list(search.standings)[:1])
    trial_cost = search.trial_cost
    for seed in range(REPEATS):  # in other company and at other moments, to average the machine's moods
        again = list(search.standings)
        random.Random(seed).shuffle(again)
        for first in range(0, len(again), ROUND):
            run([], again[first : first + ROUND])
    while True:  # or the recorded best would be the luckiest
        finalists = sorted(search.standings, key=lambda schedule: search.standings[schedule].seconds)[:FINALISTS]
        if all(search.standings[schedule].rounds >= FINAL_ROUNDS for schedule in finalists):
            break
        random.shuffle(finalists)
        run([], sorted(finalists, key=lambda schedule: search.standings[schedule].rounds >= FINAL_ROUNDS)[:ROUND])
    seconds = {standing.trial.code: standing.seconds for standing in search.standings.values()}
    return RecordedSpace.of(space, [seconds[codes[schedule]] for schedule in schedules], trial_cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--set", choices=TASK_SETS, default="fitted", help="which tasks to record")
    parser.add_argument("--tasks", type=int, nargs="+", help="only those at these positions")
    arguments = parser.parse_args()
    options = Options.of(None, None, arguments.threads)
    tasks = TASK_SETS[arguments.set]
    most = MOST_SCHEDULES if arguments.set == "fitted" else MOST_HELD_OUT_SCHEDULES
    if arguments.tasks:
        tasks = [tasks[position] for position in arguments.tasks]
    spaces = []
    if arguments.output.exists():
        earlier = msgspec.json.decode(arguments.output.read_bytes(), type=Recording)
        if earlier.device != options.device:
            parser.error(f"{arguments.output} was recorded on {earlier.device}. Name a new file.")
        spaces = earlier.spaces
    with LocalLab(options.target) as lab:
        for kind, x, weights, attributes, cold in tasks:
            variant = standard_variant(make_task(kind, [TensorType(x), TensorType(weights)], attributes))
            spaces.append(record(Workload(variant, options.target, options.threads, cold), options, lab, most))
            print(f"{variant.task}: {len(spaces[-1].microseconds)} schedules", file=sys.stderr)
        caches = options.target.l1_bytes, options.target.l2_bytes, options.target.l3_bytes
        recording = Recording(options.device, caches, lab.peaks(options.threads), spaces)
    arguments.output.write_bytes(msgspec.json.encode(recording) + b"\n")


if __name__ == "__main__":
    main()
