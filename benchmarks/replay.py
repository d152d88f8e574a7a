"""Replay the search strategies and the task scheduler on recorded spaces. Nothing is built or timed.

python benchmarks/replay.py [FILE.json] [--seeds 5]
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TypeAlias

import msgspec
from spaces import Recording

from strop.codegen.space import Space
from strop.compiler.limits import floor
from strop.templates import Schedule
from strop.templates.cost import CYCLES_PER_SECOND
from strop.tuning.search.experience import Experience
from strop.tuning.search.guided import GuidedSearch
from strop.tuning.search.outlook import ROUND, Prospect, compared
from strop.tuning.search.strategy import RandomSearch, Strategy

Table: TypeAlias = tuple[Space, dict[Schedule, float]]

RECORDED = Path(__file__).parent / "data" / "spaces.json"
GOOD_ENOUGH = 1.03
RANDOM_SEEDS = 201  # random search varies far more than the others, and costs nothing to replay
BUDGETS = (2, 3, 5, 10, 20)  # seconds of tuning


def rounds(strategy: Strategy, times: dict[Schedule, float]) -> Iterator[list[float]]:
    """As the tuner runs it: one trial, then rounds whose results arrive together."""
    while proposed := strategy.propose(ROUND if strategy.seconds else 1):
        strategy.learn({schedule: times[schedule] for schedule in proposed})
        yield [times[schedule] for schedule in proposed]


def trials_needed(strategy: Strategy, times: dict[Schedule, float]) -> int:
    goal = GOOD_ENOUGH * min(times.values())
    trials = (seconds for batch in rounds(strategy, times) for seconds in batch)
    return next(number for number, seconds in zip(count(1), trials) if seconds <= goal)


def guided(table: Table, seed: int, others: Sequence[Table] = ()) -> Strategy:
    experience = Experience(seed)
    for space, times in others:
        experience.observe(space.workload, times)
    return GuidedSearch(table[0], seed, experience)


def compare_strategies(tables: Sequence[Table], seeds: int) -> Iterator[tuple[float, float, float]]:
    """For each task, the median trials of random search, of xgb alone, and of xgb given the other tasks' records."""
    for table in tables:
        others = [other for other in tables if other is not table]

        def median(make: Callable[[int], Strategy], seeds: int) -> float:
            return statistics.median(trials_needed(make(seed), table[1]) for seed in range(seeds))

        yield (
            median(lambda seed: RandomSearch(table[0], seed), RANDOM_SEEDS),
            median(lambda seed: guided(table, seed), seeds),
            median(lambda seed: guided(table, seed, others), seeds),
        )


def compare_schedulers(recording: Recording, seed: int) -> list[tuple[float, float]]:
    """For each budget, a model's latency above its best: by the scheduler, and by an even split of the time.

    The model uses each task a random number of times. Both follow the same searches.
    """
    tables, costs = list(map(recording.restored, recording.spaces)), [s.trial_cost_s for s in recording.spaces]
    draw = random.Random(seed)
    uses = [draw.choice([1, 1, 2, 4, 8]) for _ in tables]
    floors = [floor(space, recording.peaks).seconds for space, _ in tables]
    estimates = [space.estimate(space.promising[0]) / CYCLES_PER_SECOND for space, _ in tables]
    searches = [rounds(guided(table, seed), table[1]) for table in tables]
    histories = [next(search) for search in searches]
    tasks = range(len(tables))

    def latency(task: int, trials: int) -> float:
        while len(histories[task]) < trials and (batch := next(searches[task], None)):
            histories[task] += batch
        return uses[task] * min(histories[task][:trials])

    def prospect(task: int, made: int) -> Prospect:
        seconds, untried = latency(task, made), max(len(tables[task][1]) - made, 0)
        stalled = sum(latency(task, earlier) <= 1.01 * seconds for earlier in range(1, made))
        return Prospect(
            seconds, uses[task] * floors[task], uses[task] * estimates[task], made, untried, costs[task], stalled
        )

    def rates(made: Sequence[int]) -> list[float]:
        return [one.priority(ROUND) for one in compared(list(map(prospect, tasks, made)))]

    def shortfalls(made: Sequence[int]) -> list[float]:
        return [-n * cost for n, cost in zip(made, costs)]

    def excess(budget: float, priorities: Callable[[Sequence[int]], list[float]]) -> float:
        made = [1 for _ in tasks]
        while True:
            task = max(tasks, key=priorities(made).__getitem__)
            if sum(n * cost for n, cost in zip(made, costs)) + ROUND * costs[task] > budget:
                best = sum(n * min(times.values()) for n, (_, times) in zip(uses, tables))
                return sum(map(latency, tasks, made)) / best - 1
            made[task] += ROUND

    return [(excess(budget, rates), excess(budget, shortfalls)) for budget in BUDGETS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path, nargs="?", default=RECORDED)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    recording = msgspec.json.decode(arguments.recording.read_bytes(), type=Recording)
    tables = list(map(recording.restored, recording.spaces))

    print(f"Trials to come within 3% of the recorded best (median over seeds), on {recording.device}.\n")
    print("| Task | Schedules | random | xgb | xgb with the others' records |\n|---|--:|--:|--:|--:|")
    results = []
    for (space, times), needed in zip(tables, compare_strategies(tables, arguments.seeds)):
        results.append(needed)
        print(f"| {space.workload.task} | {len(times)} | {' | '.join(f'{n:g}' for n in needed)} |", flush=True)
    print(f"| All | | {' | '.join(f'**{sum(column):g}**' for column in zip(*results))} |")

    print("\nLatency above the recorded best (mean over seeds).\n\n| Budget | Scheduler | Even split |\n|--:|--:|--:|")
    runs = [compare_schedulers(recording, seed) for seed in range(2 * arguments.seeds)]
    for budget, pairs in zip(BUDGETS, zip(*runs)):
        print(f"| {budget} s | {' | '.join(f'{statistics.mean(column):.2%}' for column in zip(*pairs))} |")


if __name__ == "__main__":
    main()
