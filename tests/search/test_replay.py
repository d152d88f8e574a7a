"""Strategies and the forecast on recorded timings. Nothing here is timed."""

import dataclasses
import importlib
import math
from pathlib import Path

import msgspec
import numpy as np
import pytest

import strop
from strop.tuning.gain import FITTED, GainForecast, SearchState
from strop.tuning.loop import priority
from strop.tuning.strategies.cost_model import CostModel
from strop.tuning.strategies.guided import GuidedSearch
from strop.tuning.strategies.strategy import GridSearch, RandomSearch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        yield importlib.import_module


@pytest.fixture(scope="module")
def recording(scripts):
    """Other tasks, on another processor, than those that the search's constants were chosen with."""
    data = (BENCHMARKS / "data" / "test_spaces.json").read_bytes()
    return msgspec.json.decode(data, type=scripts("spaces").Recording)


@pytest.fixture(scope="module")
def tables(recording):
    return list(map(recording.restored, recording.spaces))


@pytest.mark.parametrize(
    "make", [GridSearch, RandomSearch, lambda space, seed: GuidedSearch(space, seed, CostModel(seed))]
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
    assert len(tables) >= 8 and alone <= 0.75 * random and with_records <= 0.5 * random


@pytest.mark.system
def test_the_scheduler_beats_an_even_split(scripts, recording):
    replay = scripts("replay")
    means = np.mean([replay.compare_schedulers(recording, seed) for seed in range(2)], axis=0)
    by_budget = dict(zip(replay.BUDGETS, means))
    assert means[:, 0].sum() < means[:, 1].sum()
    # Both have found nearly all by then, and a single late find moves either by a few hundredths of a percent.
    assert all(scheduled <= even + 0.001 for scheduled, even in (by_budget[10], by_budget[20]))


def test_the_forecast_holds_on_the_recorded_runs(scripts):
    cases = scripts("backtest").read_cases(BENCHMARKS / "data" / "tuning_runs.jsonl")
    results = [(case.forecast(FITTED), case.outcome) for case in cases]
    assert len(results) >= 90
    assert sum(interval.low <= outcome <= interval.high for interval, outcome in results) >= 0.8 * len(results)
    assert sum(abs(i.expected - outcome) for i, outcome in results) < sum(abs(1 - outcome) for _, outcome in results)


@pytest.mark.system
def test_a_run_is_recorded_before_and_after_tuning(scripts, tmp_path, monkeypatch):
    backtest = scripts("backtest")
    monkeypatch.setattr(backtest, "TIMING_SECONDS", 0)
    databases = {0: tmp_path / "empty.db", 1: tmp_path / "tuned.db"}
    databases[0].touch()
    strop.tune("zoo:tiny", trials=3, threads=1, db=databases[1])
    before, after = backtest.timed_cuts("zoo:tiny", 1, databases)
    assert [sum(state.trials for state in cut.states) for cut in (before, after)] == [0, 3]
    assert 0 < sum(state.seconds for state in after.states) <= 1.001 * after.latency_s


def test_a_promise_is_forecast_once_and_early():
    plain = SearchState(seconds=2e-3, floor=1e-3, estimate=2e-3, trials=1, untried=1000, trial_cost=0.05)
    promising = dataclasses.replace(plain, promise=0.2)
    early, late = (promising.after(4).after(more).seconds / plain.after(4).after(more).seconds for more in (0, 100))
    assert early == pytest.approx(np.exp(-0.2 * FITTED.promise_share)) and late == pytest.approx(early, rel=0.01)


def test_a_heavy_cheap_fresh_or_badly_estimated_variant_goes_first():
    base = {"seconds": 2e-3, "scatter": 0.03, "trials": 5, "trial_cost": 0.05, "usual_cost": 0.05}
    for change in ({"seconds": 1e-3}, {"scatter": 0.02}, {"trials": 50}, {"trial_cost": 0.5}):
        assert priority(**base | change) < priority(**base)
    assert priority(**base | {"seconds": 2e-6}) > priority(**base | {"trials": 100})  # no variant waits for ever


def test_the_forecast_respects_the_floor():
    base = {"seconds": 2e-3, "floor": 1e-3, "estimate": 2e-3, "trials": 5, "untried": 1000, "trial_cost": 0.05}
    usual, _, surprising = GainForecast([SearchState(**base | {"estimate": x}) for x in (2e-3, 2e-3, 1e-3)], 1).states
    assert surprising.after(4).seconds < usual.after(4).seconds < usual.seconds
    assert usual.after(4).seconds < SearchState(**base, multiplies_integers=True).after(4).seconds < usual.seconds
    assert SearchState(**base | {"untried": 0}).after(4).seconds == usual.seconds

    forecast = GainForecast([SearchState(**base)], latency=3e-3)
    expected = [forecast.after(seconds).expected for seconds in (0.1, 1, 10, 1e9)]
    assert expected == sorted(expected, reverse=True) and 2e-3 <= expected[-1] < expected[0] < 3e-3
    assert 0 < forecast.worthwhile_seconds() < 1000 * 0.05
