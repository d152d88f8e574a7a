"""Winograd's transforms F(m, r), built by the Cook-Toom construction, and how to apply one cheaply.

m outputs of an r-tap filter are `output @ ((filter @ taps) * (input @ samples))`, which takes
m + r - 1 multiplications instead of m * r.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.polynomial import polynomial

from strop.ir.expr import Expr, fma

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

LARGEST = 8  # points; beyond this, float32 loses too many digits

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


@dataclass(frozen=True)
class Transform:
    input: Matrix
    filter: Matrix
    output: Matrix

    @property
    def points(self) -> int:
        return len(self.input)

    @property
    def amplification(self) -> float:
        """How much larger rounding errors are than in the plain sum, for inputs like noise."""
        products = np.square(self.input).sum(1) * np.square(self.filter).sum(1)
        return float(np.sqrt((np.square(self.output) @ products).max() / len(self.filter[0])))


@cache
def transform(outputs: int, taps: int) -> Transform:
    size = outputs + taps - 1
    points = _POINTS[size]
    samples, weights = [], []
    for point in points:
        vanishing = polynomial.polyfromroots([other for other in points if other != point])
        samples.append((*vanishing, 0))
        weights.append(np.power(float(point), range(taps)) / polynomial.polyval(point, vanishing))
    samples.append(tuple(polynomial.polyfromroots(points)))
    weights.append(np.eye(taps)[-1])
    results = [[point**power for point in points] + [power == outputs - 1] for power in range(outputs)]
    return Transform(*(tuple(tuple(map(float, row)) for row in rows) for rows in (samples, weights, results)))


def multiply(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """`matrix @ values`, sharing the work of neighbouring rows or columns that differ only in signs."""
    rows, values = [list(row) for row in matrix], list(values)
    for left in range(0, len(values) - 1, 2):
        if sum(row[left] != 0 and abs(row[left]) == abs(row[left + 1]) for row in rows) == len(rows):
            a, b = values[left : left + 2]
            values[left : left + 2] = a + b, a - b
            for row in rows:
                row[left : left + 2] = (row[left], 0) if row[left] == row[left + 1] else (0, row[left])
    results: list[Expr] = []
    while rows:
        row = rows.pop(0)
        twin = rows[0] if rows and list(map(abs, rows[0])) == list(map(abs, row)) else row
        common = [a if a == b else 0 for a, b in zip(row, twin)]
        differing = [a - b for a, b in zip(row, common)]
        if any(common) and any(differing):
            rows.pop(0)
            scale = next(c for c in reversed(differing) if c)
            shared, rest = _dot(common, values), _dot([c / scale for c in differing], values)
            results += [_add(shared, scale, rest), _add(shared, -scale, rest)]
        else:
            results.append(_dot(row, values))
    return results


def _add(total: Expr, coefficient: float, value: Expr) -> Expr:
    if abs(coefficient) == 1:
        return total + value if coefficient > 0 else total - value
    return fma(value, coefficient, total)


def _dot(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    # Starting from a coefficient of 1 saves a multiplication.
    (first, total), *terms = sorted(((c, v) for c, v in zip(coefficients, values) if c), key=lambda t: t[0] != 1)
    total = total if first == 1 else total * first
    for coefficient, value in terms:
        total = _add(total, coefficient, value)
    return total
