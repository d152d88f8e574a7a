"""The oracle passes every right quantised kernel, and notices the least fault in one."""

import numpy as np
import pytest
from codegen.harness import NATIVE
from draws import draws
from quantized_models import QuantizedNetwork

from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.task import Operand, Task, Variant
from strop.ir.dtypes import BYTE_TABLE
from strop.ir.tensor import TensorType
from strop.measure.work import kernels
from strop.measure.work.oracle import Oracle, oracles_of
from strop.ops import Elementwise
from strop.ops.epilogue import Argument, EpilogueStep, StepResult
from strop.ops.integer_products import IntegerMatMul
from strop.templates import Workload

ROWS, DEPTH, COLUMNS = 200, 96, 64
SCALE, ZERO = TensorType(()), TensorType((), "uint8")
SCALED = [("add", TensorType((COLUMNS,), "int32")), ("to_float32",), ("mul", TensorType((COLUMNS,)))]
EPILOGUES = {
    "plain": [*SCALED, ("round_to", ZERO)],
    "table": [*SCALED, ("round_to", ZERO), ("look_up", TensorType((), BYTE_TABLE))],
    "rounded_twice": [*SCALED, ("round_to", ZERO), ("dequantize", SCALE, ZERO), ("quantize", SCALE, ZERO)],
    "gelu": [*SCALED, ("gelu",), ("quantize", SCALE, ZERO)],
    "sigmoid_and_tanh": [
        *SCALED,
        *[("sigmoid",), ("quantize", SCALE, ZERO), ("dequantize", SCALE, ZERO)],
        *[("tanh",), ("quantize", SCALE, TensorType((), "uint16"))],
    ],
}


def product_with(epilogue):
    """Each step of the epilogue is a function of the step before, and of new inputs of the given types."""
    types = [TensorType((ROWS, DEPTH), "uint8"), TensorType((DEPTH, COLUMNS), "int8"), ZERO]
    task = Task(IntegerMatMul(), tuple(types))
    result, steps = task.output, []
    for function, *inputs in epilogue:
        arguments = [Argument(len(types) + number) for number in range(len(inputs))]
        steps.append(EpilogueStep(function, (StepResult(len(steps)), *arguments)))
        result = Elementwise(function).output_type(result, *inputs)
        types += inputs
    operands = [Operand.dense(tensor, constant=number > 0) for number, tensor in enumerate(types)]
    return Variant(task, tuple(operands), Operand.dense(result), tuple(steps))


def output_from(oracle, change_sums=lambda sums, x, weights: sums, functions=None):
    """Compute the kernel in NumPy, with a fault in its sums or with other `functions`."""
    arrays = [buffer.read() for buffer in oracle.inputs]
    x, weights = arrays[0].astype(np.int32), arrays[1].astype(np.int32)
    value = change_sums((x - arrays[2]) @ weights, x, weights).astype(np.int32)
    for step in oracle.variant.steps:
        function = (functions or {}).get(step.function, Elementwise(step.function).evaluate)
        value = function(value, *(arrays[arg.number] for arg in step.args[1:]))
    return value


def fault_in(oracle, values):
    oracle.output.write(values)
    return oracle.judge(2e-5)[1]


def fault_of_trial(variant):
    workload = Workload(variant, NATIVE)
    schedule = default_schedule(workload)
    kernels.consult_oracle(variant)
    return kernels.verify(workload, schedule, build(variant, schedule, NATIVE)).fault


@pytest.mark.system
@pytest.mark.parametrize("name", ["table", "gelu", "sigmoid_and_tanh"])
def test_a_right_kernel_passes(name):
    assert fault_of_trial(product_with(EPILOGUES[name])) == ""


@pytest.mark.parametrize("name", ["plain", "table", "rounded_twice"])
def test_outputs_spread_over_their_range_and_are_judged_exactly(name):
    oracle = Oracle(product_with(EPILOGUES[name]))
    right = output_from(oracle)
    assert len(np.unique(right)) > 200
    assert np.bincount(right.ravel()).max() < 0.1 * right.size
    assert fault_in(oracle, right) == ""
    right[-1, -1] ^= 1
    assert fault_in(oracle, right).startswith("1 of ")


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_term_that_is_missing_from_one_column_shows(name):
    def without_a_term(sums, x, weights):
        step = abs(weights[:, 5]).argmax()
        sums[:, 5] -= x[:, step] * weights[step, 5]
        return sums

    oracle = Oracle(product_with(EPILOGUES[name]))
    assert "values are wrong" in fault_in(oracle, output_from(oracle, without_a_term))


def test_one_draw_has_255_against_minus_128_throughout_and_shows_a_sum_that_is_off_by_one():
    _, extreme = oracles_of(product_with(EPILOGUES["plain"]))
    assert [np.unique(buffer.read()).tolist() for buffer in extreme.inputs[:3]] == [[255], [-128], [0]]
    assert fault_in(extreme, output_from(extreme)) == ""
    assert "values are wrong" in fault_in(extreme, output_from(extreme, lambda sums, x, weights: sums + 1))


@pytest.mark.parametrize(("error", "passes"), [(3e-6, True), (-3e-6, True), (1e-3, False)])
def test_an_approximate_function_may_turn_a_rounding_only_next_to_a_tie(error, passes):
    oracle = Oracle(product_with(EPILOGUES["gelu"]))
    values = output_from(oracle, functions={"gelu": lambda x: Elementwise("gelu").evaluate(x) + np.float32(error)})
    assert (values != output_from(oracle)).any()
    assert (fault_in(oracle, values) == "") == passes


@pytest.mark.system
@draws(4)
def test_no_kernel_of_a_quantised_network_is_called_wrong(seed):
    graph = prepare(QuantizedNetwork(seed).model(), Options.of()).graph
    for variant in [*graph.variants(), *graph.joint_variants()]:
        assert fault_of_trial(variant) == "", variant
