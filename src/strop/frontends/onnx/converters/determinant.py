"""Det."""

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.graph.graph import Value
from strop.ops.determinant import Determinant


@converts("Det")
def det(node: NodeContext) -> Value:
    return node.emit(Determinant(), typed(node.input(), FLOATS))
