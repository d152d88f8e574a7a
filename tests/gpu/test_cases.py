"""The stored cases on a GPU. OpenCL compiles slowly, so it takes every fifth unless STROP_SOAK is set."""

import os

import onnx
import pytest
from frontends.support import assert_same
from frontends.test_cases import CASES, read_tensors
from gpu.harness import target_for

import strop

pytestmark = pytest.mark.system
REFUSED = {  # with the words that name the obstacle
    "flow-if-input-flag-different-shapes": "the output size of",
    "flow-loop-zero-trips": "the trip count of 'last'",
    "flow-nms-flipped-corners-two-batches": "the count of 'y'",
    "flow-nonzero-transpose-gathernd": "the count of 'nz'",
    "flow-topk-run-time-k": "the K of 'v'",
}
NAMES = sorted({path.parent.name for path in CASES.glob("*/model.onnx")} - set(REFUSED))
ON_OPENCL = NAMES[:: 1 if os.environ.get("STROP_SOAK") else 5]


@pytest.mark.parametrize(("api", "name"), [*(("vulkan", x) for x in NAMES), *(("opencl", x) for x in ON_OPENCL)])
def test_case(api, name):
    target_for(api)
    path = CASES / name / "model.onnx"
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    names = [info.name for info in graph.input if info.name not in stored]
    feeds = dict(zip(names, read_tensors(path.parent, "input"), strict=True))
    assert_same(strop.compile(path, target=api).run(None, feeds), read_tensors(path.parent, "output"))


@pytest.mark.parametrize(("name", "words"), REFUSED.items())
def test_a_case_in_which_data_decides_a_size_is_refused(name, words):
    target_for("vulkan")
    with pytest.raises(strop.UnsupportedError, match=words):
        strop.compile(CASES / name / "model.onnx", target="vulkan")
