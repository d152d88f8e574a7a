"""Winograd's transforms F(m, r), built by the Cook-Toom construction, and how to apply one cheaply.

m outputs of an r-tap filter are `output @ ((filter @ taps) * (input @ samples))`, which takes
m + r - 1 multiplications instead of m * r.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.polynomial import polynomial

from strop.ir.expr import Expr, fma

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

MOST_POINTS = 8  # beyond this, single precision loses too many digits
TRANSFORM_STEPS = 16  # the transforms round about as much as a sum of this many terms

# By number of points, of which one more lies at infinity. Opposite points halve the additions, and
# binary fractions near 1 keep the matrices exact and well conditioned.
_POINTS: dict[int, tuple[float, ...]] = {
    1: (),
    3: (1, -1),
    4: (1, -1, 0),
    5: (0.5, -0.5, 1.5, -1.5),
    6: (0.625, -0.625, 1.5, -1.5, 0),
    7: (0.375, -0.375, 1, -1, 2, -2),
    8: (0.5, -0.5, 1, -1, 2, -2, 0),
}
# These have a fifth to a third less `amplification`. Float32 keeps the others, so that its tuning records stay valid.
_NARROW_POINTS = _POINTS | {5: (0.4375, -0.4375, 1.25, -1.25), 7: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75)}


@dataclass(frozen=True)
class Transform:
    input: Matrix  # points x points
    filter: Matrix  # points x taps
    output: Matrix  # outputs x points

    @property
    def points(self) -> int:
        return len(self.input)

    @property
    def amplification(self) -> float:
        """How much larger rounding errors are than in the plain sum, for inputs like noise."""
        products = np.square(self.input).sum(1) * np.square(self.filter).sum(1)
        return float(np.sqrt((np.square(self.output) @ products).max() / len(self.filter[0])))


@cache
def transform(outputs: int, taps: int, is_narrow: bool = False) -> Transform:
    """Return F(outputs, taps). For example, F(4, 3) has 6 points, and gives 4 outputs for 6 multiplications."""
    return transform_at((_NARROW_POINTS if is_narrow else _POINTS)[outputs + taps - 1], taps)


def finite_points(count: int) -> tuple[float, ...]:
    """Return the points of a float32 transform that has `count` of them, without the last, which is infinity."""
    return _POINTS[count]


@cache
def transform_at(points: tuple[float, ...], taps: int) -> Transform:
    """Return the transform that evaluates a filter at these points, and last at infinity."""
    outputs = len(points) + 2 - taps
    input_rows = []
    filter_rows = []
    for point in points:
        zero_elsewhere = polynomial.polyfromroots([other for other in points if other != point])
        input_rows.append((*zero_elsewhere, 0))
        filter_rows.append(np.power(float(point), range(taps)) / polynomial.polyval(point, zero_elsewhere))
    output_rows = [[point**power for point in points] + [0] for power in range(outputs)]
    # The point at infinity takes the highest coefficient of each polynomial.
    input_rows.append(tuple(polynomial.polyfromroots(points)))
    filter_rows.append(np.eye(taps)[-1])
    output_rows[-1][-1] = 1
    return Transform(_matrix(input_rows), _matrix(filter_rows), _matrix(output_rows))


def _matrix(rows: Iterable[Iterable[float]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


def multiply(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Return `matrix @ values`, sharing the work of neighbouring rows or columns that differ only in signs.

    The rows (1, 2, 4) and (1, -2, 4) give `s + 2 * b` and `s - 2 * b`, in which `s = a + 4 * c` is computed once.
    """
    rows, values = _with_columns_paired(matrix, values)
    results: list[Expr] = []
    while rows:
        row = rows.pop(0)
        has_twin = bool(rows) and list(map(abs, rows[0])) == list(map(abs, row))
        twin = rows[0] if has_twin else row
        common = [own if own == other else 0 for own, other in zip(row, twin)]
        opposite = [own - shared for own, shared in zip(row, common)]
        if any(common) and any(opposite):
            rows.pop(0)
            scale = next(coefficient for coefficient in reversed(opposite) if coefficient)
            common_sum = _dot(common, values)
            opposite_sum = _dot([coefficient / scale for coefficient in opposite], values)
            results += [_add(common_sum, scale, opposite_sum), _add(common_sum, -scale, opposite_sum)]
        else:
            results.append(_dot(row, values))
    return results


def _with_columns_paired(matrix: Matrix, values: Sequence[Expr]) -> tuple[list[list[float]], list[Expr]]:
    """Where every row takes a multiple of `a + b` or of `a - b`, put those two in the place of `a` and `b`."""
    rows = [list(row) for row in matrix]
    paired = list(values)
    for left in range(0, len(values) - 1, 2):
        right = left + 1
        if all(row[left] != 0 and abs(row[left]) == abs(row[right]) for row in rows):
            paired[left] = values[left] + values[right]
            paired[right] = values[left] - values[right]
            for row in rows:
                if row[left] == row[right]:
                    row[right] = 0
                else:
                    row[right] = row[left]
                    row[left] = 0
    return rows, paired


def _add(total: Expr, coefficient: float, value: Expr) -> Expr:
    if abs(coefficient) == 1:
        return total + value if coefficient > 0 else total - value
    return fma(value, coefficient, total)


def _dot(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = [(coefficient, value) for coefficient, value in zip(coefficients, values) if coefficient]
    terms.sort(key=lambda term: term[0] != 1)  # starting from a coefficient of 1 saves a multiplication
    coefficient, value = terms[0]
    total = value if coefficient == 1 else value * coefficient
    for coefficient, value in terms[1:]:
        total = _add(total, coefficient, value)
    return total
