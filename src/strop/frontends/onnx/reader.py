"""An ONNX model as a graph: find the nodes that are needed, then convert each in turn."""

from collections import ChainMap
from collections.abc import Mapping, Sequence

import onnx

from strop.errors import InputError, ShapeError, UnsupportedError, unsupported, warn_while_compiling
from strop.frontends.binding import Binding
from strop.frontends.custom.tracing import Tracer
from strop.frontends.onnx.custom import custom_converter
from strop.frontends.onnx.functions import Functions, Opsets, read_opsets
from strop.frontends.onnx.inputs import Declared, read_inputs
from strop.frontends.onnx.order import names_used, needed_nodes
from strop.frontends.onnx.refusals import NEWEST_OPSET, invalid
from strop.frontends.onnx.source import Source, load_source
from strop.frontends.onnx.structured import VaryingRanks, add_output, input_item, structured_inputs
from strop.frontends.onnx.translation import Namespace, Translator
from strop.frontends.onnx.unsupported import Obstacles
from strop.graph.builder import GraphBuilder, ModelValue, build
from strop.graph.composites.control import RanksDiffer
from strop.graph.graph import Graph
from strop.suggestions import did_you_mean


def read_model(source: Source, binding: Binding | None = None, custom: Mapping[str, Tracer] | None = None) -> Graph:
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
    given = {x.name for x in graph.input} - {x.name for x in graph.initializer}
    translator = Translator(functions)
    ranks = VaryingRanks(wanted)

    def convert_graph(g: GraphBuilder) -> None:
        translator.start_again()
        values = translator.initializers(g, graph, used)
        tensors = {entry.name: _input(g, entry, binding) for entry in inputs}
        loaded.limits.impose(g, {name: tensor.value for name, tensor in tensors.items()})
        values |= {entry.name: tensors[entry.name] for entry in inputs if not entry.part_of}
        values |= {entry.name: input_item(g, entry, tensors) for entry in structured_inputs(graph, tensors)}
        sequel = ranks.padded if ranks.has_any else None
        outputs = translator.convert_nodes(g, nodes, wanted, Namespace(ChainMap(values), opsets), sequel)
        for name, output in zip([*wanted, *ranks.rank_names()], outputs):
            add_output(g, graph, name, output, wanted)

    try:
        inputs = read_inputs(graph, binding, used if binding.outputs else None)
    except (ShapeError, UnsupportedError) as error:
        obstacles = _unknown_operators(functions, nodes, opsets)
        if not obstacles.has_any:
            raise
        if isinstance(error, UnsupportedError):
            obstacles.add(error)
        raise obstacles.refusal(nodes, given, wanted) from None
    builder = None
    while builder is None:
        try:
            builder = build(convert_graph)
        except Obstacles as obstacles:
            raise obstacles.refusal(nodes, given, wanted) from None
        except RanksDiffer as error:
            ranks.note(error)
    for text in builder.warnings:
        warn_while_compiling(text)
    return builder.finish()


def _unknown_operators(functions: Functions, nodes: Sequence[onnx.NodeProto], opsets: Opsets) -> Obstacles:
    obstacles = Obstacles()
    for node in nodes:
        if unknown := functions.unknown(node, opsets):
            obstacles.add_unknown(unknown)
            obstacles.block(node)
    return obstacles


def _input(g: GraphBuilder, entry: Declared, binding: Binding) -> ModelValue:
    """Add an input. Return it, or the constant that the binding puts in its place."""
    value = g.input(entry.name, entry.type_in(g))
    fixed = binding.values.get(entry.name)
    if fixed is None:
        return g.widen(value, entry.name)
    if fixed.dtype != value.dtype:
        raise InputError(f"input {entry.name!r} is {fixed.dtype}. Convert it with .astype('{value.dtype}').")
    return g.widen(g.constant(fixed), entry.name)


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
