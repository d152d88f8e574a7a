"""--shapes, --dim, --outputs and --opt-level, in commands and in Python."""

import json

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, floats, make_model
from networks import QUICK, convolutions
from onnx.helper import make_node
from typer.testing import CliRunner

import strop
from strop.cli import app
from strop.cli.options import parse_dims, parse_shapes

COMMANDS = ("tasks", "tune", "compile", "run", "bench", "profile", "explain", "forecast")
W, FEEDS = floats(24, 16), {"x": floats(2, 24), "z": floats(5)}


@pytest.fixture
def path(tmp_path):
    """Its end cannot be compiled, and only that needs z."""
    nodes = [make_node("MatMul", ["x", "w"], ["middle"]), make_node("Odd", ["middle", "z"], ["y"])]
    model = make_model(nodes, {"x": ["batch", 24], "z": ["length"]}, {"w": W})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    return str(tmp_path / "m.onnx")


def invoke(*args):
    return json.loads(CliRunner().invoke(app, [*args, "--json"], catch_exceptions=False).stdout)


@pytest.mark.parametrize("command", ["compile", "run", "explain"])
def test_the_last_target_counts(command, path, tmp_path):
    flags = ["--outputs", "middle", "--dim", "batch=2", "--target", "sse2-macos", "--target", "native"]
    output = ["-o", str(tmp_path / "libm.a")] if command == "compile" else []
    with pytest.warns(UserWarning, match="only the last --target counts, which is 'native'"):
        result = invoke(command, path, *flags, *output)
    assert result == invoke(command, path, *flags[:-4], *output)


@pytest.mark.parametrize("text", ["x:[1,3] in:0:[8]", "x[1,3],in:0[8]", "x[1, 3], in:0[8]", "x:1x3,in:0:8"])
def test_spellings_of_shapes(text):
    assert parse_shapes([text]) == {"x": (1, 3), "in:0": (8,)}


@pytest.mark.parametrize("text", ["x[1..8,3]", "[?,3]", "x:[-1,3] y:[2]", "x:1x?x3", "x[..8]", "-1x3"])
def test_ranges_and_open_sizes(text):
    with pytest.raises(strop.InputError, match="a range or an open size"):
        parse_shapes([text])


def test_spellings_of_dims():
    assert parse_dims(["a=1,b + 1=2", "c=3"]) == {"a": 1, "b + 1": 2, "c": 3}
    for text in ("batch", "batch=-1", "batch=1,2", "=1"):
        with pytest.raises(strop.InputError, match="is not a dimension's size"):
            parse_dims([text])


@pytest.mark.parametrize("shape", [["--shapes", "[3,24]"], ["--shapes", "3x24"], ["--dim", "batch=3"]])
def test_running_a_cut(path, shape):
    (output,) = invoke("run", path, "--outputs", "middle", *shape)["outputs"]
    assert (output["name"], output["shape"]) == ("middle", [3, 16])


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dim", "bach=1"], "no open dimension 'bach'.*Choose from 'batch', 'length'"),
        (["--dim", "batch=1", "--shapes", "x:2x24"], "'batch' was given as 1, so it cannot be 2"),
        (["--outputs", "midle"], "no tensor 'midle'"),
        (["--opt-level", "4"], "no optimisation level 4"),
        (["--outputs", "z", "--shapes", "2x24"], "no name needs one open input, and the model has: 'x', 'z'"),
    ],
)
def test_every_command_refuses_alike(path, db, command, flags, message):
    output = ["-o", f"{path}.strop"] * (command == "compile")
    with pytest.raises(strop.InputError, match=message):
        invoke(command, path, "--outputs", "middle", "--db", str(db), *flags, *output)


def test_inputs_that_a_cut_does_not_need_may_be_given(path, db):
    model = strop.compile(path, outputs="middle", threads=1)
    assert [x.name for x in model.get_inputs()] == ["x"]
    for feeds in (FEEDS, {"x": FEEDS["x"]}):
        assert_same(model.run(None, feeds), [FEEDS["x"] @ W])
    assert strop.tune(path, outputs=["middle"], inputs=FEEDS, trials=1, db=db, **QUICK).trials == 1


def test_peers_run_the_same_cut(path):
    result = strop.bench(path, vs="onnxruntime", outputs=["middle"], inputs=FEEDS, time=0.01, threads=1)
    assert not result.refusals and result.match("onnxruntime").within_budget


def test_several_models_each_take_the_dimensions_that_they_have():
    with pytest.warns(UserWarning, match="no model has an open dimension 'other'"):
        found = strop.tasks([convolutions((8, 1), batch="n"), convolutions((8, 1))], dims={"n": 2, "other": 1})
    assert {task.inputs[0].shape[0] for task in found} == {1, 2}


def test_low_levels_do_not_fuse():
    source, feeds = convolutions((8, 1), size=4), {"x": np.ones((1, 8, 4, 4), "f")}
    assert len(strop.tasks(source, opt_level=1, ops="elementwise")) > 0
    assert_same(*(strop.compile(source, opt_level=level, threads=1).run(None, feeds) for level in (0, 3)))
