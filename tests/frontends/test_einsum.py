import numpy as np
import pytest
from frontends.support import assert_same, floats, one_node, run_strop

import strop


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(1, 2, 3, 4), (1, 2, 5, 4)]),
        ("bchw, bnc -> bnhw", [(2, 3, 4, 5), (2, 6, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl,l->i", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("iji,ikkk->jk", [(3, 2, 3), (3, 2, 2, 2)]),
        ("ij,jk->ki", [(2, 1), (3, 4)]),
        ("bA,,c", [(2, 3), (), (4,)]),
        ("i...i", [(3, 2, 3)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_agrees_with_numpy(equation, shapes):
    operands = [np.array(floats(*shape)) for shape in shapes]
    expected = np.asarray(np.einsum(equation, *operands))
    assert_same(run_strop(*one_node("Einsum", *operands, equation=equation)), [expected])


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij->i", "not an equation for 2 operands"),
        ("i.j,jk", "not an equation"),
        ("ijk,jk", "does not fit"),
        ("ij,jk->ii", "repeats a letter"),
        ("ij,jk->iz", "no operand has"),
        ("ij,ik", "has sizes 2 and 3"),
        ("ii,jk", "differ in size"),
    ],
)
def test_refusals(equation, message):
    with pytest.raises(strop.StropError, match=message):
        run_strop(*one_node("Einsum", floats(2, 3), floats(3, 4), equation=equation))
