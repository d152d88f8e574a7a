"""What a model says about itself: its metadata, and its inputs and outputs exactly as it declares them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from strop.frontends.onnx.inputs import stored_inputs
from strop.frontends.onnx.source import Loaded, copy_of
from strop.frontends.onnx.tensors import declared_size
from strop.graph.open_sizes import OpenAxis

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every weight had to be listed as an input
_NO_VERSION = 2**63 - 1  # as ONNX Runtime reports it
_TYPE_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()}


@dataclass(frozen=True)
class NodeArg:
    """An input or output of a model."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[Any]  # sizes; an open dimension has its name, or None


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class FreeDimension:
    """An open axis of an input, with the two labels by which it can be given a size. Either may be empty."""

    axis: OpenAxis
    denotation: str  # such as "DATA_BATCH"


@dataclass(frozen=True)
class Description:
    metadata: ModelMetadata
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    defaults: list[NodeArg]  # inputs for which the model stores a value
    free_dimensions: list[FreeDimension]


def describe(loaded: Loaded) -> Description:
    model = loaded.proto
    graph = model.graph
    metadata = ModelMetadata(
        producer_name=model.producer_name,
        graph_name=graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=graph.doc_string,
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )
    stored = set(stored_inputs(graph))
    inputs = [info for info in graph.input if info.name not in stored]
    defaults = [info for info in graph.input if info.name in stored and model.ir_version >= _FIRST_IR_WITH_DEFAULTS]
    free_dimensions = [
        FreeDimension(OpenAxis(info.name, axis, dim.dim_param), dim.denotation)
        for info in inputs
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        if not isinstance(declared_size(dim), int) and (dim.dim_param or dim.denotation)
    ]
    return Description(
        metadata=metadata,
        inputs=list(map(_node_arg, inputs)),
        outputs=list(map(_node_arg, graph.output)),
        defaults=list(map(_node_arg, defaults)),
        free_dimensions=free_dimensions,
    )


def _node_arg(info: onnx.ValueInfoProto) -> NodeArg:
    tensor = (info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type).tensor_type
    shape = list(map(declared_size, tensor.shape.dim))
    return NodeArg(info.name, _type_name(info.type), shape)


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    return f"tensor({_TYPE_NAMES.get(kind.tensor_type.elem_type, 'undefined')})"


def without_defaults(loaded: Loaded, names: Collection[str]) -> onnx.ModelProto:
    """Return a copy of the model that stores no values for these inputs, so that a run must give them."""
    proto = copy_of(loaded.whole_proto())
    stored = proto.graph.initializer
    for position in reversed(range(len(stored))):
        if stored[position].name in names:
            del stored[position]
    return proto


def model_of_one_input(dimensions: list[FreeDimension]) -> bytes:
    """Return a model that passes on its input, which has an axis with the labels of each of these dimensions."""
    x = helper.make_tensor_value_info(
        "x",
        onnx.TensorProto.FLOAT,
        [dimension.axis.name or None for dimension in dimensions],
        shape_denotation=[dimension.denotation for dimension in dimensions],
    )
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "dimensions", [x], [y])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return bytes(model.SerializeToString())
