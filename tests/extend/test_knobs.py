"""What a user names is tried first, and a run can keep to one template."""

import pytest
from networks import QUICK, convolutions

import strop
from strop import extend

TASKS = strop.tasks(convolutions((32, 3), (24, 1), (8, 1), channels=32, size=24))


def tried(db):
    return [(trial.schedule["template"], trial.schedule["knobs"]) for trial in strop.Database(db).trials()]


@pytest.mark.parametrize("how", ["set", "add"])
@pytest.mark.parametrize("tuner", ["xgb", "random"])
def test_named_values_are_tried_first_though_another_template_leads(db, how, tuner):
    knobs = extend.Knobs("direct", tasks="conv0", **{how: {"tile": [(1, 1), (2, 1)]}})
    strop.tune(TASKS, knobs=knobs, tuner=tuner, trials=3, db=db, **QUICK)
    (baseline, _), *named = tried(db)
    assert baseline == "winograd"
    assert [(template, knobs["tile"]) for template, knobs in named] == [("direct", [1, 1]), ("direct", [2, 1])]


def test_a_value_that_gets_no_trial_is_named(db):
    with pytest.warns(UserWarning, match="direct tile=2x1 was not tried, because the budget ended"):
        strop.tune(TASKS, knobs=extend.Knobs("direct", add={"tile": [(1, 1), (2, 1)]}), trials=2, db=db, **QUICK)
    with pytest.warns(UserWarning, match="matmul unroll=3 was not tried, because no selected task can use it"):
        strop.tune(TASKS, knobs=extend.Knobs("matmul", add={"unroll": [3]}), trials=1, db=db, **QUICK)


@pytest.mark.parametrize("template", ["direct", "auto"])
def test_a_run_keeps_to_one_template_beside_the_baseline(db, template):
    strop.tune(TASKS, only="conv0", template=template, trials=6, db=db, **QUICK)
    assert [name for name, _ in tried(db)] == ["winograd", *[template] * 5]


def test_a_template_leaves_out_the_tasks_that_it_does_not_apply_to(db):
    assert strop.tune(TASKS, template="winograd", trials=3, db=db, **QUICK).tasks == 1
    assert {name for name, _ in tried(db)} == {"winograd"}
    with pytest.raises(strop.InputError, match="'winograd' applies to none of these tasks under --exact"):
        strop.tune(TASKS, template="winograd", exact=True, db=db)
    with pytest.raises(strop.InputError, match="Did you mean 'winograd'"):
        strop.tune(TASKS, template="winogard", db=db)
