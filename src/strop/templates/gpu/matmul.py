"""The matrix product `a @ b` on a GPU."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, iota, minimum, ravel, unravel, with_lanes
from strop.ir.loops import Array, View
from strop.templates.gpu.product import Batch, GpuProduct, Matrices, ProductSize, RowReader, in_panels, packed_panels
from strop.templates.operands import Operands
from strop.templates.product import batched_product, is_product, row_start

_ADDRESSING = 2  # instructions that find a row along one axis


@dataclass(frozen=True)
class GpuMatMul(GpuProduct):
    template: ClassVar[str] = "gpu_matmul"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_product(variant)

    @classmethod
    def product_size(cls, variant: Variant) -> ProductSize:
        product = batched_product(variant.task)
        return ProductSize(
            batch=product.batch_shape,
            rows=product.rows,
            runs=1,
            run=product.depth,
            columns=product.columns,
            run_is_contiguous=variant.inputs[0].strides[-1] == 1,
            addressing=_ADDRESSING * len(product.row_shape),
        )

    def matrices(self, k: KernelBuilder, io: Operands) -> Matrices:
        return _MatMulMatrices(k, io, self.product_size(io.variant), self.width)


class _MatMulMatrices(Matrices):
    """`a` is read in place, and so is `b` unless it is constant."""

    def __init__(self, k: KernelBuilder, io: Operands, size: ProductSize, width: int) -> None:
        self.k = k
        self.io = io
        self.width = width
        self.product = batched_product(io.variant.task)
        self.a, self.b = io.inputs[:2]
        self.packed_b: View | None = None
        if io.variant.inputs[1].constant:
            self.packed_b = packed_panels(k, io, _pack, (), prod(self.b.shape[:-2]), size, width)

    def _row_index(self, batch: Batch, row: Expr) -> tuple[Expr, ...]:
        return (*batch, *unravel(row, self.product.row_shape))

    def left(self, batch: Batch, row: Expr) -> RowReader:
        start = self.k.pin(row_start(self.a, self._row_index(batch, row)))
        stride = self.a.strides[-1]

        def read(step: Expr, lanes: int) -> Expr:
            return (start + step * stride).load(lanes, stride)

        return lambda run: read  # the depth is a single run

    def right(self, batch: Batch, panel: Expr, step: Expr, column: Expr, lanes: int) -> Expr:
        b = self.b
        matrix = self.product.matrix_of(b, batch)
        if self.packed_b is not None:
            return self.packed_b.at(ravel(matrix, b.shape[:-2]), panel, step, column).load(lanes)
        first = panel * self.width + column
        columns = self.product.columns
        if columns % lanes:  # a vector may cross the end of a row, so each lane is kept inside by itself
            return with_lanes(b.at(*matrix, step, minimum(first + iota(lanes), columns - 1)).load(), lanes)
        return b.load((*matrix, step, minimum(first, columns - lanes)), -1, lanes)

    def finish(self, batch: Batch, row: Expr, column: Expr, value: Expr) -> None:
        index = (*self._row_index(batch, row), column)
        self.io.finish([(value, index)], len(index) - 1)


def _pack(b: Array, width: int) -> Array:
    return in_panels(b.reshape(-1, *b.shape[-2:]), width)
