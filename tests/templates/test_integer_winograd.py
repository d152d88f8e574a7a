"""Where Winograd convolution of bytes ends. `test_integer_convolutions.py` has its random cases."""

import numpy as np
import pytest
from codegen.harness import NATIVE, run_kernel

from strop.codegen.space import default_schedule
from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops.integer_products import IntegerConv
from strop.targets import resolve_target
from strop.templates import Workload
from strop.templates.cpu.integer_winograd import IntegerWinograd
from strop.templates.register_tile import RegisterTile


def convolution(channels, filters, size):
    x = TensorType((1, channels, size, size), "uint8")
    weights = TensorType((filters, channels, 3, 3), "int8")
    zero = TensorType((), "uint8")
    task = Task(IntegerConv((1, 1), (1, 1), (0, 0, 0, 0), 1), (x, weights, zero))
    inputs = Operand.dense(x, channels_last(4)), Operand.dense(weights, constant=True), Operand.dense(zero)
    return Variant(task, inputs, Operand.dense(task.output, channels_last(4)))


@pytest.mark.system
@pytest.mark.parametrize(("value", "zero"), [(255, 0), (0, 255)])
def test_the_deepest_convolution_that_it_takes_does_not_overflow(value, zero):
    variant = convolution(1827, 1, 4)
    assert IntegerWinograd.applies(variant)
    assert not IntegerWinograd.applies(convolution(1828, 1, 4))
    arrays = [np.full(x.shape, fill, x.dtype) for x, fill in zip(variant.inputs, (value, -128, zero))]
    got = run_kernel(variant, IntegerWinograd(RegisterTile(1, 1), 6, False, False), NATIVE, arrays)
    np.testing.assert_array_equal(got, np.full((1, 1, 2, 2), 9 * 1827 * (value - zero) * -128))


@pytest.mark.parametrize(("target", "is_used"), [("avx2", True), ("neon", True), ("avx2-vnni", False)])
def test_it_is_the_default_only_with_no_instruction_for_bytes(target, is_used):
    workload = Workload(convolution(64, 64, 30), resolve_target(target))
    assert isinstance(default_schedule(workload), IntegerWinograd) == is_used
