"""Strop compiles ONNX models into native code, and tunes that code for your machine.

Example:
    import numpy as np

    import strop

    strop.tune("zoo:tiny", time=10)
    model = strop.compile("zoo:tiny")
    (y,) = model.run(None, {"x": np.zeros((1, 3, 32, 32), np.float32)})

The names in `strop.__all__` are public, and keep working in later releases. So are the modules `strop.backend`,
`strop.extend` and `strop.ort`. Every other module is private.

The functions that read a model share most of their arguments, which `strop.compile` describes. Times are in seconds. A
result is a frozen object, whose attributes are the keys that the matching command prints with `--json`.

Strop's worker processes never import your script. So it needs no `__main__` guard, and a notebook works as well.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from strop.errors import (
    DatabaseError,
    InputError,
    ModelError,
    NotTunedError,
    PluginError,
    ShapeError,
    StoppedError,
    StropError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from strop import backend, extend, ort
    from strop.api.benchmarking import bench
    from strop.api.compiling import compile
    from strop.api.database import Database
    from strop.api.inspecting import doctor, explain, forecast, profile
    from strop.api.ort.session import InferenceSession
    from strop.api.reporting import Report, write_report
    from strop.api.running import run
    from strop.api.shipping import save_library
    from strop.api.tasks import TaskInfo, TaskList, task, tasks
    from strop.api.tuning import tune
    from strop.codegen.program import Accuracy
    from strop.compiler.tolerance import Tolerance
    from strop.graph.pipeline import Pipeline
    from strop.measure.labs.cluster.address import Cluster
    from strop.records import StoredPlan, Trial
    from strop.report.doctor import Diagnosis
    from strop.report.explain import KernelExplanation, ModelExplanation
    from strop.report.forecast import Forecast
    from strop.report.peers.comparison import Comparison
    from strop.report.profile import Profile
    from strop.runtime import Model, State, TensorInfo, load
    from strop.targets import Device
    from strop.tuning.results import Progress, TuneResult

__version__ = "0.2.0"

# Imported on first use, so that the command line and the workers start without ONNX and LLVM.
_HOMES = {
    "strop.api.benchmarking": ("bench",),
    "strop.api.compiling": ("compile",),
    "strop.api.database": ("Database",),
    "strop.api.running": ("run",),
    "strop.api.inspecting": ("doctor", "explain", "forecast", "profile"),
    "strop.api.ort.session": ("InferenceSession",),
    "strop.api.reporting": ("Report", "write_report"),
    "strop.api.shipping": ("save_library",),
    "strop.api.tasks": ("TaskInfo", "TaskList", "task", "tasks"),
    "strop.api.tuning": ("tune",),
    "strop.codegen.program": ("Accuracy",),
    "strop.compiler.tolerance": ("Tolerance",),
    "strop.graph.pipeline": ("Pipeline",),
    "strop.measure.labs.cluster.address": ("Cluster",),
    "strop.records": ("StoredPlan", "Trial"),
    "strop.report.peers.comparison": ("Comparison",),
    "strop.report.doctor": ("Diagnosis",),
    "strop.report.explain": ("KernelExplanation", "ModelExplanation"),
    "strop.report.forecast": ("Forecast",),
    "strop.report.profile": ("Profile",),
    "strop.runtime": ("Model", "State", "TensorInfo", "load"),
    "strop.targets": ("Device",),
    "strop.tuning.results": ("Progress", "TuneResult"),
}

__all__ = [
    "Accuracy",
    "Cluster",
    "Comparison",
    "Database",
    "DatabaseError",
    "Device",
    "Diagnosis",
    "Forecast",
    "InferenceSession",
    "InputError",
    "KernelExplanation",
    "Model",
    "ModelError",
    "ModelExplanation",
    "NotTunedError",
    "Pipeline",
    "PluginError",
    "Profile",
    "Progress",
    "Report",
    "ShapeError",
    "State",
    "StoppedError",
    "StoredPlan",
    "StropError",
    "TaskInfo",
    "TaskList",
    "TensorInfo",
    "Tolerance",
    "Trial",
    "TuneResult",
    "UnsupportedError",
    "backend",
    "bench",
    "compile",
    "doctor",
    "explain",
    "extend",
    "forecast",
    "load",
    "ort",
    "profile",
    "run",
    "save_library",
    "task",
    "tasks",
    "tune",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in ("backend", "extend", "ort"):
        return import_module(f"strop.{name}")
    for module, names in _HOMES.items():
        if name in names:
            with import_module("strop.system.footprint").fewer_collections():
                return getattr(import_module(module), name)
    raise AttributeError(f"module 'strop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
