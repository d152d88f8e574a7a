"""Matrix products whose depth is cut into slabs."""

from random import Random

import numpy as np
from codegen.harness import RUNNABLE, run_built
from draws import draws
from msgspec.structs import replace
from templates import reference

from strop import ops
from strop.compiler.build import build
from strop.graph.narrow import NARROW_DTYPES, rounded_to
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.register_tile import RegisterTile


@draws(16)
def test_slabs_add_up_to_the_product(seed):
    draw, target = Random(seed), RUNNABLE[seed % len(RUNNABLE)]
    is_constant = seed % 2 == 0
    rows = symbol(0) if seed % 5 < 3 else 23
    narrow = draw.choice((None, *NARROW_DTYPES)) if is_constant else None
    depth, columns = (50, 70) if is_constant or rows == 23 else (symbol(1), symbol(2))
    task = Task(ops.MatMul(), (TensorType((rows, depth)), TensorType((depth, columns))))
    b = replace(Operand.dense(task.inputs[1], None, is_constant), narrow=narrow)
    inputs = (Operand.dense(task.inputs[0], draw.sample(range(2), 2)), b)
    variant = Variant(task, inputs, Operand.dense(task.output))
    block, slab = draw.choice((6, 10, 100)), draw.choice((7, 16, 25))
    schedule = TiledMatMul(RegisterTile(3, 2), block, 2, True, slab, parts=draw.randint(1, 3))
    built = build(variant, schedule, target)
    noise = np.random.default_rng(seed)
    for sizes in [(1, 0, 3), (11, 16, 37), (20, 33, 64), (49, 50, 5)]:
        fixed = variant.at(sizes)
        arrays = [noise.standard_normal(x.shape, "float32") for x in fixed.inputs]
        if narrow:
            arrays[1] = rounded_to(narrow, arrays[1])
        got = run_built(fixed, built.at(sizes), target, arrays, threads=2)
        assert reference.error(got, arrays[0] @ arrays[1]) < 1e-5
