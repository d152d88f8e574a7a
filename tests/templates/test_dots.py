"""Every dot instruction for bytes gives NumPy's sums exactly, in the register tile and alone."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
from codegen.harness import NATIVE, plain_variant, run_built
from devices.on_agent import emulated_arm, run_on_agent

from strop.codegen.cpu.machine import assembly
from strop.codegen.cpu.render import render_for_processor
from strop.compiler.build import Rendered
from strop.extend import RegisterTile, Template, register_tiles
from strop.graph.task import Operand
from strop.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from strop.ir.expr import constant, dot, with_lanes
from strop.ops.integer_products import IntegerMatMul
from strop.targets import TARGETS, can_run, dots, resolve_target
from strop.targets.host import missing_extensions
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.register_tile import product_cycles

INSTRUCTIONS = {
    "avx512-vnni": "vpdpbusd",
    "avx2-vnni": "vpdpbusd",
    "avx512": "pmaddwd",
    "avx2": "pmaddwd",
    "sse2": "pmaddwd",
    "neon-i8mm": "usmmla",
    "neon-dotprod": "sdot",
    "neon": "smlal",
}
SCHEDULE = TiledMatMul(RegisterTile(3, 2), block=6, unroll=4, prefetch=True)


@pytest.fixture(scope="module")
def emulator():
    with ExitStack() as stack:
        machines = []

        def started():
            if not machines:
                machines.append(stack.enter_context(emulated_arm()))
            return machines[0]

        yield started


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if name in ("avx2", "avx512-vnni") else [pytest.mark.system])
        for name in (*INSTRUCTIONS, "portable")
    ]
)
def run(request, emulator, monkeypatch):
    """A function that runs a schedule with one row of the table. It has that row's `target`."""
    if request.param == "portable":
        rows = [row for row in dots.DOTS if row.architecture is None or row.left == FLOAT32]
        monkeypatch.setattr("strop.targets.target.DOTS", rows)
    target = resolve_target(NATIVE.name if request.param == "portable" else request.param)
    if can_run(target) and not missing_extensions(target.extensions):
        runner = run_built
    elif target.architecture == "aarch64":
        runner = partial(run_on_agent, emulator())
    else:
        pytest.skip("this processor lacks the instruction")

    def run_schedule(variant, schedule, arrays):
        return runner(variant, Rendered(schedule.lower(variant, target), target).build(), target, arrays)

    run_schedule.target = target
    return run_schedule


def full_range(shape, dtype):
    return np.random.default_rng(shape).integers(dtype.min, dtype.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("depth", "zero", "constants", "order"),
    [
        pytest.param(331, 0, [1], None, id="deep, with a part of a word"),
        pytest.param(22, 255, [1], (1, 0), id="inputs apart", marks=pytest.mark.system),
        pytest.param(23, 131, [], None, id="packed at run time", marks=pytest.mark.system),
    ],
)
def test_the_register_tile_gives_exact_sums(run, depth, zero, constants, order):
    a = full_range((5, depth), UINT8)
    b = full_range((depth, 2 * run.target.lanes + 3), INT8)
    a[0], a[1] = 255, 0
    b[:, 0], b[:, 1] = -128, 127
    arrays = [a, b, np.array(zero, UINT8)]
    variant = plain_variant(IntegerMatMul(), *arrays, constants=constants)
    variant = replace(variant, inputs=(Operand.dense(variant.task.inputs[0], order), *variant.inputs[1:]))
    np.testing.assert_array_equal(run(variant, SCHEDULE, arrays), (a.astype("int64") - zero) @ b)


@dataclass(frozen=True)
class LaneByLane(Template):
    """Multiplies the starts of `a` and `b` with each number of lanes, and gives each result a row of the output."""

    template: ClassVar[str] = "lane_by_lane"
    LANES: ClassVar = (1, 3, 4, 8, 16, 20)

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        a, b = (view.start for view in io.inputs[:2])
        products = io.dot.products
        for _ in k.parallel(1):
            for row, lanes in enumerate(self.LANES):
                start = with_lanes(constant(7, INT32), lanes)
                sums = dot(a.load(lanes * products), b.load(lanes * products), start)
                k.store(io.output.at(row, 0), with_lanes(sums, max(self.LANES)))


def test_a_dot_takes_any_number_of_lanes(run):
    a = full_range((len(LaneByLane.LANES), 40), UINT8)
    b = full_range((40, max(LaneByLane.LANES)), INT8)
    a.flat[:8], b.flat[:8] = 255, -128
    arrays = [a, b, np.array(0, UINT8)]
    got = run(plain_variant(IntegerMatMul(), *arrays), LaneByLane(), arrays)
    products = (a.ravel()[:160].astype("int64") * b.ravel()[:160]).reshape(-1, run.target.dot(UINT8, INT8).products)
    for row, lanes in zip(got, LaneByLane.LANES, strict=True):
        np.testing.assert_array_equal(row[:lanes], 7 + products.sum(1)[:lanes])


@pytest.mark.system
@pytest.mark.parametrize("name", [name for name in INSTRUCTIONS if name != "sse2"])
def test_the_largest_tile_keeps_its_sums_in_registers(name):
    instruction = INSTRUCTIONS[name]
    target = resolve_target(name)
    row = target.dot(UINT8, INT8)
    arrays = np.zeros((840, 128), UINT8), np.zeros((128, 2 * target.lanes), INT8), np.array(0, UINT8)
    tile = max(register_tiles(target, 840, 2 * target.lanes, row), key=lambda tile: (tile.vectors, tile.rows))
    kernel = TiledMatMul(tile, 840, 4, False).lower(plain_variant(IntegerMatMul(), *arrays, constants=[1]), target)
    lines = assembly(render_for_processor(kernel, target).text, target).splitlines()
    products = [number for number, line in enumerate(lines) if instruction in line]
    loop = lines[products[0] : products[0] + 3 * tile.rows * tile.vectors]
    assert row.name == instruction
    assert not [line for line in loop if "(%rsp)" in line or "[sp" in line or "dup" in line]


def test_tiles_and_estimates_follow_the_row():
    target = resolve_target("avx2-vnni")
    row = target.dot(UINT8, INT8)
    tile = RegisterTile(6, 2)
    in_floats = product_cycles(tile, target, 60, 64, 4096, unroll=4)
    assert product_cycles(tile, target, 60, 64, 4096, unroll=4, dot=row) == pytest.approx(in_floats / 4, rel=0.05)
    assert tile in register_tiles(target, 60, 64, row)
    assert tile not in register_tiles(target, 60, 64, replace(row, temporaries=2))


def test_each_target_takes_the_first_row_that_it_can_run():
    rows = {name: TARGETS[name].dot(FLOAT32) for name in ("avx2", "sse2", "neon")}
    assert [row.name for row in rows.values()] == ["fma", "multiply_then_add", "fma"]
    assert [name for name, row in rows.items() if row.by_lane] == ["neon"]
    with pytest.raises(TypeError, match="no dot instruction for int32 and int8"):
        TARGETS["avx2"].dot(INT32, INT8)
