"""Masked loads and stores touch only their active lanes, whatever the type and the stride."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built

from strop.compiler.build import build
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import least, symbol
from strop.ir.tensor import TensorType
from strop.ops import Elementwise
from strop.targets import TARGETS
from strop.templates import Template

LENGTH = symbol(0)
ZERO_OR_ONE = least(symbol(1), 1)


@dataclass(frozen=True)
class MaskedCopy(Template):
    template: ClassVar[str] = "masked_copy"
    handles_open_sizes: ClassVar[bool] = True

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        lanes = io.target.lanes
        for _ in k.parallel():
            for span in k.masked_tiles(io.output.shape[0], 2 * lanes, lanes):
                vector = io.inputs[0].load((span.start,), 0, span.size, span.active)
                io.finish([(vector, (span.start,))], 0, span.active)


def copy_variant(dtype, input_stride, output_stride):
    task = Task(Elementwise("identity"), (TensorType((LENGTH,), dtype),))
    return Variant(task, (Operand((LENGTH,), dtype, (input_stride,)),), Operand((LENGTH,), dtype, (output_stride,)))


each_layout = pytest.mark.parametrize(
    ("dtype", "input_stride", "output_stride"),
    [
        ("float32", 1, 1),
        ("int64", -1, 3),
        ("bool", 1, 1),
        ("float16", 0, 1),
        ("float32", ZERO_OR_ONE, 1),
        ("bool", ZERO_OR_ONE, 2),
    ],
    ids=str,
)


@each_layout
@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
def test_a_masked_copy_is_right_at_every_length(target, dtype, input_stride, output_stride):
    variant = copy_variant(dtype, input_stride, output_stride)
    built = build(variant, MaskedCopy(), target)
    for sizes in [(1, 1), (3, 0), (15, 1), (16, 0), (17, 1), (32, 1), (47, 0), (49, 1)]:
        fixed = variant.at(sizes)
        count = sizes[0] if fixed.inputs[0].strides[0] else 1
        values = ((np.arange(count) + 1) % 5).astype(dtype)
        copied = run_built(fixed, built.at(sizes), target, [values])
        np.testing.assert_array_equal(copied, np.broadcast_to(values, sizes[:1]))


@each_layout
def test_masks_build_for_a_processor_that_has_none(dtype, input_stride, output_stride):
    assert build(copy_variant(dtype, input_stride, output_stride), MaskedCopy(), TARGETS["neon"]).code
