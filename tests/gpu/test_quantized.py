"""Quantised models on a GPU, which multiplies them in float32."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, run_onnxruntime
from gpu.harness import each_api, target_for
from onnx import helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare

pytestmark = pytest.mark.system
RANDOM = np.random.default_rng(0)


def run_in_floats(api, model, x):
    with pytest.warns(UserWarning, match="no faster or smaller") as warnings:
        kernels = prepare(model, Options(target_for(api), 1)).graph.kernels
    assert len(warnings) == 1
    tasks = [kernel.variant.task for kernel in kernels]
    assert {task.output.dtype for task in tasks if task.op.kind in ("conv", "matmul")} == {"float32"}
    with pytest.warns(UserWarning, match="no faster or smaller"):
        return strop.compile(model, target=api).run(None, {"x": x})


@pytest.mark.parametrize(
    ("api", "op", "shape", "weights", "attributes"),
    [
        ("vulkan", "MatMulInteger", (5, 300), (300, 19), {}),
        ("opencl", "MatMulInteger", (2, 300), (300,), {}),
        ("vulkan", "ConvInteger", (1, 36, 5, 5), (4, 36, 3, 3), {"pads": [1, 0, 1, 1]}),
        ("vulkan", "ConvInteger", (1, 72, 4, 4), (4, 36, 3, 3), {"group": 2}),
    ],
)
def test_long_integer_sums_stay_exact(api, op, shape, weights, attributes):
    x = RANDOM.integers(240, 256, shape, "uint8")
    constants = {"w": RANDOM.integers(240, 256, weights, "uint8"), "a": np.uint8(3), "b": np.uint8(1)}
    model = make_model([helper.make_node(op, ["x", *constants], ["y"], **attributes)], {"x": x}, constants)
    want = run_onnxruntime(model, {"x": x})
    assert want[0].max() > 2**24
    assert_same(run_in_floats(api, model, x), want)


@each_api
def test_a_layer_with_many_scales_is_within_one_step(api):
    x = floats(1, 4, 6, 6)
    nodes = []
    constants = {"w": RANDOM.integers(-127, 128, (4, 4, 3, 3), "int8"), "w_scale": np.float32(0.002)}

    def requantized(name, scale, zero):
        parameters = {f"{name}_scale": np.float32(scale), f"{name}_zero": np.uint8(zero)}
        constants.update(parameters)
        nodes.append(helper.make_node("QuantizeLinear", [name, *parameters], [f"{name}_q"]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}_q", *parameters], [f"{name}_real"]))
        return f"{name}_real"

    image = requantized("x", 0.03, 120)
    nodes.append(helper.make_node("DequantizeLinear", ["w", "w_scale"], ["filters"]))
    nodes.append(helper.make_node("Conv", [image, "filters"], ["conv"], pads=[1] * 4))
    nodes.append(helper.make_node("Add", [requantized("conv", 0.0213, 131), image], ["sum"]))
    model = make_model(nodes, {"x": x}, constants, [requantized("sum", 0.047, 99)])
    error = abs(run_in_floats(api, model, x)[0] - run_onnxruntime(model, {"x": x})[0])
    assert error.max() < 0.048
    assert (error > 1e-6).mean() < 0.02
