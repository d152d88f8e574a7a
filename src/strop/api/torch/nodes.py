"""What the nodes of an ATen graph are, and which of them Strop cannot run."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from strop.api.torch.exporter import has_translation
from strop.api.torch.tensors import NUMPY_DTYPES

aten = torch.ops.aten

NUMBERS = (torch.SymInt, torch.SymBool, torch.SymFloat, int, float)
BOOKKEEPING = ""  # the obstacle of a node that computes no tensor, which is not worth a word

_SIZE_READERS = (aten.sym_size.int, aten.sym_numel.default)
_STORAGE_READERS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout", "train", "training")


def value_of(node: Node) -> Any:
    """Return what a node computes, as fake tensors and symbolic numbers."""
    return node.meta.get("val")


def subgraph_of(node: Node) -> GraphModule | None:
    found = operator.attrgetter(node.target)(node.graph.owning_module) if node.op == "get_attr" else None
    return found if isinstance(found, GraphModule) else None


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def obstacle_of(node: Node) -> str | None:
    """Return why an operator must be left to PyTorch, or None if only trying can tell."""
    value = value_of(node)
    if value is None:
        return BOOKKEEPING
    if isinstance(value, NUMBERS):
        return None if _is_size_arithmetic(node) else BOOKKEEPING
    for tensor in _tensors_of(node):
        if obstacle := obstacle_of_tensor(tensor):
            return obstacle
    if _draws_random_numbers(node):
        return "it draws from PyTorch's random numbers"
    if node.target in _STORAGE_READERS or _has_gaps_that_are_read(node):
        return "it depends on where elements lie in memory"
    if not has_translation(node.target):
        return "PyTorch cannot translate it to ONNX"
    for subgraph in filter(None, map(subgraph_of, node.all_input_nodes)):
        calls = (inner for inner in subgraph.graph.nodes if inner.op == "call_function")
        for inner in calls:
            if inner.target is not operator.getitem and (obstacle := obstacle_of(inner)) is not None:
                return f"of {operator_name(inner)} inside it, {obstacle or 'the result is no tensor'}"
    return None


def obstacle_of_tensor(tensor: torch.Tensor) -> str | None:
    if not tensor.is_cpu:
        return f"it has tensors on the device {tensor.device.type}"
    if tensor.layout != torch.strided:
        return f"Strop has no tensors of layout {tensor.layout}"
    if tensor.dtype not in NUMPY_DTYPES:
        return f"Strop has no tensors of type {tensor.dtype}"
    if tensor.is_neg():
        return "it reads a negated view"
    return None


def operator_name(node: Node) -> str:
    """Return a name such as `aten.sort` or `mylib.rotate`."""
    wrapped = (x for x in (node.target, *node.args) if isinstance(x, torch._ops.OpOverload))
    overload = next(wrapped, None)  # PyTorch wraps an operator that has effects or writes to its arguments
    return str(overload.overloadpacket) if overload else str(getattr(node.target, "__name__", node.target))


def _tensors_of(node: Node) -> Iterator[torch.Tensor]:
    values = tree_leaves([value_of(each) for each in (node, *node.all_input_nodes)])
    return (value for value in values if isinstance(value, torch.Tensor))


def _is_size_arithmetic(node: Node) -> bool:
    """Python keeps the arithmetic on floats, which it does in 64 bits and the exporter in 32."""
    if node.target in _SIZE_READERS:
        return not any(map(obstacle_of_tensor, _tensors_of(node)))
    values = map(value_of, (node, *node.all_input_nodes))
    is_whole = all(isinstance(value, torch.SymInt | torch.SymBool | int) for value in values)
    return is_whole and has_translation(node.target)


def _draws_random_numbers(node: Node) -> bool:
    """Attention and recurrent layers count as random, but only their dropout is."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    for position, argument in enumerate(node.target._schema.arguments):
        if argument.name in _DROPOUT_ARGUMENTS:
            is_positional = position < len(node.args)
            given = node.args[position] if is_positional else node.kwargs.get(argument.name, argument.default_value)
            if given is not None and not given:
                return False
    return True


def _has_gaps_that_are_read(node: Node) -> bool:
    """Strop's results are dense, but a scatter into a slice keeps the slice's strides."""
    value = value_of(node)
    if is_view(node) or not any(user.target in _STORAGE_READERS for user in node.users):
        return False
    return bool(value.untyped_storage().nbytes() != value.numel() * value.element_size())


def remove_idle_restrides(module: GraphModule) -> None:
    """Pooling to one pixel ends in an `as_strided` that changes only the strides of axes of size 1."""
    for node in module.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        old, new = value_of(node.args[0]), value_of(node)
        if _placement(old) == _placement(new):
            node.target = aten.alias.default
            node.args = node.args[:1]
            node.kwargs = {}


def _placement(tensor: torch.Tensor) -> list[str]:
    """Return formulas as text, since comparing the formulas themselves would add guards to the graph."""
    axes = (f"{size}" if str(size) == "1" else f"{size}, {step}" for size, step in zip(tensor.shape, tensor.stride()))
    return [str(tensor.storage_offset()), *axes]
