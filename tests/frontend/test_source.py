"""Loading models from files and from memory."""

import onnx
import pytest
from frontend.support import assert_same, floats, make_model, run_strop
from onnx.helper import make_node

from strop.errors import ModelError
from strop.frontend import load_proto, read_model, source_name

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
        (None, "must be a path, bytes or an onnx.ModelProto, not NoneType"),
        ("zoo:vgg", "'vgg'. Choose one of: zoo:resnet18, .*zoo:tiny"),
    ):
        with pytest.raises(ModelError, match=message):
            read_model(source)


def test_external_data_is_loaded_into_the_proto(split_model):
    assert_runs(load_proto(split_model).SerializeToString())


def test_external_data_in_a_cache_of_links(split_model, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in split_model.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert_runs(snapshot / "model.onnx")


def test_external_data_that_is_short_or_missing(split_model):
    weights = split_model.with_name("weights.bin")
    weights.write_bytes(b"1234")
    with pytest.raises(ModelError, match=r"'weights\.bin', which is too short"):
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
    split_model.with_name("link.bin").symlink_to(moved)
    model = onnx.load(split_model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    split_model.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(split_model)
