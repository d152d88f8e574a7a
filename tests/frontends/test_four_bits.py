"""Integers of 4 bits, against ONNX's reference."""

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, floats, make_model, run_strop
from frontends.test_microsoft_quantized import products_of
from frontends.test_quantization import scales
from ml_dtypes import iinfo, int4, uint4
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import strop

node = helper.make_node


def nibbles(dtype, *shape):
    limits = iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [(int4, (), {}), (uint4, (5,), {"axis": 0}), (int4, (5, 3), {"axis": 1, "block_size": 4})],
)
def test_activations_saturate_at_four_bits(dtype, shape, attributes):
    feeds = {"x": floats(5, 11) / 8}
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **attributes),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **attributes),
    ]
    model = make_model(nodes, feeds, {"scale": scales(*shape), "zero": nibbles(dtype, *shape)}, opset=21)
    assert_same(run_strop(model, feeds), reference(model, feeds))


def test_weights_reach_the_integer_kernels_from_a_data_file(tmp_path):
    feeds = {"x": floats(3, 51)}
    nodes = [
        node("QuantizeLinear", ["x", "step", "middle"], ["q"]),
        node("DequantizeLinear", ["q", "step", "middle"], ["real"]),
        node("Constant", [], ["zero"], value=numpy_helper.from_array(nibbles(uint4, 45))),
        node("Transpose", ["stored"], ["columns"]),
        node("DequantizeLinear", ["columns", "scale", "zero"], ["weights"]),
        node("MatMul", ["real", "weights"], ["y"]),
    ]
    constants = {"step": np.float32(0.02), "middle": np.uint8(128), "stored": nibbles(uint4, 45, 51)}
    model = make_model(nodes, feeds, {**constants, "scale": scales(45)}, opset=21)
    want = reference(model, feeds)
    assert products_of(model) == ["integer_matmul"]
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(run_strop(path, feeds), want)


@pytest.mark.parametrize(("block", "products"), [(32, ["integer_matmul"] * 3), (8, ["packed_matmul"])])
def test_long_blocks_of_weights_are_multiplied_on_integers(block, products):
    blocks = -(-70 // block)
    nodes = [
        node("QuantizeLinear", ["x", "step", "middle"], ["q"]),
        node("DequantizeLinear", ["q", "step", "middle"], ["real"]),
        node("DequantizeLinear", ["stored", "scale", "zero"], ["rows"], axis=1, block_size=block),
        node("Transpose", ["rows"], ["weights"]),
        node("MatMul", ["real", "weights"], ["y"]),
    ]
    constants = {"step": np.float32(0.02), "middle": np.int8(3), "stored": nibbles(uint4, 9, 70)}
    constants |= {"scale": scales(9, blocks), "zero": nibbles(uint4, 9, blocks)}
    feeds = {"x": floats(2, 3, 70)}
    model = make_model(nodes, feeds, constants, opset=21)
    assert products_of(model) == products
    assert_same(run_strop(model, feeds), reference(model, feeds))


def test_inputs_and_outputs_survive_a_file(tmp_path):
    x = nibbles(int4, 3, 5)
    nodes = [node("Cast", ["x"], ["y"], to=TensorProto.UINT4), node("Cast", ["y"], ["real"], to=TensorProto.FLOAT)]
    model = make_model(nodes, {"x": x}, outputs=("y", "real"), opset=21)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.UINT4
    strop.compile(model).save(path := tmp_path / "model.strop")
    loaded = strop.load(path)
    types = [info.type for info in (*loaded.get_inputs(), *loaded.get_outputs())]
    assert types == ["tensor(int4)", "tensor(uint4)", "tensor(float)"]
    wrapped = x.astype("int8") % 16
    for given in (x, x.astype("int8")):
        assert_same(loaded.run(None, {"x": given}), [wrapped.astype(uint4), wrapped.astype("float32")])


def test_a_zero_point_of_another_width_is_refused():
    nodes = [node("DequantizeLinear", ["x", "scale", "zero"], ["y"])]
    model = make_model(nodes, {"x": nibbles(int4, 3)}, {"scale": np.float32(1), "zero": np.int8(1)}, opset=21)
    with pytest.raises(strop.ModelError, match="its input is int4, but its zero point is int8"):
        strop.tasks(model)
