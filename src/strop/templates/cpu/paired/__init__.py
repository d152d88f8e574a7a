"""Products with constant weights, by two multiplications and two additions for three multiplications.

Many processors have adders that stand idle while a product runs. An identity of Shmuel Winograd's gives them work:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The term `x0 * x1` is the same for all columns, and `w0 * w1` for all rows. So they are summed once, as the *excess* of
a row or of a column. Neighbouring steps form the pairs. Two of every three sums of a tile
use the identity, and the third is multiplied as usual. That gives the adders as much work as the multipliers.

The sums `x + w` would lose the smaller operand's digits. So `operands.py` scales rows and columns to a length of 1.
"""

from strop.templates.cpu.paired.template import PairedProduct

__all__ = ["PairedProduct"]
