"""What the loops of a packed product ask of its arithmetic, which is in integers or in floats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple, TypeAlias

from strop.ir.builder import Piece, Span
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, constant, fma, with_lanes
from strop.ir.loops import Pointer, Register
from strop.ir.sizes import Dim
from strop.templates.cpu.packed.operands import PackedOperands
from strop.templates.cpu.packed.rows import Hook, PreparedRows, RowsInPlace
from strop.templates.cpu.packed.tiling import reads_rows_in_place

Fetch: TypeAlias = Callable[[Pointer], None]  # it is given each line of codes that is read, and may prefetch another


class Totals:
    """The float sums of a tile of `rows` by `width` columns. They lie in memory, with rows `stride` apart."""

    def __init__(self, p: PackedOperands, rows: Span, width: int, start: Pointer, stride: int) -> None:
        self.rows = rows
        self.columns = range(0, width, p.lanes)  # the first of each vector
        self._k = p.k
        self._lanes = p.lanes
        self._zero = with_lanes(constant(0, FLOAT32), p.lanes)
        start = p.k.pin(start, "totals")
        self._places = {(row, at): start + row * stride + at for row, at in product(range(rows.size), self.columns)}
        self._registers: dict[tuple[int, int], Register] = {}

    @contextmanager
    def summing(self, is_first: Expr) -> Iterator[None]:
        """Enclose the calls of `add`. The totals start from zero if `is_first` holds, and else from what they were."""
        with self._k.when(is_first):
            for place in self._places.values():
                self._k.store(place, self._zero)
        yield

    def add(self, row: int, column: int, value: Expr, factor: Expr | None = None) -> None:
        place = self._places[row, column]
        self._k.store(place, _added(place.load(self._lanes), value, factor))


class HeldTotals(Totals):
    """Totals that are in registers while they are summed."""

    @contextmanager
    def summing(self, is_first: Expr) -> Iterator[None]:
        k = self._k
        self._registers = {index: k.register(self._zero, "total") for index in self._places}
        yield
        with k.when(~is_first):
            for index, total in self._registers.items():
                k.assign(total, total + self._places[index].load(self._lanes))
        for index, total in self._registers.items():
            k.store(self._places[index], total)

    def add(self, row: int, column: int, value: Expr, factor: Expr | None = None) -> None:
        total = self._registers[row, column]
        self._k.assign(total, _added(total, value, factor))


def _added(total: Expr, value: Expr, factor: Expr | None) -> Expr:
    return total + value if factor is None else fma(value, factor, total)


class Slab(NamedTuple):
    """The weights that the tiles of a block share."""

    blocks: Piece  # of the matrix
    first_panel: Expr
    is_new: Expr  # whether no tile has read it yet


class Arithmetic(ABC):
    """A few rows read the weights where they are. For more rows, a slab of them is unpacked into scratch first."""

    def __init__(self, p: PackedOperands) -> None:
        self.p = p

    @property
    def sum_factor(self) -> int | None:
        """What `PreparedRows` is to be given."""
        return None

    def shared_rows(self, count: Dim) -> PreparedRows:
        """Return where many rows are kept for `add_unpacked`."""
        p = self.p
        return RowsInPlace(p) if reads_rows_in_place(p.variant) else PreparedRows(p, count, "shared", self.sum_factor)

    @property
    def turns_a_block(self) -> int:
        """How often `add_unpacked` calls its hook for each block."""
        return 1

    @abstractmethod
    def add_packed(self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Fetch) -> None:
        """Add the products with one block of a panel."""

    @abstractmethod
    def reserve(self, blocks: int, width: int) -> None:
        """Reserve the scratch for a slab of that many blocks and columns."""

    @abstractmethod
    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        """Make one block of a panel the slab's block number `slot`, from that column on."""

    @abstractmethod
    def add_unpacked(self, rows: PreparedRows, totals: Totals, slab: Slab, column: Expr, each_turn: Hook) -> None:
        """Add the products with the slab, from that column on."""
