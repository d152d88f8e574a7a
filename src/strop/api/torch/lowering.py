"""From an ATen graph to one that calls Strop for everything that Strop can run."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from strop.api.torch.exporter import input_names, load_graph
from strop.api.torch.extraction import Extraction
from strop.api.torch.nodes import obstacle_of, operator_name, remove_idle_restrides, value_of
from strop.api.torch.options import BackendOptions
from strop.api.torch.part import Part
from strop.api.torch.partition import Group, Partition
from strop.api.torch.warning import Warner, reason_in
from strop.compiler.usual_sizes import Bounds
from strop.errors import InputError
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model
from strop.frontends.onnx.source import Loaded


class Lowering:
    """`obstacles` has each operator that is left to PyTorch, with the reason. `groups` are the rest."""

    def __init__(self, module: GraphModule, weights: set[Node]) -> None:
        module.graph.eliminate_dead_code()
        remove_idle_restrides(module)
        self._weights = weights
        calls = [x for x in module.graph.nodes if x.op == "call_function" and x.target is not operator.getitem]
        self.obstacles = {node: reason for node in calls if (reason := obstacle_of(node)) is not None}
        self._loaded: dict[Group, Loaded] = {}
        while True:
            self._partition = Partition(module, self.obstacles)
            refused: dict[Node, str] = {}
            for group in self._partition.groups:
                try:
                    self._loaded[group] = self._load(group)
                except InputError as error:
                    refused |= self._culprits(group, error)
            if not refused:
                break
            self.obstacles |= refused
        self.groups = self._partition.groups

    def joined(self, options: BackendOptions, ranges: Mapping[Any, Bounds], warner: Warner) -> GraphModule:
        """Return the graph that runs the parts. `ranges` has the sizes to expect, by PyTorch's symbols."""
        calls = {}
        for group in self.groups:
            extraction = Extraction(self._partition, group, self._weights)
            loaded = self._loaded[group]
            share = len(group) / sum(map(len, self.groups))
            own_options = options.for_part(share, _ranges_of_inputs(extraction.module, ranges))
            subject = " to ".join(dict.fromkeys(map(operator_name, (group[0], group[-1]))))
            part = Part(extraction, loaded, own_options, subject, warner)
            calls[group] = (part.run, [*extraction.inputs, *extraction.weights])
        return self._partition.joined(calls)

    def _load(self, group: Sequence[Node]) -> Loaded:
        """Translate some operators, and make sure that Strop can read the result."""
        loaded = load_graph(Extraction(self._partition, group, self._weights).module)
        read_model(loaded, Binding(is_open=True))
        return loaded

    def _culprits(self, group: Sequence[Node], error: InputError) -> dict[Node, str]:
        """Return the operators that are to blame for a refusal: try each half, and at last the views that one reads."""
        middle = len(group) // 2
        suspects = [group[:middle], group[middle:]] if middle else [[x] for x in self._partition.views_in(group[0])]
        culprits: dict[Node, str] = {}
        for suspect in suspects:
            try:
                self._load(suspect)
            except InputError as own_error:
                culprits |= self._culprits(suspect, own_error)
        return culprits or dict.fromkeys(group, reason_in(error))


def _ranges_of_inputs(module: GraphModule, ranges: Mapping[Any, Bounds]) -> dict[str, Bounds]:
    """Return the range of each open axis whose size is a formula in the symbols that have one."""
    found = {}
    for name, node in zip(input_names(module), module.graph.find_nodes(op="placeholder")):
        for axis, size in enumerate(getattr(value_of(node), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= ranges.keys():
                ends = (size.node.expr.subs({symbol: pair[end] for symbol, pair in ranges.items()}) for end in (0, 1))
                low, high = sorted(max(int(end), 0) for end in ends)
                found[f"{name}.shape[{axis}]"] = (low, high)
    return found
