"""An ONNX model as a graph: find the nodes that are needed, then convert each in turn."""

import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence

import onnx

from strop.errors import InputError, ShapeError, UnsupportedError, unsupported
from strop.frontends.binding import Binding
from strop.frontends.custom.tracing import Tracer
from strop.frontends.onnx.custom import custom_converter
from strop.frontends.onnx.functions import Functions, read_opsets
from strop.frontends.onnx.inputs import read_inputs
from strop.frontends.onnx.order import needed_nodes
from strop.frontends.onnx.refusals import NEWEST_OPSET, invalid
from strop.frontends.onnx.source import Loaded, Source, load_source
from strop.frontends.onnx.translation import Namespace, Translator, names_used, output_values
from strop.frontends.onnx.unsupported import UnsupportedNodes
from strop.graph.builder import GraphBuilder
from strop.graph.graph import Graph, Value
from strop.suggestions import did_you_mean


def read_model(
    source: Source | Loaded, binding: Binding | None = None, custom: Mapping[str, Tracer] | None = None
) -> Graph:
    """Return the graph of a model. `custom` holds the user's own operators, by `domain.Type`."""
    loaded = load_source(source)
    binding = binding or Binding()
    model = loaded.proto
    graph = model.graph
    functions = Functions(model, {name: custom_converter(tracer) for name, tracer in (custom or {}).items()})
    opsets = _opsets(model)
    functions.check_size(graph.node)
    wanted = output_names(graph, binding.outputs)
    nodes = nodes_for(graph, wanted)
    used = names_used(nodes, wanted)
    unsupported_nodes = UnsupportedNodes(
        nodes, {x.name for x in graph.input} - {x.name for x in graph.initializer}, wanted
    )
    for node in nodes:
        unsupported_nodes.add_unknown(node, functions.unknown(node, opsets))
    try:
        inputs = read_inputs(graph, binding, used if binding.outputs else None)
    except ShapeError:
        unsupported_nodes.refuse_if_any()
        raise

    builder = GraphBuilder()
    translator = Translator(functions, builder)
    namespace = Namespace(ChainMap(translator.constants(graph, used)), opsets)
    for name, tensor_type in inputs.items():
        value: Value = builder.input(name, tensor_type)
        fixed = binding.values.get(name)
        if fixed is not None:
            if fixed.dtype != value.dtype:
                raise InputError(f"input {name!r} is {fixed.dtype}. Convert it with .astype('{value.dtype}').")
            value = builder.constant(fixed)
        namespace.values[name] = builder.widen(value, name)
    for node in nodes:
        try:
            if not unsupported_nodes.is_blocked(node):
                translator.convert(node, namespace, used)
        except UnsupportedError as error:
            unsupported_nodes.add_error(node, error)
    unsupported_nodes.refuse_if_any()

    for name, output in zip(wanted, output_values(namespace.values, wanted)):
        builder.output(name, output)
    for text in builder.warnings:
        warnings.warn(text, stacklevel=2)
    return builder.finish()


def nodes_for(graph: onnx.GraphProto, wanted: Sequence[str]) -> list[onnx.NodeProto]:
    return needed_nodes(graph.node, wanted, {value.name for value in (*graph.initializer, *graph.input)})


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = read_opsets(model.opset_import)
    if opsets.get("", 0) > NEWEST_OPSET:
        raise unsupported(f"opset {opsets['']}", f"Upgrade Strop, or export the model at opset {NEWEST_OPSET} or less")
    if "" not in opsets and any(node.domain in ("", "ai.onnx") for node in model.graph.node):
        raise invalid("the model declares no opset for the standard operators")
    return {"": NEWEST_OPSET} | opsets


def output_names(graph: onnx.GraphProto, chosen: Sequence[str]) -> list[str]:
    if any(isinstance(info.name, bytes) for info in (*graph.input, *graph.output)):
        raise invalid("the name of an input or output is not UTF-8 text")
    if not chosen:
        if not graph.output:
            raise invalid("the graph has no outputs")
        return [output.name for output in graph.output]
    known = {str(name) for node in graph.node for name in node.output if name}
    known.update(value.name for value in (*graph.input, *graph.initializer))
    # A name may itself hold commas, so only one that is unknown is taken for a list.
    names = [name for text in chosen for name in ([text] if text in known else map(str.strip, text.split(",")))]
    for name in names:
        if name not in known:
            made = [node.output[0] for node in graph.node if node.name == name and node.output]
            hint = f" That is a node, whose output is {made[0]!r}." if made else did_you_mean(name, known)
            raise InputError(f"the model has no tensor {name!r}.{hint} Give the name of a node's output.")
    return list(dict.fromkeys(names))
