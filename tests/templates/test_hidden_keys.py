"""Skipping the keys that a mask hides changes no result, whichever way the mask hides them."""

from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built
from draws import draws

from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops.attention import Attention
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.templates import Workload
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.rounded_attention import RoundedAttention

pytestmark = pytest.mark.system

QUERIES, KEYS = symbol(0), symbol(1)
LOWEST = float(np.finfo("float32").min)


def masking(draw, group):
    """Return some steps, and the shapes of their masks. Inputs 3 and 4 are the positions of keys and queries."""
    steps = [EpilogueStep("mul", (StepResult(0), Scalar(0.5, "float32")))]
    shapes = [(KEYS,), (draw.choice((1, group)), QUERIES, 1)]

    def step(function, *args):
        steps.append(EpilogueStep(function, args))
        return StepResult(len(steps))

    def mask(*shape):
        shapes.append(shape)
        return Argument(2 + len(shapes))

    for kind in draw.sample(("causal", "added", "padding", "stored", "clamp", "scale"), draw.randint(2, 4)):
        score = StepResult(len(steps))
        if kind == "causal":
            step("where", step("less_or_equal", Argument(3), Argument(4)), score, mask())
        elif kind == "added":
            step("add", step("where", step("less", Argument(4), Argument(3)), Scalar(0.0, "float32"), mask()), score)
        elif kind == "clamp":
            step("max", score, Scalar(LOWEST, "float32"))
        elif kind == "scale":
            step("mul", score, Scalar(0.75, "float32"))
        else:
            step("add", score, mask(2, 1, QUERIES if kind == "stored" else 1, KEYS))
    return tuple(steps), shapes


@draws(3)
def test_a_masked_kernel_gives_what_its_definition_gives(seed):
    check(seed, BlockedAttention, None, error=2e-5)


@draws(1)
def test_a_masked_kernel_in_int16_gives_nearly_that(seed):
    check(seed, RoundedAttention, "int16", error=2e-3)


def check(seed, template, precision, error):
    draw, target = Random(seed), RUNNABLE[seed % len(RUNNABLE)]
    random = np.random.default_rng(seed)
    group = draw.choice((1, 3, 7))
    steps, masks = masking(draw, group)
    op = Attention(steps, zero_nan=draw.random() < 0.3, masked_softmax=draw.random() < 0.4, precision=precision)
    shapes = [(2, group, QUERIES, 20), (2, 1, 20, KEYS), (2, 1, KEYS, 24), *masks]
    task = Task(op, tuple(map(TensorType, shapes)))
    inputs = [Operand.dense(x, (0, 1, 3, 2) if number == 1 else None) for number, x in enumerate(task.inputs)]
    variant = Variant(task, tuple(inputs), Operand.dense(task.output), ())
    choices = template.choices(Workload(variant, target, threads=16).point((50, 50)))
    built = build(variant, template(**{name: draw.choice(values) for name, values in choices.items()}), target)
    for sizes in [(1, 5), (1, 70), (2, 1100), (19, 40), (70, 70)] * 2:
        fixed = variant.at(sizes)
        arrays = [random.standard_normal(x.shape, "float32") for x in fixed.inputs]
        arrays[3][:] = range(sizes[1])
        arrays[4][...] = np.sort(random.integers(-2, sizes[1] + 2, arrays[4].shape), axis=1)
        for mask in arrays[5:]:
            first, end = sorted(random.integers(0, sizes[1] + 1, 2))
            is_hidden = ~np.isin(np.arange(sizes[1]), range(first, end)) if mask.ndim else True
            mask[...] = np.where(is_hidden, draw.choice((LOWEST, -np.inf, -2.0)), mask)
        got = run_built(fixed, built.at(sizes), target, arrays, threads=2)
        np.testing.assert_allclose(got, op.evaluate(*arrays), atol=error, err_msg=f"{op} at {sizes}")
