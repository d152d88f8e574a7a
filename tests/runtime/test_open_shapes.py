"""The fallback: models that are compiled for each shape on its first run."""

import multiprocessing
import pickle
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from frontends.support import assert_same, floats, make_model
from llvmlite.binding import ffi
from onnx.helper import make_node
from portable import posix_only

import strop
from strop import extend
from strop.codegen.cpu import machine
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import generator_digest
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.records import Measurement, RecordStore, Trial

W = floats(24, 16)


def dense(dims=("batch", 24), weights=W):
    nodes = [make_node("MatMul", ["x", "w"], ["product"], "dense"), make_node("Relu", ["product"], ["y"])]
    return make_model(nodes, {"x": dims}, {"w": weights})


def only_numbers(graph):
    assert all(type(size) is int for node in graph.nodes for size in node.shape)
    return graph


def for_each_shape(source, **options):
    """Compile with a pass that does not declare that it handles open sizes."""
    return strop.compile(source, pipeline=strop.Pipeline(passes=only_numbers), **options)


def check(model, *sizes):
    x = floats(*sizes, 24)
    assert_same(model.run(None, {"x": x}), [np.maximum(x @ W, 0)])


@pytest.fixture
def compilations(monkeypatch):
    from strop.api import open_model

    shapes, prepare = [], open_model.prepare
    monkeypatch.setattr(open_model, "prepare", lambda m, o: shapes.append(o.binding.shapes["x"][0]) or prepare(m, o))
    return shapes


def test_open_dimensions_are_shown_by_name(tmp_path):
    model = for_each_shape(dense(("batch", "words", None, 24)), dims={"words": 3}, threads=1)
    assert isinstance(model, strop.Model) and model.threads == 1
    assert model.get_inputs() == [strop.TensorInfo("x", ["batch", 3, None, 24], "float32")]
    assert model.get_outputs() == [strop.TensorInfo("y", ["batch", 3, None, 16], "float32")]
    check(model, 2, 3, 1)
    with pytest.raises(strop.ShapeError, match=r"the pass 'only_numbers'.*holds fixed shapes.*batch.*shapes= or dims="):
        model.save(tmp_path / "m.strop")


def test_a_pass_that_handles_open_sizes_keeps_one_program(tmp_path):
    seen = []

    @extend.graph_pass(handles_open_sizes=True, level=0)
    def look(graph):
        seen.append(graph.inputs[0].shape)
        return graph

    strop.compile(dense(), plugins=look, threads=1).save(tmp_path / "m.strop")
    check(strop.load(tmp_path / "m.strop"), 5)
    assert [list(map(extend.is_open, shape)) for shape in seen] == [[True, False]]


def test_a_node_that_needs_a_number_is_named_once(tmp_path):
    source = make_model([make_node("Squeeze", ["x"], ["y"], "squeeze")], {"x": list("abcdef")})
    with pytest.warns(UserWarning, match="compiled again for each new shape.*'squeeze'") as caught:
        model = strop.compile(source, threads=1)
        copy = pickle.loads(pickle.dumps(model))
        shapes = [copy.run(None, {"x": floats(n, 1, 1, 1, 1, 3)})[0].shape for n in (1, 2)]
    assert len(caught) == 1 and shapes == [(3,), (2, 3)]
    with pytest.raises(strop.ShapeError, match="because node 'squeeze'"):
        strop.save_library(model, tmp_path / "libm.a")


def test_the_longest_unused_shape_is_dropped(compilations):
    model = for_each_shape(source := dense(), threads=1, max_shapes=2)
    source.Clear()
    for batch in (1, 2, 1, 0, 1, 2):
        check(model, batch)
    model.run(None, {"x": [[0] * 24]})
    assert compilations == [1, 2, 0, 2]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "input 'x' is missing. Give exactly 'x' (float32[batch,24])"),
        ([W], "must be a dict"),
        ({"x": floats(2, 23)}, "has shape [batch, 24], which [2, 23] does not fit"),
        ({"x": floats(24)}, "which [24] does not fit"),
        ({"x": np.zeros((2, 24))}, "is float64, but the model takes float32"),
    ],
)
def test_bad_inputs_compile_nothing(compilations, feeds, message):
    with pytest.raises(strop.InputError, match=re.escape(message)):
        for_each_shape(dense()).run(None, feeds)
    assert compilations == []


def test_what_is_refused_at_once(tmp_path):
    with pytest.raises(strop.UnsupportedError, match="Odd"):
        for_each_shape(make_model([make_node("Odd", ["x"], ["y"])], {"x": ["n"]}))
    with pytest.raises(strop.InputError, match="is a folder"):
        for_each_shape(dense(), db=tmp_path)
    with pytest.raises(strop.InputError, match="max_shapes"):
        for_each_shape(dense(), max_shapes=0)


def test_threads_share_compilations(compilations):
    model = for_each_shape(dense(), threads=2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: check(model, batch), [1, 1, 2, 2] * 20))
    assert sorted(compilations) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork")
@posix_only("forks")
def test_a_child_forked_during_a_compilation():
    model = for_each_shape(dense(), threads=2)
    check(model, 1)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(check, model, 37)
        child = multiprocessing.get_context("fork").Process(target=lambda: [check(model, n) for n in (1, 37, 2)])
        child.daemon = True
        child.start()
        compiling.result()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@posix_only("forks")
def test_a_child_forked_while_another_model_is_inside_llvm(monkeypatch):
    """A plain `strop.compile` is held there, with llvmlite's lock, until the fork is under way."""
    inside, optimised = threading.Event(), machine._optimised

    def held(*arguments):
        if not inside.is_set():
            with ffi.lib._lock:
                inside.set()
                time.sleep(0.3)
        return optimised(*arguments)

    model = for_each_shape(dense(), threads=1)
    monkeypatch.setenv("STROP_CACHE", "off")
    monkeypatch.setattr(machine, "_optimised", held)
    child = multiprocessing.get_context("fork").Process(target=check, args=(model, 5), daemon=True)
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(strop.compile, dense((3, 24)), threads=1)
        assert inside.wait(60)
        child.start()
        child.join(60)
        child.kill()
    assert child.exitcode == 0
    check(plain.result(), 3)


def test_shapes_share_weights_and_threads():
    table, process = floats(8192, 1024), psutil.Process()
    source = make_model([make_node("Gather", ["w", "x"], ["y"])], {"x": ["n"]}, {"w": table})
    source.graph.input[0].type.tensor_type.elem_type = 7
    model = for_each_shape(source, threads=3)
    model.run(None, {"x": [0, 1]})
    memory, threads = process.memory_info().rss, process.num_threads()
    for count in (3, 4, 5):
        assert_same(model.run(None, {"x": np.arange(count)}), [table[:count]])
    assert process.memory_info().rss - memory < table.nbytes and process.num_threads() <= threads


def test_weights_end_with_the_last_shape_that_uses_them():
    nodes = [
        make_node("Shape", ["x"], ["length"]),
        make_node("Range", ["zero", "count", "one"], ["positions"]),
        make_node("Squeeze", ["length"], ["count"]),
        make_node("Cast", ["positions"], ["steps"], to=1),
        make_node("Add", ["x", "steps"], ["sum"]),
        make_node("ReduceMax", ["sum"], ["most"]),
        make_node("Mul", ["most", "kept"], ["y"]),
    ]
    kept, process, large = floats(3000), psutil.Process(), 1 << 24
    model = for_each_shape(
        make_model(nodes, {"x": ["n"]}, {"zero": 0, "one": 1, "kept": kept}), threads=1, max_shapes=1
    )
    model.run(None, {"x": np.zeros(large, "f")})
    memory = process.memory_info().rss
    assert_same(model.run(None, {"x": np.zeros(3, "f")}), [kept * 2])
    assert memory - process.memory_info().rss > 2 * large


def space_of(batch):
    options = Options.of(dims={"batch": batch}, threads=1)
    (workload,) = options.workloads(prepare(dense(), options).graph)
    return Space(workload, exact=True)


def record(db, batch, pick):
    """A trial of the best or the worst by estimate for one row fewer, of what both sizes allow but is no default."""
    space, fewer = space_of(batch), space_of(batch - 1)
    variant, shared = space.workload.variant, set(space) - {default_schedule(fewer.workload)}
    schedule = pick((s for s in fewer if s in shared), key=fewer.estimate)
    facts = Options.of(threads=1).device, schedule.to_json(), "ok", "code", generator_digest(), 1, 0, 0, ""
    with RecordStore(db, writable=True) as store:
        store.add_variant(variant)
        store.add_trial(Trial(variant.task.id, variant.id, *facts, (Measurement(1e-6, "warm", 1),)))
    return str(schedule)


def test_a_new_shape_borrows_from_the_nearest_records(db):
    def explained(batch, weights=W, threads=1):
        return strop.explain(dense(weights=weights), "dense", dims={"batch": batch}, db=db, threads=threads)

    default, good, _ = explained(239).schedule, record(db, 240, min), record(db, 2400, max)
    assert "nearest tuned task" in explained(239).basis and explained(239).schedule == good != default
    for other in (explained(2399), explained(239, floats(24, 32)), explained(239, threads=2)):
        assert "nearest" not in other.basis
    model = for_each_shape(dense(), db=db, threads=1, strict=True)
    check(model, 240)
    with pytest.raises(strop.NotTunedError, match="nearest tuned task"):
        check(model, 239)
    check(for_each_shape(dense(), db=db, threads=1), 239)
