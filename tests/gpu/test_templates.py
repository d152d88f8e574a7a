"""GPU templates on random shapes, strides, fused steps, schedules and devices, against plain NumPy."""

from dataclasses import dataclass
from random import Random

import numpy as np
import pytest
from codegen.harness import plain_variant
from draws import draws
from gpu.harness import assert_right, drawn_case, each_api, run_kernel, run_op, target_for
from templates import cases, reference
from templates.test_auto import few_results, looked_up, pairs, stencils, task_of, window

from strop import extend, ops
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.space import Space
from strop.graph.task import Operand, Task, Variant
from strop.ir.expr import apply
from strop.ir.tensor import TensorType, compute, reduce, scan
from strop.templates import Workload
from strop.templates.gpu.auto import GpuAuto

pytestmark = pytest.mark.system
each_template = pytest.mark.parametrize("template", GpuBackEnd.templates, ids=lambda template: template.template)
DEVICES = ({}, {"is_cpu": False, "vector_lanes": 1, "units": 132}, {"most_threads": 24, "local_bytes": 1024})


@draws(12)
@each_template
def test_any_schedule_is_right_in_wgsl(template, seed):
    target = target_for("vulkan", **DEVICES[seed % 3])
    variant, schedule, arrays = drawn_case(template, target, seed)
    assert_right(variant, schedule, target, arrays)


@draws(3)
@each_template
def test_any_schedule_is_right_in_opencl(template, seed):
    target = target_for("opencl", **DEVICES[seed % 3])
    variant, schedule, arrays = drawn_case(template, target, seed)
    assert_right(variant, schedule, target, arrays)


@dataclass(frozen=True)
class Recurrence(ops.Op):
    """Each step reads what other threads wrote in the one before."""

    kind = "recurrence"

    def define(self, x, w):
        def step(state, time):
            mixed = reduce("sum", state.shape, state.shape, lambda j, r: state[r] * w[*r, *j])
            return compute(state.shape, lambda j: apply("tanh", mixed[j] / width + x[time, *j]))

        steps, width = x.shape
        return scan(steps, compute((width,), lambda j: x[0, *j]), step)


def recurrence(draw):
    steps, width = draw.choice((1, 4, 9)), draw.choice((3, 70, 130))
    return Recurrence(), [(steps, width), (width, width)]


def hashed(draw):
    """Indices from data and from positions that pass through values beyond 32 bits."""
    count = draw.choice((5, 90))

    def define(table, keys):
        def element(i):
            key = extend.cast(keys[i] * 2.0**34, "int64")
            return (
                table[(i * 2654435761 - 9) // 4096 % 11, i % 3]
                + table[key, 0]
                + extend.cast(i * 2**31, "float32") / 2**31
            )

        return extend.compute((count,), element)

    return define, [(11, 3), (count,)]


def custom_case(kind, target, seed):
    draw = Random(f"{kind.__name__} {target.name} {seed}")
    define, shapes = kind(draw)
    task = Task(define, tuple(map(TensorType, shapes))) if isinstance(define, ops.Op) else task_of(define, shapes)
    inputs = [cases.operand(draw, x, broadcasts=False) for x in task.inputs]
    inputs[-1] = Operand(inputs[-1].shape, "float32", inputs[-1].strides, constant=draw.random() < 0.5)
    variant = Variant(task, tuple(inputs), cases.operand(draw, task.output, broadcasts=False))
    arrays = [np.random.default_rng(seed).standard_normal(x.shape, "float32") for x in inputs]
    return variant, Space(Workload(variant, target)).draw(draw), arrays


@draws(4)
@pytest.mark.parametrize("kind", [window, pairs, few_results, stencils, looked_up, hashed, recurrence])
def test_any_schedule_computes_a_custom_operator(kind, seed):
    target = target_for("vulkan" if seed % 4 else "opencl", **DEVICES[seed % 3])
    variant, schedule, arrays = custom_case(kind, target, seed)
    print(variant, schedule, target, sep="\n")
    assert reference.error(run_kernel(variant, schedule, target, arrays), variant.task.op.evaluate(*arrays)) < 1e-5


@each_api
def test_an_empty_sum_is_zero_and_an_empty_output_launches_nothing(api):
    assert run_op(api, ops.MatMul(), np.zeros((2, 0), "float32"), np.zeros((0, 3), "float32")).tolist() == [[0] * 3] * 2
    assert run_op(api, ops.Softmax((1,)), np.zeros((0, 5), "float32")).shape == (0, 5)


@each_api
@pytest.mark.parametrize(("shape", "axes"), [((1 << 22,), (0,)), ((1 << 19, 8), (0,))])
def test_long_sums_keep_their_small_terms(api, shape, axes):
    np.testing.assert_allclose(run_op(api, ops.Reduce("mean", axes), np.full(shape, 0.1, "float32")), 0.1, rtol=2e-5)


@each_api
def test_softmax_of_large_and_masked_values(api):
    x = np.float32([[1e30, 1e30, -1e30], [-np.inf, 200, -np.inf], [-1e4, -1e4, -np.inf]])
    np.testing.assert_allclose(run_op(api, ops.Softmax((1,)), x), [[0.5, 0.5, 0], [0, 1, 0], [0.5, 0.5, 0]], 3e-7)


def test_more_work_groups_than_webgpu_allows_along_an_axis():
    x = np.arange(70_001, dtype="float32")
    schedule = GpuAuto(team=1, store=False, vector=0, lanes=1, share=0, rows=1, threads=1, split=1)
    got = run_kernel(plain_variant(ops.Elementwise("neg"), x), schedule, target_for("vulkan"), [x])
    np.testing.assert_array_equal(got, -x)
