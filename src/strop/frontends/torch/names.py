"""Names that a user of the module knows: `forward`'s for inputs, keys for outputs, and modules' paths for nodes."""

import ast
import re
from collections.abc import Iterable, Sequence

import onnx_ir as ir
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

_SCOPES = "pkg.torch.onnx.name_scopes"  # the paths of the modules around a node, and then the name of its FX node
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_OUTPUT = "output"


class _Names:
    """Hands out names, each only once: `add`, `add_1`, `add_2`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 0)

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name


def name_nodes(model: ir.Model) -> None:
    """Name a layer's main node by its path, `layer1.0.conv1`, and any other by its function too, `layer1.0.add`."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type != "Constant"]
    scopes = {node: ast.literal_eval(node.metadata_props.get(_SCOPES, "['']")) for node in nodes}
    containers = {path for scope in scopes.values() for path in scope[:-2]}
    by_module: dict[str, list[ir.Node]] = {}
    for node, scope in scopes.items():
        by_module.setdefault(scope[-2] if len(scope) > 1 else "", []).append(node)

    names = _Names()
    for path, members in by_module.items():
        is_layer = path and path not in containers
        main = next((node for node in members if node.op_type in _PRODUCTS), members[-1]) if is_layer else None
        # Products come first, so that their names need no numbers: kernels are named after them.
        for node in sorted(members, key=lambda node: node.op_type not in _PRODUCTS):
            function = re.sub(r"_\d+$", "", scopes[node][-1]) or node.op_type.lower()
            node.name = names.new(path if node is main else f"{path}.{function}".removeprefix("."))


def name_interface(model: ir.Model, program: ExportedProgram) -> None:
    """Name the inputs and outputs by their places in the call, such as `mask`, `pair_0`, `logits` or `output_1`."""
    graph = model.graph
    names = _Names()
    for value, wanted in zip(graph.inputs, _input_names(program), strict=True):
        value.name = names.new(wanted)
    # An output may also be an input, a weight or another output, and then needs a name of its own.
    for position, wanted in enumerate(_output_names(program)):
        value = graph.outputs[position]
        result = ir.Value(name=names.new(wanted), type=value.type, shape=value.shape)
        graph.append(ir.Node("", "Identity", [value], outputs=[result]))
        graph.outputs[position] = result

    interface = {*graph.inputs, *graph.outputs}
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    inner += [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for value in inner:
        if value.name and value not in interface:
            value.name = names.new(value.name)


def _input_names(program: ExportedProgram) -> list[str]:
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    signature = program.module_call_graph[0].signature
    parameters = (signature and signature.forward_arg_names) or []
    names = []
    for spec, (kind, first, *rest) in zip(specs, _paths(program.call_spec.in_spec), strict=True):
        is_positional = kind == 0
        if isinstance(spec.arg, ConstantArgument):
            continue
        if is_positional and first >= len(parameters):
            names.append(spec.arg.name)
        else:
            names.append(_joined([parameters[first] if is_positional else first, *rest]))
    return names


def _output_names(program: ExportedProgram) -> list[str]:
    specs = [spec for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    return [
        _joined(path if path and isinstance(path[0], str) else [_OUTPUT, *path])
        for spec, path in zip(specs, _paths(program.call_spec.out_spec), strict=True)
        if not isinstance(spec.arg, ConstantArgument)
    ]


def _paths(tree: pytree.TreeSpec) -> list[list[str | int]]:
    """Return the keys and positions that lead to each leaf."""
    if tree.is_leaf():
        return [[]]
    children = [tree.child(position) for position in range(tree.num_children)]
    return [[key, *path] for key, child in zip(_keys(tree), children) for path in _paths(child)]


def _keys(tree: pytree.TreeSpec) -> Sequence[str | int]:
    """A dict's context is its keys, and a named tuple's is its class. That of a dataclass starts with its fields."""
    context = getattr(tree.context, "_fields", tree.context)
    if isinstance(context, list | tuple):
        for keys in (context, *context):
            is_complete = isinstance(keys, list | tuple) and len(keys) == tree.num_children
            if is_complete and all(isinstance(key, str | int) for key in keys):
                return keys
    return range(tree.num_children)


def _joined(path: Iterable[str | int]) -> str:
    return "_".join(map(str, path))
