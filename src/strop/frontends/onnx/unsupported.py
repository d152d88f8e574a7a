"""The nodes that stop a model from compiling, and where to cut it so that the rest does."""

from collections.abc import Collection, Iterable, Sequence

import onnx

from strop.errors import Listing, OpenSizeError, UnsupportedError
from strop.frontends.onnx.order import reads
from strop.system import shell

_SHAPE_READERS = ("Shape", "Size")
_STRING_OPERATORS = ("StringConcat", "StringNormalizer", "StringSplit", "RegexFullMatch", "TfIdfVectorizer")
_TRAINING_DOMAINS = ("ai.onnx.training.", "ai.onnx.preview.training.")


class Obstacles(UnsupportedError):
    """Collects all that cannot be converted in one graph and those inside it, so that one refusal names it all."""

    def __init__(self) -> None:
        super().__init__("it cannot be converted")
        self._unknown: dict[str, dict[str, None]] = {}  # the nodes of each operator
        self._errors: list[UnsupportedError] = []
        self._missing: set[str] = set()  # the values that cannot be computed, in the graph that was read last

    @property
    def has_any(self) -> bool:
        return bool(self._unknown or self._errors)

    @property
    def is_refusal(self) -> bool:
        """Whether fixed shapes would not help. Otherwise the model can be compiled for each shape."""
        return bool(self._unknown) or not all(isinstance(error, OpenSizeError) for error in self._errors)

    def add(self, error: UnsupportedError) -> None:
        if isinstance(error, Obstacles):
            for operator, names in error._unknown.items():
                self._unknown.setdefault(operator, {}).update(names)
            self._errors += error._errors
        else:
            self._errors.append(error)

    def add_unknown(self, operators: Iterable[tuple[str, str]]) -> None:
        """Note some operators, each with the name of a node."""
        for operator, name in operators:
            self._unknown.setdefault(operator, {})[name] = None

    def label(self, text: str) -> None:
        """Say in each error where the graph is."""
        for error in self._errors:
            error.args = (f"{text}: {error.args[0]}",)

    def block(self, node: onnx.NodeProto) -> None:
        self._missing.update(filter(None, node.output))

    def is_blocked(self, node: onnx.NodeProto) -> bool:
        """Return whether a node is unsupported, or needs the output of one that is. Ask about nodes in their order."""
        if self._missing and not self._missing.isdisjoint([*node.output, *reads(node)]):
            self.block(node)
            return True
        return False

    def refusal(
        self, nodes: Sequence[onnx.NodeProto], inputs: Collection[str], outputs: Sequence[str]
    ) -> UnsupportedError:
        """Return the error that users see, given the model's own graph."""
        if not self.is_refusal:
            return self._errors[0]
        errors = {str(error): error for error in self._errors if not isinstance(error, OpenSizeError)}
        lines: list[str] = []
        quoted: list[Listing | UnsupportedError] = []
        if self._unknown:
            uses = []
            for operator, names in self._unknown.items():
                listed = Listing(map(repr, names))
                uses.append(f"  {operator}: node{'s' if len(names) > 1 else ''} {listed}")
                quoted.append(listed)
            operators = Listing(uses, "\n", shown=8)
            quoted.insert(0, operators)  # first, since its full form holds the short forms of the others
            lines.append(f"the model uses operators that Strop does not support:\n{operators}")
            lines += dict.fromkeys(filter(None, map(_left_out_on_purpose, self._unknown)))
            lines.append("Export the model without them, or define them in a --plugin")
        if errors:
            problems = Listing(errors, "\n")
            lines.append(str(problems))
            quoted += [problems, *errors.values()]
        if cut := self._outputs_before(nodes, inputs, outputs):
            flags = Listing((f"--outputs {shell.quote(name)}" for name in cut), " ")
            listed = Listing(map(repr, cut))
            lines.append(f"To compile the part before that, give {flags} or, in Python, outputs=[{listed}]")
            quoted += [flags, listed]
        return UnsupportedError("\n".join(lines)).quoting(*quoted)

    def _outputs_before(
        self, nodes: Sequence[onnx.NodeProto], inputs: Collection[str], outputs: Sequence[str]
    ) -> list[str]:
        """Return the computed values that blocked nodes read, and the outputs that need none of those nodes."""
        varying = set(inputs)
        computed = set()
        wanted = list(outputs)
        for node in nodes:
            if self.is_blocked(node):
                wanted += reads(node)
            elif node.op_type not in _SHAPE_READERS and not varying.isdisjoint(reads(node)):
                varying.update(node.output)
                computed.update(node.output)
        return [str(name) for name in dict.fromkeys(wanted) if name in computed]


def _left_out_on_purpose(operator: str) -> str | None:
    if operator in _STRING_OPERATORS:
        return "Strop does not compute with strings"
    if operator.startswith(_TRAINING_DOMAINS):
        return "Strop does not train models"
    if operator.startswith("ai.onnx.ml."):
        return "Strop does not run ai.onnx.ml, the operators of classical machine learning"
    return None
