"""Turn ONNX nodes into graph nodes, going into functions and branches.

float16 tensors are held as float32. The graph rounds them only where the model casts, and at its outputs.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx.defs import OpSchema

from strop.errors import ModelError, StropError
from strop.frontends.onnx.bounds import check_nesting
from strop.frontends.onnx.context import HALF, Draft, Held, NodeContext
from strop.frontends.onnx.functions import Functions, Opsets, operator_of, read_opsets, schema_of
from strop.frontends.onnx.order import needed_nodes, node_name, reads
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.frontends.onnx.tensors import read_constant
from strop.graph.graph import Value
from strop.ir.expr import FLOAT
from strop.ir.tensor import TensorType


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Held | None]  # None for a function's optional input that was left out
    opsets: Opsets
    depth: int = 0
    prefix: str = ""  # of the names of nodes inside one of the model's functions
    origin: str = ""  # the one name for all nodes inside a standard function


def names_used(nodes: Iterable[onnx.NodeProto], wanted: Iterable[str]) -> set[str]:
    return {*wanted, *(name for node in nodes for name in reads(node))}


class Translator:
    def __init__(self, functions: Functions) -> None:
        self.functions, self.draft = functions, Draft()

    def constants(self, graph: onnx.GraphProto, used: Collection[str]) -> dict[str, Held | None]:
        if graph.sparse_initializer:
            raise unsupported("sparse initializers", "Export the model with dense weights")
        return {
            tensor.name: self.draft.hold(read_constant(tensor, f"initializer {tensor.name!r}"), tensor.name)
            for tensor in graph.initializer
            if tensor.name in used
        }

    def convert(self, node: onnx.NodeProto, scope: Scope, used: Collection[str]) -> None:
        """Add the node's outputs to the scope. Whatever goes wrong is reported under the node's name."""
        name = scope.origin or scope.prefix + node_name(node)
        label = f"in its {node.op_type}" if scope.origin else f"node {name!r} ({node.op_type})"
        wanted = [position for position, output in enumerate(node.output) if output in used]
        inputs = [scope.values[value] if value else None for value in node.input]
        try:
            if operator_of(node) in self.functions.converters and not self.functions.own(node):
                results = self._apply(node, name, inputs, scope, wanted)
            else:
                results = self._call(node, name, inputs, scope, wanted)
            for position in wanted:
                if position not in results:
                    raise unsupported(f"output {position} ({node.output[position]!r}) of this operator")
                scope.values[node.output[position]] = results[position]
        except StropError as error:
            error.args = (f"{label}: {error.args[0]}",)
            raise
        except (ArithmeticError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
            # No checker runs first, so a malformed node can fail in ways that no converter foresaw.
            raise ModelError(f"{label} cannot be read ({error}). Check the model with onnx.checker") from error

    def _apply(
        self, node: onnx.NodeProto, name: str, inputs: Sequence[Held | None], scope: Scope, wanted: Sequence[int]
    ) -> dict[int, Held]:
        def expand(graph: onnx.GraphProto) -> list[Held]:
            outputs = [output.name for output in graph.output]
            own = self.constants(graph, names_used(graph.node, outputs))
            return self._run(graph.node, outputs, replace(scope, values=scope.values.new_child(own)))

        context = NodeContext(node, name, scope.opsets[""], inputs, wanted, self.draft, expand)
        result = self.functions.converters[operator_of(node)](context)
        context.refuse_unread()
        held = {}
        for position, value in enumerate([result] if isinstance(result, Value) else result):
            if isinstance(value, Held):
                held[position] = value
            elif value is not None and value.dtype == FLOAT and any(x and x.dtype == HALF for x in inputs):
                schema = None if operator_of(node) in self.functions.custom else schema_of(node, scope.opsets)
                held[position] = Held(value, HALF if _is_half(schema, inputs, position) else FLOAT)
            elif value is not None:
                held[position] = self.draft.hold(value, name)
        return held

    def _call(
        self, node: onnx.NodeProto, name: str, inputs: Sequence[Held | None], scope: Scope, wanted: Sequence[int]
    ) -> dict[int, Held]:
        body = self.functions.body(
            node, scope.opsets, [TensorType(x.value.shape, x.dtype) if x else None for x in inputs]
        )
        values = ChainMap[str, Held | None](dict.fromkeys(body.input) | dict(zip(body.input, inputs)))
        opsets, origin = {**scope.opsets, **read_opsets(body.opset_import)}, "" if self.functions.own(node) else name
        inside = Scope(values, opsets, scope.depth, f"{name}/", scope.origin or origin)
        return dict(zip(wanted, self._run(body.node, [body.output[position] for position in wanted], inside)))

    def _run(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], scope: Scope) -> list[Held]:
        scope = replace(scope, depth=scope.depth + 1)
        check_nesting(scope.depth)
        needed = needed_nodes(nodes, wanted, scope.values.maps[0], scope.values)
        used = names_used(needed, wanted)
        for node in needed:
            self.convert(node, scope, used)
        return held_values(scope.values, wanted)


def held_values(values: Mapping[str, Held | None], names: Sequence[str]) -> list[Held]:
    held = [value for name in names if (value := values[name])]
    if len(held) < len(names):
        raise invalid("an output is an input that was left out")
    return held


def _is_half(schema: OpSchema | None, inputs: Sequence[Held | None], output: int) -> bool:
    """Whether a float output has the type of a float16 input."""
    if schema is None:
        return True
    kind = schema.outputs[min(output, len(schema.outputs) - 1)].type_str
    return any(x and x.dtype == HALF and formal.type_str == kind for formal, x in zip(schema.inputs, inputs))
