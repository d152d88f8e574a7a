"""One run tunes, compares layouts and tunes again; compiling then reproduces its choice."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from networks import QUICK, convolutions, error_against_onnxruntime

import strop
from strop.codegen.space import UNCHECKED_ERROR, Space, default_schedule
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan
from strop.compiler.prepare import prepare
from strop.records import RecordStore
from strop.tuning.layouts.mixing import TimedLayouts, mixed
from strop.tuning.layouts.search import LayoutSearch

pytestmark = pytest.mark.system


def favour_planar(monkeypatch, factor):
    """The models really run, but their times are set, so that the outcome does not depend on the machine."""
    timed = LayoutSearch._time

    def set_times(self, plans, lab, feeds, seconds):
        def seconds_of(plan, kernel):
            return (
                1e-9 if ":copy" in kernel.name else 1e-4 * (factor if plan.layouts.get(kernel.name) == "planar" else 1)
            )

        timed(self, plans, lab, feeds, 0)
        return [np.array([seconds_of(plan, kernel) for kernel in plan.graph.kernels]) for plan in plans]

    monkeypatch.setattr(LayoutSearch, "_time", set_times)


@pytest.mark.parametrize(("factor", "layouts"), [(0.5, {"conv0": "planar", "conv1": "planar"}), (2, {})])
def test_the_faster_layout_is_stored_and_compiled(monkeypatch, db, tmp_path, factor, layouts):
    favour_planar(monkeypatch, factor)
    model = convolutions((2, 3), (2, 5), channels=2, size=40)
    result = strop.tune(model, trials=24, db=db, **QUICK)
    assert result.trials == 24 and "layouts" in result.spent_s and result.models[0].checked

    strop.Database(db).export(tmp_path / "records.jsonl")
    strop.Database(db).best(tmp_path / "best.jsonl")
    for records in (db, tmp_path / "records.jsonl", tmp_path / "best.jsonl"):
        assert strop.explain(model, db=records, threads=1).relaid == layouts
        assert error_against_onnxruntime(strop.compile(model, db=records, threads=1, strict=True), model) < 1e-5
    used = {kernel.name: kernel.schedule for kernel in strop.profile(model, time=0.01, db=db, threads=1).kernels}
    assert used == {kernel.name: kernel.schedule for kernel in result.models[0].kernels}
    renamed = convolutions((2, 3), (2, 5), channels=2, size=40, prefix="layer")
    assert list(strop.explain(renamed, db=db, threads=1).relaid.values()) == list(layouts.values())
    assert strop.explain(model, db=db, threads=1, opt_level=2).relaid == {}


def test_an_open_model_has_its_layouts_searched_too(monkeypatch, db):
    favour_planar(monkeypatch, 0.5)
    model = convolutions((2, 3), (2, 5), channels=2, size="side")
    result = strop.tune(model, trials=24, dims={"side": (20, 60)}, db=db, **QUICK)
    assert "layouts" in result.spent_s and result.models[0].checked and not result.failed
    assert strop.explain(model, db=db, threads=1).relaid == {"conv0": "planar", "conv1": "planar"}
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 2, 13, 35), np.float32)}
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1, strict=True), model, feeds) < 1e-5


def test_layouts_compete_only_with_schedules_that_are_safe_unchecked():
    options = Options.of(threads=1)
    model = prepare(convolutions((32, 3), channels=32, size=24), options)
    workload = next(w for w in options.workloads(model.graph) if w.task.op.kind == "conv")
    roughest = max(Space(workload).algorithms, key=lambda schedule: schedule.error(workload))
    exact = default_schedule(workload, exact=True)
    baseline = choose_plan(model, replace(options, exact=True), RecordStore(None))
    search = SimpleNamespace(workload=workload, standings=[roughest, exact], leader_seconds=1)
    assert roughest.error(workload) > UNCHECKED_ERROR

    for limit, most in ((math.inf, UNCHECKED_ERROR), (1e-9, 0)):
        layout_search = LayoutSearch(model, baseline, [], {workload.variant: search}, options, limit)
        for layouts in ({}, {"conv0": "blocked"}, {"conv0": "planar"}):
            plan = layout_search._best_plan(layouts, model.laid_out(layouts))
            assert all(plan.schedules[w.variant].is_within(w, most) for w in options.workloads(plan.graph))


@pytest.mark.parametrize(
    ("conversion", "tied", "planar"), [(0.1, "", "ac"), (2, "", "abc"), (9, "", "abc"), (0.1, "b", "abc")]
)
def test_a_layer_keeps_its_neighbours_layout_unless_its_own_pays_for_the_conversions(conversion, tied, planar):
    samples = [TimedLayouts({}, np.array([5, 1, 5])), TimedLayouts(dict.fromkeys("abc", "planar"), np.array([1, 2, 1]))]
    assert "".join(mixed(samples, dict.fromkeys("abc", conversion), tied)) == planar


def test_a_plan_from_before_layouts_were_searched_has_none(tmp_path):
    old = shutil.copy(Path(__file__).parent.parent / "data/formats/v1/tuning.db", tmp_path)
    assert [plan.layouts for plan in strop.Database(old).plans()] == [{}]
