"""A model's inputs and outputs that are not plain tensors. `graph/structured.py` says what tensors they become."""

from collections.abc import Collection, Container, Mapping, Sequence

import onnx

from strop.errors import UnsupportedError, unsupported
from strop.frontends.onnx.tensors import NIBBLE_CODES, NIBBLES, declared_size, read_dtype
from strop.graph.builder import GraphBuilder, ModelValue, computed_dtype
from strop.graph.composites.arithmetic import to_nibbles
from strop.graph.composites.control import RanksDiffer, flag
from strop.graph.composites.items import Content, Item, Optional, content_of, tensor_of
from strop.graph.composites.loops import with_empty_stack_sizes
from strop.graph.composites.sequence_pieces import Packed, Patterns, zeros
from strop.graph.composites.sequences import TensorSequence
from strop.graph.graph import Graph
from strop.graph.limits import HIGHEST_RANK
from strop.graph.structured import Structured
from strop.ir.dtypes import BOOL, FLOAT32, INT64


def declared_structure(info: onnx.ValueInfoProto, role: str) -> Structured | None:
    """Return None for a plain tensor. Refuse maps, and whatever nests deeper than an optional sequence of tensors."""
    kind = info.type
    is_optional = kind.HasField("optional_type")
    kind = kind.optional_type.elem_type if is_optional else kind
    is_sequence = kind.HasField("sequence_type")
    kind = kind.sequence_type.elem_type if is_sequence else kind
    innermost = kind.WhichOneof("value")
    if innermost not in (None, "tensor_type"):
        raise UnsupportedError(
            f"{role} {info.name!r} {'holds values' if is_optional or is_sequence else 'is'} of "
            f"{innermost.replace('_', ' ')}. Export the model with tensors, or with sequences or optionals of tensors"
        )
    is_tensor = not is_optional and not is_sequence
    if is_tensor and kind.tensor_type.elem_type not in NIBBLE_CODES:
        return None
    sizes = map(declared_size, kind.tensor_type.shape.dim)
    shape = tuple(sizes) if kind.tensor_type.HasField("shape") else None
    dtype = read_dtype(kind.tensor_type.elem_type, f"{role} {info.name!r}", NIBBLES if is_tensor else ())
    return Structured(info.name, dtype, is_sequence, is_optional, shape)


def structured_inputs(graph: onnx.GraphProto, tensors: Collection[str]) -> list[Structured]:
    """Return those of the inputs whose tensors are among these."""
    stored = {tensor.name for tensor in graph.initializer}
    found = (declared_structure(info, "input") for info in graph.input if info.name not in stored)
    return [entry for entry in found if entry and entry.tensors[0] in tensors]


def require_own_names(entry: Structured, taken: Container[str]) -> None:
    for name in entry.tensors:
        if name != entry.name and name in taken:
            raise unsupported(f"the name {name!r} beside {entry.name!r}, whose tensors are named so", "Rename one")


def input_item(g: GraphBuilder, entry: Structured, tensors: Mapping[str, ModelValue]) -> Item:
    if entry.is_in_bytes:  # a caller who gives bytes may exceed the range
        with g.origin(entry.name, "an input"):
            return to_nibbles(g, tensors[entry.name].value, entry.dtype)
    content: Content
    if entry.is_sequence:
        pack = Packed(g, tensors[entry.elements].value, tensors[entry.shapes].value, _patterns_of(entry))
        content = TensorSequence.of_pieces([pack], entry.dtype)
    else:
        content = tensors[entry.name]
    if not entry.is_optional:
        return content
    with g.origin(entry.name, "an input"):
        return Optional(flag(g, tensors[entry.present].value), content)


def _patterns_of(entry: Structured) -> Patterns:
    if entry.shape is None:
        return tuple((None,) * rank for rank in range(HIGHEST_RANK + 1))
    return (tuple(size if isinstance(size, int) else None for size in entry.shape),)


def add_output(g: GraphBuilder, graph: onnx.GraphProto, name: str, item: Item, all_names: Collection[str]) -> None:
    """Add the tensors that stand for one output of the model. `all_names` are those of its outputs."""
    if isinstance(item, ModelValue):
        g.output(name, ModelValue(with_empty_stack_sizes(g, item.value), item.dtype))
        return
    info = next((info for info in graph.output if info.name == name), onnx.ValueInfoProto(name=name))
    with g.origin(name, "an output"):
        _add_structured_output(g, info, item, all_names)


def _add_structured_output(g: GraphBuilder, info: onnx.ValueInfoProto, item: Item, all_names: Collection[str]) -> None:
    name = info.name
    if info.type.HasField("tensor_type") or info.type.HasField("sequence_type"):
        item = content_of(g, item)  # a loop may start from an optional, and still give what it holds
    content = (item.content or _empty_content(g, info)) if isinstance(item, Optional) else item
    entry = Structured(name, content.dtype, isinstance(content, TensorSequence), isinstance(item, Optional))
    require_own_names(entry, all_names)
    if isinstance(content, TensorSequence):
        pack = content.packed(g)
        g.output(entry.elements, ModelValue(pack.elements, content.dtype))
        g.output(entry.shapes, pack.table)
    else:
        g.output(name, content)
    if isinstance(item, Optional):
        g.output(entry.present, g.sizes(item.is_present, BOOL))


class VaryingRanks:
    """The outputs of a model whose ranks differ from run to run. Each reading of the model may find more."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._highest: dict[int, int] = {}  # rank, by the output's number
        self._tried: dict[int, int] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._highest)

    def note(self, error: RanksDiffer) -> None:
        """Prepare the next reading of the model, or refuse it if that would end as this one has."""
        self._highest = dict.fromkeys(error.numbers, 0) | self._highest
        if self._highest == self._tried:
            raise error.refusal() from None
        self._tried = dict(self._highest)

    def padded(self, g: GraphBuilder, outputs: list[Item]) -> list[Item]:
        """Return the outputs, each at its highest rank so far, followed by the true ranks of those that vary."""
        padded = list(outputs)
        for number, highest in self._highest.items():
            output = tensor_of(g, outputs[number], f"output {self._names[number]!r}, whose rank varies,")
            shape = output.value.shape
            self._highest[number] = max(highest, len(shape))
            padded[number] = ModelValue(g.reshape(output.value, (*shape, *[1] * (highest - len(shape)))), output.dtype)
            padded.append(ModelValue(g.sizes(len(shape)), INT64))
        return padded

    def rank_names(self) -> list[str]:
        entries = [Structured(self._names[number], INT64, rank_varies=True) for number in self._highest]
        for entry in entries:
            require_own_names(entry, self._names)
        return [entry.rank for entry in entries]


def _empty_content(g: GraphBuilder, info: onnx.ValueInfoProto) -> Content:
    """Return something of the declared type, for an optional that is empty in every run."""
    declared = declared_structure(info, "output") or Structured(info.name, FLOAT32)
    if declared.is_sequence:
        return TensorSequence((), declared.dtype)
    return g.widen(zeros(g, (0,), declared.dtype), info.name)


def structured_outputs(names: Collection[str], graph: Graph, proto: onnx.GraphProto) -> list[Structured]:
    """Return the outputs for which `add_output` has added other tensors than one of their name and type."""
    declared = {info.name: NIBBLE_CODES.get(info.type.tensor_type.elem_type) for info in proto.output}
    found = []
    for name in dict.fromkeys(names):
        named = Structured(name, FLOAT32)
        is_sequence = name not in graph.outputs
        is_optional = named.present in graph.outputs and named.present not in names
        rank_varies = named.rank in graph.outputs and named.rank not in names
        dtype = graph.outputs[named.elements if is_sequence else name].dtype
        nibbles = declared.get(name)
        if nibbles and computed_dtype(nibbles) == dtype:
            dtype = nibbles
        if is_sequence or is_optional or rank_varies or dtype in NIBBLES:
            found.append(Structured(name, dtype, is_sequence, is_optional, rank_varies=rank_varies))
    return found


def declared_outputs(names: Collection[str], graph: onnx.GraphProto) -> list[Structured]:
    """As `structured_outputs`, for a model that has not been read yet."""
    found = (declared_structure(info, "output") for info in graph.output if info.name in names)
    return [entry for entry in found if entry]
