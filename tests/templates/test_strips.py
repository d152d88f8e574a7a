"""Layers that run together on strips, against ONNX Runtime running them apart."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE
from draws import draws
from frontends.support import make_model, run_onnxruntime
from graph.models import Net, to_kernels
from networks import QUICK
from templates import cases, reference
from templates.with_strips import compiled_with

import strop
from strop.compiler import plan
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model
from strop.graph.courses import Course
from strop.ir.loops import ceil_div
from strop.templates.cpu.strips import Strips
from strop.tuning import check
from strop.tuning.budget import TimeBudget

pytestmark = pytest.mark.system

LEAST_BYTES = 384 << 10  # of a tensor that is worth keeping in strips
LEAST_WIDTH_BEFORE_A_WINDOW = 27  # a window of 5 with a stride of 2 leaves the 12 pixels that a row needs


def window(draw, net, x, channels):
    kernel, strides = [draw.choice((1, 2, 3, 3, 5)) for _ in "hw"], [draw.choice((1, 2, 3)), draw.choice((1, 2))]
    pads = [draw.randrange(size) for size in kernel * 2]
    match draw.randrange(4):
        case 0:
            return net.MaxPool(x, kernel_shape=kernel, strides=strides, pads=pads, ceil_mode=draw.randrange(2))
        case 1:
            return net.AveragePool(x, kernel_shape=kernel, strides=strides)
    depth, dilations = draw.choice((1, 2)), [draw.choice((1, 2)), 1]
    weights = net.noise(channels, depth, *kernel) / 3
    return net.Conv(
        x, weights, net.noise(channels), group=channels // depth, strides=strides, pads=pads, dilations=dilations
    )


def layers_to_join(draw, net):
    """Return a model's outputs, and how many of its kernels at least are in joints."""
    images, channels, wide = draw.randint(1, 2), draw.choice(cases.COUNTS[2:12]), 2 * draw.choice(cases.COUNTS[2:12])
    is_gated = draw.random() < 0.4
    narrowest = min(channels, wide) if is_gated else wide  # of the tensors that lie between the layers
    width = draw.randint(LEAST_WIDTH_BEFORE_A_WINDOW, 48)
    rows = ceil_div(LEAST_BYTES, 4 * images * narrowest * width) + draw.randint(0, 9)  # just enough to be joined
    shape = (images, channels, max(rows, 9), width)
    x = y = net.conv(net.input(images, 3, *shape[2:]), 3, channels)
    if is_gated:
        y = net.Mul(net.Sigmoid(net.GlobalAveragePool(x)), x)
    y = net.Relu(net.conv(y, channels, wide, 1))
    if is_sliding := draw.random() < 0.8:
        y = window(draw, net, y, wide)
    y = net.conv(net.Tanh(y), wide, min(channels, wide), 1)
    outputs = net.GlobalMaxPool(x), net.MaxPool(y, kernel_shape=[1, 1], pads=[0] * 4, strides=[1, 1]), y
    return outputs, 2 + is_sliding * (not is_gated)


def check_strips(draw, model, graph, target, requests):
    graph, threads = graph.joined(graph.joint_variants()), draw.randint(1, 3)
    strips = Strips(draw.choice((1, 2, 4, 64)), draw.choice((1, 2, 4, 8)))
    compiled = compiled_with(strips, graph, target, threads)
    for feeds in requests:
        for got, want in zip(compiled.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
            assert reference.error(got, want) < 2e-5


@draws(15)
def test_any_strips_compute_their_layers(seed):
    draw, net, target = Random(seed), Net(seed), RUNNABLE[seed % len(RUNNABLE)]
    outputs, joined = layers_to_join(draw, net)
    model = net.model(*outputs)
    graph = to_kernels(read_model(model))
    assert sum(joint.count for joint in graph.joints) >= joined
    check_strips(draw, model, graph, target, [net.feeds])


@draws(6)
def test_strips_are_built_once_for_every_size(seed):
    draw, net, target = Random(f"open {seed}"), Net(seed), RUNNABLE[seed % len(RUNNABLE)]
    outputs, joined = layers_to_join(draw, net)
    (name,) = net.feeds
    model = make_model(net.nodes, {name: ["images", 3, "height", "width"]}, net.constants, outputs)
    graph = replace(to_kernels(read_model(model, Binding(is_open=True))), expected=(Course((1, 40, 40)),))
    assert sum(joint.count for joint in graph.joints) >= joined
    shapes = [(1, 3, 9, 5), *((draw.randint(1, 3), 3, draw.randint(9, 70), draw.randint(5, 40)) for _ in range(3))]
    check_strips(draw, model, graph, target, [{name: net.noise(*shape)} for shape in shapes])


def test_layers_in_strips_keep_their_precision(monkeypatch):
    monkeypatch.setattr(plan, "_gains_untuned", lambda _: True)
    net = Net(4)
    # Whole vectors of channels, since a layer with few of them may be faster in float32.
    x = net.conv(net.input(1, 3, 48, 48), 3, 32)
    wide = net.Relu(net.conv(x, 32, 64, 1, name="widen"))
    model = net.model(net.GlobalMaxPool(net.conv(wide, 1, 64, 3, group=64)), net.GlobalMaxPool(x))
    pipeline = strop.Pipeline(precisions={"widen": "int16"})
    assert strop.explain(model, "widen", pipeline=pipeline).schedule.startswith("strips")
    got, _ = strop.compile(model, pipeline=pipeline).run(None, net.feeds)
    assert 1e-6 < reference.error(got, run_onnxruntime(model, net.feeds)[0]) < 1e-3


@pytest.mark.parametrize(
    ("channels", "wide", "rows", "width", "is_joined"),
    [
        (8, 64, 96, 16, True),  # 384 KiB lie between the layers
        (8, 64, 95, 16, False),
        (8, 64, 200, 12, True),  # a row of 12 pixels
        (8, 64, 200, 11, False),
        (181, 256, 32, 16, True),  # 192 KiB of weights and biases
        (182, 256, 32, 16, False),
    ],
)
def test_layers_are_joined_only_if_strips_can_gain(channels, wide, rows, width, is_joined):
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, rows, width), 3, channels))
    slid = net.conv(net.Relu(net.conv(x, channels, wide, 1)), 1, wide, 3, group=wide)
    graph = to_kernels(read_model(net.model(net.GlobalMaxPool(x), net.GlobalMaxPool(slid))))
    assert [joint.count for joint in graph.joints] == ([2] if is_joined else [])


@pytest.mark.parametrize("wins", [True, False])
def test_a_joint_is_tuned_and_used_only_if_it_wins_inside_the_model(db, monkeypatch, wins):
    monkeypatch.setattr(check, "_CLEAR_GAIN", 1e9 if wins else 0)
    monkeypatch.setattr(check, "_is_faster", lambda *_: True)
    monkeypatch.setattr(check, "clear_ratio", lambda *_: 1)
    monkeypatch.setattr(TimeBudget, "_check_needs", lambda *_, **__: (0, 600))  # it ends after 200 rounds
    net = Net()
    wide = net.Relu(net.conv(net.input(1, 8, 48, 48), 8, 48, 1))
    model = net.model(net.GlobalMaxPool(net.conv(wide, 1, 48, 3, group=48, name="slide")))
    strop.tune(model, trials=12, db=db, **QUICK)

    trials = [trial for trial in strop.Database(db).trials() if trial.schedule["template"] == "strips"]
    assert trials and all(trial.status == "ok" for trial in trials)
    templates = [kernel.schedule.split()[0] for kernel in strop.profile(model, time=0.01, db=db, threads=1).kernels]
    assert ("strips" in templates, "depthwise" in templates) == (wins, not wins)
    assert strop.explain(model, "slide", db=db, threads=1).schedule.startswith("strips" if wins else "depthwise")
    changes = strop.explain(model, db=db, threads=1).changed
    assert any(change.default.differences == ("2 kernels -> strips",) for change in changes) == wins
    assert strop.forecast(model, db=db, threads=1).current_s > 0
    if wins:
        strop.tune(model, trials=2, top=1, db=db, **QUICK)
        assert list(strop.Database(db).trials())[-1].schedule["template"] == "strips"
    strop.tune(model, trials=2, opt_level=2, db=db, **QUICK)
    assert strop.explain(model, "slide", db=db, threads=1).schedule.startswith("strips") == wins
    for level in (2, 3):
        (got,) = strop.compile(model, db=db, threads=1, strict=True, opt_level=level).run(None, net.feeds)
        np.testing.assert_allclose(got, run_onnxruntime(model, net.feeds)[0], atol=1e-4)


def test_a_deep_joint_that_ends_in_tanh_is_verified_and_not_skipped_as_tuned(db):
    net = Net()
    wide = net.Relu(net.conv(net.Relu(net.conv(net.input(1, 64, 28, 28), 64, 256, 1)), 1, 256, 5, group=256))
    model = net.model(net.GlobalMaxPool(net.Tanh(net.conv(wide, 256, 64, 1))))
    strop.tune(model, trials=1, ops="chain", skip_tuned=True, db=db, **QUICK)
    assert [(trial.schedule["template"], trial.status) for trial in strop.Database(db).trials()] == [("strips", "ok")]
