"""The algebra of open sizes, against Python's integers."""

import operator
import pickle
from random import Random

import msgspec
import numpy as np
import pytest
from codegen.harness import NATIVE, run_built
from draws import draws

from strop.compiler.build import Rendered
from strop.errors import OpenSizeError
from strop.graph.task import Operand, Task, Variant
from strop.ir import formulas, sizes
from strop.ir.builder import KernelBuilder
from strop.ir.expr import TRUE, cast, constant, ravel, unravel, variable, within
from strop.ir.formulas import broadcast
from strop.ir.rewrite import substitute
from strop.ir.sizes import Real, Size, equals, greatest, least, range_of, symbol, value_of
from strop.ir.tensor import TensorType
from strop.ops import Elementwise

N, M, H = map(symbol, range(3))


def random_dim(draw, depth):
    """A dim, and a plain function of the symbols' values that gives the same."""
    if not depth or draw.random() < 0.15:
        number, which = draw.randint(-4, 9), draw.randrange(4)
        return (number, lambda _: number) if which == 3 else (symbol(which), lambda values: values[which])
    (a, first), (b, second) = random_dim(draw, depth - 1), random_dim(draw, depth - 1)
    divisor = draw.choice((2, 3, 4, 8, -2))
    scale = np.float32(draw.choice((0.7, 1.5, -0.3)))
    on_dims, on_ints = draw.choice(
        [(function, function) for function in (operator.add, operator.sub, operator.mul)]
        + [(lambda x, _: x // divisor,) * 2, (lambda x, _: x % divisor,) * 2, (least, min), (greatest, max)]
        + [(lambda x, y: x // greatest(y, 1), lambda x, y: x // max(y, 1))]
        + [(lambda x, y: sizes.indicator(x < y), lambda x, y: int(x < y))]
        + [(lambda x, y: sizes.indicator(equals(x, y)), lambda x, y: int(x == y))]
        + [(lambda x, _: scaled(x, scale), lambda x, _: int(np.float32(x) * scale))]
    )
    return on_dims(a, b), lambda values: on_ints(first(values), second(values))


def scaled(dim, scale):
    return formulas.whole(Real.of("float32", Real.of("mul", Real.of("float32", dim), float(scale))))


@draws(10)
def test_a_formula_has_the_value_of_its_steps(seed):
    draw = Random(seed)
    for _ in range(30):
        dim, plain = random_dim(draw, 3)
        stored = msgspec.json.decode(msgspec.json.encode(dim), type=sizes.Dim)
        assert stored == dim == pickle.loads(pickle.dumps(dim))
        low, high = range_of(dim)
        for _ in range(8):
            values = [draw.choice((0, 1, 2, 7, 10, 33)) for _ in range(3)]
            replacements = {sizes.sole_atom(symbol(at)): value for at, value in enumerate(values)}
            assert value_of(dim, values) == value_of(stored, values) == plain(values), dim
            assert low <= plain(values) == formulas.replace_atoms(dim, replacements) <= high, dim


@draws(4)
def test_generated_code_computes_a_formula_and_divides_by_it(seed):
    draw = Random(seed)
    dims = [random_dim(draw, 3)[0] for _ in range(20)]
    k = KernelBuilder(arguments=1)
    output = k.argument(0, "int64", "output")
    for (row,) in k.parallel(3):
        index = row * 1_000_003
        for at, dim in enumerate(dims):
            divisor = greatest(dim, 1)
            for column, value in enumerate([constant(dim), index // divisor, (index - 9) % divisor]):
                k.store(output + row * 60 + at * 3 + column, cast(value, "int64"))
    built = Rendered(k.finish(), NATIVE).build()
    result = TensorType((3, 20, 3), "int64")
    variant = Variant(Task(Elementwise("identity"), (result,)), (), Operand.dense(result))
    for values in [(0, 1, 7), (33, 10, 2)]:
        numbers = np.array([value_of(dim, values) for dim in dims])
        index = np.arange(3)[:, None] * 1_000_003
        divisors = np.maximum(numbers, 1)
        want = np.stack([numbers + 0 * index, index // divisors, (index - 9) % divisors], axis=-1)
        np.testing.assert_array_equal(run_built(variant, built.at(values), NATIVE, []), want)


def test_equal_sizes_have_one_formula():
    assert (H + 2 - 3) // 2 + 1 == (H + 1) // 2 == -(-H // 2)
    assert ((H + 1) // 2 + 1) // 2 == (H + 3) // 4
    assert N * M * 384 // (12 * N) == 32 * M
    assert (H - 2) * (M - 2) * 8 // (H - 2) == 8 * M - 16
    assert type(N + 5 - N) is int
    assert broadcast([N, least(N, 512), 1]) == N
    assert broadcast([broadcast([N, M]), N]) == broadcast([M, N])
    assert broadcast([(H + 15) // 16, 2 * ((H + 31) // 32)]) == 2 * ((H + 31) // 32)


def test_a_comparison_is_a_bool_only_if_no_run_can_change_it():
    assert (N // 2 <= N) is True
    assert (least(N, 512) > N) is False
    assert equals(2 * N, 1) is False
    assert range_of(N % 6) == (0, 5)
    with pytest.raises(OpenSizeError):
        bool(N > 1)
    with pytest.raises(OpenSizeError):
        range(N)


def test_indices_simplify_with_open_extents():
    extents = (N, H - 2, M - 2)
    flat = variable("flat", N * (H - 2) * (M - 2))
    assert ravel(unravel(flat, extents), extents) is flat
    axes = [variable("i", extent) for extent in extents]
    assert unravel(ravel(axes, extents), extents) == tuple(axes)
    assert axes[0] + N == N + axes[0]
    assert within(axes[0], N) == TRUE
    assert substitute(within(flat, N), {flat: axes[1]}) == within(axes[1], N)


@pytest.mark.parametrize("formula", ["", "3", "n0 +", "x", "n0 // 0", "__import__('os')", "whole(add(n0))", "n0 ** 2"])
def test_a_damaged_formula_is_refused(formula):
    with pytest.raises(msgspec.ValidationError, match="not the formula of a size"):
        msgspec.convert({"formula": formula}, Size)


def test_a_symbol_is_replaced_once_when_a_function_simplifies_to_it():
    distance = greatest(N - 1, 1 - N)
    assert formulas.replace_atoms(distance, {sizes.sole_atom(N): N + 1}) == N
