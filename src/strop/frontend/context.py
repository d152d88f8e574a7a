"""What a converter sees of one ONNX node, and how it adds to the graph."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto

from strop.errors import UnsupportedError
from strop.frontend.folding import Folder
from strop.frontend.order import node_name
from strop.frontend.refusals import invalid, unsupported
from strop.frontend.tensors import read_array
from strop.graph.graph import Constant, Input, Node, Value
from strop.ir.loops import Array
from strop.ir.tensor import Shape
from strop.ops import Elementwise, Op, Reshape
from strop.ops.base import require

Choice = TypeVar("Choice", bound=str)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> Shape:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    require(len(set(normal)) == len(normal), f"axes {list(axes)} name an axis twice")
    return normal


class NodeContext:
    """One ONNX node with its inputs resolved.

    It notes which attributes and inputs were read, so that none is ever ignored by accident.
    An attribute that is read with no default is required. Errors need not name the node.
    """

    def __init__(self, proto: onnx.NodeProto, opset: int, inputs: Sequence[Value | None], folder: Folder) -> None:
        self.name = node_name(proto)
        self.op_type = proto.op_type
        self.opset = opset
        self.outputs = tuple(proto.output)
        self.emitted: list[Node] = []
        self._inputs = inputs
        self._folder = folder
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread_attributes = set(self._attributes)
        self._unread_inputs = {position for position, value in enumerate(inputs) if value is not None}

    def refuse_unread(self) -> None:
        if self._unread_attributes:
            raise unsupported(f"the attribute {' or '.join(sorted(map(repr, self._unread_attributes)))} here")
        if self._unread_inputs:
            raise unsupported(f"input {min(self._unread_inputs)} of this operator at opset {self.opset}")

    # Inputs

    def optional(self, position: int) -> Value | None:
        self._unread_inputs.discard(position)
        return self._inputs[position] if position < len(self._inputs) else None

    def input(self, position: int = 0) -> Value:
        if (value := self.optional(position)) is None:
            raise invalid(f"input {position} is missing")
        return value

    def all_inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(len(self._inputs), 1))]

    def known(self, position: int, role: str) -> Array:
        """The contents of an input that must be known while compiling."""
        folded = self._folder.fold(self.input(position))
        if isinstance(folded, Input):
            raise UnsupportedError(
                f"its {role!r} input depends on run-time data (the model's input {folded.name!r}), "
                "but Strop needs it while compiling. Export the model with a constant there"
            )
        return folded

    def known_ints(self, position: int, role: str, default: Sequence[int] | None = None) -> Shape:
        if default is not None and self.optional(position) is None:
            return tuple(default)
        array = self.known(position, role)
        if array.size and array.dtype.kind not in "iu":
            raise invalid(f"its {role!r} input must hold integers, not {array.dtype}")
        return tuple(array.ravel().tolist())

    def moved_ints(self, name: str, position: int, since: int, default: Sequence[int] | None = None) -> Shape:
        """Integers that were an attribute before opset `since`, and are an input from then on."""
        return self.ints(name, default) if self.opset < since else self.known_ints(position, name, default)

    # Attributes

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

    def reals(self, name: str) -> tuple[float, ...]:
        return tuple(self._attribute(name, AttributeProto.FLOATS, None))

    def array(self, name: str) -> Array:
        return read_array(self._attribute(name, AttributeProto.TENSOR, None), f"attribute {name!r}")

    def choice(self, name: str, options: Sequence[Choice]) -> Choice:
        """A string attribute. The first option is the default, and any other string is refused."""
        given = self._attribute(name, AttributeProto.STRING, b"").decode(errors="replace") or options[0]
        if given not in options:
            raise unsupported(f"{name}={given!r}", f"Export the model with one of: {', '.join(options)}")
        return options[options.index(given)]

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

    # Building

    def emit(self, op: Op, *inputs: Value) -> Value:
        self.emitted.append(Node.of(op, inputs, (self.name,)))
        return self.emitted[-1]

    def apply(self, function: str, first: Value, *others: Value | float) -> Value:
        """An elementwise function. Numbers become scalars of the first operand's type."""
        operands = [x if isinstance(x, Value) else Constant.of(np.array(x, first.dtype)) for x in others]
        return self.emit(Elementwise(function), first, *operands)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.apply(f"to_{dtype}", x)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.emit(Reshape(tuple(shape)), x)

    def per_channel(self, values: Value, like: Value, role: str) -> Value:
        """A vector, shaped to broadcast along axis 1 of `like`."""
        fits = len(like.shape) >= 2 and values.shape == like.shape[1:2]
        require(fits, f"the {role} {values.type} needs one value for each channel of {like.type}")
        return self.reshape(values, (1, *values.shape, *[1] * (len(like.shape) - 2)))
