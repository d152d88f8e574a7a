"""Fourier transforms and the mel filter bank."""

from onnx import TensorProto

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, GraphBuilder, require_dtype
from strop.graph.composites.axes import for_axis
from strop.graph.composites.spectral import MOST_POINTS, dft, mel_filters, stft
from strop.graph.graph import Value
from strop.ir.sizes import Dim, equals, maybe
from strop.ops.base import require

_LIMIT = f"up to {MOST_POINTS} points"


def _signal(node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    problem = f"{x.type} must end in an axis of 1 (real) or 2 (complex)"
    require(len(x.shape) >= 2 and x.shape[-1] >= 1, problem)
    require(x.shape[-1] <= 2, problem)
    return x


def _require_parts(x: Value, parts: int, problem: str) -> None:
    if not maybe(equals(x.shape[-1], parts)):
        raise invalid(problem)
    require(equals(x.shape[-1], parts), problem)


def _count(node: OnnxNode, position: int, role: str, default: Dim | None = None) -> Dim:
    values = node.dims(position, role, None if default is None else [default])
    require(len(values) == 1 and values[0] > 0, f"its {role!r} must be one positive number, not {list(values)}")
    return values[0]


@converts("DFT", limit=_LIMIT)
def convert_dft(g: GraphBuilder, node: OnnxNode) -> Value:
    x = _signal(node)
    is_inverse = node.flag("inverse")
    is_onesided = node.flag("onesided")
    rank = len(x.shape)
    axis = g.sizes(node.integer("axis", 1)) if node.opset < 20 else node.integers(2, "axis", [-2])
    if is_onesided:
        problem = f"a one-sided transform in this direction needs {'complex' if is_inverse else 'real'} input"
        _require_parts(x, 2 if is_inverse else 1, problem)
    to_real = is_inverse and is_onesided
    given_length = None if node.optional(1) is None else _count(node, 1, "dft_length")

    def transform(inner: GraphBuilder, axis: int) -> Value:
        require(axis < rank - 1, "the last axis holds the parts of a number, and cannot be transformed")
        signal = inner.capture(x)
        length = given_length or (2 * (signal.shape[axis] - 1) if to_real else signal.shape[axis])
        inner.require(length > 0, f"its 'dft_length' must be one positive number, not {[length]}")
        return dft(inner, signal, axis, length, is_inverse, is_onesided)

    return for_axis(g, axis, rank, transform, among=range(rank - 1))


@converts("STFT", limit=_LIMIT)
def convert_stft(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    window = node.optional(2)
    is_onesided = node.flag("onesided", True)
    # PyTorch exports a real signal without its last axis.
    x = g.reshape(require_dtype(x, FLOATS), (*x.shape, 1)) if len(x.shape) == 2 else _signal(node)
    require(len(x.shape) == 3, f"the signal {x.type} must have 3 axes")
    if is_onesided:
        _require_parts(x, 1, "a one-sided transform needs real input")
    step = _count(node, 1, "frame_step")
    length = _count(node, 3, "frame_length", x.shape[1] if window is None else window.type.size)
    return stft(g, x, window, length, step, is_onesided)


@converts("MelWeightMatrix")
def convert_mel_weight_matrix(g: GraphBuilder, node: OnnxNode) -> Value:
    bands = _count(node, 0, "num_mel_bins")
    length = _count(node, 1, "dft_length")
    weights = mel_filters(g, bands, length, rate=node.input(2), low=node.input(3), high=node.input(4))
    return g.cast(weights, node.dtype("output_datatype", "its output", TensorProto.FLOAT))
