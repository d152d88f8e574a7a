"""A model's inputs and outputs before its shapes are bound, and changed copies of the model for other engines."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from strop.frontends.binding import Binding
from strop.frontends.onnx.inputs import UNNAMED, Declared, bound_inputs, declared_dims
from strop.frontends.onnx.order import names_used, subgraphs
from strop.frontends.onnx.reader import nodes_for, output_names
from strop.frontends.onnx.source import Loaded, copy_of
from strop.frontends.onnx.tensors import NIBBLES, SMALL_BYTES, keep_outside, read_dtype
from strop.frontends.onnx.writing import write_model
from strop.ir.loops import Array
from strop.ir.tensor import TensorType

_INVENTED = "unk__"  # how shape inference names the dimensions that it cannot work out


def open_inputs(loaded: Loaded, binding: Binding) -> list[Declared]:
    """Return the inputs that the chosen outputs need, as far as the binding settles them."""
    graph = loaded.proto.graph
    if not binding.outputs:
        return bound_inputs(graph, binding)
    wanted = output_names(graph, binding.outputs)
    return bound_inputs(graph, binding, names_used(nodes_for(graph, wanted), wanted))


def open_outputs(loaded: Loaded, binding: Binding, inputs: Sequence[Declared]) -> list[Declared]:
    """Return the outputs as the model declares them, with what ONNX's shape inference can add."""
    proto = copy_of(loaded.proto)
    by_name = {entry.name: entry for entry in inputs}
    for info in proto.graph.input:
        if info.name in by_name:
            for dim, size in zip(info.type.tensor_type.shape.dim, by_name[info.name].dims or ()):
                if isinstance(size, int):
                    dim.dim_value = size
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        proto = onnx.shape_inference.infer_shapes(proto)
    graph = proto.graph
    stored = (helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)
    typed = {
        x.name: x for x in (*graph.value_info, *graph.output, *graph.input, *stored) if x.type.tensor_type.elem_type
    }

    def declare(name: str) -> Declared:
        if name not in typed:
            return Declared(name, "undefined", None)
        dims = declared_dims(typed[name])
        dims = dims and tuple(UNNAMED if str(dim).startswith(_INVENTED) else dim for dim in dims)
        return Declared(name, read_dtype(typed[name].type.tensor_type.elem_type, f"output {name!r}", NIBBLES), dims)

    return [declare(name).with_sizes(binding.dims) for name in output_names(graph, binding.outputs)]


def with_weights(loaded: Loaded, weights: Mapping[str, Array]) -> Loaded:
    """Return the model with some inputs turned into weights, which share the memory of these contiguous arrays."""
    proto = copy_of(loaded.proto)
    graph = proto.graph
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name in weights:
            del graph.input[position]
    outside = list(loaded.outside)
    for name, array in weights.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = graph.initializer.add(name=name, data_type=code, dims=array.shape)
        if array.nbytes <= SMALL_BYTES:
            tensor.raw_data = array.tobytes()
        else:
            outside.append(keep_outside(tensor, array.reshape(-1).view(np.uint8)))
            outside[-1].flags.writeable = False
    return replace(loaded, proto=proto, outside=tuple(outside), is_borrowed=True)


def write_cut(loaded: Loaded, outputs: Mapping[str, TensorType], path: Path) -> None:
    """Write the part of a model that these outputs need, for other engines. External data goes beside `path`."""
    proto = copy_of(loaded.proto)
    graph = proto.graph
    nodes = nodes_for(loaded.proto.graph, list(outputs))
    used = names_used(nodes, outputs)
    for values in (graph.input, graph.initializer):
        for position in reversed(range(len(values))):
            if values[position].name not in used:
                del values[position]
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    for name, tensor in outputs.items():
        code = helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy)
        graph.output.append(helper.make_tensor_value_info(name, code, [None] * len(tensor.shape)))
    write_model(proto, path)


def without_accuracy_levels(path: Path) -> bytes | None:
    """Return the model with no node that may round its input, or None if it has none. External data stays outside."""
    proto = onnx.load(path, load_external_data=False)
    graphs = [proto.graph]
    levels = []
    for graph in graphs:
        for node in graph.node:
            graphs += subgraphs(node)
            levels += [attribute for attribute in node.attribute if attribute.name == "accuracy_level"]
    for level in levels:
        level.i = 0
    return proto.SerializeToString() if levels else None
