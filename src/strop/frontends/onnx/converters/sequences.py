"""Sequences of tensors, and optionals."""

from onnx import TensorProto

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.builder import GraphBuilder, ModelValue, normalize_axis
from strop.graph.composites.items import Item, Optional, Turn, content_of, loop, tensor_of
from strop.graph.composites.sequences import TensorSequence, require_explained, split_by_sizes, split_evenly
from strop.graph.graph import Value
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Dim, equals
from strop.ops.base import require


@converts("SequenceEmpty")
def convert_sequence_empty(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    return [TensorSequence((), node.dtype("dtype", "the sequence", TensorProto.FLOAT))]


@converts("SequenceConstruct")
def convert_sequence_construct(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    parts = node.all_inputs()
    dtypes = {node.declared_type(position) for position in range(len(parts))}
    require(len(dtypes) == 1, f"the parts of a sequence must have one type, not {' and '.join(sorted(dtypes))}")
    return [TensorSequence.of(g, parts, dtypes.pop())]


@converts("SequenceLength")
def convert_sequence_length(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.sizes(g.facts.simplified(node.sequence().length))


@converts("SequenceAt", limit="parts of one rank, unless the position is constant")
def convert_sequence_at(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    sequence = node.sequence()
    return [ModelValue(sequence.at(g, sequence.position(g, node.input(1))), sequence.dtype)]


@converts("SequenceInsert")
def convert_sequence_insert(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    sequence = node.sequence()
    dtype = node.declared_type(1)
    require(dtype == sequence.dtype, f"a sequence of {sequence.dtype} cannot take a part of {dtype}")
    given = node.optional(2)
    position = None if given is None else sequence.position(g, given, may_be_end=True)
    return [sequence.inserted(g, node.input(1), position)]


@converts("SequenceErase")
def convert_sequence_erase(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    sequence = node.sequence()
    return [sequence.erased(g, sequence.position(g, node.optional(1) or g.sizes(-1)))]


@converts("SplitToSequence")
def convert_split_to_sequence(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    x = node.input()
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    keeps_axis = node.flag("keepdims", True)
    split = node.optional(1) or g.sizes(1)
    require(split.dtype.is_integer and len(split.shape) <= 1, f"'split' must be a size or sizes, not {split.type}")
    if split.shape:
        piece = split_by_sizes(g, x, axis, split)
    else:
        (size,) = g.read_sizes(split, "size of a part", usual=1)
        # The standard ignores `keepdims` beside `split`. But PyTorch writes `unbind` so, and ONNX Runtime obeys it.
        if not keeps_axis and g.facts.maybe(equals(size, 1)):
            require_explained(g, equals(size, 1), "keepdims=0 drops the axis")
            piece = split_evenly(g, x, axis, 1, drops_axis=True)
        else:
            piece = split_evenly(g, x, axis, size)
    return [TensorSequence.of_pieces([piece], node.declared_type(0))]


@converts("ConcatFromSequence")
def convert_concat_from_sequence(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    sequence = node.sequence()
    return [ModelValue(sequence.concatenated(g, node.integer("axis"), node.flag("new_axis")), sequence.dtype)]


@converts("SequenceMap", limit="parts of one rank, unless their number is constant")
def convert_sequence_map(g: GraphBuilder, node: OnnxNode) -> list[Item | None]:
    first = node.sequence()
    given = [content_of(g, node.item(position)) for position in range(node.input_count)]
    sequences = [x for x in given if isinstance(x, TensorSequence)]
    for sequence in sequences:
        require_explained(g, equals(sequence.length, first.length), "its sequences must have one length")
    body = node.subgraph("body")
    body.check_counts(len(given), len(node.outputs))
    wanted = sorted(node.wanted)

    def with_next_parts(inner: GraphBuilder, position: Dim, results: list[Item]) -> Turn:
        parts = [ModelValue(x.at(inner, position), x.dtype) if isinstance(x, TensorSequence) else x for x in given]
        longer = []
        for result, output in zip(results, body.convert(inner, dict(enumerate(parts)), wanted)):
            assert isinstance(result, TensorSequence)
            part = tensor_of(inner, output, "an output of its body")
            require(part.dtype == result.dtype, f"its body gives {part.dtype}, but declares {result.dtype}")
            longer.append(result.inserted(inner, part.value))
        return Turn(longer)

    declared = [body.proto.output[position].type.tensor_type.elem_type for position in wanted]
    results: list[Item] = [TensorSequence((), read_dtype(code, "an output of its body")) for code in declared]
    if first.ranks is None:
        results, _ = loop(g, first.length, results, with_next_parts)
    else:
        for position in range(first.length):
            results = list(with_next_parts(g, position, results).carried)
    by_position = dict(zip(wanted, results))
    return [by_position.get(position) for position in range(len(node.outputs))]


@converts("Optional")
def convert_optional(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    node.ignore("type")  # an empty optional takes the type of those that it meets
    if not node.input_count:
        return [Optional(0)]
    item = node.item()
    if isinstance(item, Optional):
        raise invalid("an optional cannot hold another")
    return [Optional(1, item)]


@converts("OptionalHasElement")
def convert_optional_has_element(g: GraphBuilder, node: OnnxNode) -> Value:
    item = node.item() if node.input_count else Optional(0)
    return g.sizes(g.facts.simplified(item.is_present) if isinstance(item, Optional) else 1, BOOL)


@converts("OptionalGetElement")
def convert_optional_get_element(g: GraphBuilder, node: OnnxNode) -> list[Item]:
    return [content_of(g, node.item())]
