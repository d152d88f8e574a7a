"""Files that version 1 of each format wrote. They must open in every later release: never write them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from networks import QUICK, convolutions, error_against_onnxruntime

import strop
from strop.runtime import read_program
from strop.schedules import schedule_from_json

SAMPLES = Path(__file__).parent / "data" / "formats" / "v1"


@pytest.mark.parametrize("name", ["tuning.db", "records.jsonl"])
def test_records(name, tmp_path, db):
    sample = strop.Database(shutil.copy(SAMPLES / name, tmp_path / f"old-{name}"))
    trials = list(sample.trials())
    assert len(trials) == 24 and len(sample.plans()) == 1
    templates = {schedule_from_json(trial.schedule).template for trial in trials}
    assert templates == {"direct", "winograd", "depthwise", "pooling", "matmul"}
    assert {trial.task for trial in trials} == {task.id for task in strop.tasks("zoo:tiny") if task.tunable}

    assert strop.Database(db).merge(sample) == 24
    assert strop.tune("zoo:tiny", trials=2, db=sample if name == "tuning.db" else db, **QUICK).trials == 2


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
