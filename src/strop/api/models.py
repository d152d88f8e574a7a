"""The models that the public functions take. PyTorch's objects are exported here, once for each call."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from strop.compiler.options import Options
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.frontends.onnx.source import Source


class _Module(Protocol):
    def named_modules(self) -> Any: ...


class _ExportedProgram(Protocol):
    @property
    def graph_signature(self) -> Any: ...


class _ONNXProgram(Protocol):
    @property
    def model_proto(self) -> Any: ...


TorchModel: TypeAlias = _Module | _ExportedProgram | _ONNXProgram  # described, since PyTorch may not be installed
ExampleInputs: TypeAlias = Any  # a tensor, a tuple of arguments, a dict of keyword arguments, or a list of those


def as_source(model: "Source | TorchModel", example_inputs: ExampleInputs, options: Options) -> "Source":
    """Return an ONNX model in the place of one of PyTorch's objects, and any other model as it is."""
    if isinstance(model, str | os.PathLike) and example_inputs is None:
        return model  # which may be found in the cache, with no need to import onnx
    source: Source = with_exports([model], example_inputs, options)[0]
    return source


def with_exports(models: Sequence[Any], example_inputs: ExampleInputs, options: Options) -> list[Any]:
    """As `as_source`, for several. All the modules among them get the same examples."""
    from strop.frontends.sources import is_module, load_torch_object

    has_modules = any(map(is_module, models))
    if example_inputs is not None and not has_modules:
        raise InputError("example_inputs is only for a PyTorch module. Leave it out, or give arrays as inputs=.")
    if example_inputs is None and has_modules:
        example_inputs = _requests_as_examples(options)
    open_places = [*options.hints.ranges, *options.binding.dims]
    return [load_torch_object(model, example_inputs, open_places) or model for model in models]


def _requests_as_examples(options: Options) -> ExampleInputs:
    """The names in a request are those of `forward`'s parameters, so it can stand for a call."""
    requests = [options.feeds] if options.feeds else [sample.outlines for sample in options.hints.samples]
    by_shapes = {frozenset((name, np.shape(x)) for name, x in feeds.items()): feeds for feeds in requests}
    return list(by_shapes.values()) or None
