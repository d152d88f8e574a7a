"""Corrections to the exporter's translations, some of which ignore an argument and give another result.

Each correction takes the original translation, and then the operator's arguments.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset23 as op
from torch.fx.experimental.symbolic_shapes import statically_known_true

from strop.errors import unsupported
from strop.frontends.onnx.node import NO_NEGATIVE_INDICES
from strop.frontends.torch.failures import LEAVE_IT_TO_PYTORCH

Translation: TypeAlias = Callable[..., ir.Value]

aten = torch.ops.aten

_REMEDY = f"Change the module, or {LEAVE_IT_TO_PYTORCH}"
_CUBIC_COEFFICIENTS = {False: -0.75, True: -0.5}  # without and with antialiasing


def corrections() -> dict[Any, Translation]:
    """Return them by operator. The quantised operators must have been defined."""
    quantized = torch.ops.quantized_decomposed
    families = (quantized.quantize_per_tensor, quantized.quantize_per_channel)
    return {
        **{getattr(family, name): _quantize for family in families for name in family.overloads()},
        **dict.fromkeys((aten.embedding.default, aten.index_select.default, aten.gather.default), _look_up),
        aten.add.Tensor: _add,
        aten.mul.Scalar: _multiply,
        **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
        **dict.fromkeys((aten.expm1.default, aten.log1p.default), _in_float64),
        aten.baddbmm.default: _add_batched_product,
        aten.log_sigmoid.default: _log_sigmoid,
        aten.avg_pool2d.default: partial(_average_pool, 2),
        aten.avg_pool3d.default: partial(_average_pool, 3),
        aten.scatter_reduce.two: _scatter_reduce,
        aten.allclose.default: _all_close,
        aten.multinomial.default: _multinomial,
        aten.upsample_linear1d.default: partial(_resize, "linear", False),
        aten.upsample_bilinear2d.default: partial(_resize, "linear", False),
        aten.upsample_trilinear3d.default: partial(_resize, "linear", False),
        aten.upsample_bicubic2d.default: partial(_resize, "cubic", False),
        aten._upsample_bilinear2d_aa.default: partial(_resize, "linear", True),
        aten._upsample_bicubic2d_aa.default: partial(_resize, "cubic", True),
    }


def _quantize(original: Translation, *args: Any) -> ir.Value:
    """ONNX's integers take the whole range of their type, and PyTorch's may have a narrower one."""
    *_, low, high, dtype = args
    limits = np.iinfo(ir.DataType(dtype).numpy())
    integers = original(*args)
    if (low, high) == (limits.min, limits.max):
        return integers
    return op.Clip(integers, *(op.Constant(value=ir.tensor(np.array(end, limits.dtype))) for end in (low, high)))


def _look_up(original: Translation, *args: Any, **kwargs: Any) -> ir.Value:
    """ONNX counts a negative index from the end, and these operators refuse it."""
    result = original(*args, **kwargs)
    node = result.producer()
    if node.op_type == "Squeeze":  # to a scalar
        node = node.inputs[0].producer()
    node.metadata_props[NO_NEGATIVE_INDICES] = "true"
    return result


def _add(original: Translation, x: Any, other: Any, alpha: Any = 1) -> ir.Value:
    is_logical = isinstance(x, ir.Value) and x.dtype == ir.DataType.BOOL
    return op.Or(x, op.And(other, bool(alpha))) if is_logical else original(x, other, alpha)


def _multiply(original: Translation, x: ir.Value, factor: Any) -> ir.Value:
    """The factor may be computed from an open size."""
    return op.Mul(x, op.CastLike(factor, x)) if isinstance(factor, ir.Value) else original(x, factor)


def _divide(original: Translation, x: Any, other: Any, rounding_mode: str | None = None) -> ir.Value:
    """The original divides integers as float32, which loses those above 2 ** 24."""
    if rounding_mode is None or not isinstance(x, ir.Value) or not x.dtype.is_integer():
        return original(x, other, rounding_mode)
    other = op.CastLike(other, x)
    truncated = op.Div(x, other)
    if rounding_mode == "trunc":
        return truncated
    is_floor = op.Equal(op.Sub(x, op.Mul(truncated, other)), op.Mod(x, other))
    return op.Where(is_floor, truncated, op.Sub(truncated, op.CastLike(1, x)))


def _in_float64(original: Translation, x: ir.Value) -> ir.Value:
    """`expm1` and `log1p` are meant for small numbers, whose digits the original loses in a sum with 1."""
    return op.Cast(original(op.Cast(x, to=ir.DataType.DOUBLE)), to=x.dtype)


def _add_batched_product(
    original: Translation, x: ir.Value, batch1: ir.Value, batch2: ir.Value, beta: Any = 1, alpha: Any = 1
) -> ir.Value:
    """With a `beta` of 0, `x` is often uninitialised memory, whose NaNs must not count."""
    if beta != 0:
        return original(x, batch1, batch2, beta, alpha)
    return op.Mul(op.MatMul(batch1, batch2), op.CastLike(alpha, x))


def _log_sigmoid(_: Translation, x: ir.Value) -> ir.Value:
    """The logarithm of a sigmoid would be -inf below -88."""
    return op.Neg(op.Softplus(op.Neg(x)))


def _average_pool(
    axes: int,
    original: Translation,
    x: ir.Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> ir.Value:
    if not divisor_override:
        return original(x, kernel_size, stride, padding, ceil_mode, count_include_pad)
    if ceil_mode:
        raise unsupported("an average pool with both ceil_mode and divisor_override", _REMEDY)
    window = prod(np.broadcast_to(kernel_size, axes).tolist())
    return op.Mul(original(x, kernel_size, stride, padding, False, True), op.CastLike(window / divisor_override, x))


def _scatter_reduce(
    original: Translation, x: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> ir.Value:
    if reduce != "mean":
        return original(x, dim, index, src, reduce, include_self)
    if not x.dtype.is_floating_point():
        raise unsupported("scatter_reduce with the mean of integers", _REMEDY)

    def ones_like(value: ir.Value) -> ir.Value:
        ones = op.Expand(op.CastLike(1.0, value), op.Shape(value))
        ones.dtype, ones.shape = value.dtype, value.shape  # the original asks for these
        return ones

    totals = original(x, dim, index, src, "sum", include_self)
    return op.Div(totals, original(ones_like(x), dim, index, ones_like(src), "sum", include_self))


def _all_close(
    original: Translation, x: ir.Value, other: ir.Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> ir.Value:
    if equal_nan:
        raise unsupported("allclose with equal_nan", _REMEDY)
    return original(x, other, rtol, atol)


def _multinomial(original: Translation, x: ir.Value, num_samples: int, replacement: bool = False) -> ir.Value:
    if num_samples != 1 and not replacement:
        raise unsupported("multinomial without replacement", _REMEDY)
    return original(x, num_samples, replacement)


def _resize(
    mode: str, antialias: bool, original: Translation, x: ir.Value, sizes: Any, align_corners: bool, *scales: Any
) -> ir.Value:
    """With a `scale_factor`, PyTorch places its samples by that factor, and not by the ratio of the rounded sizes."""
    if align_corners or not scales or None in scales:
        return original(x, sizes, align_corners, *scales)
    if all(isinstance(old, int) and old * scale == new for old, scale, new in zip(x.shape[2:], scales, sizes)):
        return original(x, sizes, align_corners, *scales)
    factors = op.Constant(value_floats=[1.0, 1.0, *map(float, scales)])
    coefficient = _CUBIC_COEFFICIENTS[antialias]
    return op.Resize(
        x, None, factors, mode=mode, antialias=antialias, exclude_outside=antialias, cubic_coeff_a=coefficient
    )


def correct_views(graph: torch.fx.Graph) -> None:
    """The exporter reads `as_strided` as if its input were row-major. Most such views only restate the strides."""
    for target in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
        for node in graph.find_nodes(op="call_function", target=target):
            _fix_squeezed_axes(node)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source = node.args[0].meta["val"]
        if _has_same_elements(source, node.meta["val"]):
            _replace(node, aten.alias.default)
        elif not source.is_contiguous():
            raise unsupported("as_strided on a tensor that is not contiguous", _REMEDY)


def _fix_squeezed_axes(node: torch.fx.Node) -> None:
    """What follows a squeeze was traced for one rank. So it must keep an open axis, even where that is 1."""
    shape = node.args[0].meta["val"].shape
    named = np.atleast_1d(node.args[1]).tolist() if len(node.args) > 1 else range(len(shape))
    dropped = [axis % len(shape) for axis in named if shape and statically_known_true(shape[axis] == 1)]
    if dropped:
        _replace(node, torch.ops.prims.squeeze.default, dropped)
    else:
        _replace(node, aten.alias.default)


def _replace(node: torch.fx.Node, target: Any, *others: Any) -> None:
    """Apply another operator to the node's first argument."""
    node.target = target
    node.args = (node.args[0], *others)
    node.kwargs = {}


def _has_same_elements(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dim() != second.dim() or not statically_known_true(first.storage_offset() == second.storage_offset()):
        return False
    return all(
        statically_known_true(size == other_size)
        and (statically_known_true(size == 1) or statically_known_true(stride == other_stride))
        for size, stride, other_size, other_stride in zip(first.shape, first.stride(), second.shape, second.stride())
    )
