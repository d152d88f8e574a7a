"""A depthwise convolution of bytes sums each channel of its output, for a mean that follows it."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE
from draws import draws
from frontends.support import make_model
from graph.models import to_kernels
from msgspec import structs
from templates.test_integer_strips import Layers
from templates.test_ranges import fault_of

import strop
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.frontends.onnx import read_model
from strop.graph import chains
from strop.templates import Workload
from strop.templates.cpu.strips import Strips


def squeezed(layers, x, channels, strides=(1, 1)):
    """Return a depthwise convolution's result times its means, and those means."""
    net = layers.net
    x = layers.conv(layers.rounded(x), 3, channels)
    x = layers.conv(x, channels, channels, (3, 3), group=channels, pads=[1] * 4, strides=strides)
    means = net.GlobalAveragePool(x)
    return layers.rounded(net.Mul(x, layers.rounded(means))), means


def drawn_kernels(seed, shape, channels):
    layers = Layers(seed)
    outputs = squeezed(layers, layers.net.input(*shape), channels, (1, layers.draw.choice((1, 2))))
    return to_kernels(read_model(layers.net.model(*outputs)))


def summing(graph):
    (variant,) = (kernel.variant for kernel in graph.kernels if kernel.variant.output.header)
    return variant


def test_the_mean_reads_only_the_totals_and_the_oracle_checks_them():
    graph = drawn_kernels(0, (1, 3, 5, 6), 8)
    kinds = [kernel.variant.task.op.kind for kernel in graph.kernels]
    assert "centred_totals" in kinds and "integer_sum" not in kinds
    variant = summing(graph)
    schedule = default_schedule(Workload(variant, NATIVE))
    plain = replace(variant, output=structs.replace(variant.output, header=False))
    assert fault_of(variant, schedule, build(variant, schedule, NATIVE)) == ""
    assert "8 of the 8 totals" in fault_of(variant, schedule, build(plain, schedule, NATIVE))


@pytest.mark.system
@draws(6)
def test_any_schedule_sums_what_it_stores(seed):
    draw, target = Random(seed), RUNNABLE[seed % len(RUNNABLE)]
    if draw.random() < 0.3:
        target = replace(target, extensions=frozenset())
    shape = (draw.randint(1, 2), 3, draw.randint(1, 40), draw.choice((1, 7, 30, 75, 270)))
    variant = summing(drawn_kernels(seed, shape, draw.choice((3, 8, 19, 48, 150, 270))))
    template = draw.choice(("depthwise", "depthwise", "depthwise", "direct"))
    schedule = Space(Workload(variant, target)).of_template(template).draw(draw)
    assert not fault_of(variant, schedule, build(variant, schedule, target), target)


@pytest.mark.system
@draws(1)
def test_strips_sum_what_they_store(seed, monkeypatch):
    monkeypatch.setattr(chains, "_LEAST_BYTES", 1)
    draw = Random(seed)
    (joint, *_) = drawn_kernels(seed, (2, 3, draw.randint(3, 20), draw.choice((30, 600))), 40).joints
    variant, strips = joint.kernel.variant, Strips(draw.choice((1, 2)), draw.choice((2, 8)))
    assert variant.output.header
    assert not fault_of(variant, strips, build(variant, strips, NATIVE))


@pytest.mark.system
def test_open_sizes_give_the_same_means_as_a_pass_of_its_own(db):
    layers = Layers()
    net = layers.net
    outputs = squeezed(layers, name := net.input(1, 3, 1, 1), 19)
    model = make_model(net.nodes, {name: ["images", 3, "height", "width"]}, net.constants, outputs)
    fused = strop.compile(model, db=db, threads=2)
    apart = strop.compile(model, db=db, threads=2, pipeline=strop.Pipeline(disabled=["fuse_means"]))
    for shape in [(1, 3, 1, 1), (3, 3, 37, 83), (2, 3, 5, 7), (0, 3, 4, 4)]:
        feeds = {name: net.noise(*shape)}
        for got, want in zip(fused.run(None, feeds), apart.run(None, feeds), strict=True):
            np.testing.assert_array_equal(got, want)
