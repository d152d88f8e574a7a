"""Tuning with a tolerance, from the samples to the model that `compile` then gives."""

import numpy as np
import onnx
import pytest
from networks import QUICK
from onnx import numpy_helper
from planted import PlantedNarrow

import strop
from strop.codegen import space
from strop.codegen.cpu.back_end import CpuBackEnd
from strop.compiler.accuracy import relative_error
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.records.exchange import open_records
from strop.tuning.precisions.search import PrecisionSearch

pytestmark = pytest.mark.system

WIDTH = 256
LAYERS = """
<ir_version: 8, opset_import: ["": 17]>
layers (float[96, 256] x, bool rare) => (float[96, 256] y) {
    [first] a = MatMul (x, w0)
    lifted = Add (a, offset)
    [fragile] b = MatMul (lifted, w1)
    y = If (rare) <
        then_branch = yes () => (float[96, 256] c) { [unseen] c = MatMul (b, w2) },
        else_branch = no () => (float[96, 256] d) { [last] d = MatMul (b, w3) }
    >
}
"""


@pytest.fixture(scope="module")
def model():
    """The second product cancels a large offset, so it magnifies its rounding errors."""
    model = onnx.parser.parse_model(LAYERS)
    weights = np.random.default_rng(0).standard_normal((4, WIDTH, WIDTH), np.float32) / 16
    weights[1] -= weights[1].mean(0)
    offset = np.full(WIDTH, 20, np.float32)
    arrays = {f"w{number}": own for number, own in enumerate(weights)} | {"offset": offset}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    options = Options.of()
    if not prepare(model, options).offers(options.target):
        pytest.skip("this processor has no narrow products")
    return model


def requests(count, seed):
    images = np.random.default_rng(seed).standard_normal((count, 96, WIDTH), np.float32)
    return [{"x": x, "rare": np.array(False)} for x in images]


def errors_on_new_requests(model, tolerance, db):
    narrow = strop.compile(model, tolerance=tolerance, threads=1, db=db)
    exact = strop.compile(model, exact=True, threads=1, db=db)
    return np.array([relative_error(narrow.run(None, x), exact.run(None, x)) for x in requests(100, seed=1)])


def stored_plan(model, db):
    options = Options.of(threads=1)
    with open_records(db) as store:
        (plan,) = (plan for plan in store.plans() if plan.tolerated.limit == 0.05)
    return plan, list(prepare(model, options).precision_sites)


def test_the_fastest_mixture_spares_the_fragile_layer_and_the_branch_that_was_not_seen(model, db):
    result = strop.tune(model, tolerance=0.05, inputs=requests(12, seed=0), trials=1, db=db, **QUICK)
    found = result.models[0].precision
    assert result.trials == 1 and (found.checked_on, found.requests, found.chosen_by) == ("samples", 6, 6)
    assert 1e-5 < found.error < 0.05

    plan, sites = stored_plan(model, db)
    precisions = {site.rpartition("/")[2]: plan.tolerated.precisions.get(str(n)) for n, site in enumerate(sites)}
    assert precisions["first"] and precisions["fragile"] in (None, "int16") and precisions["unseen"] is None
    front = plan.tolerated.findings.front
    assert front[0].precisions == {"float32": 4} and len(front) > 1
    errors = errors_on_new_requests(model, 0.05, db)
    assert (errors <= 0.05).sum() >= 95 and 1e-5 < errors.max() <= 0.1

    looser = strop.tune(model, tolerance=0.3, inputs=requests(12, seed=0), trials=0, db=db, **QUICK).models[0].precision
    assert found.error / 2 < looser.error < 0.3

    (again,) = strop.tune(model, tolerance=0.05, trials=0, db=db, **QUICK).models
    assert "checked on real inputs" in again.why_unchecked and stored_plan(model, db)[0] == plan


def test_an_interrupted_search_leaves_its_measurements_to_the_next_run_and_no_plan(model, db, monkeypatch):
    known = []

    def interrupt(search, deadline):
        known.append({(group.precision, group.sites): group.variance for group in search._costs.groups})
        raise KeyboardInterrupt

    # The first run ends when it has measured the precisions, and the second before it measures anything.
    for step in ("_finalists", "run"):
        monkeypatch.setattr(PrecisionSearch, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            strop.tune(model, tolerance=2e-3, inputs=requests(2, seed=0), trials=0, db=db, **QUICK)
    measured, recalled = known
    assert measured and recalled == pytest.approx(measured, rel=1e-6, abs=0)
    assert not strop.Database(db).plans()


def test_with_no_samples_a_tight_tolerance_is_checked_on_noise(model, db):
    (tuned,) = strop.tune(model, tolerance=2e-5, trials=0, db=db, **QUICK).models
    assert tuned.checked and tuned.precision.checked_on == "noise" and tuned.precision.error <= 2e-5
    assert errors_on_new_requests(model, 2e-5, db).max() <= 2e-5


def test_noise_that_saturates_the_outputs_does_not_vouch_for_bytes(model, db):
    text = "g (float[96, 256] x) => (float[96, 256] y) { a = MatMul (x, w0) b = Sub (a, offset) y = Sigmoid (b) }"
    detector = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    detector.graph.initializer.extend(x for x in model.graph.initializer if x.name in ("w0", "offset"))
    (tuned,) = strop.tune(detector, tolerance=0.02, trials=0, db=db, **QUICK).models
    assert tuned.precision.precisions.keys() <= {"float32", "int16"}


def test_a_faulty_narrow_kernel_reaches_no_plan_and_a_crash_costs_only_its_precision(model, db, monkeypatch, request):
    monkeypatch.setattr(CpuBackEnd, "templates", (PlantedNarrow, *CpuBackEnd.templates))
    space._default_schedule.cache_clear()
    request.addfinalizer(space._default_schedule.cache_clear)
    with pytest.warns(UserWarning, match="crashed in int16"):
        (tuned,) = strop.tune(model, tolerance=0.9, inputs=requests(6, seed=0), trials=0, db=db, **QUICK).models
    assert tuned.checked and "int16" not in tuned.precision.precisions

    database = strop.Database(db)
    assert {trial.status for trial in database.trials() if trial.schedule["template"] == "planted_narrow"} == {"wrong"}
    (plan,) = database.plans()
    assert all(schedule["template"] != "planted_narrow" for schedule, _ in plan.kernels.values())
