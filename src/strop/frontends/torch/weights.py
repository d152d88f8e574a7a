"""From the exporter's model to a proto whose large tensors stay where PyTorch has them."""

import numpy as np
import onnx_ir as ir
import torch
from torch._subclasses.fake_tensor import is_fake

from strop.errors import ModelError
from strop.frontends.onnx.node import NO_NEGATIVE_INDICES
from strop.frontends.onnx.source import Loaded
from strop.frontends.onnx.tensors import SMALL_BYTES, is_external, keep_outside, stored_tensors
from strop.ir.loops import Array


def serialized(model: ir.Model, name: str) -> Loaded:
    """This uses up the model, but leaves its tensors as they are."""
    large: dict[str, Array] = {}
    for graph in model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            for note in node.metadata_props.keys() - {NO_NEGATIVE_INDICES}:
                del node.metadata_props[note]  # such as stack traces, and addresses that differ in each process
        for value in graph.initializers.values():
            tensor = value.const_value
            _require_data(tensor, f"the weight {value.name!r} of {name}")
            if tensor is not None and tensor.nbytes > SMALL_BYTES:
                key = str(len(large))
                large[key] = _bytes_of(tensor)
                shape = ir.Shape(tensor.shape)
                value.const_value = ir.ExternalTensor(key, None, None, tensor.dtype, shape=shape, name=str(value.name))
    proto = ir.serde.serialize_model(model)
    stand_ins = filter(is_external, stored_tensors(proto))
    outside = tuple(keep_outside(tensor, large[tensor.external_data[0].value]) for tensor in stand_ins)
    return Loaded(name, proto, outside=outside, is_borrowed=True)


def _require_data(tensor: ir.TensorProtocol | None, subject: str) -> None:
    raw = getattr(tensor, "raw", None)
    if tensor is None or (isinstance(raw, torch.Tensor) and (raw.is_meta or is_fake(raw))):
        raise ModelError(f"{subject} has a shape but no values. Load the module's weights first.")


def _bytes_of(tensor: ir.TensorProtocol) -> Array:
    """Return a read-only view, or a copy if the tensor is on another device or is not in row-major order."""
    if tensor.dtype.bitwidth < 8:  # NumPy would take a byte for each element
        return np.frombuffer(tensor.tobytes(), np.uint8)
    data = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
    data.flags.writeable = False
    return data
