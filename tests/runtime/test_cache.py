"""Object code that is kept between processes."""

import os

import numpy as np
import pytest
from networks import QUICK, convolutions, fingerprint

import strop


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()}


def compiled(cache, **options):
    strop.compile(convolutions((8, 1), size=4), threads=1, **options).save(cache.parent / "m.strop")
    return fingerprint(cache.parent / "m.strop")


def test_the_same_bytes_with_and_without_it(cache, monkeypatch):
    first, written = compiled(cache), entries(cache)
    assert written and compiled(cache) == first and entries(cache) == written
    assert not any(path.stat().st_mode & 0o077 for path in cache.rglob("*"))
    monkeypatch.chdir(cache)
    for setting in ("off", next(iter(written)) / "below a file"):
        monkeypatch.setenv("STROP_CACHE", str(setting))
        assert compiled(cache) == first and entries(cache) == written


def test_targets_are_kept_apart(cache, monkeypatch):
    compiled(cache, target="sse4")
    after_another = compiled(cache, target="neon")
    monkeypatch.setenv("STROP_CACHE", "off")
    assert compiled(cache, target="neon") == after_another


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:-9] + b"\xff" * 9), id="damaged"),
        pytest.param(lambda path: path.chmod(0o666), id="writable by others"),
    ],
)
def test_a_spoilt_entry_is_built_again(cache, spoil):
    first, written = compiled(cache), entries(cache)
    for path in written:
        spoil(path)
    assert compiled(cache) == first
    assert all(entries(cache)[path] != inode for path, inode in written.items())


def test_old_entries_make_room(cache):
    compiled(cache)
    written = entries(cache)
    for path in written:
        os.truncate(old := path.rename(path.with_suffix(".old")), 2 << 20)
        os.utime(old, (0, 0))
    compiled(cache)
    assert entries(cache).keys() == written.keys()


def test_candidates_are_not_kept(cache, db):
    strop.tune(strop.task("matmul", (8, 8), (8, 8)), trials=3, db=db, **QUICK)
    assert len(entries(cache)) == 2  # the thread pool, and the one host function that all trials share


def test_open_shapes_find_their_host_functions_again(cache):
    """Their weights lie at other addresses each time."""
    proto = convolutions((8, 1), (8, 3), size=4)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    models, seen = [strop.compile(proto, threads=1) for _ in range(2)], []
    for model in models:
        model.run(None, {"x": np.ones((2, 8, 4, 4), np.float32)})
        seen.append(entries(cache))
    assert seen[0] and seen[0] == seen[1]
