"""How a program takes and gives sequences, optionals and outputs whose rank varies: as plain tensors.

    NAME.elements   for a sequence, the elements of one part after the other, each part in row-major order
    NAME.shapes     for a sequence, an int64 table with a row for each part
    NAME.present    for an optional, one bool. If it is false, the optional's other tensors mean nothing
    NAME.rank       for an output whose rank varies, one int64. The axes of NAME beyond that number have size 1

A row holds where the part's elements start, its rank, and its sizes, followed by ones.
A tensor of 4-bit integers is one of int8 or uint8, with a byte for each element.
"""

from collections.abc import Sequence

from msgspec import Struct

from strop.graph.limits import HIGHEST_RANK
from strop.ir.dtypes import UINT8, DType
from strop.ir.sizes import Dim

FIRST_SIZE_COLUMN = 2
TABLE_COLUMNS = FIRST_SIZE_COLUMN + HIGHEST_RANK


def table_row(start: Dim, shape: Sequence[Dim]) -> list[Dim]:
    return [start, len(shape), *shape, *[1] * (HIGHEST_RANK - len(shape))]


class Structured(Struct, frozen=True, omit_defaults=True):
    """An input or output that is a sequence, an optional, or a tensor whose rank varies or that holds 4-bit values."""

    name: str
    dtype: DType
    is_sequence: bool = False
    is_optional: bool = False
    shape: tuple[int | str | None, ...] | None = None  # of each tensor in it, if the model declares one
    rank_varies: bool = False

    @property
    def is_in_bytes(self) -> bool:
        """Whether it holds 4-bit integers."""
        return self.dtype.bits < UINT8.bits

    @property
    def elements(self) -> str:
        return f"{self.name}.elements"

    @property
    def shapes(self) -> str:
        return f"{self.name}.shapes"

    @property
    def present(self) -> str:
        return f"{self.name}.present"

    @property
    def rank(self) -> str:
        return f"{self.name}.rank"

    @property
    def tensors(self) -> list[str]:
        """The names of the program's tensors that stand for it."""
        if self.rank_varies:
            return [self.name, self.rank]
        content = [self.elements, self.shapes] if self.is_sequence else [self.name]
        return [*content, self.present] if self.is_optional else content
