"""Convolution, pooling and their inverses. Every way of spelling their padding becomes explicit pads."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.constants import scalar
from strop.frontends.onnx.converters.elementwise import raised
from strop.frontends.onnx.converters.indexing import indices_from_zero
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOATS, NUMBERS, converts, typed
from strop.frontends.onnx.converters.scatter import scatter_on_zeros
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.graph.graph import Constant, Value
from strop.ir.tensor import Shape
from strop.ops import AveragePool, Conv, ConvTranspose, MaxPool, Pad
from strop.ops.base import require
from strop.ops.pool import MaxPoolIndices, SumPool

_POOLS = ("MaxPool", "AveragePool", "LpPool")  # ONNX Runtime lets only these have both pads and auto_pad


@dataclass(frozen=True)
class Window:
    """The attributes that these operators share, checked against the input."""

    spatial: Shape
    reach: Shape
    strides: Shape
    dilations: Shape
    explicit_pads: Shape
    auto_pad: str

    @classmethod
    def read(cls, node: NodeContext, x: Value, kernel: Shape) -> "Window":
        require(len(x.shape) == len(kernel) + 2 > 2, f"a window of {list(kernel)} does not fit the input {x.type}")
        return cls.over(node, x.shape[2:], kernel)

    @classmethod
    def over(cls, node: NodeContext, spatial: Shape, kernel: Shape) -> "Window":
        rank = len(kernel)
        strides, dilations = _per_axis(node, "strides", rank, 1), _per_axis(node, "dilations", rank, 1)
        pads = _per_axis(node, "pads", 2 * rank, 0)
        auto_pad = node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        if auto_pad != "NOTSET" and any(pads):
            if node.op_type not in _POOLS:
                raise invalid(f"it has both pads and auto_pad={auto_pad}")
            node.note("a pool has both pads and auto_pad. Strop follows auto_pad, as ONNX Runtime does")
            pads = (0,) * len(pads)
        reach = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations))
        return cls(spatial, reach, strides, dilations, pads, auto_pad)

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def share(self, totals: Sequence[int]) -> Shape:
        """Divide each axis's padding between its ends. A negative total all goes to the far end."""
        starts = [max(total + (self.auto_pad != "SAME_UPPER"), 0) // 2 for total in totals]
        return (*starts, *(total - start for total, start in zip(totals, starts)))

    def pads(self) -> Shape:
        if not self.is_same:
            return self.explicit_pads
        axes = zip(self.spatial, self.reach, self.strides)
        return self.share([max(reach - 1 - (size - 1) % stride, 0) for size, reach, stride in axes])


def _per_axis(node: NodeContext, name: str, count: int, least: int) -> Shape:
    """An attribute whose default is also its least valid value."""
    values = node.ints(name, ()) or (least,) * count
    fits = len(values) == count and min(values) >= least
    require(fits, f"{name} must be {count} values of at least {least}, not {list(values)}")
    return values


def filter_window(node: NodeContext, x: Value, weights: Value) -> Window:
    kernel = weights.shape[2:]
    declared = node.ints("kernel_shape", kernel)
    require(declared == kernel, f"kernel_shape {list(declared)} contradicts the weights {weights.type}")
    return Window.read(node, x, kernel)


def _with_bias(node: NodeContext, y: Value) -> Value:
    bias = node.optional(2)
    return y if bias is None else node.apply("add", y, node.per_channel(bias, y, "bias"))


@converts("Conv")
def conv(node: NodeContext) -> Value:
    x, weights = typed(node.input(0), FLOATS), node.input(1)
    window = filter_window(node, x, weights)
    op = Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1))
    return _with_bias(node, node.emit(op, x, weights))


@converts("ConvTranspose")
def conv_transpose(node: NodeContext) -> Value:
    x, weights = typed(node.input(0), FLOATS), node.input(1)
    window = filter_window(node, x, weights)
    rank = len(window.spatial)
    extra = _per_axis(node, "output_padding", rank, 0)
    wanted = node.ints("output_shape", ())
    require(len(wanted) in (0, rank, rank + 2), f"output_shape {list(wanted)} does not fit {x.type}")
    if window.is_same and not wanted:
        wanted = tuple(size * stride for size, stride in zip(window.spatial, window.strides))
    pads = window.explicit_pads
    if wanted:
        axes = zip(window.spatial, window.strides, window.reach, extra, wanted[-rank:])
        pads = window.share([(n - 1) * stride + reach + more - size for n, stride, reach, more, size in axes])
    pads = (*pads[:rank], *(pad - more for pad, more in zip(pads[rank:], extra)))
    op = ConvTranspose(window.strides, window.dilations, pads, node.integer("group", 1))
    return _with_bias(node, node.emit(op, x, weights))


def _overhangs(window: Window) -> list[bool]:
    """For each axis, whether its windows stop short of the end, so that ceil_mode may add one."""
    pads, rank = window.explicit_pads, len(window.spatial)
    axes = zip(window.spatial, pads[:rank], pads[rank:], window.reach, window.strides)
    return [(size + start + end - reach) % stride > 0 for size, start, end, reach, stride in axes]


def _ceil_mode(node: NodeContext, window: Window) -> bool:
    """Whether ceil_mode is set and can matter, so that equal pools have equal attributes."""
    matters = node.flag("ceil_mode") and not window.is_same and any(_overhangs(window))
    if matters and window.auto_pad == "VALID":
        node.note(
            "a pool has ceil_mode=1 with auto_pad=VALID. Strop rounds its size up, as ONNX's shape inference and "
            "ONNX Runtime do, though the formula in ONNX's text rounds it down"
        )
    return matters


@converts("MaxPool")
def max_pool(node: NodeContext) -> list[Value]:
    x, kernel = typed(node.input(), NUMBERS), node.ints("kernel_shape")
    window, column_major = Window.read(node, x, kernel), node.flag("storage_order")
    geometry = (window.strides, window.dilations, window.pads(), kernel)
    maxima = node.emit(MaxPool(*geometry, _ceil_mode(node, window)), x)
    return [maxima, node.emit(MaxPoolIndices(*geometry, column_major), x, maxima)] if 1 in node.wanted else [maxima]


@converts("AveragePool", limit="not dilations, ceil_mode and count_include_pad together")
def average_pool(node: NodeContext) -> Value:
    x, kernel = typed(node.input(), FLOATS), node.ints("kernel_shape")
    window, count_pads = Window.read(node, x, kernel), node.flag("count_include_pad")
    pads, ceil_mode = window.pads(), _ceil_mode(node, window)
    # What ceil_mode lets a window overhang is not padding to PyTorch, which ONNX's text cites, or to ONNX Runtime.
    # But PyTorch has no dilated averages, and for those ONNX's stored answers count it.
    is_disputed = any(over and dilation > 1 for over, dilation in zip(_overhangs(window), window.dilations))
    if count_pads and ceil_mode and is_disputed:
        raise unsupported(
            "count_include_pad=1 with ceil_mode=1 and dilations, for which ONNX and ONNX Runtime disagree on the "
            "divisor of a window that overhangs",
            "Export the model with explicit pads in the place of ceil_mode",
        )
    op = AveragePool(window.strides, window.dilations, pads, kernel, ceil_mode, count_pads and any(pads))
    return node.emit(op, x)


@converts("LpPool")
def lp_pool(node: NodeContext) -> Value:
    x, kernel, p = typed(node.input(), FLOATS), node.ints("kernel_shape"), node.integer("p", 2)
    require(p > 0, f"p must be positive, not {p}")
    window = Window.read(node, x, kernel)
    op = SumPool(window.strides, window.dilations, window.pads(), kernel, _ceil_mode(node, window))
    return raised(node, node.emit(op, raised(node, node.apply("abs", x), p)), 1 / p)


@converts("LRN")
def local_response_norm(node: NodeContext) -> Value:
    x, size = typed(node.input(), FLOATS), node.integer("size")
    rank = len(x.shape)
    require(rank >= 2 and size > 0, f"a window of {size} channels does not fit {x.type}")
    channels = x.shape[1]
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    pads = (0, before, *[0] * (rank - 1), after, *[0] * (rank - 2))
    squares = node.emit(Pad(pads), node.apply("mul", x, x), scalar(0, x.dtype))
    total, *others = (take_ranges(node, squares, {1: range(at, at + channels)}) for at in range(before + after + 1))
    for other in others:
        total = node.apply("add", total, other)
    base = node.apply("add", node.apply("mul", total, node.real("alpha", 1e-4) / size), node.real("bias", 1))
    if (beta := node.real("beta", 0.75)) == 0.75:  # the usual value, for which two roots are far quicker than a power
        root = node.apply("sqrt", base)
        return node.apply("div", x, node.apply("mul", root, node.apply("sqrt", root)))
    return node.apply("div", x, raised(node, base, beta))


@converts("MaxUnpool", limit="constant output_shape")
def max_unpool(node: NodeContext) -> Value:
    x = node.input()
    window = Window.read(node, x, node.ints("kernel_shape"))
    pads, rank = window.pads(), len(window.spatial)
    axes = zip(window.spatial, window.strides, window.reach, pads, pads[rank:])
    spatial = [(size - 1) * stride + reach - start - end for size, stride, reach, start, end in axes]
    shape = node.known_ints(2, "output_shape", (*x.shape[:2], *spatial))
    require(len(shape) == len(x.shape) and min(shape) >= 0, f"shape {list(shape)} does not fit the input {x.type}")
    indices, flat = indices_from_zero(node, 1, prod(shape)), (x.type.size,)
    require(indices.shape == x.shape, f"the indices {indices.type} do not fit the input {x.type}")
    y = scatter_on_zeros(node, (prod(shape),), node.reshape(indices, flat), node.reshape(x, flat), "none")
    return node.reshape(y, shape)


@converts("Col2Im", limit="constant image_shape and block_shape")
def col2im(node: NodeContext) -> Value:
    """Add each block into a padded image, then crop."""
    x, image, block = node.input(), node.known_ints(1, "image_shape"), node.known_ints(2, "block_shape")
    fits = len(image) == len(block) > 0 and min(*image, *block) > 0
    require(fits, f"blocks of {list(block)} do not fit an image of {list(image)}")
    window, rank = Window.over(node, image, block), len(image)
    op = Conv(window.strides, window.dilations, window.pads())
    counts, padded = op.positions(image, block), op.padded_extents(image)
    fits = len(x.shape) == 3 and x.shape[1] % prod(block) == 0 and x.shape[2] == prod(counts)
    require(fits, f"{x.type} does not hold {prod(counts)} blocks of {list(block)}")
    planes, grid = (x.shape[0], x.shape[1] // prod(block)), np.indices((*block, *counts), sparse=True)
    axes = zip(grid[:rank], op.dilations, grid[rank:], op.strides)
    pixels = np.ravel_multi_index([tap * dilation + at * stride for tap, dilation, at, stride in axes], padded).ravel()
    updates = node.reshape(x, (*planes, pixels.size))
    y = scatter_on_zeros(node, (*planes, prod(padded)), Constant.of(pixels), updates, "add")
    inside = {2 + axis: range(pad, pad + size) for axis, (pad, size) in enumerate(zip(op.pads, image))}
    return take_ranges(node, node.reshape(y, (*planes, *padded)), inside)
