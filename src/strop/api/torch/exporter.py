"""PyTorch's ONNX exporter, applied to a graph that AOTAutograd has traced.

Exporting that graph in the usual way would trace it again, and any guard that this adds on a size would be lost.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram, exported_program
from torch.export import graph_signature as signatures
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from strop.api.torch.encoder_layer import encoder_layer
from strop.frontends.onnx.source import Loaded
from strop.frontends.torch.exporter import load_decomposed
from strop.frontends.torch.failures import exporting, quietly
from strop.frontends.torch.names import Interface
from strop.frontends.torch.translations import decompositions, registry

Rule = Callable[..., Any]
Keeps = Callable[[Any, Sequence[Any]], bool]  # of an operator and its flattened arguments

_NAME = "torch.compile"  # of each part, as the tuner shows it


def has_translation(operator: object) -> bool:
    return any(not entry.is_complex for entry in registry().get_decomps(operator))


@contextmanager
def decomposing(keeps: Keeps) -> Iterator[dict[Any, Rule]]:
    """Yield the exporter's rules for AOTAutograd. Inside the block, `linear`, attention and the like stay whole."""
    with quietly():
        table = decompositions() | {torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer}
    del table[torch.ops.aten.lift_fresh.default]  # its rule cannot take the real tensor that `torch.tensor` makes
    composites, rules = exported_program._split_decomp_table_to_cia_and_python_decomp(table)
    whole = {operator: rule for operator, rule in composites.items() if has_translation(operator)}
    with exported_program._override_composite_implicit_decomp(whole):
        yield {operator: partial(_apply, rule, operator, keeps) for operator, rule in rules.items()}


def _apply(rule: Rule, operator: object, keeps: Keeps, /, *arguments: Any, **keywords: Any) -> Any:
    return NotImplemented if keeps(operator, tree_leaves((arguments, keywords))) else rule(*arguments, **keywords)


class _UnverifiedProgram(ExportedProgram):  # type: ignore[misc]
    """PyTorch's checks are of what `torch.export` promises, and only take time here."""

    def validate(self) -> None:
        pass


def input_names(module: GraphModule) -> list[str]:
    return [f"input_{position}" for position in range(len(module.graph.find_nodes(op="placeholder")))]


def load_graph(module: GraphModule) -> Loaded:
    """Return a graph as an ONNX model with no weights, whose inputs have the `input_names`. The graph is changed."""
    inputs = [
        signatures.InputSpec(signatures.InputKind.USER_INPUT, _argument(node), None)
        for node in module.graph.find_nodes(op="placeholder")
    ]
    outputs = [
        signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, _argument(node), None)
        for node in module.graph.output_node().args[0]
    ]
    interface = Interface(input_names(module), [f"output_{position}" for position in range(len(outputs))])
    with exporting(_NAME):
        signature = signatures.ExportGraphSignature(inputs, outputs)
        program = _UnverifiedProgram(module, module.graph, signature, {}, {}, [])
    return load_decomposed(program, _NAME, interface)


def _argument(node: torch.fx.Node) -> Any:
    is_tensor = isinstance(node.meta["val"], torch.Tensor)
    return (signatures.TensorArgument if is_tensor else signatures.SymIntArgument)(node.name)
