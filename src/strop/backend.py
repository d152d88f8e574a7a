"""Strop as an `onnx.backend`, for ONNX's test runner and other tools that take one.

`strop.backend.prepare(model).run(inputs)` runs an `onnx.ModelProto`. A sequence is a list of arrays, and an empty
optional is `None`.

A prepared model is compiled on its first run, and that one program takes all shapes and values. A GPU is the exception,
because it cannot read a size in the middle of a run. There, the inputs that decide a size or an axis become constants.
The model is compiled again when their values or any shapes change.
"""

from strop.api.backend import Backend, Representation

__all__ = ["Backend", "Representation", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
