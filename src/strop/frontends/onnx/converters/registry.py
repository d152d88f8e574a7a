"""The table of converters. A converter reads one ONNX node, and has the graph builder make its outputs:

@converts("Relu")
def convert_relu(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.apply("relu", node.input())
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from strop.frontends.onnx.forks import Fork
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import GraphBuilder, ModelValue
from strop.graph.composites.items import Item
from strop.graph.graph import Value
from strop.ir.dtypes import HALF_DTYPES

Converter: TypeAlias = Callable[[GraphBuilder, OnnxNode], Value | Sequence[Value | Item | None] | Fork]
SomeConverter = TypeVar("SomeConverter", bound=Converter)

CONVERTERS: dict[str, Converter] = {}  # an operator outside the standard is `domain.Name`
LIMITS: dict[str, str] = {}  # for the manual's table of operators


def converts(*op_types: str, limit: str = "") -> Callable[[SomeConverter], SomeConverter]:
    """Register a function that turns an ONNX node into the values of its outputs; None for one that is not wanted."""

    def register(converter: SomeConverter) -> SomeConverter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        if limit:
            LIMITS.update(dict.fromkeys(op_types, limit))
        return converter

    return register


def with_own_dtype(value: Value) -> Value | ModelValue:
    """Mark an output whose dtype the operator chose. Otherwise a float32 result of float16 inputs is float16."""
    return value if value.dtype in HALF_DTYPES else ModelValue(value, value.dtype)
