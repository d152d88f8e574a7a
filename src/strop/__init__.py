"""Strop: an auto-tuning compiler for neural networks. ONNX models in, tuned native code out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from strop.errors import (
    DatabaseError,
    InputError,
    ModelError,
    NotTunedError,
    ShapeError,
    StropError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from strop.api.compiling import compile, load
    from strop.api.tuning import tune
    from strop.runtime import Model, TensorInfo

__version__ = "0.1.0"

# Imported on first use, so that the command line and the workers start without ONNX and LLVM.
_HOMES = {
    "strop.api.compiling": ("compile", "load"),
    "strop.api.tuning": ("tune",),
    "strop.runtime": ("Model", "TensorInfo"),
}

__all__ = [
    "DatabaseError",
    "InputError",
    "Model",
    "ModelError",
    "NotTunedError",
    "ShapeError",
    "StropError",
    "TensorInfo",
    "UnsupportedError",
    "compile",
    "load",
    "tune",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'strop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
