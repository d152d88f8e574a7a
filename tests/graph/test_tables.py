"""Elementwise operators between two tensors of bytes become a table, which gives what the operators give."""

import numpy as np
import onnx
import pytest
from c_programs import answers_on_aarch64
from frontends.support import run_onnxruntime

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.frontends.task_file import read_task_file, to_text
from strop.graph.catalog import Catalog, ModelTraits

CONSTANTS = """
    float s = {0.047}, float fine = {0.0039}, float t = {0.029}, float three = {3}, float six = {6}, float nought = {0},
    TYPE z = {101}, TYPE low = {0}, TYPE u = {13}, float[4] each = {1, 2, 3, 4}
"""
CHAINS = {
    "silu": """
        a = Sigmoid(d) b = QuantizeLinear(a, fine, low) c = DequantizeLinear(b, fine, low) e = Mul(d, c)
        y = QuantizeLinear(e, t, u)
    """,
    "hard_swish": """
        a = Add(d, three) b = Clip(a, nought, six) c = Mul(d, b) e = Div(c, six) y = QuantizeLinear(e, t, u)
    """,
    "leaky_relu": "a = LeakyRelu<alpha = 0.1>(d) y = QuantizeLinear(a, t, u)",
    "requantize": "y = QuantizeLinear(d, t, u)",
}


def model_of(chain, dtype="uint8", outputs=""):
    text = f"""
        <ir_version: 9, opset_import: ["": 19]>
        chain (TYPE[67, 4] x) => (TYPE[67, 4] y{outputs}) <{CONSTANTS}> {{ d = DequantizeLinear(x, s, z) {chain} }}
    """
    return onnx.parser.parse_model(text.replace("TYPE", dtype))


def every_byte(dtype="uint8"):
    return {"x": np.arange(67 * 4).astype(dtype).reshape(67, 4)}


def checked_functions(model, dtype="uint8"):
    """Return the functions of each kernel, once the answers are known to be right."""
    feeds = every_byte(dtype)
    for got, wanted in zip(strop.compile(model).run(None, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    variants = [kernel.variant for kernel in prepare(model, Options.of()).graph.kernels]
    return [[variant.task.op.function, *(step.function for step in variant.steps)] for variant in variants]


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_table(name):
    assert checked_functions(model_of(CHAINS[name])) == [["look_up"]]


def test_signed_bytes_have_tables_too():
    assert checked_functions(model_of(CHAINS["silu"], "int8"), "int8") == [["bits_as_uint8", "look_up", "flip_sign"]]


def test_a_relu_that_keeps_its_scale_is_a_clip_of_the_bytes():
    assert checked_functions(model_of("a = Relu(d) y = QuantizeLinear(a, s, z)")) == [["clip"]]


def test_a_constant_that_varies_rules_out_a_table():
    (functions,) = checked_functions(model_of("a = Max(d, each) y = QuantizeLinear(a, s, z)"))
    assert "look_up" not in functions


def test_a_chain_starts_from_bytes_that_are_stored_anyway():
    chain = "a = Neg(d) b = QuantizeLinear(a, t, z) c = DequantizeLinear(b, t, z) y = QuantizeLinear(c, s, u)"
    model = model_of(chain, outputs=", TYPE[67, 4] b")
    assert checked_functions(model) == [["look_up"], ["look_up"]]
    first, second = prepare(model, Options.of()).graph.kernels
    assert second.inputs[0].storage is first.output.storage


def test_a_table_survives_saving(tmp_path):
    model = model_of(CHAINS["silu"])
    strop.compile(model).save(tmp_path / "silu.strop")
    (got,) = strop.load(tmp_path / "silu.strop").run(None, every_byte())
    np.testing.assert_array_equal(got, run_onnxruntime(model, every_byte())[0])


@pytest.mark.system
def test_tables_and_roundings_on_arm(tmp_path):
    text = """
        <ir_version: 9, opset_import: ["": 19]>
        rounding (float[67, 4] x) => (TYPE[67, 4] y) <float s = {0.5}, TYPE z = {101}> { y = QuantizeLinear(x, s, z) }
    """
    floats = np.arange(-134, 134, dtype=np.float32).reshape(67, 4) * 0.75
    floats[:2] = [[np.nan, np.inf, -np.inf, 3e38], [-3e38, 2.0**31, -(2.0**31), 2.0**14]]
    models = [onnx.parser.parse_model(text.replace("TYPE", dtype)) for dtype in ("uint8", "int8")]
    models += [model_of(CHAINS["silu"]), model_of("a = Add(d, each) y = QuantizeLinear(a, t, u)")]
    feeds = [{"x": floats}, {"x": floats}, every_byte(), every_byte()]
    for model, own, got in zip(models, feeds, answers_on_aarch64(tmp_path, models, feeds)):
        np.testing.assert_array_equal(got["y"], strop.compile(model).run(None, own)[0])


@pytest.mark.parametrize("operator", ["Softmax(d)", "LayerNormalization(d, each, each)"])
def test_rows_between_bytes_are_no_table(operator):
    model = model_of(f"a = {operator} y = QuantizeLinear(a, fine, u)")
    (got,) = strop.compile(model).run(None, every_byte())
    np.testing.assert_array_equal(got, run_onnxruntime(model, every_byte())[0])


@pytest.mark.parametrize(("scale", "rounding"), [(1e-3, "round_bounded_to"), (1e-12, "round_to")])
def test_a_rounding_skips_its_clamp_only_if_no_value_can_leave_int32(scale, rounding):
    chain = f"""
        a = Add(d, each) tiny = Constant<value_float = {scale:.1e}>() y = QuantizeLinear(a, tiny, low)
    """
    assert checked_functions(model_of(chain)) == [["dequantize", "add", rounding]]


@pytest.mark.parametrize("before", ["", "m = MaxPool<kernel_shape = [1]>(x)"], ids=["alone", "in an epilogue"])
def test_a_task_file_keeps_a_table(before, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 19]>
        chain (uint8[1, 4, 9] x) => (uint8[1, 4, 9] y) <{CONSTANTS.replace("TYPE", "uint8")}> {{
            {before} d = DequantizeLinear({"m" if before else "x"}, s, z) {CHAINS["silu"]}
        }}
    """)
    variants = list(prepare(model, Options.of()).graph.variants())
    catalog = Catalog()
    for variant in variants:
        catalog.add(variant, [], ModelTraits.guess(variant.task))
    (tmp_path / "tasks.json").write_text(to_text(catalog))
    assert any(x.dtype == "V256" for variant in variants for x in variant.inputs)
    assert [entry.variant for entry in read_task_file(tmp_path / "tasks.json")] == variants
