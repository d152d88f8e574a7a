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


def importance_size(depth: int) -> int:
    """Return the elements that come before the panels."""
    return round_up(depth, line_elements(FLOAT32))


def pack(weights: Array, product: FlatProduct, panels: Panels) -> Array:
    """Return the importance of each step, and then the panels.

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
    padded = np.pad(importance / greatest, (0, importance_size(product.depth) - product.depth))
    return np.concatenate([padded, panels.pack(with_head[None]).ravel()], dtype=np.float32)


def _unit_columns(matrix: Array) -> tuple[Array, Array]:
    """Return a matrix whose columns have a length of 1 or 0, and the lengths that they had."""
    (divided,), ((peaks,),) = divided_by_peaks(matrix[None])
    lengths = np.sqrt(np.einsum("ij,ij->j", divided, divided))
    return divided / np.where(lengths == 0, 1, lengths), peaks * lengths
