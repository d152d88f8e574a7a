"""The nodes that stop a model from compiling, and where to cut it so that the rest does."""

import shlex
from collections.abc import Collection, Sequence

import onnx

from strop.errors import Listing, OpenSizeError, UnsupportedError
from strop.frontends.onnx.order import node_name, reads
from strop.frontends.onnx.refusals import DataDependentError

_SHAPE_READERS = ("Shape", "Size")


class UnsupportedNodes:
    """Collects the nodes that cannot be converted, so that one error names them all."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], inputs: Collection[str], outputs: Sequence[str]) -> None:
        self._nodes = nodes
        self._inputs = inputs
        self._outputs = outputs
        self._unknown: dict[str, list[str]] = {}
        self._errors: list[UnsupportedError] = []
        self._missing: set[str] = set()  # the values that cannot be computed

    def add_unknown(self, node: onnx.NodeProto, operators: Sequence[str]) -> None:
        for operator in operators:
            self._unknown.setdefault(operator, []).append(node_name(node))
            self._missing.update(filter(None, node.output))

    def add_error(self, node: onnx.NodeProto, error: UnsupportedError) -> None:
        self._errors.append(error)
        self._missing.update(filter(None, node.output))

    def is_blocked(self, node: onnx.NodeProto) -> bool:
        """Return whether a node is unsupported, or needs the output of one that is. Ask about nodes in their order."""
        if self._missing and not self._missing.isdisjoint([*node.output, *reads(node)]):
            self._missing.update(filter(None, node.output))
            return True
        return False

    def refuse_if_any(self) -> None:
        if not self._missing:
            return
        lines: list[str] = []
        quoted: list[Listing | UnsupportedError] = []
        if self._unknown:
            uses = []
            for operator, names in self._unknown.items():
                nodes = Listing(map(repr, names))
                uses.append(f"  {operator}: node{'s' if len(names) > 1 else ''} {nodes}")
                quoted.append(nodes)
            operators = Listing(uses, "\n", shown=8)
            quoted.insert(0, operators)  # first, since its full form holds the short forms of the others
            lines.append(f"the model uses operators that Strop does not support:\n{operators}")
            lines.append("Export the model without them, or define them in a --plugin")
        if self._errors:
            lines.append(str(self._errors[0]))
            quoted.append(self._errors[0])
        if cut := self._outputs_before():
            flags = Listing((f"--outputs {shlex.quote(name)}" for name in cut), " ")
            outputs = Listing(map(repr, cut))
            lines.append(f"To compile the part before that, give {flags} or, in Python, outputs=[{outputs}]")
            quoted += [flags, outputs]
        first = None if self._unknown else self._errors[0]
        if isinstance(first, DataDependentError):
            raise DataDependentError("\n".join(lines), first.decider).quoting(*quoted)
        if isinstance(first, OpenSizeError):
            raise first  # the whole model compiles at given sizes, so there is no need to cut it
        raise UnsupportedError("\n".join(lines)).quoting(*quoted)

    def _outputs_before(self) -> list[str]:
        """Return the computed values that blocked nodes read, and the outputs that need none of those nodes."""
        varying = set(self._inputs)
        computed = set()
        wanted = list(self._outputs)
        for node in self._nodes:
            if self.is_blocked(node):
                wanted += reads(node)
            elif node.op_type not in _SHAPE_READERS and not varying.isdisjoint(reads(node)):
                varying.update(node.output)
                computed.update(node.output)
        return [str(name) for name in dict.fromkeys(wanted) if name in computed]
