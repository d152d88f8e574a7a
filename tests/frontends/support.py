"""Small ONNX models, and the two engines whose answers are compared."""

import os

import numpy as np
from onnx import helper, numpy_helper

import strop

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.set_default_logger_severity(4)


def run_strop(source, feeds):
    """The model's outputs, in order. Every test of values goes through here."""
    model = strop.compile(source, shapes={name: array.shape for name, array in feeds.items()}, threads=1)
    return model.run(None, feeds)


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def floats(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype("float32")


def make_model(nodes, inputs, constants=None, outputs=("y",), opset=17):
    """`inputs` maps each name to an example array, or to the dimensions of a float32 tensor."""

    def declare(name, example):
        dtype, dims = (example.dtype, example.shape) if hasattr(example, "dtype") else ("float32", example)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, example) for name, example in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def one_node(op, *operands, opset=17, outputs=("y",), **attributes):
    """A model of one node called "n", and its feeds. Arrays are inputs; lists and scalars are constants."""
    names = ["" if operand is None else f"in{position}" for position, operand in enumerate(operands)]
    feeds = {name: x for name, x in zip(names, operands) if isinstance(x, np.ndarray)}
    constants = {name: np.asarray(x) for name, x in zip(names, operands) if name and name not in feeds}
    constants = {name: x.astype("float32") if x.dtype == float else x for name, x in constants.items()}
    node = helper.make_node(op, names, outputs, "n", **attributes)
    return make_model([node], feeds, constants, outputs, opset), feeds
