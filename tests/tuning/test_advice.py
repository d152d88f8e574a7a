import pytest

from strop.tuning.advice import about_trials


@pytest.mark.parametrize(
    ("spent", "trials", "remedy"),
    [
        ({"search": 3, "build": 1}, 10, None),  # mostly the workers' start
        ({"search": 20, "build": 10}, 300, None),
        ({"search": 20, "build": 5}, 50, "--no-transfer"),
        ({"search": 3, "measure": 57}, 4, "--repeat"),
    ],
)
def test_advice_needs_slow_trials_and_enough_evidence(spent, trials, remedy):
    advice = about_trials(spent, trials, ran_out=False, build_remedy="building them")
    assert remedy in advice if remedy else not advice
