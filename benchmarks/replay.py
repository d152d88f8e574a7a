"""Replay the search strategies and the tuning loop's priorities on recorded spaces. Nothing is built or timed.

python benchmarks/replay.py [FILE.json] [--seeds 5]
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import TypeAlias

import msgspec
from spaces import Recording

from strop.codegen.space import Space
from strop.templates import Schedule
from strop.tuning.gain import ROUND
from strop.tuning.loop import priority
from strop.tuning.strategies.cost_model import CostModel
from strop.tuning.strategies.guided import GuidedSearch
from strop.tuning.strategies.strategy import RandomSearch, Strategy
from strop.tuning.variant_search import scatter

Table: TypeAlias = tuple[Space, dict[Schedule, float]]

RECORDED = Path(__file__).parent / "data" / "spaces.json"
GOOD_ENOUGH = 1.03
RANDOM_SEEDS = 201  # random search varies far more than the others, and costs nothing to replay
MODELS = 4  # for each seed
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
    cost_model = CostModel(seed)
    for space, times in others:
        cost_model.observe(space.workload, times)
    return GuidedSearch(table[0], seed, cost_model)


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
    """For each budget, a model's latency above its best: by the loop's priority, and by an even split of the time.

    Both follow the same searches. Each figure is a mean over models that use each task a random number of times.
    """
    tables = list(map(recording.restored, recording.spaces))
    costs = [space.trial_cost_s for space in recording.spaces]
    strategies = [guided(table, seed) for table in tables]
    searches = [rounds(strategy, times) for strategy, (_, times) in zip(strategies, tables)]
    tasks = range(len(tables))

    @cache
    def state(task: int, trials: int) -> tuple[float, float]:
        """The best time after so many trials, and how far their times scatter around their estimates."""
        while len(strategies[task].seconds) < trials and next(searches[task], None):
            pass
        timed = dict(islice(strategies[task].seconds.items(), trials))
        return min(timed.values()), scatter(tables[task][0], timed)

    def by_priority(task: int, trials: int, uses: int) -> float:
        seconds, its_scatter = state(task, trials)
        return priority(uses * seconds, its_scatter, trials, costs[task], statistics.fmean(costs))

    def evenly(task: int, trials: int, uses: int) -> float:
        return -trials * costs[task]

    def excess(budget: float, uses: Sequence[int], urgency: Callable[[int, int, int], float]) -> float:
        made = [1 for _ in tasks]
        while unfinished := [task for task in tasks if made[task] < len(tables[task][1])]:
            task = max(unfinished, key=lambda task: urgency(task, made[task], uses[task]))
            if sum(n * cost for n, cost in zip(made, costs)) + ROUND * costs[task] > budget:
                break
            made[task] += ROUND
        best = sum(uses[task] * min(tables[task][1].values()) for task in tasks)
        return sum(uses[task] * state(task, made[task])[0] for task in tasks) / best - 1

    draw = random.Random(seed)
    models = [[draw.choice([1, 1, 2, 4, 8]) for _ in tasks] for _ in range(MODELS)]

    def mean_excess(budget: float, urgency: Callable[[int, int, int], float]) -> float:
        return statistics.fmean(excess(budget, uses, urgency) for uses in models)

    return [(mean_excess(budget, by_priority), mean_excess(budget, evenly)) for budget in BUDGETS]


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
