"""Every command on a model with open sizes: with no flags, with ranges, and with a folder of sample requests."""

import json
from itertools import product

import numpy as np
import onnxruntime
import pytest
from frontends.support import make_model
from networks import QUICK, convolutions, saved
from onnx import helper
from typer.testing import CliRunner

import strop
from strop.cli import app
from strop.cli.options import parse_dims
from strop.compiler.options import Options
from strop.compiler.prepare import prepare

pytestmark = pytest.mark.system

LENGTHS = (3, 40, 9, 17)
BRIEF = ["--time", "10ms"]
WEIGHTS = np.random.default_rng(0).standard_normal((24, 16)).astype(np.float32)


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(), [output], output, **attributes)


def layer():
    nodes = [node("MatMul", "x w", "product"), node("Add", "product shift")]
    return make_model(nodes, {"x": ["batch", "seq", 24], "shift": ["batch", "seq", 1]}, {"w": WEIGHTS})


def request(batch, length):
    random = np.random.default_rng(length)
    shapes = {"x": (batch, length, 24), "shift": (batch, length, 1)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def model(tmp_path):
    return saved(layer(), tmp_path / "layer.onnx")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "requests").mkdir()
    for number, length in enumerate(LENGTHS, 8):
        np.savez(tmp_path / "requests" / f"{number}.npz", **request(2, length), label=np.array("kept beside them"))
    (tmp_path / "requests" / "._8.npz").write_text("macOS adds these")
    return tmp_path / "requests"


def said(*args):
    return CliRunner().invoke(app, [*map(str, args), "--threads", "1"], catch_exceptions=False).stdout


def answer(*args):
    return json.loads(said(*args, "--json"))


def spans(open_dims):
    return {dim["name"]: (dim["low"], dim["high"], dim["source"]) for dim in open_dims}


def expected_of(model, **options):
    expected = prepare(model, Options.of(**options)).expected
    assert len(expected.requests) >= 12 and not any(map(expected.sizes.unmet, expected.requests))
    return expected


def ranges_of(model, **options):
    return {dim.name: (dim.low, dim.high) for dim in expected_of(model, **options).open_dims}


@pytest.mark.parametrize(
    ("command", "source"),
    [
        *product(["tasks", "compile", "profile", "explain", "report"], ["picked", "given", "samples"]),
        ("forecast", "samples"),
    ],
)
def test_each_command_says_which_sizes_it_expects(model, folder, db, command, source):
    hints = {"picked": [], "given": ["--dim", "seq=3:40"], "samples": ["--inputs", folder]}[source]
    own = {"compile": ["-o", model.with_suffix(".strop")], "report": ["-o", model.with_suffix(".html"), *BRIEF]}
    own["profile"] = BRIEF
    text = said(command, model, *hints, *own.get(command, []), "--db", db)
    words = {"picked": "seq 8 to 256 (picked by Strop", "given": "seq 3 to 40 (as given)"}
    assert words.get(source, "batch 2, seq 3 to 40 (as in the sample requests)") in text
    assert "n0" not in text


def test_tuning_on_samples_serves_a_command_with_none(model, folder, db):
    (tuned,) = strop.tune(model, inputs=folder, trials=4, db=db, **QUICK).models
    assert tuned.checked and [str(dim) for dim in tuned.open_dims] == ["batch 2", "seq 3 to 40"]
    assert "~" in tuned.kernels[0].description
    assert strop.explain(model, "product", db=db, threads=1).basis.startswith("tuned")


def test_a_kernels_symbols_are_explained(model):
    kernel = answer("explain", model, "product", "--dim", "batch=1", "--dim", "seq=8:512")
    symbol = kernel["symbols"][0]
    assert symbol["name"] in kernel["loops"] and symbol["meaning"] == "seq" and 8 <= symbol["usual"] <= 512
    assert f"~{symbol['usual']}" in kernel["description"]


def test_a_profile_is_the_mean_of_its_requests(model, folder):
    profile = answer("profile", model, "--inputs", folder, *BRIEF)
    assert [entry["sizes"] for entry in profile["requests"]] == [{"batch": 2, "seq": n} for n in sorted(LENGTHS)]
    assert profile["total_s"] == pytest.approx(np.mean([entry["seconds"] for entry in profile["requests"]]))
    (matmul,) = (kernel for kernel in profile["kernels"] if "product" in kernel["nodes"])
    assert matmul["gflops"] * 1e9 * matmul["seconds"] == pytest.approx(2 * 2 * np.mean(LENGTHS) * WEIGHTS.size)


def test_one_file_runs_every_request(model, folder, tmp_path):
    compiled = tmp_path / "layer.strop"
    said("compile", model, "-o", compiled, "--dim", "seq=20:30")
    ran = answer("run", compiled, "--inputs", folder, "-o", tmp_path / "out")["requests"]
    assert [entry["name"] for entry in ran] == ["8.npz", "9.npz", "10.npz", "11.npz"]
    for entry, length in zip(ran, LENGTHS):
        (want,) = onnxruntime.InferenceSession(model).run(None, request(2, length))
        np.testing.assert_allclose(np.load(tmp_path / "out" / entry["name"])["y"], want, atol=1e-4)

    def shape(*flags):
        return answer("run", compiled, *flags)["outputs"][0]["shape"]

    assert 20 <= shape()[1] <= 30 and 100 <= shape("--dim", "seq=100:110")[1] <= 110
    assert shape("--dim", "batch=3,seq=5") == shape("--shapes", "x:3x5x24") == [3, 5, 16]
    np.savez(tmp_path / "one.npz", **request(4, 1))
    assert shape("--inputs", tmp_path / "one.npz") == [4, 1, 16]
    with pytest.raises(strop.InputError, match="is not empty"):
        said("run", compiled, "--inputs", folder, "-o", folder)


def test_one_request_binds_but_a_list_of_one_does_not():
    assert strop.compile(layer(), inputs=request(2, 5)).get_inputs()[0].shape == [2, 5, 24]
    assert strop.compile(layer(), inputs=[request(2, 5)]).get_inputs()[0].shape == ["batch", "seq", 24]


def test_bench_gives_every_engine_each_request_once(model, folder):
    result = answer("bench", model, "--inputs", folder, "--vs", "onnxruntime")
    ours, theirs = result["timings"]
    (match,) = result["matches"]
    assert ours["runs"] == theirs["runs"] == len(LENGTHS) and spans(result["open_dims"])["seq"] == (3, 40, "samples")
    assert match["within_budget"] and match["speedup"] == pytest.approx(theirs["total_s"] / ours["total_s"])
    assert "Total ms" in said("bench", model, "--dim", "batch=1", *BRIEF)


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        ("seq=8:512", {"seq": (8, 512)}),
        (" seq = 8 .. 512 ", {"seq": (8, 512)}),
        ("a=0:4, in:0.1=2:3,b:7", {"a": (0, 4), "in:0.1": (2, 3), "b": 7}),
        ("x.shape[2]=48", {"x.shape[2]": 48}),
    ],
)
def test_spellings_of_ranges(text, dims):
    assert parse_dims([text]) == dims


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        *((text, "is not a dimension's size") for text in ("seq=8:", "seq=8-512", "seq=1:2:3", "seq=8:1,024")),
        ("seq=512:8", "512:8 is not a range for dimension 'seq'"),
        ("sqe=8:512", "no open dimension 'sqe'.*Choose from 'batch', 'seq'"),
        ("seq=1:1000000000000", "within these ranges, a tensor would take"),
    ],
)
def test_bad_ranges(model, flag, message):
    with pytest.raises(strop.InputError, match=message):
        said("tasks", model, "--dim", flag)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": np.ones(3)}, r"bad.npz has no array for input 'x', only: 'arr_0'"),
        (request(1, 2) | {"x": np.ones((1, 2, 24))}, r"bad.npz, input 'x' is float64"),
        (request(1, 2) | {"x": np.ones((2, 24), "f")}, r"bad.npz, input 'x' has shape \[2, 24\].*\[batch, seq, 24\]"),
        (request(1, 2) | {"x": np.ones((1, 3, 24), "f")}, r"does not accept .*bad.npz: node 'y'.*x.shape\[1\] = 3"),
    ],
)
def test_a_bad_request_is_named(model, folder, arrays, message):
    np.savez(folder / "bad.npz", **arrays)
    with pytest.raises(strop.InputError, match=message):
        said("tasks", model, "--inputs", folder)


def test_bad_folders(model, folder):
    with pytest.raises(strop.InputError, match="Give one or the other"):
        said("tasks", model, "--inputs", folder, "--dim", "seq=1:9")
    with pytest.raises(strop.InputError, match=r"holds no \.npz files"):
        said("tasks", model, "--inputs", folder.parent)
    with pytest.raises(strop.InputError, match="a list of such dicts"):
        strop.tasks(model, inputs=[np.ones(3)])


def test_commands_ask_for_the_sizes_that_cannot_stay_open():
    with pytest.raises(strop.ShapeError, match=r"--shapes x:.*Sizes cannot stay open here"):
        strop.tasks(make_model([node("Relu", "x")], {"x": None}))


def test_each_of_several_models_takes_its_own_hints():
    with pytest.warns(UserWarning, match="no model has an open dimension 'other'"):
        found = strop.tasks([layer(), convolutions((4, 1), batch="n")], dims={"n": (2, 3), "other": (1, 2)})
    assert [[dim.source for dim in dims] for dims in found.summary.open_dims.values()] == [["picked"] * 2, ["given"]]


def test_the_plan_of_a_model_does_not_depend_on_its_expected_sizes():
    short, long = (prepare(layer(), Options.of(dims={"seq": ends})) for ends in ((1, 9), (100, 900)))
    assert (short.key, short.structure) == (long.key, long.structure) and short.graph.expected != long.graph.expected


def test_short_requests_are_commoner_and_nothing_broadcasts():
    requests = expected_of(layer(), dims={"seq": (8, 512)}).requests
    assert all(request[:2] == request[2:] for request in requests)
    assert 40 <= np.median([request[1] for request in requests]) <= 100


def image_model(*nodes, **constants):
    """Its axes have no names. The nodes read `features`, which is 8 times smaller than the image."""
    first = node("Conv", "x w", "features", strides=[8, 8], pads=[1] * 4)
    return make_model([first, *nodes], {"x": [None, 3, None, None]}, {"w": np.ones((3, 3, 3, 3), "f"), **constants})


def test_an_image_that_is_added_to_its_own_upsampling_gets_multiples():
    model = image_model(
        node("ConvTranspose", "features t", "up", strides=[8, 8]), node("Add", "up x"), t=np.ones((3, 3, 8, 8), "f")
    )
    assert ranges_of(model) == {"x.shape[0]": (1, 2), "x.shape[2]": (128, 1024), "x.shape[3]": (128, 1024)}
    assert {request[1] for request in expected_of(model, dims={"x.2": (30, 44)}).requests} == {32, 40}
    with pytest.raises(strop.ShapeError, match=r"no request with x.shape\[2\] 33 to 39: node 'y'"):
        strop.tasks(model, dims={"x.shape[2]": (33, 39)})


def test_a_side_that_must_shrink_to_one_pixel_gets_one_size():
    pool = node("AveragePool", "features", "row", kernel_shape=[6, 1], strides=[6, 1])
    model = image_model(pool, node("Squeeze", "row axis"), axis=np.array([2]))
    assert ranges_of(model)["x.shape[2]"] == (48, 48)
    assert list(ranges_of(model, dims={"x.2": 56})) == ["x.shape[0]", "x.shape[3]"]


def test_a_table_of_positions_limits_the_length():
    nodes = [
        node("Shape", "x", "length", start=1, end=2),
        node("Slice", "table zero length", "rows"),
        node("Add", "x rows"),
    ]
    model = make_model(nodes, {"x": ["p", "q", 4]}, {"table": np.ones((77, 4), "f"), "zero": np.array([0])})
    assert ranges_of(model) == {"p": (1, 8), "q": (8, 77)}


def test_a_mask_follows_the_past_and_the_new_tokens():
    nodes = [node("Concat", "past new", "all", axis=1), node("Mul", "all mask")]
    model = make_model(nodes, {"past": [1, "past"], "new": [1, "new"], "mask": [1, "past + 1"]})
    assert all(past + new == mask for past, new, mask in expected_of(model).requests)


def test_a_heavy_model_gets_smaller_requests():
    light, heavy = (ranges_of(convolutions((filters, 3), size=56, channels=64, batch="n")) for filters in (1, 512))
    assert light["n"][1] > 4 * heavy["n"][1]


def test_records_and_progress_show_sizes_and_no_symbols(db):
    seen = []
    strop.tune(strop.tasks(layer(), dims={"batch": 1, "seq": (9, 9)}), trials=1, db=db, progress=seen.append, **QUICK)
    (task,) = strop.Database(db).tasks()
    assert task.description == "matmul 1x~9x24 * 24x16" and task.seconds
    assert task.description in str(seen)
    assert "~ marks a size that is open" in CliRunner().invoke(app, ["db", "list", "--db", str(db)]).output


def test_a_kernel_that_never_runs_has_no_rate():
    kernels = strop.profile(layer(), inputs=[request(0, 4)], time=0.01).kernels
    assert {(kernel.gflops, kernel.limit_s) for kernel in kernels} == {(0, 0)}


def test_run_names_the_request_that_it_refuses():
    model = make_model([node("Gather", "w at")], {"at": np.zeros(2, np.int64)}, {"w": WEIGHTS})
    with pytest.raises(strop.InputError, match=r"in inputs\[1\], .* out of range"):
        strop.run(model, [{"at": np.array([0, 1])}, {"at": np.array([0, 99])}])


def test_a_first_layer_whose_padding_is_open_compiles_once():
    weights = np.random.default_rng(0).standard_normal((8, 3, 3, 3), np.float32)
    conv = node("Conv", "x w", strides=[2, 2], auto_pad="SAME_UPPER")
    model = make_model([conv], {"x": [1, 3, "height", "width"]}, {"w": weights})
    compiled = strop.compile(model, dims={"height": (8, 64)})
    feeds = {"x": np.random.default_rng(1).standard_normal((1, 3, 9, 14), np.float32)}
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert type(compiled) is strop.Model
    np.testing.assert_allclose(compiled.run(None, feeds)[0], wanted, atol=1e-4)


@pytest.mark.parametrize(("name", "lengths"), [("state", (4, 16)), ("speaker", (32, 1024))])
def test_a_model_that_carries_a_state_expects_short_pieces(name, lengths):
    nodes = [
        node("Conv", "x filters", "frames", strides=[4]),
        node("GlobalAveragePool", "frames", "mean"),
        node("Add", f"mean {name}"),
    ]
    inputs = {"x": ["batch", 1, "samples"], name: ["batch", 8, 1]}
    expected = expected_of(make_model(nodes, inputs, {"filters": np.ones((8, 1, 4), np.float32)}))
    assert {dim.name: (dim.low, dim.high) for dim in expected.open_dims}["samples"] == lengths
