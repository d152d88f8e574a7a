"""Values that the importer itself must know, such as the target of a Reshape."""

from strop.frontends.onnx.bounds import check_bytes, check_nodes, check_tensor
from strop.graph.graph import Constant, Input, Node, Value
from strop.ir.loops import Array


class Folder:
    """Holds the nodes made so far, and evaluates those that are constant on demand, each at most once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._sources: dict[Value, Input] = {}
        self._known: dict[Value, Array] = {}
        self._constant_bytes = 0

    def add(self, node: Node) -> None:
        check_tensor(node.type)
        self.nodes.append(node)
        check_nodes(len(self.nodes))
        if source := next(filter(None, map(self.source, node.inputs)), None):
            self._sources[node] = source
        else:
            self._constant_bytes += node.type.nbytes
            check_bytes(self._constant_bytes, "the constants that the model computes")

    def source(self, value: Value) -> Input | None:
        """A model input that the value depends on."""
        return value if isinstance(value, Input) else self._sources.get(value)

    def fold(self, value: Value) -> Array:
        """The contents of a value that has no source."""
        pending = [value]
        while pending:
            current = pending.pop()
            if isinstance(current, Constant):
                self._known[current] = current.array
            elif isinstance(current, Node) and current not in self._known:
                if missing := [operand for operand in current.inputs if operand not in self._known]:
                    pending += [current, *missing]
                else:
                    self._known[current] = current.op.evaluate(*(self._known[x] for x in current.inputs))
        return self._known[value]
