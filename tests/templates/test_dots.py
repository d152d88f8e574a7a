"""A new dot instruction takes one row of the table and one lowering. The register tile stays as it is.

The rows here are not in Strop's table, which has only float32.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
from codegen.harness import NATIVE, run_kernel

from strop.codegen.cpu.dots import LOWERINGS
from strop.codegen.cpu.machine import assembly
from strop.codegen.cpu.render import render_for_processor
from strop.codegen.cpu.text import elements, type_of
from strop.extend import MatMul, Panels, RegisterTile, Sums, Template, Variant, register_tiles
from strop.graph.task import Operand, Task
from strop.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from strop.ir.expr import cast
from strop.ir.tensor import TensorType, compute
from strop.targets import TARGETS, dots, resolve_target
from strop.targets.dots import Dot
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.operands import has_dot
from strop.templates.register_tile import Blocks, product_cycles

BYTES = Dot("widening", UINT8, INT8, INT32, products=4)
WORDS = Dot("widening", INT16, INT16, INT32, products=2)


def widening(body, dot, lanes, left, right, sums):
    """Plain LLVM, for any processor."""
    count = lanes * dot.products
    wide = type_of(INT32, count)

    def widened(value, dtype):
        return body.pure(f"{'sext' if dtype.is_signed else 'zext'} {type_of(dtype, count)} {value} to {wide}")

    products = body.pure(f"mul {wide} {widened(left, dot.left)}, {widened(right, dot.right)}")
    for first in range(dot.products):
        picks = f"<{lanes} x i32> <{elements(range(first, count, dot.products), INT32)}>"
        part = body.pure(f"shufflevector {wide} {products}, {wide} poison, {picks}")
        sums = body.pure(f"add {type_of(INT32, lanes)} {sums}, {part}")
    return sums


def pmaddwd(body, dot, lanes, left, right, sums):
    """An instruction that every x86-64 processor has."""
    operand = type_of(dot.left, lanes * dot.products)
    result = type_of(dot.accumulator, lanes)
    pairs = body.pure(body.intrinsic("x86.sse2.pmadd.wd", result, (operand, left), (operand, right)))
    return body.pure(f"add {result} {sums}, {pairs}")


@pytest.fixture
def add_row():
    usual_rows = list(dots.DOTS)
    usual_lowerings = dict(LOWERINGS)

    def add(dot, lowering):
        dots.DOTS.insert(0, dot)
        LOWERINGS[dot.name] = lowering

    yield add
    dots.DOTS[:] = usual_rows
    for name in LOWERINGS.keys() - usual_lowerings.keys():
        del LOWERINGS[name]


@dataclass(frozen=True)
class WideMatMul(MatMul):
    """Of narrow integers, with sums of 32 bits."""

    def define(self, *inputs):
        return super().define(*(compute(x.shape, lambda i: cast(x[i], INT32)) for x in inputs))


@dataclass(frozen=True)
class InPlace(Template):
    """A matrix product that does not pack its right side, as attention does not."""

    template: ClassVar[str] = "in_place"

    @classmethod
    def applies(cls, variant):
        return has_dot(variant)

    def emit(self, k, io):
        a, b = io.inputs
        rows, depth = a.shape
        columns = b.shape[1]
        tile = RegisterTile(3, 2)
        lanes = io.target.lanes_of(io.dot.accumulator)
        panels = Panels(depth, columns, tile.vectors * lanes, lanes, b.strides, io.dot)
        blocks = Blocks(rows, tile.rows, rows)
        for block, number in k.parallel(blocks.count, panels.count):
            for span in k.tile(columns, panels.width, number):
                for tile_rows, _ in blocks.each_tile(k, block):
                    sums = Sums(k, (tile_rows.size, span.size), b.at(0, span.start), panels, None, io.target)
                    sums.accumulate([a.at(row, 0) for row in tile_rows.indices()], depth, a.strides[1], 0, unroll=2)
                    io.finish(sums.results([[row] for row in tile_rows.indices()], span.start), axis=1)


BUILT_IN = TiledMatMul(RegisterTile(3, 2), block=6, unroll=2, prefetch=True)


def full_range(shape, dtype, seed):
    values = np.random.default_rng(seed).integers(dtype.min, dtype.max, shape, dtype, endpoint=True)
    values.flat[:2] = dtype.min, dtype.max
    return values


def product_variant(a, b, is_constant=True, order=None):
    types = tuple(TensorType(x.shape, DType.of(x.dtype)) for x in (a, b))
    inputs = Operand.dense(types[0], order), Operand.dense(types[1], constant=is_constant)
    return Variant(Task(WideMatMul(), types), inputs, Operand.dense(TensorType((len(a), b.shape[1]), INT32)))


def check_product(dot, target, depth, schedule=BUILT_IN, is_constant=True, order=None):
    a = full_range((7, depth), dot.left, seed=0)
    b = full_range((depth, 2 * target.lanes + 5), dot.right, seed=1)
    variant = product_variant(a, b, is_constant, order)
    got = run_kernel(variant, schedule, target, [a, b])
    np.testing.assert_array_equal(got, a.astype("int32") @ b.astype("int32"))
    return variant


@pytest.mark.parametrize("dot", [BYTES, WORDS, replace(BYTES, by_lane=True)], ids=["bytes", "words", "by lane"])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"depth": 40}, id="whole words"),
        pytest.param({"depth": 21}, id="part of a word"),
        pytest.param({"depth": 22, "order": (1, 0)}, id="inputs apart"),
        pytest.param({"depth": 23, "is_constant": False}, id="packed at run time"),
        pytest.param({"depth": 23, "is_constant": False, "schedule": InPlace()}, id="weights in place"),
    ],
)
def test_the_register_tile_multiplies_with_a_new_row(add_row, dot, case):
    add_row(dot, widening)
    check_product(dot, NATIVE, **case)


@pytest.mark.skipif(NATIVE.architecture != "x86_64", reason="it runs x86 code")
def test_a_row_reaches_its_instruction(add_row):
    dot = replace(WORDS, name="pmaddwd", architecture="x86_64", temporaries=1)
    add_row(dot, pmaddwd)
    target = resolve_target("sse2")
    variant = check_product(dot, target, depth=33)
    module = render_for_processor(BUILT_IN.lower(variant, target), target)
    assert "pmaddwd" in assembly(module.text, target)


def test_a_variant_has_a_dot_once_a_row_runs_everywhere(add_row):
    variant = product_variant(np.zeros((2, 4), UINT8), np.zeros((4, 2), INT8))
    add_row(replace(BYTES, architecture="aarch64"), widening)
    assert not has_dot(variant)
    add_row(BYTES, widening)
    assert has_dot(variant)


def test_tiles_and_estimates_follow_the_row():
    target = TARGETS["avx2"]
    tile = RegisterTile(6, 2)
    in_floats = product_cycles(tile, target, 60, 64, 4096, unroll=4)
    assert product_cycles(tile, target, 60, 64, 4096, unroll=4, dot=BYTES) == pytest.approx(in_floats / 4, rel=0.01)
    assert tile in register_tiles(target, 60, 64, BYTES)
    assert tile not in register_tiles(target, 60, 64, replace(BYTES, temporaries=2))


def test_each_target_takes_the_first_row_that_it_can_run():
    rows = {name: TARGETS[name].dot(FLOAT32) for name in ("avx2", "sse2", "neon")}
    assert [row.name for row in rows.values()] == ["fma", "multiply_then_add", "fma"]
    assert [name for name, row in rows.items() if row.by_lane] == ["neon"]
    with pytest.raises(TypeError, match="no dot instruction for uint8 and int8"):
        TARGETS["avx2"].dot(UINT8, INT8)
