"""Strop: an auto-tuning compiler for neural networks. ONNX models in, tuned native code out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from strop.errors import DatabaseError, InputError, ModelError, NotTunedError, ShapeError, StropError, UnsupportedError

if TYPE_CHECKING:
    from strop import backend
    from strop.api.benchmarking import bench
    from strop.api.compiling import compile, load
    from strop.api.database import Database
    from strop.api.inspecting import explain, forecast, profile
    from strop.api.tasks import TaskInfo, TaskList, task, tasks
    from strop.api.tuning import tune
    from strop.records import StoredPlan, Trial
    from strop.report.bench import Comparison
    from strop.report.explain import KernelExplanation, ModelExplanation
    from strop.report.forecast import Forecast
    from strop.report.profile import Profile
    from strop.runtime import Model, TensorInfo
    from strop.targets import Device
    from strop.tuning.results import Progress, TuneResult

__version__ = "0.1.0"

# Imported on first use, so that the command line and the workers start without ONNX and LLVM.
_HOMES = {
    "strop.api.benchmarking": ("bench",),
    "strop.api.compiling": ("compile", "load"),
    "strop.api.database": ("Database",),
    "strop.api.inspecting": ("explain", "forecast", "profile"),
    "strop.api.tasks": ("TaskInfo", "TaskList", "task", "tasks"),
    "strop.api.tuning": ("tune",),
    "strop.records": ("StoredPlan", "Trial"),
    "strop.report.bench": ("Comparison",),
    "strop.report.explain": ("KernelExplanation", "ModelExplanation"),
    "strop.report.forecast": ("Forecast",),
    "strop.report.profile": ("Profile",),
    "strop.runtime": ("Model", "TensorInfo"),
    "strop.targets": ("Device",),
    "strop.tuning.results": ("Progress", "TuneResult"),
}

__all__ = [
    "Comparison",
    "Database",
    "DatabaseError",
    "Device",
    "Forecast",
    "InputError",
    "KernelExplanation",
    "Model",
    "ModelError",
    "ModelExplanation",
    "NotTunedError",
    "Profile",
    "Progress",
    "ShapeError",
    "StoredPlan",
    "StropError",
    "TaskInfo",
    "TaskList",
    "TensorInfo",
    "Trial",
    "TuneResult",
    "UnsupportedError",
    "backend",
    "bench",
    "compile",
    "explain",
    "forecast",
    "load",
    "profile",
    "task",
    "tasks",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "backend":
        return import_module("strop.backend")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'strop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
