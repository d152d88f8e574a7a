"""Channels-last, planar and blocked: in the templates, across graphs, and in task files."""

import json
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_kernel
from draws import draws
from frontends.support import run_onnxruntime
from graph import models
from templates import cases, reference

from strop.codegen.guarded import GuardedTensor
from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.link import link
from strop.errors import InputError
from strop.frontends.onnx import read_model
from strop.frontends.task_file import read_task_file, to_text
from strop.graph.catalog import Catalog, ModelTraits
from strop.graph.chains import find_joints
from strop.graph.describe import layout_name
from strop.graph.fusion import fuse
from strop.graph.graph import Node
from strop.graph.layout.blocks import blocked
from strop.graph.layout.model import lay_out
from strop.graph.layout.sites import sites
from strop.graph.passes.constants import fold_constants
from strop.ir.tensor import TensorType, compute, placeholder
from strop.ops.custom import Custom
from strop.ops.definition import encode
from strop.runtime.model import Model
from strop.templates import Workload
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.rows import Rows
from strop.templates.cpu.sliding import DepthwiseConv, Pooling
from strop.templates.cpu.strassen import Strassen
from strop.templates.cpu.winograd import Winograd

LAYOUTS = ("channels_last", "planar", "blocked")


def laid_out(net, outputs, choose):
    """`choose` gives the layout of each site, from its number."""
    graph = fold_constants(read_model(net.model(*outputs))).without_dead_nodes()
    groups = fuse(graph)
    layouts = {name: choose(number) for number, name in enumerate(sites(groups))}
    kernels = lay_out(graph, groups, layouts=layouts)
    assert layouts.keys() <= {kernel.name for kernel in kernels.kernels}
    return kernels


def check(net, outputs, graph):
    plan = {variant: default_schedule(Workload(variant, NATIVE)) for variant in graph.variants()}
    built = {variant: build(variant, schedule, NATIVE) for variant, schedule in plan.items()}
    model = Model(link(graph, plan, built, NATIVE, 1), 1)
    model.run(None, {name: x * np.float32("nan") for name, x in net.feeds.items()})  # poisons the arena
    for got, want in zip(model.run(None, net.feeds), run_onnxruntime(net.model(*outputs), net.feeds), strict=True):
        assert reference.error(got.astype(float), want.astype(float)) < 1e-4


def outline(graph):
    return [f"{kernel.variant.task.op.kind} {layout_name(kernel.variant.output)}" for kernel in graph.kernels]


@draws(8)
@pytest.mark.parametrize("template", [DirectConv, Winograd, DepthwiseConv, Pooling], ids=lambda t: t.template)
def test_any_schedule_computes_a_blocked_variant(template, seed):
    draw, target = Random(f"blocked {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.blocked_variant(draw, template)
    schedule, inputs = cases.schedule(draw, template, variant, target), cases.arrays(draw, variant)
    print(variant, schedule, target, sep="\n")
    results, workload = cases.expected(variant, inputs), Workload(variant, target)
    got = run_kernel(variant, schedule, target, inputs, threads=draw.randint(1, 3))
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    assert reference.error(got, results[-1]) < max(10 * schedule.error(workload), 1e-5) * max(largest) / largest[-1]
    assert 0 < schedule.estimate(workload) < np.inf


@pytest.mark.parametrize("template", [TiledMatMul, Strassen, BlockedAttention, Rows], ids=lambda t: t.template)
def test_other_templates_decline_a_blocked_operand(template):
    variant = cases.variant(Random(0), template)
    assert not template.applies(replace(variant, inputs=(*variant.inputs, blocked(TensorType((1, 32, 2, 2))))))


def wide_net(draw):
    """Like `random_net`, with channels that are mostly whole blocks."""
    net, shapes = models.Net(draw.getrandbits(32)), {}
    shape = (draw.choice((1, 2)), draw.choice((3, 32, 48)), draw.randint(1, 6), draw.randint(2, 6))
    shapes[x := net.input(*shape)] = shape
    for _ in range(draw.randint(4, 9)):
        n, c, h, w = shapes[x]
        match draw.randrange(9):
            case 0 | 1 | 2:
                filters = draw.choice((8, 16, 24, 32, 32, 48, 48))
                groups = 2 if c % 2 == 0 and draw.random() < 0.2 else 1
                name, shape = net.conv(x, c // groups, filters, draw.choice((1, 3)), group=groups), (n, filters, h, w)
            case 3:
                parts = [x, *draw.choices([v for v, s in shapes.items() if (s[0], *s[2:]) == (n, h, w)], k=2)]
                parts = draw.sample(parts, draw.randint(2, 3))
                name, shape = net.Concat(*parts, axis=1), (n, sum(shapes[part][1] for part in parts), h, w)
            case 4:
                start = draw.choice([at for at in (0, 8, 16, 16) if at < c])
                end = min(start + draw.choice((16, 32, 32)), c)
                name, shape = net.Slice(x, [start], [end], [1]), (n, end - start, h, w)
            case _:
                add = draw.choice((models._elementwise, models._elementwise, models._layer, models.random_movement))
                name, shape = add(draw, net, x, shapes)
        shapes[name] = tuple(shape)
        small = [v for v, s in shapes.items() if np.prod(s) < 12000 and s[1] < 200]
        x = draw.choice(small if draw.random() < 0.2 else small[-1:])
    return net, list(dict.fromkeys([name, *draw.sample(list(shapes), draw.randint(0, 2))]))


@draws(12)
def test_any_choice_of_layouts_gives_the_same_answers(seed):
    draw = Random(f"layouts {seed}")
    net, outputs = wide_net(draw)
    graph = laid_out(net, outputs, lambda _: draw.choice((*LAYOUTS, *["blocked"] * 3 * (seed % 3))))
    for kernel in graph.kernels:
        assert all(
            place.storage.role == "activation" for place in (*kernel.inputs, kernel.output) if place.operand.block
        )
    check(net, outputs, graph)


def test_a_blocked_network_needs_no_copies():
    net = models.Net()
    stem = net.Relu(net.conv(net.input(1, 3, 6, 6), 3, 32))
    residual = net.Add(net.conv(net.conv(stem, 32, 48, 1), 48, 32, 1), stem)
    both = net.Concat(net.conv(residual, 32, 16, 1), net.conv(residual, 1, 32, group=32), axis=1)
    pooled = net.MaxPool(net.Slice(both, [16], [48], [1]), kernel_shape=[2, 2])
    outputs = [net.conv(pooled, 32, 32, 1), net.conv(both, 48, 5, 1)]
    graph = laid_out(net, outputs, lambda _: "blocked")
    assert Counter(kernel.variant.task.op.kind for kernel in graph.kernels) == {"conv": 7, "max_pool": 1}
    assert sum(bool(kernel.variant.output.block) for kernel in graph.kernels) == 5
    check(net, outputs, graph)


def test_readers_share_a_conversion():
    net = models.Net()
    x = net.conv(net.input(1, 3, 5, 5), 3, 32)
    outputs = [net.Mul(net.conv(x, 32, 4), net.conv(x, 32, 4))]
    graph = laid_out(net, outputs, lambda number: "planar" if number else "blocked")
    assert outline(graph) == ["conv channel-blocked", "elementwise row-major", "conv row-major", "conv row-major"]


def test_a_planar_network_concatenates_in_place():
    net = models.Net()
    x = net.input(1, 2, 5, 5)
    both = net.Concat(net.conv(x, 2, 4), net.conv(x, 2, 8), axis=1)
    outputs = [net.conv(net.conv(both, 12, 8), 8, 1)]
    graph = laid_out(net, outputs, lambda _: "planar")
    assert outline(graph) == ["conv row-major"] * 4
    check(net, outputs, graph)


@pytest.mark.parametrize("own", [None, *LAYOUTS])
@pytest.mark.parametrize("upstream", LAYOUTS)
def test_a_custom_operator_reads_what_its_producer_wrote(upstream, own):
    net = models.Net()
    graph = read_model(net.model(net.Relu(net.MaxPool(net.input(1, 32, 4, 4), kernel_shape=[2, 2]))))
    pool, relu = graph.nodes
    x = placeholder(pool.shape)
    custom = Node.of(Custom("square", encode([x], compute(x.shape, lambda i: x[i] * x[i]))), [pool], ["square"])
    last = Node.of(pool.op, [custom], relu.origins)
    graph = replace(graph, nodes=(pool, custom, last), outputs={"y": last})
    groups = fuse(graph)
    assert list(sites(groups))[1] == "square"
    layouts = {pool.origins[0]: upstream} | ({"square": own} if own else {})
    kernels = {kernel.name: kernel for kernel in lay_out(graph, groups, layouts=layouts).kernels}
    producer, square = kernels[pool.origins[0]], kernels["square"]
    names = dict(zip(LAYOUTS, ("channels-last", "row-major", "channel-blocked")))
    assert square.inputs == (producer.output,)
    assert layout_name(square.variant.inputs[0]) == names[upstream]
    assert layout_name(square.variant.output) == names[own or upstream]
    assert str(square.variant.task) == "square 1x32x3x3"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_channels_last_kernels_join_in_strips(layout):
    net = models.Net()
    x = net.conv(net.conv(net.conv(net.input(1, 3, 64, 64), 3, 32), 32, 96, 1), 1, 96, group=96)
    graph = laid_out(net, [net.conv(net.conv(x, 96, 32, 1), 32, 3)], lambda _: layout)
    assert bool(list(find_joints(graph))) == (layout == "channels_last")


@draws(10)
def test_blocked_variants_survive_a_task_file(seed, tmp_path):
    catalog = Catalog()
    catalog.add(cases.blocked_variant(Random(seed), DirectConv), [], ModelTraits())
    (path := tmp_path / "tasks.json").write_text(to_text(catalog))
    assert '"layout": "blocked"' in path.read_text()
    assert list(read_task_file(path).entries) == list(catalog.entries)


def test_a_task_file_cannot_block_a_part_of_a_block(tmp_path):
    variant = {"inputs": [{"layout": "blocked"}], "output": {}}
    entry = {"op": "max_pool", "inputs": ["1x24x4x4"], "kernel": 2, "variants": [variant]}
    (path := tmp_path / "tasks.json").write_text(json.dumps(entry))
    with pytest.raises(InputError, match="channels can be blocked"):
        read_task_file(path)


def test_a_guarded_tensor_holds_its_values_in_blocks():
    values = np.arange(2 * 32 * 3, dtype="float32").reshape(2, 32, 3)
    operand = blocked(TensorType(values.shape))
    tensor = GuardedTensor(operand)
    tensor.write(values)
    assert operand.reach == (0, operand.type.nbytes)
    assert tensor.bytes.view("float32").tolist() == values.reshape(2, 2, 16, 3).swapaxes(2, 3).ravel().tolist()
    assert tensor.read().tolist() == values.tolist()
    assert not tensor.is_overrun()
