"""The oracle on operators that have no template."""

from dataclasses import dataclass
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_kernel
from draws import draws
from gpu.harness import target_for

from strop import extend, ops
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.expr import clamp
from strop.ir.tensor import TensorType
from strop.measure.work import kernels
from strop.measure.work.oracle import Oracle
from strop.ops.cumulative import Cumulative
from strop.ops.recurrent import Lstm, Rnn
from strop.templates import Workload

SIGMOID, TANH = ("sigmoid", ()), ("tanh", ())
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def variant_of(op, *types):
    task = Task(op.tracer.trace(types, {})[0] if isinstance(op, extend.Operator) else op, types)
    return Variant(task, tuple(map(Operand.dense, types)), Operand.dense(task.output))


def oracle_of(op, *types):
    return Oracle(variant_of(op, *types))


def fault_of_trial(variant, schedule, target):
    kernels.consult_oracle(variant)
    return kernels.verify(Workload(variant, target), schedule, build(variant, schedule, target)).fault


def fault_in(oracle, values):
    oracle.output.write(values)
    return oracle.judge(2e-5)[1]


def computed(oracle):
    schedule = default_schedule(Workload(oracle.variant, RUNNABLE[0]))
    return run_kernel(oracle.variant, schedule, RUNNABLE[0], [buffer.read() for buffer in oracle.inputs])


@pytest.mark.system
@pytest.mark.parametrize("op", [Rnn((TANH,)), Lstm((SIGMOID, TANH, TANH))], ids=["rnn", "lstm"])
def test_a_long_recurrence_is_judged_to_its_last_step(op):
    shapes = [(80, 1, op.gates * 64), (64, op.gates * 64), (op.parts, 1, 64)]
    oracle = oracle_of(op, *map(TensorType, shapes), TensorType((80, 1), "bool"))
    states = computed(oracle)
    assert fault_in(oracle, states) == ""
    states[-1, 0, 0, 0] += 0.01
    assert fault_in(oracle, states).startswith("1 of ")


def test_sums_that_lie_on_a_threshold_may_fall_either_way():
    @extend.operator
    def quantised(a, b):
        sums = extend.reduce("sum", (200, 200), (64,), lambda i, j, k: a[i, k] * b[k, j])
        return extend.compute(sums.shape, lambda i, j: extend.cast(sums[i, j] * 2048, "int32"))

    oracle = oracle_of(quantised, TensorType((200, 64)), TensorType((64, 200)))
    assert fault_in(oracle, computed(oracle)) == ""


def test_a_minimum_does_not_pass_for_a_product_of_integers():
    product = extend.operator(lambda a, b: extend.compute(a.shape, lambda i: a[i] * b[i]))
    oracle = oracle_of(product, *[TensorType((50,), "int32")] * 2)
    a, b = (buffer.read() for buffer in oracle.inputs)
    assert fault_in(oracle, a * b) == "" and "are wrong" in fault_in(oracle, np.minimum(a, b))


def test_an_unwritten_bool_does_not_pass_for_true():
    oracle = oracle_of(extend.operator(lambda a: extend.compute(a.shape, lambda i: a[i] < 99)), TensorType((9,)))
    assert "9 of 9 values are wrong" in oracle.judge(2e-5)[1] and fault_in(oracle, True) == ""


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors_are_judged(shape):
    oracle = oracle_of(extend.operator(lambda a: extend.compute(a.shape, lambda *i: -a[i])), TensorType(shape))
    assert fault_in(oracle, -oracle.inputs[0].read()) == "" and bool(fault_in(oracle, 9)) == (shape == ())


@dataclass(frozen=True)
class Adder(extend.Template):
    template = "adder"

    saturates: bool = extend.knob([False, True], "whether a sum stops at its type's limits, where it should wrap")

    @classmethod
    def applies(cls, variant):
        return True

    def estimate(self, workload):
        return 1.0

    def emit(self, k, io):
        dtype = io.variant.output.dtype
        limits = np.iinfo(dtype)
        for (i,) in k.parallel(*io.output.shape):
            a, b = (extend.cast(x.at(i).load(), "int64") for x in io.inputs)
            total = clamp(a + b, limits.min, limits.max) if self.saturates else a + b
            k.store(io.output.at(i), extend.cast(total, dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_a_kernel_that_saturates_is_caught(dtype):
    variant = variant_of(ops.Elementwise("add"), *[TensorType((40,), dtype)] * 2)
    assert fault_of_trial(variant, Adder(saturates=False), RUNNABLE[0]) == ""
    assert "values are wrong" in fault_of_trial(variant, Adder(saturates=True), RUNNABLE[0])


def test_a_product_of_bytes_whose_pairs_saturate_in_16_bits_is_caught():
    """As x86's `pmaddubsw` does."""

    @extend.operator
    def product(a, b):
        return extend.reduce(
            "sum", (8, 8), (16,), lambda i, j, k: extend.cast(a[i, k], "int32") * extend.cast(b[k, j], "int32")
        )

    oracle = oracle_of(product, TensorType((8, 16), "uint8"), TensorType((16, 8), "int8"))
    a, b = (buffer.read().astype("int32") for buffer in oracle.inputs)
    pairs = (a[:, :, None] * b).reshape(8, 8, 2, 8).sum(2)
    assert fault_in(oracle, pairs.sum(1)) == ""
    assert "values are wrong" in fault_in(oracle, pairs.clip(-32768, 32767).sum(1))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_reach_their_extremes_and_are_judged_to_the_last_bit(dtype):
    oracle = oracle_of(ops.Elementwise("identity"), TensorType((5,), dtype))
    x, limits = oracle.inputs[0].read(), np.iinfo(dtype)
    assert (x.min(), x.max()) == (limits.min, limits.max)
    fault = fault_in(oracle, np.where(x == limits.max, x - 1, x))
    assert fault.endswith(f"is {limits.max - 1} and should be {limits.max}")


def test_indices_stay_near_their_table_whose_values_do_not():
    oracle = oracle_of(ops.Gather(0), TensorType((300,), "int64"), TensorType((200,), "int64"))
    table, indices = (buffer.read() for buffer in oracle.inputs)
    assert table.max() == np.iinfo("int64").max
    assert (indices.min(), indices.max()) == (-300, 300) and len(set(indices)) > 50


def on_floats(formula):
    return extend.operator(lambda a, b: extend.compute(a.shape, lambda *i: formula(as_float(a[i]), as_float(b[i]))))


def as_float(x):
    return extend.cast(x, "float32")


INTEGER_OPERATORS = [
    *(
        (ops.Elementwise(name), 2)
        for name in ("div", "modulo", "remainder", "shift_left", "shift_right", "pow", "less")
    ),
    *((ops.Elementwise(name), 1) for name in ("abs", "to_float32", "to_float16", "to_int8")),
    (ops.MatMul(), 2),
    (ops.Reduce("sum", (1,)), 1),
    (Cumulative("sum", 1), 1),
    (ops.Gather(0), 2),
    (on_floats(lambda a, b: a * 0.1 - b * 0.3), 2),
    (on_floats(lambda a, b: extend.sin(a * 0.1 + b)), 2),
]


@draws(1)
@pytest.mark.parametrize(
    "api", [None, *(pytest.param(api, marks=pytest.mark.system) for api in ("opencl", "vulkan"))], ids=str
)
@pytest.mark.parametrize("number", range(len(INTEGER_OPERATORS)))
def test_no_right_kernel_on_integers_is_called_wrong(number, api, seed):
    draw = Random(f"{number} {api} {seed}")
    target = target_for(api) if api else draw.choice(RUNNABLE)
    op, count = INTEGER_OPERATORS[number]
    variant = variant_of(op, *[TensorType((13, 13), draw.choice(INTEGERS))] * count)
    assert fault_of_trial(variant, Space(Workload(variant, target)).draw(draw), target) == ""
