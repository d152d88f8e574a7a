"""The matrix unit gives NumPy's sums exactly. Its code is generated everywhere, and run where the processor has one."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, plain_variant, run_built, run_kernel
from draws import draws
from msgspec import structs
from templates import cases, integer_cases, open_cases

from strop import ops
from strop.codegen.back_ends import back_end_of
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.errors import ShapeError
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant
from strop.ir.printer import pseudo_code
from strop.ir.sizes import value_of
from strop.ir.sketch import sketch
from strop.ir.tensor import TensorType
from strop.ops.epilogue import Argument, EpilogueStep, StepResult
from strop.ops.integer_products import IntegerConv, IntegerMatMul
from strop.targets import resolve_target
from strop.templates import Workload
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.matrix import MatrixUnit

AMX = resolve_target("avx512-amx")
needs_unit = pytest.mark.skipif("amx-int8" not in NATIVE.extensions, reason="this processor has no AMX")


def _product(rows, depth, columns, constants=(1,)):
    arrays = np.full((rows, depth), 255, np.uint8), np.full((depth, columns), -128, np.int8), np.zeros((), np.uint8)
    return plain_variant(IntegerMatMul(), *arrays, constants=constants), arrays


def _channels_last(draw, x):
    """Perhaps as a part of a wider tensor."""
    _, channels, *sizes = x.shape
    strides = [channels + draw.choice((0, 0, 0, 5))]
    for size in reversed(sizes):
        strides.insert(0, strides[0] * size)
    strides.insert(1, 1)
    return structs.replace(
        Operand.dense(x), strides=tuple(0 if n == 1 else stride for n, stride in zip(x.shape, strides))
    )


def _large_convolution(draw):
    """Of several tiles, blocks and steps."""
    channels, filters = draw.choice((3, 16, 24, 64, 76, 128)), draw.choice((5, 16, 32, 47, 64, 100))
    size, stride = draw.choice((1, 1, 3, 3, 2)), draw.choice((1, 1, 2))
    op = ops.Conv((stride, stride), (1, 1), (size // 2,) * 4)
    x = draw.randint(1, 2), channels, draw.choice((4, 7, 8, 14)), draw.choice((7, 8, 12, 35))
    return Task(op, (TensorType(x), TensorType((filters, channels, size, size))))


def _large_product(draw):
    rows, depth, columns = draw.choice((16, 48, 64, 77, 197)), draw.choice((24, 64, 96, 192, 577)), draw.randint(1, 130)
    return Task(ops.MatMul(), (TensorType((draw.randint(1, 2), rows, depth)), TensorType((depth, columns))))


def _product_variant(draw, task):
    a, b = (TensorType(x.shape, dtype) for x, dtype in zip(task.inputs, ("uint8", "int8")))
    task = Task(IntegerMatMul(), (a, b, TensorType((), "uint8")))
    is_constant = isinstance(b.size, int) and draw.random() < 0.6
    added = TensorType(cases.broadcastable(draw, task.output.shape), "int32")
    inputs = (
        draw.choice((Operand.dense(a), cases.operand(draw, a))),
        Operand.dense(b, constant=True) if is_constant else cases.operand(draw, b),
        Operand.dense(task.inputs[2]),
        cases.operand(draw, added),
    )
    steps = (EpilogueStep("add", (StepResult(0), Argument(3))),)
    return Variant(task, inputs, cases.operand(draw, task.output, broadcasts=False), steps)


def _draw(draw, is_open):
    """A variant, and a few values of its symbols."""
    kind = draw.choice((integer_cases.TASKS[DirectConv], _large_convolution, cases.matmul, _large_product))
    while True:
        with suppress(ShapeError):
            task, sizes = open_cases.opened(draw, kind(draw)) if is_open else (kind(draw), [])
            if isinstance(task.op, ops.MatMul):
                variant = _product_variant(draw, task)
            else:
                variant = integer_cases._with_layouts(draw, integer_cases._on_integers(draw, DirectConv, task))
                if draw.random() < 0.7:
                    variant = replace(
                        variant, inputs=(_channels_last(draw, variant.task.inputs[0]), *variant.inputs[1:])
                    )
            variant, meanings = with_own_symbols(variant)
            others = [[draw.choice(open_cases.EDGES) for _ in sizes] for _ in range(12 * is_open)]
            requests = [request for request in (sizes, *others) if open_cases.is_valid(task, request)][:5]
            requests = [tuple(value_of(meaning, request) for meaning in meanings) for request in requests]
            if requests and variant.is_open == is_open and MatrixUnit.applies(variant):
                return variant, requests


def _any_schedule(draw):
    """A stored schedule may come from another variant, so every value must be right for all."""
    shifted = draw.choice(("none", "last", "outer", "all", "all"))
    block, panels, band = draw.choice((7, 32, 64, 100, 1024)), draw.choice((1, 2, 3, 8)), draw.choice((1, 2, 4))
    in_place, prefetch, prefetch_images = (draw.random() < 0.6 for _ in range(3))
    return MatrixUnit(shifted, in_place, block, panels, band, draw.choice((1, 2, 3, 4)), prefetch, prefetch_images)


def _expected(variant, inputs):
    if not isinstance(variant.task.op, IntegerMatMul):
        return integer_cases.expected(variant, inputs)
    a, b, zero, added = (array.astype(np.int32) for array in inputs)
    return (a - zero) @ b + added


@pytest.mark.system
@draws(13)
@pytest.mark.parametrize("is_open", [False, True])
def test_any_schedule_gives_the_exact_sums(is_open, seed):
    draw = Random(f"matrix {is_open} {seed}")
    variant, requests = _draw(draw, is_open)
    schedule = _any_schedule(draw)
    print(variant, schedule, sep="\n", flush=True)
    built = build(variant, schedule, AMX)
    assert schedule.estimate(Workload(variant.at(requests[0]), AMX)) > 0
    if "amx-int8" not in NATIVE.extensions:
        pytest.skip("the code was built, but this processor has no AMX to run it")
    for sizes in requests:
        print(sizes, flush=True)
        fixed = variant.at(sizes)
        inputs = integer_cases.arrays(draw, fixed)
        got = run_built(fixed, built.at(sizes), AMX, inputs, threads=draw.randint(1, 3))
        np.testing.assert_array_equal(got, _expected(fixed, inputs))


@needs_unit
def test_the_largest_products_do_not_saturate():
    variant, arrays = _product(33, 4100, 17)
    got = run_kernel(variant, MatrixUnit("none", True, 64, 1, 1, 1, True, False), AMX, arrays)
    np.testing.assert_array_equal(got, np.full((33, 17), 255 * -128 * 4100))


def test_a_work_item_sets_the_unit_up_and_releases_it():
    variant, _ = _product(64, 128, 64)
    kernel = MatrixUnit("none", True, 64, 2, 1, 1, False, False).lower(variant, AMX)
    assembly = back_end_of(AMX).listings(kernel).asm
    assert [assembly.count(name) for name in ("ldtilecfg", "tdpbusd", "tilerelease")] == [1, 4, 1]
    assert "matrix0 += matrix4 @ matrix6" in pseudo_code(kernel)
    assert "matrices[4 of 16 x 16] += " in sketch(kernel)


def test_a_target_without_the_unit_rejects_its_schedules():
    variant, _ = _product(64, 128, 64)
    stored = MatrixUnit("none", True, 64, 2, 1, 1, False, False).to_json()
    assert Space(Workload(variant, AMX)).parse(stored)
    for name in ("avx512-vbmi", "avx2", "neon"):
        assert Space(Workload(variant, resolve_target(name))).parse(stored) is None


def test_the_default_uses_the_unit_only_where_it_pays():
    x, weights, zero = np.zeros((1, 64, 28, 28), np.uint8), np.zeros((64, 64, 3, 3), np.int8), np.zeros((), np.uint8)
    convolution = plain_variant(IntegerConv((1, 1), (1, 1), (1,) * 4), x, weights, zero, constants=(1,))
    for variant in (convolution, _product(128, 384, 384)[0]):
        assert isinstance(default_schedule(Workload(variant, AMX)), MatrixUnit)
    for variant, _ in (_product(1, 256, 256), _product(512, 4, 64)):
        assert not isinstance(default_schedule(Workload(variant, AMX)), MatrixUnit)
