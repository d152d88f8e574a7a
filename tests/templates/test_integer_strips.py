"""Quantised layers that run together on strips give the very integers that they give apart."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE
from draws import draws
from frontends.support import make_model, run_onnxruntime
from graph.models import Net, to_kernels
from networks import QUICK
from templates.with_strips import compiled_with

import strop
from strop.compiler import plan as planning
from strop.compiler.driver import plan_on_record
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model
from strop.graph import chains
from strop.graph.courses import Course
from strop.measure.work.oracle import Oracle
from strop.targets import resolve_target
from strop.templates.cpu.strips import Strips

TARGETS = [NATIVE, replace(NATIVE, extensions=NATIVE.extensions - {"amx-tile", "amx-int8"}), NATIVE]
TARGETS.append(replace(resolve_target(NATIVE.name), extensions=frozenset()))


class Layers:
    """Writes layers in QDQ form. Scales are powers of two, so that ONNX Runtime's floats are exact too."""

    def __init__(self, seed=0):
        self.net, self.draw, self.noise = Net(seed), Random(seed), np.random.default_rng(seed)

    def rounded(self, x):
        parameters = np.float32(1 / 32), np.uint8(self.draw.choice((0, self.draw.randint(60, 190), 128)))
        return self.net.DequantizeLinear(self.net.QuantizeLinear(x, *parameters), *parameters)

    def conv(self, x, channels, filters, kernel=(1, 1), **attributes):
        shape = (filters, channels // attributes.get("group", 1), *kernel)
        scale = np.float32(2.0 ** -(6 + round(np.log2(np.prod(shape[1:])) / 2)))
        weights = self.net.DequantizeLinear(self.noise.integers(-128, 128, shape, np.int8), scale, np.int8(0))
        bias = self.net.DequantizeLinear(self.noise.integers(-999, 999, filters, np.int32), scale / np.float32(32))
        return self.rounded(self.net.Conv(x, weights, bias, **attributes))

    def window(self, x, channels):
        draw = self.draw
        kernel, strides = [draw.choice((2, 3, 3, 5)) for _ in "hw"], [draw.choice((1, 1, 2, 3)), draw.choice((1, 2))]
        geometry = {"strides": strides, "pads": [draw.randrange(size) for size in kernel * 2]}
        if draw.random() < 0.3:
            return self.net.MaxPool(x, kernel_shape=kernel, **geometry)
        groups = draw.choice((channels, channels, channels // 4, 2))
        return self.conv(x, channels, channels, kernel, group=groups, dilations=[draw.choice((1, 2)), 1], **geometry)

    def block(self, x, channels):
        """Return the outputs of a gate or a residual, an expansion, a window and a projection."""
        net, wide = self.net, self.draw.choice((16, 24, 72))
        x = y = self.conv(self.rounded(x), 3, channels, (3, 3), pads=[1] * 4)
        summary = net.GlobalMaxPool(x)
        match self.draw.randrange(3):
            case 0:
                y = self.rounded(net.Mul(x, self.conv(self.rounded(summary), channels, channels)))
            case 1:
                y = self.rounded(net.Add(self.conv(x, channels, channels), x))
        y = self.conv(y, channels, wide)
        if self.draw.random() < 0.85:
            y = self.window(y, wide)
        y = self.conv(y, wide, self.draw.choice((9, 16)))
        return summary, net.GlobalMaxPool(y), y

    def pooled(self, x, channels, filters):
        """Return any convolution's result after a max or an average pool."""
        draw = self.draw
        kernel = [draw.choice((1, 2, 3, 3, 7)), draw.choice((2, 3))]
        geometry = {"strides": [draw.choice((1, 2, 3)), 1], "dilations": [draw.choice((1, 1, 2)), 1]}
        x = self.conv(x, channels, filters, kernel, pads=[draw.randint(0, size) for size in kernel * 2], **geometry)
        pool, side = draw.choice(((self.net.MaxPool, 3), (self.net.MaxPool, 2), (self.net.AveragePool, 2)))
        return self.rounded(pool(x, kernel_shape=[side] * 2, strides=[2, 2], pads=[draw.randint(0, 1)] * 4))

    def bottleneck(self, side, middle=lambda layers, x: x):
        x = self.conv(self.rounded(self.net.input(1, 3, side, side)), 3, 8, (3, 3), pads=[1] * 4)
        wide = middle(self, self.conv(x, 8, 64))
        return self.net.model(self.net.GlobalMaxPool(self.conv(wide, 64, 64, (3, 3), group=64, pads=[1] * 4)))


@pytest.fixture
def any_size_is_joined(monkeypatch):
    monkeypatch.setattr(chains, "_LEAST_BYTES", 1)


def check_strips(draw, model, graph, target, requests):
    assert any(joint.kernel.variant.task.multiplies_integers for joint in graph.joints)
    graph, threads = graph.joined(graph.joint_variants()), draw.randint(1, 3)
    strips = Strips(draw.choice((1, 2, 64)), draw.choice((2, 4, 4, 8, 14)))
    compiled = compiled_with(strips, graph, target, threads)
    for feeds in requests:
        for got, want in zip(compiled.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.system
@draws(4)
def test_any_strips_compute_their_layers_exactly(seed, any_size_is_joined):
    layers = Layers(seed)
    draw, net = layers.draw, layers.net
    x = net.input(draw.randint(1, 2), 3, draw.randint(9, 36), draw.randint(27, 40))
    model = net.model(*layers.block(x, draw.choice((8, 19, 32))))
    check_strips(draw, model, to_kernels(read_model(model)), TARGETS[seed % len(TARGETS)], [net.feeds])


@pytest.mark.system
@draws(1)
def test_strips_are_built_once_for_every_size(seed):
    layers = Layers(seed + 1000)
    draw, net = layers.draw, layers.net
    outputs = layers.block(name := net.input(1, 3, 1, 1), draw.choice((8, 19, 32)))
    model = make_model(net.nodes, {name: ["images", 3, "height", "width"]}, net.constants, outputs)
    graph = replace(to_kernels(read_model(model, Binding(is_open=True))), expected=(Course((1, 40, 40)),))
    shapes = [(1, 3, 9, 5), *((draw.randint(1, 3), 3, draw.randint(9, 50), draw.randint(5, 40)) for _ in range(3))]
    check_strips(draw, model, graph, TARGETS[seed % len(TARGETS)], [{name: net.noise(*shape)} for shape in shapes])


@pytest.mark.system
@draws(2)
def test_any_convolution_is_joined_with_its_pool(seed, any_size_is_joined):
    """The first reads planar rows, and the second channels-last ones. One draw in three has open sizes."""
    layers = Layers(seed + 2000)
    draw, net = layers.draw, layers.net
    shapes = [(draw.randint(1, 2), 3, draw.randint(130, 160), draw.randint(60, 70)) for _ in range(2)]
    channels = draw.choice((5, 16, 19))
    x = layers.pooled(layers.rounded(name := net.input(*shapes[0])), 3, channels)
    y = layers.pooled(x, channels, 24)
    outputs = net.GlobalMaxPool(y), y
    if seed % 3:
        model, requests = net.model(*outputs), [net.feeds]
        graph = to_kernels(read_model(model))
        assert [joint.count for joint in graph.joints] == [2, 2]
    else:
        model = make_model(net.nodes, {name: ["images", 3, "height", "width"]}, net.constants, outputs)
        graph = replace(to_kernels(read_model(model, Binding(is_open=True))), expected=(Course((1, 140, 64)),))
        requests = [{name: net.noise(*shape)} for shape in shapes]
    check_strips(draw, model, graph, TARGETS[seed % len(TARGETS)], requests)


def test_a_layer_that_is_only_approximate_is_not_joined(any_size_is_joined):
    def gated(layers, x):
        return layers.rounded(layers.net.Sigmoid(layers.net.Mul(x, layers.net.noise(64, 1, 1))))

    assert [joint.count for joint in to_kernels(read_model(Layers().bottleneck(16))).joints] == [2]
    assert not to_kernels(read_model(Layers().bottleneck(16, gated))).joints


def test_the_oracle_spreads_the_bytes_of_a_joint_and_notices_one_that_is_off(any_size_is_joined):
    (joint,) = to_kernels(read_model(Layers(1).bottleneck(16))).joints
    oracle = Oracle(joint.kernel.variant)
    right = joint.kernel.variant.task.op.evaluate(*(buffer.read() for buffer in oracle.inputs))
    assert len(np.unique(right)) > 100
    oracle.output.write(right)
    assert oracle.judge(1e-3) == (0, "")
    right[0, 5, 5, 5] ^= 1
    oracle.output.write(right)
    assert oracle.judge(1e-3)[1].startswith("1 of ")


@pytest.mark.system
@pytest.mark.parametrize(("side", "threads", "is_joined"), [(313, 1, False), (314, 1, True), (314, 2, False)])
def test_untuned_layers_are_joined_if_over_six_mebibytes_a_thread_lie_between(db, side, threads, is_joined):
    options = Options.of(threads=threads)
    plan = plan_on_record(prepare(Layers().bottleneck(side), options), options, db)
    assert [type(schedule) for schedule in plan.joints.values()] == [Strips] * is_joined


@pytest.mark.system
@pytest.mark.parametrize(("channels", "is_joined"), [(3, True), (32, False)])
def test_an_untuned_convolution_is_joined_with_its_pool_if_it_has_little_arithmetic(db, channels, is_joined):
    layers, options = Layers(), Options.of(threads=1)
    net = layers.net
    x = layers.conv(layers.rounded(net.input(1, channels, 320, 320)), channels, 64, (3, 3), pads=[1] * 4)
    model = net.model(net.GlobalMaxPool(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])))
    plan = plan_on_record(prepare(model, options), options, db)
    assert len(plan.graph.joints) == 1 and bool(plan.joints) == is_joined


@pytest.mark.system
@pytest.mark.parametrize(("sides", "is_joined"), [((400, 500), True), ((16, 500), False)])
def test_untuned_layers_of_open_size_are_joined_if_all_expected_sizes_are_large(db, sides, is_joined):
    model = Layers().bottleneck(16)
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "side"
    options = Options.of(threads=1, dims={"side": sides})
    options = replace(options, binding=replace(options.binding, is_open=True))
    assert bool(plan_on_record(prepare(model, options), options, db).joints) == is_joined


@pytest.mark.system
def test_a_joint_that_is_the_default_is_explained_tuned_and_verified(db, monkeypatch, any_size_is_joined):
    monkeypatch.setattr(planning, "_LARGE_LINK", 1)
    layers = Layers()
    model = layers.bottleneck(24)
    explanation = strop.explain(model, db=db, threads=1)
    assert explanation.templates["strips"] == (1, 1) and not explanation.changed
    strop.tune(model, trials=2, ops="chain", db=db, **QUICK)
    assert {(trial.schedule["template"], trial.status) for trial in strop.Database(db).trials()} == {("strips", "ok")}
    (got,) = strop.compile(model, db=db, threads=1).run(None, layers.net.feeds)
    np.testing.assert_array_equal(got, run_onnxruntime(model, layers.net.feeds)[0])
