"""Layers that are tuned in float32 also run in float64, with its precision."""

import numpy as np
import pytest
from frontends.support import floats, one_node, run_strop
from onnx.reference import ReferenceEvaluator


def doubles(*shape):
    return floats(*shape).astype("float64") / 3


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrences(op, gates):
    model, feeds = one_node(op, doubles(5, 2, 3), doubles(1, 4 * gates, 3), doubles(1, 4 * gates, 4), hidden_size=4)
    (want,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(run_strop(model, feeds)[0], want, atol=1e-13, rtol=0, strict=True)


def test_attention():
    q, k, v, mask = doubles(1, 2, 3, 16), doubles(1, 2, 5, 16), doubles(1, 2, 5, 4), doubles(3, 5)
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 4 + mask))
    (y,) = run_strop(*one_node("Attention", q, k, v, mask, is_causal=1, opset=23))
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-13, rtol=0, strict=True)
