"""`SessionOptions` and `RunOptions`, and reading either Strop's objects or ONNX Runtime's own."""

import operator
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from strop.api.ort import errors
from strop.api.ort.original import native_class
from strop.compiler.tolerance import Tolerance
from strop.errors import InputError, UnsupportedError
from strop.frontends.onnx.description import FreeDimension, model_of_one_input


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """The threads, the sizes of free dimensions and the entry "strop.tolerance" take effect. The rest is ignored."""

    intra_op_num_threads: int = 0  # 0 is the physical cores that the process may use
    use_per_session_threads: bool = True  # if not, `set_global_thread_pool_sizes` gives the threads

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False

    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _providers: list[str] = field(default_factory=list, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Compile for this one size of every input's dimension with that name. A model may have none."""
        self._sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry("SessionOptions", self._entries, key)

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self._providers.append(name)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        _refuse("ONNX Runtime's libraries of operators. Write the operator as a plugin, and use strop.compile.")

    def add_initializer(self, name: str, value: object) -> NoReturn:
        _refuse("weights from SessionOptions. Store them in the model.")

    def add_external_initializers(self, names: object, values: object) -> NoReturn:
        _refuse("weights from SessionOptions. Store them in the model, or in files beside it.")


@dataclass(slots=True, eq=False)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options. The rest is ignored."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry("RunOptions", self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        _refuse("adapters. Merge the adapter into the model's weights.")


def _entry(owner: str, entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"{owner} has no entry {key!r}.")
    return entries[key]


def _refuse(feature_and_remedy: str) -> NoReturn:
    raise errors.also(errors.NotImplemented, UnsupportedError(f"Strop does not support {feature_and_remedy}"))


@dataclass
class ProcessSettings:
    """What the functions of `strop.ort` have set, for the sessions that are made afterwards."""

    seed: int | None = None
    threads: int = 0


process_settings = ProcessSettings()


def checked_options(options: Any) -> Any:
    """Return Strop's `SessionOptions` or ONNX Runtime's. With None, the defaults."""
    if options is None:
        return SessionOptions()
    if not isinstance(options, (SessionOptions, native_class("SessionOptions") or SessionOptions)):
        message = f"sess_options must be a SessionOptions, not {type(options).__name__}. Give providers by keyword."
        raise errors.also(TypeError, InputError(message))
    return options


def threads_of(options: Any) -> int | None:
    """Return the number of threads that the options ask for, or None for the default."""
    has_own_threads = getattr(options, "use_per_session_threads", True)  # older releases lack the attribute
    threads: int = options.intra_op_num_threads if has_own_threads else process_settings.threads
    return threads if threads > 0 else None


def tolerance_of(options: Any) -> Tolerance | None:
    """Return the tolerance in the options' entry "strop.tolerance", or else the one in STROP_TOLERANCE."""
    try:
        place, text = "the entry strop.tolerance", options.get_session_config_entry("strop.tolerance")
    except RuntimeError:  # as both classes say that they have no such entry
        place, text = "STROP_TOLERANCE", os.environ.get("STROP_TOLERANCE", "")
    try:
        return None if str(text).strip().lower() in ("", "off") else Tolerance.of(text)
    except InputError as error:
        raise errors.also(errors.InvalidArgument, InputError(f"in {place}, {error}")) from None


def overrides_of(options: Any, dimensions: list[FreeDimension]) -> dict[FreeDimension, int]:
    """Return the size of each of a model's free dimensions that the options override."""
    if not isinstance(options, SessionOptions):
        return _overrides_of_theirs(options, dimensions)
    sizes = {}
    for dimension in dimensions:
        if dimension.axis.name in options._sizes_by_name:
            sizes[dimension] = options._sizes_by_name[dimension.axis.name]
        elif dimension.denotation.lower() in options._sizes_by_denotation:
            sizes[dimension] = options._sizes_by_denotation[dimension.denotation.lower()]
    return sizes


def _overrides_of_theirs(options: Any, dimensions: list[FreeDimension]) -> dict[FreeDimension, int]:
    """ONNX Runtime's options have no way to read an override back.

    So ONNX Runtime applies them to a model of one node that has the same dimensions, and tells its input's shape.
    That model never runs.
    """
    if not dimensions:
        return {}
    try:
        with _writing_no_files(options):
            session = native_class("InferenceSession")(options, model_of_one_input(dimensions), False, False)
            session.initialize_session(["CPUExecutionProvider"], [{}], set())
        shape = session.inputs_meta[0].shape
    except Exception as error:  # its exceptions have no base class of their own
        warnings.warn(f"any free dimension overrides were not read, so those sizes stay open: {error}", stacklevel=1)
        return {}
    return {dimension: size for dimension, size in zip(dimensions, shape) if isinstance(size, int)}


_changing_options = threading.Lock()


@contextmanager
def _writing_no_files(options: Any) -> Iterator[None]:
    """Keep ONNX Runtime from saving a profile, or its stand-in as the user's optimised model."""
    with _changing_options:
        before = options.optimized_model_filepath, options.enable_profiling
        options.optimized_model_filepath, options.enable_profiling = "", False
        try:
            yield
        finally:
            options.optimized_model_filepath, options.enable_profiling = before
