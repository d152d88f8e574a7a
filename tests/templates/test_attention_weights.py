"""The softmax inside attention's weights, at the edges of its loops and of its range."""

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built

from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops.attention import AttentionWeights
from strop.templates.cpu.attention_weights import SoftmaxOfProduct
from strop.templates.register_tile import RegisterTile

PLAINEST = min(RUNNABLE, key=lambda target: target.lanes)
WIDEST = max(RUNNABLE, key=lambda target: target.lanes)
FACTORS = np.array([1, 2, 0.5, 0.25, 4, 0.125, 1], "float32")  # powers of two, so that the scores are exact


@pytest.mark.parametrize(
    ("target", "keys", "counts"),
    [(WIDEST, symbol(0), (1, 63, 64, 65, 8300)), (PLAINEST, 2071, (2071,))],
    ids=["open", "fixed"],
)
def test_every_weight_is_accurate_however_small(target, keys, counts):
    task = Task(AttentionWeights(), (TensorType((FACTORS.size, 1)), TensorType((1, keys))))
    variant = Variant(task, tuple(map(Operand.dense, task.inputs)), Operand.dense(task.output))
    built = build(variant, SoftmaxOfProduct(RegisterTile(3, 2), tiles=1, unroll=2), target)
    noise = np.random.default_rng(0)
    for count in counts:
        row = noise.uniform(-300, -200, count).astype("float32")  # so the padding's zeros must not count as a peak
        row[1::5] = -np.inf
        got = run_built(variant.at((count,)), built.at((count,)), target, [FACTORS[:, None], row[None]], threads=2)
        exponents = np.outer(FACTORS, row - row.max()).astype("float64")
        want = np.exp(exponents) / np.exp(exponents).sum(1, keepdims=True)
        assert not got[:, 1::5].any()
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=3e-38)
        np.testing.assert_allclose(got[exponents > -3], want[exponents > -3], rtol=1.5e-6)
