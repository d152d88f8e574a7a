"""Attention and its weights in the precisions of 16 bits."""

from dataclasses import replace
from functools import cache
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, plain_variant, run_built
from devices.on_agent import emulated_arm, run_on_agent
from draws import draws
from templates import cases, open_cases, reference, test_open_sizes

from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.offers import with_precision
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops.attention import Attention
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.targets import can_run, resolve_target
from strop.templates import Workload
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.attention_weights import SoftmaxOfProduct
from strop.templates.cpu.rounded_attention import RoundedAttention
from strop.templates.register_tile import RegisterTile

PRECISIONS = ("int16", "bfloat16", "float16")
SCHEDULE = RoundedAttention(RegisterTile(3, 2), RegisterTile(3, 1), part=144, unroll=2)
DEPTH, COLUMNS = 19, 21
LOWEST = np.finfo("float32").min


def drawn_variant(draw, template, precision, is_open):
    """Return a random variant that has the precision, and the sizes at which to run it."""
    floats = BlockedAttention if template is RoundedAttention else template
    while True:
        variant, requests = open_cases.variant(draw, floats) if is_open else (cases.variant(draw, floats), [()])
        variant = with_precision(variant, precision)
        if template.applies(variant):
            return variant, requests


@pytest.mark.system
@draws(3)
@pytest.mark.parametrize("template", [RoundedAttention, SoftmaxOfProduct], ids=lambda t: t.template)
def test_any_schedule_is_within_the_error_of_its_precision(template, seed):
    draw = Random(f"rounded {template.template} {seed}")
    target = draw.choice(RUNNABLE)
    variant, requests = drawn_variant(draw, template, PRECISIONS[seed % 3], is_open=seed % 2)
    full = [fixed for fixed in map(variant.at, requests) if all(x.size for x in fixed.task.inputs)]
    choices = template.choices(Workload(draw.choice(full or [variant.at([5] * len(requests[0]))]), target))
    schedule = template(**{name: draw.choice(values) for name, values in choices.items()})
    if template is RoundedAttention:
        schedule = replace(schedule, part=draw.choice((5, 16, 144)))
    test_open_sizes.check(draw, variant, schedule, target, requests, lambda fixed: 4 * fixed.task.precision_error)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "precision"), [("neon", "int16"), ("neon-fp16", "float16"), ("neon-bf16", "bfloat16")]
)
def test_arm_has_words_and_sums_of_its_own(name, precision):
    target = resolve_target(name)
    arrays = noise(11, 150)[:3]
    variant = plain_variant(Attention(precision=precision), *arrays)
    built = build(variant, SCHEDULE, target)
    if can_run(target):
        got = run_built(variant, built, target, arrays)
    else:
        with emulated_arm() as arm:
            got = run_on_agent(arm, variant, built, target, arrays)
    assert reference.error(got, variant.task.op.evaluate(*arrays)) < 4 * variant.task.precision_error


@cache
def masked_kernel(precision):
    """For two samples with two heads each, which share their keys. A stored mask hides keys, so none is skipped."""
    queries, keys = symbol(0), symbol(1)
    steps = (
        EpilogueStep("mul", (StepResult(0), Scalar(0.25, "float32"))),
        EpilogueStep("where", (Argument(3), StepResult(1), Scalar(float(LOWEST), "float32"))),
    )
    shapes = [(2, 2, queries, DEPTH), (2, 1, DEPTH, keys), (2, 1, keys, COLUMNS)]
    task = Task(Attention(steps, precision=precision), (*map(TensorType, shapes), TensorType((queries, keys), "bool")))
    variant = Variant(task, tuple(map(Operand.dense, task.inputs)), Operand.dense(task.output))
    return variant, build(variant, SCHEDULE, NATIVE)


def noise(queries, keys):
    """Return queries, keys, values, and a mask that hides nothing."""
    random = np.random.default_rng(0)
    shapes = [(2, 2, queries, DEPTH), (2, 1, DEPTH, keys), (2, 1, keys, COLUMNS)]
    return [*(random.standard_normal(shape, "float32") for shape in shapes), np.ones((queries, keys), bool)]


def attended(arrays, precision="int16", error=5e-4):
    """Return the kernel's output. It must be finite where the definition's is, and each sample within the error."""
    variant, built = masked_kernel(precision)
    sizes = arrays[3].shape
    got = run_built(variant.at(sizes), built.at(sizes), NATIVE, arrays, threads=2)
    with np.errstate(all="ignore"):
        want = variant.task.op.evaluate(*arrays)
    for own, wanted in zip(got, want):
        np.testing.assert_allclose(own, wanted, rtol=0, atol=error * abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return got


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (7, 0), (7, 1), (1, 9), (37, 145)])
def test_one_kernel_serves_every_size(queries, keys):
    attended(noise(queries, keys))


@pytest.mark.parametrize("hidden", [1e30, -3e38, 1e-30, 0])
def test_what_masked_keys_hold_changes_nothing(hidden):
    q, k, v, mask = noise(20, 300)
    is_hidden = (np.arange(300) < 150) | (np.arange(300) % 7 == 0)  # all of the first part, and some in the others
    mask[:, is_hidden] = False
    before = attended([q, k, v, mask])
    k[..., is_hidden] = hidden
    v[..., is_hidden, :] = hidden
    np.testing.assert_allclose(attended([q, k, v, mask]), before, rtol=0, atol=2e-4 if abs(hidden) > 1e35 else 0)


@pytest.mark.parametrize("precision", ["int16", pytest.param("bfloat16", marks=pytest.mark.system)])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_value_that_is_not_finite_spreads_as_in_float32_and_within_its_sample(operand, value, precision):
    arrays = noise(20, 20)
    arrays[3] = np.tri(20, dtype=bool)
    error = 5e-4 if precision == "int16" else 1e-2
    before = attended(arrays, precision, error)
    arrays[operand][0, 0, 9, 9] = value
    np.testing.assert_array_equal(attended(arrays, precision, error)[1], before[1])


def test_a_nan_in_one_query_changes_no_other():
    """Where the keys are a model's own, the queries are the samples of a batch."""
    arrays = noise(20, 20)
    before = attended(arrays)
    arrays[0][0, 0, 9, 9] = np.nan
    np.testing.assert_array_equal(np.delete(attended(arrays), 9, axis=2), np.delete(before, 9, axis=2))


@pytest.mark.parametrize("factors", [(1e30, 1e-30, 1), (1e-30, 1e30, 1e30), (1, 1, 1e-30), (0, 1, 1), (1, 0, 0)])
def test_operands_may_have_any_size(factors):
    *operands, mask = noise(9, 50)
    attended([*(x * np.float32(factor) for x, factor in zip(operands, factors)), mask])


def test_a_query_whose_keys_are_all_masked_takes_their_mean():
    arrays = noise(9, 200)
    arrays[3][4] = False
    attended(arrays)


@pytest.mark.parametrize("keys", [1, 3, 8, 9, 144, 20_000])
def test_equal_weights_on_the_largest_codes_do_not_overflow(keys):
    q, k, v, mask = noise(5, keys)
    got = attended([np.ones_like(q), np.ones_like(k), np.full_like(v, -3), mask], error=1e-3)
    np.testing.assert_allclose(got, -3, rtol=4e-4)


def test_many_small_weights_beside_a_large_one_are_not_lost():
    """Each is below half a step of the large one's scale, and together they are a tenth of the sum."""
    q, k, v, mask = map(np.ones_like, noise(5, 10_000))
    k[...] = 0
    k[..., 0] = np.log(1e5) * 4 / DEPTH
    v[..., 0, :] = 0
    np.testing.assert_allclose(attended([q, k, v, mask], error=2e-2), 1 / 11, rtol=2e-2)


@pytest.mark.parametrize(("queries", "pays"), [(6, False), (400, True)])
def test_the_estimate_tells_whether_rounding_pays(queries, pays):
    shapes = [(4, queries, 64), (4, 64, 400), (4, 400, 64)]
    task = Task(Attention(), tuple(map(TensorType, shapes)))
    inputs = [Operand.dense(x, (0, 2, 1) if number == 1 else None) for number, x in enumerate(task.inputs)]
    floats = Variant(task, tuple(inputs), Operand.dense(task.output))
    workloads = [
        Workload(variant, resolve_target("avx512-vnni")) for variant in (floats, with_precision(floats, "int16"))
    ]
    full, narrow = (default_schedule(workload).estimate(workload) for workload in workloads)
    assert (narrow < 0.9 * full) == pays
