import numpy as np
import pytest
from frontends.support import assert_same, floats, one_node, run_onnxruntime, run_strop

import strop

X, CHANNELS = floats(2, 6, 3, 5), floats(6)
CASES = {
    "layer": one_node("LayerNormalization", X, floats(3, 5), floats(5), axis=2, outputs=("y", "mean", "inverse")),
    "layer before the standard had it": one_node("LayerNormalization", X, floats(5), epsilon=0.5, opset=12),
    "rms": one_node("RMSNormalization", X, floats(5), opset=23),
    "simplified": one_node("SimplifiedLayerNormalization", X, floats(5), outputs=("y", "inverse")),
    "instance": one_node("InstanceNormalization", X, CHANNELS, CHANNELS**2),
    "group": one_node("GroupNormalization", X, CHANNELS, CHANNELS**2, num_groups=3, opset=21),
    "mean and variance": one_node("MeanVarianceNormalization", X, axes=[1, 3]),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    assert_same(run_strop(*CASES[name]), run_onnxruntime(*CASES[name]))


def test_before_opset_21_a_group_shares_its_scale_and_bias():
    scale, bias = floats(3), floats(3) ** 2
    old = one_node("GroupNormalization", X, scale, bias, num_groups=3, opset=18)
    new = one_node("GroupNormalization", X, scale.repeat(2), bias.repeat(2), num_groups=3, opset=21)
    assert_same(run_strop(*old), run_onnxruntime(*new))
    with pytest.raises(strop.StropError, match="one value for each channel"):
        run_strop(*one_node("GroupNormalization", X, scale, bias, num_groups=3, opset=21))


def test_a_large_mean_does_not_swamp_the_variance():
    x = floats(2, 64) + 1000
    (y,) = run_strop(*one_node("LayerNormalization", x, np.ones(64, "float32")))
    exact = x.astype(float)
    np.testing.assert_allclose(y, (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True), atol=1e-3)
