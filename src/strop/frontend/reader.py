"""An ONNX model as a graph: find the nodes that are needed, then convert each in turn."""

from collections.abc import Collection, Mapping, Sequence

import onnx

from strop.errors import ModelError, StropError, UnsupportedError
from strop.frontend.context import NodeContext
from strop.frontend.converters import CONVERTERS
from strop.frontend.folding import Folder
from strop.frontend.inputs import read_inputs
from strop.frontend.order import needed_nodes, node_name
from strop.frontend.refusals import invalid, unsupported
from strop.frontend.source import Source, load_proto
from strop.frontend.tensors import read_array
from strop.graph.graph import Constant, Graph, Node, Value

_STANDARD_DOMAINS = ("", "ai.onnx")
_NAMES_SHOWN = 5  # for each unsupported operator


def read_model(source: Source, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """Import a model. `shapes` gives, by name, the shapes of inputs with open dimensions."""
    model = load_proto(source)
    graph = model.graph
    if not graph.output:
        raise invalid("the graph has no outputs")
    if any(isinstance(info.name, bytes) for info in (*graph.input, *graph.output)):
        raise invalid("the name of an input or output is not UTF-8 text")
    if graph.sparse_initializer:
        raise unsupported("sparse initializers", "Export the model with dense weights")
    stored = {tensor.name: tensor for tensor in graph.initializer}
    protos = needed_nodes(graph, {*stored, *(info.name for info in graph.input)})
    _refuse_unknown_operators(protos)
    opset = _standard_opset(model)
    inputs = read_inputs(graph, shapes or {})

    output_names = [output.name for output in graph.output]
    used = {*output_names, *(name for proto in protos for name in proto.input if name)}
    values: dict[str, Value] = {value.name: value for value in inputs}
    for name, tensor in stored.items():
        if name in used:
            values[name] = Constant.of(read_array(tensor, f"initializer {name!r}"))

    nodes: list[Node] = []
    folder = Folder()
    for proto in protos:
        context = NodeContext(proto, opset, [values[name] if name else None for name in proto.input], folder)
        values.update(_convert(context, used))
        nodes += context.emitted
    outputs = {name: values[name] for name in output_names}
    return Graph(inputs, _live(nodes, outputs.values()), outputs)


def _standard_opset(model: onnx.ModelProto) -> int:
    for entry in model.opset_import:
        if entry.domain in _STANDARD_DOMAINS and entry.version > 0:
            return int(entry.version)
    raise invalid("the model declares no opset for the standard operators")


def _refuse_unknown_operators(protos: Sequence[onnx.NodeProto]) -> None:
    unknown: dict[str, list[str]] = {}
    for proto in protos:
        operator = proto.op_type if proto.domain in _STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
        if operator not in CONVERTERS:
            unknown.setdefault(operator, []).append(node_name(proto))
    if not unknown:
        return
    lines = ["the model uses operators that Strop does not support:"]
    for operator, names in unknown.items():
        shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {operator}: node{'s' if len(names) > 1 else ''} {shown}{rest}")
    lines.append("Export the model without them, or cut it before them with onnx.utils.extract_model")
    raise UnsupportedError("\n".join(lines))


def _convert(context: NodeContext, used: Collection[str]) -> dict[str, Value]:
    """The node's outputs by name. Whatever goes wrong is reported under the node's name."""
    label = f"node {context.name!r} ({context.op_type})"
    try:
        result = CONVERTERS[context.op_type](context)
        context.refuse_unread()
        results = [result] if isinstance(result, Value) else result
        for position, name in enumerate(context.outputs):
            if position >= len(results) and name in used:
                raise unsupported(f"output {position} ({name!r}) of this operator")
    except StropError as error:
        raise type(error)(f"{label}: {error}") from None
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        # No checker runs first, so a malformed node can fail in ways that no converter foresaw.
        raise ModelError(f"{label} cannot be read ({error}). Check the model with onnx.checker") from error
    return dict(zip(context.outputs, results))


def _live(nodes: Sequence[Node], outputs: Collection[Value]) -> tuple[Node, ...]:
    """Leave out the nodes that served only to compute shapes."""
    live = set(outputs)
    for node in reversed(nodes):
        if node in live:
            live.update(node.inputs)
    return tuple(node for node in nodes if node in live)
