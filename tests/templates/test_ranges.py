"""Any kernel can find the parameters for the dynamic quantisation of its output."""

from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, plain_variant, run_kernel
from draws import draws
from msgspec import structs
from templates import cases, open_cases, reference
from templates.test_open_sizes import any_schedule

from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.extend import Template
from strop.graph.task import Operand
from strop.measure.work import kernels
from strop.ops import Elementwise
from strop.ops.quantization import QuantizationParameters
from strop.templates import Workload
from strop.templates.cpu.range_scan import RangeScan

WRITERS = [template for template in cases.TASKS if template is not RangeScan]


def with_header(variant):
    """Models give a header only to a tensor with no gaps."""
    order = np.argsort([-abs(stride) if isinstance(stride, int) else -np.inf for stride in variant.output.strides])
    return replace(variant, output=structs.replace(Operand.dense(variant.output.type, order.tolist()), header=True))


def fault_of(variant, schedule, built, target=NATIVE, threads=2):
    kernels.consult_oracle(variant)
    return kernels.verify(Workload(variant, target, threads), schedule, built).fault


def float_variant(draw_variant, template):
    """Return the first draw, or its first part, that writes floats and that the template takes with a header."""
    for _ in range(50):
        variant, *rest = draw_variant()
        if variant.output.dtype == "float32" and template.applies(with_header(variant)):
            return with_header(variant), *rest
    pytest.skip("it writes no floats")


@pytest.mark.system
@draws(2)
@pytest.mark.parametrize("template", WRITERS, ids=lambda t: t.template)
def test_any_schedule_finds_the_range_of_what_it_stores(template, seed):
    draw, target = Random(f"range {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    (variant,) = float_variant(lambda: [cases.variant(draw, template)], template)
    schedule = cases.schedule(draw, template, variant, target)
    assert not fault_of(variant, schedule, build(variant, schedule, target), target)


@pytest.mark.system
@draws(1)
@pytest.mark.parametrize("template", [t for t in WRITERS if t.handles_open_sizes], ids=lambda t: t.template)
def test_an_open_kernel_finds_the_range_at_every_size(template, seed):
    draw, target = Random(f"open range {template.template} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = float_variant(lambda: open_cases.variant(draw, template), template)
    schedule = any_schedule(draw, template, variant, target, requests)
    built = build(variant, schedule, target)
    for sizes in requests:
        assert not fault_of(variant.at(sizes), schedule, built.at(sizes), target)


def negation():
    return with_header(plain_variant(Elementwise("neg"), np.zeros(100, "float32")))


def test_the_oracle_checks_the_header():
    variant = negation()
    schedule = default_schedule(Workload(variant, NATIVE))
    plain = replace(variant, output=structs.replace(variant.output, header=False))
    assert fault_of(variant, schedule, build(variant, schedule, NATIVE)) == ""
    assert "scale and zero point" in fault_of(variant, schedule, build(plain, schedule, NATIVE))


@dataclass(frozen=True)
class InTwoSteps(Template):
    template: ClassVar[str] = "in_two_steps"

    @classmethod
    def applies(cls, variant):
        return True

    def emit(self, k, io):
        for (at,) in k.parallel(100):
            k.store(io.output.at(at), io.inputs[0].at(at).load() * 64)
            k.store(io.output.at(at), io.output.at(at).load() / -64)


def test_a_users_template_may_keep_other_values_in_its_output():
    assert fault_of(negation(), InTwoSteps(), build(negation(), InTwoSteps(), NATIVE)) == ""


def test_a_pass_of_its_own_is_exact_for_unusual_values():
    x = np.zeros(71, "float32")
    variant = plain_variant(QuantizationParameters(), x)
    for ends in [(0, -0.0), (1, 2), (-3, -1e-3), (-0.5, 254.5), (1e-45, 0), (-3e38, 3e38), (np.inf, -1), (-np.nan, 1)]:
        x[[3, 70]] = ends
        expected = reference.apply(QuantizationParameters(), x)
        np.testing.assert_array_equal(run_kernel(variant, RangeScan(16), NATIVE, [x]), expected)
        np.testing.assert_array_equal(QuantizationParameters().evaluate(x), expected)
