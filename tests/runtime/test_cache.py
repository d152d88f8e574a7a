"""Object code that is kept between processes."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from flow_models import SERIES, series_feeds
from frontends.support import assert_same, run_onnxruntime
from graph.models import Net
from networks import QUICK, convolutions, fingerprint
from portable import WINDOWS, let_others_write, symlink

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
    assert WINDOWS or not any(path.stat().st_mode & 0o077 for path in cache.rglob("*"))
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
        pytest.param(let_others_write, id="writable by others"),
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


@pytest.fixture
def many_kernels(tmp_path):
    """A file with enough distinct kernels for its program to be kept, and for children to compile them."""
    net = Net()
    x = net.input(1, 1)
    for width in range(1, 18):
        x = net.Tanh(net.MatMul(x, net.noise(width, width + 1)))
    onnx.save(net.model(x), tmp_path / "model.onnx")
    return tmp_path / "model.onnx", net.feeds


def test_a_program_is_kept_until_its_model_options_or_records_change(cache, many_kernels, db):
    path, feeds = many_kernels

    def run(**options):
        return strop.compile(path, **{"threads": 1, "db": db, **options}).run(None, feeds)[0]

    def programs():
        return entries(cache / "programs-v1")

    strop.tune(strop.task("matmul", (1, 2), (2, 3)), trials=1, db=db, **QUICK)
    first, kept = run(), programs()
    assert len(kept) == 1 and (run() == first).all() and programs() == kept

    next(iter(kept)).write_bytes(next(iter(kept)).read_bytes()[:-1] + b"\1")
    assert (run() == first).all() and programs() != kept and len(programs()) == 1

    run(threads=2)
    strop.tune(strop.task("matmul", (1, 3), (3, 4)), trials=1, db=db, **QUICK)
    run()
    assert len(programs()) == 3

    proto, status = onnx.load(path), path.stat()
    last = proto.graph.initializer[-1]
    last.raw_data = (-onnx.numpy_helper.to_array(last)).tobytes()
    onnx.save(proto, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_allclose(run(), -first, atol=1e-6)


@pytest.mark.system
def test_the_shapes_of_samples_decide_the_program_and_their_contents_do_not(cache, many_kernels):
    path, feeds = many_kernels
    (name,) = feeds
    proto = onnx.load(path)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(proto, path)

    def programs_after(rows, fill):
        strop.compile(path, threads=1, inputs=[{name: np.full((rows, 1), fill, np.float32)}])
        return len(entries(cache / "programs-v1"))

    assert [programs_after(2000, 0), programs_after(2000, 1), programs_after(3000, 0)] == [1, 1, 2]


def test_a_kept_program_takes_any_course(cache, tmp_path):
    onnx.save(SERIES, path := tmp_path / "series.onnx")
    strop.compile(path, threads=1, inputs=[series_feeds(5, 0)])
    kept = entries(cache / "programs-v1")
    model = strop.compile(path, threads=1, inputs=[series_feeds(5, 9)])
    assert len(kept) == 1 and entries(cache / "programs-v1") == kept
    feeds = series_feeds(7, 30, length=7)
    assert_same(model.run(None, feeds), run_onnxruntime(SERIES, feeds))
    with pytest.raises(strop.ShapeError, match="'join'"):
        model.run(None, series_feeds(3, 2, length=2))


def test_a_kept_program_is_found_without_onnx(cache, many_kernels, db):
    path, _ = many_kernels
    strop.tune(strop.task("matmul", (1, 2), (2, 3)), trials=1, db=db, **QUICK)
    strop.compile(path, db=db)
    script = "import strop, sys; strop.compile(sys.argv[1], db=sys.argv[2]); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, path, db], text=True) == "False\n"


@pytest.mark.system
def test_a_saved_model_loads_without_templates(cache, many_kernels, tmp_path):
    strop.compile(many_kernels[0]).save(path := tmp_path / "model.strop")
    script = "import strop, sys; strop.load(sys.argv[1]); print('strop.templates.auto' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "False\n"


def test_a_program_is_kept_until_its_external_data_changes(cache, many_kernels):
    path, feeds = many_kernels
    proto = onnx.load(path)
    last = onnx.numpy_helper.to_array(proto.graph.initializer[-1])
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    first = strop.compile(path).run(None, feeds)[0]
    kept = entries(cache / "programs-v1")
    assert (strop.compile(path).run(None, feeds)[0] == first).all()
    assert len(kept) == 1 and entries(cache / "programs-v1") == kept

    weights = path.with_name("weights")
    weights.write_bytes(weights.read_bytes().replace(last.tobytes(), (-last).tobytes()))
    np.testing.assert_allclose(strop.compile(path).run(None, feeds)[0], -first, atol=1e-6)


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_the_same_bytes_if_no_child_can_compile(many_kernels, monkeypatch, tmp_path, python):
    monkeypatch.setenv("STROP_CACHE", "off")
    strop.compile(many_kernels[0], threads=1).save(tmp_path / "shared.strop")
    symlink(tmp_path / "python", python)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    strop.compile(many_kernels[0], threads=1).save(tmp_path / "alone.strop")
    assert fingerprint(tmp_path / "alone.strop") == fingerprint(tmp_path / "shared.strop")
