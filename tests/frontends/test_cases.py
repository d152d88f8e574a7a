"""Stored models with known outputs, each standing for a kind of importer fault."""

from pathlib import Path

import onnx
import pytest
from frontends.support import assert_same, run_strop

CASES = Path(__file__).parents[1] / "data" / "cases"


def read_tensors(case, role):
    paths = sorted(case.glob(f"test_data_set_0/{role}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/model.onnx")))
def test_case(name):
    path = CASES / name / "model.onnx"
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    names = [info.name for info in graph.input if info.name not in stored]
    feeds = dict(zip(names, read_tensors(path.parent, "input"), strict=True))
    assert_same(run_strop(path, feeds), read_tensors(path.parent, "output"))
