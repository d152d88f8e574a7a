"""Names that a user of the module knows: `forward`'s for inputs, keys for outputs, and modules' paths for nodes."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from strop.graph.open_sizes import OpenAxis

Path: TypeAlias = tuple[str | int, ...]  # the keys and positions that lead into nested containers

WRAPPED = "_strop_wrapped"  # the attribute in which a module of Strop's own holds the user's

_SCOPES = "pkg.torch.onnx.name_scopes"  # the paths of the modules around a node, and then the name of its FX node
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_VIEWS = {"Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_OUTPUT = "output"


class Interface(NamedTuple):
    """The names of the tensors in a call, such as `mask` and `pair_0`, or `logits` and `output_1`."""

    inputs: Sequence[str]
    outputs: Sequence[str]


class UniqueNames:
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


def users_path(path: str) -> str:
    """Return the path of a module or a weight as it is from the user's module."""
    return path.removeprefix(WRAPPED).removeprefix(".")


def name_nodes(model: ir.Model) -> None:
    """Name a layer's main node by its path, `layer1.0.conv1`, and any other by its function too, `layer1.0.add`."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type != "Constant"]
    scopes = {node: ast.literal_eval(node.metadata_props.get(_SCOPES, "['']")) for node in nodes}
    containers = {users_path(path) for scope in scopes.values() for path in scope[:-2]}
    by_module: dict[str, list[ir.Node]] = {}
    for node, scope in scopes.items():
        by_module.setdefault(users_path(scope[-2]) if len(scope) > 1 else "", []).append(node)

    names = UniqueNames()
    for path, members in by_module.items():
        is_layer = path and path not in containers
        main = _main_node(members) if is_layer else None
        # Products come first, so that their names need no numbers: kernels are named after them.
        for node in sorted(members, key=lambda node: node.op_type not in _PRODUCTS):
            function = re.sub(r"_\d+$", "", scopes[node][-1]) or node.op_type.lower()
            node.name = names.new(path if node is main else f"{path}.{function}".removeprefix("."))


def _main_node(nodes: Sequence[ir.Node]) -> ir.Node:
    """Return a layer's first product, or else the last of its nodes that computes something."""
    products = [node for node in nodes if node.op_type in _PRODUCTS]
    computing = [node for node in reversed(nodes) if node.op_type not in _VIEWS]
    return (*products, *computing, nodes[-1])[0]


def name_interface(model: ir.Model, interface: Interface) -> None:
    graph = model.graph
    names = UniqueNames()
    for value, wanted in zip(graph.inputs, interface.inputs, strict=True):
        value.name = names.new(wanted)
    # An output may also be an input, a weight or another output, and then needs a name of its own.
    for position, wanted in enumerate(interface.outputs):
        value = graph.outputs[position]
        result = ir.Value(name=names.new(wanted), type=value.type, shape=value.shape)
        graph.append(ir.Node("", "Identity", [value], outputs=[result]))
        graph.outputs[position] = result

    named = {*graph.inputs, *graph.outputs}
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    inner += [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for value in inner:
        if value.name and value not in named:
            value.name = names.new(users_path(value.name))


def name_axes(model: ir.Model) -> None:
    """PyTorch's symbols have names such as `s77`. Name each by its first place instead, such as `x.shape[0]`."""
    places: dict[str, str | int] = {}
    for value in model.graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            places.setdefault(str(dim), int(str(dim)) if str(dim).isdigit() else OpenAxis(value.name, axis).label)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else places.get(str(dim)) for dim in value.shape])


def interface_of(program: ExportedProgram) -> Interface:
    return Interface(input_names(program), _output_names(program))


def input_names(program: ExportedProgram) -> list[str]:
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    signature = program.module_call_graph[0].signature
    parameters = (signature and signature.forward_arg_names) or []
    names = []
    for spec, (kind, first, *rest) in zip(specs, _paths(program.call_spec.in_spec), strict=True):
        is_positional = kind == 0
        if isinstance(spec.arg, ConstantArgument):
            continue
        if is_positional and int(first) >= len(parameters):
            names.append(spec.arg.name)
        else:
            names.append(joined([parameters[int(first)] if is_positional else first, *rest]))
    return names


def _output_names(program: ExportedProgram) -> list[str]:
    specs = [spec for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    paths = zip(specs, _paths(program.call_spec.out_spec), strict=True)
    return [output_name(path) for spec, path in paths if not isinstance(spec.arg, ConstantArgument)]


def output_name(path: Path) -> str:
    return joined(path if path and isinstance(path[0], str) else (_OUTPUT, *path))


def joined(path: Iterable[str | int]) -> str:
    return "_".join(map(str, path))


def _paths(tree: pytree.TreeSpec) -> list[Path]:
    if tree.is_leaf():
        return [()]
    positions = range(tree.num_children)
    keys = keys_in(getattr(tree.context, "_fields", tree.context), len(positions)) or positions
    return [(key, *path) for key, position in zip(keys, positions) for path in _paths(tree.child(position))]


def keys_in(context: object, count: int) -> Sequence[str | int] | None:
    """Return a container's keys. PyTorch's context of a dict is its keys, and that of a dataclass holds them."""
    for keys in (context, *context) if isinstance(context, list | tuple) else ():
        if isinstance(keys, list | tuple) and len(keys) == count and all(isinstance(key, str | int) for key in keys):
            return keys
    return None
