"""Make one scalar of a vector's lanes."""

import operator
from collections.abc import Callable

from strop.ir.expr import Expr, lane, shuffle


def fold_lanes(vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine the halves of a vector until one lane is left. The number of lanes must be a power of two."""
    while vector.lanes > 2:
        half = vector.lanes // 2
        vector = combine(shuffle(vector, vector, range(half)), shuffle(vector, vector, range(half, 2 * half)))
    return combine(lane(vector, 0), lane(vector, 1)) if vector.lanes == 2 else vector


def any_lane(mask: Expr) -> Expr:
    return fold_lanes(mask, operator.or_)
