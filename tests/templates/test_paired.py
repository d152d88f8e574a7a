"""A paired product adds inputs to weights, and must not lose the digits of either."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_built
from draws import draws
from templates import cases, open_cases, reference
from templates import test_open_sizes as open_sizes
from templates import test_templates as fixed_sizes
from templates.test_work_items import variant_of

from strop import ops
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand
from strop.targets import TARGETS
from strop.targets.facts import with_caches
from strop.templates import Workload
from strop.templates.cpu.paired import PairedProduct
from strop.templates.register_tile import RegisterTile

ROWS, DEPTH, COLUMNS = 9, 301, 37


@pytest.mark.system
@draws(15)
def test_any_schedule_computes_its_variant(seed):
    draw, target = Random(f"paired {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, PairedProduct)
    fixed_sizes.check(draw, variant, cases.schedule(draw, PairedProduct, variant, target), target)


@pytest.mark.system
@draws(5)
def test_one_kernel_is_right_at_every_size(seed):
    draw, target = Random(f"open paired {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, PairedProduct)
    schedule = open_sizes.any_schedule(draw, PairedProduct, variant, target, requests)
    open_sizes.check(draw, variant, schedule, target, requests)


def test_each_result_is_accurate_whatever_the_scales_of_rows_steps_and_columns():
    variant = variant_of(ops.MatMul(), (ROWS, DEPTH), (DEPTH, COLUMNS), constants=[1])
    schedule = PairedProduct(RegisterTile(3, 2), 5, prefetch=True, next_rows=True)
    noise = np.random.default_rng(0)
    by_row = np.array([1, 1e-25, 1e20, 0, 1e-8, 1e8, 1, 1, 1])[:, None]
    by_step = 10 ** noise.uniform(-5, 5, DEPTH)
    by_column = 10 ** noise.uniform(-5, 5, COLUMNS) * (np.arange(COLUMNS) != 4)
    a = (noise.random((ROWS, DEPTH)) * by_row * by_step).astype("float32")  # all positive, as after a ReLU
    b = (noise.standard_normal((DEPTH, COLUMNS)) * by_column / by_step[:, None]).astype("float32")
    a[:, 7] = 1e30  # which nothing uses
    b[7] = 0
    a[6, 3] = np.nan
    a[7, 5] = np.inf

    result = run_built(variant, build(variant, schedule, NATIVE), NATIVE, [a, b], threads=2)
    assert np.isnan(result[6]).all() and not np.isfinite(result[7]).any()
    finite = [0, 1, 2, 3, 4, 5, 8]
    errors = np.abs(result[finite] - a[finite].astype("float64") @ b)
    largest_results = 2 * np.sqrt(DEPTH) * by_row[finite] * by_column
    assert (errors <= 2 * schedule.error(Workload(variant, NATIVE)) * largest_results).all()


def test_a_filter_bank_keeps_the_digits_of_quiet_bands():
    variant = variant_of(ops.MatMul(), (ROWS, DEPTH), (DEPTH, COLUMNS), constants=[1])
    powers = (10 ** np.random.default_rng(0).uniform(-9, -6, (ROWS, DEPTH))).astype("float32")
    powers[:, 20:23] = 1e4
    distances = np.arange(DEPTH)[:, None] - np.linspace(4, DEPTH - 4, COLUMNS)
    triangles = np.maximum(1 - np.abs(distances) / 8, 0).astype("float32")
    built = build(variant, PairedProduct(RegisterTile(3, 2), 5, prefetch=True, next_rows=True), NATIVE)
    result = run_built(variant, built, NATIVE, [powers, triangles])
    np.testing.assert_allclose(result, powers.astype("float64") @ triangles, rtol=2e-6)


@pytest.mark.parametrize(("image", "window"), [((2, 8, 9, 5), (3, 2)), ((1, 16, 4, 3, 5), (2, 2, 1))])
def test_it_multiplies_patches_that_do_not_overlap(image, window):
    rank = len(window)
    op = ops.Conv(window, (1,) * rank, (0,) * 2 * rank)
    planar = variant_of(op, image, (COLUMNS, image[1], *window), constants=[1])
    x, weights = planar.inputs
    variant = replace(planar, inputs=(Operand.dense(x.type, channels_last(len(image))), weights))
    assert PairedProduct.applies(variant) and not PairedProduct.applies(planar)
    noise = np.random.default_rng(0)
    arrays = [noise.standard_normal(tensor.shape, "float32") for tensor in variant.inputs]
    built = build(variant, PairedProduct(RegisterTile(2, 2), 4, prefetch=False, next_rows=True), NATIVE)
    assert reference.error(run_built(variant, built, NATIVE, arrays), reference.apply(op, *arrays)) < 2e-6


@pytest.mark.parametrize(("processor", "is_first"), [("AMD EPYC", True), ("Intel Xeon", False)])
def test_it_is_tried_first_only_with_spare_adders_and_is_never_the_default(processor, is_first):
    variant = variant_of(ops.MatMul(), (30, 90), (90, 200), constants=[1])
    workload = Workload(variant, with_caches(TARGETS["avx512"], {}, processor))
    assert isinstance(Space(workload).promising[0], PairedProduct) == is_first
    assert not isinstance(default_schedule(workload), PairedProduct)
    assert PairedProduct not in Space(workload, exact=True).choices
