"""What a run reports adds up, and shows no noise as gain."""

import numpy as np
import pytest
from graph.models import Net
from networks import QUICK, convolutions

import strop
from strop.tuning.noise import clear_ratio

MODEL = convolutions((16, 3), (24, 1), (8, 3))


@pytest.mark.system
def test_only_kernels_that_had_trials_can_gain(db):
    (model,) = strop.tune(MODEL, only="conv1", trials=6, db=db, **QUICK).models
    untouched = [kernel for kernel in model.kernels if kernel.name != "conv1"]
    assert model.checked and len(untouched) == 3
    assert all(kernel.trials == 0 and kernel.before_s == kernel.after_s > 0 for kernel in untouched)
    assert model.before_s == pytest.approx(sum(kernel.before_s for kernel in model.kernels))
    assert model.after_s == pytest.approx(sum(kernel.after_s for kernel in model.kernels))


@pytest.mark.system
def test_a_run_with_no_trials_gains_nothing(db):
    strop.tune(strop.tasks(MODEL), trials=12, db=db, **QUICK)
    (tasks,) = strop.tune(strop.tasks(MODEL), trials=0, db=db, **QUICK).models
    assert tasks.before_s == tasks.after_s
    assert (tasks.checked, tasks.why_unchecked) == (False, "it holds only tasks")


def test_a_difference_must_be_beyond_chance():
    random = np.random.default_rng(0)
    pairs = random.lognormal(0, 0.3, (200, 2, 60))
    assert sum(clear_ratio(new, old) != 1 for new, old in pairs) <= 15
    assert np.median([clear_ratio(0.7 * new, old) for new, old in pairs]) == pytest.approx(0.7, rel=0.02)


def test_a_model_that_is_not_checked_says_why(db):
    (model,) = strop.tune(convolutions((64, 3), channels=64, size=2000), time=0.5, db=db, threads=1).models
    assert not model.checked and "s more of --time" in model.why_unchecked


def test_every_trial_is_accounted_for(db):
    net = Net()
    wide = net.Relu(net.conv(net.input(1, 8, 48, 48), 8, 48, 1))
    result = strop.tune(net.model(net.GlobalMaxPool(net.conv(wide, 1, 48, 3, group=48))), trials=6, db=db, **QUICK)
    strips = sum(trial.schedule["template"] == "strips" for trial in strop.Database(db).trials())
    assert result.other_trials == strips > 0
    assert sum(kernel.trials for kernel in result.models[0].kernels) == 6 - strips
