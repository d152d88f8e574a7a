"""The tile of sums in a matrix unit: two registers of rows by two of columns.

    for step in range(steps):
        sums[i][j] += inputs[i][step] @ weights[step][j], for i and j below 2

A panel of weights is one register wide, so each step of it is one contiguous piece of memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strop.ir.builder import KernelBuilder
from strop.ir.expr import TRUE, Expr, constant, equal
from strop.ir.loops import Pointer
from strop.ir.matrices import (
    MatrixDot,
    MatrixLoad,
    MatrixRegister,
    MatrixShape,
    MatrixStore,
    MatrixZero,
    matrix_registers,
)
from strop.targets.dots import Dot

SIDE = 2  # registers along each side of a tile. With those of the operands, that makes all eight


class Extent(NamedTuple):
    """Which registers of a tile are in use. At the edges of a product, only the first along a side may be."""

    has_second_rows: Expr
    has_second_columns: Expr


class MatrixSums:
    """The accumulators of one tile. Call `clear`, then `accumulate` for each step, and then `store`."""

    def __init__(self, k: KernelBuilder, registers: Sequence[MatrixRegister], weights_pass: bool) -> None:
        self.k = k
        self.weights_pass = weights_pass
        self.sums = [registers[:SIDE], registers[SIDE : 2 * SIDE]]
        self.inputs = registers[2 * SIDE : 3 * SIDE]
        self.weights = registers[3 * SIDE :]
        self.rows, self.columns, _ = registers[0].shape

    def clear(self) -> None:
        for row in self.sums:
            for register in row:
                self.k.append(MatrixZero(register))

    def accumulate(
        self, inputs: Pointer, stride: Expr, panels: Sequence[Pointer], extent: Extent, piece: Expr, pieces: int
    ) -> None:
        """Add one piece of a step. Its rows lie `stride` apart, and its weights in a panel for each register.

        Vector instructions overlap with the unit's only while it is kept busy. So the products of a step are shared
        among pieces, between which the caller can put short runs of other work.
        """
        k = self.k
        for row, column in self._in_use(extent):
            own_piece = (column * SIDE + row) * pieces // (SIDE * SIDE)
            with k.when(equal(piece, own_piece) if pieces > 1 else TRUE):
                if row == 0:
                    weights = self.weights[column]
                    k.append(MatrixLoad(weights, panels[column], constant(weights.shape.columns), self.weights_pass))
                if column == 0:
                    k.append(MatrixLoad(self.inputs[row], inputs + stride * (row * self.rows), stride))
                k.append(MatrixDot(self.sums[row][column], self.inputs[row], self.weights[column]))

    def store(self, to: Pointer, extent: Extent) -> None:
        """Write the sums as a dense matrix."""
        width = SIDE * self.columns
        for row, column in self._in_use(extent):
            start = to + row * self.rows * width + column * self.columns
            self.k.append(MatrixStore(self.sums[row][column], start, constant(width)))

    def _in_use(self, extent: Extent) -> Iterator[tuple[int, int]]:
        for column, has_column in enumerate((TRUE, extent.has_second_columns)):
            with self.k.when(has_column):
                for row, has_row in enumerate((TRUE, extent.has_second_rows)):
                    with self.k.when(has_row):
                        yield row, column


@contextmanager
def matrix_sums(k: KernelBuilder, dot: Dot, lanes: int, step: int, weights_pass: bool) -> Iterator[MatrixSums]:
    """Set the matrix unit up for steps of that depth. `lanes` is the columns of one register.

    Set `weights_pass` if they are too many to stay in the first-level cache. They then push no inputs out of it.
    """
    sums = MatrixShape(dot.rows, lanes, dot.accumulator)
    inputs = MatrixShape(dot.rows, step, dot.left)
    weights = MatrixShape(step // dot.products, lanes * dot.products, dot.right)
    with matrix_registers(k, [sums] * SIDE * SIDE + [inputs] * SIDE + [weights] * SIDE) as registers:
        yield MatrixSums(k, registers, weights_pass)
