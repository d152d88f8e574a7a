"""Precisions: the narrower numbers in which a float32 product may be computed, at the price of some error.

A product with a precision still takes and gives float32, and its definition is still the float one. The field only
allows its kernel to round the operands as the table says.
"""

from dataclasses import dataclass, field
from math import sqrt
from typing import Literal, TypeAlias

from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, UINT8, DType
from strop.ops.base import Op

# These names are stored in tasks and plans.
PrecisionName: TypeAlias = Literal[
    "int16", "bfloat16", "float16", "int8", "int8_calibrated", "weights_float16", "weights_int8"
]
FULL_PRECISION = "float32"  # what users see and type for a product that has no precision

# What is brought to a fixed size before rounding: a row's Euclidean length, or its largest magnitude.
Scaling: TypeAlias = Literal["none", "length", "range"]


@dataclass(frozen=True)
class Precision:
    name: PrecisionName
    inputs: DType  # what the first operand is rounded to
    weights: DType  # and the second
    scaling: Scaling
    least_error: float  # of a short sum, as a share of the largest result
    error_by_length: float = 0  # that grows with the root of the number of terms, since they share one length
    needs_calibration: bool = False

    @property
    def narrows_only_weights(self) -> bool:
        """Whether the arithmetic stays in float32, so that it saves only memory traffic."""
        return self.inputs == FLOAT32

    @property
    def dot_types(self) -> tuple[DType, DType]:
        """The operands of its dot instruction."""
        return (FLOAT32, FLOAT32) if self.narrows_only_weights else (self.inputs, self.weights)

    def error(self, terms: float) -> float:
        """Return the usual largest error of sums of that many products of noise, as a share of the largest sum."""
        return max(self.least_error, self.error_by_length * sqrt(terms))


PRECISIONS: dict[PrecisionName, Precision] = {
    precision.name: precision
    for precision in (
        Precision("int16", INT16, INT16, "length", least_error=4e-5, error_by_length=1e-5),
        Precision("bfloat16", BFLOAT16, BFLOAT16, "none", least_error=2.5e-3),
        Precision("float16", FLOAT16, FLOAT16, "length", least_error=1e-3),
        Precision("int8", UINT8, INT8, "range", least_error=1.2e-2),
        Precision("int8_calibrated", UINT8, INT8, "range", least_error=1.5e-2, needs_calibration=True),
        Precision("weights_float16", FLOAT32, FLOAT16, "none", least_error=2.2e-4),
        Precision("weights_int8", FLOAT32, INT8, "range", least_error=8e-3),
    )
}


@dataclass(frozen=True)
class Narrowable(Op):
    """An operator whose products of float32 may be computed in narrower numbers."""

    precision: PrecisionName | None = field(default=None, kw_only=True)


def precision_of(op: Op) -> Precision | None:
    """Return the precision of any operator, or None if it computes in its operands' own types."""
    return PRECISIONS[op.precision] if isinstance(op, Narrowable) and op.precision else None
