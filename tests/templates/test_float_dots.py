"""The conversions and the dot instructions for floats of 16 bits agree with NumPy, on every target."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from codegen.harness import plain_variant, run_built
from devices.on_agent import emulated_arm, run_on_agent

from strop.compiler.build import Rendered
from strop.extend import Template
from strop.graph.narrow import rounded_to
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from strop.ir.expr import cast, constant, dot, with_lanes
from strop.ir.narrow_numbers import narrow
from strop.ops import MatMul
from strop.targets import can_run, resolve_target
from strop.targets.host import missing_extensions
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.register_tile import RegisterTile

LANES = (1, 3, 4, 8, 16, 20, 32, 70)
WIDTH = max(LANES)
# The target, the type, and the instruction that multiplies it.
ROWS = [
    ("avx512-bf16", BFLOAT16, "vdpbf16ps"),
    ("avx2", FLOAT16, "widening"),
    *(
        pytest.param(*row, marks=pytest.mark.system)
        for row in [
            ("avx512", BFLOAT16, "widening"),
            ("sse2", BFLOAT16, "widening"),
            ("sse2", FLOAT16, "widening"),
            ("neon-bf16", BFLOAT16, "bfdot"),
            ("neon-fp16", FLOAT16, "fmla.8h"),
            ("neon", FLOAT16, "widening"),
        ]
    ),
]


@dataclass(frozen=True)
class RoundAndMultiply(Template):
    """For each number of lanes, one row of the output gets the start of `a` rounded, and the next a dot with `b`."""

    template: ClassVar[str] = "round_and_multiply"

    dtype: DType

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        a, b = (view.start for view in io.inputs)
        for _ in k.parallel(1):
            for number, lanes in enumerate(LANES):
                rounded = cast(narrow(io.inputs[0].at(2 * len(LANES) - 1, 0).load(lanes), self.dtype), FLOAT32)
                k.store(io.output.at(2 * number, 0), with_lanes(rounded, WIDTH))
                left, right = (narrow(x.load(2 * lanes), self.dtype) for x in (a, b))
                sums = dot(left, right, with_lanes(constant(7, FLOAT32), lanes))
                k.store(io.output.at(2 * number + 1, 0), with_lanes(sums, WIDTH))


def run(variant, schedule, target, arrays):
    built = Rendered(schedule.lower(variant, target), target).build()
    if can_run(target) and not missing_extensions(target.extensions):
        return run_built(variant, built, target, arrays)
    if target.architecture != "aarch64":
        pytest.skip("this processor lacks the instruction")
    with emulated_arm() as arm:
        return run_on_agent(arm, variant, built, target, arrays)


@pytest.mark.parametrize(("name", "dtype", "instruction"), ROWS)
def test_any_number_of_lanes_is_rounded_and_multiplied(name, dtype, instruction):
    target = resolve_target(name)
    assert target.dot(dtype).name == instruction
    random = np.random.default_rng(0)
    a = random.standard_normal((2 * len(LANES), 2 * WIDTH), np.float32)
    b = random.standard_normal((2 * WIDTH, WIDTH), np.float32)
    a[-1, 1:9] = np.nan, np.inf, -np.inf, 0, 1e30, -1e-30, 1 + dtype.epsilon / 2, 1 + dtype.epsilon * 1.5
    got = run(plain_variant(MatMul(), a, b), RoundAndMultiply(dtype), target, [a, b])

    products = rounded_to(dtype, a[0]).astype(float) * rounded_to(dtype, b.ravel()[: 2 * WIDTH])
    allowed = (dtype.epsilon if instruction == "fmla.8h" else 1e-6) * np.abs(products).max() * 2
    for rounded, sums, lanes in zip(got[::2], got[1::2], LANES, strict=True):
        np.testing.assert_array_equal(rounded[:lanes], rounded_to(dtype, a[-1, :lanes]))
        np.testing.assert_allclose(sums[:lanes], 7 + products.reshape(-1, 2).sum(1)[:lanes], rtol=0, atol=allowed)


@pytest.mark.system
@pytest.mark.parametrize(("name", "precision"), [("neon-fp16", "float16"), ("neon-bf16", "bfloat16")])
def test_deep_sums_of_any_size_keep_their_accuracy_on_arm(name, precision):
    """In sums of float16 alone, the positive rows would soon stop growing."""
    random = np.random.default_rng(0)
    a = np.abs(random.standard_normal((7, 4133), np.float32)) * np.float32([1, 1e30, 1e-30, 0, 1, 1, 1])[:, None]
    b = np.abs(random.standard_normal((4133, 21), np.float32))
    variant = plain_variant(MatMul(precision=precision), a, b, constants=[1])
    got = run(variant, TiledMatMul(RegisterTile(3, 2), 6, 4, True), resolve_target(name), [a, b])
    np.testing.assert_allclose(got, a.astype(float) @ b, rtol=1e-3)
