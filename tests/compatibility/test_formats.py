"""Files that Strop has written. They must open in every later release: never write them again.

`v1` is from the first release. `v2` adds automatic schedules, custom operators, layouts and GPUs.
In `v4`, compiled models have a host function, and models, records and tasks have open sizes. Its `flow-`
and `random-` files hold `SERIES` and `NOISY` of `flow_models.py`.
"""

import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from c_programs import answers, build, main_for
from compatibility.observations import shipped_model
from compatibility.test_released_files import assert_is_the_shipped_models, skip_unless_runnable
from devices.on_agent import QEMU, on_linux, require_qemu
from flow_models import SERIES, SERIES_FAULTS, series_feeds
from frontends.support import assert_same, run_onnxruntime
from gpu.harness import target_for
from networks import QUICK, convolutions, error_against_onnxruntime

import strop
from strop.codegen.gpu.shader import stages_of
from strop.codegen.space import schedule_from_json
from strop.records import RecordStore
from strop.runtime import read_program
from strop.runtime.file import VERSION

SAMPLES = Path(__file__).parents[1] / "data" / "formats" / "v1"
ADDITIONS = SAMPLES.with_name("v2")
OPEN_SAMPLES = SAMPLES.with_name("v4")
# Each holds `shipped_model` for two processors.
COMPILED = {"version 1": SAMPLES.parents[1] / "releases" / "0.1.0"}
COMPILED["version 4"] = SAMPLES.with_name("v4")  # with the batch, the image's size and the rows open
each_version = pytest.mark.parametrize("folder", COMPILED.values(), ids=list(COMPILED))


@pytest.mark.parametrize("name", ["tuning.db", "records.jsonl"])
def test_records(name, tmp_path, db):
    sample = strop.Database(shutil.copy(SAMPLES / name, tmp_path / f"old-{name}"))
    trials = list(sample.trials())
    assert len(trials) == 24 and len(sample.plans()) == 1
    templates = {schedule_from_json(trial.schedule).template for trial in trials}
    assert templates == {"direct", "winograd", "depthwise", "pooling", "matmul"}
    assert {trial.task for trial in trials} == {task.id for task in strop.tasks("zoo:tiny") if task.op != "reduce"}

    assert strop.Database(db).merge(sample) == 24
    assert strop.tune("zoo:tiny", trials=2, db=sample if name == "tuning.db" else db, **QUICK).trials == 2


def version_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_a_database_stays_at_version_1_until_it_holds_open_sizes(tmp_path):
    path = Path(shutil.copy(SAMPLES / "tuning.db", tmp_path / "old.db"))
    trials = list(strop.Database(path).trials())
    path.chmod(0o400)
    assert list(strop.Database(path).trials()) == trials
    assert path.read_bytes() == (SAMPLES / "tuning.db").read_bytes()

    path.chmod(0o600)
    strop.Database(path).merge(SAMPLES / "records.jsonl")
    trials = list(strop.Database(path).trials())
    assert version_of(path) == 1
    with closing(sqlite3.connect(path)) as first_release, RecordStore(path) as reader:
        added = strop.Database(path).merge(OPEN_SAMPLES / "records.jsonl")
        assert version_of(path) == 2
        # Those that had it open go on.
        first_release.execute("INSERT OR IGNORE INTO measurements SELECT trial, at, timing, seconds FROM measurements")
        assert all(m.sizes for m in list(reader.trials())[-1].measurements) and list(reader.trials())[-1].seconds
    assert list(strop.Database(path).trials())[:-added] == trials
    assert strop.Database(path).prune(keep=1) > 0
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []


@pytest.mark.parametrize("name", ["tuning.db", "records.jsonl"])
def test_records_with_open_sizes(name, tmp_path, db):
    sample = strop.Database(shutil.copy(OPEN_SAMPLES / name, tmp_path / f"old-{name}"))
    trials = list(sample.trials())
    assert {schedule_from_json(trial.schedule).template for trial in trials} >= {"matmul", "by_size"}
    assert all(len({m.sizes for m in trial.measurements}) == 3 for trial in trials)
    assert {trial.task for trial in trials} <= {task.id for task in strop.tasks(OPEN_SAMPLES / "tasks.json")}
    assert strop.Database(db).merge(sample) == len(trials) and list(strop.Database(db).trials()) == trials


def test_task_file_with_open_sizes(db):
    assert strop.tune(OPEN_SAMPLES / "tasks.json", trials=3, db=db, **QUICK).failed == {}
    assert all(m.sizes for trial in strop.Database(db).trials() for m in trial.measurements)


def test_task_file():
    stored = strop.tasks(SAMPLES / "tasks.json")
    assert [task.id for task in stored] == [task.id for task in strop.tasks("zoo:tiny")]
    assert stored[0].variants[0].kernels[0].nodes == ("conv", "conv.bn", "conv.relu")


def test_compiled_model():
    assert read_program(SAMPLES / "sse4-linux.strop").manifest.inputs[0][0] == "x"
    try:
        model = strop.load(SAMPLES / "sse4-linux.strop")
    except strop.InputError as error:
        assert "cannot run code for sse4 on linux" in str(error)
        pytest.skip("the sample needs an x86-64 processor and Linux")
    feeds = {"x": np.linspace(-1, 1, 8 * 144, dtype=np.float32).reshape(1, 8, 12, 12)}
    assert error_against_onnxruntime(model, convolutions((8, 3), (4, 1)), feeds) < 1e-5


@each_version
def test_a_compiled_model_is_pickled_and_saved_in_todays_version(folder, tmp_path):
    model = skip_unless_runnable(folder / "sse4-linux.strop")
    model.save(tmp_path / "again.strop")
    assert (tmp_path / "again.strop").read_bytes()[8] == VERSION
    _, feeds = shipped_model()
    for copy in (model, pickle.loads(pickle.dumps(model)), strop.load(tmp_path / "again.strop", threads=3)):
        with pytest.raises(strop.InputError, match="found"):
            copy.run(None, feeds | {"rows": np.array([0, 5, 0])})
        assert_is_the_shipped_models(copy.run(None, feeds))


def test_a_compiled_model_with_open_sizes():
    model = skip_unless_runnable(COMPILED["version 4"] / "sse4-linux.strop")
    assert [x.shape for x in model.get_inputs()] == [["batch", 8, "height", "width"], ["rows"], ["rows", 4]]
    _, feeds = shipped_model()
    y, total, later = model.run(None, feeds)
    fewer = model.run(None, {"x": np.repeat(feeds["x"], 2, 0), "rows": feeds["rows"][:2], "half": feeds["half"][:2]})
    for got, wanted in zip(fewer, (np.repeat(y, 2, 0), total[:2], later[:2]), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)
    with pytest.raises(strop.ShapeError, match="Add"):
        model.run(None, feeds | {"half": feeds["half"][:2]})


def test_a_compiled_model_in_which_data_decides():
    model = skip_unless_runnable(OPEN_SAMPLES / "flow-sse4-linux.strop")
    for copy in (model, pickle.loads(pickle.dumps(model))):
        for feeds, words in SERIES_FAULTS:
            with pytest.raises(strop.InputError, match=words):
                copy.run(None, feeds)
        feeds = series_feeds(5, 20, length=5)
        assert_same(copy.run(None, feeds), run_onnxruntime(SERIES, feeds))


def test_a_compiled_model_draws_the_same_numbers_from_a_seed():
    model = skip_unless_runnable(OPEN_SAMPLES / "random-sse4-linux.strop")
    model.seed(7)
    draws = [model.run(None, {"x": np.zeros(4, np.float32)})[0][0] for _ in range(2)]
    np.testing.assert_allclose(draws, [0.91882539, 0.92191875], rtol=1e-6)


@pytest.mark.system
@on_linux
def test_a_compiled_model_in_which_data_decides_runs_on_a_device():
    require_qemu()
    feeds = series_feeds(5, 20)
    outputs = strop.run(OPEN_SAMPLES / "flow-neon-linux.strop", feeds, device=QEMU)
    assert_same([array for _, array in outputs], run_onnxruntime(SERIES, feeds))


@pytest.mark.system
@on_linux
@each_version
@pytest.mark.parametrize(("name", "device"), [("sse4", "exec:env"), ("neon", QEMU)])
def test_a_compiled_model_runs_on_a_device(folder, name, device):
    path = folder / f"{name}-linux.strop"
    if device == QEMU:
        require_qemu()
    else:
        skip_unless_runnable(path)
    _, feeds = shipped_model()
    assert_is_the_shipped_models([array for _, array in strop.run(path, feeds, device=device)])


@pytest.mark.system
def test_a_stored_model_serves_a_c_library(tmp_path):
    model = skip_unless_runnable(COMPILED["version 1"] / "sse4-linux.strop")
    strop.save_library(model, tmp_path / "libstored.a")
    build(tmp_path, main_for(["stored"]), "libstored.a")
    (outputs,) = answers(tmp_path, ["./program"], [model], [shipped_model()[1]])
    assert_is_the_shipped_models(outputs.values())


@pytest.mark.parametrize("name", ["tuning.db", "records.jsonl"])
def test_records_with_automatic_schedules_custom_operators_layouts_and_gpus(name, tmp_path, db):
    sample = strop.Database(shutil.copy(ADDITIONS / name, tmp_path / f"old-{name}"))
    assert {(schedule_from_json(trial.schedule).template, trial.device.target) for trial in sample.trials()} == {
        ("auto", "avx2"),
        ("winograd", "avx2"),
        ("gpu_matmul", "opencl"),
        ("gpu_matmul", "vulkan"),
    }
    assert "self_similarity 1x32x20x20" in [task.description for task in sample.tasks()]
    assert [plan.layouts for plan in sample.plans()] == [{"0": "planar", "1": "planar"}]
    assert strop.Database(db).merge(sample) == 31 and strop.Database(db).plans() == sample.plans()


def test_task_file_with_a_custom_operator_and_a_blocked_layout(tmp_path):
    stored = strop.tasks(ADDITIONS / "tasks.json")
    assert {task.op: task.id for task in stored[:2]} == {"conv": "5ecab170edee62ae", "custom": "0582ff084e6cb761"}
    tuned = {trial.variant for trial in strop.Database(ADDITIONS / "records.jsonl").trials()}
    for (variant,) in (task.variants for task in stored[:2]):
        assert "blocked" in variant.description and variant.id in tuned


@pytest.mark.parametrize("language", ["opencl", "wgsl"])
def test_a_gpus_model_is_read(language):
    program = read_program(ADDITIONS / f"{language}.strop")
    launches = {launch.name for text in program.objects for launch, _ in stages_of(text.decode())}
    assert program.manifest.gpu.language == language
    assert launches == {symbol for call in program.manifest.calls for symbol, _ in call.stages}


@pytest.mark.system
@pytest.mark.parametrize(("language", "target"), [("opencl", "opencl"), ("wgsl", "vulkan")])
def test_a_gpus_model_runs(language, target):
    target_for(target)  # which skips the test where there is no library or no driver
    assert error_against_onnxruntime(strop.load(ADDITIONS / f"{language}.strop"), convolutions((8, 3), (4, 1))) < 1e-5
