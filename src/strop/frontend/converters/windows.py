"""Convolution and pooling. Every way of spelling their padding becomes explicit pads."""

from collections.abc import Sequence
from dataclasses import dataclass

from strop.frontend.context import NodeContext
from strop.frontend.converters.registry import FLOATS, NUMBERS, converts, typed
from strop.frontend.refusals import invalid, unsupported
from strop.graph.graph import Value
from strop.ir.tensor import Shape
from strop.ops import AveragePool, Conv, ConvTranspose, MaxPool
from strop.ops.base import require


@dataclass(frozen=True)
class _Window:
    """The attributes that these operators share, checked against the input."""

    spatial: Shape
    reach: Shape
    strides: Shape
    dilations: Shape
    explicit_pads: Shape
    auto_pad: str

    @classmethod
    def read(cls, node: NodeContext, x: Value, kernel: Shape) -> "_Window":
        rank = len(kernel)
        require(len(x.shape) == rank + 2 > 2, f"a window of {list(kernel)} does not fit the input {x.type}")
        strides, dilations = _per_axis(node, "strides", rank, 1), _per_axis(node, "dilations", rank, 1)
        pads = _per_axis(node, "pads", 2 * rank, 0)
        auto_pad = node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        if auto_pad != "NOTSET" and any(pads):
            raise invalid(f"it has both pads and auto_pad={auto_pad}")
        reach = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations))
        return cls(x.shape[2:], reach, strides, dilations, pads, auto_pad)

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


def _filter_window(node: NodeContext, x: Value, weights: Value) -> _Window:
    kernel = weights.shape[2:]
    declared = node.ints("kernel_shape", kernel)
    require(declared == kernel, f"kernel_shape {list(declared)} contradicts the weights {weights.type}")
    return _Window.read(node, x, kernel)


def _with_bias(node: NodeContext, y: Value) -> Value:
    bias = node.optional(2)
    return y if bias is None else node.apply("add", y, node.per_channel(bias, y, "bias"))


@converts("Conv")
def conv(node: NodeContext) -> Value:
    x, weights = typed(node.input(0), FLOATS), node.input(1)
    window = _filter_window(node, x, weights)
    op = Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1))
    return _with_bias(node, node.emit(op, x, weights))


@converts("ConvTranspose")
def conv_transpose(node: NodeContext) -> Value:
    x, weights = typed(node.input(0), FLOATS), node.input(1)
    window = _filter_window(node, x, weights)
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


def _ceil_mode(node: NodeContext, window: _Window) -> bool:
    """Whether ceil_mode is set and can matter, so that equal pools have equal attributes."""
    if not node.flag("ceil_mode") or window.is_same:
        return False
    pads, rank = window.explicit_pads, len(window.spatial)
    axes = zip(window.spatial, pads[:rank], pads[rank:], window.reach, window.strides)
    matters = any((size + start + end - reach) % stride for size, start, end, reach, stride in axes)
    if matters and window.auto_pad == "VALID":
        raise unsupported(
            "ceil_mode=1 with auto_pad=VALID, for which ONNX's text and its runtimes give different shapes",
            "Export the model with explicit pads",
        )
    return matters


@converts("MaxPool")
def max_pool(node: NodeContext) -> Value:
    x, kernel = typed(node.input(), NUMBERS), node.ints("kernel_shape")
    window = _Window.read(node, x, kernel)
    node.ignore("storage_order")  # it concerns the output of indices, which is refused
    op = MaxPool(window.strides, window.dilations, window.pads(), kernel, _ceil_mode(node, window))
    return node.emit(op, x)


@converts("AveragePool")
def average_pool(node: NodeContext) -> Value:
    x, kernel = typed(node.input(), FLOATS), node.ints("kernel_shape")
    window = _Window.read(node, x, kernel)
    pads = window.pads()
    count_pads = node.flag("count_include_pad") and any(pads)
    op = AveragePool(window.strides, window.dilations, pads, kernel, _ceil_mode(node, window), count_pads)
    return node.emit(op, x)
