"""The matrix product on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, constant, iota, minimum, ravel, unravel, with_lanes
from strop.ir.loops import Array
from strop.templates.gpu.product import Batch, Extents, GpuProduct, Matrices, Reader, in_panels, packed_panels
from strop.templates.operands import Operands
from strop.templates.product import is_product, product_shapes


@dataclass(frozen=True)
class GpuMatMul(GpuProduct):
    template: ClassVar[str] = "gpu_matmul"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_product(variant)

    @classmethod
    def extents(cls, variant: Variant) -> Extents:
        batch, rows, depth, columns = product_shapes(variant)
        return Extents(batch, prod(rows), 1, depth, columns, variant.inputs[0].strides[-1] == 1, 2 * len(rows))

    def matrices(self, k: KernelBuilder, io: Operands) -> Matrices:
        return _Operands(k, io, self.extents(io.variant), self.width)


class _Operands(Matrices):
    def __init__(self, k: KernelBuilder, io: Operands, size: Extents, width: int) -> None:
        self.k, self.io, self.width, self.row_shape = k, io, width, product_shapes(io.variant)[1]
        self.a, self.b = io.inputs[:2]
        is_constant = io.variant.inputs[1].constant
        self.packed = packed_panels(k, _pack, (), prod(self.b.shape[:-2]), size, width) if is_constant else None

    def left(self, batch: Batch, row: Expr) -> Callable[[Expr], Reader]:
        index = (*batch, *unravel(row, self.row_shape))
        start, stride = self.k.pin(self.a.at(*index[len(index) + 1 - len(self.a.shape) :], 0)), self.a.strides[-1]
        return lambda _: lambda step, lanes: (start + step * stride).load(lanes, stride)

    def right(self, batch: Batch, panel: Expr) -> Callable[[Expr], Reader]:
        b, packed, columns = self.b, self.packed, self.b.shape[-1]
        leading = [*batch, *[constant(0)] * (len(self.row_shape) - 1)][len(self.io.output.shape) - len(b.shape) :]
        matrix = [at if size > 1 else constant(0) for at, size in zip(leading, b.shape)]

        def read(step: Expr, column: Expr, lanes: int) -> Expr:
            if packed:
                return packed.at(ravel(matrix, b.shape[:-2]), panel, step, column).load(lanes)
            first = panel * self.width + column
            if columns % lanes:
                return with_lanes(b.at(*matrix, step, minimum(first + iota(lanes), columns - 1)).load(), lanes)
            return b.load((*matrix, step, minimum(first, columns - lanes)), -1, lanes)

        return lambda step: lambda column, lanes: read(step, column, lanes)

    def finish(self, batch: Batch, row: Expr, column: Expr, value: Expr) -> None:
        self.io.finish([(value, (*batch, *unravel(row, self.row_shape), column))], len(self.io.output.shape) - 1)


def _pack(b: Array, width: int) -> Array:
    return in_panels(b.reshape(-1, *b.shape[-2:]), width)
