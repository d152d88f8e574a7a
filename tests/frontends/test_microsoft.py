"""The operators that ONNX Runtime's optimisers write, against its own kernels."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, one_node, run_onnxruntime, run_strop
from onnx import helper

import strop


def microsoft(op, *operands, **attributes):
    outputs = attributes.pop("outputs", ("y",))
    model, feeds = one_node(op, *operands, outputs=outputs, domain="com.microsoft", **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for output in [output for output in model.graph.output if not output.name]:
        model.graph.output.remove(output)
    return model, feeds


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def other(*shape):
    return np.flip(floats(*shape)).copy()


X, VECTOR, PAST = floats(2, 3, 8), floats(8), floats(2, 2, 4, 4)
PROJECTION = (X, floats(8, 24) / 3, floats(24))
ANGLES = np.cos(floats(9, 8)), np.sin(floats(9, 8))
POSITIONS = ints([3, 1, 4, 1, 5], [0, 2, 6, 5, 3], dtype="int64")
CACHES = ("y", "k", "v")


def grouped(count, past, lengths, total, *more, **attributes):
    inputs = floats(2, count, 64), floats(2, count, 32), other(2, count, 32)
    if attributes.pop("packed", False):
        inputs = np.concatenate(inputs, -1), None, None
    caches = (floats(2, 2, past, 16), other(2, 2, past, 16)) if past else (None, None)
    operands = (*inputs, *caches, ints(*lengths) - 1, np.int32(total), *more)
    return microsoft("GroupQueryAttention", *operands, outputs=CACHES, num_heads=4, kv_num_heads=2, **attributes)


CASES = {
    "gelu": microsoft("Gelu", X),
    "bias gelu": microsoft("BiasGelu", X, VECTOR),
    "fast gelu": microsoft("FastGelu", X, VECTOR),
    "quick gelu": microsoft("QuickGelu", X),
    "matmul": microsoft("FusedMatMul", floats(4, 2, 3), floats(2, 5, 4), transA=1, transBatchA=1, transB=1, alpha=0.5),
    "gemm": microsoft("FusedGemm", X[0], X[1], floats(3), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    "conv": microsoft(
        "FusedConv",
        PAST,
        floats(2, 2, 1, 1),
        floats(2),
        other(2, 2, 4, 4),
        activation="Clip",
        activation_params=[0.0, 1.0],
    ),
    "skip": microsoft(
        "SkipLayerNormalization", X, other(3, 8), VECTOR, other(8), VECTOR / 2, outputs=("y", "", "", "s")
    ),
    "skip simplified": microsoft("SkipSimplifiedLayerNormalization", X, other(2, 3, 8), VECTOR, other(8), epsilon=0.1),
    "embedding": microsoft(
        "EmbedLayerNormalization",
        ints([4, 0, 2], [1, 1, 3]),
        ints([0, 1, 1], [0, 0, 1]),
        floats(5, 8),
        floats(4, 8),
        floats(2, 8),
        VECTOR,
        other(8),
        ints([1, 1, 0], [1, 1, 1]),
        outputs=("y", "m", "s"),
    ),
    "embedding at positions": microsoft(
        "EmbedLayerNormalization",
        ints([4, 0], [1, 3]),
        None,
        floats(5, 8),
        floats(4, 8),
        None,
        VECTOR,
        other(8),
        None,
        ints([3, 1]),
        outputs=("y", "m"),
    ),
    "attention by lengths": microsoft("Attention", *PROJECTION, ints(2, 0), num_heads=2, mask_filter_value=-3.0),
    "attention by ends and starts": microsoft(
        "Attention",
        *PROJECTION,
        ints(3, 2, 1, 0),
        None,
        floats(1, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[6, 6, 12],
        scale=0.3,
    ),
    "attention with a past": microsoft(
        "Attention",
        *PROJECTION,
        ints([0] + [1] * 6, [1] * 7),
        floats(2, 2, 2, 4, 4),
        num_heads=2,
        unidirectional=1,
        outputs=("y", "p"),
    ),
    "multi-head with a past": microsoft(
        "MultiHeadAttention",
        X,
        other(2, 3, 8),
        -X,
        floats(24),
        (floats(2, 3, 7) > -1).astype("int32"),
        None,
        PAST,
        -PAST,
        num_heads=2,
        unidirectional=1,
        outputs=CACHES,
    ),
    "multi-head across": microsoft(
        "MultiHeadAttention", X, PAST, other(2, 2, 4, 4), floats(24), ints(4, 2), floats(2, 1, 3, 4), num_heads=2
    ),
    "rotary": microsoft("RotaryEmbedding", floats(2, 3, 32), ints([0, 8, 2], [5, 4, 3], dtype="int64"), *ANGLES),
    "rotary in part": microsoft(
        "RotaryEmbedding",
        floats(1, 2, 3, 20),
        ints(4, dtype="int64"),
        *ANGLES,
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=2,
    ),
    "grouped prompt": grouped(5, 0, (5, 5), 5, *ANGLES, do_rotary=1, packed=True, local_window_size=2),
    "grouped token": grouped(1, 4, (5, 3), 5, *ANGLES, do_rotary=1, rotary_interleaved=1, softcap=2.0),
    "grouped prompt with sinks": grouped(5, 0, (5, 5), 5, *ANGLES, POSITIONS, None, floats(4), do_rotary=1),
    "grouped in both directions": grouped(3, 0, (3, 3), 3, causal=0, smooth_softmax=1),
    "grouped token in a full window": grouped(1, 4, (9, 4), 9, local_window_size=4, sliding_window_cache=1),
    "grouped token in a long cache": grouped(1, 8, (2, 6), 6, None, None, None, floats(2, 1, 1, 6), scale=0.1),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    assert_same(run_strop(*CASES[name]), run_onnxruntime(*CASES[name]))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped(1, 4, (5, 6), 5), r"seqlens_k \+ 1\) is out of range"),
        (grouped(1, 4, (5, 5), 5, causal=0, local_window_size=2), "must be -1 if causal is 0"),
        (grouped(1, 4, (5, 5), 5, None, None, None, None, floats(2)), "one value for each of 4 heads"),
        (grouped(1, 4, (5, 5), 5, *[None] * 7, floats(16), floats(16)), "input 14"),
        (microsoft("Attention", *PROJECTION, num_heads=2, do_rotary=1), "do_rotary=1"),
        (microsoft("MultiHeadAttention", floats(2, 3, 2, 3, 4), num_heads=2), "packed"),
        (microsoft("MultiHeadAttention", X, PAST, PAST, num_heads=2, unidirectional=1), "different lengths"),
        (microsoft("FusedGemm", X[0], X[1], transB=1, activation="Selu"), "activation='Selu'"),
        (microsoft("RotaryEmbedding", floats(1, 3, 16), ints(7, dtype="int64"), *ANGLES), "position is out of range"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(strop.StropError, match=message):
        run_strop(*case)


def small(*shape, dtype="uint8", below=128):
    """Small enough by default that no processor's 8-bit products saturate."""
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


@pytest.mark.parametrize(
    "case",
    [
        microsoft("DynamicQuantizeMatMul", X, small(8, 5, dtype="int8", below=60), floats(5) / 50, None, floats(5)),
        microsoft(
            "MatMulIntegerToFloat", small(3, 8), small(8, 5), np.float32(0.01), floats(5) / 50, np.uint8(9), small(5)
        ),
    ],
)
def test_quantised_products_agree_with_onnx_runtime(case):
    assert_same(run_strop(*case), run_onnxruntime(*case))
