"""What the loops of a packed product ask of its arithmetic, which is in integers or in floats."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, Index, constant, fma, with_lanes
from strop.ir.loops import Pointer, ceil_div
from strop.templates.cpu.packed.operands import PackedOperands
from strop.templates.cpu.packed.rows import PreparedRows

_SUMS_IN_FLIGHT = 4  # that do not wait for one another. The next block's sums overlap with them


def chains_for(sums: int) -> int:
    """Return into how many parts a tile splits each of its sums, so that no product waits for the one before."""
    return ceil_div(_SUMS_IN_FLIGHT, sums)


class Totals:
    """The float sums of a tile of `rows`, by row and by vector. They lie in memory, with rows `stride` apart."""

    def __init__(self, k: KernelBuilder, rows: Span, start: Pointer, stride: int, lanes: int) -> None:
        self.rows = rows
        self._k = k
        self._start = k.pin(start, "totals")
        self._stride = stride
        self._lanes = lanes

    def add(self, row: int, vector: int, value: Expr, factor: Expr | None = None) -> None:
        place = self._place(row, vector)
        total = place.load(self._lanes)
        self._k.store(place, value + total if factor is None else fma(value, factor, total))

    def clear(self, vectors: int) -> None:
        for row in range(self.rows.size):
            for vector in range(vectors):
                self._k.store(self._place(row, vector), with_lanes(constant(0, FLOAT32), self._lanes))

    def _place(self, row: int, vector: int) -> Pointer:
        return self._start + row * self._stride + vector * self._lanes


class HeldTotals(Totals):
    """Totals that start at zero in registers, and reach memory when they are complete."""

    def __init__(self, k: KernelBuilder, rows: Span, start: Pointer, stride: int, lanes: int, vectors: int) -> None:
        super().__init__(k, rows, start, stride, lanes)
        zero = with_lanes(constant(0, FLOAT32), lanes)
        self._registers = {(row, at): k.register(zero, "total") for row in range(rows.size) for at in range(vectors)}

    def add(self, row: int, vector: int, value: Expr, factor: Expr | None = None) -> None:
        total = self._registers[row, vector]
        self._k.assign(total, value + total if factor is None else fma(value, factor, total))

    def store(self) -> None:
        for (row, vector), total in self._registers.items():
            self._k.store(self._place(row, vector), total)


class Arithmetic(ABC):
    """A few rows read the weights where they are. For more rows, a slab of them is unpacked into scratch first."""

    def __init__(self, p: PackedOperands) -> None:
        self.p = p

    @property
    def sum_factor(self) -> int | None:
        """What `PreparedRows` is to be given."""
        return None

    @abstractmethod
    def add_packed(
        self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Callable[[Pointer], None]
    ) -> None:
        """Add the products with one block of a panel. `fetch` is given each line that is read."""

    @abstractmethod
    def reserve(self, blocks: int, width: int) -> None:
        """Reserve the scratch for a slab of that many blocks and columns."""

    @abstractmethod
    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        """Make one block of a panel the slab's block number `slot`, from that column on."""

    @abstractmethod
    def add_unpacked(
        self, rows: PreparedRows, totals: Totals, slab: Piece, strip: Span, each_block: Callable[[], None]
    ) -> None:
        """Add the products with a strip of the slab's columns. `slab` tells which of the matrix's blocks it has."""
