"""Tuning, profiling and explaining models in which data decides branches, turns and sizes."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.frontends.task_file import read_task_file
from strop.measure.work.models import Request
from strop.tuning.requests import unseen

TEXT = """
<ir_version: 8, opset_import: ["": 17]>
flow (float[rows, width] x, bool wide, int64 turns) => (float[rows, 32] y) {
    h = If (wide) <
        then_branch = yes () => (float[rows, 32] a) { [from_wide] a = MatMul (x, w48) },
        else_branch = no () => (float[rows, 32] b) { [from_narrow] b = MatMul (x, w16) }
    >
    y = Loop (turns, "", h) <
        body = body (int64 i, bool go, float[rows, 32] s) => (bool go_on, float[rows, 32] t) {
            go_on = Identity (go)
            [again] p = MatMul (s, w32)
            t = Tanh (p)
        }
    >
}
"""


@pytest.fixture(scope="module")
def model():
    model = onnx.parser.parse_model(TEXT)
    random = np.random.default_rng(0)
    for depth in (16, 32, 48):
        weights = random.standard_normal((depth, 32), np.float32) / depth
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{depth}"))
    return model


def request(rows, width, turns):
    return {"x": np.ones((rows, width), np.float32), "wide": np.array(width == 48), "turns": np.array(turns)}


def named(kernels, node):
    (kernel,) = (kernel for kernel in kernels if kernel.name.endswith(node))
    return kernel


def test_a_profile_counts_the_calls_in_branches_and_loops(model):
    samples = [request(8, 48, 10), request(8, 48, 20)]
    kernels = strop.profile(model, inputs=samples, time=0.05, threads=1).kernels
    assert [named(kernels, node).calls for node in ("from_wide", "from_narrow", "again")] == [1, 0, 15]
    again = named(kernels, "again")
    assert again.gflops * again.seconds * 1e9 == pytest.approx(15 * 2 * 8 * 32 * 32)


def test_made_up_requests_suit_the_branches(model):
    widths = {request[1] for request in prepare(model, Options.of()).expected.requests}
    assert widths == {16, 48}
    assert strop.profile(model, time=0.05, threads=1).requests


def test_a_sample_that_its_branch_refuses_is_named(model):
    wrong = request(8, 48, 1) | {"wide": np.array(False)}
    with pytest.raises(strop.ShapeError, match=r"inputs\[1\].*from_narrow"):
        strop.profile(model, inputs=[request(8, 48, 1), wrong], time=0.05, threads=1)


def test_kernels_that_no_request_reaches_are_known_to_be_unchecked(model):
    graph = prepare(model, Options.of()).graph
    course = graph.expected[0]
    missed = unseen(graph, [Request({}, course=course)])
    assert missed == {kernel.variant for kernel in graph.kernels if not course.visits[kernel.segment]} != set()


def test_a_task_file_keeps_the_calls(model, tmp_path):
    strop.tasks(model).save(tmp_path / "tasks.json")
    catalog = read_task_file(tmp_path / "tasks.json")
    calls = {use.kernel: calls for entry in catalog for use, calls in entry.uses.items()}
    assert calls["from_wide"] == calls["from_narrow"] == 0.5 and calls["again"] > 1


@pytest.mark.system
@pytest.mark.parametrize("samples", [None, [request(5, 48, 3), request(40, 16, 0), request(9, 16, 7)]])
def test_every_branch_and_body_is_tuned_and_explained(model, tmp_path, samples):
    db = tmp_path / "records.db"
    (result,) = strop.tune(model, inputs=samples, trials=24, threads=1, db=db).models
    assert result.checked
    for node in ("from_wide", "from_narrow", "again"):
        assert strop.explain(model, node, inputs=samples, db=db, threads=1).trials
    feeds = request(7, 16, 2)
    tuned, untuned = (strop.compile(model, threads=1, db=x).run(None, feeds) for x in (db, tmp_path / "empty.db"))
    np.testing.assert_allclose(tuned[0], untuned[0], atol=1e-6)
    assert strop.forecast(model, inputs=samples, db=db, threads=1).current_s > 0
    assert strop.write_report(model, tmp_path / "report.html", inputs=samples, db=db, threads=1, time=0.05).kernels
    assert strop.bench(model, inputs=samples, db=db, threads=1, time=0.1, vs="onnxruntime").matches[0].error < 1e-5
