"""Turn ONNX nodes into graph nodes, going into functions and branches.

Converters see float16 tensors as float32. This module keeps track of which values the model takes to be float16.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx.defs import OpSchema

from strop.errors import ModelError, StropError, unsupported
from strop.frontends.onnx.functions import Functions, Opsets, operator_of, read_opsets, schema_of
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.order import needed_nodes, node_name, reads
from strop.frontends.onnx.refusals import check_nesting, invalid
from strop.frontends.onnx.tensors import read_constant
from strop.graph.builder import GraphBuilder, ModelValue
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT16, FLOAT32
from strop.ir.tensor import TensorType


@dataclass(frozen=True)
class Namespace:
    """The names and opsets that hold inside one graph, branch or function."""

    values: ChainMap[str, ModelValue | None]  # None for a function's optional input that was left out
    opsets: Opsets
    depth: int = 0
    prefix: str = ""  # of the names of nodes inside one of the model's functions
    origin: str = ""  # the one name for all nodes inside a standard function


def names_used(nodes: Iterable[onnx.NodeProto], wanted: Iterable[str]) -> set[str]:
    return {*wanted, *(name for node in nodes for name in reads(node))}


def initializers(graph: onnx.GraphProto, used: Collection[str]) -> dict[str, Value]:
    if graph.sparse_initializer:
        raise unsupported("sparse initializers", "Export the model with dense weights")
    return {x.name: read_constant(x, f"initializer {x.name!r}") for x in graph.initializer if x.name in used}


class Translator:
    """Gives each node to its converter, or converts the body of the function that it calls."""

    def __init__(self, functions: Functions, builder: GraphBuilder) -> None:
        self.functions = functions
        self.builder = builder

    def convert(self, node: onnx.NodeProto, namespace: Namespace, used: Collection[str]) -> None:
        """Add the node's outputs to the namespace. Whatever goes wrong is reported under the node's name."""
        name = namespace.origin or namespace.prefix + node_name(node)
        label = f"in its {node.op_type}" if namespace.origin else f"node {name!r} ({node.op_type})"
        wanted = [position for position, output in enumerate(node.output) if output in used]
        inputs = [self._captured(namespace.values[value]) if value else None for value in node.input]
        try:
            if operator_of(node) in self.functions.converters and not self.functions.own(node):
                results = self._run_converter(node, name, inputs, namespace, wanted)
            else:
                results = self._inline_function(node, name, inputs, namespace, wanted)
            for position in wanted:
                if position not in results:
                    raise unsupported(f"output {position} ({node.output[position]!r}) of this operator")
                namespace.values[node.output[position]] = results[position]
        except StropError as error:
            error.args = (f"{label}: {error.args[0]}",)
            raise
        except (ArithmeticError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
            # No checker runs first, so a malformed node can fail in ways that no converter foresaw.
            raise ModelError(f"{label} cannot be read ({error}). Check the model with onnx.checker") from error

    def _captured(self, given: ModelValue | None) -> ModelValue | None:
        """Return a value for use in this builder's graph, though it may be one of a graph around it."""
        return given and ModelValue(self.builder.capture(given.value), given.dtype)

    def _run_converter(
        self,
        node: onnx.NodeProto,
        name: str,
        inputs: Sequence[ModelValue | None],
        namespace: Namespace,
        wanted: Sequence[int],
    ) -> dict[int, ModelValue]:
        def convert_subgraph(g: GraphBuilder, graph: onnx.GraphProto, given: Sequence[ModelValue]) -> list[ModelValue]:
            if len(given) != len(graph.input):
                raise invalid(f"its sub-graph has {len(graph.input)} inputs, where {len(given)} are needed")
            outputs = [output.name for output in graph.output]
            weights = initializers(graph, names_used(graph.node, outputs))
            own: dict[str, ModelValue | None] = {key: g.widen(x, key) for key, x in weights.items()}
            own.update(zip((info.name for info in graph.input), given))
            inside = replace(namespace, values=namespace.values.new_child(own))
            return Translator(self.functions, g)._convert_nodes(graph.node, outputs, inside)

        onnx_node = OnnxNode(node, namespace.opsets[""], inputs, wanted, self.builder, convert_subgraph)
        with self.builder.origin(name, node.op_type):
            result = self.functions.converters[operator_of(node)](self.builder, onnx_node)
        onnx_node.refuse_unread()
        outputs = {}
        for position, value in enumerate([result] if isinstance(result, Value) else result):
            if isinstance(value, ModelValue):
                outputs[position] = value
            elif value is not None and value.dtype == FLOAT32 and any(x and x.dtype == FLOAT16 for x in inputs):
                schema = None if operator_of(node) in self.functions.custom else schema_of(node, namespace.opsets)
                outputs[position] = ModelValue(value, FLOAT16 if _is_half(schema, inputs, position) else FLOAT32)
            elif value is not None:
                outputs[position] = self.builder.widen(value, name)
        return outputs

    def _inline_function(
        self,
        node: onnx.NodeProto,
        name: str,
        inputs: Sequence[ModelValue | None],
        namespace: Namespace,
        wanted: Sequence[int],
    ) -> dict[int, ModelValue]:
        body = self.functions.body(
            node, namespace.opsets, [TensorType(x.value.shape, x.dtype) if x else None for x in inputs]
        )
        values = ChainMap[str, ModelValue | None](dict.fromkeys(body.input) | dict(zip(body.input, inputs)))
        opsets = {**namespace.opsets, **read_opsets(body.opset_import)}
        origin = "" if self.functions.own(node) else name
        inside = Namespace(values, opsets, namespace.depth, f"{name}/", namespace.origin or origin)
        return dict(zip(wanted, self._convert_nodes(body.node, [body.output[position] for position in wanted], inside)))

    def _convert_nodes(
        self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], namespace: Namespace
    ) -> list[ModelValue]:
        namespace = replace(namespace, depth=namespace.depth + 1)
        check_nesting(namespace.depth)
        needed = needed_nodes(nodes, wanted, namespace.values.maps[0], namespace.values)
        used = names_used(needed, wanted)
        for node in needed:
            self.convert(node, namespace, used)
        return output_values({name: self._captured(namespace.values[name]) for name in wanted}, wanted)


def output_values(values: Mapping[str, ModelValue | None], names: Sequence[str]) -> list[ModelValue]:
    found = list(filter(None, (values[name] for name in names)))
    if len(found) < len(names):
        raise invalid("an output is an input that was left out")
    return found


def _is_half(schema: OpSchema | None, inputs: Sequence[ModelValue | None], output: int) -> bool:
    """Return whether a float output has the type of a float16 input."""
    if schema is None:
        return True
    kind = schema.outputs[min(output, len(schema.outputs) - 1)].type_str
    return any(x and x.dtype == FLOAT16 and formal.type_str == kind for formal, x in zip(schema.inputs, inputs))
