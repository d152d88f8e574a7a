"""Strop as an `onnx.backend`: `strop.backend.prepare(model).run(inputs)`."""

from strop.api.backend import Backend, Representation

__all__ = ["Backend", "Representation", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
