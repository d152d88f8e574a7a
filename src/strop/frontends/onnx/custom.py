"""A user's own operator as a node of ONNX models."""

from collections.abc import Mapping, Sequence
from functools import partial

import onnx
from onnx import helper, numpy_helper

from strop.errors import PluginError
from strop.frontends.custom.tracing import Tracer
from strop.frontends.onnx.converters.registry import Converter
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.ir.loops import Array

# Of the node in `one_node_model`.
ALONE_DOMAIN = "strop.alone"
ALONE_OP_TYPE = "Operator"


def custom_converter(tracer: Tracer) -> Converter:
    """Return a converter that calls the user's operator."""
    return partial(_convert, tracer)


def _convert(tracer: Tracer, g: GraphBuilder, node: OnnxNode) -> list[Value]:
    outputs = tracer.build(g, node.listed_inputs(), node.all_attributes())
    if max(node.wanted, default=0) >= len(outputs):
        raise PluginError(
            f"it has {len(node.outputs)} outputs, but {tracer.name!r} returns {len(outputs)}. Return all."
        )
    return outputs


def one_node_model(name: str, arrays: Sequence[Array], constants: Sequence[int], outputs: int) -> onnx.ModelProto:
    """Return a model with which an operator is compiled by itself. The inputs at `constants` become weights."""
    named: Mapping[str, Array] = {f"input{position}": array for position, array in enumerate(arrays)}
    stored = {f"input{int(position)}" for position in constants}
    results = [f"output{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(ALONE_OP_TYPE, list(named), results, name, domain=ALONE_DOMAIN)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for key, array in named.items()
            if key not in stored
        ],
        [helper.make_empty_tensor_value_info(result) for result in results],
        [numpy_helper.from_array(array, key) for key, array in named.items() if key in stored],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(ALONE_DOMAIN, 1)])
