"""Axes, and other arguments that decide structure, as inputs of the model. Each model is compiled once."""

from itertools import permutations

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime
from onnx import helper

import strop
from strop.frontends.onnx import read_model

X = floats(2, 3, 4)


def ints(*values):
    return np.array(values, "int64")


def compiled_once(op, *operands, **settings):
    """Return a function of the inputs after the first, which runs Strop and ONNX Runtime, and compares them."""
    model, feeds = one_node(op, *operands, **{"opset": 20} | settings)
    compiled = strop.compile(model, threads=1)
    assert type(compiled) is strop.Model

    def run(*arguments):
        changed = feeds | dict(zip(list(feeds)[1:], arguments))
        outputs = compiled.run(None, changed)
        assert_same(outputs, run_onnxruntime(model, changed))

    return run


def axes_of(rank, count):
    """Every list of axes, with every other axis counted from the back."""
    return [ints(*axes) - rank * ((np.arange(count) + sum(axes)) % 2) for axes in permutations(range(rank), count)]


@pytest.mark.parametrize(("op", "count", "keepdims"), [("ReduceSum", 1, 0), ("ReduceMax", 2, 1), ("ReduceL2", 3, 0)])
def test_a_reduction_takes_any_axes(op, count, keepdims):
    run = compiled_once(op, X, ints(*range(count)), keepdims=keepdims)
    for axes in axes_of(3, count):
        run(axes)


@pytest.mark.parametrize("is_noop", [0, 1])
def test_an_empty_input_of_axes_needs_no_branch(is_noop):
    model, feeds = one_node("ReduceSum", X, ints(), noop_with_empty_axes=is_noop)
    assert not read_model(model).sizes.decided
    assert_same(strop.compile(model, threads=1).run(None, feeds), run_onnxruntime(model, feeds))


def test_a_running_sum_takes_any_axis():
    run = compiled_once("CumSum", X, np.array(0, "int32"), exclusive=1)
    for axis in range(-3, 3):
        run(np.array(axis, "int32"))


def test_axes_of_size_one_come_and_go_anywhere():
    run = compiled_once("Unsqueeze", floats(2, 3), ints(0, 1))
    for axes in axes_of(4, 2):
        run(axes)
    run = compiled_once("Squeeze", floats(1, 3, 1, 2, 1), ints(0, 2))
    for axes in (ints(0, 2), ints(-1, 0), ints(4, -3)):
        run(axes)


def test_the_only_axis_that_can_be_squeezed_leaves_the_shape_fixed():
    model, _ = one_node("Squeeze", floats(3, 1, 2), ints(1))
    assert strop.compile(model, threads=1).get_outputs()[0].shape == [3, 2]


def test_a_slice_takes_any_axes():
    run = compiled_once("Slice", X, ints(0, 0), ints(1, 1), ints(0, 1))
    for axes in axes_of(3, 2):
        run(ints(1, -2), ints(1000, -1), axes)


def test_constant_pads_go_with_any_axes():
    run = compiled_once("Pad", X, [1, 0, 2, -1], 7.0, ints(0, 1))
    for axes in axes_of(3, 2):
        run(axes)


@pytest.mark.parametrize(
    ("op", "operands", "bad"),
    [
        ("ReduceSum", (X, ints(0, 1)), [ints(0, 3), ints(-4, 0), ints(1, 1), ints(0, -3), ints(1 << 62, 0)]),
        ("Squeeze", (floats(1, 3, 1), ints(0)), [ints(1), ints(3)]),
        ("Slice", (X, [0, 0], [1, 1], ints(0, 1)), [ints(0, 3), ints(2, -1), ints(-(1 << 63), 0)]),
    ],
)
def test_bad_axes_name_the_node_and_leave_the_model_usable(op, operands, bad):
    model, feeds = one_node(op, *operands)
    compiled = strop.compile(model, threads=1)
    for axes in bad:
        with pytest.raises(strop.InputError, match=rf"node 'n' \({op}\): its axes are not valid"):
            compiled.run(None, feeds | {list(feeds)[-1]: axes})
    assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))


def test_too_many_choices_of_axes_are_refused():
    model, _ = one_node("ReduceSum", floats(*[2] * 12), ints(*range(6)))
    with pytest.raises(strop.UnsupportedError, match="6 of 12 axes that a run chooses"):
        read_model(model)


@pytest.mark.system
def test_axes_and_sizes_may_both_be_open():
    nodes = [
        helper.make_node("Squeeze", ["x", "dropped"], ["matrix"]),
        helper.make_node("ReduceMean", ["matrix", "axes"], ["mean"]),
        helper.make_node("Sub", ["matrix", "mean"], ["y"]),
    ]
    model = make_model(nodes, {"x": ("a", "b", "c"), "dropped": ints(0), "axes": ints(0)}, opset=18)
    compiled = strop.compile(model, threads=1)
    for shape, dropped, axis in [((1, 5, 3), 0, 1), ((4, 1, 1), -2, 0), ((2, 17, 1), 2, -1)]:
        feeds = {"x": floats(*shape), "dropped": ints(dropped), "axes": ints(axis)}
        assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))
    with pytest.raises(strop.StropError, match="Squeeze"):
        compiled.run(None, feeds | {"dropped": ints(0)})


@pytest.mark.system
def test_a_fourier_transform_takes_any_length_and_axis():
    x = floats(2, 5, 6, 1)
    model, feeds = one_node("DFT", x, np.array(4), np.array(1), opset=20)
    compiled = strop.compile(model, threads=1)
    for length, axis in [(4, 1), (9, -2), (2, 0)]:
        want = np.fft.fft(x, length, axis)
        got = compiled.run(None, feeds | {"in1": np.array(length), "in2": np.array(axis)})
        assert_same(got, [np.concatenate([want.real, want.imag], -1).astype("float32")])


@pytest.mark.system
@pytest.mark.parametrize("parts", [1, 2])
def test_a_short_time_transform_takes_any_step(parts):
    x = floats(2, 40, parts)
    window = floats(8)
    model, feeds = one_node("STFT", x, np.array(1), window, onesided=0)
    compiled = strop.compile(model, threads=1)
    signal = x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0]
    for step in (1, 3, 8, 100):
        want = np.fft.fft(np.lib.stride_tricks.sliding_window_view(signal, 8, 1)[:, ::step] * window)
        got = compiled.run(None, feeds | {"in1": np.array(step)})
        assert_same(got, [np.stack([want.real, want.imag], -1).astype("float32")])
    with pytest.raises(strop.StropError, match="frame_step"):
        compiled.run(None, feeds | {"in1": np.array(0)})


@pytest.mark.system
def test_blocks_fold_into_any_image():
    run = compiled_once("Col2Im", floats(1, 12, 6), ints(3, 4), ints(2, 2))
    for image, block in [((3, 4), (2, 2)), ((4, 3), (2, 2)), ((2, 5), (1, 3)), ((2, 8), (2, 3))]:
        run(ints(*image), ints(*block))


@pytest.mark.system
def test_a_guess_at_which_a_window_does_not_fit_refuses_nothing():
    compiled_once("Col2Im", floats(1, 4, 5), ints(41, 45), ints(2, 2), dilations=[40, 40])()
