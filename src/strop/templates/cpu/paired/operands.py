"""The scaled rows and the packed weights of a paired product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.ir.builder import MaskedSpan
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, fma, shuffle
from strop.ir.loops import Array, round_up
from strop.templates.cpu.flat_product import FlatProduct
from strop.templates.register_tile import Panels, line_elements
from strop.templates.rounding import ByLength, RowReader, Scale
from strop.templates.rounding.rules import divided_by_peaks

HEAD_STEPS = 2  # before a panel's steps lie its columns' negated excesses, and then their scales
_LEAST_SHARE = 1 / 8  # of the weights, that each sign must have


@dataclass(frozen=True)
class UnitLength(ByLength):
    """Rows stay in float32, and are only scaled. A row's excess is kept in the place of a zero point."""

    row_length: float = 1

    left = FLOAT32
    right = FLOAT32
    reducers = ("sum", "sum")  # of the squares, and of each element times the other of its pair
    has_zero = True
    zero_dtype = FLOAT32

    def no_measures(self, lanes: int) -> list[Expr]:
        return 2 * super().no_measures(lanes)

    def measured(self, measures: Sequence[Expr], x: Expr) -> list[Expr]:
        partners = shuffle(x, x, (at ^ 1 for at in range(x.lanes)))
        return [*super().measured(measures, x), fma(x, partners, measures[1])]

    def scale(self, measures: Sequence[Expr]) -> Scale:
        factor, step, _ = super().scale(measures)
        return Scale(factor, step, measures[1] * factor * factor * 0.5)

    def codes(self, x: Expr, scale: Scale | None) -> Expr:
        assert scale
        return x * scale.factor


def weighed(read: RowReader, factors: RowReader) -> RowReader:
    """Return a reader that multiplies each step by its factor."""

    def read_weighed(steps: MaskedSpan) -> Expr:
        return read(steps) * factors(steps)

    return read_weighed


def front_size(depth: int) -> int:
    """Return the elements that come before the panels."""
    return round_up(depth + 1, line_elements(FLOAT32))


def pack(weights: Array, product: FlatProduct, panels: Panels) -> Array:
    """Return the importance of each step, 1 or 0 for whether steps may be paired, and then the panels.

    A step's importance is the length of its weights. Moving that factor to the inputs matters where they have unlike
    units: a huge input with tiny weights would otherwise take the digits of all the others.
    """
    with np.errstate(all="ignore"):
        matrix, scales = _unit_columns(product.matrix(weights))
        steps, importance = _unit_columns(matrix.T)
        matrix, lengths = _unit_columns(steps.T)
        greatest = importance.max() or 1
        scales = scales * (lengths * greatest)

    # Inputs are often all positive. With alternating signs, the products of their pairs cancel and no sum grows large.
    importance[::4] *= -1
    matrix[::4] *= -1
    excesses = np.einsum("ij,ij->j", matrix[:-1:2], matrix[1::2], dtype=np.float64)
    with_head = np.concatenate([[-excesses], [scales], matrix], dtype=np.float32)
    front = np.append(importance / greatest, _may_be_paired(weights))
    padded = np.pad(front, (0, front_size(product.depth) - front.size))
    return np.concatenate([padded, panels.pack(with_head[None]).ravel()], dtype=np.float32)


def _may_be_paired(weights: Array) -> bool:
    """Pairs give each result an error in proportion to its whole row. So does a plain sum of weights with both signs.

    With weights that are mostly zero or of one sign, a plain sum keeps the digits of the smallest results. A model may
    need those, as when it takes the logarithm of a spectrum's quiet bands.
    """
    rarer_sign = min(np.count_nonzero(weights > 0), np.count_nonzero(weights < 0))
    return bool(rarer_sign >= _LEAST_SHARE * weights.size)


def _unit_columns(matrix: Array) -> tuple[Array, Array]:
    """Return a matrix whose columns have a length of 1 or 0, and the lengths that they had."""
    (divided,), ((peaks,),) = divided_by_peaks(matrix[None])
    lengths = np.sqrt(np.einsum("ij,ij->j", divided, divided))
    return divided / np.where(lengths == 0, 1, lengths), peaks * lengths
