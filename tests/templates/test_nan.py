"""Maxima and minima keep a NaN, whichever template computes them."""

from random import Random

import numpy as np
import pytest
from codegen import harness
from gpu import harness as gpu_harness
from templates import cases

from strop import ops
from strop.codegen.space import Space
from strop.graph.task import Task, Variant
from strop.ir.tensor import TensorType
from strop.ops.reduction import ArgExtreme
from strop.templates import Workload
from strop.templates.auto import Auto
from strop.templates.cpu.sliding import Pooling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def with_nans(seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((2, 19, 7, 9), "float32")
    x[random.random(x.shape) < 0.05] = np.nan
    return x


def pooled(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))


X, Y = with_nans(0), with_nans(1)
CASES = {
    "max pool": (ops.MaxPool((2, 2), (1, 1), (1, 1, 1, 1), (3, 3)), [X], pooled(X)),
    "reduce max": (ops.Reduce("max", (1,)), [X], X.max(1, keepdims=True)),
    "reduce min": (ops.Reduce("min", (3,)), [X], X.min(3, keepdims=True)),
    "arg max": (ArgExtreme("max", 1), [X], X.argmax(1, keepdims=True)),
    "max": (ops.Elementwise("max"), [X, Y], np.maximum(X, Y)),
    "min": (ops.Elementwise("min"), [X, Y], np.minimum(X, Y)),
    "relu": (ops.Elementwise("relu"), [X], np.maximum(X, 0)),
}


def check(name, target, run_kernel, template=None, seed=0):
    """In a random layout, with a random schedule."""
    op, arrays, expected = CASES[name]
    draw = Random(f"{name} {target.name} {seed}")
    task = Task(op, tuple(TensorType(x.shape) for x in arrays))
    *inputs, output = (cases.operand(draw, x, broadcasts=False) for x in (*task.inputs, task.output))
    workload = Workload(Variant(task, tuple(inputs), output), target)
    space = Space(workload, choices={template: template.choices(workload)}) if template else Space(workload)
    got = run_kernel(workload.variant, space.draw(draw), target, arrays)
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_automatic_schedules(name):
    check(name, harness.NATIVE, harness.run_kernel, Auto)


@pytest.mark.parametrize("target", harness.RUNNABLE, ids=lambda target: target.name)
def test_the_pooling_template(target):
    check("max pool", target, harness.run_kernel, Pooling)


@pytest.mark.system
@gpu_harness.each_api
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", range(2))
def test_gpus(api, name, seed):
    check(name, gpu_harness.target_for(api), gpu_harness.run_kernel, seed=seed)
