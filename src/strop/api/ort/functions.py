"""The functions of the module `onnxruntime`."""

import operator

from strop.api.ort.options import process_settings
from strop.api.ort.providers import CPU

# The release of ONNX Runtime whose interface this follows. Packages compare it with the least that they need.
VERSION = "1.32.0"


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Strop, with the interface of ONNX Runtime {VERSION}"


def set_seed(seed: int) -> None:
    """Seed the random operators of the sessions that are made from now on."""
    process_settings.seed = operator.index(seed) % 2**64


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Set the threads of later sessions whose options have `use_per_session_threads = False`."""
    process_settings.threads = operator.index(intra_op_num_threads)


def set_default_logger_severity(severity: int) -> None:
    """Strop writes no log. Its warnings go through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Strop writes no log."""


def disable_telemetry_events() -> None:
    """Strop reports nothing to anyone."""


def enable_telemetry_events() -> None:
    """Strop reports nothing to anyone, even so."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Strop needs none of those libraries."""
