"""Products and normalisations that fetch later rows ahead."""

from dataclasses import replace
from random import Random

import pytest
from codegen.harness import RUNNABLE
from draws import draws
from templates import cases, open_cases, test_open_sizes, test_templates

from strop.codegen.space import default_schedule
from strop.compiler.build import Rendered
from strop.graph.task import Operand, Task, Variant
from strop.ir.sizes import symbol
from strop.ir.tensor import TensorType
from strop.ops import MatMul, Softmax
from strop.targets import TARGETS
from strop.targets.facts import with_caches
from strop.templates import Workload
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.rows import Rows

KNOBS = {TiledMatMul: "next_rows", Rows: "prefetch"}
each_template = pytest.mark.parametrize("template", KNOBS, ids=lambda t: t.template)


@draws(8)
@each_template
def test_it_changes_no_answer(template, seed):
    draw, target = Random(f"later rows {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant = cases.variant(draw, template)
    schedule = cases.schedule(draw, template, variant, target)
    test_templates.check(draw, variant, replace(schedule, **{KNOBS[template]: True}), target)


@pytest.mark.system
@draws(6)
@each_template
def test_it_changes_no_answer_at_any_size(template, seed):
    draw, target = Random(f"later open rows {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = open_cases.variant(draw, template)
    schedule = test_open_sizes.any_schedule(draw, template, variant, target, requests)
    test_open_sizes.check(draw, variant, replace(schedule, **{KNOBS[template]: True}), target, requests)


@each_template
def test_it_is_the_default_for_large_tensors_on_a_server(template):
    def variant_of(rows):
        x, weights = TensorType((rows, 256)), TensorType((256, 256))
        task = Task(MatMul(), (x, weights)) if template is TiledMatMul else Task(Softmax((1,)), (x,))
        inputs = (Operand.dense(x), Operand.dense(weights, None, True))
        return Variant(task, inputs[: len(task.inputs)], Operand.dense(task.output))

    knob, server, large = KNOBS[template], TARGETS["avx512"], variant_of(2000)
    schedule = default_schedule(Workload(large, server))
    assert schedule.knobs[knob]
    assert not default_schedule(Workload(variant_of(64), server)).knobs[knob]
    assert not default_schedule(Workload(large, TARGETS["avx2"])).knobs[knob]
    both = (schedule, replace(schedule, **{knob: False}))
    assert len({Rendered(each.lower(large, server), server).digest for each in both}) == 2


def test_a_few_rows_prefetch_near_their_sums_on_amd_and_not_on_a_xeon():
    x, weights = TensorType((symbol(0), 384)), TensorType((384, 1536))
    task = Task(MatMul(), (x, weights))
    variant = Variant(task, (Operand.dense(x), Operand.dense(weights, None, True)), Operand.dense(task.output))
    digests = set()
    for processor, is_near in (("AMD EPYC", True), ("Intel(R) Xeon(R)", False)):
        target = with_caches(TARGETS["avx512"], {}, processor)
        schedule = default_schedule(Workload(variant, target, cold=True, expected=(((64,), 1.0),)))
        assert (schedule.prefetch, schedule.near) == (True, is_near)
        digests.add(Rendered(schedule.lower(variant, target), target).digest)
    assert len(digests) == 2
