"""Automatic schedules on random definitions, in random layouts, against the definition's own evaluation."""

from functools import partial
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, plain_variant, run_kernel
from draws import draws
from templates import cases, reference

from strop import extend
from strop.codegen.space import Space, default_schedule
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.targets import TARGETS
from strop.templates import Workload
from strop.templates.auto import Auto
from strop.templates.template import Scope


def window(draw):
    """A padded, strided sliding window; wide enough, at times, for its borders to be split off."""
    c, f, h, w, taps = (draw.choice(sizes) for sizes in ((1, 3, 8), (1, 4, 19), (1, 5, 30), (7, 33, 90), (2, 3, 5)))
    step, reducer = draw.choice((1, 1, 2, 3, 5)), draw.choice(("sum", "sum", "max"))
    fill, clamps = draw.choice((0, 1.5)), draw.random() < 0.3

    def define(x, k):
        def at(c, i, j):
            return x[c, extend.clamp(i, 0, h - 1), extend.clamp(j, 0, w - 1)] if clamps else x.padded((c, i, j), fill)

        shape = (f, h, w // step)
        return extend.reduce(
            reducer, shape, (c, 3, taps), lambda f, i, j, c, r, s: at(c, i + r - 1, j * step - s + 1) * k[f, c, r, s]
        )

    return define, [(c, h, w), (f, c, 3, taps)]


def pairs(draw):
    m, n, depth = draw.choice((1, 5, 37)), draw.choice((1, 7, 50)), draw.choice((2, 13, 100, 700))
    term = draw.choice((lambda a, b: abs(a - b), lambda a, b: extend.tanh(a) * b, lambda a, b: a * b * a))
    reducer = draw.choice(("sum", "sum", "min"))

    def define(a, b):
        total = extend.reduce(reducer, (m, n), (depth,), lambda i, j, k: term(a[i, k], b[j, k]))
        return extend.compute((m, n), lambda i, j: total[i, j] + extend.cast(j, "float32"))

    return define, [(m, depth), (n, depth)]


def few_results(draw):
    results, length = draw.choice((1, 3, 20)), draw.choice((9001, 40000))

    def define(x, k):
        return extend.reduce("sum", (results,), (length,), lambda i, r: abs(x[i, r]) + k[r % 7])

    return define, [(results, length), (7,)]


def stencils(draw):
    size, rounds = draw.choice((9, 150)), draw.choice((2, 5))

    def smoothed(x):
        return extend.compute(x.shape, lambda i, j: (x.padded((i - 1, j), 0) + x[i, j] + x.padded((i, j + 1), 0)) / 2)

    def define(x):
        for _ in range(rounds):
            x = smoothed(x)
        return x

    return define, [(size, size + 1)]


def looked_up(draw):
    rows, width = draw.choice((3, 21)), draw.choice((5, 40))

    def define(table, keys):
        def term(i, j, r):
            return table[extend.cast(abs(keys[i, r]) * 4, "int64"), j] * extend.cast(r + j, "float32")

        return extend.reduce("sum", (rows, width), (6,), term)

    return define, [(11, width), (rows, 6)]


def task_of(define, shapes):
    types = tuple(map(TensorType, shapes))
    (op,) = extend.operator(define).tracer.trace(types, {})
    return Task(op, types)


@draws(10)
@pytest.mark.parametrize("kind", [window, pairs, few_results, stencils, looked_up])
def test_any_schedule_computes_a_custom_operator(kind, seed):
    draw, target = Random(f"{kind.__name__} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    task = task_of(*kind(draw))
    inputs = [cases.operand(draw, x, broadcasts=False) for x in task.inputs]
    inputs[-1] = Operand(inputs[-1].shape, "float32", inputs[-1].strides, constant=draw.random() < 0.5)
    variant = Variant(task, tuple(inputs), cases.operand(draw, task.output, broadcasts=False))
    schedule = Space(Workload(variant, target, scope=Scope(wide=seed % 3 == 0))).draw(draw)
    arrays = [np.random.default_rng(seed).standard_normal(x.shape, "float32") for x in inputs]
    print(variant, schedule, target, sep="\n")
    got = run_kernel(variant, schedule, target, arrays, threads=draw.randint(1, 3))
    assert reference.error(got, task.op.evaluate(*arrays)) < 1e-5


def on_default_schedule(define, *arrays, constants=()):
    (op,) = extend.operator(define).tracer.trace([TensorType(x.shape, x.dtype.name) for x in arrays], {})
    variant = plain_variant(op, *arrays, constants=constants)
    return run_kernel(variant, default_schedule(Workload(variant, RUNNABLE[0])), RUNNABLE[0], arrays)


@pytest.mark.parametrize("constants", [(), (1,), (0, 1)])
def test_floats_may_choose_the_rows_that_are_summed(constants):
    def define(table, keys):
        return extend.reduce("sum", (3, 20), (6,), lambda i, j, r: table[extend.cast(keys[i], "int64"), r, j])

    table, keys = np.arange(600, dtype="float32").reshape(5, 6, 20), np.float32([4.5, 0, 2])
    np.testing.assert_array_equal(
        on_default_schedule(define, table, keys, constants=constants), table[[4, 0, 2]].sum(1)
    )


@pytest.mark.parametrize(
    ("rounds", "element", "in_numpy"),
    [
        (99, lambda x, i: (x[i] * 5 + 1) ^ 3, lambda x, i: (x * 5 + 1) ^ 3),
        (16, lambda x, i: x[x[i]], lambda x, i: x[x]),
        (20, lambda x, i: x[i % 7 * 9 + i // 7], lambda x, i: x[i % 7 * 9 + i // 7]),
    ],
    ids=["arithmetic", "pointer jumping", "shuffles"],
)
def test_a_long_chain_of_stages_compiles(rounds, element, in_numpy):
    def define(x):
        for _ in range(rounds):
            x = extend.compute(x.shape, partial(element, x))
        return x

    start = expected = np.random.default_rng(0).permutation(63)
    for _ in range(rounds):
        expected = in_numpy(expected, np.arange(63))
    np.testing.assert_array_equal(on_default_schedule(define, start), expected)


@draws(4)
@pytest.mark.parametrize("template", [t for t in cases.TASKS if t is not Auto], ids=lambda t: t.template)
def test_a_wide_space_holds_the_usual_one_and_is_as_right(template, seed):
    draw, target = Random(f"wide {template.template} {seed}"), RUNNABLE[0]
    variant = cases.variant(draw, template)
    usual, wide = (Space(Workload(variant, target, scope=Scope(wide=is_wide))).choices for is_wide in (False, True))
    assert Auto in wide and all(set(values) <= set(wide[template][name]) for name, values in usual[template].items())
    added = {
        name: [x for x in values if x not in usual[template][name]] or values for name, values in wide[template].items()
    }
    schedule, inputs = template(*map(draw.choice, added.values())), cases.arrays(draw, variant)
    results = cases.expected(variant, inputs)
    largest = [np.abs(result[np.isfinite(result)]).max(initial=1) for result in results]
    allowed = max(10 * schedule.error(Workload(variant, target)), 1e-5) * max(largest) / largest[-1]
    assert reference.error(run_kernel(variant, schedule, target, inputs), results[-1]) < allowed


def test_a_plain_product_gets_a_full_register_tile_and_packed_weights():
    task = task_of(
        lambda a, b: extend.reduce("sum", (96, 64), (80,), lambda i, j, k: a[i, k] * b[k, j]), [(96, 80), (80, 64)]
    )
    inputs = (Operand.dense(task.inputs[0]), Operand.dense(task.inputs[1], constant=True))
    variant, target = Variant(task, inputs, Operand.dense(task.output)), TARGETS["avx2"]
    schedule = default_schedule(Workload(variant, target))
    assert schedule.vector == 0 and schedule.tile.rows * schedule.tile.vectors >= 10
    assert list(schedule.lower(variant, target).packings) == [1]
