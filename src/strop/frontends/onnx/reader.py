"""An ONNX model as a graph: find the nodes that are needed, then convert each in turn."""

import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence

import onnx

from strop.errors import InputError, ShapeError, UnsupportedError
from strop.frontends.onnx.bounds import NEWEST_OPSET, check_tensor
from strop.frontends.onnx.converters.registry import Converter
from strop.frontends.onnx.functions import Functions, read_opsets
from strop.frontends.onnx.inputs import Binding, read_inputs
from strop.frontends.onnx.obstacles import Obstacles
from strop.frontends.onnx.order import needed_nodes
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.frontends.onnx.source import Loaded, Source, load_source
from strop.frontends.onnx.translation import Scope, Translator, held_values, names_used
from strop.graph.graph import Constant, Graph
from strop.graph.passes.dead_nodes import remove_dead_nodes
from strop.suggestions import did_you_mean


def read_model(
    source: Source | Loaded, binding: Binding | None = None, custom: Mapping[str, Converter] | None = None
) -> Graph:
    """`custom` holds the converters of the user's own operators."""
    loaded, binding = load_source(source), binding or Binding()
    model = loaded.proto
    graph, functions, opsets = model.graph, Functions(model, custom or {}), _opsets(model)
    functions.check_size(graph.node)
    wanted = output_names(graph, binding.outputs)
    nodes = nodes_for(graph, wanted)
    used = names_used(nodes, wanted)
    obstacles = Obstacles(nodes, {x.name for x in graph.input} - {x.name for x in graph.initializer}, wanted)
    for node in nodes:
        obstacles.add_unknown(node, functions.unknown(node, opsets))
    try:
        inputs = read_inputs(graph, binding, used if binding.outputs else None)
    except ShapeError:
        obstacles.refuse_if_any()
        raise

    translator = Translator(functions)
    draft, scope = translator.draft, Scope(ChainMap(translator.constants(graph, used)), opsets)
    for value in inputs:
        check_tensor(value.type)
        fixed = binding.values.get(value.name)
        if fixed is not None and fixed.dtype != value.dtype:
            raise InputError(f"input {value.name!r} is {fixed.dtype}. Convert it with .astype('{value.dtype}').")
        scope.values[value.name] = draft.hold(value if fixed is None else Constant.of(fixed), value.name)
    for node in nodes:
        try:
            if not obstacles.blocks(node):
                translator.convert(node, scope, used)
        except UnsupportedError as error:
            obstacles.add_error(node, error)
    obstacles.refuse_if_any()

    outputs = {name: draft.release(held, name) for name, held in zip(wanted, held_values(scope.values, wanted))}
    for note in draft.notes:
        warnings.warn(note, stacklevel=2)
    return remove_dead_nodes(Graph(inputs, tuple(draft.folder.nodes), outputs, draft.checks))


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
