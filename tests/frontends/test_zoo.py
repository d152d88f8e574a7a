"""The built-in models."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, run_onnxruntime, run_strop

from strop.frontends.onnx import load_proto, read_model
from strop.frontends.onnx.zoo import ARCHITECTURES

PUBLISHED_PARAMETERS = {"resnet18": 11_689_512, "resnet50": 25_557_032, "mobilenet_v2": 3_504_872}


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "text_encoder"])
def test_model_is_realistic(name):
    model = load_proto(f"zoo:{name}")
    graph = read_model(model)
    (y,) = run_onnxruntime(model, {"x": floats(*graph.inputs[0].shape)})
    assert y.shape == graph.outputs["y"].shape
    assert 0.1 < y.std() < 30
    if name in PUBLISHED_PARAMETERS:
        learnt = [tensor for tensor in model.graph.initializer if tensor.name.endswith((".weight", ".bias"))]
        assert sum(np.prod(tensor.dims) for tensor in learnt) == PUBLISHED_PARAMETERS[name]


def test_the_text_encoder_takes_any_batch_of_tokens():
    feeds = {"x": np.random.default_rng(0).integers(0, 4096, (2, 9))}
    expected = run_onnxruntime(load_proto("zoo:text_encoder"), feeds)
    assert expected[0].shape == (2, 384) and 0.1 < expected[0].std() < 30
    assert_same(run_strop("zoo:text_encoder", feeds), expected)


def test_weights_are_seeded():
    assert load_proto("zoo:tiny") == load_proto("zoo:tiny")


def test_tiny_agrees_with_onnxruntime():
    feeds = {"x": floats(1, 3, 32, 32)}
    assert_same(run_strop("zoo:tiny", feeds), run_onnxruntime(load_proto("zoo:tiny"), feeds))
