"""Windows's side of `strop.system`. What only reads or writes its formats is tested on every system."""

import struct
import subprocess
import sys
import threading
import venv
from pathlib import Path, PureWindowsPath

import numpy as np
import psutil
import pytest
from networks import convolutions, saved
from portable import windows_only

import strop
from strop.system import host
from strop.system.files import database_uri, replacing
from strop.system.windows import shell, topology
from strop.system.windows.topology import Threads

pytestmark = pytest.mark.wine


def record(relation, body):
    return struct.pack("<II", relation, 8 + len(body)) + body


def core(group, mask, speed_class=0):
    return record(0, struct.pack("<BB20xHQH6x", mask.bit_count() > 1, speed_class, 1, mask, group))


def cache(level, size, mask, kind=0):
    return record(2, struct.pack("<BBHII18xHQH6x", level, 8, 64, size, kind, 1, mask, 0))


def test_cores_are_counted_in_every_group_and_within_an_affinity():
    package = record(3, bytes(56))
    records = package + b"".join(core(group, 3 << 2 * number) for group in range(3) for number in range(32))
    assert len(topology.cores(records)) == 96
    assert [x.threads for x in topology.cores(records, Threads(2, 0b100011))] == [(2, 0b11), (2, 0b110000)]


def test_the_caches_are_the_data_caches_of_a_fast_core():
    slow = core(0, 0b1) + cache(1, 32 << 10, 0b1, kind=2) + cache(2, 4 << 20, 0b1)
    fast = core(0, 0b110, 1) + cache(1, 48 << 10, 0b110, kind=2) + cache(1, 64 << 10, 0b110, kind=1)
    records = slow + fast + cache(2, 2 << 20, 0b110) + cache(3, 30 << 20, 0b111) + slow
    assert topology.cache_sizes(records) == {1: 48 << 10, 2: 2 << 20, 3: 30 << 20}
    assert topology.cache_sizes(b"") == {}


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\models\a.onnx", r"C:\models\a.onnx"),
        ("onnx>=1.19", '"onnx>=1.19"'),
        ("a,b", '"a,b"'),  # PowerShell would make a list of it
        ("", '""'),
        ("C:\\my models\\", '"C:\\my models\\\\"'),
        ('say "x"', r'"say \"x\""'),
    ],
)
def test_a_word_is_quoted_for_windows(word, quoted):
    assert shell.quote(word) == quoted


def test_a_command_keeps_its_backslashes_and_apostrophes():
    words = shell.split(r'"C:\Program Files\ssh.exe" -i C:\Users\O' + "'Neil\\#key")
    assert words == [r"C:\Program Files\ssh.exe", "-i", r"C:\Users\O'Neil\#key"]
    with pytest.raises(ValueError, match="closing"):
        shell.split('"open')


def test_only_stars_and_question_marks_are_wildcards(tmp_path):
    folder = tmp_path / "[ab]"
    folder.mkdir()
    for name in ("2.onnx", "1.onnx", "1.db"):
        (folder / name).touch()
    assert shell.expand_wildcards(str(folder / "*.onnx")) == [str(folder / "1.onnx"), str(folder / "2.onnx")]
    for word in (str(folder / "*.json"), "zoo:tiny", "%PATH%"):
        assert shell.expand_wildcards(word) == [word]


@pytest.mark.parametrize(
    ("path", "uri"),
    [(r"C:\é x\a#.db", "file:///C:/%C3%A9%20x/a%23.db"), (r"\\server\share\a.db", "file:////server/share/a.db")],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_databases_uri_names_no_host(path, uri):
    assert database_uri(PureWindowsPath(path)) == uri


@windows_only("files that cannot be replaced while they are open")
def test_a_save_waits_for_a_reader_but_not_for_ever(tmp_path, monkeypatch):
    path = tmp_path / "model.strop"
    path.write_bytes(b"old")
    threading.Timer(0.1, path.open("rb").close).start()
    with replacing(path) as file:
        file.write(b"new")
    monkeypatch.setattr("strop.system.windows.files._PAUSES", (0, 0))
    refusal = pytest.raises(strop.InputError, match=r"it is open in a program\. Close it")
    with path.open("rb"), refusal, replacing(path) as file:
        file.write(b"newer")
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


@windows_only("read-only files that cannot be replaced")
def test_a_read_only_file_stays_and_no_draft_does(tmp_path):
    path = tmp_path / "model.strop"
    path.touch(0o400)
    with pytest.raises(strop.InputError, match="it is read-only"), replacing(path) as file:
        file.write(b"new")
    assert list(tmp_path.iterdir()) == [path]


@windows_only("maps that keep a file from being replaced")
def test_a_mapped_model_is_free_once_it_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr("strop.system.memory._LEAST_LOCKED_BYTES", 0)
    path = saved(convolutions((64, 3)), tmp_path / "model.onnx")
    model = strop.compile(path)
    Path(path).write_bytes(b"")
    assert model.run(None, {"x": np.ones((1, 8, 12, 12), np.float32)})[0].any()


@windows_only("an affinity that psutil sets")
def test_an_affinity_limits_the_cores():
    process = psutil.Process()
    allowed = process.cpu_affinity()
    process.cpu_affinity(allowed[-1:])
    try:
        assert host.usable_cores() == 1
    finally:
        process.cpu_affinity(allowed)
    assert 1 <= host.usable_cores() <= len(allowed) or host.logical_processors() > 64


@windows_only("virtual environments whose Python is a launcher")
def test_a_child_in_a_virtual_environment_is_the_real_python_and_stays_in_it(tmp_path):
    venv.create(tmp_path / "my env", system_site_packages=True)
    (tmp_path / "a_server.py").write_text("import os, sys\ndef serve(c): c.send((os.getpid(), sys.prefix))")
    program = f"""
import os, sys
sys.path[:0] = {[str(tmp_path), *sys.path]!r}
from strop.system.processes import Child
child = Child("a_server", {{}})
assert child.connection.recv() == (child._process.pid, sys.prefix) and sys.prefix.endswith("my env")
"""
    subprocess.run([tmp_path / "my env/Scripts/python.exe", "-c", program], check=True)
