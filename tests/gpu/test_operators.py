"""Memory of every type, reductions of it, and the operators that are written in loop IR, on a GPU."""

from random import Random

import numpy as np
import pytest
from codegen.test_arithmetic import edges
from gpu.harness import each_api, run_kernel, run_op, target_for
from templates import cases

from strop import ops
from strop.codegen.space import Space
from strop.graph.task import Task, Variant
from strop.ir.tensor import TensorType
from strop.measure.work.integers import wide_integers
from strop.ops.determinant import Determinant
from strop.ops.roi_align import RoiAlign
from strop.ops.scatter import Scatter
from strop.ops.top_k import TopIndices
from strop.templates import Workload

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
RANDOM = np.random.default_rng(0)


def noise(dtype, *shape):
    """Integers cover their type's whole range."""
    if "int" in dtype:
        return wide_integers(TensorType(shape, dtype), RANDOM)
    return RANDOM.random(shape) < 0.5 if dtype == "bool" else RANDOM.standard_normal(shape).astype(dtype)


def indices(dtype, extent, *shape):
    return RANDOM.integers(-extent, extent, shape).astype(dtype)


BOXES = np.float32([[0, 0, 6, 5], [1.5, 2.25, 3, 9], [-4, -4, 1, 1]])
CASES = {
    "top of floats": (TopIndices(1, 5), np.append(noise("float32", 3, 40), np.float32([[np.nan]] * 3), 1)),
    "least of bytes": (TopIndices(0, 3, largest=False), noise("int8", 9, 70)),
    "top of int64": (TopIndices(1, 7), noise("int64", 2, 7)),
    "scatter of sums": (
        Scatter((5, 19), 0, "add"),
        noise("float32", 5, 19),
        indices("int64", 5, 8, 1),
        noise("float32", 8, 19),
    ),
    "scatter of bytes": (Scatter((70, 5), 1), noise("uint8", 70, 5), indices("int32", 5, 70, 3), noise("uint8", 70, 3)),
    "scatter of bools": (
        Scatter((9, 5), 1, "max"),
        noise("bool", 1, 5),
        indices("int64", 5, 9, 4),
        noise("bool", 9, 4),
    ),
    "determinant": (Determinant(), noise("float32", 70, 4, 4)),
    "regions": (RoiAlign((2, 3), "avg", 0, 1.0, True), noise("float32", 2, 5, 7, 8), BOXES, np.int64([1, 0, 1])),
    "sum of int64": (ops.Reduce("sum", (1,)), noise("int64", 3, 200)),
    "product of bytes": (ops.Reduce("product", (0,)), noise("int8", 40, 7) | 1),
    "least of uint16": (ops.Reduce("min", (0, 1)), RANDOM.integers(0, 1 << 16, (40, 7), "uint16")),
    "any of bools": (ops.Reduce("max", (1,)), RANDOM.random((9, 64)) < 0.01),
    "product of int32": (ops.MatMul(), noise("int32", 5, 33), noise("int32", 33, 9)),
    "transposed halves": (ops.Transpose((1, 0)), noise("float16", 37, 5)),
    "choice of int16": (ops.Elementwise("where"), noise("bool", 7, 1), noise("int16", 7, 9), noise("int16", 9)),
}


def operator_case(name, target, seed=0):
    """In a random layout, with a random schedule."""
    (op, *arrays), draw = CASES[name], Random(f"{name} {target.name} {seed}")
    task = Task(op, tuple(TensorType(x.shape, x.dtype.name) for x in arrays))
    *inputs, output = (cases.operand(draw, x, broadcasts=False) for x in (*task.inputs, task.output))
    variant = Variant(task, tuple(inputs), output)
    return variant, Space(Workload(variant, target)).draw(draw), arrays


@each_api
@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_numpy(api, name):
    variant, schedule, arrays = operator_case(name, target := target_for(api))
    got, want = run_kernel(variant, schedule, target, arrays), variant.task.op.evaluate(*arrays)
    if want.dtype == "float32":
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


@each_api
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_index_leads_outside_a_buffer(api, dtype):
    x, places = np.float32([10, 11, 12]), np.append(edges(dtype), np.int64([1 << 32, -1 << 32]).astype(dtype))
    np.testing.assert_array_equal(run_op(api, ops.Gather(0), x, places), x[places.clip(-3, 2)])
