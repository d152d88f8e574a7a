"""The end of a detector, as PyTorch exports it: a selection for each class, and then suppression inside an If."""

import numpy as np
import onnx.parser
import pytest
from frontends.support import assert_same, run_onnxruntime

import strop
from strop.frontends.onnx import Binding, read_model
from strop.graph.builder import build
from strop.ir.dtypes import INT64
from strop.ir.sizes import least, value_of
from strop.ir.tensor import TensorType

_CLASS = """
    n{c} = Constant<value_int = {c}>()
    column{c} = Gather<axis = 1>(scores, n{c})
    good{c} = Greater(column{c}, threshold)
    for_scores{c} = NonZero(good{c})
    for_boxes{c} = NonZero(good{c})
    score_rows{c} = Transpose(for_scores{c})
    box_rows{c} = Transpose(for_boxes{c})
    good_scores{c} = GatherND(column{c}, score_rows{c})
    good_boxes{c} = GatherND(boxes, box_rows{c})
    count{c} = Shape(good_scores{c})
    k{c} = Min(count{c}, most)
    scores{c}, best{c} = TopK(good_scores{c}, k{c})
    boxes{c} = Gather(good_boxes{c}, best{c})
"""
_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
detector (float[n, 4] boxes, float[n, {classes}] scores) => (float[m, 4] found, float[m] confidence)
<float threshold = {{0.9}}, float overlap = {{0.4}}, int64[1] most = {{70}}, int64 two = {{2}}, int64 zero = {{0}},
 int64[1] first = {{0}}, int64[2] first_two = {{0, 1}}, int64[1] endless = {{9223372036854775807}}>
{{
    {selections}
    all_boxes = Concat<axis = 0>({boxes})
    all_scores = Concat<axis = 0>({scores})
    size = Size(all_boxes)
    is_empty = Equal(size, zero)
    kept = If(is_empty) <
        then_branch = nothing () => (int64[0] none) {{ none = Constant<value = int64[0] {{}}>() }},
        else_branch = suppress () => (int64[k] numbers) {{
            batch = Unsqueeze(all_boxes, first)
            one_class = Unsqueeze(all_scores, first_two)
            rows = NonMaxSuppression(batch, one_class, endless, overlap)
            numbers = Gather<axis = 1>(rows, two)
        }}>
    best = Slice(kept, first, most)
    found = Gather(all_boxes, best)
    confidence = Gather(all_scores, best)
}}
"""


def detector(classes):
    selections = "".join(_CLASS.format(c=number) for number in range(classes))
    parts = {name: ", ".join(f"{name}{number}" for number in range(classes)) for name in ("boxes", "scores")}
    return onnx.parser.parse_model(_MODEL.format(classes=classes, selections=selections, **parts))


def test_a_saved_detector_agrees_with_onnxruntime(tmp_path):
    model = detector(12)
    strop.compile(model, threads=2).save(tmp_path / "detector.strop")
    loaded = strop.load(tmp_path / "detector.strop")
    random = np.random.default_rng(0)
    for count, highest in [(900, 1), (5, 1), (40, 0.5), (0, 1), (60, 1)]:
        feeds = {"boxes": random.random((count, 4), "f"), "scores": random.random((count, 12), "f") * highest}
        assert_same(loaded.run(None, feeds), run_onnxruntime(model, feeds))


def test_equal_selections_share_one_count():
    graph = read_model(detector(3), Binding(is_open=True))
    assert sum(size.role == "count" for size in graph.sizes.decided) == 3 + 1  # the last is the suppression's


@pytest.mark.system
def test_hundreds_of_selections_can_be_joined():
    """The sum of their sizes is longer than a formula may be."""

    def client(g):
        counts = g.read_sizes(g.input("counts", TensorType((50,), INT64)), "count", usual=9)
        g.output("y", g.concat([g.positions(least(count, most)) for count in counts for most in range(300, 310)], 0))

    graph = build(client).finish()
    values = []
    for size in graph.sizes.decided:  # the usual value of a sum's symbol is that sum
        values.append(value_of(size.usual, values))
    assert value_of(graph.outputs["y"].shape[0], values) == 500 * 9


def test_a_requirement_on_a_sum_of_many_minima_is_kept_whole():
    def client(g):
        *counts, kept = g.read_sizes(g.input("counts", TensorType((41,), INT64)), "count", usual=9)
        g.require(kept <= sum(least(count, 300) for count in counts), "too many")

    assert len(build(client).facts.requirements) == 1
