"""An angle of any size as a whole number of quarter turns and a small rest.

2 / pi is cut into pieces so short that their products with the angle are exact. Whole turns can then be dropped
from each product before the products are added, so that no bit of the rest is lost.
"""

from collections.abc import Sequence
from functools import cache, reduce
from math import pi
from operator import add

from strop.codegen.elementary.floats import exact_sum, halves, magnitude
from strop.ir.dtypes import FLOAT32, FLOAT64, INT32
from strop.ir.expr import Expr, apply, bitcast, cast, constant, fma, where

_PLACES = 1900  # of 2 / pi, in binary
_DOUBLE_PIECE = 26  # bits
_DOUBLE_PIECES = 8  # that matter to any one double
_FLOAT_PIECE = 29  # bits
_FLOAT_PIECES = 7  # these cover every float32


@cache
def _two_over_pi() -> int:
    """Return 2 / pi times 2**_PLACES, computed from pi / 4 = atan(1 / 2) + atan(1 / 3)."""
    one = 1 << _PLACES + 32
    quarter = sum((-1) ** (k // 2) * (one // (k * n**k)) for n in (2, 3) for k in range(1, _PLACES + 32, 2))
    return int((one << _PLACES) // (2 * quarter))


def _pieces(width: int, count: int) -> list[Expr]:
    """The digits of 2 / pi in base 2**width."""
    ends = range(width, width * count + 1, width)
    return [constant((_two_over_pi() >> _PLACES - end) % (1 << width), FLOAT64) for end in ends]


def _products(x: Expr, pieces: Sequence[Expr], width: int) -> list[Expr]:
    """Terms of x * 2 / pi, each less its whole turns."""
    turns = [x * (piece * 0.5 ** (width * place + 2)) for place, piece in enumerate(pieces, 1)]
    return [turn - apply("round", turn) for turn in turns]


def _turns_of_double(x: Expr) -> tuple[Expr, Expr]:
    """Return the angle in turns, less most whole ones, and what rounding that sum lost."""
    pieces = _pieces(_DOUBLE_PIECE, _DOUBLE_PIECES + 63)
    # Leading pieces give only whole turns of a large angle. Skip them, 32 at once, then 16, and so on.
    for skipped in (32, 16, 8, 4, 2, 1):
        is_large = magnitude(x) >= 2.0 ** (_DOUBLE_PIECE * skipped + 54)
        x = where(is_large, x * 0.5 ** (_DOUBLE_PIECE * skipped), x)
        pieces = [where(is_large, pieces[at + skipped], pieces[at]) for at in range(_DOUBLE_PIECES + skipped - 1)]
    terms = [_products(half, pieces, _DOUBLE_PIECE) for half in halves(x)]
    total = tail = constant(0, FLOAT64)
    for pair in zip(*terms):
        for term in pair:
            total, lost = exact_sum(total, term)
            tail += lost
    return total, tail


def quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """Return an int32 n and a rest r, with x = n * pi / 2 + r give or take whole turns, and |r| <= pi / 4."""
    if x.dtype == FLOAT32:
        terms = _products(cast(x, FLOAT64), _pieces(_FLOAT_PIECE, _FLOAT_PIECES), _FLOAT_PIECE)
        turns = reduce(add, terms)
        tail = None
    else:
        turns, tail = _turns_of_double(x)
    n = apply("round", turns * 4)
    rest = fma(n, -0.25, turns)
    rest = cast((rest if tail is None else rest + tail) * (2 * pi), x.dtype)
    in_low_bits = bitcast(cast(n, FLOAT32) + 1.5 * 2**23, INT32)  # the sum's last place is worth 1
    return in_low_bits, where(magnitude(x) < 0.75, x, rest)
