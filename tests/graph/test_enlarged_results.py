"""An image that a model enlarges at its end becomes planar while it is small."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare


def segmenter(weights, shape):
    constants = {"w": weights, "scales": np.float32([1, 1, 4, 1])}
    resizing = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    nodes = [
        helper.make_node("ConvInteger", ["x", "w"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["small"], to=TensorProto.FLOAT),
        helper.make_node("Resize", ["small", "", "scales"], ["large"], **resizing),
        helper.make_node("Relu", ["large"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.UINT8, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "segmenter", [x], [y], initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def test_the_last_interpolation_reads_planes():
    random = np.random.default_rng(0)
    x = random.integers(0, 16, (1, 4, 2, 5), np.uint8)
    weights = random.integers(-8, 8, (9, 4, 1, 1), np.int8)
    source = segmenter(weights, x.shape)
    last = prepare(source, Options.of()).graph.kernels[-1].variant
    assert (last.task.op.kind, last.inputs[0].strides[-1]) == ("interpolate", 1)

    small = np.einsum("nchw,fc->nfhw", x.astype(float), weights[:, :, 0, 0])
    expected = np.maximum(np.linspace(small[:, :, 0], small[:, :, 1], 8, axis=2), 0)
    (got,) = strop.compile(source).run(None, {"x": x})
    np.testing.assert_allclose(got, expected, atol=1e-3)
