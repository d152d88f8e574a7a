"""One node, computed in each way that Strop has, against ONNX Runtime or a given answer."""

import numpy as np
import pytest
from frontends.support import assert_same, make_model, one_node, run_onnxruntime
from onnx import helper, numpy_helper

import strop
from strop.frontends.onnx import Binding, read_model
from strop.graph.graph import Constant


def case(op, *operands, **settings):
    return pytest.param(op, operands, settings, id=op)


def integers(low, high, *shape, dtype="int64"):
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape).astype(dtype)


def run_transposed(model, feeds):
    """On two threads, with every input a view that reverses the axes of its memory."""
    views = [helper.make_node("Transpose", [f"{name}.T"], [name]) for name in feeds]
    stored = {f"{name}.T": array.T.copy() for name, array in feeds.items()}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    outputs = [output.name for output in model.graph.output]
    model = make_model([*views, *model.graph.node], stored, constants, outputs, model.opset_import[0].version)
    return strop.compile(model, threads=2).run(None, stored)


def run_folded(model, feeds):
    """By the operators' definitions in NumPy, as when the inputs are constants."""

    def fold(value):
        return value.array if isinstance(value, Constant) else value.op.evaluate(*map(fold, value.inputs))

    binding = Binding(shapes={name: array.shape for name, array in feeds.items()}, values=feeds)
    return [fold(value) for value in read_model(model, binding).outputs.values()]


def assert_agrees(op, *operands, expected=None, **settings):
    model, feeds = one_node(op, *operands, **settings)
    expected = expected or run_onnxruntime(model, feeds)
    assert_same(run_transposed(model, feeds), expected)
    assert_same(run_folded(model, feeds), expected)
