"""A graph that is an attribute of a node, as converters see it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from strop.frontends.onnx.forks import Sequel
from strop.frontends.onnx.order import names_used, needed_nodes
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import GraphBuilder
from strop.graph.composites.items import Item
from strop.graph.composites.loops import Changes


@dataclass(frozen=True)
class Subgraph:
    proto: onnx.GraphProto
    # Takes a builder, the inputs by name, the names of the outputs that are wanted, and what follows them.
    convert_named: Callable[[GraphBuilder, dict[str, Item], list[str], Sequel | None], list[Item]]
    outer_names: Collection[str]
    changes: dict[Hashable, Changes]  # of the loop whose body it is. They last from one build of it to the next

    def check_counts(self, inputs: int, outputs: int) -> None:
        stored = {tensor.name for tensor in self.proto.initializer}  # which old files also list as inputs
        if len(self.proto.input) < inputs or any(info.name not in stored for info in self.proto.input[inputs:]):
            raise invalid(f"its sub-graph has {len(self.proto.input)} inputs, where {inputs} are needed")
        if len(self.proto.output) < outputs:
            raise invalid(f"its sub-graph has {len(self.proto.output)} outputs, where {outputs} are needed")

    def convert(
        self, g: GraphBuilder, inputs: Mapping[int, Item], outputs: Sequence[int], sequel: Sequel | None = None
    ) -> list[Item]:
        """Convert what some outputs need into the builder `g`. Inputs and outputs go by their positions."""
        named = {self.proto.input[position].name: value for position, value in inputs.items()}
        return self.convert_named(g, named, self._output_names(outputs), sequel)

    def inputs_for(self, outputs: Collection[int]) -> set[int]:
        """Return the positions of the inputs that some outputs depend on."""
        wanted = self._output_names(outputs)
        given = {value.name for value in (*self.proto.input, *self.proto.initializer)}
        nodes = needed_nodes(self.proto.node, wanted, given, self.outer_names)
        used = names_used(nodes, wanted)
        return {position for position, info in enumerate(self.proto.input) if info.name in used}

    def _output_names(self, positions: Collection[int]) -> list[str]:
        return [self.proto.output[position].name for position in positions]
