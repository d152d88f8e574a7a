"""The loop IR of a matrix unit, such as Intel's AMX. Its registers hold matrices, and one instruction multiplies two.

    with matrix_registers(k, shapes) as (sums, left, right):
        k.append(MatrixZero(sums))
        k.append(MatrixLoad(left, inputs, row_stride))
        k.append(MatrixLoad(right, weights, word_stride))
        k.append(MatrixDot(sums, left, right))
        k.append(MatrixStore(sums, results, result_stride))

Values pass between these registers and vectors only through memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strop.ir.block_builder import BlockBuilder
from strop.ir.dtypes import DType
from strop.ir.expr import Expr
from strop.ir.loops import MatrixStatement, Pointer


class MatrixShape(NamedTuple):
    rows: int
    columns: int
    dtype: DType


class MatrixRegister(NamedTuple):
    number: int
    shape: MatrixShape

    def __str__(self) -> str:
        return f"matrix{self.number}"


class MatrixSetUp(MatrixStatement, frozen=True):
    """Give the thread's matrix registers these shapes. Other code in the thread may have left them in any state."""

    registers: tuple[MatrixRegister, ...]


class MatrixRelease(MatrixStatement, frozen=True):
    """End what `MatrixSetUp` began, so that the system need not save the registers when it switches threads."""


class MatrixZero(MatrixStatement, frozen=True):
    register: MatrixRegister


class MatrixLoad(MatrixStatement, frozen=True):
    """Read row `i` from `pointer + i * stride`."""

    register: MatrixRegister
    pointer: Pointer
    stride: Expr
    is_passing: bool = False  # whether the first-level cache should drop these lines before others


class MatrixStore(MatrixStatement, frozen=True):
    """Write row `i` at `pointer + i * stride`."""

    register: MatrixRegister
    pointer: Pointer
    stride: Expr


class MatrixDot(MatrixStatement, frozen=True):
    """Add `left @ right` to `sums`. A row of `right` holds one word of each column: see `targets.dots`."""

    sums: MatrixRegister
    left: MatrixRegister
    right: MatrixRegister


@contextmanager
def matrix_registers(k: BlockBuilder, shapes: Sequence[MatrixShape]) -> Iterator[tuple[MatrixRegister, ...]]:
    """Use the matrix unit for the length of a block, inside one work item. That takes a few hundred cycles."""
    registers = tuple(MatrixRegister(number, shape) for number, shape in enumerate(shapes))
    k.append(MatrixSetUp(registers))
    yield registers
    k.append(MatrixRelease())
