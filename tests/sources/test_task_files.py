import json
import subprocess
import sys

import pytest
from frontends.support import floats, one_node
from networks import QUICK, convolutions, saved

import strop

SHORT = {"op": "conv", "inputs": ["1x3x224x224", [512, 3, 1, 1]]}


def summary(tasks):
    return [(task.id, task.uses, [(v.id, v.kernels) for v in task.variants]) for task in tasks]


def written(path, document):
    path.write_text(document if isinstance(document, str) else json.dumps(document, indent=1))
    return path


def test_shared_tasks_are_listed_once_and_the_counts_agree(tmp_path):
    for number, activation in enumerate(["Relu", "Relu", "Sigmoid"]):
        model = convolutions((16, 3), (16, 3), (4 + number, 1), activation=activation, seed=number)
        saved(model, tmp_path / f"net{number}" / "model.onnx")
    found = strop.tasks([tmp_path, tmp_path / "net0" / "model.onnx"])

    shared = found[0]
    assert (shared.op, shared.inputs[1].shape, shared.uses) == ("conv", (16, 16, 3, 3), 3)
    assert shared.attributes == {"strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    assert shared.models == ("net0", "net1", "net2")
    assert [v.description for v in shared.variants] == ["channels-last + relu", "channels-last + sigmoid"]
    assert shared.variants[1].kernels[0].nodes == ("conv1", "activation1")
    s = found.summary
    assert (s.models, s.nodes, s.fused_nodes, s.folded_nodes) == (3, 18, 18, 0)
    assert (s.kernels, s.variants, s.tasks, s.tunable_tasks) == (12, 8, 6, 6)  # with each input's copy
    assert len({task.id for task in found}) == 6


def test_shapes_apply_to_the_models_that_need_them(tmp_path):
    saved(convolutions((8, 1), batch="n"), tmp_path / "open.onnx")
    saved(convolutions((8, 1), size=5), tmp_path / "fixed.onnx")
    found = strop.tasks(tmp_path, shapes={"x": (3, 8, 12, 12)}, ops="conv")
    assert [task.inputs[0].shape for task in found] == [(3, 8, 12, 12), (1, 8, 5, 5)]


@pytest.mark.parametrize("name", ["tiny", "unet", "mobilenet_v2"])
def test_a_file_holds_all_that_the_model_gave(tmp_path, name):
    found = strop.tasks(f"zoo:{name}")
    found.save(tmp_path / "tasks.json")
    assert summary(strop.tasks(tmp_path / "tasks.json")) == summary(found)
    assert json.loads((tmp_path / "tasks.json").read_text())["version"] == 1


@pytest.mark.system
def test_every_stored_case_survives_a_file(tmp_path, request):
    found = strop.tasks(request.config.rootpath / "tests/data/cases")
    found.save(tmp_path / "tasks.json")
    assert {"conv", "matmul"} <= {task.op for task in found}
    assert summary(strop.tasks(tmp_path / "tasks.json")) == summary(found)


def test_attention_keeps_its_steps_in_a_file_and_prints_them(tmp_path):
    model, _ = one_node("Attention", *[floats(1, 2, 8, 16)] * 3, floats(8, 8), opset=23)
    found = strop.tasks(model, ops="attention")
    found.save(path := tmp_path / "tasks.json")
    assert summary(strop.tasks(path)) == summary(found)
    printed = subprocess.run([sys.executable, "-m", "strop", "tasks", path], capture_output=True, text=True, check=True)
    assert "steps=mul(0.25),add" in printed.stdout


def test_files_merge_and_tune_with_no_model(tmp_path, db):
    models = [convolutions((16, 3), (8 * n, 1)) for n in (1, 2)]
    for number, model in enumerate(models):
        strop.tasks(saved(model, tmp_path / f"{number}.onnx")).save(tmp_path / f"{number}.json")
        (tmp_path / f"{number}.onnx").unlink()
    merged = strop.tasks([tmp_path / "0.json", tmp_path / "1.json"], ops="conv")
    assert [task.uses for task in merged] == [2, 1, 1]
    merged.save(tmp_path / "all.json")
    (result,) = strop.tune(tmp_path / "all.json", trials=3, db=db, **QUICK).models
    assert (result.name, result.checked) == ("all", False)
    for model in models:
        strop.compile(model, db=db, threads=1, strict=True)


def test_editing_a_shape_gives_that_models_variant(tmp_path):
    path = tmp_path / "tasks.json"
    strop.tasks("zoo:tiny", ops="conv").save(path)
    document = json.loads(path.read_text())
    entry = document["tasks"][0]
    entry["inputs"][0]["shape"][0] = 4
    (task,) = strop.tasks(written(path, [entry]))
    assert task.id != entry["id"] and task.output.shape[0] == 4 and "bias" in task.variants[0].description


def test_short_entries(tmp_path):
    (task,) = strop.tasks(written(tmp_path / "one.json", {"version": 1, "tasks": [SHORT]}))
    assert task == strop.task("conv", (1, 3, 224, 224), (512, 3, 1, 1))
    assert (task.output.shape, task.tunable) == ((1, 512, 224, 224), True)
    spelt = {"Op": "Conv-Transpose", "inputs": ["1 x 4 x 5 x 5", "4,6,4,4"], "stride": 2, "padding": [1, 1]}
    assert strop.tasks(written(tmp_path / "up.json", [spelt]))[0].output.shape == (1, 6, 10, 10)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_files_as_people_save_them(tmp_path, encoding):
    found = strop.tasks(convolutions((8, 3), prefix="capa ñ 層"))
    found.save(tmp_path / "clean.json")
    text = "\n# mine\n// and yours\n" + (tmp_path / "clean.json").read_text("utf-8").replace(
        '"conv"', '"CONV"'
    ).replace("\n", "\n\n")
    (tmp_path / "saved.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert summary(strop.tasks(tmp_path / "saved.txt")) == summary(found)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"tasks": [\n{"op": "conv",}]}', "line 2, column 15: not valid JSON"),
        ('{"tasks": [{"op": "conv", "op": "matmul"}]}', "'op' appears twice"),
        ("", "holds no tasks"),
        ({"version": 3, "tasks": []}, "format 3.*Upgrade"),
        ({"name": "x"}, 'no "tasks" list'),
        ([SHORT, {"op": "conv"}], 'task 2: an entry needs "op" and "inputs"'),
        ([SHORT | {"op": "convolve"}], "task 1: there is no operator 'convolve'"),
        ([SHORT | {"strids": 2}], "no attribute 'strids'. Did you mean 'strides'"),
        ([SHORT | {"strides": 1.5}], "attribute of conv is wrong"),
        ([SHORT | {"strides": 0}], "must be positive"),
        ([SHORT | {"inputs": ["1x4x8x8", "8x3x1x1"]}], "do not fit the input"),
        ([SHORT | {"inputs": ["1x4x8x8"]}], r"cannot take 1 input\(s\)"),
        ([SHORT | {"inputs": ["big", "8x3x1x1"]}], "'big' is not a shape"),
        ([SHORT | {"inputs": ["99999x3x99999x99999", "8x3x1x1"]}], "not a tensor that Strop can tune"),
        ([{"op": "max_pool", "inputs": ["1x3x8x8"]}], "needs the attribute 'kernel'"),
        ([SHORT | {"variants": [{"inputs": [{}, {}], "output": {"strides": [0, 1, 1, 1]}}]}], "too small"),
        ([SHORT | {"variants": [{"inputs": [{}, {}], "output": {}, "steps": [["add", "result 5", 1]]}]}], "variant"),
    ],
)
def test_each_fault_names_its_file_place_and_cause(tmp_path, document, message):
    with pytest.raises(strop.InputError, match=f"tasks.json.*{message}"):
        strop.tasks(written(tmp_path / "tasks.json", document))
