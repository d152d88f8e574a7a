"""A quantised model magnifies rounding. Tuning and benchmarks must not take that for a fault."""

import numpy as np
import onnx
import pytest
from frontends.support import floats, make_model
from onnx import helper

import strop
from strop.compiler.accuracy import BUDGET
from strop.frontends.onnx import zoo
from strop.report.peers.agreement import quantized_budget
from strop.report.peers.bench import SideBySide
from strop.report.peers.engines import EngineSetup

pytestmark = pytest.mark.system


def dynamic_layers(count, gain=1):
    """Float and integer products in turn, so that the order of a float sum decides some roundings."""
    random = np.random.default_rng(0)
    constants = {"scale": np.float32(gain / 600), "floats": floats(96, 96) / 10}
    nodes = []
    x = "x"
    for n in range(count):
        constants[f"w{n}"] = random.integers(-60, 60, (96, 96), np.int8)
        nodes += [
            helper.make_node("MatMul", [x, "floats"], [f"a{n}"]),
            helper.make_node("Tanh", [f"a{n}"], [f"t{n}"]),
            helper.make_node("DynamicQuantizeLinear", [f"t{n}"], [f"q{n}", f"s{n}", f"z{n}"]),
            helper.make_node("MatMulInteger", [f"q{n}", f"w{n}", f"z{n}"], [f"i{n}"]),
            helper.make_node("Cast", [f"i{n}"], [f"f{n}"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"s{n}", "scale"], [f"m{n}"]),
            helper.make_node("Mul", [f"f{n}", f"m{n}"], [x := f"y{n}"]),
        ]
    return make_model(nodes, {"x": (1024, 96)}, constants, outputs=[x])


def test_bench_allows_what_flipped_roundings_explain(tmp_path):
    onnx.save(dynamic_layers(4), tmp_path / "m.onnx")
    comparison = strop.bench(tmp_path / "m.onnx", vs="onnxruntime", time=0.01, db=tmp_path / "db", threads=1)
    assert BUDGET < comparison.match("onnxruntime").error <= comparison.budget < 0.2
    assert comparison.within_budget


def test_bench_still_notices_other_weights(tmp_path):
    strop.compile(dynamic_layers(4), threads=1).save(tmp_path / "m.strop")
    onnx.save(dynamic_layers(4, gain=1.5), tmp_path / "other.onnx")
    feeds = {"x": floats(1024, 96)}
    assert (
        not SideBySide({"strop": tmp_path / "m.strop"}, tmp_path / "other.onnx", ["onnxruntime"], 1, 0)
        .repeat(feeds)
        .within_budget
    )


def test_no_trial_fails_and_nothing_is_backed_off(tmp_path):
    onnx.save(dynamic_layers(2), tmp_path / "m.onnx")
    result = strop.tune(tmp_path / "m.onnx", trials=24, db=tmp_path / "db", threads=1)
    (model,) = result.models
    assert not result.failed
    assert model.error is not None and not model.backed_off


def test_the_budget_of_a_text_model_does_not_rest_on_one_lucky_request(tmp_path):
    """On some short texts, no rounding of ONNX Runtime's falls the other way, which says nothing about Strop's."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(zoo.build("text_encoder"), tmp_path / "m.onnx")
    feeds = {"x": np.random.default_rng(8).integers(0, 100, (2, 8))}
    assert 0.025 < quantized_budget(EngineSetup(str(tmp_path / "m.onnx"), feeds, 1), feeds, ["y"]) < 0.2


def test_bench_gives_a_text_model_tokens_from_its_whole_vocabulary(monkeypatch):
    """On only the tokens 0 and 1, right answers of a trained MiniLM differ by half of their magnitude."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        words (int64[32] ids) => (int32[32, 16] y) {
            rows = Gather(table, ids)
            bytes, scale, zero = DynamicQuantizeLinear(rows)
            y = MatMulInteger(bytes, weights, zero)
        }
    """)
    for name, array in {"table": floats(500, 16), "weights": np.ones((16, 16), np.int8)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    monkeypatch.setattr(SideBySide, "repeat", lambda self, feeds: feeds["ids"])
    assert 250 < strop.bench(model, threads=1).max() < 500
