"""Matrix products and batch normalisation."""

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.registry import FLOATS, NUMBERS, converts, typed
from strop.frontends.onnx.refusals import unsupported
from strop.graph.graph import Value
from strop.ops import MatMul, Transpose
from strop.ops.base import require


def product(node: NodeContext, a: Value, b: Value, whole_numbers: bool = False) -> Value:
    # A vector acts as one row on the left or one column on the right, and that axis is then dropped.
    left = node.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
    right = node.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    result = node.emit(MatMul(whole_numbers), left, right)
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return node.reshape(result, (*result.shape[:-2], *rows, *columns))


@converts("MatMul")
def matmul(node: NodeContext) -> Value:
    return product(node, typed(node.input(0), NUMBERS), node.input(1))


def transposed(node: NodeContext, x: Value) -> Value:
    rank = len(x.shape)
    return x if rank < 2 else node.emit(Transpose.of_matrices(rank), x)


def scaled(node: NodeContext, x: Value, attribute: str) -> Value:
    factor = node.real(attribute, 1)
    if x.dtype not in FLOATS and not factor.is_integer():
        raise unsupported(f"{attribute}={factor:g} on {x.dtype}", "Cast the inputs to float32")
    return x if factor == 1 else node.apply("mul", x, factor)


@converts("Gemm", limit="on integers, whole alpha and beta")
def gemm(node: NodeContext) -> Value:
    a, b, c = typed(node.input(0), NUMBERS), node.input(1), node.optional(2)
    require(len(b.shape) == 2, f"the second input must be a matrix, not {b.type}")
    require(len(a.shape) == 2 or node.opset >= 29, f"the first input must be a matrix, not {a.type}")
    if node.opset < 7:
        node.ignore("broadcast")  # it only permits what later opsets always do
    if node.flag("transA"):
        a = transposed(node, a)
    if node.flag("transB"):
        b = transposed(node, b)
    y = scaled(node, product(node, a, b), "alpha")
    if node.real("beta", 1) == 0 or c is None:
        return y
    bias = node.reshape(c, (1,) * (len(y.shape) - 1) + c.shape) if len(c.shape) == 1 else c
    result = node.apply("add", y, scaled(node, bias, "beta"))
    require(result.shape == y.shape, f"the bias {c.type} is larger than the product {y.type}")
    return result


@converts("BatchNormalization", limit="inference only")
def batch_normalization(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    inference = "Export the model in inference mode"
    if node.opset < 7 and not node.flag("is_test"):
        raise unsupported("training (is_test=0)", inference)
    if node.flag("training_mode"):
        raise unsupported("training (training_mode=1)", inference)
    if any(node.outputs[1:]):
        raise unsupported("training (the outputs of running statistics)", inference)
    node.ignore("momentum")
    is_spatial = node.flag("spatial", True)

    def parameter(position: int, role: str) -> Value:
        values = node.cast(node.input(position), x.dtype)
        if not is_spatial and values.shape == x.shape[1:]:
            return node.reshape(values, (1, *values.shape))
        return node.per_channel(values, x, role)

    deviation = node.apply("sqrt", node.apply("add", parameter(4, "variance"), node.real("epsilon", 1e-5)))
    scale = node.apply("div", parameter(1, "scale"), deviation)
    shift = node.apply("sub", parameter(2, "bias"), node.apply("mul", parameter(3, "mean"), scale))
    return node.apply("add", node.apply("mul", x, scale), shift)
