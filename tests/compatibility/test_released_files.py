"""What a release has written opens whole, and is still of use. `record.py` wrote it."""

import json
import shutil

import numpy as np
import pytest
from c_programs import AARCH64_LINUX, QEMU_AARCH64, answers, build, main_for, needs
from compatibility import observations
from compatibility.observations import RECORDED_DEVICE, recorded
from networks import QUICK, error_against_onnxruntime

import strop
from strop.export.toolchain import find_toolchain
from strop.targets import resolve_target


def skip_unless_runnable(path):
    try:
        return strop.load(path)
    except strop.InputError as error:
        if "cannot run code for" not in str(error):
            raise
        pytest.skip("the recorded code needs Linux and a newer x86-64 processor")


def test_tasks_and_variants_have_the_same_ids(release):
    for model, ids in recorded(release, "ids.json").items():
        assert observations.ids(model) == ids, model


def test_a_task_file_opens_whole_and_is_written_back_the_same(release, tmp_path):
    tasks = strop.tasks(release / "tasks.json")
    ids = {task.id: sorted(variant.id for variant in task.variants) for task in tasks}
    assert ids == recorded(release, "task_file_ids.json")
    tasks.save("again.json")
    assert json.loads((tmp_path / "again.json").read_text())["tasks"] == recorded(release, "tasks.json")["tasks"]


def holds(new, old):
    """Whether JSON has all that `old` has. Objects may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", ["tuning.db", "records.jsonl"])
def test_no_trial_and_no_plan_is_lost_by_opening_or_merging(release, name):
    released = [json.loads(line) for line in (release / "records.jsonl").read_text().splitlines()]
    assert {"winograd", "strassen", "strips"} <= {line["schedule"]["template"] for line in released}
    opened, merged = strop.Database(shutil.copy(release / name, name)), strop.Database("merged.db")
    assert merged.merge(name) == len(released)
    for db in (opened, merged):
        lines = [json.loads(line) for line in db.lines()]
        assert len(lines) == len(released) and len(db.plans()) == 4
        for new, old in zip(lines, released):
            assert holds(new, {key: value for key, value in old.items() if key != "version"})
        assert {task.task for task in db.tasks()} == {line["task"] for line in released}


@pytest.mark.parametrize("records", ["tuning.db", "records.jsonl"])
@pytest.mark.parametrize("name", ["winograd", "blocked", "strassen", "strips"])
def test_a_stored_plan_is_found_and_used(release, name, records, tmp_path):
    """This also holds kernels' code still: a plan is used only where its schedule gives the code that was checked."""
    model = observations.planned_models()[name]
    kernels = observations.compiled_kernels(model, shutil.copy(release / records, records), tmp_path)
    for kernel, planned in recorded(release, "plans.json")[name].items():
        if not kernel.endswith(":strips"):  # its layers may be compiled one by one instead
            assert kernels[kernel] == planned
    assert {basis for _, _, basis in kernels.values()} == {"checked"}
    relaid = strop.explain(model, db=records, records_of=RECORDED_DEVICE).relaid
    assert relaid == ({"first": "blocked", "y": "blocked"} if name == "blocked" else {})
    assert error_against_onnxruntime(skip_unless_runnable("model.strop"), model) < 1e-4


def test_the_best_records_and_a_pruned_database_compile_as_all_of_them_do(release, tmp_path):
    model = observations.planned_models()["strips"]
    db = strop.Database(shutil.copy(release / "tuning.db", "tuning.db"))
    kernels = observations.compiled_kernels(model, "tuning.db", tmp_path)
    db.best("best.jsonl")
    assert db.prune(keep=1) > 0
    for records in ("best.jsonl", "tuning.db"):
        assert observations.compiled_kernels(model, records, tmp_path) == kernels


def test_tuning_goes_on_in_a_released_database(release):
    db = strop.Database(shutil.copy(release / "tuning.db", "tuning.db"))
    trials, plans = list(db.trials()), db.plans()
    assert strop.tune(observations.planned_models()["strassen"], trials=2, db=db, **QUICK).trials == 2
    assert list(db.trials())[:-2] == trials and db.plans()[: len(plans)] == plans


def assert_is_the_shipped_models(outputs):
    import onnxruntime

    model, feeds = observations.shipped_model()
    for got, want in zip(
        outputs, onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds), strict=True
    ):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-3)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_compiled_model_runs_checks_its_input_and_is_saved_again(release, threads):
    skip_unless_runnable(release / "sse4-linux.strop").save("again.strop")
    _, feeds = observations.shipped_model()
    for path in (release / "sse4-linux.strop", "again.strop"):
        model = strop.load(path, threads=threads)
        assert [(x.name, x.dtype) for x in model.get_inputs()] == [(name, x.dtype.name) for name, x in feeds.items()]
        assert_is_the_shipped_models(model.run(None, feeds))
        with pytest.raises(strop.InputError, match="found"):
            model.run(None, feeds | {"rows": np.array([0, 5, 0])})


@pytest.mark.system
def test_a_compiled_model_becomes_a_c_library(release, tmp_path):
    model = skip_unless_runnable(release / "sse4-linux.strop")
    strop.save_library(release / "sse4-linux.strop", "libold.a")
    build(tmp_path, main_for(["old"]), "libold.a")
    (outputs,) = answers(tmp_path, ["./program"], [model], [observations.shipped_model()[1]])
    assert_is_the_shipped_models(outputs.values())


@pytest.mark.system
def test_a_compiled_model_for_arm_becomes_a_c_library(release, tmp_path):
    needs("qemu-aarch64", "/usr/aarch64-linux-gnu")
    pytest.importorskip("ziglang")
    strop.save_library(release / "neon-linux.strop", "libold.o")
    (tmp_path / "main.c").write_text(main_for(["old"]))
    program = find_toolchain(resolve_target(AARCH64_LINUX)).link(tmp_path, ["main.c", "libold.o"], [])
    source, feeds = observations.shipped_model()
    (outputs,) = answers(tmp_path, [*QEMU_AARCH64, program], [strop.compile(source)], [feeds])
    assert_is_the_shipped_models(outputs.values())
