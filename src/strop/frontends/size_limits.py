"""What a source knows about its inputs' sizes beyond what its operators need.

PyTorch traces a module at one size, and notes each comparison of sizes that the module's Python made. The graph is
right only where those come out the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strop.errors import ShapeError
from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.graph.open_sizes import OpenSizes
from strop.ir.formulas import replace_atoms
from strop.ir.sizes import Condition, compare, sole_atom, symbol_atom


@dataclass(frozen=True)
class SizeLimits:
    sizes: OpenSizes = field(default_factory=OpenSizes)  # some axes of the inputs, and what they must meet
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the sizes to expect, by an axis's place

    def impose(self, g: GraphBuilder, inputs: Mapping[str, Value]) -> None:
        """Have each run check the limits. Sizes that are fixed are checked now."""
        own = {
            number: inputs[axis.input].shape[axis.axis]
            for number, axis in enumerate(self.sizes.axes)
            if axis.input in inputs
        }
        replacements = {symbol_atom(number): dim for number, dim in own.items()}
        checked = set()
        for requirement in self.sizes.requirements:
            if not requirement.symbols.issubset(own):
                continue
            wanted = requirement.condition
            left = g.facts.simplified(replace_atoms(wanted.left, replacements))
            right = g.facts.simplified(replace_atoms(wanted.right, replacements))
            condition = compare(left, wanted.relation, right)
            if not isinstance(condition, Condition) and not condition:
                raise ShapeError(
                    f"the model was exported for sizes with {self.sizes.in_words(str(wanted))}. "
                    "Give such sizes, or export it for these."
                )
            if wanted.relation == "==" and sole_atom(wanted.left) and sole_atom(wanted.right):
                g.require(condition, "")  # the two axes then share a symbol, and nothing has to broadcast
            elif condition not in checked:
                checked.add(condition)
                g.check_sizes(condition)
