"""The inside of a session: its compiled model, what that declares, and its runs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from strop.api.compiling import compile
from strop.api.ort import errors
from strop.api.ort.options import overrides_of, process_settings, threads_of, tolerance_of
from strop.api.ort.recorder import start_recording
from strop.api.ort.values import array_of, is_value
from strop.errors import InputError, ModelError, ShapeError, StropError, UnsupportedError
from strop.frontends.onnx.description import FreeDimension, NodeArg, describe, without_defaults
from strop.frontends.onnx.source import Loaded, Source, load_source
from strop.ir.loops import Array
from strop.runtime import Model, TensorInfo
from strop.system.forking import compiling


class Runner:
    def __init__(self, source: str | bytes, options: Any) -> None:
        loaded = _load(source)
        description = describe(loaded)
        given = overrides_of(options, description.free_dimensions)
        overrides = {dimension: size for dimension, size in given.items() if size >= 0}  # -1 leaves it open
        self._dims = {dimension.axis.places[0]: size for dimension, size in overrides.items()}
        self._threads = threads_of(options)
        self._tolerance = tolerance_of(options)
        self._seed = process_settings.seed
        self.model = self._compile(source)

        self.metadata = description.metadata
        self.inputs = [_overridden(arg, overrides) for arg in description.inputs]
        sizes = {dimension.axis.name: size for dimension, size in overrides.items()}
        self.outputs = [_output(*pair, sizes) for pair in zip(description.outputs, self.model.get_outputs())]
        self.defaults = description.defaults
        self._default_names = frozenset(arg.name for arg in self.defaults)
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._models_by_fed_defaults: dict[frozenset[str], Model] = {}
        self._recorder = start_recording(loaded, self.model, self._dims)

    def _compile(self, source: Source) -> Model:
        with _as_errors_of_compiling():
            model = compile(source, dims=self._dims, threads=self._threads, tolerance=self._tolerance)
        if self._seed is not None:
            model.seed(self._seed)
        return model

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: object) -> list[Array]:
        """A right call goes straight to the model. What else ONNX Runtime accepts is looked for after a refusal."""
        try:
            outputs = self.model.run(output_names, feeds, run_options)
        except StropError as error:
            refusal = error
        else:
            if self._recorder:
                self._recorder.offer(feeds)
            return outputs
        try:
            return self._run_refused(output_names, feeds, run_options, refusal)
        finally:
            del refusal  # its traceback holds this frame, and with it the inputs

    def _run_refused(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: object, refusal: StropError
    ) -> list[Array]:
        if not isinstance(refusal, InputError) or not isinstance(feeds, Mapping):
            raise self._translated(refusal, feeds)
        if any(map(is_value, feeds.values())):  # NumPy cannot read those of older releases
            arrays = {name: array_of(value) if is_value(value) else value for name, value in feeds.items()}
            return self.run(output_names, arrays, run_options)
        fed_defaults = self._default_names.intersection(feeds)
        if not fed_defaults:
            raise self._translated(refusal, feeds)
        model = self._model_that_takes(fed_defaults)
        try:
            return model.run(output_names, feeds, run_options)
        except StropError as error:
            raise self._translated(error, feeds) from None

    def _model_that_takes(self, defaults: frozenset[str]) -> Model:
        """Weights are compiled in. So a run that replaces some needs a program in which they are inputs."""
        models = self._models_by_fed_defaults
        if defaults not in models:
            with compiling:
                if defaults not in models:  # another thread may have been first
                    models[defaults] = self._compile(without_defaults(_load(self._source), defaults))
        return models[defaults]

    def _translated(self, error: StropError, feeds: object) -> StropError:
        if not isinstance(error, InputError):
            return errors.also(errors.Fail, error)
        required = [arg.name for arg in self.inputs if not arg.type.startswith("optional")]
        is_input_missing = isinstance(feeds, Mapping) and any(name not in feeds for name in required)
        return errors.also(ValueError if is_input_missing else errors.InvalidArgument, error)


def _load(source: str | bytes) -> Loaded:
    try:
        return load_source(source)
    except StropError as error:
        is_missing = isinstance(source, str) and not os.path.exists(source)
        raise errors.also(errors.NoSuchFile if is_missing else errors.InvalidProtobuf, error) from None


@contextmanager
def _as_errors_of_compiling() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise errors.also(errors.NotImplemented, error) from None
    except (ModelError, ShapeError) as error:
        raise errors.also(errors.InvalidGraph, error) from None
    except StropError as error:
        raise errors.also(errors.Fail, error) from None


def _overridden(arg: NodeArg, overrides: Mapping[FreeDimension, int]) -> NodeArg:
    sizes = {dimension.axis.axis: size for dimension, size in overrides.items() if dimension.axis.input == arg.name}
    return replace(arg, shape=[sizes.get(axis, dim) for axis, dim in enumerate(arg.shape)])


def _output(declared: NodeArg, compiled: TensorInfo, sizes: Mapping[str, int]) -> NodeArg:
    """A size that compiling has found is a number. Any other keeps the name that the model gives it."""
    shape = list(compiled.shape)
    if len(declared.shape) == len(shape):
        for axis, dim in enumerate(declared.shape):
            if isinstance(dim, str) and not isinstance(shape[axis], int):
                shape[axis] = sizes.get(dim, dim)
    return NodeArg(compiled.name, compiled.type, shape)
