"""Products with packed weights, with each instruction that multiplies them."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, plain_variant, run_built
from devices.on_agent import emulated_arm, run_on_agent
from draws import draws
from packed_models import PackedModel
from templates import cases, open_cases, reference

import strop
from strop.codegen.cpu.render import render_for_processor
from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops.packed import Encoding, PackedMatMul
from strop.targets import can_run, resolve_target
from strop.targets.host import missing_extensions
from strop.templates import Workload
from strop.templates.cpu.packed import PackedProduct
from strop.templates.register_tile import RegisterTile

INSTRUCTIONS = {
    "avx512-vnni": "vpdpbusd",
    "avx2": "pmaddubsw",
    "avx2-vnni": "vpdpbusd",
    "avx512": "pmaddubsw",
    "sse4": "pmaddubsw",
    "sse2": "pmaddwd",
    "neon-i8mm": "sdot",
    "neon": "smlal.8h",
}
SMALL = PackedProduct(RegisterTile(2, 1), block=4, parts=1, slab=64, ahead=32)


@pytest.fixture(scope="module")
def emulator():
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(emulated_arm()))


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.system] * (at > 1)) for at, name in enumerate(INSTRUCTIONS)]
)
def machine(request, emulator):
    """A target, and a function that runs a built kernel for it."""
    target = resolve_target(request.param)
    if can_run(target) and not missing_extensions(target.extensions):
        return target, run_built
    if target.architecture != "aarch64":
        pytest.skip("this processor lacks the instruction")
    return target, partial(run_on_agent, emulator())


def check(draw, variant, built, target, run):
    inputs = cases.arrays(draw, variant)
    results = cases.expected(variant, inputs)
    got = run(variant, built, target, inputs, threads=draw.randint(1, 3))
    largest = [np.abs(result).max(initial=1) for result in results]
    assert reference.error(got, results[-1]) < 1e-5 * max(largest) / largest[-1]


def any_schedule(draw, variant, target):
    """Small blocks and slabs cut up even these small products."""
    schedule = cases.schedule(draw, PackedProduct, variant, target)
    block, slab = draw.choice((1, 9, schedule.block)), draw.choice((1, 100, schedule.slab))
    return replace(schedule, block=block, parts=draw.randint(1, 3), slab=slab)


@draws(4)
def test_any_schedule_computes_its_variant(machine, seed):
    target, run = machine
    draw = Random(f"packed {target.full_name} {seed}")
    variant = cases.variant(draw, PackedProduct)
    schedule = any_schedule(draw, variant, target)
    print(variant, schedule, sep="\n")
    check(draw, variant, build(variant, schedule, target), target, run)


@draws(1)
def test_one_kernel_is_right_for_any_number_of_rows(machine, seed):
    target, run = machine
    draw = Random(f"open packed {target.full_name} {seed}")
    variant, requests = open_cases.variant(draw, PackedProduct)
    schedule = any_schedule(draw, variant.at(requests[0]), target)
    built = build(variant, schedule, target)
    few_rows = [(*[1] * (len(requests[0]) - 1), rows) for rows in (1, 2, 3, 5, 9)]
    for sizes in (*few_rows, *requests[:3]):
        print(variant, schedule, sizes, sep="\n")
        check(draw, variant.at(sizes), built.at(sizes), target, run)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16])
def test_floats_keep_their_values(machine, dtype):
    """The last group of panels is short, and so are the last tile of the rows, which are read in place, and slab."""
    target, run = machine
    depth, columns, rows = 192, 70, 19
    encoding = Encoding.of_floats(dtype, depth, columns)
    noise = np.random.default_rng(0)
    codes = noise.standard_normal(encoding.codes_shape).astype(dtype.numpy)
    arrays = [np.eye(depth, dtype=np.float32)[noise.permutation(depth)[:rows]], codes]
    variant = plain_variant(PackedMatMul(encoding), *arrays, constants=[1])
    schedule = replace(SMALL, tile=RegisterTile(4, 2), block=32, slab=128)
    got = run(variant, build(variant, schedule, target), target, arrays)
    np.testing.assert_array_equal(got, reference.apply(variant.task.op, *arrays))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_products_do_not_saturate(machine, bits):
    target, run = machine
    encoding = Encoding(bits, block=128, depth=128, columns=16, zero=0)
    x = np.float32([[127] * 128, [-127] * 128])
    arrays = [x, np.full(encoding.codes_shape, 255, np.uint8), np.ones(encoding.scales_shape, np.float32)]
    variant = plain_variant(PackedMatMul(encoding, rounds=True), *arrays, constants=[1, 2])
    got = run(variant, build(variant, SMALL, target), target, arrays)
    np.testing.assert_array_equal(got, x[:, :16] * 128 * (2**bits - 1))
    assert INSTRUCTIONS[target.full_name] in render_for_processor(SMALL.lower(variant, target), target).dots


@pytest.mark.parametrize("bits", [2, 4])
def test_each_level_is_looked_up(machine, bits):
    target, run = machine
    levels = tuple(float(3 * code**2 - 5) for code in range(2**bits))
    encoding = Encoding(bits, block=16, depth=16, columns=16, zero=0, levels=levels)
    noise = np.random.default_rng(0)
    arrays = [
        np.float32(noise.integers(-9, 9, (1, 16))),
        noise.integers(0, 256, encoding.codes_shape, np.uint8),
        np.ones(encoding.scales_shape, np.float32),
    ]
    variant = plain_variant(PackedMatMul(encoding), *arrays, constants=[1, 2])
    got = run(variant, build(variant, SMALL, target), target, arrays)
    np.testing.assert_array_equal(got, reference.apply(variant.task.op, *arrays))


@pytest.mark.parametrize("rows", [4, 11])
def test_a_row_of_zeros_nan_or_infinity_stays_in_its_row(rows):
    encoding = Encoding(4, block=32, depth=64, columns=16, zero=8)
    x = np.ones((rows, 64), np.float32)
    x[0], x[1, 40], x[2, 3] = 0, np.nan, np.inf
    arrays = [x, np.full(encoding.codes_shape, 0x99, np.uint8), np.ones(encoding.scales_shape, np.float32)]
    variant = plain_variant(PackedMatMul(encoding, rounds=True), *arrays, constants=[1, 2])
    got = run_built(variant, build(variant, SMALL, NATIVE), NATIVE, arrays)
    assert (got[0] == 0).all()
    assert np.isnan(got[1]).all()
    assert not np.isfinite(got[2]).any()
    np.testing.assert_allclose(got[3:], 64, rtol=1e-6)


def test_a_step_of_decoding_is_one_stage():
    encoding = Encoding(4, block=32, depth=256, columns=512, zero=8)
    weights = TensorType(encoding.codes_shape, "uint8"), TensorType(encoding.scales_shape), TensorType((256,))
    task = Task(PackedMatMul(encoding, rounds=True, epsilon=1e-5), (TensorType((symbol(0), 256)), *weights))
    inputs = (Operand.dense(task.inputs[0]), *(Operand.dense(x, constant=True) for x in weights))
    variant = Variant(task, inputs, Operand.dense(task.output))
    schedule = default_schedule(Workload(variant, NATIVE, threads=2, expected=(((1,), 0.9), ((100,), 0.1))))
    built = build(variant, schedule, NATIVE)
    assert [sum(items > 0 for _, items in built.at((rows,)).stages) for rows in (1, 100)] == [1, 2]
    assert not built.packings  # so an embedding can share the weights


@pytest.mark.system
def test_a_profile_holds_it_to_the_peak_of_its_own_instruction(tmp_path):
    built = PackedModel()
    model = built.finish({"x": np.zeros((40, 64), np.float32)}, built.product("x", 64, 48, level=4))
    profile = strop.profile(model, time=0.01, threads=1, db=tmp_path / "tuning.db")
    (kernel,) = profile.kernels
    assert kernel.limit_s >= 2 * 40 * 64 * 48 / profile.peaks.integer_ops[NATIVE.code_dot.name]


@pytest.mark.parametrize(
    ("name", "precision", "allowed"),
    [
        ("avx2", "int16", 4e-4),
        pytest.param("avx512-bf16", "bfloat16", 1e-2, marks=pytest.mark.system),
        pytest.param("neon-fp16", "float16", 3e-3, marks=pytest.mark.system),
    ],
)
def test_many_rows_of_any_size_meet_floats_in_a_narrow_precision(emulator, name, precision, allowed):
    target = resolve_target(name)
    is_runnable = can_run(target) and not missing_extensions(target.extensions)
    if not is_runnable and target.architecture != "aarch64":
        pytest.skip("this processor lacks the instruction")
    run = run_built if is_runnable else partial(run_on_agent, emulator())
    encoding = Encoding.of_floats(FLOAT16, 150, 70)
    noise = np.random.default_rng(0)
    x = noise.standard_normal((19, encoding.depth), np.float32)
    x[:3] *= np.float32([[1e30], [1e-30], [0]])
    x[3, 100] = np.nan
    arrays = [x, noise.standard_normal(encoding.codes_shape).astype(np.float16)]
    variant = plain_variant(PackedMatMul(encoding, precision=precision), *arrays, constants=[1])
    schedule = replace(SMALL, tile=RegisterTile(4, 2), block=12, slab=128)
    got = run(variant, build(variant, schedule, target), target, arrays, threads=2)
    want = x.astype(float) @ np.moveaxis(arrays[1], 0, 2).reshape(-1, 80)[: encoding.depth, : encoding.columns]
    assert np.isnan(got[3]).all()
    for row, wanted in np.delete(np.stack([got, want], 1), 3, 0):
        np.testing.assert_allclose(row, wanted, rtol=0, atol=allowed * np.abs(wanted).max())
