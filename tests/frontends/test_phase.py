"""The phase of a spectrum, computed as PyTorch exports it. Vocoders feed it to their convolutions."""

import numpy as np
import pytest
from frontends.support import make_model, run_onnxruntime, run_strop
from onnx.helper import make_node

PHASE = [
    make_node("Split", ["spectrum"], ["real", "imag"], axis=-1),
    make_node("Div", ["imag", "real"], ["slope"]),
    make_node("Atan", ["slope"], ["angle"]),
    make_node("Greater", ["imag", "zero"], ["is_above"]),
    make_node("Less", ["real", "zero"], ["is_left"]),
    make_node("Add", ["angle", "pi"], ["above"]),
    make_node("Sub", ["angle", "pi"], ["below"]),
    make_node("Where", ["is_above", "above", "below"], ["left"]),
    make_node("Where", ["is_left", "left", "angle"], ["y"]),
]


@pytest.mark.parametrize("length", [16, 20])
@pytest.mark.parametrize("op", ["STFT", "DFT"])
def test_a_constant_signal_has_the_phase_that_onnx_runtime_gives(op, length):
    feeds = {"x": np.full((1, length, 1), -0.25, "float32")}
    transform = make_node(op, ["x", "hop", "", "length"] if op == "STFT" else ["x"], ["spectrum"], onesided=1)
    constants = {"zero": np.float32(0), "pi": np.float32(np.pi), "hop": 5, "length": length}
    model = make_model([transform, *PHASE], feeds, constants)
    (phase,) = run_strop(model, feeds)
    (expected,) = run_onnxruntime(model, feeds)
    assert phase.flat[0] == pytest.approx(expected.flat[0], abs=1e-5)
    assert np.isfinite(phase[np.isfinite(expected)]).all()
