"""The matrix product, as the templates for processors and for GPUs both see it."""

from strop.graph.task import Variant
from strop.ir.tensor import Shape
from strop.ops import MatMul
from strop.templates.operands import is_float32


def is_product(variant: Variant) -> bool:
    return isinstance(variant.task.op, MatMul) and is_float32(variant) and not variant.has_blocks


def product_shapes(variant: Variant) -> tuple[Shape, Shape, int, int]:
    """Batch, rows, depth and columns. Inner batch axes that share one `b` count as more rows."""
    *leading, columns = variant.output.shape
    b = variant.inputs[1].shape
    varying = [axis for axis, size in enumerate(b[:-2], len(leading) + 1 - len(b)) if size > 1]
    split = varying[-1] + 1 if varying else 0
    return tuple(leading[:split]), tuple(leading[split:]), b[-2], columns
