"""Databases keep their locks whatever is done with their paths, and killed saves leave nothing for long."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import onnx
import psutil
import pytest
from networks import convolutions
from portable import WINDOWS, posix_only

import strop
from strop.codegen.cpu.cache import cached_code
from strop.compiler.samples import read_arrays
from strop.export.toolchain import scratch_folder
from strop.records import RecordStore
from strop.system.files import replacing
from strop.targets import resolve_target

MODEL = convolutions((8, 1))
PRINT_LOCKED = """
import fcntl, sys
for path in sys.argv[1:]:
    try:
        fcntl.lockf(open(path, "r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        print(path)
"""


def locked(paths):
    """Those on which this process has a POSIX lock, which only another process can tell."""
    ran = subprocess.run([sys.executable, "-S", "-c", PRINT_LOCKED, *paths], capture_output=True, text=True, check=True)
    return ran.stdout.splitlines()


def as_external_data(path):
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, path.name)
    weights.ClearField("raw_data")
    path.with_name("m.onnx").write_bytes(model.SerializeToString())
    strop.tasks(path.with_name("m.onnx"))


READS = {
    "trials": lambda path: list(strop.Database(path).trials()),
    "merged from": lambda path: strop.Database(path.with_name("other.db")).merge(path),
    "merged into": lambda path: strop.Database(path).merge(),
    "exported": lambda path: strop.Database(path).export(path.with_name("out.jsonl")),
    "doctor": lambda path: strop.doctor(db=path),
}
MISTAKES = {
    "model": lambda path: strop.compile(path),
    "source": lambda path: strop.tasks(path),
    "compiled model": lambda path: strop.load(path),
    "external data": as_external_data,
    "plugin": lambda path: strop.tasks(MODEL, plugins=[path]),
    "inputs": read_arrays,
    "certificate": lambda path: strop.Cluster("tls://127.0.0.1:1", tls_ca=path),
    "output": lambda path: strop.tasks(MODEL).save(path),
}


@pytest.mark.system
@pytest.mark.parametrize("use", READS)
@posix_only("locks that any close drops")
def test_reading_a_database_keeps_a_writers_locks(db, use):
    files = [str(db), f"{db}-shm"]
    with RecordStore(db, writable=True):
        READS[use](db)
        assert locked(files) == files
        with suppress(strop.InputError):
            READS[use](db.with_name(f"{db.name}-shm"))
        assert locked(files) == files
    assert locked(files[:1]) == []


@pytest.mark.parametrize("role", MISTAKES)
def test_a_database_given_for_another_file_is_named_and_keeps_its_locks(tmp_path, role):
    path = tmp_path / "records.py"  # a name that even a plugin may have
    files = [str(path), f"{path}-shm"]
    with RecordStore(path, writable=True):
        os.link(path, alias := tmp_path / "alias.py")
        for given in (path, alias, tmp_path / "records.py-shm"):
            with pytest.raises(strop.InputError, match=r"[iI]s an? (SQLite )?database"):
                MISTAKES[role](given)
        assert WINDOWS or locked(files) == files


@posix_only("locks that any close drops")
def test_the_programs_own_connection_keeps_its_locks_and_reading_leaks_no_descriptors(db):
    RecordStore(db, writable=True).close()
    with closing(sqlite3.connect(db)) as own:
        own.execute("SELECT * FROM trials").fetchall()
        strop.Database(db).plans()
        descriptors = psutil.Process().num_fds()
        for _ in range(20):
            strop.Database(db).plans()
        assert psutil.Process().num_fds() <= descriptors
        assert locked([db]) == [str(db)]


def kill_at(function, action, folder):
    """Run `action` in a process that is killed when it calls `function`."""
    program = f"""
import os, pathlib, sys
import strop
from strop.system.files import replacing
folder = pathlib.Path(sys.argv[1])
{function} = lambda *_: os.kill(os.getpid(), 9)
{action}
"""
    assert subprocess.run([sys.executable, "-c", program, folder]).returncode == (9 if WINDOWS else -9)


def save(path, contents=b"whole"):
    with replacing(path) as file:
        file.write(contents)


@pytest.mark.parametrize(
    ("function", "action"),
    [
        ("os.fsync", "with replacing(folder / 'killed') as file: file.write(b'half')"),
        ("import strop.records; strop.records.RecordStore.close", "strop.Database(folder / 'killed.db').merge()"),
    ],
)
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, function, action):
    kill_at(function, action, tmp_path)
    assert list(tmp_path.glob(".strop-*.part"))
    save(tmp_path / "next")
    assert os.listdir(tmp_path) == ["next"]


def test_the_next_link_removes_a_killed_ones_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    action = (
        "from strop.export.toolchain import scratch_folder\nwith scratch_folder() as f: (f / 'model.o').touch(); die()"
    )
    kill_at("die", action, tmp_path)
    assert list(tmp_path.glob("*/model.o"))
    with scratch_folder():
        pass
    assert os.listdir(tmp_path) == []


def test_the_kernel_cache_removes_a_killed_writers_draft(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path))
    action = """
from strop.codegen.cpu.cache import cached_code
from strop.targets import resolve_target
cached_code("digest", resolve_target("x86-64"), lambda: b"code")
"""
    kill_at("os.replace", action, tmp_path)
    assert list(tmp_path.rglob("*.part"))
    cached_code("digest", resolve_target("x86-64"), lambda: b"code")
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert entry.read_bytes().endswith(b"code")


def test_a_live_save_survives_another_process_saving(tmp_path):
    program = "import sys; from strop.system.files import replacing\nwith replacing(sys.argv[1]): pass"
    with replacing(tmp_path / "slow") as file:
        file.write(b"whole")
        for path in tmp_path.iterdir():
            os.utime(path, (0, 0))  # however long it has taken
        subprocess.run([sys.executable, "-c", program, tmp_path / "quick"], check=True)
    assert sorted(os.listdir(tmp_path)) == ["quick", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_many_saves_at_once_all_arrive(tmp_path):
    paths = [tmp_path / str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, paths))
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_an_earlier_releases_draft_goes_once_it_is_old_and_other_files_stay(tmp_path):
    old, fresh, foreign = ".strop-0123456789ab.part", ".strop-ba9876543210.part", ".strop-notes.part"
    for name in (old, fresh, foreign):
        (tmp_path / name).touch()
    for name in (old, foreign):
        os.utime(tmp_path / name, (0, 0))
    save(tmp_path / "next")
    assert set(os.listdir(tmp_path)) == {fresh, foreign, "next"}
