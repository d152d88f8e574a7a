"""The matrix product, as the templates for processors and for GPUs both see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from strop.graph.task import Task, Variant
from strop.ir.expr import Expr, constant
from strop.ir.loops import Pointer, View
from strop.ir.tensor import Shape
from strop.ops import MatMul
from strop.ops.integer_products import IntegerMatMul
from strop.templates.operands import has_dot, has_plain_inputs


def is_product(variant: Variant) -> bool:
    return isinstance(variant.task.op, MatMul) and has_plain_inputs(variant) and not variant.has_blocks


def is_integer_product(variant: Variant) -> bool:
    return isinstance(variant.task.op, IntegerMatMul) and has_dot(variant) and not variant.has_blocks


@dataclass(frozen=True)
class BatchedProduct:
    """`a @ b` as a batch of products of rows x depth by depth x columns.

    Inner batch axes along which `b` stays the same count as more rows. So (8, 128, 64) @ (64, 32) is one product
    with `row_shape=(8, 128)`, and (8, 128, 64) @ (8, 64, 32) has `batch_shape=(8,)` and `row_shape=(128,)`.
    """

    batch_shape: Shape
    row_shape: Shape
    depth: int
    columns: int

    @property
    def rows(self) -> int:
        return prod(self.row_shape)

    def matrix_of(self, b: View, batch: Sequence[Expr]) -> list[Expr]:
        """Return the index, along the batch axes of `b`, of the matrix that one product of the batch reads."""
        zero = constant(0)
        index = [*batch, *[zero] * (len(self.row_shape) - 1)]
        missing_axes = len(index) - len(b.shape[:-2])
        return [at if size != 1 else zero for at, size in zip(index[missing_axes:], b.shape)]


@lru_cache(maxsize=256)
def batched_product(task: Task) -> BatchedProduct:
    *leading, columns = task.output.shape
    *b_batch, depth, _ = task.inputs[1].shape
    missing_axes = len(leading) - 1 - len(b_batch)
    varying = [axis for axis, size in enumerate(b_batch, missing_axes) if size != 1]
    batch_axes = varying[-1] + 1 if varying else 0
    return BatchedProduct(tuple(leading[:batch_axes]), tuple(leading[batch_axes:]), depth, columns)


def row_start(a: View, row: Sequence[Expr]) -> Pointer:
    """Return where `a` has the row with that index in the output. It may lack the output's outer axes."""
    missing_axes = len(row) + 1 - len(a.shape)
    return a.at(*row[missing_axes:], 0)
