"""Matrix products of bytes give NumPy's sums exactly, and floats by bytes those of the widened weights."""

from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_built
from draws import draws
from templates import cases, integer_cases, open_cases
from templates.test_integer_convolutions import any_target

from strop.compiler.build import build
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol, value_of
from strop.ir.tensor import TensorType
from strop.ops.integer_products import IntegerMatMul
from strop.templates import Workload
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.register_tile import RegisterTile

pytestmark = pytest.mark.system


def runs(draw, target, variant_for):
    """Build one kernel, often with open sizes. Yield the variant and its code at a few sizes."""
    while True:
        task, sizes = cases.matmul(draw), []
        if draw.random() < 0.6:
            task, sizes = open_cases.opened(draw, task)
        variant, meanings = with_own_symbols(variant_for(*task.inputs))
        if TiledMatMul.applies(variant):
            break
    others = [[draw.choice(open_cases.EDGES) for _ in sizes] for _ in range(4 if sizes else 0)]
    requests = [request for request in (sizes, *others) if open_cases.is_valid(task, request)]
    values = [tuple(value_of(meaning, request) for meaning in meanings) for request in requests]
    choices = TiledMatMul.choices(Workload(variant.at(values[0]), target, threads=16))
    schedule = TiledMatMul(*map(draw.choice, choices.values()))
    print(variant, schedule, target, values, sep="\n")
    built = build(variant, schedule, target)
    return [(variant.at(own), built.at(own)) for own in values]


def with_layouts(draw, task, constant_share):
    inputs = [cases.operand(draw, tensor) for tensor in task.inputs]
    if isinstance(task.inputs[1].size, int) and draw.random() < constant_share:
        inputs[1] = Operand.dense(task.inputs[1], constant=True)
    return Variant(task, tuple(inputs), cases.operand(draw, task.output, broadcasts=False))


@draws(12)
def test_any_schedule_gives_the_exact_sums(seed):
    draw, target = Random(f"byte product {seed}"), any_target(seed)

    def variant_for(a, b):
        inputs = TensorType(a.shape, "uint8"), TensorType(b.shape, "int8"), TensorType((), "uint8")
        return with_layouts(draw, Task(IntegerMatMul(), inputs), 0.5)

    for variant, built in runs(draw, target, variant_for):
        extremes = [np.broadcast_to(np.array(n, x.dtype), x.shape) for n, x in zip((255, -128, 0), variant.inputs)]
        for a, b, zero in (integer_cases.arrays(draw, variant), extremes):
            got = run_built(variant, built, target, [a, b, zero], threads=draw.randint(1, 3))
            np.testing.assert_array_equal(got, (a.astype("int32") - zero) @ b.astype("int32"))


@pytest.mark.parametrize("target", [NATIVE, RUNNABLE[-2]], ids=["new", "old"])
def test_a_transposed_right_side_is_packed_by_words(target):
    types = TensorType((3, 24), "uint8"), TensorType((24, symbol(0)), "int8"), TensorType((), "uint8")
    task = Task(IntegerMatMul(), types)
    inputs = Operand.dense(types[0]), Operand.dense(types[1], (1, 0)), Operand.dense(types[2])
    variant = Variant(task, inputs, Operand.dense(task.output))
    built = build(variant, TiledMatMul(RegisterTile(3, 2), block=3, unroll=2, prefetch=False), target)
    for columns in (1, 37):
        fixed = variant.at([columns])
        a, b, zero = integer_cases.arrays(Random(columns), fixed)
        got = run_built(fixed, built.at([columns]), target, [a, b, zero])
        np.testing.assert_array_equal(got, (a.astype("int32") - zero) @ b.astype("int32"))
