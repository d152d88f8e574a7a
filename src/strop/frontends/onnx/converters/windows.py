"""Convolution, pooling and their inverses. Every way of spelling their padding becomes explicit pads."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from strop.frontends.onnx.converters.indexing import indices_from_zero
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid, require_supported
from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, require_dtype
from strop.graph.composites.arithmetic import add_channel_bias, raised
from strop.graph.composites.movement import fold_blocks, scatter_on_zeros
from strop.graph.graph import Value
from strop.ir.sizes import Dim, equals, greatest, maybe
from strop.ir.tensor import Shape
from strop.ops import AveragePool, Conv, ConvTranspose, MaxPool
from strop.ops.base import require, require_equal
from strop.ops.pool import MaxPoolIndices, SumPool

_POOLS = ("MaxPool", "AveragePool", "LpPool")  # ONNX Runtime lets only these have both pads and auto_pad


@dataclass(frozen=True)
class WindowAttributes:
    """The attributes that these operators share, checked against the input."""

    spatial: Shape
    reach: Shape  # the pixels that a window spans, with its dilation
    strides: Shape
    dilations: Shape
    explicit_pads: Shape
    auto_pad: str

    @classmethod
    def read(cls, g: GraphBuilder, node: OnnxNode, x: Value, kernel: Shape) -> "WindowAttributes":
        require(len(x.shape) == len(kernel) + 2 > 2, f"a window of {list(kernel)} does not fit the input {x.type}")
        return cls.over(g, node, x.shape[2:], kernel)

    @classmethod
    def over(cls, g: GraphBuilder, node: OnnxNode, spatial: Shape, kernel: Shape) -> "WindowAttributes":
        rank = len(kernel)
        strides = _per_axis(node, "strides", rank, 1)
        dilations = _per_axis(node, "dilations", rank, 1)
        pads = _per_axis(node, "pads", 2 * rank, 0)
        auto_pad = node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        if auto_pad != "NOTSET" and any(pads):
            if node.op_type not in _POOLS:
                raise invalid(f"it has both pads and auto_pad={auto_pad}")
            g.warn("a pool has both pads and auto_pad. Strop follows auto_pad, as ONNX Runtime does")
            pads = (0,) * len(pads)
        reach = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations))
        return cls(spatial, reach, strides, dilations, pads, auto_pad)

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def split_padding(self, totals: Sequence[Dim]) -> Shape:
        """Divide each axis's padding between its ends. A negative total all goes to the far end."""
        rounding = 0 if self.auto_pad == "SAME_UPPER" else 1  # which end gets the odd pixel
        starts = [greatest(total + rounding, 0) // 2 for total in totals]
        return (*starts, *(total - start for total, start in zip(totals, starts)))

    def pads(self) -> Shape:
        if not self.is_same:
            return self.explicit_pads
        axes = zip(self.spatial, self.reach, self.strides)
        return self.split_padding([greatest(reach - 1 - (size - 1) % stride, 0) for size, reach, stride in axes])


def _per_axis(node: OnnxNode, name: str, count: int, least: int) -> Shape:
    """Return an attribute whose default is also its least valid value."""
    values = node.ints(name, ()) or (least,) * count
    fits = len(values) == count and min(values) >= least
    require(fits, f"{name} must be {count} values of at least {least}, not {list(values)}")
    return values


def filter_window(g: GraphBuilder, node: OnnxNode, x: Value, weights: Value) -> WindowAttributes:
    kernel = weights.shape[2:]
    declared = node.ints("kernel_shape", kernel)
    require_equal(declared, kernel, f"kernel_shape {list(declared)} contradicts the weights {weights.type}")
    return WindowAttributes.read(g, node, x, kernel)


@converts("Conv")
def convert_conv(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), FLOATS)
    weights = node.input(1)
    window = filter_window(g, node, x, weights)
    op = Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1))
    return add_channel_bias(g, g.emit(op, x, weights), node.optional(2))


@converts("ConvTranspose")
def convert_conv_transpose(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), FLOATS)
    weights = node.input(1)
    window = filter_window(g, node, x, weights)
    rank = len(window.spatial)
    extra = _per_axis(node, "output_padding", rank, 0)
    wanted = node.ints("output_shape", ())
    require(len(wanted) in (0, rank, rank + 2), f"output_shape {list(wanted)} does not fit {x.type}")
    if window.is_same and not wanted:
        wanted = tuple(size * stride for size, stride in zip(window.spatial, window.strides))
    pads = window.explicit_pads
    if wanted:
        axes = zip(window.spatial, window.strides, window.reach, extra, wanted[-rank:])
        pads = window.split_padding([(n - 1) * stride + reach + more - size for n, stride, reach, more, size in axes])
    pads = (*pads[:rank], *(pad - more for pad, more in zip(pads[rank:], extra)))
    op = ConvTranspose(window.strides, window.dilations, pads, node.integer("group", 1))
    return add_channel_bias(g, g.emit(op, x, weights), node.optional(2))


def _leftovers(window: WindowAttributes) -> list[Dim]:
    """Return for each axis the pixels after its last whole window. If there are any, ceil_mode may add a window."""
    pads = window.explicit_pads
    rank = len(window.spatial)
    axes = zip(window.spatial, pads[:rank], pads[rank:], window.reach, window.strides)
    return [(size + start + end - reach) % stride for size, start, end, reach, stride in axes]


def _ceil_mode(g: GraphBuilder, node: OnnxNode, window: WindowAttributes) -> bool:
    """Return whether ceil_mode is set and can matter, so that equal pools have equal attributes."""
    has_leftovers = any(maybe(pixels > 0) for pixels in _leftovers(window))
    matters = node.flag("ceil_mode") and not window.is_same and has_leftovers
    if matters and window.auto_pad == "VALID":
        g.warn(
            "a pool has ceil_mode=1 with auto_pad=VALID. Strop rounds its size up, as ONNX's shape inference and "
            "ONNX Runtime do, though the formula in ONNX's text rounds it down"
        )
    return matters


@converts("MaxPool")
def convert_max_pool(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = require_dtype(node.input(), NUMBERS)
    kernel = node.ints("kernel_shape")
    window = WindowAttributes.read(g, node, x, kernel)
    column_major = node.flag("storage_order")
    geometry = (window.strides, window.dilations, window.pads(), kernel)
    maxima = g.emit(MaxPool(*geometry, _ceil_mode(g, node, window)), x)
    return [maxima, g.emit(MaxPoolIndices(*geometry, column_major), x, maxima)] if 1 in node.wanted else [maxima]


@converts("AveragePool", limit="not dilations, ceil_mode and count_include_pad together")
def convert_average_pool(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    kernel = node.ints("kernel_shape")
    window = WindowAttributes.read(g, node, x, kernel)
    count_pads = node.flag("count_include_pad")
    pads = window.pads()
    ceil_mode = _ceil_mode(g, node, window)
    # What ceil_mode lets a window overhang is not padding to PyTorch, which ONNX's text cites, or to ONNX Runtime.
    # But PyTorch has no dilated averages, and for those ONNX's stored answers count it.
    for pixels, dilation in zip(_leftovers(window), window.dilations):
        if count_pads and ceil_mode and dilation > 1:
            require_supported(
                equals(pixels, 0),
                "count_include_pad=1 with ceil_mode=1 and dilations, for which ONNX and ONNX Runtime disagree on the "
                "divisor of a window that overhangs",
                "Export the model with explicit pads in the place of ceil_mode",
            )
    op = AveragePool(window.strides, window.dilations, pads, kernel, ceil_mode, count_pads and any(pads))
    return g.emit(op, x)


@converts("LpPool")
def convert_lp_pool(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    kernel = node.ints("kernel_shape")
    p = node.integer("p", 2)
    require(p > 0, f"p must be positive, not {p}")
    window = WindowAttributes.read(g, node, x, kernel)
    op = SumPool(window.strides, window.dilations, window.pads(), kernel, _ceil_mode(g, node, window))
    return raised(g, g.emit(op, raised(g, g.apply("abs", x), p)), 1 / p)


@converts("MaxUnpool")
def convert_max_unpool(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    window = WindowAttributes.read(g, node, x, node.ints("kernel_shape"))
    pads = window.pads()
    rank = len(window.spatial)
    axes = zip(window.spatial, window.strides, window.reach, pads, pads[rank:])
    spatial = [(size - 1) * stride + reach - start - end for size, stride, reach, start, end in axes]
    shape = node.dims(2, "output_shape", (*x.shape[:2], *spatial))
    problem = f"shape {list(shape)} does not fit the input {x.type}"
    require(len(shape) == len(x.shape), problem)
    g.require_sizes(shape, problem)
    indices = indices_from_zero(g, node, 1, prod(shape))
    flat = (x.type.size,)
    require_equal(indices.shape, x.shape, f"the indices {indices.type} do not fit the input {x.type}")
    y = scatter_on_zeros(g, (prod(shape),), g.reshape(indices, flat), g.reshape(x, flat), "none")
    return g.reshape(y, shape)


@converts("Col2Im")
def convert_col2im(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    image = node.dims(1, "image_shape")
    block = node.dims(2, "block_shape", usual=3)
    problem = f"blocks of {list(block)} do not fit an image of {list(image)}"
    require(len(image) == len(block) > 0, problem)
    for size in (*image, *block):
        require(size > 0, problem)
    window = WindowAttributes.over(g, node, image, block)
    return fold_blocks(g, x, Conv(window.strides, window.dilations, window.pads()), image, block)
