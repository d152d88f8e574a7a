"""Values that the importer itself must know, such as the target of a Reshape."""

from strop.graph.graph import Constant, Input, Node, Value
from strop.ir.loops import Array


class Folder:
    """Evaluates constant subgraphs on demand, each node at most once."""

    def __init__(self) -> None:
        self._known: dict[Value, Array] = {}

    def fold(self, value: Value) -> Array | Input:
        """The value's contents, or else a model input that it depends on."""
        pending = [value]
        while pending:
            current = pending.pop()
            if isinstance(current, Input):
                return current
            if isinstance(current, Constant):
                self._known[current] = current.array
            elif isinstance(current, Node) and current not in self._known:
                if missing := [operand for operand in current.inputs if operand not in self._known]:
                    pending += [current, *missing]
                else:
                    self._known[current] = current.op.evaluate(*(self._known[x] for x in current.inputs))
        return self._known[value]
