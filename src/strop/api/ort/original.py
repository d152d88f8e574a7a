"""ONNX Runtime itself, if the user's program has imported it. Strop never imports it for this.

After `onnxruntime.InferenceSession = strop.InferenceSession`, a package still uses ONNX Runtime's options, values and
exceptions. They are found in its inner modules, which that line leaves as they are.
"""

import sys
from typing import Any


def native_class(name: str) -> Any:
    """Return a class of ONNX Runtime's native module, or None."""
    return _their_class("onnxruntime.capi.onnxruntime_pybind11_state", name)


def python_class(name: str) -> Any:
    """Return one of the classes that ONNX Runtime writes in Python, or None."""
    return _their_class("onnxruntime.capi.onnxruntime_inference_collection", name)


def is_swapped() -> bool:
    """Whether `onnxruntime` is ONNX Runtime with another session class in the place of its own."""
    theirs = python_class("InferenceSession")
    return theirs is not None and getattr(sys.modules.get("onnxruntime"), "InferenceSession", theirs) is not theirs


def _their_class(module: str, name: str) -> Any:
    found = getattr(sys.modules.get(module), name, None)
    # With `sys.modules["onnxruntime"] = strop.ort`, those modules hold Strop's own classes.
    return found if isinstance(found, type) and found.__module__.startswith("onnxruntime.") else None
