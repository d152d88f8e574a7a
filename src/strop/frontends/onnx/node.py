"""One ONNX node as a converter reads it: its inputs, its attributes and its opset."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from typing import Any, TypeVar

import onnx
from onnx import AttributeProto

from strop.errors import OpenSizeError, ShapeError, unsupported
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.subgraph import Subgraph
from strop.frontends.onnx.tensors import read_array, read_dtype
from strop.graph.builder import GraphBuilder, ModelValue
from strop.graph.composites.items import Item, content_of, tensor_of
from strop.graph.composites.sequences import TensorSequence
from strop.graph.graph import Value
from strop.ir.dtypes import DType
from strop.ir.loops import Array
from strop.ir.sizes import Dim, is_open
from strop.ir.tensor import Shape

Choice = TypeVar("Choice", bound=str)

USUAL_SIZE = 32  # a guess at a size that data decides, where nothing gives a better one
NO_NEGATIVE_INDICES = "strop.no_negative_indices"  # a key in a node's metadata, for an operator that came from PyTorch


class OnnxNode:
    """One ONNX node, with its inputs as values of the graph.

    It notes which attributes and inputs were read, and `refuse_unread` refuses the others, so that none is ignored by
    accident. An attribute that is read with no default is required. Errors need not name the node.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        opset: int,
        inputs: Sequence[Item | None],
        wanted: Collection[int],
        builder: GraphBuilder,
        open_subgraph: Callable[[str, onnx.GraphProto], Subgraph],
    ) -> None:
        self.op_type = proto.op_type
        self.opset = opset  # the opset of the standard operators
        self.outputs = tuple(proto.output)
        self.input_count = max((at + 1 for at, given in enumerate(inputs) if given), default=0)  # up to the last given
        self.wanted = wanted  # the positions of the outputs that something reads
        self.wraps_indices = all(entry.key != NO_NEGATIVE_INDICES for entry in proto.metadata_props)
        self._inputs = inputs
        self._builder = builder
        self._open_subgraph = open_subgraph
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread_attributes = set(self._attributes)
        self._unread_inputs = {position for position, value in enumerate(inputs) if value is not None}

    def refuse_unread(self) -> None:
        if self._unread_attributes:
            raise unsupported(f"the attribute {' or '.join(sorted(map(repr, self._unread_attributes)))} here")
        if self._unread_inputs:
            raise unsupported(f"input {min(self._unread_inputs)} of this operator at opset {self.opset}")

    def standing_for(self, op_type: str, inputs: Sequence[Value | None], opset: int) -> "OnnxNode":
        """Return the node as another operator with other inputs, for that one's converter. They share attributes."""
        other = copy(self)
        other.op_type = op_type
        other.opset = opset
        other._inputs = [ModelValue(value, value.dtype) if value else None for value in inputs]
        other.input_count = len(inputs)
        other._unread_inputs = set()
        return other

    # Inputs

    def optional(self, position: int) -> Value | None:
        return self.tensor(position).value if self._is_given(position) else None

    def _is_given(self, position: int) -> bool:
        return position < len(self._inputs) and self._inputs[position] is not None

    def item(self, position: int = 0) -> Item:
        """Return an input that may also be a sequence or an optional."""
        self._unread_inputs.discard(position)
        given = self._inputs[position] if self._is_given(position) else None
        if given is None:
            raise invalid(f"input {position} is missing")
        return given

    def tensor(self, position: int) -> ModelValue:
        return tensor_of(self._builder, self.item(position), f"input {position}")

    def sequence(self, position: int = 0) -> TensorSequence:
        content = content_of(self._builder, self.item(position))
        if not isinstance(content, TensorSequence):
            raise ShapeError(f"input {position} must be a sequence, not a tensor")
        return content

    def declared_type(self, position: int) -> DType:
        """Return an input's dtype in the model. `input` gives float16 as float32, and 4-bit integers as bytes."""
        return self.tensor(position).dtype

    def input(self, position: int = 0) -> Value:
        return self.tensor(position).value

    def all_inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(len(self._inputs), 1))]

    def listed_inputs(self) -> list[Value | None]:
        """Return the inputs up to the last that is given, with None for each that is left out."""
        return [self.optional(position) for position in range(self.input_count)]

    def integers(self, position: int, role: str, default: Sequence[Dim] | None = None) -> Value:
        """Return an input of a few integers, such as a shape, for `g.read_sizes` or `g.read_integers`."""
        if default is not None and self.optional(position) is None:
            return self._builder.sizes(list(default))
        value = self.input(position)
        if value.type.size == 0:
            return self._builder.sizes([])
        if not value.dtype.is_integer:
            raise invalid(f"its {role!r} input must hold integers, not {value.dtype}")
        if is_open(value.type.size):
            raise OpenSizeError(f"the length of its {role!r} input is open, but Strop needs it while compiling")
        return value

    def dims(
        self, position: int, role: str, default: Sequence[Dim] | None = None, usual: Dim | Sequence[Dim] = USUAL_SIZE
    ) -> Shape:
        """Return an input of sizes, which constants, other sizes or data may decide. `usual` is a guess at them."""
        return self._builder.read_sizes(self.integers(position, role, default), role, usual)

    def moved_integers(self, name: str, position: int, since: int, default: Sequence[int] | None = None) -> Value:
        """Return integers that were an attribute before opset `since`, and are an input from then on."""
        if self.opset < since:
            return self._builder.sizes(self.ints(name, default))
        return self.integers(position, name, default)

    def indices(self, position: int) -> Value:
        """Return an input that must hold integers."""
        indices = self.input(position)
        if not indices.dtype.is_integer:
            raise invalid(f"its indices must be integers, not {indices.dtype}")
        return indices

    # Attributes

    def dtype(self, name: str, role: str, default: int | None = None, also: Collection[DType] = ()) -> DType:
        """Return an attribute that holds the code of an element type. `role` names it in an error."""
        return read_dtype(self.integer(name, default), role, also)

    def has(self, name: str) -> bool:
        return name in self._attributes

    def ignore(self, *names: str) -> None:
        """Accept attributes that cannot affect the result."""
        self._unread_attributes.difference_update(names)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def ints(self, name: str, default: Sequence[int] | None = None) -> Shape:
        return tuple(self._attribute(name, AttributeProto.INTS, default))

    def reals(self, name: str, default: Sequence[float] | None = None) -> tuple[float, ...]:
        return tuple(self._attribute(name, AttributeProto.FLOATS, default))

    def text(self, name: str) -> str:
        return str(self._attribute(name, AttributeProto.STRING, None).decode(errors="replace"))

    def texts(self, name: str) -> tuple[str, ...]:
        return tuple(text.decode(errors="replace") for text in self._attribute(name, AttributeProto.STRINGS, ()))

    def subgraph(self, name: str) -> Subgraph:
        return self._open_subgraph(name, self._attribute(name, AttributeProto.GRAPH, None))

    def array(self, name: str) -> Array:
        return read_array(self._attribute(name, AttributeProto.TENSOR, None), f"attribute {name!r}")

    def choice(self, name: str, options: Sequence[Choice]) -> Choice:
        """Return a string attribute. The first option is the default, and any other string is refused."""
        given = self._attribute(name, AttributeProto.STRING, b"").decode(errors="replace") or options[0]
        if given not in options:
            raise unsupported(f"{name}={given!r}", f"Export the model with one of: {', '.join(options)}")
        return options[options.index(given)]

    def all_attributes(self) -> dict[str, Any]:
        """Return the attributes as numbers, strings, tuples of those, and arrays."""
        readers: dict[int, Callable[[str], Any]] = {
            AttributeProto.INT: self.integer,
            AttributeProto.FLOAT: self.real,
            AttributeProto.STRING: self.text,
            AttributeProto.INTS: self.ints,
            AttributeProto.FLOATS: self.reals,
            AttributeProto.STRINGS: self.texts,
            AttributeProto.TENSOR: self.array,
        }
        return {name: readers[x.type](name) for name, x in self._attributes.items() if x.type in readers}

    def _attribute(self, name: str, kind: AttributeProto.AttributeType, default: object) -> Any:
        self._unread_attributes.discard(name)
        attribute = self._attributes.get(name)
        if attribute is None:
            if default is None:
                raise invalid(f"the attribute {name!r} is missing")
            return default
        if attribute.type != kind:
            raise invalid(f"the attribute {name!r} must be of type {AttributeProto.AttributeType.Name(kind)}")
        return onnx.helper.get_attribute_value(attribute)
