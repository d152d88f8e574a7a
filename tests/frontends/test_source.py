"""Loading models from files and from memory."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, floats, make_model, run_strop
from onnx import helper, numpy_helper
from onnx.helper import make_node
from portable import symlink

import strop
from strop.errors import ModelError
from strop.frontends.onnx import read_model, source_name

X = floats(300)


def sample():
    nodes = [make_node("Add", ["x", "a"], ["sum"]), make_node("Mul", ["sum", "b"], ["y"])]
    return make_model(nodes, {"x": X}, {"a": X + 1, "b": X - 1})


def assert_runs(source):
    assert_same(run_strop(source, {"x": X}), [(X + X + 1) * (X - 1)])


@pytest.fixture
def split_model(tmp_path):
    """A model whose weights are in weights.bin beside it."""
    path = tmp_path / "net" / "model.onnx"
    path.parent.mkdir()
    onnx.save(sample(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_every_kind_of_source_is_read_and_left_unchanged(tmp_path):
    model, path = sample(), tmp_path / "net.onnx"
    onnx.save(model, path)
    for source in (model, path.read_bytes(), path, str(path)):
        assert_runs(source)
    assert model == sample()


def test_names():
    sources = ("zoo:tiny", "a/resnet.v2.onnx", "bert/model.onnx", "model.onnx", b"", sample())
    assert list(map(source_name, sources)) == ["tiny", "resnet.v2", "bert", "model", "model", "test"]
    assert source_name("minilm/onnx/model.onnx") == "minilm"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"not a model at all\n", "is not an ONNX model"),
        (sample().SerializeToString()[:900], "is truncated"),
        (onnx.ModelProto(ir_version=8).SerializeToString(), "holds no graph"),
        (onnx.ModelProto(graph=sample().graph).SerializeToString(), "declares no opset"),
    ],
    ids=["empty", "text", "truncated", "no graph", "no opset"],
)
def test_bad_content(tmp_path, content, message):
    path = tmp_path / "bad.onnx"
    path.write_bytes(content)
    with pytest.raises(ModelError, match=f"bad.onnx .*{message}"):
        read_model(path)
    with pytest.raises(ModelError, match=message):
        read_model(content)


def test_bad_sources(tmp_path):
    for source, message in (
        (tmp_path / "absent.onnx", "absent.onnx does not exist"),
        (tmp_path, "is a directory"),
        (tmp_path / ("long" * 100), "cannot be read"),
        (None, "must be a path, bytes, an onnx.ModelProto or a PyTorch module, not NoneType"),
        ("zoo:vgg", "'vgg'. Choose one of: zoo:resnet18, .*zoo:tiny"),
    ):
        with pytest.raises(ModelError, match=message):
            read_model(source)


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"contents")
    return buffer.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 2400\n"


@pytest.mark.parametrize("name", ["bad.onnx", "bad.bin"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "a Git LFS pointer.*git lfs pull"),
        (zipped("archive/data.pkl"), "a PyTorch checkpoint.*example_inputs"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch checkpoint"),
        (pickle.dumps({"weights": [1.0]}), "a pickle"),
        (zipped("model.onnx"), "a zip archive"),
        (ord("{").to_bytes(8, "little") + b'{"w":{"dtype":"F32"}}', "a safetensors file"),
        (b"GGUF\3\0\0\0", "a GGUF file"),
        (b"\x1c\0\0\0TFL3\0\0", "a TFLite model"),
        (b"\x14\0\0\0ORTM\0\0", "in ONNX Runtime's own ORT format"),
        (b"\n<!DOCTYPE html><html>", "an HTML page"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_other_formats_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(strop.InputError, match=f"{name} is {message}"):
        strop.tasks(tmp_path / name)


@pytest.mark.parametrize(
    ("dims", "message"), [([1 << 40, 1 << 40], "would take"), ([1] * 99, "99 axes"), ([-1], "does not match")]
)
def test_absurd_initializers(dims, message):
    model = sample()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match=f"initializer 'a'.*{message}"):
        strop.compile(model)


def test_external_data_in_branches_functions_and_constants(tmp_path):
    def constant(name, value):
        return make_node("Constant", [], [name], value=numpy_helper.from_array(X * value))

    result = [helper.make_empty_tensor_value_info("w")]
    branch = helper.make_graph([], "branch", [], result, [numpy_helper.from_array(X * 2, "w")])
    nodes = [
        constant("c", 1),
        make_node("If", ["yes"], ["b"], then_branch=branch, else_branch=branch),
        make_node("Own", [], ["f"], domain="local"),
        make_node("Sum", ["x", "c", "b", "f"], ["y"]),
    ]
    model = make_model(nodes, {"x": X}, {"yes": True})
    model.functions.append(helper.make_function("local", "Own", [], ["f"], [constant("f", 4)], model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", convert_attribute=True)
    assert (tmp_path / "m.onnx").stat().st_size < X.nbytes
    assert_same(run_strop(tmp_path / "m.onnx", {"x": X}), [X * 8])


def test_external_data_over_two_gigabytes(tmp_path):
    rows, path = 600_000, tmp_path / "large.onnx"
    nodes = [make_node("Slice", ["table", "last", "end"], ["row"]), make_node("Add", ["x", "row"], ["y"])]
    model = make_model(nodes, {"x": [1, 1000]}, {"last": [rows - 1], "end": [rows]})
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 1000], data_location="EXTERNAL")
    table.external_data.add(key="location", value="large.data")
    path.write_bytes(model.SerializeToString())
    with path.with_suffix(".data").open("wb") as sparse:
        sparse.seek((rows - 1) * 4000)
        sparse.write(floats(1, 1000).tobytes())
    assert_same(run_strop(path, {"x": np.zeros((1, 1000), "f")}), [floats(1, 1000)])


def test_external_data_in_a_cache_of_links(split_model, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in split_model.parent.iterdir():
        symlink(snapshot / file.name, file)
    assert_runs(snapshot / "model.onnx")


def test_external_data_that_is_short_or_missing(split_model):
    weights = split_model.with_name("weights.bin")
    weights.write_bytes(b"1234")
    with pytest.raises(ModelError, match=r"'weights\.bin', which is too short"):
        read_model(split_model)
    weights.write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match=r"'weights\.bin', which is a Git LFS pointer"):
        read_model(split_model)
    weights.unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing"):
        read_model(split_model)


def test_external_data_needs_a_path(split_model):
    with pytest.raises(ModelError, match="Pass the model's path"):
        read_model(split_model.read_bytes())


@pytest.mark.parametrize("location", ["../moved.bin", "{folder}/moved.bin", "link.bin"])
def test_external_data_stays_in_the_folder(split_model, tmp_path, location):
    moved = split_model.with_name("weights.bin").rename(tmp_path / "moved.bin")
    symlink(split_model.with_name("link.bin"), moved)
    model = onnx.load(split_model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    split_model.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(split_model)


@pytest.mark.parametrize("length", [None, "0"])
def test_external_data_with_no_length_is_as_long_as_its_shape(split_model, length):
    model = onnx.load(split_model, load_external_data=False)
    for tensor in model.graph.initializer:
        entries = {entry.key: entry.value for entry in tensor.external_data} | {"length": length}
        del tensor.external_data[:]
        for key, value in entries.items():
            if value is not None:
                tensor.external_data.add(key=key, value=value)
    split_model.write_bytes(model.SerializeToString())
    assert_runs(split_model)
