"""A gate and its 1x1 convolution as one product, against ONNX Runtime running them apart."""

from dataclasses import replace
from random import Random

import pytest
from codegen.harness import RUNNABLE
from draws import draws
from frontends.support import make_model, run_onnxruntime
from graph.models import Net, to_kernels
from networks import QUICK
from templates import reference
from templates.with_strips import compiled_with

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model
from strop.graph.courses import Course
from strop.templates import Workload
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.paired import PairedProduct


def excited(net, shape, filters, is_gate_first=False):
    """Return the outputs of a squeeze-and-excite and its projection, which is called "project"."""
    channels = shape[1]
    x = net.conv(net.input(shape[0], 3, *shape[2:]), 3, channels, 1)
    gate = net.Sigmoid(net.GlobalAveragePool(x))
    gated = net.Mul(gate, x) if is_gate_first else net.Mul(x, gate)
    y = net.Relu(net.conv(gated, channels, filters, 1, name="project"))
    return [net.MaxPool(y, kernel_shape=[1, 1])]


@draws(2)
@pytest.mark.parametrize("template", [DirectConv, PairedProduct], ids=lambda t: t.template)
def test_any_schedule_applies_the_gate(template, seed):
    draw, net, target = Random(f"{template.template} {seed}"), Net(seed), RUNNABLE[seed % len(RUNNABLE)]
    images = 1 if template is DirectConv else draw.randint(1, 3)
    shape = (images, draw.choice((33, 34, 48, 70)), draw.randint(3, 9), draw.randint(3, 9))
    outputs = excited(net, shape, draw.choice((36, 40, 67)), is_gate_first=draw.random() < 0.5)
    (name,) = net.feeds
    if seed % 2:
        model = make_model(net.nodes, {name: [images, 3, "height", "width"]}, net.constants, outputs)
        graph = replace(to_kernels(read_model(model, Binding(is_open=True))), expected=(Course(shape[2:]),))
        requests = [net.feeds, {name: net.noise(images, 3, 1, 1)}]
    else:
        model, requests = net.model(*outputs), [net.feeds]
        graph = to_kernels(read_model(model))

    (joint,) = (x.kernel for x in graph.joints if x.kernel.name.endswith(":strips") and "project" in x.kernel.nodes)
    assert template.applies(joint.variant)
    sizes = tuple((joint.symbol_values(course.values), 1.0) for course in graph.expected if joint.symbols)
    choices = template.choices(Workload(joint.variant, target, threads=16, expected=sizes).usual)
    knobs = {knob: draw.choice((False, True) if knob == "halves" else values) for knob, values in choices.items()}
    compiled = compiled_with(template(**knobs), graph.joined([joint.variant]), target, draw.randint(1, 3))
    for feeds in requests:
        assert reference.error(compiled.run(None, feeds)[0], run_onnxruntime(model, feeds)[0]) < 2e-5


@pytest.mark.parametrize(("shape", "is_joined"), [((1, 96, 28, 28), True), ((2, 96, 28, 28), False)])
def test_an_untuned_model_puts_the_gate_of_a_single_image_into_the_weights(shape, is_joined):
    net = Net()
    model = net.model(*excited(net, shape, 24))
    explained = strop.explain(model, "project", threads=1)
    assert explained.schedule.startswith("direct")
    assert explained.name.endswith(":strips") == is_joined


@pytest.mark.system
def test_a_gated_convolution_is_verified_tuned_and_explained(db):
    net = Net()
    model = net.model(*excited(net, (1, 96, 14, 14), 48))
    for template in ("direct", "paired"):
        strop.tune(model, trials=2, ops="chain", template=template, db=db, **QUICK)
    trials = {(trial.schedule["template"], trial.status) for trial in strop.Database(db).trials()}
    assert trials >= {("direct", "ok"), ("paired", "ok")}
    assert {status for _, status in trials} == {"ok"}
    assert strop.explain(model, "project", db=db, threads=1).schedule
    assert strop.forecast(model, db=db, threads=1).current_s > 0
    (got,) = strop.compile(model, db=db, threads=1).run(None, net.feeds)
    assert reference.error(got, run_onnxruntime(model, net.feeds)[0]) < 2e-5
