import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime, run_strop
from onnx import helper

import strop

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, steps=5, batch=3, hidden=11, lengths=None, bare=False, **attributes):
    directions, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    operands = [floats(steps, batch, 6), floats(directions, width, 6) / 2, floats(directions, width, hidden) / 4]
    if not bare:
        state = floats(directions, batch, hidden)
        operands += [floats(directions, 2 * width), lengths and np.array(lengths, "int32"), state]
        operands += [state[:, ::-1] / 2, floats(directions, 3 * hidden)] * (op == "LSTM")
    outputs = ("y", "h", "c")[: 2 + (op == "LSTM")]
    return one_node(op, *operands, outputs=outputs, hidden_size=hidden, **attributes)


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("RNN", {"bare": True, "opset": 7, "batch": 1}),
        ("RNN", {"direction": "bidirectional", "lengths": [5, 0, 2], "activations": ["Relu", "Softsign"], "clip": 2.0}),
        ("GRU", {"direction": "reverse", "lengths": [1, 5, 0], "clip": 0.7}),
        ("GRU", {"linear_before_reset": 1, "hidden": 40, "steps": 1}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.8],
                "activation_beta": [0.4, 1.5],
            },
        ),
        ("LSTM", {"bare": True, "hidden": 1, "batch": 1}),
        ("LSTM", {"direction": "bidirectional", "lengths": [3, 0, 5], "clip": 0.6}),
        (
            "LSTM",
            {
                "input_forget": 1,
                "activations": ["Sigmoid", "Elu", "Affine"],
                "activation_alpha": [0.5, 0.7],
                "activation_beta": [0.1],
            },
        ),
    ],
)
def test_agrees_with_onnx_runtime(op, settings):
    model, feeds = layer(op, **settings)
    assert_same(run_strop(model, feeds), run_onnxruntime(model, feeds))


def test_batch_first_layout_is_the_same_layer_transposed():
    settings = {"direction": "bidirectional", "lengths": [2, 5, 4]}
    y, h = run_onnxruntime(*layer("GRU", **settings))
    _, feeds = layer("GRU", **settings)
    operands = [x.swapaxes(0, 1).copy() if name in ("in0", "in5") else x for name, x in feeds.items()]
    model, feeds = one_node("GRU", *operands, outputs=("y", "h"), layout=1, direction="bidirectional")
    assert_same(run_strop(model, feeds), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)])


def test_a_long_sequence_on_several_threads():
    model, feeds = layer("LSTM", steps=2000, bare=True)
    assert_same(strop.compile(model, threads=2).run(None, feeds), run_onnxruntime(model, feeds))


def test_a_length_out_of_range_is_an_error():
    model, feeds = layer("RNN", lengths=[1, 2, 3])
    compiled = strop.compile(model, threads=1)
    for length in (-1, 6):
        with pytest.raises(strop.StropError, match=r"'n'.*sequence length is out of range.*0 to 5"):
            compiled.run(None, feeds | {"in4": np.array([1, length, 3], "int32")})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activations": ["Sigmoid", "Mish"]}, "the activation 'Mish'"),
        ({"activations": ["Sigmoid"]}, "needs 2 activations"),
        ({"activations": ["Sigmoid", "ScaledTanh"]}, "ScaledTanh without its parameters"),
        ({"direction": "sideways"}, "direction='sideways'"),
        ({"input_forget": 1}, "'input_forget'"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(strop.StropError, match=message):
        run_strop(*layer("GRU", **settings))


@pytest.mark.parametrize(("op", "shape"), [("LSTM", ["steps", "batch", 6]), ("GRU", [4, 3, 6])])
def test_threads_that_share_a_wide_layer_agree_with_onnx_runtime(op, shape):
    hidden, width = 400, GATES[op] * 400
    weights = {"w": floats(2, width, 6) / 2, "r": floats(2, width, hidden) / 40, "b": floats(2, 2 * width)}
    own = {"linear_before_reset": 1} if op == "GRU" else {}
    node = helper.make_node(op, ["x", *weights], ["y"], hidden_size=hidden, direction="bidirectional", **own)
    model = make_model([node], {"x": shape}, weights)
    compiled = strop.compile(model, threads=2)
    schedules = [call.schedule for call in compiled._program.manifest.calls if "recurrent" in call.schedule]
    assert len(schedules) == 2 and not any(schedule.endswith("x1") for schedule in schedules)
    for steps, batch in [(4, 3), (1, 1), (7, 14)] if "steps" in shape else [(4, 3)]:
        feeds = {"x": floats(steps, batch, 6)}
        assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))
