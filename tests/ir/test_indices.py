"""Index arithmetic, which simplifies as it is written, against Python's integers."""

import operator
from math import prod
from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_op
from draws import draws
from templates import cases, reference

from strop.ir.expr import (
    Expr,
    bounds,
    cast,
    constant,
    maximum,
    minimum,
    ravel,
    static,
    unravel,
    variable,
    where,
    within,
)
from strop.ir.loops import dense_strides
from strop.ir.rewrite import substitute
from strop.ir.tensor import TensorType, compute
from strop.ops import Op, Reshape

SHAPE = (3, 5, 11)


def random_index(draw, leaves, depth=4):
    """An expression and its values, from leaves that are such pairs."""
    if not depth or draw.random() < 0.1:
        return draw.choice(leaves)
    (a, x), (b, y) = (random_index(draw, leaves, depth - 1) for _ in range(2))
    number, divisor = draw.randint(-9, 9), draw.choice((1, 2, 3, 4, 6, 7, 12))
    match draw.randrange(9):
        case 0 | 1:
            return a * number + b, x * number + y
        case 2:
            return number - a, number - x
        case 3:
            return a // divisor, x // divisor
        case 4:
            return a % divisor, x % divisor
        case 5:  # the pattern that is put together again
            return a // divisor * divisor * number + b + a % divisor * number, x * number + y
        case 6:
            return draw.choice(((minimum(a, b), np.minimum(x, y)), (maximum(a, b), np.maximum(x, y))))
        case 7:
            return where(within(a, divisor), a, b), np.where((x >= 0) & (x < divisor), x, y)
    compare = draw.choice((operator.lt, operator.le, operator.gt, operator.ge))
    return where(compare(a, b), a + 1, b * 2), np.where(compare(x, y), x + 1, y * 2)


@draws(150)
def test_an_index_keeps_its_value_and_its_bounds(seed):
    draw, axes = Random(seed), [variable("i", size) for size in SHAPE]
    index, values = random_index(draw, list(zip(axes, np.indices(SHAPE))))
    low, high = bounds(index)
    assert low <= values.min() <= values.max() <= high
    for point in [(0, 0, 0), *(tuple(map(draw.randrange, SHAPE)) for _ in range(8))]:
        assert static(substitute(index, dict(zip(axes, map(constant, point))))) == values[point]


@draws(25)
def test_generated_code_and_the_evaluator_compute_an_index(seed):
    def drawn(axes):
        return random_index(Random(seed), list(zip(axes, np.indices(SHAPE))))

    class Indices(Op):
        def define(self):
            return compute(SHAPE, lambda i: cast(drawn(i)[0], "int64"))

    _, values = drawn([variable("i", size) for size in SHAPE])
    np.testing.assert_array_equal(Indices().evaluate(), values)
    got = run_op(Indices(), target=RUNNABLE[seed % len(RUNNABLE)])
    np.testing.assert_array_equal(got, values)


@draws(40)
def test_ravel_undoes_unravel(seed):
    draw = Random(seed)
    shape = cases.any_shape(draw)
    flat, position = variable("flat", prod(shape)), draw.randrange(prod(shape))
    index = unravel(flat, shape)
    at = [static(substitute(part, {flat: constant(position)})) for part in index]
    assert at == list(np.unravel_index(position, shape))
    assert ravel(index, shape) == (flat if prod(shape) > 1 else constant(0))


def offsets(shape, strides, first=0):
    return first + np.tensordot(strides, np.indices(shape), 1)


@draws(150)
def test_a_view_shows_what_its_movement_would_copy(seed):
    draw = Random(seed)
    shape = tuple(draw.choice((1, 2, 3, 4, 6, 10)) for _ in range(draw.randint(1, 5)))
    op, dense = cases.movement(draw, shape), dense_strides(shape)
    for strides in (dense, cases.operand(draw, TensorType(shape)).strides):
        view = op.as_view(shape, strides)
        assert view or (isinstance(op, Reshape) and strides != dense)
        if view:
            shown = offsets(op.output_shape(shape), *view)
            np.testing.assert_array_equal(shown, reference.apply(op, offsets(shape, strides)))


@draws(150)
def test_every_reshape_of_a_row_major_tensor_is_a_view(seed):
    draw = Random(seed)
    old, new = (cases.regrouped(draw, [(24, 60, 64, 210, 720)[seed % 5]]) for _ in range(2))
    assert Reshape(new).as_view(old, dense_strides(old)) == (dense_strides(new), 0)


def test_an_expression_has_no_truth_value():
    condition = variable("i", 4) < 2
    assert isinstance(condition, Expr)
    with pytest.raises(TypeError, match="use where"):
        bool(condition)
