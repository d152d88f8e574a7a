"""`strop.InferenceSession`."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from strop.api.ort import errors
from strop.api.ort.binding import IOBinding
from strop.api.ort.options import checked_options
from strop.api.ort.original import python_class
from strop.api.ort.providers import CPU, check_providers
from strop.api.ort.runner import Runner
from strop.api.ort.values import array_of, value_of
from strop.errors import InputError
from strop.frontends.onnx.description import ModelMetadata, NodeArg
from strop.ir.loops import Array
from strop.system.forking import call_in_forked_child
from strop.targets import default_threads


class Session:
    """The methods of a loaded model. Its attributes have ONNX Runtime's names, so a subclass's own do not clash."""

    _sess: Runner
    _sess_options: Any

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """Compute the named outputs, or with `None` all of them. Inputs are arrays, lists or `OrtValue`s."""
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """As `run`, with `OrtValue`s for inputs and outputs."""
        feeds = {name: array_of(value) for name, value in input_dict_ort_values.items()}
        return list(map(value_of, self._sess.run(output_names, feeds, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`. `error` is a message or ""."""
        feeds = dict(input_feed)

        def run_and_call_back() -> None:
            try:
                outputs = self._sess.run(output_names, feeds, run_options)
            except Exception as error:  # the caller may be waiting for the callback
                callback([], user_data, str(error) or repr(error))
            else:
                callback(outputs, user_data, "")

        _background().submit(run_and_call_back).add_done_callback(Future.result)  # which logs a callback's own error

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if getattr(iobinding, "_runner", None) is not self._sess:
            raise errors.also(ValueError, InputError("the binding is another session's. Make one with io_binding()."))
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that the model has values for. The first run that gives one compiles the model again."""
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Check that the processor is among the providers. The session stays as it is."""
        check_providers(providers, self._sess_options)

    def disable_fallback(self) -> None:
        """There is one provider, so nothing falls back."""

    def enable_fallback(self) -> None:
        """There is one provider, so nothing falls back."""

    def end_profiling(self) -> str:
        """Return "", as no profile is written. `strop.profile` times each kernel."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def _attach(self, runner: Runner, options: Any) -> None:
        self._sess = runner
        self._sess_options = options
        self._inputs_meta = list(runner.inputs)
        self._outputs_meta = list(runner.outputs)
        self._overridable_initializers = list(runner.defaults)
        self._model_meta = runner.metadata
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}


class InferenceSession(Session):
    """A replacement for ONNX Runtime's class of the same name. It has the same methods, and runs Strop's code.

    After `onnxruntime.InferenceSession = strop.InferenceSession`, every package that you import uses it. See
    docs/reference/onnxruntime.md for what it honours, ignores and refuses.

    With `STROP_RECORD=FOLDER` in the environment, it saves its model and some requests there, for `strop tune FOLDER`.
    `STROP_TOLERANCE=2e-3` allows that much error in return for speed. So does the config entry `"strop.tolerance"` in
    the options.

    path_or_bytes: An ONNX model.
    sess_options: A `SessionOptions`, Strop's or ONNX Runtime's. Its threads and free dimension overrides take effect.
    providers: Names, or pairs of a name and options. If you give any, `"CPUExecutionProvider"` must be among them.
    provider_options, kwargs: These are ignored.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        theirs = python_class("InferenceSession")
        if Session not in type(self).__mro__:
            # A subclass from before the swap, which calls `onnxruntime.InferenceSession.__init__(self, ...)`.
            theirs.__init__(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
            return
        if theirs and not isinstance(self, theirs):
            # A package that took the class before the swap, and is given a session, checks it against that class.
            InferenceSession.__bases__ = (Session, theirs)

        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            message = f"a model must be a path or bytes, not {type(path_or_bytes).__name__}."
            raise errors.also(TypeError, InputError(message))
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        options = checked_options(sess_options)
        check_providers(providers, options)
        self._attach(Runner(source, options), options)


@cache
def _background() -> ThreadPoolExecutor:
    """The threads of `run_async`. There are few, since each run that overlaps another needs memory of its own."""
    return ThreadPoolExecutor(max(default_threads(), 2), "strop")


call_in_forked_child(_background.cache_clear)
