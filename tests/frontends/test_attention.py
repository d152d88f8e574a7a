"""Attention and rotary embeddings, against ONNX's reference evaluator."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, one_node, run_strop
from onnx.reference import ReferenceEvaluator

import strop

Q, K, V = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
ALL = ("y", "k", "v", "scores")
HOLES = floats(2, 4, 3, 7) > np.array([[0], [9], [-1]])  # the second query sees nothing
ANGLES = np.cos(floats(9, 2)), np.sin(floats(9, 2))


def attention(*operands, **attributes):
    return one_node("Attention", *operands, opset=25, **attributes)


def linear(*operands, **attributes):
    return one_node("LinearAttention", *operands, opset=29, outputs=("y", "last", "all"), kv_num_heads=2, **attributes)


CASES = {
    "past and holes": attention(
        Q, K, V, HOLES, K[:, :, :2] / 2, V[:, :, :2] / 2, is_causal=1, outputs=ALL, qk_matmul_output_mode=3
    ),
    "short bias": attention(
        Q, K, V, np.where(HOLES[0, 0, :, :4], floats(3, 4), -np.inf), softcap=2.0, outputs=ALL, qk_matmul_output_mode=2
    ),
    "lengths": attention(Q, K, V, None, None, None, np.array([2, 5]), is_causal=1, left_window_size=1),
    "packed heads": attention(
        floats(2, 3, 8), floats(2, 4, 8), floats(2, 4, 6), q_num_heads=2, kv_num_heads=2, scale=0.2, right_window_size=1
    ),
    "rotary": one_node(
        "RotaryEmbedding", Q, *ANGLES, np.array([[0, 8, 1], [4, 4, 2]]), rotary_embedding_dim=4, opset=23
    ),
    "interleaved rotary": one_node(
        "RotaryEmbedding", floats(2, 3, 8), floats(2, 3, 2), floats(2, 3, 2) ** 2, num_heads=2, interleaved=1, opset=23
    ),
    "linear": linear(floats(2, 5, 12), floats(2, 5, 6), floats(2, 5, 8), q_num_heads=4, update_rule="linear"),
    "gated delta": linear(
        floats(2, 5, 6),
        floats(2, 5, 6)[::-1] / 3,
        floats(2, 5, 8),
        floats(2, 4, 3, 2),
        -abs(floats(2, 5, 12)),
        floats(2, 5, 1) / 2,
        q_num_heads=2,
        v_num_heads=4,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_reference(name):
    model, feeds = CASES[name]
    assert_same(run_strop(model, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_a_nan_among_the_queries_is_not_taken_for_a_masked_row():
    queries = Q.copy()
    queries[0, 0, 0, 0] = np.nan
    (y,) = run_strop(*attention(queries, K, V, np.ones((3, 5), bool)))
    assert np.isnan(y[0, 0, 0]).all()
    assert np.isnan(y).sum() == y.shape[-1]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(Q, K, V, None, None, None, np.array([2, 6])), "sequence length is out of range"),
        (attention(Q, K, V, None, K), "go together"),
        (attention(Q, K, V, floats(3, 6)), "cannot be broadcast"),
        (attention(Q[:, :3], K, V), "do not fit one another"),
        (one_node("RotaryEmbedding", Q[:1, :, :1, :4], *ANGLES, np.array([[9]]), opset=23), "position is out of range"),
        (linear(*[floats(1, 2, 4)] * 3, q_num_heads=2), "do not match update_rule='gated_delta'"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(strop.StropError, match=message):
        run_strop(*case)
