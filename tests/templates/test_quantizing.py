"""The `quantize` template rounds exactly as a true division does."""

from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, plain_variant, run_built
from draws import draws
from templates import cases

from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import Elementwise
from strop.templates.cpu.quantizing import Quantize


def quantized(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        return np.fmin(np.fmax(np.rint(x / scale) + np.float32(zero), limits.min), limits.max).astype(zero.dtype)


def around_ties(scale):
    """The floats nearest to each point at which the rounding changes, and some that saturate."""
    with np.errstate(all="ignore"):
        ties = np.arange(-130.5, 130, dtype="float32") * scale
    near = (ties.view("int32")[:, None] + np.arange(-2, 3, dtype="int32")).view("float32")
    return np.append(near, np.float32([0, 1e-44, 3e38, -3e38, np.inf, -np.inf, np.nan]))


@pytest.mark.parametrize("target", [NATIVE, pytest.param(RUNNABLE[-2], marks=pytest.mark.system)], ids=["new", "old"])
@draws(1)
def test_values_beside_a_tie_round_as_after_a_division(target, seed):
    noise = np.random.default_rng(seed)
    zero = np.array(128, "uint8")
    unusual = [0, -0.3, 1e-42, 3e-38, 2.0**-60, 2.0**60, 1e36, np.inf, np.nan, np.nextafter(np.float32(1), 0)]
    scales = np.float32([*unusual, *np.exp(noise.uniform(-12, 3, 20))])
    variant = plain_variant(Elementwise("quantize"), around_ties(scales[0]), scales[0], zero)
    built = build(variant, Quantize(1000, prefetch=True), target)
    for scale in scales:
        x = around_ties(scale)
        np.testing.assert_array_equal(run_built(variant, built, target, [x, scale, zero]), quantized(x, scale, zero))


@pytest.mark.system
@draws(8)
def test_any_layout_with_contiguous_lines_is_quantised(seed):
    draw, target = Random(seed), RUNNABLE[seed % len(RUNNABLE)]
    zero = np.array(draw.randrange(100), draw.choice(("uint8", "int8", "uint16", "int16")))
    while True:
        task = Task(
            Elementwise("quantize"), (TensorType(cases.any_shape(draw)), TensorType(()), TensorType((), zero.dtype))
        )
        inputs = (cases.operand(draw, task.inputs[0], broadcasts=False), *map(Operand.dense, task.inputs[1:]))
        variant = Variant(task, inputs, cases.operand(draw, task.output, broadcasts=False))
        if Quantize.applies(variant):
            break
    x = np.random.default_rng(seed).standard_normal(task.output.shape, "float32")
    scale = np.float32(0.01)
    built = build(variant, Quantize(draw.choice((50, 4096)), draw.random() < 0.5), target)
    np.testing.assert_array_equal(run_built(variant, built, target, [x, scale, zero], 2), quantized(x, scale, zero))
