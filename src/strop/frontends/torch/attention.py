"""`scaled_dot_product_attention` as ONNX's `Attention`, for all the shapes that PyTorch takes."""

from collections.abc import Sequence

import onnx_ir as ir
from onnxscript import opset23 as op

from strop.errors import unsupported


def attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> ir.Value:
    """PyTorch takes any number of batch axes, and broadcasts them and the mask. ONNX takes two, and pads the mask."""
    if dropout_p:
        raise unsupported("attention with dropout", "Call .eval() on the module, or pass dropout_p=0")
    if attn_mask is not None and attn_mask.shape[-1] == 1:
        attn_mask = op.Expand(attn_mask, op.Shape(key, start=-2, end=-1))

    def attend(*operands: ir.Value | None) -> ir.Value:
        return op.Attention(*operands, scale=scale, is_causal=is_causal)[0]

    operands = (query, key, value)
    own_axes = 3 if enable_gqa else 2  # which are not broadcast
    batches = {tuple(x.shape[:-own_axes]) for x in operands}
    if len(query.shape) == 4 and len(batches) == 1:
        return attend(*operands, attn_mask)

    batch = op.Shape(_broadcast_stand_in(operands, own_axes))
    rank = max(len(x.shape) for x in operands)
    all_samples = op.ReduceProd(batch) if rank > own_axes else op.Constant(value_ints=[1])

    def with_four_axes(x: ir.Value, own: ir.Value) -> ir.Value:
        whole = op.Expand(x, op.Concat(batch, own, axis=0))
        heads = [] if enable_gqa else [op.Constant(value_ints=[1])]
        return op.Reshape(whole, op.Concat(all_samples, *heads, own, axis=0), allowzero=1)

    rows = op.Shape(query, start=-own_axes, end=-1)
    if attn_mask is not None:
        attn_mask = with_four_axes(attn_mask, op.Concat(rows, op.Shape(key, start=-2, end=-1), axis=0))
    output = attend(*(with_four_axes(x, op.Shape(x, start=-own_axes)) for x in operands), attn_mask)
    return op.Reshape(output, op.Concat(batch, rows, op.Shape(value, start=-1), axis=0), allowzero=1)


def _broadcast_stand_in(operands: Sequence[ir.Value], own_axes: int) -> ir.Value:
    """Return zeros with the shape to which the operands' batch axes broadcast. Only that shape is ever computed."""
    return op.Sum(*(op.ConstantOfShape(op.Shape(x, end=-own_axes)) for x in operands))
