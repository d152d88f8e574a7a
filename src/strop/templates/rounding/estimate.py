"""What rounding adds to the estimate of a product, in cycles."""

from strop.ir.loops import ceil_div
from strop.templates import fitted
from strop.templates.rounding.rules import Rounding


def row_cycles(rounding: Rounding, lanes: int, depth: int, is_contiguous: bool = True) -> float:
    """Return the time to round one row that is in the cache."""
    gathering = 0 if is_contiguous else lanes * fitted.AUTO_STRIDED_LOADS * fitted.LOAD
    vectors = ceil_div(depth, lanes)
    cycles = vectors * (fitted.ROUNDED_VECTOR + gathering)
    if rounding.is_scaled:
        cycles += vectors * (fitted.MEASURED_VECTOR + gathering) + fitted.MEASURED_ROW
    return cycles


def scaling_cycles(rounding: Rounding) -> float:
    """Return the time to turn one vector of sums into a result."""
    centring = fitted.CENTRED_SUMS if rounding.has_zero else 0
    return centring + fitted.SCALED_SUMS if rounding.is_scaled else 0
