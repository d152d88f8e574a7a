"""`strop.run`."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias, overload

from strop.api.devices import Devices, RunPlace, place_of
from strop.api.extensions.plugins import Plugins, options_of
from strop.api.models import ExampleInputs, TorchModel, as_source
from strop.api.runnable import runnable_model
from strop.compiler.options import Dims, Names, Shapes
from strop.compiler.samples import Feeds, Inputs
from strop.compiler.tolerance import ToleranceLike
from strop.errors import ShapeError
from strop.frontends.onnx import Source
from strop.graph.pipeline import Pipeline
from strop.ir.loops import Array
from strop.measure.labs.devices import on_device
from strop.measure.tracing import refusal_of_noise
from strop.measure.work.models import run_program
from strop.runtime import Model
from strop.runtime.structured import from_tensors
from strop.system.files import PathLike

Outputs: TypeAlias = list[tuple[str, Array]]


@overload
def run(model: Source | TorchModel, inputs: Feeds | None = None, **options: Any) -> Outputs: ...
@overload
def run(model: Source | TorchModel, inputs: Sequence[Feeds], **options: Any) -> list[Outputs]: ...
@overload
def run(model: Source | TorchModel, inputs: PathLike, **options: Any) -> Outputs | list[Outputs]: ...
def run(  # type: ignore[misc]  # the overloads do not repeat the options
    model: Source | TorchModel,
    inputs: Inputs = None,
    *,
    example_inputs: ExampleInputs = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    outputs: Names | None = None,
    opt_level: int | None = None,
    pipeline: Pipeline | None = None,
    plugins: Plugins = (),
    target: str | None = None,
    threads: int | None = None,
    db: PathLike | None = None,
    exact: bool = False,
    tolerance: ToleranceLike = None,
    device: Devices = None,
    seed: int = 0,
) -> Outputs | list[Outputs]:
    """Run a model or a `.strop` file once, and return a list of each output's name and array.

    To run a model many times, use `strop.compile` or `strop.load`.

    inputs: A dict of arrays or an `.npz` file. By default the inputs are noise. For a list of dicts or a folder of
        files, the result is a list with the outputs of each request.
    device: The machine to run on, such as `"ssh://user@host"`.
    seed: The seed of the noise, and of the random numbers that the model draws.

    The other arguments are those of `strop.compile`.
    """
    options = options_of(shapes, target, threads, exact, dims, outputs, opt_level, pipeline, plugins, inputs, tolerance)
    model = as_source(model, example_inputs, options)
    samples = options.hints.samples
    with place_of(options, device, target, threads) as place:
        compiled, expected = runnable_model(model, place, db, target, threads)
        if samples:
            requests: Iterable[Feeds] = map(expected.arrays_of, samples)  # one at a time: a folder may outgrow memory
        else:
            requests = [expected.middling_noise(seed) if options.feeds is None else options.feeds]
        try:
            results = _results(compiled, place, requests, seed % 2**64)
        except ShapeError as error:
            if options.has_inputs or not expected.sizes.decided:
                raise
            raise refusal_of_noise("the model", error) from None
    named = [_with_names(compiled, arrays) for arrays in results]
    return named if samples else named[0]


def _results(model: Model, place: RunPlace, requests: Iterable[Feeds], seed: int) -> list[list[Array]]:
    if place.worker:
        return on_device(place.worker, run_program, model._program, model.threads, list(requests), seed)
    samples = place.options.hints.samples
    model.seed(seed)
    results = []
    for number, feeds in enumerate(requests):
        with samples[number].named_in_errors() if samples else nullcontext():
            results.append(model._loaded_program.run(feeds))
    return results


def _with_names(model: Model, arrays: Sequence[Array]) -> Outputs:
    """A sequence or an optional is given as its tensors, and 4-bit integers as bytes, which a file can hold."""
    structured = model._signature.structured_outputs
    as_tensors = {x.name: x.tensors for x in structured if x.is_sequence or x.is_optional or x.is_in_bytes}
    by_name = from_tensors(dict(zip(model._outputs, arrays)), [x for x in structured if x.name not in as_tensors])
    return [(name, by_name[name]) for info in model.get_outputs() for name in as_tensors.get(info.name, [info.name])]
