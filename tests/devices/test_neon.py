"""The templates' property tests for AArch64, under an emulator."""

from functools import partial
from random import Random

import numpy as np
import pytest
from devices.on_agent import emulated_arm, run_on_agent
from draws import draws
from graph.open_models import check_answers, kernel_by_kernel, random_open_net
from graph.test_random_flow import RandomModel
from templates import cases, integer_cases, reference

import strop
from strop.compiler.build import build
from strop.compiler.driver import compile_prepared
from strop.compiler.options import Options
from strop.compiler.prepare import prepare_open
from strop.targets import TARGETS, resolve_target
from strop.templates import Workload

pytestmark = pytest.mark.system
NEON = TARGETS["neon"]
ARM_TARGETS = ("neon", "neon-dotprod", "neon-i8mm")


@pytest.fixture(scope="module")
def arm():
    with emulated_arm() as machine:
        yield machine


@draws(2)
@pytest.mark.parametrize("template", cases.TASKS, ids=lambda t: t.template)
def test_any_schedule_computes_its_variant(arm, template, seed):
    draw = Random(f"neon {template.template} {seed}")
    variant = cases.variant(draw, template)
    schedule, inputs = cases.schedule(draw, template, variant, NEON), cases.arrays(draw, variant)
    print(variant, schedule, sep="\n")
    results = cases.expected(variant, inputs)
    got = run_on_agent(arm, variant, build(variant, schedule, NEON), NEON, inputs, threads=draw.randint(1, 3))
    # A step may shrink the values, but not the error that they already carry.
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    allowed = max(10 * schedule.error(Workload(variant, NEON)), 1e-5) * max(largest) / largest[-1]
    assert reference.error(got, results[-1]) < allowed


@draws(6)
@pytest.mark.parametrize("template", integer_cases.TASKS, ids=lambda t: t.template)
def test_a_convolution_of_bytes_gives_the_exact_sums(arm, template, seed):
    draw, target = (
        Random(f"neon bytes {template.template} {seed}"),
        resolve_target(ARM_TARGETS[seed % len(ARM_TARGETS)]),
    )
    variant = integer_cases.variant(draw, template)
    schedule, inputs = integer_cases.schedule(draw, template, variant, target), integer_cases.arrays(draw, variant)
    print(variant, schedule, target, sep="\n")
    got = run_on_agent(arm, variant, build(variant, schedule, target), target, inputs, threads=draw.randint(1, 3))
    np.testing.assert_array_equal(got, integer_cases.expected(variant, inputs))


@draws(10)
def test_a_random_graph_is_right_at_every_size(arm, seed):
    draw = Random(f"neon {seed}")
    net, model, outputs = random_open_net(draw)
    options = Options.of(target="neon", threads=draw.randint(1, 3))
    prepared = prepare_open(model, options)
    program, _ = compile_prepared(prepared, options, None, strict=False)
    guarded = kernel_by_kernel(prepared, options, partial(run_on_agent, arm, threads=options.threads))
    check_answers(
        net, model, outputs, [guarded, lambda feeds: arm.load_model(program, options.threads, feeds).run(True)]
    )


@draws(2)
def test_a_random_graph_with_branches_and_loops_is_right(arm, seed):
    model = RandomModel(100 + seed)
    loaded = arm.load_model(strop.compile(model.proto, target="neon")._program, 2, model.request())
    for _ in range(6):
        loaded.feed(feeds := model.request())
        model.assert_gives(feeds, loaded.run(is_checked=True))
