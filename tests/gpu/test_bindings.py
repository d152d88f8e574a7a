"""WebGPU's rule that no writable binding overlaps another. wgpu does not enforce it, so these tests do."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path
from random import Random

import pytest
from draws import draws
from frontends.support import run_onnxruntime
from gpu.harness import target_for
from graph.models import Net, random_net
from networks import convolutions, error_against_onnxruntime
from templates import reference

import strop
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.gpu.drivers.bindings import Separator
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.space import default_schedule
from strop.compiler.driver import compile_plan
from strop.compiler.options import Options
from strop.compiler.plan import Plan
from strop.compiler.prepare import prepare
from strop.runtime import Model

pytestmark = pytest.mark.system

RELEASED = Path(__file__).parents[1] / "data" / "formats" / "v2" / "wgsl.strop"


@pytest.fixture(autouse=True)
def strict_device(monkeypatch):
    """A device that asks for the coarsest alignment, and enforces the rule. Every storage binding is writable."""
    driver = driver_of(target_for("vulkan"))
    create_bind_group = driver.device.create_bind_group

    def checked(layout, entries):
        ranges = [entry["resource"] for entry in entries if "offset" in entry["resource"]]
        assert all(x["offset"] % 256 == 0 for x in ranges)
        for a, b in combinations(ranges, 2):
            are_apart = a["offset"] + a["size"] <= b["offset"] or b["offset"] + b["size"] <= a["offset"]
            assert a["buffer"] is not b["buffer"] or are_apart, "two writable bindings alias"
        return create_bind_group(layout=layout, entries=entries)

    monkeypatch.setattr(driver, "alignment", 256)
    monkeypatch.setattr(driver.device, "create_bind_group", checked)


@pytest.fixture
def copies(monkeypatch):
    """For each dispatch that needs any, the names of the copies and of the kernel, in order."""
    found, separated = [], Separator.separated

    def recorded(self, dispatch):
        dispatches = separated(self, dispatch)
        if len(dispatches) > 1:
            found.append(["copy" if x.stage.launch.name == "copy" else "kernel" for x in dispatches])
        return dispatches

    monkeypatch.setattr(Separator, "separated", recorded)
    return found


@pytest.fixture
def released_layout(monkeypatch):
    """Version 2 files may have their tensors on any multiple of 64 bytes."""
    monkeypatch.setattr(GpuBackEnd, "alignment", 64)


def assert_right(net, *outputs):
    model = net.model(*outputs)
    compiled = strop.compile(model, target="vulkan")
    for got, want in zip(compiled.run(None, net.feeds), run_onnxruntime(model, net.feeds), strict=True):
        assert reference.error(got.astype(float), want.astype(float)) < 1e-4


def test_a_released_file_runs():
    assert error_against_onnxruntime(strop.load(RELEASED), convolutions((8, 3), (4, 1))) < 1e-5


def test_neighbours_in_a_new_program_need_no_copy(copies):
    net = Net()
    assert_right(net, net.conv(net.conv(net.conv(net.input(1, 3, 5, 5), 3, 7), 7, 5), 5, 3))
    assert copies == []


def test_neighbours_in_a_released_layout_are_kept_apart(released_layout, copies):
    net = Net()
    assert_right(net, net.conv(net.conv(net.conv(net.input(1, 3, 5, 5), 3, 7), 7, 5), 5, 3))
    assert copies


def test_scratch_beside_the_output_is_copied_back(released_layout, copies):
    net = Net()
    deep = net.MatMul(net.input(1, 2000), net.noise(2000, 3))
    model = net.model(net.MatMul(deep, net.noise(3, 3)))
    options = Options(target_for("vulkan"), 1)
    prepared = prepare(model, options)
    # The partial sums of a split product pass through scratch, from one stage to the next.
    split = {w.variant: replace(default_schedule(w), stage=8, split=2) for w in options.workloads(prepared.graph)}
    program = compile_plan(prepared, Plan({}, prepared.graph, split), options)
    assert error_against_onnxruntime(Model(program, 1), model, net.feeds) < 1e-5
    assert any(names[-1] == "copy" for names in copies)


def test_a_tensor_that_is_read_twice(copies):
    net = Net()
    x = net.input(9, 9)
    assert_right(net, net.MatMul(x, net.Transpose(x)))
    assert copies


def test_a_kernel_that_reads_one_part_of_a_concatenation_and_writes_another(copies):
    net = Net()
    first = net.conv(net.input(1, 3, 5, 5), 3, 7)
    assert_right(net, net.conv(net.Concat(first, net.conv(first, 7, 5), axis=1), 12, 3))
    assert copies


@draws(3)
def test_any_model_in_a_released_layout(released_layout, seed):
    net, outputs = random_net(Random(seed))
    assert_right(net, *outputs)
