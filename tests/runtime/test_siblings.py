"""Kernels with the same code share a launch on many threads, if none needs the result of another."""

import numpy as np
import pytest
from onnx import numpy_helper
from runtime.flow_models import model_of

import strop
from strop.codegen.cpu.segments import SegmentWriter
from strop.runtime.model import time_kernels

# The third product reads a tensor that dies with it. The last two have the same code too, but form a chain.
PRODUCTS = """g (float[{rows}, 48] x) => (float[{rows}, 48] y) {{
    a = Relu(x)
    b = Neg(x)
    both = Softmax(a)
    other = Softmax(b)
    q = MatMul(both, w0)
    k = MatMul(both, w1)
    v = MatMul(other, w2)
    qk = MatMul(q, w3)
    qkk = MatMul(qk, w4)
    y = Sum(q, k, v, qk, qkk)
}}"""


@pytest.mark.parametrize(("rows", "precision"), [(40, "float32"), pytest.param("N", "int16", marks=pytest.mark.system)])
def test_siblings_compute_what_they_do_apart(rows, precision, monkeypatch):
    noise = np.random.default_rng(0)
    model = model_of(PRODUCTS.format(rows=rows))
    weights = (noise.standard_normal((48, 48), "float32") for _ in range(5))
    model.graph.initializer.extend(numpy_helper.from_array(x, f"w{number}") for number, x in enumerate(weights))
    pipeline = strop.Pipeline(precisions=precision, disabled="fuse")
    apart = strop.compile(model, threads=2, pipeline=pipeline)

    sizes = []
    launch = SegmentWriter._launch_siblings
    monkeypatch.setattr(
        SegmentWriter, "_launch_siblings", lambda self, x: sizes.append(1 + len(x.call.siblings)) or launch(self, x)
    )
    together = strop.compile(model, threads=5, pipeline=pipeline)
    assert sizes == [2, 3]

    for count in (0, 1, 40, 300) if rows == "N" else (rows,):
        feeds = {"x": noise.standard_normal((count, 48), "float32")}
        np.testing.assert_allclose(together.run(None, feeds)[0], apart.run(None, feeds)[0], atol=1e-4)
    seconds = time_kernels(together, feeds)
    assert seconds[4] == seconds[5] == seconds[6]
