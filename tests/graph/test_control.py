"""Branches, loops and sizes from data, built with the builder alone."""

import numpy as np
import pytest

import strop
from strop.compiler.driver import compile_model
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.builder import AxisRange, build
from strop.graph.composites.control import branch, flag
from strop.graph.composites.loops import Turn, loop
from strop.graph.flow import LoopStep
from strop.ir.dtypes import BOOL, FLOAT32, INT64
from strop.ir.sizes import LARGEST_SYMBOL
from strop.ir.tensor import TensorType
from strop.ops import Gather
from strop.runtime import Model


def compiled(client):
    program, _ = compile_model(build(client).finish(), Options.of(threads=2), None, strict=False)
    return Model(program, 2)


def vector(g, name="x"):
    return g.input(name, TensorType((g.open_axis(name, 0),), FLOAT32))


def number(g, name="count"):
    return g.input(name, TensorType((), INT64))


def feeds(length, count):
    return {"x": np.arange(length, dtype=np.float32), "count": np.array(count)}


@pytest.fixture(scope="module")
def head():
    def client(g):
        x = vector(g)
        (count,) = g.read_sizes(number(g), "length", usual=4)
        g.output("positions", g.positions(count))
        g.require(count <= x.shape[0] * 10**9, "too long")
        g.output("doubled", g.apply("mul", x, 2))

    return compiled(client)


def test_data_decides_an_outputs_size(head):
    for count in (3, 0, 70_000, 1):
        positions, doubled = head.run(None, feeds(5, count))
        assert positions.tolist() == list(range(count))
        assert doubled.tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    "length, count, words",
    [(5, -2, "is -2, but a size cannot be negative"), (500, 10**11, "bytes of memory"), (0, 3, "but got 3 and 0")],
)
def test_a_size_that_data_makes_wrong_is_refused_and_the_model_stays_usable(head, length, count, words):
    with pytest.raises(strop.ShapeError, match=words):
        head.run(None, feeds(length, count))
    assert head.run(None, feeds(1, 2))[0].tolist() == [0, 1]


def test_a_branchs_requirements_hold_only_in_it():
    def client(g):
        x = vector(g)
        is_short = flag(g, g.input("short", TensorType((), BOOL)))
        three = g.constant(np.float32([1, 2, 3]))
        (y,) = branch(
            g,
            is_short,
            lambda inner: [inner.apply("add", inner.reshape(inner.capture(x), (3,)), three)],
            lambda inner: [x],
        )
        g.output("y", g.apply("neg", y))

    model = compiled(client)
    assert model.run(None, {"x": np.ones(3, np.float32), "short": np.array(True)})[0].tolist() == [-2, -3, -4]
    assert model.run(None, {"x": np.ones(5, np.float32), "short": np.array(False)})[0].tolist() == [-1] * 5
    with pytest.raises(strop.ShapeError):
        model.run(None, {"x": np.ones(5, np.float32), "short": np.array(True)})


def test_carried_values_swap_and_grow_and_stacks_outgrow_their_first_room():
    def client(g):
        x = vector(g)
        count = number(g)

        def body(inner, turn, carried):
            a, b, grown = carried
            longer = inner.concat([grown, inner.reshape(inner.sizes(turn, FLOAT32), (1,))], 0)
            goes_on = flag(inner, inner.apply("less", inner.sizes(turn + 1), inner.capture(count)))
            return Turn([b, inner.apply("add", a, 1), longer], [a], goes_on)

        carried, stacked = loop(g, LARGEST_SYMBOL, [x, g.apply("neg", x), x], body)
        for position, value in enumerate([*carried, *stacked]):
            g.output(f"y{position}", value)

    model = compiled(client)
    for length, count in [(3, 1), (2000, 70), (0, 5), (1, 2)]:
        x = feeds(length, count)["x"]
        a, b, parts = x, -x, []
        for _ in range(count):
            parts.append(a)
            a, b = b, a + 1
        expected = [a, b, np.concatenate([x, np.arange(count)]), np.stack(parts)]
        for got, want in zip(model.run(None, feeds(length, count)), expected, strict=True):
            np.testing.assert_array_equal(got, want)


def test_the_parts_of_a_stack_must_have_one_shape():
    def client(g):
        x = vector(g)
        (count,) = g.read_sizes(number(g), "trip count", usual=2)

        def body(inner, turn, carried):
            length = turn // 2 + 1
            inner.require(length <= x.shape[0], "too short")
            return Turn([], [inner.slice(inner.capture(x), {0: AxisRange(0, length)})])

        g.output("y", loop(g, count, [], body)[1][0])

    model = compiled(client)
    assert model.run(None, feeds(4, 2))[0].tolist() == [[0], [0]]
    assert model.run(None, feeds(4, 0))[0].shape == (0, 0)
    with pytest.raises(strop.ShapeError, match="stacked size"):
        model.run(None, feeds(4, 3))


def test_a_failed_check_ends_an_endless_loop():
    def client(g):
        x = vector(g)

        def body(inner, turn, carried):
            index, _ = carried
            inner.check_indices(index, x.shape[0])
            return Turn([inner.apply("add", index, 1), inner.emit(Gather(0), inner.capture(x), index)])

        g.output("y", loop(g, LARGEST_SYMBOL, [number(g), g.scalar(0, FLOAT32)], body)[0][1])

    with pytest.raises(strop.InputError, match="index is out of range"):
        compiled(client).run(None, feeds(4, 0))


def test_a_carried_value_grows_in_place():
    def client(g):
        x = vector(g)
        (turns,) = g.read_sizes(number(g), "turns", usual=4)

        def body(inner, turn, carried):
            series, _ = carried
            last_two = inner.slice(series, {0: AxisRange(series.shape[0] - 2, 2)})
            return Turn([inner.concat([series, last_two, inner.apply("add", last_two, 1)], 0), series])

        g.require(x.shape[0] >= 2, "too short")
        (series, before), _ = loop(g, turns, [x, x], body)
        g.output("series", series)
        g.output("before", before)

    model = compiled(client)
    (step,) = [step for step in prepare(build(client).finish(), Options.of()).graph.flow if isinstance(step, LoopStep)]
    assert len(step.stacked) == 1
    for length, turns in [(2, 0), (3, 1), (2, 300), (5, 7)]:
        series = before = list(range(length))
        for _ in range(turns):
            series, before = [*series, *series[-2:], series[-2] + 1, series[-1] + 1], series
        assert [x.tolist() for x in model.run(None, feeds(length, turns))] == [series, before]
