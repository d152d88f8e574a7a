"""Sessions record their models and requests, and commands take that folder."""

import json
import pickle
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import convolutions, saved
from ort.models import SCALES, request, scaling
from portable import WINDOWS, let_others_write, posix_only

import strop
from strop.api.ort import recorder
from strop.compiler import recordings
from strop.ort import InferenceSession, SessionOptions
from strop.system.files import is_private

MODEL = scaling().SerializeToString()
SAMPLE = Path(__file__).parents[1] / "data/formats/recording-v1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_RECORD", str(tmp_path / "recorded"))
    return tmp_path / "recorded"


def recorded(folder):
    return [np.load(path)["x"] for path in folder.rglob("*.npz")]


def options(threads, **sizes):
    made = SessionOptions(intra_op_num_threads=threads)
    for name, size in sizes.items():
        made.add_free_dimension_override_by_name(name, size)
    return made


@pytest.mark.parametrize("setting", ["", "off", "0"])
def test_it_is_off_unless_a_folder_is_named(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STROP_RECORD", setting)
    InferenceSession(MODEL).run(None, request())
    assert list(tmp_path.iterdir()) == []


def test_every_way_to_run_is_recorded_privately_and_a_refused_request_is_not(folder):
    session = InferenceSession(MODEL)
    session.run(None, {"x": request(1)["x"].tolist()})
    session.run_with_ort_values(None, {"x": strop.ort.OrtValue.ortvalue_from_numpy(request(2)["x"])})
    binding = session.io_binding()
    x = request(3)["x"]
    binding.bind_cpu_input("x", x)
    binding.bind_output("z", "cpu", 0, x.dtype, x.shape, x.ctypes.data)  # the result replaces the input
    session.run_with_iobinding(binding)
    pickle.loads(pickle.dumps(session)).run(None, request(4))
    with pytest.raises(strop.InputError):
        session.run(None, request(width=5))

    arrays = sorted(recorded(folder), key=len)
    assert len(arrays) == 4
    for batch, array in enumerate(arrays, 1):
        np.testing.assert_array_equal(array, request(batch)["x"], strict=True)
    assert all(map(is_private, folder.rglob("*")))
    assert WINDOWS or {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}


def test_the_sample_is_bounded_and_spans_all_threads_and_sessions(folder):
    def run_all(numbers):
        session = InferenceSession(MODEL)
        for number in numbers:
            session.run(None, {"x": np.full((1, 1, 1, 3), number, np.float32)})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_all, [range(0, 1000, 2), range(1, 1000, 2)]))
    run_all(range(1000, 2000))
    numbers = np.array([x.flat[0] for x in recorded(folder)])
    assert len(set(numbers)) == recorder.MOST_REQUESTS and len(list(folder.iterdir())) == 1
    assert 2 <= (numbers < 1000).sum() <= 30  # by chance, this fails once in 60 million times


def test_the_bytes_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 10_000)
    session = InferenceSession(MODEL)
    for _ in range(20):
        session.run(None, request(batch=100))
    with pytest.warns(UserWarning, match="are not recorded"):
        for _ in range(200):
            session.run(None, request(batch=1000))
    assert [len(x) for x in recorded(folder)] == [100] * 3


def test_the_models_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(recordings, "MOST_MODELS", 1)
    InferenceSession(MODEL)
    InferenceSession(MODEL)
    with pytest.warns(UserWarning, match="not recorded .* holds 1 folders already"):
        InferenceSession(scaling(2 * SCALES).SerializeToString())
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_written_breaks_no_run(folder):
    session = InferenceSession(MODEL)
    shutil.rmtree(folder)
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="no more requests are recorded") as warned:
        for _ in range(3):
            np.testing.assert_array_equal(session.run(["y"], request())[0], request()["x"] * SCALES)
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="is not recorded"):
        assert len(InferenceSession(MODEL).run(None, request())) == 2


SERVER = """
import resource, sys, numpy, strop
session = strop.InferenceSession(sys.argv[1])
number, most_file_bytes = map(int, sys.argv[2:])
resource.setrlimit(resource.RLIMIT_FSIZE, (most_file_bytes, -1))
for _ in range(300):
    (y,) = session.run(["y"], {"x": numpy.full((50, 1, 1, 3), number, "float32")})
print(y[0, 0, 0].tolist())
"""


@pytest.mark.system
@posix_only("limit on the size of files")
def test_processes_share_a_folder_and_one_runs_out_of_room(folder, tmp_path):
    path = saved(scaling(), tmp_path / "scaling.onnx")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    servers = [
        subprocess.Popen([sys.executable, "-c", SERVER, path, str(number), str(most_file_bytes)], **pipes)
        for number, most_file_bytes in [(1, -1), (2, -1), (3, 100)]
    ]
    printed, warned = zip(*(server.communicate(timeout=120) for server in servers))
    assert list(map(json.loads, printed)) == [(number * SCALES).tolist() for number in (1, 2, 3)]
    assert warned[:2] == ("", "") and warned[2].count("UserWarning: no more requests are recorded") == 1
    numbers = [x.flat[0] for x in recorded(folder)]
    assert len(numbers) == recorder.MOST_REQUESTS and set(numbers) == {1, 2}
    assert list(folder.rglob(".*")) == []


def test_nothing_goes_into_a_folder_that_others_can_write_to(folder):
    InferenceSession(MODEL)
    let_others_write(next(folder.iterdir()))
    with pytest.warns(UserWarning, match="others can write"):
        InferenceSession(MODEL).run(None, request())
    assert recorded(folder) == []


def test_external_data_is_recorded(folder, tmp_path):
    scales = np.arange(600, dtype=np.float32)
    (tmp_path / "mine").mkdir()
    onnx.save(scaling(scales), tmp_path / "mine/wide net.onnx", save_as_external_data=True, location="weights")
    InferenceSession(tmp_path / "mine/wide net.onnx")
    shutil.rmtree(tmp_path / "mine")
    (model,) = folder.glob("wide_net-*/model.onnx")
    feeds = request(width=600)
    np.testing.assert_array_equal(strop.compile(model).run(["y"], feeds)[0], feeds["x"] * scales)


@pytest.mark.system
def test_each_recording_is_a_source_with_its_own_sizes(folder):
    session = InferenceSession(MODEL, options(1))
    for batch in (2, 5):
        session.run(None, request(batch))
    InferenceSession(MODEL, options(1, batch=7))  # and never runs
    (name,) = (path.name for path in folder.iterdir())
    plain, overridden = sorted(strop.tasks(folder).summary.open_dims.items())
    assert plain[0] == f"{name}/threads-1" and (str(plain[1][0]), plain[1][0].source) == ("batch 2 to 5", "samples")
    assert [(dim.name != "batch", dim.source) for dim in overridden[1]] == [(True, "picked")] * len(overridden[1])
    given = strop.tasks(folder, dims={"batch": (8, 9)}).summary.open_dims
    assert str(given[f"{name}/threads-1"][0]) == "batch 8 to 9"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "new": 1}, "Upgrade Strop"),
        ({"threads": 0}, "damaged"),
        ({"dims": {"x.shape[0]": -1}}, "damaged"),
    ],
)
def test_settings_that_cannot_be_read(change, message, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "recorded")
    (path,) = (tmp_path / "recorded").rglob("recording.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(strop.InputError, match=message):
        strop.tasks(tmp_path / "recorded")


def test_the_first_format_is_still_read():
    (dims,) = strop.tasks(SAMPLE).summary.open_dims.values()
    assert [(dim.low, dim.high, dim.source) for dim in dims] == [(1, 1, "samples"), (2, 2, "samples")]


@pytest.mark.system
def test_the_next_run_uses_what_was_tuned(folder, tmp_path, db, monkeypatch):
    monkeypatch.setenv("STROP_DB", str(db))
    path = saved(convolutions((8, 1), batch="batch"), tmp_path / "net.onnx")
    sessions = {1: (options(1), (3, 6)), 2: (options(2, batch=4), (4,))}
    for settings, batches in sessions.values():
        session = InferenceSession(path, settings)
        for batch in batches:
            session.run(None, {"x": np.ones((batch, 8, 12, 12), np.float32)})
    (folder / "broken.onnx").write_text("not a model")

    seen = []
    with pytest.warns(UserWarning, match=r"broken\.onnx"):
        result = strop.tune(folder, trials=6, repeat=1, min_repeat_ms=0.1, progress=seen.append)
    assert sorted(device.threads for device in (result.device, *result.other_devices)) == [1, 2]
    assert [list(map(str, model.open_dims)) for model in result.models] == [["batch 3 to 6"], []]
    assert result.trials == seen[-1].trials == 6 and len(result.failures) == 1
    assert all(model.checked for model in result.models)
    for threads, dims in [(1, {}), (2, {"batch": 4})]:
        tuned = strop.compile(path, threads=threads, dims=dims, strict=True)
        assert InferenceSession(path, sessions[threads][0])._sess.model._program.objects == tuned._program.objects
