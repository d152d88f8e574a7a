"""Automatic schedules with open sizes, in shapes and in fields, against the operator's own evaluation at each size."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_built
from draws import draws
from templates import cases, reference
from templates.open_cases import EDGES

from strop import ops
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.errors import ShapeError
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant
from strop.ir.expr import apply, cast, clamp, where
from strop.ir.sizes import greatest, least, symbol, value_of
from strop.ir.sketch import sketch
from strop.ir.substitution import at_sizes
from strop.ir.tensor import TensorType, compute, reduce, scan
from strop.ops.determinant import Determinant
from strop.ops.non_zero import TrueIndices
from strop.ops.recurrent import Lstm
from strop.ops.resize import RepeatElements
from strop.ops.scatter import Scatter
from strop.ops.sorting import SortRows
from strop.ops.suppression import KeptBoxes
from strop.ops.top_k import TopIndices
from strop.templates import Workload
from strop.templates.auto import Auto
from strop.templates.template import Scope

A, B, C = map(symbol, range(3))


@dataclass(frozen=True)
class Defined(ops.Op):
    function: Callable

    def define(self, *inputs):
        return self.function(*inputs)


def window(draw):
    """It is padded so far that an empty image has an output."""
    step, reducer, clamps = draw.choice((1, 1, 2, 3)), draw.choice(("sum", "sum", "max")), draw.random() < 0.3
    channels, filters = draw.choice((1, 3, C)), draw.choice((1, 4, 19))

    def define(x, k):
        _, height, width = x.shape

        def term(i, r):
            row, column = i[1] + r[1] - 1, i[2] * step - r[2] + 1
            return x.padded((r[0], clamp(row, 0, height - 1) if clamps else row, column), 1.5) * k[i[0], *r]

        return reduce(reducer, (filters, height, width // step + 1), k.shape[1:], term)

    return Defined(define), [(channels, A, B), (filters, channels, 3, draw.choice((2, 5)))]


def pairs(draw):
    term = draw.choice((lambda a, b: apply("abs", a - b), lambda a, b: apply("exp", a) * b, lambda a, b: a * b))

    def define(a, b):
        total = reduce("sum", (a.shape[0], b.shape[0]), a.shape[1:], lambda i, r: term(a[i[0], *r], b[i[1], *r]))
        return compute(total.shape, lambda i: total[i] + cast(i[1], "float32"))

    depth = draw.choice((C, 13))
    return Defined(define), [(A, depth), (draw.choice((B, 8 * B + 3, 50)), depth)]


def stencils(draw):
    """A producer that is empty is read through `padded`, though the input is not empty."""

    def define(x):
        cut = compute((x.shape[0] - 1, x.shape[1]), lambda i: x[i[0] + 1, i[1]] * 2)
        return compute(x.shape, lambda i: cut.padded((i[0] - 1, i[1] + 1), 0) + cut.padded((i[0], i[1] - 2), 1) + x[i])

    return Defined(define), [(A + 1, B)]


def shifted(draw):
    """Bounds checks of every kind, with indices that rise or fall by any step."""
    checks = [(draw.randrange(4), draw.choice((1, 1, 2, -1, -3)), draw.choice((-2, 0, 3, 40))) for _ in range(3)]
    axis = draw.randrange(2)

    def define(x):
        size = x.shape[axis]

        def term(i, kind, step, offset):
            at = i[axis] * step + offset + (size if step < 0 else 0)
            index = (at, clamp(at, 0, size - 1), at % greatest(size, 1), i[axis])[kind]
            value = x.padded((i[0], index) if axis else (index, i[1]), 0.5)
            return where(at <= 5, value, -value) if kind == 3 else value

        return compute(x.shape, lambda i: sum(term(i, *check) for check in checks))

    return Defined(define), [(draw.choice((A, A, 130)), draw.choice((B, B, 131)))]


def long_sum(draw):
    shape = draw.choice([(A * 700,), (A, B * 90), (3, A, B, 20), (A, 600, B)])
    axes = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    return ops.Reduce(draw.choice(("sum", "max")), tuple(sorted(axes))), [shape]


def recurrence(draw):
    def running_total(x):
        zeros = compute(x.shape[1:], lambda i: cast(i[0] * 0, "float32"))
        totals = scan(x.shape[0], zeros, lambda total, time: compute(total.shape, lambda i: total[i] + x[time, *i]))
        return compute((x.shape[0] + 1, x.shape[1]), lambda i: totals.padded((i[0] - 1, i[1]), 0))

    if draw.random() < 0.5:
        return Defined(running_total), [(A, B)]
    op = Lstm((("sigmoid", ()), ("tanh", ()), ("tanh", ())), reverse=draw.random() < 0.5)
    return op, [(least(A, 9), B, 12), (3, 12), (2, B, 3), TensorType((least(A, 9), B), "bool")]


def movement(draw):
    pads = tuple(draw.choice((0, 1, 3, C, C % 2)) for _ in range(4))
    return draw.choice(
        [
            (ops.Pad(pads), [(A, B), ()]),
            (ops.Pad(pads), [(A, B), ()]),
            (ops.Pad(pads, draw.choice(("reflect", "edge", "wrap"))), [(A, B)]),
            (ops.Concat(1), [(5, A), (5, 1), (5, B), (5, C)]),
            (ops.Concat(0), [(A, C), (B, C)]),
            (ops.Reshape((B, 2, 3 * A)), [(A, 6, B)]),
            (ops.Reshape((A * B * C,)), [(A, B, C)]),
            (ops.Slice((C, B - 1), (2, -1), (A, B)), [(2 * A + C, B)]),
            (RepeatElements((2, 1, 3)), [(A, 5, B)]),
            (ops.Expand((A, B, C)), [(B, 1)]),
        ]
    )


def procedure(draw):
    axis = draw.randrange(2)
    indices = TensorType(draw.choice([(C, B), (C, 1)]), "int64")
    return draw.choice(
        [
            (TopIndices(axis, draw.choice((2, C, (A, B)[axis])), draw.random() < 0.5), [(A, B)]),
            (Scatter((A, B), 0, draw.choice(("none", "add", "max"))), [(A, B), indices, (C, B)]),
            (Determinant(), [(A, least(B, 4), least(B, 4))]),
        ]
    )


def _fits(task, sizes):
    with suppress(ShapeError):
        meets = all(condition.holds(sizes) for condition in task.op.conditions(*task.inputs))
        return meets and at_sizes(task, sizes).output.size > 0 and at_sizes(task, sizes).flops < 3e6
    return False


def _open_variant(draw, kind):
    """A variant in any layout, and values of its symbols: a few usual ones, and then many with 0 and 1 in them."""
    op, shapes = kind(draw)
    task = Task(op, tuple(x if isinstance(x, TensorType) else TensorType(x) for x in shapes))
    inputs = [cases.operand(draw, x, broadcasts=False) for x in task.inputs]
    if len(inputs) > 1 and isinstance(task.inputs[1].size, int) and draw.random() < 0.6:
        inputs[1] = Operand.dense(task.inputs[1], constant=True)
    variant = Variant(task, tuple(inputs), cases.operand(draw, task.output, broadcasts=False))
    requests = []
    for edges in (EDGES[5:], EDGES, (0, 1, 2, 17)):
        drawn = ([draw.choice(edges) for _ in range(3)] for _ in range(30))
        requests += [sizes for sizes in drawn if _fits(task, sizes)][:3]
    if draw.random() < 0.5:  # its sizes stay formulas, as they do in the nests of a longer definition
        return variant, [tuple(sizes) for sizes in requests]
    variant, meanings = with_own_symbols(variant)
    return variant, [tuple(value_of(meaning, sizes) for meaning in meanings) for sizes in requests]


def _check(variant, schedule, target, requests):
    built = build(variant, schedule, target)
    noise = np.random.default_rng(0)
    for sizes in requests:
        print(variant, schedule, target.name, sizes, sep="\n")
        fixed = variant.at(sizes)
        stored = [[size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides)] for x in fixed.inputs]
        arrays = [
            np.broadcast_to(np.asarray(noise.standard_normal(shape), x.dtype), x.shape)
            for x, shape in zip(fixed.inputs, stored)
        ]
        got = run_built(fixed, built.at(sizes), target, arrays, threads=2)
        assert reference.error(got, fixed.task.op.evaluate(*arrays)) < 1e-4


@draws(5)
@pytest.mark.parametrize("kind", [window, pairs, stencils, shifted, long_sum, recurrence, movement, procedure])
def test_any_schedule_is_right_at_every_size(kind, seed):
    draw, target = Random(f"open {kind.__name__} {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    variant, requests = _open_variant(draw, kind)
    workload = Workload(variant, target, scope=Scope(wide=True), expected=((draw.choice(requests), 1.0),))
    schedule = Space(workload).of_template("auto").draw(draw)
    if draw.random() < 0.3:  # knobs that were chosen for other sizes, or for another kernel
        schedule = replace(schedule, vector=draw.randint(-1, 3), split=draw.choice((1, 4)), store=draw.random() < 0.5)
    assert schedule.expected_cycles(workload) > 0
    assert sketch(schedule.lower(variant, target)).startswith("parallel for")
    _check(variant, schedule, target, requests)


@pytest.mark.parametrize(
    "kind",
    [
        lambda _: (TrueIndices((A, B), C), [TensorType((A * B,), "bool")]),
        lambda _: (SortRows(), [TensorType((A, B), "int8")]),
        lambda _: (KeptBoxes(C), [(2, A, 4), (2, least(B, 3), A), TensorType((), "int64"), (), ()]),
        lambda _: (TopIndices(0, C), [(A, B)]),
        lambda _: (Scatter((A, 70, 3, 7), 0, "add"), [(), TensorType((C, 1, 1, 1), "int64"), (C, 70, 3, 7)]),
    ],
    ids=["true_indices", "sort_rows", "kept_boxes", "top_indices", "scatter"],
)
def test_a_procedure_defines_all_of_its_output_for_any_input(kind):
    variant, requests = _open_variant(Random("selection"), kind)
    target = RUNNABLE[-1]
    _check(variant, default_schedule(Workload(variant, target, expected=((requests[0], 1.0),))), target, requests)


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: f"{target.name}-{target.lanes}")
@pytest.mark.parametrize("shape", [(2, A, B), (C, 21, B), (2, 37, 70)])
def test_a_transposed_operand_is_read_in_squares(shape, target):
    tensor = TensorType(shape)
    inputs = (Operand.dense(tensor, (0, 2, 1)), Operand.dense(tensor))
    variant = Variant(Task(ops.Elementwise("sub"), (tensor, tensor)), inputs, Operand.dense(tensor))
    requests = [(100, 75, 2), (16, 16, 1), (3, 40, 2), (17, 3, 3)] if variant.is_open else [()]
    schedule = default_schedule(Workload(variant, target, expected=((requests[0], 1.0),) if variant.is_open else ()))
    assert schedule.tile.rows >= 4
    _check(variant, schedule, target, requests)


@pytest.mark.parametrize("vector", [0, 1])
def test_a_stride_may_be_0_in_some_runs(vector):
    full = TensorType((A, B))
    repeated = Operand(full.shape, "float32", (B * least(C, 1), least(symbol(3), 1)))
    variant = Variant(Task(ops.Elementwise("sub"), (full, full)), (Operand.dense(full), repeated), Operand.dense(full))
    requests = [(5, width, rows, columns) for width in (3, 37) for rows in (0, 1) for columns in (0, 1)]
    workload = Workload(variant, RUNNABLE[0], expected=((requests[-1], 1.0),))
    _check(variant, replace(default_schedule(workload), vector=vector), RUNNABLE[0], requests)


def test_an_empty_input_is_not_read_and_a_full_one_costs_no_scratch():
    """A read would fault, since the input lies against a guard page."""
    task = Task(ops.Pad((1, 0, 2, 0)), (TensorType((A, 5000)), TensorType(())))
    variant = Variant(task, tuple(map(Operand.dense, task.inputs)), Operand.dense(task.output))
    schedule = default_schedule(Workload(variant, RUNNABLE[0], expected=(((3,), 1.0),)))
    _check(variant, schedule, RUNNABLE[0], [(0,), (3,)])
    assert build(variant, schedule, RUNNABLE[0]).at((3,)).shared_bytes == 0


def test_knobs_name_the_axes_of_the_open_nest():
    """At the expected sizes the innermost axis has one element, and a nest with fixed shapes would not have it."""
    task = Task(ops.Transpose((1, 0)), (TensorType((A, B)),))
    variant = Variant(task, (Operand.dense(task.inputs[0]),), Operand.dense(task.output))
    workload = Workload(variant, RUNNABLE[0], expected=(((1, 500), 1.0),))
    assert Auto.choices(workload.usual)["vector"] == [1]


def test_a_long_open_sum_keeps_its_small_terms():
    task = Task(ops.Reduce("sum", (0, 1)), (TensorType((A, B)),))
    variant = Variant(task, (Operand.dense(task.inputs[0]),), Operand.dense(task.output))
    target = RUNNABLE[0]
    built = build(variant, default_schedule(Workload(variant, target, expected=(((8, 8), 1.0),))), target)
    total = run_built(variant.at((2000, 4000)), built.at((2000, 4000)), target, [np.full((2000, 4000), 0.1, "float32")])
    np.testing.assert_allclose(total, 8e5, rtol=1e-5)


def test_a_window_with_open_padding_has_an_automatic_schedule():
    """Cutting its padded copy at every border gave formulas that were too long."""
    pads = tuple(least(symbol(number), 2) for number in range(2, 6))
    task = Task(ops.Conv((2, 2), (1, 1), pads), (TensorType((1, 3, A, B)), TensorType((2, 3, 5, 5))))
    variant = Variant(task, tuple(map(Operand.dense, task.inputs)), Operand.dense(task.output))
    workload = Workload(variant, RUNNABLE[0], expected=(((64, 64, 1, 1, 2, 2), 1.0),))
    schedule = Space(workload).of_template("auto").promising[0]
    _check(variant, schedule, RUNNABLE[0], [(9, 12, 2, 1, 2, 2), (1, 2, 2, 1, 2, 2)])
