"""Matrix products in narrow precisions, and the rounding that all such templates share."""

from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_built
from devices.on_agent import emulated_arm, run_on_agent
from draws import draws

from strop import ops
from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops.epilogue import Argument, EpilogueStep, StepResult
from strop.targets import can_run, resolve_target
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.register_tile import RegisterTile
from strop.templates.rough import ROUGH_FUNCTIONS

# What each may be off by in a sum of noise, as a share of the product of the row's length and the column's.
ERRORS = {"int16": 6e-5, "int8": 3e-2, "bfloat16": 8e-3, "float16": 2e-3}
SCHEDULE = TiledMatMul(RegisterTile(3, 1), 6, 2, True)


def system(*cases):
    return [pytest.param(case, marks=pytest.mark.system) for case in cases]


def product(precision, a_shape, b_shape, is_constant=True, orders=(None, None)):
    task = Task(ops.MatMul(precision=precision), (TensorType(a_shape), TensorType(b_shape)))
    inputs = (Operand.dense(task.inputs[0], orders[0]), Operand.dense(task.inputs[1], orders[1], is_constant))
    return Variant(task, inputs, Operand.dense(task.output))


def multiply(precision, a, b, is_constant=True, target=NATIVE):
    variant = product(precision, a.shape, b.shape, is_constant)
    built = build(variant, SCHEDULE, target)
    if can_run(target):
        return run_built(variant, built, target, [a, b], threads=2)
    with emulated_arm() as arm:
        return run_on_agent(arm, variant, built, target, [a, b])


def assert_near(got, a, b, precision):
    """Each result is judged by the size of its own row and column. NaN and infinities must match."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        want = a @ b
        size = np.linalg.norm(a, axis=-1, keepdims=True) * np.linalg.norm(b, axis=-2, keepdims=True)
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert (np.abs(got[is_finite] - want[is_finite]) <= ERRORS[precision] * size[is_finite]).all()


@draws(1)
@pytest.mark.parametrize("precision", ["int16", *system("int8", "bfloat16", "float16")])
@pytest.mark.parametrize("is_constant", [True, False])
def test_any_shapes_strides_and_schedules(seed, precision, is_constant):
    draw = Random(f"{seed} {precision} {is_constant}")
    target = draw.choice(RUNNABLE)
    is_open = draw.random() < 0.5
    rows = symbol(0) if is_open else draw.choice((1, 7, 23))
    depth, columns = draw.choice((1, 7, 67, 130, 2101)), draw.choice((1, 19, 70))
    if is_open and not is_constant:
        depth, columns = symbol(1), symbol(2)
    a_shape = (*draw.choice([(), (2,), (3, 1)]), rows, depth)
    b_shape = (*draw.choice([(), (2,)]), depth, columns)
    orders = [draw.sample(range(len(shape)), len(shape)) for shape in (a_shape, b_shape)]
    variant = product(precision, a_shape, b_shape, is_constant, orders)
    tile = RegisterTile(draw.choice((1, 3)), draw.choice((1, 2)))
    switches = {name: draw.random() < 0.4 for name in ("next_rows", "near", "shared", "by_tile")}
    schedule = TiledMatMul(tile, draw.choice((6, 100)), 2, True, draw.choice((0, 25)), **switches)
    built = build(variant, schedule, target)
    noise = np.random.default_rng(seed)
    for sizes in [(1, 0, 3), (1, 1, 1), (20, 33, 64), (19, 4101, 5)] if is_open else [()]:
        fixed = variant.at(sizes) if is_open else variant
        a, b = (noise.standard_normal(x.shape, "float32") for x in fixed.inputs)
        kernel = built.at(sizes) if is_open else built
        got = run_built(fixed, kernel, target, [a, b], threads=3)
        assert_near(got, a, b, precision)
        np.testing.assert_array_equal(got, run_built(fixed, kernel, target, [a, b], threads=1))


def unusual_rows(noise, depth):
    """No element is near 0, so that no code is: that would turn an infinity into NaN."""
    rows = np.float32(noise.uniform(0.5, 2, (14, depth)) * noise.choice([-1, 1], (14, depth)))
    rows[1] = 0
    rows[2:8] *= np.float32([[1e30], [1e-30], [1e32], [1e-33], [1e18], [1e-20]])
    rows[8, 3], rows[9, -1], rows[10, 0], rows[11, 5] = np.inf, -np.inf, np.nan, -np.nan
    rows[12] = np.inf
    rows[13] = -np.abs(rows[13])
    return rows


@pytest.mark.parametrize(
    "case",
    [
        ("int16", True, None),
        ("int8", False, None),
        *system(("int16", False, None), ("int8", True, None), ("float16", True, None)),
        *system(("int8", True, "neon-dotprod"), ("int8", False, "neon-i8mm"), ("int16", True, "neon")),
    ],
    ids=str,
)
def test_unusual_rows_and_columns_come_out_as_in_float32(case):
    precision, is_constant, target = case
    noise = np.random.default_rng(0)
    unusual = unusual_rows(noise, 37)
    usual = np.float32(noise.uniform(0.5, 2, (14, 37)) * noise.choice([-1, 1], (14, 37)))
    for a, b in [(unusual, usual.T), (usual, unusual.T)]:
        assert_near(multiply(precision, a, b, is_constant, resolve_target(target)), a, b, precision)


@pytest.mark.parametrize("case", [("int16", 2048), *system(("int16", 70_001), ("int8", 65_536))], ids=str)
def test_the_largest_sums_do_not_overflow(case):
    """Rows that are parallel to columns reach the bound, and elements that are all equal all round the same way."""
    precision, depth = case
    noise = np.random.default_rng(0)
    a = np.float32([np.ones(depth), -np.ones(depth), noise.standard_normal(depth), np.arange(depth) == 5])
    a = np.concatenate([a, np.float32([np.arange(depth) < count for count in range(2, 2048, 211)])])
    assert_near(multiply(precision, a, a.T), a, a.T, "int8" if precision == "int8" else "float16")


def test_int8_weights_that_could_overflow_are_left_to_float32():
    assert TiledMatMul.applies(product("int8", (2, 65_536), (65_536, 2)))
    assert not TiledMatMul.applies(product("int8", (2, 65_537), (65_537, 2)))


def test_rounding_errors_of_weights_cancel_on_positive_inputs():
    """Left to chance, they would add up to `sqrt(1024 / 12)`, or 9, steps."""
    b = np.random.default_rng(0).standard_normal((1024, 40), "float32")
    steps = np.abs(b).max(0) / 127
    errors = multiply("int8", np.ones((1, 1024), "float32"), b) - b.sum(0)
    assert np.sqrt(np.mean((errors / steps) ** 2)) < 4


@pytest.mark.parametrize("name", ROUGH_FUNCTIONS)
def test_rough_activations_stay_near_the_exact_ones(name):
    """The product is 0, so the activation gets exactly what the epilogue adds."""
    x = np.float32([[*np.linspace(-12, 12, 2001), 1e-30, -1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]])
    arrays = [np.zeros((1, 2), "float32"), np.ones((2, x.size), "float32"), x]
    steps = (EpilogueStep("add", (StepResult(0), Argument(2))), EpilogueStep(name, (StepResult(1),)))
    results = []
    for precision in (None, "int16"):
        plain = product(precision, (1, 2), (2, x.size))
        variant = Variant(plain.task, (*plain.inputs, plain.output), plain.output, steps)
        results.append(run_built(variant, build(variant, SCHEDULE, NATIVE), NATIVE, arrays))
    exact, rough = results
    np.testing.assert_array_equal(rough[:, -5:], exact[:, -5:])
    assert 0 < np.max(np.abs(rough[:, :-3] - exact[:, :-3]) / np.maximum(np.abs(x[:, :-3]), 1e-38)) < 2.1e-5


def test_a_panel_that_is_kept_between_blocks_serves_only_its_own_matrix():
    variant = product("int16", (3, 2, 40, 9), (3, 1, 9, 4), is_constant=False)
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(x.shape, "float32") for x in variant.inputs)
    got = run_built(variant, build(variant, SCHEDULE, NATIVE), NATIVE, [a, b], threads=2)
    np.testing.assert_allclose(got, a @ b, rtol=0, atol=2e-3)
