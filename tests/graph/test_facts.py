"""Whatever is concluded from requirements must hold for every size that meets them."""

import itertools
import operator
from random import Random

import pytest

from strop.graph.facts import SizeFacts, UnmetError
from strop.graph.open_sizes import Requirement
from strop.ir.formulas import broadcast
from strop.ir.sizes import Condition, broadcasts_to, equals, greatest, least, symbol, value_of

SYMBOLS = [symbol(number) for number in range(3)]
GRID = list(itertools.product(range(7), repeat=len(SYMBOLS)))


def draw_dim(random, needed, depth=2):
    """A formula. What its broadcasts need goes into `needed`."""
    if depth == 0 or random.random() < 0.3:
        return random.choice([*SYMBOLS, *SYMBOLS, random.randrange(6)])
    first = draw_dim(random, needed, depth - 1)
    second = draw_dim(random, needed, depth - 1)
    function = random.choice([operator.add, operator.sub, operator.mul, operator.floordiv, least, greatest, broadcast])
    if function is operator.floordiv:
        return first // random.randrange(2, 4)
    if function is not broadcast:
        return function(first, second)
    members = [greatest(first, 0), greatest(second, 0)]
    needed += [broadcasts_to(member, broadcast(members)) for member in members]
    return broadcast(members)


def holds(condition, values):
    return condition.holds(values) if isinstance(condition, Condition) else condition


@pytest.mark.parametrize("seed", [*range(60), 755, 1415])
def test_conclusions_hold_wherever_the_requirements_do(seed):
    random = Random(seed)
    conditions = []
    for _ in range(3):
        conditions.append(random.choice([equals, operator.le])(*(draw_dim(random, conditions) for _ in range(2))))
    dims = [draw_dim(random, conditions) for _ in range(4)]
    conditions = [condition for condition in conditions if condition is not True]
    while False in conditions:  # its broadcast means nothing, and a builder would have stopped
        conditions = conditions[: conditions.index(False)]
        dims = SYMBOLS
    allowed = [values for values in GRID if all(condition.holds(values) for condition in conditions)]

    facts = SizeFacts()
    try:
        for condition in conditions:
            facts.add(Requirement(condition, "a node"))
    except UnmetError:
        assert not allowed
        return
    assert allowed == [values for values in GRID if all(x.condition.holds(values) for x in facts.requirements)]
    for dim in dims:
        simplified = facts.simplified(dim)
        assert all(value_of(simplified, values) == value_of(dim, values) for values in allowed)
    for compare in (equals, operator.le, broadcasts_to):
        question = compare(*dims[:2])
        answer = facts.decided(question)
        assert all(holds(answer, values) == holds(question, values) for values in allowed)


def test_a_requirement_on_one_size_becomes_its_limits():
    facts = SizeFacts()
    facts.add(Requirement(SYMBOLS[0] >= 1, "conv"))
    facts.add(Requirement(equals((SYMBOLS[0] + 15) // 48, 1), "reshape"))
    assert [str(entry.condition) for entry in facts.requirements] == ["33 <= n0", "n0 <= 80"]
