"""Convolutions of bytes give NumPy's sums exactly, in any layout, under any schedule, on every dot instruction."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, run_built, run_kernel
from draws import draws
from templates import integer_cases

from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.templates import Workload
from strop.templates.cpu.direct import DirectConv

pytestmark = pytest.mark.system
each_template = pytest.mark.parametrize("template", integer_cases.TASKS, ids=lambda t: t.template)


def any_target(seed):
    """Mostly this machine's own instruction, whose code is quick to build."""
    return RUNNABLE[seed // 3 % len(RUNNABLE)] if seed % 3 == 0 else NATIVE


@draws(14)
@each_template
def test_any_schedule_gives_the_exact_sums(template, seed):
    draw, target = Random(f"bytes {template.template} {seed}"), any_target(seed)
    variant = integer_cases.variant(draw, template)
    schedule = integer_cases.schedule(draw, template, variant, target)
    print(variant, schedule, target, sep="\n")
    inputs = integer_cases.arrays(draw, variant)
    got = run_kernel(variant, schedule, target, inputs, threads=draw.randint(1, 3))
    np.testing.assert_array_equal(got, integer_cases.expected(variant, inputs))
    workload = Workload(variant, target)
    assert Space(workload).allows(default_schedule(workload))


@draws(5)
@each_template
def test_one_kernel_gives_the_exact_sums_at_every_size(template, seed):
    draw, target = Random(f"open bytes {template.template} {seed}"), any_target(seed + 1)
    variant, requests = integer_cases.open_variant(draw, template)
    schedule = integer_cases.schedule(draw, template, variant.at(requests[0]), target)
    if template is DirectConv:
        schedule = replace(schedule, in_rows=draw.random() < 0.5)
    built = build(variant, schedule, target)
    for sizes in requests:
        print(variant, schedule, target, sizes, sep="\n")
        fixed = variant.at(sizes)
        inputs = integer_cases.arrays(draw, fixed)
        got = run_built(fixed, built.at(sizes), target, inputs, threads=draw.randint(1, 3))
        np.testing.assert_array_equal(got, integer_cases.expected(fixed, inputs))
