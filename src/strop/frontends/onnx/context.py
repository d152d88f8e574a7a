"""What a converter sees of one ONNX node, and how it adds to the graph."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto

from strop.errors import ShapeError
from strop.frontends.onnx.folding import Folder
from strop.frontends.onnx.refusals import DataDependentError, invalid, unsupported
from strop.frontends.onnx.tensors import read_array
from strop.graph.deferred import deferred
from strop.graph.graph import Constant, Node, Value
from strop.ir.expr import FLOAT
from strop.ir.loops import Array
from strop.ir.tensor import Shape, TensorType
from strop.ops import Elementwise, Op, Reshape, Transpose
from strop.ops.base import require
from strop.ops.indexing import AnyOutside

Choice = TypeVar("Choice", bound=str)

HALF = "float16"


@dataclass(frozen=True)
class Held:
    """A value, and the type that the model takes it to have. A float16 tensor is held as float32."""

    value: Value
    dtype: str


class Draft:
    """The graph so far."""

    def __init__(self) -> None:
        self.folder = Folder()
        self.checks: dict[str, Value] = {}
        self.notes: dict[str, None] = {}

    def emit(self, op: Op, inputs: Iterable[Value], origin: str) -> Value:
        self.folder.add(node := Node.of(op, inputs, (origin,)))
        return node

    def hold(self, value: Value, origin: str) -> Held:
        if value.dtype != HALF:
            return Held(value, value.dtype)
        if isinstance(value, Constant):
            return Held(deferred(TensorType(value.shape, FLOAT), lambda array: array.astype(FLOAT), [value]), HALF)
        return Held(self.emit(Elementwise(f"to_{FLOAT}"), [value], origin), HALF)

    def release(self, held: Held, origin: str) -> Value:
        return self.emit(Elementwise(f"to_{HALF}"), [held.value], origin) if held.dtype == HALF else held.value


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

    def __init__(
        self,
        proto: onnx.NodeProto,
        name: str,
        opset: int,
        inputs: Sequence[Held | None],
        wanted: Collection[int],
        draft: Draft,
        expand: Callable[[onnx.GraphProto], list[Held]],
    ) -> None:
        self.name, self.op_type, self.opset = name, proto.op_type, opset  # the opset of the standard operators
        self.outputs = tuple(proto.output)
        self.wanted = wanted  # the positions of the outputs that something reads
        self._inputs, self._draft, self._expand = inputs, draft, expand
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
        held = self._inputs[position] if position < len(self._inputs) else None
        return held.value if held else None

    def declared_type(self, position: int) -> str:
        """An input's type in the model. It may be float16, which a converter's inputs never are."""
        self.input(position)
        held = self._inputs[position]
        assert held
        return held.dtype

    def input(self, position: int = 0) -> Value:
        if (value := self.optional(position)) is None:
            raise invalid(f"input {position} is missing")
        return value

    def all_inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(len(self._inputs), 1))]

    def listed_inputs(self) -> list[Value | None]:
        """With None for each that is left out before the last."""
        last = max((position for position, held in enumerate(self._inputs) if held), default=-1)
        return [self.optional(position) for position in range(last + 1)]

    def contents(self, value: Value) -> Array | None:
        """Of a value that depends on no input of the model."""
        return None if self._draft.folder.source(value) else self._draft.folder.fold(value)

    def known(self, position: int, role: str) -> Array:
        """The contents of an input that decides shapes or structure, and so must be known while compiling."""
        if source := self._draft.folder.source(self.input(position)):
            raise DataDependentError(
                f"its {role!r} input depends on run-time data (the model's input {source.name!r}), "
                "but Strop needs it while compiling. Export the model with a constant there",
                source.name,
            )
        return self._draft.folder.fold(self.input(position))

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

    def reals(self, name: str, default: Sequence[float] | None = None) -> tuple[float, ...]:
        return tuple(self._attribute(name, AttributeProto.FLOATS, default))

    def text(self, name: str) -> str:
        return str(self._attribute(name, AttributeProto.STRING, None).decode(errors="replace"))

    def texts(self, name: str) -> tuple[str, ...]:
        return tuple(text.decode(errors="replace") for text in self._attribute(name, AttributeProto.STRINGS, ()))

    def subgraph(self, name: str) -> list[Held]:
        """Convert a graph that has no inputs of its own, and return its outputs."""
        return self._expand(self._attribute(name, AttributeProto.GRAPH, None))

    def array(self, name: str) -> Array:
        return read_array(self._attribute(name, AttributeProto.TENSOR, None), f"attribute {name!r}")

    def choice(self, name: str, options: Sequence[Choice]) -> Choice:
        """A string attribute. The first option is the default, and any other string is refused."""
        given = self._attribute(name, AttributeProto.STRING, b"").decode(errors="replace") or options[0]
        if given not in options:
            raise unsupported(f"{name}={given!r}", f"Export the model with one of: {', '.join(options)}")
        return options[options.index(given)]

    def all_attributes(self) -> dict[str, Any]:
        """As numbers, strings, tuples of those, and arrays."""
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

    # Building

    def emit(self, op: Op, *inputs: Value) -> Value:
        return self._draft.emit(op, inputs, self.name)

    def note(self, text: str) -> None:
        """Tell the user something about the model, once."""
        self._draft.notes[text] = None

    def check(self, failed: Value, problem: str) -> None:
        """Refuse the model, or at run time its inputs, if a single bool is true."""
        if (known := self.contents(failed)) is None:
            message, checks = f"node {self.name!r} ({self.op_type}): {problem}", self._draft.checks
            failed = self.reshape(failed, ())
            checks[message] = self.apply("or", checks[message], failed) if message in checks else failed
        elif known.any():
            raise ShapeError(problem)

    def indices(self, position: int, *extents: int) -> Value:
        """An input of indices from -extent to extent - 1. Several extents go with the last axis."""
        indices = self.input(position)
        if "int" not in indices.dtype:
            raise invalid(f"its indices must be integers, not {indices.dtype}")
        if indices.type.size:
            limits = " and ".join(f"{-extent} to {extent - 1}" for extent in extents)
            self.check(
                self.emit(AnyOutside(extents), indices), f"an index is out of range. Keep indices within {limits}"
            )
        return indices

    def apply(self, function: str, first: Value, *others: Value | float) -> Value:
        """An elementwise function. Numbers become scalars of the first operand's type."""
        operands = [x if isinstance(x, Value) else Constant.of(np.array(x, first.dtype)) for x in others]
        return self.emit(Elementwise(function), first, *operands)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.apply(f"to_{dtype}", x)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.emit(Reshape(tuple(shape)), x)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(len(x.shape))) else self.emit(Transpose(tuple(order)), x)

    def per_channel(self, values: Value, like: Value, role: str) -> Value:
        """A vector, shaped to broadcast along axis 1 of `like`."""
        fits = len(like.shape) >= 2 and values.shape == like.shape[1:2]
        require(fits, f"the {role} {values.type} needs one value for each channel of {like.type}")
        return self.reshape(values, (1, *values.shape, *[1] * (len(like.shape) - 2)))
