"""Matrix products, Einsum and determinants."""

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, require_dtype
from strop.graph.composites.arithmetic import scaled
from strop.graph.composites.einsum import EquationError, einsum
from strop.graph.graph import Value
from strop.ops.base import require
from strop.ops.determinant import Determinant


@converts("MatMul")
def convert_matmul(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.matmul(require_dtype(node.input(0), NUMBERS), node.input(1))


def times_attribute(g: GraphBuilder, node: OnnxNode, x: Value, attribute: str) -> Value:
    factor = node.real(attribute, 1)
    if x.dtype not in FLOATS and not factor.is_integer():
        raise unsupported(f"{attribute}={factor:g} on {x.dtype}", "Cast the inputs to float32")
    return scaled(g, x, factor)


@converts("Gemm", limit="on integers, whole alpha and beta")
def convert_gemm(g: GraphBuilder, node: OnnxNode) -> Value:
    a = require_dtype(node.input(0), NUMBERS)
    b = node.input(1)
    c = node.optional(2)
    require(len(b.shape) == 2, f"the second input must be a matrix, not {b.type}")
    require(len(a.shape) == 2 or node.opset >= 29, f"the first input must be a matrix, not {a.type}")
    if node.opset < 7:
        node.ignore("broadcast")  # it only permits what later opsets always do
    if node.flag("transA"):
        a = g.transpose_matrices(a)
    if node.flag("transB"):
        b = g.transpose_matrices(b)
    y = times_attribute(g, node, g.matmul(a, b), "alpha")
    if node.real("beta", 1) == 0 or c is None:
        return y
    bias = g.reshape(c, (1,) * (len(y.shape) - 1) + c.shape) if len(c.shape) == 1 else c
    bias = g.fitted(bias, y.shape, f"the bias {c.type} is larger than the product {y.type}, or does not fit it")
    return g.apply("add", y, times_attribute(g, node, bias, "beta"))


@converts("Det")
def convert_det(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.emit(Determinant(), require_dtype(node.input(), FLOATS))


@converts("Einsum")
def convert_einsum(g: GraphBuilder, node: OnnxNode) -> Value:
    equation = node.text("equation")
    operands = [require_dtype(x, NUMBERS) for x in node.all_inputs()]
    try:
        return einsum(g, equation, operands)
    except EquationError as error:
        raise invalid(error.details) from None
