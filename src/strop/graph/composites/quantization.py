"""The arithmetic of quantised models, `real = (integer - zero point) * scale`, as its specification states it.

The passes of `graph/quantized` find the integer products in what is written here.
"""

from strop.errors import unsupported
from strop.graph.builder import INTEGERS, GraphBuilder, normalize_axis, require_dtype
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, HALF_DTYPES, INT16, UINT8, DType
from strop.ir.loops import ceil_div
from strop.ir.sizes import is_open
from strop.ops import Gather
from strop.ops.base import require, require_equal
from strop.ops.quantization import QuantizationParameters

IN_FLOAT32_WARNING = "Strop runs this quantised model in float32, so it is no faster or smaller than the float model"


def _zero_point(g: GraphBuilder, x: Value, zero: Value | None) -> Value:
    if zero is None:
        return g.scalar(0, x.dtype)
    require(zero.dtype == x.dtype, f"the zero point of {x.type} has type {zero.dtype}")
    return g.fitted(zero, x.shape, f"the zero point {zero.type} does not fit {x.type}")


def centred(g: GraphBuilder, x: Value, zero: Value | None) -> Value:
    """Return quantised values less their zero point, in int32."""
    return g.apply("centre", x, _zero_point(g, x, zero))


def to_integers(g: GraphBuilder, x: Value, zero: Value | None, dtype: DType) -> Value:
    """Round values that are already divided by their scale, and add the zero point. Ties round to even.

    Values beyond the range of `dtype` saturate.
    """
    if dtype not in INTEGERS:
        raise unsupported(f"quantising to {dtype}")
    zero = zero or g.scalar(0, dtype)
    if dtype.bits <= INT16.bits:
        return g.apply("round_to", x, zero)
    return g.cast(g.apply("add", g.apply("round", x), g.cast(zero, x.dtype)), dtype)


def along_axis(g: GraphBuilder, parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """Make a scale or a zero point broadcast to `x`.

    It holds one value for all of `x`, one for each position of `axis`, or one for each `block` of positions.
    """
    rank = len(x.shape)
    is_open_vector = len(parameter.shape) == 1 and is_open(parameter.shape[0])
    if parameter.shape in ((), (1,)) or (is_open_vector and axis not in range(-rank, rank)):
        return g.reshape(parameter, ())
    axis = normalize_axis(axis, rank)
    before = x.shape[:axis]
    extent = x.shape[axis]
    after = x.shape[axis + 1 :]
    shape = (*before, ceil_div(extent, block), *after) if block > 0 else (extent,)
    problem = f"a scale or zero point of {x.type} must be {list(shape)}, not {parameter.type}"
    if is_open_vector and block == 0:  # a run may give one value
        parameter = g.broadcast_to(parameter, shape, problem)
    require_equal(parameter.shape, shape, problem)
    if block > 0:
        return g.emit(Gather(axis), parameter, g.apply("div", g.positions(extent), block))
    return g.reshape(parameter, (*[1] * len(before), extent, *[1] * len(after)))


def per_row(g: GraphBuilder, parameter: Value) -> Value:
    """Make a scale or a zero point broadcast to a product's left side. A vector has one value for each row."""
    if len(parameter.shape) != 1:
        return parameter
    return g.reshape(parameter, () if parameter.type.size == 1 else (*parameter.shape, 1))


def quantize(
    g: GraphBuilder, x: Value, scale: Value, zero: Value | None, dtype: DType, precision: DType = FLOAT32
) -> Value:
    """Return `round(x / scale) + zero` in `dtype`. The division and its operands are rounded to `precision`."""

    def rounded(value: Value) -> Value:
        return g.cast(g.cast(value, precision), FLOAT32 if precision in HALF_DTYPES else precision)

    if precision == FLOAT32 and dtype in INTEGERS and dtype.bits <= INT16.bits:
        return g.apply("quantize", rounded(x), rounded(scale), zero or g.scalar(0, dtype))
    return to_integers(g, rounded(g.apply("div", rounded(x), rounded(scale))), zero, dtype)


def dequantize(g: GraphBuilder, x: Value, scale: Value, zero: Value | None) -> Value:
    return g.apply("dequantize", x, require_dtype(scale, (FLOAT32,)), _zero_point(g, x, zero))


def quantize_dynamically(g: GraphBuilder, x: Value) -> tuple[Value, Value, Value]:
    """Return `x` as uint8, and the scale and the zero point that cover its own range and 0."""
    parameters = g.emit(QuantizationParameters(), x)
    scale, zero = (g.reshape(g.slice(parameters, {0: range(at, at + 1)}), ()) for at in range(2))
    zero = g.cast(zero, UINT8)
    return quantize(g, x, scale, zero, UINT8), scale, zero


def requantize(g: GraphBuilder, sums: Value, x_scale: Value, weight_scale: Value, scale: Value, zero: Value) -> Value:
    """Quantise the sums of a product of `centred` operands, with the output's `scale` and `zero` point."""
    scale = per_row(g, scale)
    zero = per_row(g, zero)
    factor = g.apply("div", g.apply("mul", x_scale, weight_scale), scale)
    factor, zero = (g.fitted(x, sums.shape, f"the scales do not fit the result {sums.type}") for x in (factor, zero))
    return to_integers(g, g.apply("mul", g.cast(sums, FLOAT32), factor), zero, zero.dtype)


def scaled_matmul(g: GraphBuilder, a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """Return the product of two `centred` operands as real numbers."""
    sums = g.matmul(a, b)
    problem = f"the scales do not fit the product {sums.type}"
    a_scale, b_scale = (g.fitted(scale, sums.shape, problem) for scale in (a_scale, b_scale))
    return g.apply("mul", g.apply("mul", g.cast(sums, FLOAT32), a_scale), b_scale)
