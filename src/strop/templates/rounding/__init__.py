"""Round the float32 operands of a product to a narrow precision, and scale the sums back.

Each row of the left operand and each column of the right one has a scale. The narrow numbers are called codes:

    result[row, column] = sum((row's codes - row's zero) * column's codes) * column's scale * row's scale

`rules.py` has the arithmetic of each precision. `rows.py` applies it to rows, and `columns.py` to panels of columns.
"""

from strop.templates.rounding.columns import RoundedPanels
from strop.templates.rounding.estimate import row_cycles, scaling_cycles
from strop.templates.rounding.rows import RoundedRows, RowReader, strided
from strop.templates.rounding.rules import MOST_DEPTH, ROUNDED_PRECISIONS, ByLength, Rounding, Scale, rounding_of

__all__ = [
    "MOST_DEPTH",
    "ROUNDED_PRECISIONS",
    "ByLength",
    "RoundedPanels",
    "RoundedRows",
    "Rounding",
    "RowReader",
    "Scale",
    "rounding_of",
    "row_cycles",
    "scaling_cycles",
    "strided",
]
