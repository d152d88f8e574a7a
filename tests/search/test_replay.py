"""Strategies and the forecast on recorded timings. Nothing here is timed."""

import importlib
import math
from pathlib import Path

import msgspec
import pytest

from strop.tuning.search.experience import Experience
from strop.tuning.search.guided import GuidedSearch
from strop.tuning.search.outlook import FITTED, Outlook, Prospect, compared
from strop.tuning.search.strategy import GridSearch, RandomSearch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        yield importlib.import_module


@pytest.fixture(scope="module")
def recording(scripts):
    return msgspec.json.decode(scripts("replay").RECORDED.read_bytes(), type=scripts("spaces").Recording)


@pytest.fixture(scope="module")
def tables(recording):
    return list(map(recording.restored, recording.spaces))


@pytest.mark.parametrize(
    "make", [GridSearch, RandomSearch, lambda space, seed: GuidedSearch(space, seed, Experience(seed))]
)
def test_a_strategy_proposes_its_whole_space_once_and_follows_its_seed(tables, make):
    space, times = min(tables, key=lambda table: len(table[1]))

    def order(seed):
        strategy, proposed = make(space, seed), []
        while batch := strategy.propose(16):
            strategy.learn({s: math.inf if number == 3 else times[s] for number, s in enumerate(batch)})
            proposed += batch
        return proposed

    proposed = order(1)
    assert len(proposed) == len(times) and set(proposed) == set(times)
    assert proposed == order(1)


@pytest.mark.system
def test_guidance_and_transfer_save_trials(scripts, tables):
    random, alone, with_records = map(sum, zip(*scripts("replay").compare_strategies(tables, seeds=1)))
    assert len(tables) >= 10 and 3 * alone <= random and with_records <= 0.75 * alone


@pytest.mark.system
def test_the_scheduler_beats_an_even_split(scripts, recording):
    results = [pair for seed in range(3) for pair in scripts("replay").compare_schedulers(recording, seed)]
    scheduled, even = map(sum, zip(*results))
    assert scheduled < even


def test_the_forecast_holds_on_runs_that_it_was_not_fitted_to(scripts):
    backtest = scripts("backtest")
    runs = msgspec.json.Decoder(backtest.Run).decode_lines((BENCHMARKS / "data" / "test_runs.jsonl").read_bytes())
    results = [(interval, outcome) for _, interval, outcome in backtest.forecasts(runs, FITTED)]
    assert len(results) >= 40
    assert sum(interval.low <= outcome <= interval.high for interval, outcome in results) >= 0.7 * len(results)
    assert sum(abs(i.expected - outcome) for i, outcome in results) < sum(abs(1 - outcome) for _, outcome in results)


def test_the_outlook_prefers_heavy_cheap_and_fresh_work_and_respects_the_floor():
    base = {"seconds": 2e-3, "floor": 1e-3, "estimate": 2e-3, "trials": 5, "untried": 1000, "trial_cost": 0.05}
    rate = Prospect(**base).rate(4)
    for change in ({"seconds": 1e-3, "floor": 0.5e-3}, {"floor": 1.9e-3}, {"trials": 50}, {"trial_cost": 0.5}):
        assert 0 < Prospect(**base | change).rate(4) < rate
    assert Prospect(**base | {"untried": 0}).rate(4) == 0
    usual, _, surprising = compared([Prospect(**base), Prospect(**base), Prospect(**base | {"estimate": 1e-3})])
    assert usual.rate(4) == rate < surprising.rate(4)

    outlook = Outlook([Prospect(**base)], latency=3e-3)
    expected = [outlook.after(seconds).expected for seconds in (0.1, 1, 10, 1e9)]
    assert expected == sorted(expected, reverse=True) and 2e-3 <= expected[-1] < expected[0] < 3e-3
    assert 0 < outlook.worthwhile_seconds() < 1000 * 0.05
