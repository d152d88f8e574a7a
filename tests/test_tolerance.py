"""Tolerances: reading them, the safe default, stored plans, and what commands show."""

import json
import math
import re
import time

import numpy as np
import pytest
from manual.pages import command
from networks import convolutions, saved
from onnx import TensorProto, helper, numpy_helper

import strop
from strop.api.extensions.plugins import options_of
from strop.codegen.space import Space
from strop.compiler.build import generator_digest
from strop.compiler.driver import build_all
from strop.compiler.lifelike import lifelike
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan, to_stored
from strop.compiler.prepare import prepare
from strop.compiler.tolerance import Tolerance
from strop.records import Measurement, RecordStore, Trial
from strop.records.types import FrontPoint, PrecisionCost, PrecisionFindings

ROWS, WIDTH = 48, 64
BOTH = {"first": "int16", "second": "int16"}
pytestmark = pytest.mark.skipif(Options.of().target.architecture != "x86_64", reason="only x86 gains from int16")


def layers(ending=(), dtype=np.float32, output=None, tokens=False):
    """Two matrix products, `first` and `second`, whose result `y` may go through more nodes."""
    random = np.random.default_rng(0)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = {name: random.standard_normal((WIDTH, WIDTH)) / 8 for name in "ab"}
    weights["near_a"] = weights["a"] + 1e-3 * weights["b"]
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["h"], "first"),
        helper.make_node("MatMul", ["h", "b"], ["y"], "second"),
    ]
    given = helper.make_tensor_value_info("x", element, [ROWS, WIDTH])
    if tokens:
        weights["table"] = random.standard_normal((500, WIDTH))
        nodes.insert(0, helper.make_node("Gather", ["table", "ids"], ["x"], "embed"))
        given = helper.make_tensor_value_info("ids", TensorProto.INT64, [ROWS])
    nodes += ending
    result = helper.make_tensor_value_info(nodes[-1].output[0], output or element, None)
    stored = [numpy_helper.from_array(x.astype(dtype), name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "layers", [given], [result], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def error_of(model, compiled, seed=99):
    feeds = {"x": np.random.default_rng(seed).standard_normal((ROWS, WIDTH), np.float32)}
    (want,) = strop.compile(model, threads=1).run(None, feeds)
    return np.abs(compiled.run(None, feeds)[0] - want).max() / np.abs(want).max()


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (2e-3, "2e-3"),
        (np.float64(0.05), "5e-2"),
        (" 2E-03 ", "2e-3"),
        ("0.7 %", "7e-3"),
        ("Top-Class = 1%", "top_class=1e-2"),
        ("cosine=.00015", "cosine=1.5e-4"),
        (Tolerance(2, max, average=True), "mean max=2e0"),
    ],
)
def test_spellings(given, text):
    assert str(Tolerance.of(given)) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"tolerance": bad}, "above 0") for bad in (0, -1e-3, math.nan, math.inf, True, [1e-3], "nan")),
        ({"tolerance": 5}, "1% is 1e-2"),
        ({"tolerance": "0,002"}, "is no tolerance"),
        ({"tolerance": "cosin=1e-4"}, "'cosine'"),
        ({"tolerance": 1e-3, "exact": True}, "only one"),
        ({"pipeline": strop.Pipeline(precisions="int16"), "exact": True}, "only one"),
        ({"pipeline": strop.Pipeline(precisions={"frist": "int16"})}, "'first'"),
        ({"pipeline": strop.Pipeline(precisions="int8_calibrated")}, "needs calibration"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(strop.InputError, match=message):
        strop.compile(layers(), **options)


def test_a_metric_of_ones_own_needs_a_name_and_is_blamed_for_its_faults():
    with pytest.raises(strop.InputError, match="name="):
        strop.Tolerance(1, lambda got, want: 0)
    with pytest.raises(strop.PluginError, match="the metric 'broken' failed"):
        strop.compile(layers(), tolerance=strop.Tolerance(1, lambda got, want: 1 / 0, name="broken"))


def test_the_built_in_metrics():
    want = np.array([[1, 0, 0], [0, 2, 0], [0, 0, 0], [0, 0, 3]], np.float32)
    got = want * 2
    top_class, cosine = Tolerance(0.1, "top_class"), Tolerance(0.1, "cosine")
    assert top_class.error([got], [want]) == 0 and cosine.error([got], [want]) == pytest.approx(0)
    got[0] = [3, 4, 0]
    assert top_class.error([got], [want]) == top_class.error([got[..., None]], [want[..., None]]) == 0.25
    assert cosine.error([got], [want]) == pytest.approx(0.4)
    assert (top_class.overall([0, 1]), cosine.overall([0, 1])) == (0.5, 1)
    got[0] = np.nan
    assert top_class.error([got], [want]) == 1 and cosine.error([got], [want]) == math.inf


def test_the_default_narrows_within_the_tolerance_and_the_file_says_so(tmp_path):
    model = layers()
    assert strop.compile(model, threads=1).accuracy is None
    strop.compile(model, threads=1, tolerance=1e-3).save(path := tmp_path / "m.strop")
    loaded = strop.load(path)
    assert 1e-5 < error_of(model, loaded) < 1e-3
    assert loaded.accuracy == strop.Accuracy(
        "1e-3", "default", pytest.approx(error_of(model, loaded), rel=0.5), 0, BOTH
    )
    strop.run(path, tolerance=1e-3)
    with pytest.raises(strop.InputError, match="already compiled"):
        strop.run(path, tolerance=1e-4)
    assert strop.compile(model, threads=1, tolerance=1e-5).accuracy.precisions == {}


def test_the_default_backs_off_where_a_model_magnifies_errors():
    ending = [helper.make_node("MatMul", ["x", "near_a"], ["g"]), helper.make_node("Sub", ["h", "g"], ["z"])]
    model = layers(ending)
    assert error_of(model, strop.compile(model, threads=1, pipeline=strop.Pipeline(precisions="int16"))) > 2e-3
    assert error_of(model, strop.compile(model, threads=1, tolerance=2e-3)) < 2e-3


def test_the_default_obeys_a_metric_of_ones_own():
    def distance(got, want):
        return np.abs(got[0] - want[0]).max()

    assert strop.compile(layers(), threads=1, tolerance=strop.Tolerance(0.1, distance)).accuracy.precisions == BOTH
    assert strop.compile(layers(), threads=1, tolerance=strop.Tolerance(1e-6, distance)).accuracy.precisions == {}


def test_the_default_does_not_trust_outputs_that_hide_errors():
    classes = layers([helper.make_node("ArgMax", ["y"], ["z"], axis=1)], output=TensorProto.INT64)
    floor = helper.make_node("Constant", [], ["floor"], value_float=50.0)
    saturated = layers([floor, helper.make_node("Max", ["y", "floor"], ["z"])])
    for model in (classes, saturated):
        assert strop.compile(model, threads=1, tolerance=2e-3).accuracy == strop.Accuracy(
            "2e-3", "default", None, 0, {}
        )


def test_noise_for_checking_precisions_has_tokens_from_the_whole_table():
    expected = prepare(layers(tokens=True), Options.of()).expected
    ids = expected.lifelike(expected.noise((), 0), 0)["ids"]
    assert ids.dtype == np.int64 and 0 <= ids.min() < 100 and 400 < ids.max() < 500


def test_noise_for_checking_precisions_has_grainy_images_and_smooth_ones():
    noise = {"x": np.random.default_rng(0).standard_normal((2, 3, 32, 48), np.float32)}
    images = [lifelike(noise, {}, seed)["x"] for seed in range(8)]
    assert all(x.dtype == np.float32 and 0.9 < np.sqrt(np.mean(x**2)) < 2.1 for x in images)
    grain = [min(np.diff(x, axis=axis).std() for axis in (2, 3)) for x in images]
    assert min(grain) < 0.2 and max(grain) > 1.3
    photograph = lifelike({"x": np.zeros((1, 32, 48, 3), np.uint8)}, {}, 1)["x"]
    assert photograph.dtype == np.uint8 and np.diff(photograph.astype(int), axis=1).std() < 20 < np.ptp(photograph)


def test_forced_precisions_go_by_node_or_glob():
    pipeline = strop.Pipeline(precisions={"first": "Float32", "*": "int16"})
    forced = strop.compile(layers(), threads=1, pipeline=pipeline)
    assert forced.accuracy == strop.Accuracy(None, "forced", None, 0, {"second": "int16"})
    assert strop.compile(layers(), threads=1, pipeline=pipeline, tolerance=1e-3).accuracy.precisions == {
        "second": "int16"
    }


def test_a_task_takes_a_precision_in_any_spelling():
    def task(*inputs, **attributes):
        return strop.task("matmul", *inputs or ("8x16", "16x4"), **attributes)

    assert task(precision="Float32").id == task().id != task(precision=" INT16").id == task(precision="int16").id
    with pytest.raises(strop.InputError, match="Choose from float32, int16"):
        task(precision="int4")
    with pytest.raises(strop.InputError, match="only products of float32"):
        task(*[{"shape": [4, 4], "dtype": "float64"}] * 2, precision="int16")


def test_sessions_and_the_backend_take_a_tolerance(monkeypatch):
    model = layers()
    monkeypatch.setenv("STROP_TOLERANCE", "1e-3")
    assert 1e-5 < error_of(model, strop.InferenceSession(model.SerializeToString())) < 1e-3
    options = strop.ort.SessionOptions()
    options.add_session_config_entry("strop.tolerance", "off")
    assert error_of(model, strop.InferenceSession(model.SerializeToString(), options)) < 1e-5
    monkeypatch.setenv("STROP_TOLERANCE", "loose")
    with pytest.raises(strop.InputError, match="STROP_TOLERANCE"):
        strop.InferenceSession(model.SerializeToString())
    assert strop.backend.prepare(model, threads=1, tolerance=1e-3)._compiled.accuracy.precisions == BOTH


def store_plan(db, model, tolerance, precisions, seconds):
    """Store a plan as `tune` would, with findings, and one trial of the float32 model."""
    options = options_of(threads=1, tolerance=tolerance)
    wide = prepare(model, options)
    narrowed = wide.narrowed(precisions)
    costs = [
        {"float32": PrecisionCost(4e-3), "int16": PrecisionCost(spent, error)}
        for spent, error in [(2e-3, 3e-5), (1e-3, 4e-5)]
    ]
    front = [FrontPoint({}, 8e-3, 0), FrontPoint({"int16": 2}, 3e-3, 2.4e-2, is_measured=True)]
    front.append(FrontPoint({"int8": 2}, 1e-3, 1.3))
    with RecordStore(db, writable=True) as store:
        plan = choose_plan(narrowed, options, store)
        built = build_all(plan.graph, plan.schedules, options.target)
        findings = PrecisionFindings(costs, front)
        store.add_plan(to_stored(narrowed, plan, built, options, seconds, 1, error=1e-4, samples=9, findings=findings))
        variant = wide.graph.kernels[0].variant
        store.add_variant(variant)
        schedule = {"template": "gone", "knobs": {}}
        timed = (Measurement(1.0, "warm", 1.0),)
        store.add_trial(
            Trial(variant.task.id, variant.id, options.device, schedule, "ok", "", "", 1.0, measurements=timed)
        )


def test_a_plan_serves_its_tolerance_and_looser_ones_wherever_it_is_copied(db, tmp_path):
    model = layers()
    store_plan(db, model, 1e-2, {"first": "int16"}, seconds=2)
    store_plan(db, model, 2e-2, {"second": "int16"}, seconds=1)
    store_plan(db, model, "cosine=1e-3", {}, seconds=3)
    database = strop.Database(db)
    database.prune(1)
    database.best(tmp_path / "best.jsonl")
    strop.Database(tmp_path / "merged.db").merge(tmp_path / "best.jsonl")

    def chosen(tolerance):
        accuracy = strop.compile(model, threads=1, db=tmp_path / "merged.db", tolerance=tolerance).accuracy
        return accuracy and (accuracy.basis, *accuracy.precisions)

    assert chosen(None) is None
    assert chosen(1e-3) == ("default", "first", "second")
    assert chosen(1e-2) == ("tuned", "first")
    assert chosen(2e-2) == chosen(0.5) == ("tuned", "second")
    assert chosen("cosine=1e-2") == ("tuned",)
    # Earlier releases look for a plan by the model's key alone.
    assert prepare(model, Options.of(threads=1)).key not in [plan.model for plan in database.plans()]


def test_a_later_trial_does_not_change_how_a_checked_narrow_kernel_rounds(db):
    options = options_of(threads=1, tolerance=1e-3)
    model = prepare(convolutions((32, 3), channels=32), options).narrowed({"conv0": "int16"})
    (workload,) = (w for w in options.workloads(model.graph) if w.task.precision)
    variant = workload.variant
    usable = [schedule for schedule in Space(workload).promising if schedule.is_within(workload, 0)]
    checked, alike, *_ = (schedule for schedule in usable if schedule.template == "rounded_direct")
    winograd = next(schedule for schedule in usable if schedule.template == "winograd")

    with RecordStore(db, writable=True) as store:
        plan = choose_plan(model, options, store).with_schedules({variant: checked})
        store.add_plan(to_stored(model, plan, build_all(plan.graph, plan.schedules, options.target), options, 1, 1))
        store.add_variant(variant)
        place = (variant.task.id, variant.id, options.device_for(variant.task))
        later = time.time() + 1
        for schedule, seconds in [(checked, 3), (alike, 2), (winograd, 1)]:
            timed = (Measurement(seconds, "warm", later),)
            store.add_trial(Trial(*place, schedule.to_json(), "ok", "", generator_digest(), later, measurements=timed))
        assert choose_plan(model, options, store).schedules[variant] == alike


def test_explain_shows_measured_gains_and_shares_or_else_estimates(db, tmp_path):
    path = str(saved(layers(), tmp_path / "m.onnx"))
    estimated = strop.explain(path, threads=1, tolerance=1e-3).precisions
    assert [(row.kernel, row.error_share, row.is_measured) for row in estimated] == [
        ("first", 0.5, False),
        ("second", 0.5, False),
    ]
    store_plan(db, path, 1e-3, BOTH, seconds=1)
    flags = ("--threads", "1", "--db", str(db), "--tolerance", "1e-3")
    printed = command("explain", path, *flags)
    assert re.search(r"first +int16 +2\.00x +36\.0%\nsecond +int16 +4\.00x +64\.0%", printed)
    assert "on 9 samples was 1.0e-04" in printed and "Tuning measured both" in printed
    assert "Its plan is" not in printed and "Its plan is the one for 1e-3" in command(
        "explain", path, *flags[:-1], "1%"
    )
    assert json.loads(command("explain", path, "second", *flags, "--json"))["precision"]["gain"] == 4


def test_a_model_of_float16_gets_a_suggestion(tmp_path):
    def compiled(dtype, *flags):
        path = saved(layers(dtype=dtype), tmp_path / "m.onnx")
        return command("compile", str(path), "--threads", "1", "-o", str(tmp_path / "m.strop"), *flags)

    assert "--tolerance 2e-3 suits" in compiled(np.float16)
    assert "suits" not in compiled(np.float32) + compiled(np.float16, "--exact")


@pytest.mark.system
def test_forecast_and_profile(db, tmp_path):
    path = str(saved(layers(), tmp_path / "m.onnx"))
    store_plan(db, path, 1e-3, BOTH, seconds=1)
    printed = command("forecast", path, "--threads", "1", "--db", str(db))
    assert re.search(r"3e-2 +\S+ +2\.67x +2 int16", printed) and "measured on 9 samples" in printed
    assert "int8" not in printed  # no tolerance that can be given admits it
    profile = strop.profile(path, time=0.02, threads=1, db=db, tolerance=1e-3)
    assert {kernel.name: kernel.precision for kernel in profile.kernels} == BOTH and profile.peaks.integer_ops


@pytest.mark.system
def test_bench_judges_by_the_tolerance():
    forced = {"pipeline": strop.Pipeline(precisions="int8"), "vs": "onnxruntime", "time": 0.01, "threads": 1}
    assert not strop.bench(layers(), **forced).within_budget
    result = strop.bench(layers(), **forced, tolerance="cosine=1e-3")
    assert result.within_budget and (result.metric, result.budget) == ("cosine", 1e-3)
