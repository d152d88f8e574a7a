"""Stored models with known outputs, each standing for a kind of importer fault."""

from pathlib import Path

import onnx
import pytest
from frontends.support import assert_same, run_strop

import strop

CASES = Path(__file__).parents[1] / "data" / "cases"


def read_tensors(case, role, data_set="test_data_set_0"):
    paths = sorted(case.glob(f"{data_set}/{role}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/model.onnx")))
def test_case(name):
    path = CASES / name / "model.onnx"
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    names = [info.name for info in graph.input if info.name not in stored]
    feeds = dict(zip(names, read_tensors(path.parent, "input"), strict=True))
    assert_same(run_strop(path, feeds), read_tensors(path.parent, "output"))


@pytest.mark.parametrize("name", sorted(path.name for kind in ("dims", "flow") for path in CASES.glob(f"{kind}-*")))
def test_one_saved_program_takes_every_data_set(name, tmp_path):
    case = CASES / name
    strop.compile(case / "model.onnx").save(tmp_path / "model.strop")
    model = strop.load(tmp_path / "model.strop")
    names = [info.name for info in onnx.load(case / "model.onnx").graph.input]
    for data_set in sorted(path.name for path in case.glob("test_data_set_*")):
        feeds = dict(zip(names, read_tensors(case, "input", data_set), strict=True))
        assert_same(model.run(None, feeds), read_tensors(case, "output", data_set))
