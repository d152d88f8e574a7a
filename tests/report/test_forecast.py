"""Advice from given times, so that none of it rests on this machine's speed."""

from collections import Counter

import pytest
from frontends.support import floats, one_node

import strop
from strop.api.tasks import as_sources
from strop.codegen.space import Space, is_tunable
from strop.compiler.limits import Peaks
from strop.compiler.options import Options
from strop.compiler.survey import survey
from strop.graph.catalog import ModelTraits
from strop.records import RecordStore
from strop.report.forecast import forecast_from_times


def test_a_stalled_kernel_of_one_axis_gets_a_suggestion():
    model, _ = one_node("TopK", floats(5000), [2000], outputs=("y", "where"))
    options = Options.of(threads=1)
    with RecordStore(None) as store:
        found = survey(as_sources(model), options, store)
        times = Counter({entry.variant: 1e-4 if is_tunable(entry.variant) else 100 for entry in found.catalog})
        forecast = forecast_from_times(found, times, Peaks(1e11, 1e11, 3e10, 1e10), options, store, [60])
    assert forecast.recommended_s == 0
    ranking, fetching = forecast.stalled
    assert "only one schedule" in ranking.suggestion and "Memory limits it" in fetching.suggestion


def test_budgets_in_trials_and_in_seconds_agree():
    options = Options.of(threads=1)
    with RecordStore(None) as store:
        found = survey(as_sources(strop.task("conv", (1, 32, 28, 28), (32, 32, 3, 3))), options, store)
        (entry,) = found.catalog

        def budgets(seconds, trials):
            times, peaks = Counter({entry.variant: 1e-3}), Peaks(1e11, 1e11, 3e10, 1e10)
            return forecast_from_times(found, times, peaks, options, store, seconds, trials).budgets

        few, more, endless = budgets([], [50, 7, 10**9])
        assert (few.trials, more.trials) == (7, 50)
        assert more.budget_s / few.budget_s == pytest.approx(50 / 7) and more.expected_s < few.expected_s < 1e-3
        assert more.trials < endless.trials <= len(Space(options.workload(entry.variant, ModelTraits())))
        assert budgets([more.budget_s], [7]) == (few, more)


@pytest.mark.parametrize("trials", [0, -3, 2.5, "many", [10, None]])
def test_what_is_not_a_number_of_trials(trials):
    with pytest.raises(strop.InputError, match="is not a number of trials"):
        strop.forecast("zoo:tiny", trials=trials)
