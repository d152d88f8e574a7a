"""A decoder's attention, with open lengths: its mask is never stored, and what that hides is never read."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, run_onnxruntime
from graph.models import Net, to_kernels
from graph.test_open_attention import size_of
from onnx import helper

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model
from strop.ir.sizes import value_of

HEADS, KEY_HEADS, SIZE = 6, 2, 16
LOWEST = float(np.finfo("float32").min)
WINDOW = 20
# Samples, new tokens and earlier tokens: prompts, steps with one part and with several, and a few tokens at once.
REQUESTS = [(1, 1, 0), (2, 75, 0), (2, 1, 9), (2, 1, 600), (1, 3, 130), (1, 37, 50)]


def kernels_of(model):
    return to_kernels(read_model(model, Binding(is_open=True))).kernels


def is_linear(kernels, length=10_000):
    """Whether no tensor grows with the square of the lengths. The first symbol is the batch."""
    shapes = [kernel.output.operand.shape for kernel in kernels]
    return all(sum(value_of(size, [1] + [length] * 20) >= length for size in shape[-2:]) < 2 for shape in shapes)


def exported(hidden):
    """Rotary embedding, repeated heads, and a causal window with padding, as PyTorch's exporters write them."""
    n = Net()
    batch, count, total = size_of(n, "q", 0), size_of(n, "q", 2), size_of(n, "k", 2)
    second, first = n.Slice("q", [SIZE // 2], [SIZE], [3]), n.Slice("q", [0], [SIZE // 2], [3])
    queries = n.Add(n.Mul("q", n.Cos("angles")), n.Mul(n.Concat(n.Neg(second), first, axis=3), n.Sin("angles")))

    def repeated(x):
        shape = n.Concat(batch, [HEADS], size_of(n, x, 2), [SIZE], axis=0)
        return n.Reshape(n.Expand(n.Unsqueeze(x, [2]), [1, 1, HEADS // KEY_HEADS, 1, 1]), shape)

    ones = n.Expand(1.0, n.Concat(count, total, axis=0))
    past = n.Squeeze(n.Sub(total, count))
    window = n.Trilu(n.Trilu(ones, past, upper=0), n.Sub(past, WINDOW - 1))
    seen = n.Mul(n.Expand(window, n.Concat(batch, [1], count, total, axis=0)), n.Unsqueeze("padding", [1, 2]))
    scores = n.MatMul(queries, n.Transpose(repeated("k"), perm=[0, 1, 3, 2]))
    weights = n.Softmax(n.Add(n.Mul(scores, SIZE**-0.5), n.Where(n.Equal(seen, 0.0), hidden, 0.0)))
    if hidden == -np.inf:
        weights = n.Where(n.IsNaN(weights), 0.0, weights)
    cache = ["batch", KEY_HEADS, "total", SIZE]
    inputs = {"q": ["batch", HEADS, "count", SIZE], "k": cache, "v": cache}
    inputs |= {"angles": ["count", SIZE], "padding": ["batch", "total"]}
    return make_model(n.nodes, inputs, n.constants, [n.MatMul(weights, repeated("v"))])


def exported_feeds(batch, count, past):
    total = count + past
    feeds = {"q": floats(batch, HEADS, count, SIZE), "k": floats(batch, KEY_HEADS, total, SIZE)}
    feeds |= {"v": feeds["k"][..., ::-1].copy(), "angles": floats(count, SIZE)}
    feeds["padding"] = np.ones((batch, total), "float32")
    feeds["padding"][1:, :12] = 0  # so the second sample's first queries see no key at all
    return feeds


def test_an_exported_layer_is_two_kernels_and_stores_no_mask():
    kernels = kernels_of(exported(LOWEST))
    assert [x.variant.task.op.kind for x in kernels if x.output.operand.shape[1:2] in ((HEADS,), (KEY_HEADS,))] == [
        "rotate",
        "attention",
    ]
    assert is_linear(kernels)


@pytest.mark.system
@pytest.mark.parametrize("hidden", [LOWEST, -np.inf, -3.0])
def test_an_exported_layer_agrees_with_onnx_runtime_and_skips_only_what_has_no_weight(hidden):
    model = exported(hidden)
    compiled = strop.compile(model, threads=2)
    for request in REQUESTS:
        feeds = exported_feeds(*request)
        assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))
    for count in (1, 37):
        feeds = exported_feeds(1, count, 200)
        expected = run_onnxruntime(model, feeds)
        feeds["v"][:, :, : 201 - WINDOW] = np.nan
        results = compiled.run(None, feeds)
        assert_same(results, expected if hidden < -1e30 else [np.full_like(expected[0], np.nan)])


def grouped(extra=(), **attributes):
    names = ["qkv", "", "", "past_k", "past_v", "lengths", "total", "cos", "sin", *extra]
    attributes |= {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1}
    node = helper.make_node("GroupQueryAttention", names, ["y", "k", "v"], domain="com.microsoft", **attributes)
    cache = ["batch", KEY_HEADS, "past", SIZE]
    inputs = {"qkv": ["batch", "count", (HEADS + 2 * KEY_HEADS) * SIZE], "past_k": cache, "past_v": cache}
    angles = floats(700, SIZE // 2)
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "sinks": floats(HEADS) * 3}
    model = make_model([node], inputs, constants, ["y", "k", "v"])
    model.graph.input.append(helper.make_tensor_value_info("lengths", 6, ["batch"]))
    model.graph.input.append(helper.make_tensor_value_info("total", 6, []))
    if "positions" in extra:
        model.graph.input.append(helper.make_tensor_value_info("positions", 7, ["batch", "count"]))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def test_grouped_attention_stores_no_mask():
    assert is_linear(kernels_of(grouped(local_window_size=WINDOW)))


@pytest.mark.system
@pytest.mark.parametrize(
    "options",
    [{"softcap": 2.0}, {"extra": ["positions", "", "sinks"], "local_window_size": WINDOW, "rotary_interleaved": 1}],
    ids=["capped", "window and sinks"],
)
def test_grouped_attention_agrees_with_onnx_runtime(options):
    model = grouped(**options)
    compiled = strop.compile(model, threads=2)
    for batch, count, past in REQUESTS:
        lengths = np.array([count + past, (count + past) // 2 + 1][:batch], "int32")
        feeds = {"qkv": floats(batch, count, (HEADS + 2 * KEY_HEADS) * SIZE), "lengths": lengths - 1}
        feeds |= {"past_k": floats(batch, KEY_HEADS, past, SIZE), "past_v": -floats(batch, KEY_HEADS, past, SIZE)}
        feeds["total"] = np.array(count + past, "int32")
        if "extra" in options:
            feeds["positions"] = np.arange(batch * count).reshape(batch, count) * 2 + 5
        results = compiled.run(None, feeds)
        expected = run_onnxruntime(model, feeds)
        for sample, length in enumerate(lengths):  # the rows beyond a sample's length are not specified
            assert_same(*([x[sample, ..., :length, :] for x in outputs] for outputs in (results, expected)))


@pytest.mark.system
def test_a_windowed_cache_has_the_layout_of_onnx_runtime_and_may_also_start_empty():
    model = grouped(local_window_size=WINDOW, sliding_window_cache=1)
    compiled = strop.compile(model, threads=1)
    for first_rows in (0, WINDOW, WINDOW + 7):
        rows = max(first_rows, WINDOW)
        results, expected = ([None, *np.zeros((2, 1, KEY_HEADS, n, SIZE), "float32")] for n in (first_rows, rows))
        total = 0
        for count in (5, 1, 13, 1, 1, 1, 9, *[1] * 9, 50, 1):
            total += count
            feeds = {"qkv": floats(1, count, (HEADS + 2 * KEY_HEADS) * SIZE) * np.float32(np.cos(total))}
            feeds |= {"lengths": np.array([total - 1], "int32"), "total": np.array(total, "int32")}
            results = compiled.run(None, feeds | {"past_k": results[1], "past_v": results[2]})
            expected = run_onnxruntime(model, feeds | {"past_k": expected[1], "past_v": expected[2]})
            held = total if total <= rows else rows - (rows - total) % (rows - WINDOW + 1)
            assert results[1].shape[2] == max(first_rows, min(total, WINDOW))
            assert_same(*([y, k[:, :, :held], v[:, :, :held]] for y, k, v in (results, expected)))
    with pytest.raises(strop.InputError, match="left the window"):
        compiled.run(None, feeds | {"past_k": results[1][:, :, :3], "past_v": results[2][:, :, :3]})


@pytest.mark.system
def test_a_query_that_sees_no_key_gives_zeros_but_nan_in_the_data_shows():
    node = helper.make_node("Attention", ["q", "k", "k", "mask"], ["y"], is_causal=1)
    inputs = {"q": [1, HEADS, "count", SIZE], "k": [1, 1, "total", SIZE]}
    model = make_model([node], inputs, opset=23)
    model.graph.input.append(helper.make_tensor_value_info("mask", 9, ["total"]))
    compiled = strop.compile(model, threads=1)
    for count in (3, 40):
        feeds = {"q": floats(1, HEADS, count, SIZE), "k": floats(1, 1, 100, SIZE), "mask": np.arange(100) > 0}
        feeds["q"][0, 0, 2, 0] = np.nan
        (y,) = compiled.run(None, feeds)
        assert not y[:, :, 0].any()
        assert_same([y[0, :, 1]], [np.tile(feeds["k"][0, 0, 1], (HEADS, 1))])
        assert np.isnan(y).sum() == np.isnan(y[0, 0, 2]).sum() == SIZE
