"""Operators on the bits of their inputs."""

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.registry import INTEGERS, converts, typed
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.graph import Value


@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def bitwise(node: NodeContext) -> Value:
    function, x = node.op_type.removeprefix("Bitwise").lower(), typed(node.input(), INTEGERS)
    return node.apply(function, x) if function == "not" else node.apply(function, x, node.input(1))


@converts("BitShift")
def bit_shift(node: NodeContext) -> Value:
    if (direction := node.text("direction")) not in ("LEFT", "RIGHT"):
        raise invalid(f"the direction must be LEFT or RIGHT, not {direction!r}")
    return node.apply(f"shift_{direction.lower()}", typed(node.input(0), INTEGERS), node.input(1))


@converts("BitCast")
def bit_cast(node: NodeContext) -> Value:
    source, dtype = node.declared_type(0), read_dtype(node.integer("to"), "the result")
    if np.dtype(source).itemsize != np.dtype(dtype).itemsize:
        raise invalid(f"{source} and {dtype} differ in width")
    if "bool" in (source, dtype):
        return node.cast(node.input(), dtype)
    return node.apply(f"bits_as_{dtype}", node.cast(node.input(), source))
