"""`ExportedProgram`, `ONNXProgram` and `.pt2` files."""

import json
import pickle
import sys
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

import strop


@pytest.fixture
def module(torch, module_of):
    return module_of(lambda self, x, y: {"sum": self.layer(x) + y[::2]}, layer=torch.nn.Linear(24, 24))


@pytest.fixture
def program(torch, module):
    rows = torch.export.Dim("rows", min=3, max=12)
    return torch.export.export(
        module, (torch.ones(4, 24), torch.ones(8, 24)), dynamic_shapes=({0: rows}, {0: 2 * rows})
    )


@pytest.mark.system
def test_a_programs_ranges_are_expected_and_checked(torch, module, program, assert_agrees):
    assert "x.shape[0] 3 to 12" in map(str, strop.tasks(program).summary.open_dims["model"])
    model = strop.compile(program)
    assert_agrees(model, module, torch.randn(9, 24), torch.randn(18, 24))
    for rows, others in ((2, 4), (13, 26), (4, 7)):
        with pytest.raises(strop.ShapeError, match="do not fit"):
            model.run(None, {"x": torch.ones(rows, 24), "y": torch.ones(others, 24)})
    with pytest.raises(strop.ShapeError, match=r"exported for sizes with x.shape\[0\] <= 12"):
        strop.compile(program, shapes={"x": (13, 24), "y": (26, 24)})


@pytest.mark.system
def test_an_onnx_program_keeps_its_names_and_is_not_changed(torch, module, program, assert_agrees):
    translated = torch.onnx.export(program, input_names=["a", "b"], verbose=False)
    before = translated.model_proto
    model = strop.compile(translated)
    assert [info.name for info in model.get_inputs()] == ["a", "b"] and translated.model_proto == before
    assert_agrees(model, module, torch.randn(5, 24), torch.randn(10, 24))


@pytest.mark.system
def test_a_file_needs_none_of_its_classes_and_keeps_its_guards(torch, module_of, tmp_path):
    from typer.testing import CliRunner

    from strop.cli import app

    @dataclass
    class Result:
        doubled: object

    torch.export.register_dataclass(Result, serialized_type_name="absent_library.Result")
    module = module_of(lambda self, x: Result(x if x.shape[0] % 2 else x + x))
    program = torch.export.export(module, (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "net.pt2")
    torch.utils._pytree._deregister_pytree_node(Result)

    result = CliRunner().invoke(app, ["compile", str(tmp_path / "net.pt2"), "-o", str(tmp_path / "net.strop")])
    assert result.exit_code == 0, result.output
    model = strop.load(tmp_path / "net.strop")
    assert model.run(["doubled"], {"x": [1, 2]})[0].tolist() == [2, 4]
    with pytest.raises(strop.ShapeError, match="do not fit"):
        model.run(None, {"x": [1, 2, 3]})
    with pytest.raises(strop.InputError, match="sessions and bytes are for ONNX only"):
        strop.compile((tmp_path / "net.pt2").read_bytes())


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.system
def test_no_pickle_in_a_file_is_loaded(torch, program, tmp_path):
    torch.export.save(program, tmp_path / "net.pt2")
    with zipfile.ZipFile(tmp_path / "net.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickled = pickle.dumps(MakesFile(str(tmp_path / "ran")))

    def changed(changes):
        with zipfile.ZipFile(tmp_path / "changed.pt2", "w") as archive:
            for name, data in (members | changes).items():
                archive.writestr(name, data)
        return tmp_path / "changed.pt2"

    assert strop.tasks(changed({"net/data/sample_inputs/model.pt": pickled, "net/data/weights/model.pt": pickled}))
    listing = "net/data/weights/model_weights_config.json"
    weights = json.loads(members[listing])
    weights["config"]["layer.weight"]["use_pickle"] = True
    with pytest.raises(strop.ModelError, match=r"keeps 'layer.weight' in a pickle"):
        strop.tasks(changed({listing: json.dumps(weights), "net/data/weights/weight_0": pickled}))
    assert not (tmp_path / "ran").exists()

    with pytest.raises(strop.ModelError, match="damaged"):
        strop.tasks(changed({"net/models/model.json": b"{}"}))
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "net.pt2").read_bytes()[:3000])
    with pytest.raises(strop.ModelError, match="damaged"):
        strop.compile(tmp_path / "cut.pt2")


@pytest.mark.system
def test_a_program_that_was_quantised_multiplies_integers(torch, module_of):
    import torch.ao.quantization.fx._decomposed  # which defines the operators

    ops = torch.ops.quantized_decomposed

    def forward(self, x):
        grid = (0.02, 3, -64, 63, torch.int8)  # a range that is narrower than the type's
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)
        weight = ops.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, -127, 127, torch.int8)
        return torch.nn.functional.linear(x, weight)

    codes = torch.randint(-127, 128, (16, 32), dtype=torch.int8)
    module = module_of(forward, codes=codes, scales=torch.rand(16) / 100, zeros=torch.zeros(16, dtype=torch.int64))
    x = torch.randn(4, 32)
    program = torch.export.export(module, (x,))
    assert "integer_matmul" in [task.op for task in strop.tasks(program)]
    np.testing.assert_allclose(strop.run(program, {"x": x})[0][1], module(x), atol=1e-5)


def test_without_pytorch_a_file_names_the_extra(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr("net/archive_format", "pt2")
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "strop.frontends.torch.archive", raising=False)
    with pytest.raises(strop.ModelError, match=r"net.pt2 is a PyTorch program.*pip install .*torch>="):
        strop.compile(tmp_path / "net.pt2")
